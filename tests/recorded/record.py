"""Records what the original Caffe2 does with each case of one suite in all_cases.py.

Run it with a Python 3.8 that has torch 1.10.2, protobuf<3.21, numpy<1.20, future and six, from the project's root:
`python -m tests.recorded.record SUITE`. If a case fails, the old file stays.
"""

import argparse
import json
import os
import tempfile
from pathlib import Path

from caffe2.python import workspace

from .all_cases import SUITES

FOLDER = Path(__file__).resolve().parent


def in_a_new_folder(run):
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        try:
            workspace.ResetWorkspace(".")
            return run()
        finally:
            os.chdir(FOLDER)


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("suite", choices=SUITES)
suite = parser.parse_args().suite
results = [{"case": name, "result": in_a_new_folder(run)} for name, run in SUITES[suite].items()]
lines = [json.dumps(each, sort_keys=True, separators=(",", ":")) + "\n" for each in results]
(FOLDER / f"{suite}.jsonl").write_text("".join(lines))
