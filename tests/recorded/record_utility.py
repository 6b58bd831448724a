"""Records what the original Caffe2 does with each case in utility_cases.py.

Run it from tests/, with the Python that record.py needs: `python -m recorded.record_utility`.
"""

from . import utility_cases
from .recording import record

kinds = {"numbers": utility_cases.NUMBERS, "structure": utility_cases.STRUCTURES}
record("utility.jsonl", {f"{kind}/{name}": run for kind, cases in kinds.items() for name, run in cases.items()})
