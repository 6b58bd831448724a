"""Every case, by the suite whose file has its result. This runs on the original Caffe2 too."""

from functools import partial

from . import (
    array_cases,
    cases,
    cell_cases,
    framework_cases,
    layer_cases,
    model_cases,
    optimizer_cases,
    parallel_cases,
    rnn_cases,
    script_cases,
    sequence_cases,  # noqa: F401
    training_cases,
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

PLAIN = {
    "array": array_cases,
    "cell": cell_cases,
    "framework": framework_cases,
    "model": model_cases,
    "scripts": script_cases,
    "training": training_cases,
}
"""The suites whose NUMBERS must be close to the original's, and whose STRUCTURES must equal them."""

SUITES = {
    **{suite: {**module.NUMBERS, **module.STRUCTURES} for suite, module in PLAIN.items()},
    "caffe2": cases.CASES,
    "layers": {**layer_cases.NUMBERS, **layer_cases.STRUCTURES},
    "optimizers": optimizer_cases.CASES,
    "parallel": parallel_cases.CASES,
    "rnn": {f"{kind}/{name}": partial(run, name) for kind, names, run in _RNN for name in names},
    "utility": {f"{kind}/{name}": run for kind, runs in _UTILITY.items() for name, run in runs.items()},
}
