"""Cases of nets, workspaces and checkers. The rules of cases.py hold here too."""

NUMBERS, STRUCTURES = {}, {}
