"""Dropout as torch's own operators, for the files that torch.export, jit.trace and ONNX export write.

Such a file runs without this package, with torch's masks. Whatever follows the mode is `aten.dropout`, the one dropout
that pt2e switches off and on. Whatever drops always is `native_dropout`, which pt2e leaves alone.
"""

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from c2dropout import _torch
from c2dropout.functional.adapters import noise
from c2dropout.functional.arguments import is_traced_by_jit, unsupported
from c2dropout.kernels.mask.layout import Axes
from c2dropout.kernels.mask.shards import Shard
from c2dropout.kernels.operands import real_type


def is_recording() -> bool:
    """Whether one of those three is recording this thread's operations."""
    if is_dynamo_compiling():
        from c2dropout.functional.adapters.compile_time import is_exporting

        return bool(is_exporting())
    return is_traced_by_jit() or (torch.compiler.is_exporting() and _torch.is_recorded())


def takes(x: Tensor, generator: object, key: object, shard: Shard) -> bool:
    """Whether the call is being recorded, and asks for no mask that only this package can draw."""
    return key is None and generator is None and len(shard) == 0 and is_recording() and not unsupported(x)


def is_traced_for_quantization(value: object) -> bool:
    """Whether it is a proxy of the torch.fx trace with which FX quantization begins."""
    return isinstance(value, torch.fx.Proxy) and type(value.tracer).__name__ == "QuantizationTracer"


def dropout(
    x: Tensor, p: float | Tensor, training: bool, always: bool, inplace: bool, axes: Axes, alpha: bool
) -> Tensor:
    """In eval mode too, so that pt2e can switch it on. Nothing can do so in a trace or an ONNX file."""
    if not isinstance(p, Tensor) and p == 0:
        return x
    if not (training or always) and (is_traced_by_jit() or torch.onnx.is_in_onnx_export()):
        return x
    if axes or alpha or isinstance(p, Tensor):
        y = noise.apply(x, _noise(_ones_from(x, axes), p, training, always), p, alpha)
    else:  # Not in place: ONNX's exporter loses that one.
        y = _always(x, p) if always else torch.nn.functional.dropout(x, p, training)
    return x.copy_(y) if inplace else y


def _ones_from(x: Tensor, axes: Axes) -> Tensor:
    """Ones in the mask's shape, made from `x`. ONNX's optimizer would fold the dropout of a constant into one mask."""
    corner = x.detach()[tuple(slice(1 if axis in axes else None) for axis in range(x.dim()))]
    return (corner > 0).to(real_type(x.dtype)).clamp(min=1).contiguous()


def _always(x: Tensor, p: float) -> Tensor:
    y, kept = _torch.aten.native_dropout.default(x, p, True)
    return y * kept  # type: ignore[no-any-return]  # ONNX Runtime removes a Dropout whose mask nothing reads.


def _noise(ones: Tensor, p: float | Tensor, training: bool, always: bool) -> Tensor:
    if not isinstance(p, Tensor):
        return _always(ones, p) if always else torch.nn.functional.dropout(ones, p, training)
    # Torch's dropout takes no tensor for p, so here it only tells the mode: it leaves a 1 as it is just in eval mode.
    chance = p.reshape(()).to(ones)
    if not always:
        chance = chance * (torch.nn.functional.dropout(ones.new_ones(()), 0.5, training) != 1)
    return torch.where(torch.rand_like(ones) < chance, 0.0, 1 / (1 - chance))
