"""Records what the original Caffe2 does with each case in script_cases.py.

Run it from tests/, with the Python that record.py needs: `python -m recorded.record_scripts`.
"""

import json
import os
import tempfile
from pathlib import Path

from caffe2.python import workspace

from . import script_cases

with Path(__file__).with_name("scripts.jsonl").open("w") as file:
    for name, run in {**script_cases.NUMBERS, **script_cases.STRUCTURES}.items():
        with tempfile.TemporaryDirectory() as folder:
            os.chdir(folder)
            workspace.ResetWorkspace(".")
            print(json.dumps({"case": name, "result": run()}, sort_keys=True, separators=(",", ":")), file=file)
