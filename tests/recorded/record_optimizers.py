"""Records what the original Caffe2 does with each optimizer case.

Run it from tests/, with the Python that record.py needs: `python -m recorded.record_optimizers`.
"""

import json
from pathlib import Path

from caffe2.python import workspace

from . import optimizer_cases

lines = []
for name, run in optimizer_cases.CASES.items():
    workspace.ResetWorkspace()
    lines.append(json.dumps({"case": name, "result": run()}, sort_keys=True, separators=(",", ":")) + "\n")
Path(__file__).with_name("optimizers.jsonl").write_text("".join(lines))
