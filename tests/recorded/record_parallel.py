"""Records what the original Caffe2 does with each data-parallel case.

Run it from tests/, with the Python that record.py needs: `python -m recorded.record_parallel`.
"""

import json
from pathlib import Path

from caffe2.python import workspace

from . import parallel_cases

lines = []
for name, run in parallel_cases.CASES.items():
    workspace.ResetWorkspace()
    lines.append(json.dumps({"case": name, "result": run()}, sort_keys=True, separators=(",", ":")) + "\n")
Path(__file__).with_name("parallel.jsonl").write_text("".join(lines))
