"""Cases of whole models. The rules of cases.py hold here too."""

NUMBERS, STRUCTURES = {}, {}
