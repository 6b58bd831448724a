"""Compares the outputs and gradients of whole convnets with the original Caffe2's, on the same weights and masks.

    ORIGINAL_PYTHON -m benchmarks.agreement record FOLDER
    python -m benchmarks.agreement compare FOLDER [cuda]

Rounding can put an activation on the other side of zero, or change which one is a window's maximum, and one such
change moves a gradient by far more than rounding does. So the gradients are also compared with the backward pass
starting from the original's activations, and it is those that must be within the tolerance.

The largest relative errors in any blob, on an AMD EPYC (Zen 3) with AVX2 and torch 2.13, are in results/agreement.csv.
This script does not rewrite it. On GoogLeNet, each side is as far from a float64 run as they are from each other.

It must stay valid Python 3.8.
"""

from __future__ import annotations

import importlib
import sys
from pathlib import Path
from typing import Any

import numpy as np

TOLERANCE = 1e-4


def _built(name: str, on_gpu: bool) -> Any:
    """The model, with its weights and inputs in the workspace."""
    from benchmarks import caffe2_convnets
    from caffe2.python import cnn, core, workspace

    workspace.ResetWorkspace()
    random = np.random.RandomState(0)
    with core.DeviceScope(core.DeviceOption(int(on_gpu), random_seed=7)):
        model = cnn.CNNModelHelper(name=name)
        logits = getattr(caffe2_convnets, name)(model, False)
        model.AddGradientOperators([model.net.SoftmaxWithLoss([logits, "label"], ["prob", "loss"])[1]])
        for op in model.net.Proto().op:
            op.engine = "MT19937" if op.type == "Dropout" else op.engine  # The original skips a name it does not know.
        workspace.RunNetOnce(model.param_init_net)
        for param in model.params:  # The two sides' fills draw different numbers.
            shape = workspace.FetchBlob(param).shape
            deviation = (2 / np.prod(shape[1:])) ** 0.5 if len(shape) > 1 else 0.1
            workspace.FeedBlob(param, (random.randn(*shape) * deviation).astype(np.float32))
        workspace.FeedBlob("data", random.randn(2, *caffe2_convnets.SAMPLE_SHAPES[name]).astype(np.float32))
        workspace.FeedBlob("label", random.randint(1000, size=2).astype(np.int32))
    return model


def _errors(names: list[str], theirs: Any) -> float:
    from caffe2.python import workspace

    differences = [
        np.linalg.norm(workspace.FetchBlob(each) - theirs[each]) / np.linalg.norm(theirs[each]) for each in names
    ]
    return float(np.max(differences))


def _check(name: str, action: str, path: Path, on_gpu: bool) -> bool:
    from caffe2.python import core, workspace

    model = _built(name, on_gpu)
    operators, gradients = model.net.Proto().op, [str(blob) for blob in model.param_to_grad.values()]
    first = next(position for position, op in enumerate(operators) if op.type == "SoftmaxWithLoss")
    activations = [op.output[0] for op in operators[:first]]
    workspace.RunNetOnce(model.net)
    if action == "record":
        path.parent.mkdir(parents=True, exist_ok=True)
        np.savez(path, **{each: workspace.FetchBlob(each) for each in activations + gradients})
        return True
    with np.load(path) as theirs:
        forward, whole = _errors(activations, theirs), _errors(gradients, theirs)
        for each in activations:
            workspace.FeedBlob(each, theirs[each], core.DeviceOption(int(on_gpu)))
        workspace.RunOperatorsOnce(operators[first:])
        backward = _errors(gradients, theirs)
    print(f"{name}: activations {forward:.1e}; gradients {whole:.1e}, or from the same activations {backward:.1e}")
    return forward <= TOLERANCE and backward <= TOLERANCE


def main(action: str, folder: str, device: str = "cpu") -> int:
    if action != "record":
        importlib.import_module("c2dropout.compat").install()
        importlib.import_module("torch").backends.cudnn.allow_tf32 = False
    names = importlib.import_module("benchmarks.caffe2_convnets").SAMPLE_SHAPES
    agreed = [_check(name, action, Path(folder) / f"{name}.npz", device == "cuda") for name in names]
    return 0 if all(agreed) else 1


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
