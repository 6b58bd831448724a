"""Records what the original Caffe2 does with each data-parallel case.

Run it from tests/, with the Python that record.py needs: `python -m recorded.record_parallel`.
"""

from . import parallel_cases
from .recording import record

record("parallel.jsonl", parallel_cases.CASES)
