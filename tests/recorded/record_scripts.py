"""Records what the original Caffe2 does with each case in script_cases.py.

Run it from tests/, with the Python that record.py needs: `python -m recorded.record_scripts`.
"""

import os
import tempfile
from functools import partial

from caffe2.python import workspace

from . import script_cases
from .recording import record


def in_a_new_folder(run):
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        try:
            workspace.ResetWorkspace(".")
            return run()
        finally:
            os.chdir(os.pardir)


cases = {**script_cases.NUMBERS, **script_cases.STRUCTURES}
record("scripts.jsonl", {name: partial(in_a_new_folder, run) for name, run in cases.items()})
