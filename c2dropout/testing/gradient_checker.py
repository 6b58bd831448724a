"""Compares gradients with finite differences."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from c2dropout import core, workspace
from c2dropout.core.building.net import as_net_definition
from c2dropout.core.building.references import BlobLike, blob_name
from c2dropout.core.passes.dropout_modes import settle_modes
from c2dropout.core.runtime.executor import device_option_of
from c2dropout.proto import caffe2_pb2
from c2dropout.testing import harness
from c2dropout.testing.harness import DeviceOptions

__all__ = ["GradientChecker", "NetGradientChecker"]

Array = np.ndarray[Any, Any]


def _estimate(loss: Callable[[torch.Tensor], float], point: Any, step: float) -> Array:
    """Central differences, over the step that the point's type could really take."""
    tensor = point.detach().cpu() if isinstance(point, torch.Tensor) else torch.from_numpy(np.array(point))
    moved = tensor.clone(memory_format=torch.contiguous_format)
    if not moved.is_floating_point():
        raise TypeError(f"only a floating-point input has a gradient to check, got {moved.dtype}")
    flat, derivatives = moved.view(-1), []
    for position, value in enumerate(flat.tolist()):
        samples = []
        for trial in (value + step, value - step):
            flat[position] = trial
            samples.append((flat[position].item(), loss(moved)))
        flat[position] = value
        (above, high), (below, low) = samples
        if above == below:
            raise ValueError(f"a step of {step} is too small to change {value} in {moved.dtype}")
        derivatives.append((high - low) / (above - below))
    return np.array(derivatives).reshape(moved.shape)


def _linear_coefficients(shape: Sequence[int]) -> Array:
    return np.asarray(np.random.default_rng(0).choice([-1, -0.75, -0.5, 0.5, 0.75, 1], tuple(shape)))


def _agree(gradient: Array, estimate: Array, threshold: float) -> bool:
    return gradient.shape == estimate.shape and np.allclose(gradient, estimate, rtol=threshold, atol=threshold)


class GradientChecker:
    """Checks one operator's gradient, with the sum of y * y / 2 + r * y over its outputs y as the loss.

    r is fixed, and is never zero. Without it, the gradient that comes in would be zero wherever the output is, and a
    gradient that forgot a mask would pass. Each run creates the operator anew with one seed, so masks repeat.

    Args:
        stepsize, threshold: The step of the finite differences, and the relative and absolute tolerance.
        device_option, input_device_options: The operator's device, and by name those of any inputs that differ.
        workspace_name: A scratch workspace, which is emptied before and after each check.
    """

    def __init__(
        self,
        stepsize: float,
        threshold: float,
        device_option: caffe2_pb2.DeviceOption | None = None,
        workspace_name: str = "gradient_check",
        input_device_options: DeviceOptions = None,
    ) -> None:
        self._stepsize = stepsize
        self._threshold = threshold
        self._device_option = device_option
        self._workspace_name = workspace_name
        self._input_device_options = input_device_options

    def CheckSimple(
        self,
        op: caffe2_pb2.OperatorDef,
        inputs: Sequence[Any],
        input_to_check: int,
        outputs_with_grads: Sequence[int],
        grad_ops: Sequence[caffe2_pb2.OperatorDef] | None = None,
        input_device_options: DeviceOptions = None,
        ensure_outputs_are_inferred: bool = False,
    ) -> tuple[bool, Array, Array]:
        """Compares the gradient of one input with central differences.

        Args:
            inputs, input_to_check: A value for each of the operator's inputs, and the position of the one to check.
            outputs_with_grads: The positions of the outputs that make up the loss.
            grad_ops: Replace the registered gradient. They read `<output>_grad`, and write `<input>_grad`.
            ensure_outputs_are_inferred: Also raises AssertionError unless shape inference is right for each output.
        Returns:
            Whether the two agree within the threshold, the gradient, and its estimate.
        """
        op = harness.seeded_copy(op, caffe2_pb2.OperatorDef, self._device_option)
        devices = input_device_options or self._input_device_options
        name, point = op.input[input_to_check], inputs[input_to_check]
        outputs = [op.output[position] for position in outputs_with_grads]
        result: Any = f"{name}_grad"
        if grad_ops is None:
            seeds = {each: f"{each}_grad" for each in outputs}
            grad_ops, gradients = core.GradientRegistry.GetBackwardPass([op], seeds)
            if name not in gradients:
                raise ValueError(f'{op.type} gives no gradient for input "{name}"')
            result = gradients[name]
        grad_ops = [harness.seeded_copy(each, caffe2_pb2.OperatorDef, op.device_option) for each in grad_ops]
        settle_modes([op, *grad_ops])

        def loss(value: Any) -> float:
            values = [value if each == name else given for each, given in zip(op.input, inputs, strict=True)]
            harness.feed_inputs(op, values, devices)
            workspace.RunOperatorOnce(op)
            results = [workspace.FetchBlob(each).astype(np.float64) for each in outputs]
            return sum(float((y * (y / 2 + _linear_coefficients(y.shape))).sum()) for y in results)

        with harness.temp_workspace(self._workspace_name):
            if ensure_outputs_are_inferred:
                harness.feed_inputs(op, inputs, devices)
                check_inferred_shapes(op, required=True)
            loss(point)
            for output in outputs:
                y = workspace.fetch_tensor(output)
                workspace.feed_tensor(f"{output}_grad", y + torch.from_numpy(_linear_coefficients(y.shape)).to(y))
            workspace.RunOperatorsOnce(grad_ops)
            gradient = harness.fetch_gradient(result, point.shape)
            estimate = _estimate(loss, point, self._stepsize)
        return _agree(gradient, estimate, self._threshold), gradient, estimate


