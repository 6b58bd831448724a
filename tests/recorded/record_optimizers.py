"""Records what the original Caffe2 does with each optimizer case.

Run it from tests/, with the Python that record.py needs: `python -m recorded.record_optimizers`.
"""

from . import optimizer_cases
from .recording import record

record("optimizers.jsonl", optimizer_cases.CASES)
