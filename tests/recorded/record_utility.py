"""Records what the original Caffe2 does with each case in utility_cases.py.

Run it from tests/, with the Python that record.py needs: `python -m recorded.record_utility`.
"""

import json
from pathlib import Path

from caffe2.python import workspace

from . import utility_cases

lines = []
for kind, cases in (("numbers", utility_cases.NUMBERS), ("structure", utility_cases.STRUCTURES)):
    for name, run in cases.items():
        workspace.ResetWorkspace()
        line = {"case": f"{kind}/{name}", "result": run()}
        lines.append(json.dumps(line, sort_keys=True, separators=(",", ":")) + "\n")
Path(__file__).with_name("utility.jsonl").write_text("".join(lines))
