"""What the record scripts share. It runs under the original Caffe2."""

import json
from pathlib import Path

from caffe2.python import workspace

FOLDER = Path(__file__).resolve().parent


def record(file_name, cases):
    """Runs each case in an empty workspace, and writes a line for it. If one fails, the old file stays."""
    lines = []
    for name, run in cases.items():
        workspace.ResetWorkspace()
        lines.append(json.dumps({"case": name, "result": run()}, sort_keys=True, separators=(",", ":")) + "\n")
    (FOLDER / file_name).write_text("".join(lines))
