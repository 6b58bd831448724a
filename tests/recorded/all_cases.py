"""Every case, by the suite whose file has its result. This runs on the original Caffe2 too."""

from functools import partial

from . import (
    cases,
    layer_cases,
    optimizer_cases,
    parallel_cases,
    rnn_cases,
    script_cases,
    sequence_cases,  # noqa: F401
    utility_cases,
)


def _saved_and_trained(name):
    saved = rnn_cases.save(name)
    return {**saved, "trained": rnn_cases.train_saved(saved)}


_RNN = (
    ("numbers", rnn_cases.MODELS, rnn_cases.numbers),
    ("structure", rnn_cases.LISTED, rnn_cases.structure),
    ("saved", rnn_cases.SAVED, _saved_and_trained),
)
_UTILITY = {"numbers": utility_cases.NUMBERS, "structure": utility_cases.STRUCTURES}

SUITES = {
    "caffe2": cases.CASES,
    "layers": {**layer_cases.NUMBERS, **layer_cases.STRUCTURES},
    "optimizers": optimizer_cases.CASES,
    "parallel": parallel_cases.CASES,
    "rnn": {f"{kind}/{name}": partial(run, name) for kind, names, run in _RNN for name in names},
    "scripts": {**script_cases.NUMBERS, **script_cases.STRUCTURES},
    "utility": {f"{kind}/{name}": run for kind, runs in _UTILITY.items() for name, run in runs.items()},
}
