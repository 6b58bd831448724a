"""What Dropout and FusedDropout share: a ratio and a mode from arguments or blobs, and room for a mask."""

import re

from torch import Tensor

from c2dropout.core import Arguments, Operator, Output
from c2dropout.core.passes.dropout_arguments import can_drop, has_no_mode, is_off, setting_blobs
from c2dropout.core.passes.dropout_modes import INFERENCE_HINT
from c2dropout.core.runtime.blobs import PackedMask, allocate_bits
from c2dropout.kernels.mask import layout
from c2dropout.kernels.mask.rules import check_ratio
from c2dropout.operators.common import as_scalar

_DEFAULT_RATIO = 0.5
# In lower case and without underscores: p, keep_prob, dropout_ratio, drop_path_rate, attn_pdrop and their like.
_NAME_FOR_RATIO = re.compile(
    r"(dropout|drop|droppath|keep|retain|survival)*(p|prob|proba|probability|rate|ratio|fraction)?|.*p(drop(out)?|keep)"
)
MODE_ARGUMENTS = {
    "ratio": "The chance that an element is dropped (0.5)",
    "is_test": "1 drops nothing, and 0 trains",
    "always": "Drops in test mode too, for Monte Carlo dropout",
    "inference_only": "Raises if a run would drop without `always`. Predictors and exporters set it",
}


def ratio_in(args: Arguments) -> float:
    return check_ratio(args.float("ratio", _DEFAULT_RATIO), "ratio")


def refuse_other_names_for_ratio(args: Arguments) -> None:
    """Raises if the default ratio would be used, where another library's name for it asks for something else."""
    for name in () if "ratio" in args else args.names():
        if not _NAME_FOR_RATIO.fullmatch(name.lower().replace("_", "")):
            continue  # Reading an argument would hide it from the check for misspellings.
        if args.field(name) != "f" or args.float(name) != _DEFAULT_RATIO:
            raise ValueError(f"does not take {name}; give the chance that an element is dropped as ratio")


class DropoutMode:
    def __init__(self, op: Operator) -> None:
        self._read = op.read
        self._ratio, self._always = ratio_in(op.args), op.args.bool("always", False)
        self._must_not_drop = op.args.bool("inference_only", False) and not self._always
        self.is_test = is_off(op.definition)
        """Whether it is in test mode at every run."""
        self.can_drop = can_drop(op.definition)
        if not self.is_test and len(op.outputs) < 2:
            raise ValueError(f'training needs a second output for the mask, such as "_{op.outputs[0].name}_mask"')
        if self.can_drop and "noise_shape" in op.args:
            raise ValueError("does not take noise_shape; list the axes along which the mask is shared as axes")
        for name in ("train", "training", "is_train", "is_training"):
            if name in op.args and "is_test" in op.args and op.args.bool(name) == op.args.bool("is_test"):
                raise ValueError(f"does not take {name}, which here contradicts is_test; give only is_test")
        if self.can_drop and not setting_blobs(op.definition):
            refuse_other_names_for_ratio(op.args)
        # Where a gradient reads the mask, settle_modes has given the definition a mode.
        if self.can_drop and has_no_mode(op.definition):
            raise ValueError(
                f'has no is_test, and no gradient in its net reads its mask "{op.outputs[1].name}"; '
                "set is_test=1 to predict, or is_test=0 to train"
            )

    def ratio(self, ratio: Tensor | None = None, is_test: Tensor | None = None) -> float:
        """The ratio for this run, which is 0 in test mode."""
        p = self._ratio if ratio is None else check_ratio(self._read(as_scalar(ratio, "ratio")), "ratio")
        if self.is_test or (is_test is not None and self._read(as_scalar(is_test, "is_test")) and not self._always):
            return 0.0
        if self._must_not_drop and p:
            raise ValueError(f"is inference_only, but would drop with is_test=0 and ratio {p:.6g}; {INFERENCE_HINT}")
        return p


def reusable_bits(mask: Output, x: Tensor, axes: layout.Axes = ()) -> Tensor:
    """The last run's bits if they fit, or else new ones."""
    last = mask._previous()
    fits = isinstance(last, PackedMask) and (last.shape, last.axes, last.device) == (x.shape, axes, x.device)
    if fits and last.bits is not None:
        return last.bits  # type: ignore[no-any-return]
    return allocate_bits(layout.mask_size(x.shape, axes), x.device)


def shared_axes(args: Arguments, rank: int, with_first: bool) -> layout.Axes:
    """The axes along which the mask is shared. The first is among them where it counts a variational mask's steps."""
    axes = layout.canonical_axes(given, rank) if (given := args.ints("axes", ())) else ()
    if (mask_axes := args.ints("mask_axes", None)) is not None:
        varying = layout.canonical_axes(mask_axes, rank, "mask_axes")
        axes = tuple(axis for axis in range(rank) if axis not in varying)
    if not with_first or 0 in axes:
        return axes
    if rank == 0:
        raise ValueError("a variational mask is shared along the first axis, but the input has none")
    return (0, *axes)
