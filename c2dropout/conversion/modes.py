"""The operators that follow a module's mode. They become calls of modules and functions that know of it."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from c2dropout import nn
from c2dropout.conversion.recorder import Recorder
from c2dropout.conversion.script import Variable
from c2dropout.core import Operator
from c2dropout.core.passes.dropout_arguments import DROPOUTS, setting_blobs
from c2dropout.kernels.activations import activate
from c2dropout.operators.dropout.mode import ratio_in, shared_axes
from c2dropout.operators.tensor.orders import Order

Results = Sequence[Tensor | str]
"""A fake tensor for each output, or why it can have none."""


def _dropout(recorder: Recorder, op: Operator, x: Tensor, *others: Tensor) -> Results:
    args, kind, residual = op.args, op.definition.type, None
    ratio = recorder.number(others[-1]) if setting_blobs(op.definition) else ratio_in(args)
    if kind == "FusedDropout":
        has_bias, activation = args.bool("has_bias", False), args.string("activation", "") or None
        residual = others[has_bias] if args.bool("has_residual", False) else None
        (x,) = recorder.call(lambda *xs: [activate(activation, sum(xs[1:], xs[0]))], x, *others[:has_bias])
    is_per_sequence = args.bool("variational", False) and recorder.lines is not recorder.outermost
    axes = shared_axes(args, x.dim(), args.bool("variational", False) and not is_per_sequence)
    if kind == "AlphaDropout" and (axes or is_per_sequence):
        raise ValueError("alpha dropout with a shared mask has no module")
    options: dict[str, Any] = dict(always=args.bool("always", False), **(dict(axes=axes) if axes else {}))
    layer = (nn.AlphaDropout if kind == "AlphaDropout" else nn.Dropout)(ratio, **options)
    module = recorder.member(f"{recorder.subject}_dropout", layer)
    if is_per_sequence:
        with recorder.writing_to(recorder.outermost):
            ones = recorder.write("torch.ones", x.shape, dtype=x.dtype, device=x.device)
            factors = recorder.write("apply", module, ones)
        y = recorder.fake(x.shape, x.dtype, recorder.write("torch.mul", x, factors))
    else:
        y = recorder.fake(x.shape, x.dtype, recorder.write("apply", module, x))
    result = y if residual is None else recorder.call(lambda a, b: [a + b], y, residual)[0]
    return [result, f'"{op.definition.output[-1]}" is a mask, which a module\'s dropout does not return']


def _batch_norm(recorder: Recorder, op: Operator, x: Tensor, *others: Tensor) -> Results:
    engine, order = op.choose_engine(), Order.of(op)
    recorder.call(lambda *tensors: [engine(*tensors)], x, *others)  # For its checks.
    scale, bias, mean, variance = others
    statistics = [recorder.variable(each) for each in (mean, variance)]
    mode: Any = Variable("self.training")
    if not all(each.line and each.line.members and not each.varies for each in statistics):  # No buffers to update.
        mode, (mean, variance) = False, recorder.call(lambda *xs: [x.detach() for x in xs], mean, variance)
    settings = mode, 1 - op.args.float("momentum", 0.9), op.args.float("epsilon", 1e-5)
    (images,) = recorder.call(lambda x: [order.to_aten(x)], x)
    normed = recorder.write("torch.nn.functional.batch_norm", images, mean, variance, scale, bias, *settings)
    (y,) = recorder.call(lambda y: [order.from_aten(y)], recorder.fake(images.shape, x.dtype, normed))
    saved = (f'"{name}" is only for the gradient of {op.label}' for name in op.definition.output[3:])
    return [y, mean, variance, *saved]


MODAL: dict[str, Callable[..., Results]] = {**dict.fromkeys(DROPOUTS, _dropout), "SpatialBN": _batch_norm}
