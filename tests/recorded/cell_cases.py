"""Cases of the less common cells, and of step nets that search. The rules of cases.py hold here too."""

NUMBERS, STRUCTURES = {}, {}
