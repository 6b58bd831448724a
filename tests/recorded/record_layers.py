"""Records what the original Caffe2 does with each case of the image layers.

Run it from tests/, with the Python that record.py needs: `python -m recorded.record_layers`.
"""

import json
from pathlib import Path

from caffe2.python import workspace

from . import layer_cases

with Path(__file__).with_name("layers.jsonl").open("w") as file:
    for name, run in {**layer_cases.NUMBERS, **layer_cases.STRUCTURES}.items():
        workspace.ResetWorkspace()
        print(json.dumps({"case": name, "result": run()}, sort_keys=True, separators=(",", ":")), file=file)
