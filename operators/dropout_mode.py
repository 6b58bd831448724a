"""What Dropout and FusedDropout share: a ratio and a mode from arguments or blobs, and room for a mask."""

import warnings

import torch
from torch import Tensor

from c2dropout.core import Arguments, Operator, Output
from c2dropout.core.blobs import Mask
from c2dropout.core.dropout_arguments import passes_through
from c2dropout.kernels import checks, layout, packing
from c2dropout.operators.common import as_scalar

_OTHER_NAMES_FOR_RATIO = ("p", "prob", "rate", "keep_prob", "dropout", "dropout_ratio", "dropout_rate")


def ratio_in(args: Arguments) -> float:
    return checks.check_ratio(args.float("ratio", 0.5), "ratio")


class Mode:
    def __init__(self, op: Operator, blobs: int) -> None:
        """`blobs` says how many of the ratio and is_test, in that order, are inputs."""
        self._ratio, self._always = ratio_in(op.args), op.args.bool("always", False)
        self.is_test = blobs < 2 and passes_through(op.args)
        """Whether it never drops."""
        if not self.is_test and len(op.outputs) < 2:
            raise ValueError(f'training needs a second output for the mask, such as "_{op.outputs[0].name}_mask"')
        if blobs < 2 and "is_test" not in op.args and not self._always:
            warnings.warn(f"{op.label}: is_test is not set, so it drops as in training", stacklevel=2)
        for name in _OTHER_NAMES_FOR_RATIO if "ratio" not in op.args and not blobs else ():
            if name in op.args:
                warnings.warn(f"{op.label}: argument {name} is ignored; the chance of dropping is ratio", stacklevel=2)

    def ratio(self, ratio: Tensor | None = None, is_test: Tensor | None = None) -> float:
        """The ratio for this run, which is 0 in test mode."""
        p = self._ratio if ratio is None else checks.check_ratio(as_scalar(ratio, "ratio").item(), "ratio")
        tests = self.is_test or (is_test is not None and as_scalar(is_test, "is_test").item() and not self._always)
        return 0.0 if tests else p


def bits_for(mask: Output, x: Tensor, axes: layout.Axes = ()) -> Tensor:
    """The last run's bits if they fit, or else new ones."""
    last = mask._previous()
    fits = isinstance(last, Mask) and (last.shape, last.axes, last.device) == (x.shape, axes, x.device)
    if fits and last.bits is not None:
        return last.bits  # type: ignore[no-any-return]
    with torch.inference_mode(False):
        return packing.empty_bits(layout.mask_size(x.shape, axes), x.device)
