"""Compares gradients with finite differences."""

import logging
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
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

__all__ = ["GradientChecker", "NetGradientChecker", "getGradientForOp"]

Array = np.ndarray[Any, Any]

_logger = logging.getLogger(__name__)
_MOST_SUSPECTS = 32


def getGradientForOp(op: caffe2_pb2.OperatorDef) -> tuple[list[caffe2_pb2.OperatorDef], list[Any]]:
    """The gradient operators that read `<output>_grad` for every output, and the gradient of each input."""
    return core.GradientRegistry.GetGradientForOp(op, [f"{name}_grad" for name in op.output])


def _differences(
    loss: Callable[[torch.Tensor], float], point: Any, step: float, positions: Iterable[int]
) -> Iterator[tuple[float, float, float]]:
    """For each position, the losses above and below it, and the distance that the point's type could really move."""
    tensor = point.detach().cpu() if isinstance(point, torch.Tensor) else torch.from_numpy(np.array(point))
    moved = tensor.clone(memory_format=torch.contiguous_format)
    if moved.dtype is torch.bool:
        raise TypeError("an input of bools has no gradient to check")
    step = step if moved.is_floating_point() else max(round(step), 1)
    flat = moved.view(-1)
    for position in positions:
        value, samples = flat[position].item(), []
        for trial in (value + step, value - step):
            flat[position] = trial
            samples.append((flat[position].item(), loss(moved)))
        flat[position] = value
        (above, high), (below, low) = samples
        if above == below:
            raise ValueError(f"a step of {step} is too small to change {value} in {moved.dtype}")
        yield high, low, above - below


def _estimate(loss: Callable[[torch.Tensor], float], point: Any, step: float, gradient: Array, is_full: bool) -> Array:
    """Central differences. Unless `is_full`, all but the first and last three elements are taken from `gradient`."""
    estimate = np.zeros(np.shape(point))
    if estimate.shape == gradient.shape:
        estimate[...] = gradient
    positions = [i for i in range(estimate.size) if is_full or not 3 <= i < estimate.size - 3]
    estimate.flat[positions] = [(high - low) / run for high, low, run in _differences(loss, point, step, positions)]
    return estimate


def _linear_coefficients(shape: Sequence[int]) -> Array:
    return np.asarray(np.random.default_rng(0).choice([-1, -0.75, -0.5, 0.5, 0.75, 1], tuple(shape)))


def _agree(gradient: Array, estimate: Array, threshold: float) -> bool:
    return gradient.shape == estimate.shape and np.allclose(gradient, estimate, rtol=threshold, atol=threshold)


