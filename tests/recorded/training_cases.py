"""Cases of activations, losses, norms and update rules. The rules of cases.py hold here too."""

NUMBERS, STRUCTURES = {}, {}