def check_inferred_shapes(op: caffe2_pb2.OperatorDef, required: bool) -> None:
    """Runs an operator on the inputs in the workspace, and compares its outputs with what inference says of them."""
    shapes, types = workspace.InferShapesAndTypes([caffe2_pb2.NetDef(op=[op])])
    workspace.RunOperatorOnce(op)
    real_shapes, real_types = workspace.InferShapesAndTypes([])
    for name in op.output:
        if name in real_shapes and (required or name in shapes):
            inferred, real = (shapes.get(name), types.get(name)), (real_shapes[name], real_types[name])
            if inferred != real:
                raise AssertionError(
                    f'{op.type}: output "{name}" has shape and type {real}, but {inferred} is inferred'
                )


class NetGradientChecker:
    """Checks a whole net. Its masks repeat from run to run, as GradientChecker's do."""

    @staticmethod
    def Check(
        net: core.Net,
        outputs_with_grad: Sequence[BlobLike],
        input_values: Mapping[Any, Any],
        input_to_check: BlobLike,
        step_size: float = 0.0001,
        threshold: float = 0.05,
        print_net: bool = True,
    ) -> None:
        """Compares the gradient of the sum of `outputs_with_grad` with central differences. `net` is left as it is.

        Args:
            input_values, input_to_check: Arrays by blob name, and the name of the one to check. They are fed to the
                current workspace, which must hold the parameters.
        Raises:
            AssertionError: The gradient is absent, or not within `threshold`. `print_net` adds the net to a mismatch.
        """
        forward = harness.seeded_copy(as_net_definition(net), caffe2_pb2.NetDef, None)
        whole = core.Net(forward)
        gradients = whole.AddGradientOperators(outputs_with_grad)
        settle_modes([*forward.op, *whole.Proto().op[len(forward.op) :]])
        values = {blob_name(key): value for key, value in input_values.items()}
        name = blob_name(input_to_check)
        if name not in gradients:
            raise AssertionError(f'no gradient reaches "{name}"')

        def run(definition: Any, point: Any) -> float:
            for key, value in {**values, name: point}.items():
                reader = next((op for op in forward.op if key in op.input), caffe2_pb2.OperatorDef())
                workspace.FeedBlob(key, value, device_option_of(reader, forward))
            workspace.RunNetOnce(definition)
            return sum(float(workspace.FetchBlob(each).sum(dtype=np.float64)) for each in outputs_with_grad)

        run(whole, values[name])
        gradient = harness.fetch_gradient(gradients[core.BlobReference(name)], values[name].shape)
        estimate = _estimate(lambda point: run(forward, point), values[name], step_size)
        if not _agree(gradient, estimate, threshold):
            shown = f"\nin the net\n{whole.Proto()}" if print_net else ""
            raise AssertionError(f'the gradient of "{name}" is\n{gradient}\nbut differences give\n{estimate}{shown}')
