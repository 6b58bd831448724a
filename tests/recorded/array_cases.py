"""Cases of the arithmetic and tensor operators. The rules of cases.py hold here too."""

NUMBERS, STRUCTURES = {}, {}
