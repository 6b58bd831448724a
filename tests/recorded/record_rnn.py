"""Records what the original Caffe2 does with each recurrent case.

Run it from tests/, with the Python that record.py needs: `python -m recorded.record_rnn`.
"""

from functools import partial

from . import rnn_cases
from .recording import record


def saved_and_trained(name):
    saved = rnn_cases.save(name)
    return {**saved, "trained": rnn_cases.train_saved(saved)}


kinds = (
    ("numbers", rnn_cases.MODELS, rnn_cases.numbers),
    ("structure", rnn_cases.LISTED, rnn_cases.structure),
    ("saved", rnn_cases.SAVED, saved_and_trained),
)
record("rnn.jsonl", {f"{kind}/{name}": partial(run, name) for kind, names, run in kinds for name in names})
