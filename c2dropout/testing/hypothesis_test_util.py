"""Strategies and assertions for property tests of operators.

Importing it lifts hypothesis's deadline and its check on slow data, as Caffe2's did: a first run compiles kernels.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as numpy_strategies

from c2dropout import core, workspace
from c2dropout.core.passes.dropout_modes import settle_modes
from c2dropout.proto.caffe2_pb2 import CUDA, DeviceOption, OperatorDef
from c2dropout.testing import harness
from c2dropout.testing.device_checker import DeviceChecker
from c2dropout.testing.gradient_checker import GradientChecker, check_inferred_shapes
from c2dropout.testing.harness import DeviceOptions, temp_workspace
from c2dropout.testing.test_util import TestCase

__all__ = [
    "HypothesisTestCase", "arrays", "cpu_do", "cuda_do", "device_checker_device_options", "device_options", "dims",
    "elements_of_type", "expanded_device_options", "floats", "gcs", "gcs_cpu_only", "gcs_cuda_only", "gcs_gpu_only",
    "gcs_no_hip", "gpu_do", "gradient_checker_device_option", "runOpOnInput", "settings", "temp_workspace", "tensor",
    "tensor1d", "tensors", "tensors1d",
]  # fmt: skip

_suppressed = {HealthCheck.too_slow, *settings().suppress_health_check}
settings.register_profile("c2dropout", settings(), deadline=None, suppress_health_check=list(_suppressed))
settings.load_profile("c2dropout")

Strategy = st.SearchStrategy[Any]


def floats(min_value: float | None = None, max_value: float | None = None, **kwargs: Any) -> Strategy:
    """Floats that float32 holds exactly, unless another `width` is given. The bounds are rounded to that width."""
    width = kwargs.setdefault("width", 32)
    rounding = np.dtype(f"float{width}").type
    return st.floats(*(bound and float(rounding(bound)) for bound in (min_value, max_value)), **kwargs)


def dims(min_value: int = 1, max_value: int = 5) -> Strategy:
    """Lengths of an axis."""
    return st.integers(min_value, max_value)


def elements_of_type(dtype: Any = np.float32, filter_: Callable[[Any], bool] | None = None) -> Strategy:
    """Floats between -1 and 1, integers from 0 up, or bools."""
    kind = np.dtype(dtype)
    elements: Strategy
    if kind.kind == "f":
        elements = floats(-1, 1, width=8 * kind.itemsize)
    elif kind.kind in "iu":
        elements = st.integers(0, np.iinfo(kind).max)
    elif kind.kind == "b":
        elements = st.booleans()
    else:
        raise ValueError(f"there are no default elements for {kind}; pass elements=")
    return elements if filter_ is None else elements.filter(filter_)


def arrays(
    dims: Sequence[int], dtype: Any = np.float32, elements: Strategy | None = None, unique: bool = False
) -> Strategy:
    """Arrays of the shape `dims`, filled from `elements` or else `elements_of_type`."""
    chosen = elements_of_type(dtype) if elements is None else elements
    # Old tests pass st.floats() of width 64 for float32 arrays, which hypothesis would refuse.
    kind = np.dtype(dtype)
    return numpy_strategies.arrays(
        dtype, tuple(dims), elements=chosen.map(lambda value: kind.type(value).item()), unique=unique
    )


def _shapes(min_dim: int, max_dim: int, **sizes: int) -> Strategy:
    return st.lists(dims(**sizes), min_size=min_dim, max_size=max_dim)


def tensor(
    min_dim: int = 1,
    max_dim: int = 4,
    dtype: Any = np.float32,
    elements: Strategy | None = None,
    unique: bool = False,
    **kwargs: int,
) -> Strategy:
    """Arrays with `min_dim` to `max_dim` axes, each from `min_value` to `max_value` long."""
    return _shapes(min_dim, max_dim, **kwargs).flatmap(lambda shape: arrays(shape, dtype, elements, unique))


def tensor1d(
    min_len: int = 1, max_len: int = 64, dtype: Any = np.float32, elements: Strategy | None = None
) -> Strategy:
    """Vectors from `min_len` to `max_len` long."""
    return tensor(1, 1, dtype, elements, min_value=min_len, max_value=max_len)


def tensors(
    n: int, min_dim: int = 1, max_dim: int = 4, dtype: Any = np.float32, elements: Strategy | None = None, **kwargs: int
) -> Strategy:
    """Lists of `n` arrays of one shape."""
    shapes = _shapes(min_dim, max_dim, **kwargs)
    return shapes.flatmap(lambda shape: st.lists(arrays(shape, dtype, elements), min_size=n, max_size=n))


def tensors1d(
    n: int, min_len: int = 1, max_len: int = 64, dtype: Any = np.float32, elements: Strategy | None = None
) -> Strategy:
    """Lists of `n` vectors of one length."""
    return tensors(n, 1, 1, dtype, elements, min_value=min_len, max_value=max_len)


cpu_do = DeviceOption()
cuda_do = gpu_do = DeviceOption(device_type=CUDA)
_gpus = [DeviceOption(device_type=CUDA, device_id=i) for i in range(workspace.NumCudaDevices())]
device_options = [cpu_do, *([cuda_do] if _gpus else [])]
expanded_device_options = [cpu_do, *_gpus]


def device_checker_device_options() -> Strategy:
    """The list of the CPU and, if there is one, the first GPU."""
    return st.just(device_options)


def gradient_checker_device_option() -> Strategy:
    """One of those devices."""
    return st.sampled_from(device_options)


# `@given(**gcs)` supplies `gc`, one device for gradient and reference checks, and `dc`, all for device checks.
gcs = gcs_no_hip = {"gc": gradient_checker_device_option(), "dc": device_checker_device_options()}
gcs_cpu_only = {"gc": st.just(cpu_do), "dc": st.just([cpu_do])}
gcs_cuda_only = gcs_gpu_only = {"gc": st.just(cuda_do), "dc": st.just([cuda_do])}


def runOpOnInput(
    device_option: DeviceOption, op: OperatorDef, inputs: Sequence[Any], input_device_options: DeviceOptions = None
) -> list[Any]:
    """The outputs of one run in a scratch workspace."""
    op = harness.seeded_copy(op, OperatorDef, device_option)
    with temp_workspace():
        harness.feed_inputs(op, inputs, input_device_options)
        workspace.RunOperatorOnce(op)
        return workspace.FetchBlobs(op.output)


class HypothesisTestCase(TestCase):
    """Assertions about one operator. Each runs it in a scratch workspace."""

    def assertDeviceChecks(
        self,
        device_options: Sequence[DeviceOption],
        op: OperatorDef,
        inputs: Sequence[Any],
        outputs_to_check: Sequence[int],
        input_device_options: DeviceOptions = None,
        threshold: float = 0.01,
    ) -> None:
        """The outputs at these positions are the same on every device."""
        same = DeviceChecker(threshold, device_options).CheckSimple(op, inputs, outputs_to_check, input_device_options)
        self.assertTrue(same, f"{op.type} gives different results on different devices")

    def assertGradientChecks(
        self,
        device_option: DeviceOption,
        op: OperatorDef,
        inputs: Sequence[Any],
        outputs_to_check: int,
        outputs_with_grads: Sequence[int],
        grad_ops: Sequence[OperatorDef] | None = None,
        threshold: float = 0.005,
        stepsize: float = 0.05,
        input_device_options: DeviceOptions = None,
        ensure_outputs_are_inferred: bool = False,
    ) -> None:
        """Asserts that `GradientChecker.CheckSimple` passes. Despite its name, `outputs_to_check` picks an input."""
        checker = GradientChecker(stepsize, threshold, device_option, input_device_options=input_device_options)
        right, gradient, estimate = checker.CheckSimple(
            op, inputs, outputs_to_check, outputs_with_grads, grad_ops, None, ensure_outputs_are_inferred
        )
        name = op.input[outputs_to_check]
        self.assertTrue(right, f'{op.type}: the gradient of "{name}" is\n{gradient}\nbut differences give\n{estimate}')

    def assertReferenceChecks(
        self,
        device_option: DeviceOption,
        op: OperatorDef,
        inputs: Sequence[Any],
        reference: Callable[..., Sequence[Any]],
        input_device_options: DeviceOptions = None,
        threshold: float = 1e-4,
        output_to_grad: str | None = None,
        grad_reference: Callable[..., Sequence[Any]] | None = None,
        atol: float | None = None,
        outputs_to_check: Sequence[int] | None = None,
        ensure_outputs_are_inferred: bool = False,
    ) -> list[Any]:
        """The outputs equal `reference(*inputs)`, and their inferred shapes are right. Returns the outputs.

        With `grad_reference(gradient, outputs, inputs)`, the output named `output_to_grad` is fed back as its own
        gradient, and the inputs' gradients are compared too. A None among them is skipped.
        """
        op = harness.seeded_copy(op, OperatorDef, device_option)
        positions = range(len(op.output)) if outputs_to_check is None else outputs_to_check
        atol = threshold if atol is None else atol
        grad_name = f"{output_to_grad}_grad"
        if grad_reference is not None:
            if output_to_grad is None:
                raise TypeError("grad_reference needs output_to_grad")
            operators, gradients = core.GradientRegistry.GetBackwardPass([op], {output_to_grad: grad_name})
            settle_modes([op, *operators])

        def compare(name: str, actual: Any, wanted: Any) -> None:
            message = f'{op.type}: "{name}" differs from the reference'
            if np.asarray(actual).dtype.kind in "OS":
                np.testing.assert_array_equal(actual, wanted, message)
            else:
                np.testing.assert_allclose(actual, wanted, threshold, atol, err_msg=message)

        with temp_workspace():
            harness.feed_inputs(op, inputs, input_device_options)
            check_inferred_shapes(op, ensure_outputs_are_inferred)
            expected = reference(*inputs)
            if not isinstance(expected, tuple | list) or len(expected) != len(positions):
                raise TypeError(f"the reference must return a tuple or list of {len(positions)} outputs")
            outputs = workspace.FetchBlobs(op.output[position] for position in positions)
            for position, actual, wanted in zip(positions, outputs, expected, strict=True):
                compare(op.output[position], actual, wanted)
            if grad_reference is None or output_to_grad is None:
                return outputs

            output_grad = workspace.FetchBlob(output_to_grad)
            workspace.feed_tensor(grad_name, workspace.fetch_tensor(output_to_grad).clone())
            workspace.RunOperatorsOnce(operators)
            wanted_grads = grad_reference(output_grad, expected, inputs)
            for name, value, wanted in zip(op.input, inputs, wanted_grads, strict=False):
                if wanted is None:
                    continue
                self.assertIn(name, gradients, f'{op.type} gives no gradient for "{name}"')
                if isinstance(wanted, tuple):  # A sparse gradient, as (values, indices).
                    indices, values = workspace.FetchBlobs(gradients[name])
                    compare(f"{name}_grad", values, wanted[0])
                    compare(f"{name}_grad", indices, wanted[1])
                else:
                    compare(f"{name}_grad", harness.fetch_gradient(gradients[name], value.shape), wanted)
            return outputs

    def assertValidationChecks(
        self,
        device_option: DeviceOption,
        op: OperatorDef,
        inputs: Sequence[Any],
        validator: Callable[..., object],
        input_device_options: DeviceOptions = None,
        as_kwargs: bool = True,
        init_net: Any = None,
    ) -> None:
        """Runs the operator, and passes its inputs and outputs to `validator`: by name, or as two lists."""
        op = harness.seeded_copy(op, OperatorDef, device_option)
        with temp_workspace():
            harness.feed_inputs(op, inputs, input_device_options)
            if init_net is not None:
                workspace.RunNetOnce(init_net)
            workspace.RunOperatorOnce(op)
            outputs = workspace.FetchBlobs(op.output)
        if as_kwargs:
            validator(**dict(zip([*op.input, *op.output], [*inputs, *outputs], strict=True)))
        else:
            validator(inputs=inputs, outputs=outputs)

    def assertRunOpRaises(
        self,
        device_option: DeviceOption,
        op: OperatorDef,
        inputs: Sequence[Any],
        input_device_options: DeviceOptions = None,
        exception: Any = (Exception,),
        regexp: str | None = None,
    ) -> None:
        """Creating or running the operator raises `exception`, with a message that matches `regexp`."""
        with self.assertRaisesRegex(exception, regexp or "."):
            runOpOnInput(device_option, op, inputs, input_device_options)
