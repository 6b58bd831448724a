"""Records what the original Caffe2 does with each case.

Run it with a Python 3.8 that has torch 1.10.2, protobuf<3.21, numpy<1.20, future and six, from the
project's root: `python -m tests.recorded.record`.
"""

from tests.recorded import cases, sequence_cases  # noqa: F401
from tests.recorded.recording import record

record("caffe2.jsonl", cases.CASES)