class GradientChecker:
    """Checks one operator's gradient, with the sum of y * y / 2 over its outputs y as the loss.

    As in Caffe2, it checks the first and last three elements, or all if CAFFE2_FULL_GRAD_CHECK is 1. That loss sends no
    gradient to an output of zero, so a gradient that forgot a mask would pass. A second check therefore sends one
    everywhere, and none of it may reach an element that the outputs do not depend on. Each run creates the operator
    anew with one seed, so masks repeat.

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

        def forward(value: Any) -> list[Array]:
            values = [value if each == name else given for each, given in zip(op.input, inputs, strict=False)]
            harness.feed_inputs(op, values, devices)
            workspace.RunOperatorOnce(op)
            return [workspace.FetchBlob(each).astype(np.float64) for each in outputs]

        def backward(is_linear: bool) -> Array:
            forward(point)
            for output in outputs:
                y = workspace.fetch_tensor(output)
                arriving = torch.from_numpy(_linear_coefficients(y.shape)).to(y) if is_linear else y.clone()
                workspace.feed_tensor(f"{output}_grad", arriving)
            workspace.RunOperatorsOnce(grad_ops)
            return np.asarray(harness.fetch_gradient(result, point))

        def squares(value: Any) -> float:
            return sum(float(np.square(y).sum()) for y in forward(value)) / 2

        with harness.temp_workspace(self._workspace_name):
            if ensure_outputs_are_inferred:
                harness.feed_inputs(op, inputs, devices)
                run_with_inference(op, op.output, required=True)
            gradient, is_full = backward(is_linear=False), os.environ.get("CAFFE2_FULL_GRAD_CHECK") == "1"
            estimate = _estimate(squares, point, self._stepsize, gradient, is_full)
            if not _agree(gradient, estimate, self._threshold):
                return False, gradient, estimate
            if gradient.all():
                return True, gradient, estimate
            linear, unmoved = backward(is_linear=True), forward(point)
            suspects = np.flatnonzero((gradient == 0) & (abs(linear) > self._threshold))[:_MOST_SUSPECTS].tolist()
            changes = _differences(
                lambda value: not all(map(np.array_equal, forward(value), unmoved)), point, self._stepsize, suspects
            )
            idle = [i for i, (high, low, _) in zip(suspects, changes, strict=True) if not high and not low]
        if not idle:
            return True, gradient, estimate
        estimate = linear.copy()
        estimate.flat[idle] = 0
        return False, linear, estimate


def run_with_inference(op: caffe2_pb2.OperatorDef, names: Sequence[str], required: bool) -> None:
    """Runs an operator in the workspace, and compares these outputs with what inference says of them.

    A difference is logged. It raises if `required` is set, which a missing shape then does too, or if
    CAFFE2_ASSERT_SHAPEINFERENCE is 1.
    """
    problems, shapes, types = [], dict[str, list[int]](), dict[str, int]()
    try:
        shapes, types = workspace.InferShapesAndTypes([caffe2_pb2.NetDef(op=[op])])
    except core.OperatorError as error:
        problems.append(f"inference fails: {error}")
    workspace.RunOperatorOnce(op)
    real_shapes, real_types = workspace.InferShapesAndTypes([])
    for name in names:
        inferred, real = (shapes.get(name), types.get(name)), (real_shapes.get(name), real_types.get(name))
        if name in real_shapes and (required or name in shapes) and inferred != real:
            problems.append(f'output "{name}" has shape and type {real}, but {inferred} is inferred')
    for problem in problems:
        if required or os.environ.get("CAFFE2_ASSERT_SHAPEINFERENCE") == "1":
            raise AssertionError(f"{op.type}: {problem}")
        _logger.warning("%s: %s", op.type, problem)


class _NetRuns:
    """A seeded copy of a net, with and without its gradient operators, that runs in the current workspace."""

    def __init__(self, net: core.Net, losses: Sequence[BlobLike], input_values: Mapping[Any, Any] | None) -> None:
        self.forward = harness.seeded_copy(as_net_definition(net), caffe2_pb2.NetDef, None)
        self.whole = core.Net(self.forward)
        self._gradients = self.whole.AddGradientOperators(losses)
        settle_modes([*self.forward.op, *self.whole.Proto().op[len(self.forward.op) :]])
        self.values = {blob_name(key): value for key, value in (input_values or {}).items()}

    def run(self, definition: Any, changed: Mapping[str, Any]) -> None:
        for key, value in {**self.values, **changed}.items():
            reader = next((op for op in self.forward.op if key in op.input), caffe2_pb2.OperatorDef())
            workspace.FeedBlob(key, value, device_option_of(reader, self.forward))
        workspace.RunNetOnce(definition)

    def gradient(self, name: str) -> Array:
        if name not in self._gradients:
            raise AssertionError(f'no gradient reaches "{name}"')
        return np.asarray(harness.fetch_gradient(self._gradients[core.BlobReference(name)], workspace.FetchBlob(name)))


class NetGradientChecker:
    """Checks a whole net. Its masks repeat from run to run, as GradientChecker's do."""

    @staticmethod
    def CompareNets(
        nets: Sequence[core.Net],
        outputs: Sequence[Sequence[BlobLike]],
        outputs_with_grad_ids: Sequence[int],
        inputs_with_grads: Sequence[BlobLike],
        input_values: Mapping[Any, Any] | None = None,
        threshold: float = 1e-7,
        print_net_images: bool = False,
    ) -> None:
        """Asserts that nets give the same outputs and gradients, in the current workspace.

        Args:
            outputs, outputs_with_grad_ids: Each net's outputs, and the positions of those that make up the loss.
            inputs_with_grads, input_values: The blobs whose gradients are compared, and arrays to feed by name.
            print_net_images: Must be False. `net_drawer` draws nets.
        """
        if print_net_images:
            raise ValueError("CompareNets: print_net_images is not supported; draw the nets with net_drawer")
        first: dict[str, Any] = {}
        for net, names in zip(nets, outputs, strict=True):
            runs = _NetRuns(net, [names[i] for i in outputs_with_grad_ids], input_values)
            runs.run(runs.whole, {})
            found = {f"output {i}": workspace.FetchBlob(name) for i, name in enumerate(names)}
            found |= {f'the gradient of "{name!s}"': runs.gradient(blob_name(name)) for name in inputs_with_grads}
            first = first or found
            if len(found) != len(first):
                raise AssertionError("the nets have different numbers of outputs")
            for what, value in found.items():
                np.testing.assert_allclose(value, first[what], threshold, threshold, err_msg=f"{what} differs")

    @staticmethod
    def Check(
        net: core.Net,
        outputs_with_grad: Sequence[BlobLike],
        input_values: Mapping[Any, Any],
        input_to_check: BlobLike,
        step_size: float = 0.0001,
        threshold: float = 0.05,
        print_net: bool = True,
    ) -> tuple[float, float]:
        """Compares the gradient of the sum of `outputs_with_grad` with central differences. `net` is left as it is.

        Args:
            input_values, input_to_check: Arrays by blob name, and the name of the one to check. They are fed to the
                current workspace, which must hold the parameters.
        Returns:
            The mean and the largest difference.
        Raises:
            AssertionError: The gradient is absent, or not within `threshold`. `print_net` adds the net to a mismatch.
        """
        runs, name = _NetRuns(net, outputs_with_grad, input_values), blob_name(input_to_check)

        def loss(point: Any) -> float:
            runs.run(runs.forward, {name: point})
            return sum(float(workspace.FetchBlob(each).sum(dtype=np.float64)) for each in outputs_with_grad)

        runs.run(runs.whole, {})
        gradient = runs.gradient(name)
        estimate = _estimate(loss, runs.values[name], step_size, gradient, is_full=True)
        if not _agree(gradient, estimate, threshold):
            shown = f"\nin the net\n{runs.whole.Proto()}" if print_net else ""
            raise AssertionError(f'the gradient of "{name}" is\n{gradient}\nbut differences give\n{estimate}{shown}')
        errors = abs(gradient - estimate)
        return float(errors.sum() / max(errors.size, 1)), float(errors.max(initial=0))
