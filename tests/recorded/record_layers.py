"""Records what the original Caffe2 does with each case of the image layers.

Run it from tests/, with the Python that record.py needs: `python -m recorded.record_layers`.
"""

from . import layer_cases
from .recording import record

record("layers.jsonl", {**layer_cases.NUMBERS, **layer_cases.STRUCTURES})
