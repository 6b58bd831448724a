"""Records what the original Caffe2 does with each recurrent case.

Run it from tests/, with the Python that record.py needs: `python -m recorded.record_rnn`.
"""

import json
from pathlib import Path

from caffe2.python import workspace

from . import rnn_cases


def saved_and_trained(name):
    saved = rnn_cases.save(name)
    return {**saved, "trained": rnn_cases.train_saved(saved)}


lines = []
for kind, names, run in (
    ("numbers", rnn_cases.MODELS, rnn_cases.numbers),
    ("structure", rnn_cases.LISTED, rnn_cases.structure),
    ("saved", rnn_cases.SAVED, saved_and_trained),
):
    for name in names:
        workspace.ResetWorkspace()
        line = {"case": f"{kind}/{name}", "result": run(name)}
        lines.append(json.dumps(line, sort_keys=True, separators=(",", ":")) + "\n")
Path(__file__).with_name("rnn.jsonl").write_text("".join(lines))
