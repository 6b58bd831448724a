"""Copies, within a device and between the CPU and a GPU."""

from torch import Tensor

from c2dropout.core import Gradient, Operator, register_gradient, register_operator, stops_gradient
from c2dropout.core.devices import HOST
from c2dropout.core.registry import Run
from c2dropout.core.runtime.blobs import Sharing, tie_to

_OPPOSITES = {
    "Copy": "Copy",
    "CopyCPUToGPU": "CopyGPUToCPU",
    "CopyGPUToCPU": "CopyCPUToGPU",
    "CopyFromCPUInput": "EnsureCPUOutput",
    "EnsureCPUOutput": "CopyFromCPUInput",
}


def _to_own_device(op: Operator) -> Run:
    (y,) = op.outputs

    def run(x: Tensor) -> None:
        if x.is_cpu and x.numel() == 1 and op.device.type == "cuda":
            y.like(x).fill_(x.item())  # A copy would wait for the GPU, and could not be part of a CUDA graph.
        else:
            y.copy(x)

    return run


def _to_host(op: Operator) -> Run:
    return lambda x: op.outputs[0].copy(x, HOST)


for _name in _OPPOSITES:
    _is_to_host = _name in ("CopyGPUToCPU", "EnsureCPUOutput")
    register_operator(
        _name,
        inputs=1,
        outputs=1,
        in_place=True,
        any_device=[0],
        shapes=lambda args, x: [x],
        writes_to_host=_is_to_host,
        devices=["cuda"] if "GPU" in _name else ["cpu", "cuda"],
    )(_to_host if _is_to_host else _to_own_device)

register_operator("StopGradient", inputs=1, outputs=1, in_place=True)(_to_own_device)
stops_gradient("StopGradient")


@register_gradient(*_OPPOSITES)
def copy_rule(g: Gradient) -> None:
    g.emit(_OPPOSITES[g.forward.type], [g.output_grad()], [g.input_grad()])


@register_operator("Alias", inputs=1, outputs=1, in_place=True, opaque=[0], shapes=lambda args, x: [x])
def alias(op: Operator) -> Run:
    """Y is another name for X's memory. A later write to either shows in both, unless it changes the size or type."""
    (source,), (target,) = op.input_blobs, op.output_blobs

    def run(x: object) -> None:
        if tie_to(source, target, x) and op.clock is None:  # No other net sees the blobs of a step net.
            Sharing.changes += 1

    return run


@register_gradient("Alias")
def alias_rule(g: Gradient) -> None:
    g.pass_on(0, g.output_flows[0])


@register_operator("CopyOnDeviceLike", inputs=2, outputs=1, any_device=[0, 1], shapes=lambda args, x, model: [x])
def copy_beside(op: Operator) -> Run:
    """Y = CopyOnDeviceLike(X, model): X on the device that `model` is on."""
    return lambda x, model: op.outputs[0].copy(x, model.device)


@register_gradient("CopyOnDeviceLike")
def copy_beside_rule(g: Gradient) -> None:
    g.emit("CopyOnDeviceLike", [g.output_grad(), g.inputs[0]], [g.input_grad()])
