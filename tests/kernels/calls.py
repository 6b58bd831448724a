"""The fused planners as functions of tensors, on any back end."""

from typing import Any, NamedTuple

import torch

from c2dropout import kernels
from c2dropout.functional.keys import to_tensor
from c2dropout.kernels import fused, norm, plans
from c2dropout.kernels.mask.key import DeviceKey
from c2dropout.kernels.mask.layout import mask_size
from c2dropout.kernels.mask.packing import packed_size
from c2dropout.kernels.mask.shards import WHOLE
from c2dropout.kernels.operands import real_type


def bits_for(x, axes=()):
    return x.new_empty(packed_size(mask_size(x.shape, axes)), dtype=torch.uint8)


class Masking(NamedTuple):
    """The mask is drawn with `key`, or else read from `bits`, or else keeps everything."""

    p: float = 0.0
    key: Any = None
    bits: Any = None
    runs: Any = WHOLE

    def run(self, planner, options, tensors, backend, after=()):
        """A back end with `uploads` gets the key and the ratio in the GPU's memory, as in a graph."""
        rule, key, ratio = kernels.rule_for(self.p), self.key, None
        if device := getattr(backend, "uploads", None):
            rule, ratio = kernels.rule_for(0.0), torch.tensor(self.p, dtype=torch.float64, device=device)
            key = key and DeviceKey(to_tensor(key, device))
        return plans.run(planner, options, (*tensors, ratio, *after), rule, key, backend)


def fused_forward(
    x, masking, bias=None, activation=None, residual=None, *, out=None, saved_bits=None, saved_key=None, backend=None
):
    tensors = x, bias, residual, out, saved_bits, masking.bits
    return masking.run(fused.plan_forward, (activation, masking.runs), tensors, backend, [saved_key])[0]


def fused_backward(dy, masking, dtype, width=None, activation=None, x=None, bias=None, *, backend=None):
    options = activation, masking.runs, dtype, width and ((width,), real_type(dy.dtype))
    return masking.run(fused.plan_backward, options, (dy, masking.bits, x, bias, None), backend)


def norm_forward(x, masking, residual, weight, bias, kind, eps, *, backend=None):
    return masking.run(norm.plan_forward, (kind, eps, masking.runs), (x, residual, weight, bias), backend)


class NormGradients(NamedTuple):
    x: Any
    residual: Any
    parameters: Any


def norm_backward(dy, masking, total_grad, total, statistics, weight, kind, dtype, *, backend=None):
    tensors = dy, total_grad, total, statistics, weight
    return NormGradients(*masking.run(norm.plan_backward, (kind, masking.runs, dtype, None), tensors, backend)[:3])
