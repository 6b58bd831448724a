"""The MT19937 engine for Dropout, which draws the masks of the original Caffe2's seeded CPU operator."""

import torch
from torch import Tensor

from c2dropout import kernels
from c2dropout.core import Operator, register_engine
from c2dropout.core.devices import HOST
from c2dropout.core.passes.dropout_arguments import shares_its_mask
from c2dropout.core.registry import Run
from c2dropout.core.runtime.blobs import Mask
from c2dropout.kernels import operands
from c2dropout.kernels.mask import packing
from c2dropout.operators.dropout.mode import Mode


@register_engine("Dropout", "MT19937")
def dropout_mt19937(op: Operator) -> Run | None:
    if shares_its_mask(op.args) or op.args.bool("variational", False):
        return None  # The original has neither.
    mode = Mode(op)
    if mode.is_test:
        return None
    twisters = op.randomness.twisters(op.mask_stream.seed if op.random_seed is None else op.random_seed)
    y, mask = op.outputs

    def run(x: Tensor, ratio: Tensor | None = None, is_test: Tensor | None = None) -> None:
        operands.check_dtype(x.dtype)
        p, bits = mode.ratio(ratio, is_test), None
        if p == 0:
            y.copy(x)
        else:
            draws = torch.empty(x.shape, dtype=torch.float64, device=HOST)
            for step, part in enumerate(draws if op.clock and op.clock.whole_sequence else [draws]):
                part.uniform_(generator=twisters.at(step + (op.clock.step if op.clock else 0)))
            bits = packing.pack((draws < 1 - p).to(x.device))
            kernels.apply(x, p, bits, out=y.like(x))
        mask.set(Mask(bits, x.shape, op.device, p, ratio is not None))

    return run
