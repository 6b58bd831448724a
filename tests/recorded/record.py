"""Records what the original Caffe2 does with each case.

Run it with a Python 3.8 that has torch 1.10.2, protobuf<3.21, numpy<1.20, future and six, from the
project's root: `python -m tests.recorded.record`.
"""

import json
from pathlib import Path

from caffe2.python import workspace
from tests.recorded import cases, sequence_cases  # noqa: F401

lines = []
for name, run in cases.CASES.items():
    workspace.ResetWorkspace()
    lines.append(json.dumps({"case": name, "result": run()}, sort_keys=True, separators=(",", ":")) + "\n")
Path(__file__).with_name("caffe2.jsonl").write_text("".join(lines))
