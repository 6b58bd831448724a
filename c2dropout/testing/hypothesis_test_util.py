"""Strategies and assertions for property tests of operators.

Importing it lifts hypothesis's deadline and its check on slow data, as Caffe2's did: a first run compiles kernels.
"""

import os
from collections.abc import Callable, Sequence
from typing import Any

import hypothesis
import numpy as np
from hypothesis import strategies as st
from hypothesis.extra import numpy as numpy_strategies

from c2dropout import core, workspace
from c2dropout.core.passes.dropout_modes import settle_modes
from c2dropout.proto.caffe2_pb2 import CUDA, DeviceOption, DeviceTypeProto, NetDef, OperatorDef
from c2dropout.testing import harness
from c2dropout.testing.device_checker import DeviceChecker
from c2dropout.testing.gradient_checker import GradientChecker, run_with_inference
from c2dropout.testing.harness import DeviceOptions, temp_workspace
from c2dropout.testing.test_util import TestCase

__all__ = [
    "HypothesisTestCase", "arrays", "cpu_do", "cuda_do", "device_checker_device_options", "device_options", "dims",
    "elements_of_type", "expanded_device_options", "floats", "gcs", "gcs_cpu_only", "gcs_cuda_only", "gcs_gpu_only",
    "gcs_no_hip", "gpu_do", "gradient_checker_device_option", "hip_do", "is_sandcastle", "is_travis", "lengths",
    "lengths_tensor", "runOpOnInput", "segment_ids", "segmented_tensor", "settings", "sparse_lengths_tensor",
    "sparse_segmented_tensor", "temp_workspace", "tensor", "tensor1d", "tensors", "tensors1d",
]  # fmt: skip

Strategy = st.SearchStrategy[Any]


def settings(*args: Any, timeout: float | None = None, min_satisfying_examples: int = 0, **kwargs: Any) -> Any:
    """`hypothesis.settings`, with two arguments that it has dropped. `timeout` is a deadline in seconds."""
    if timeout is not None:
        kwargs.setdefault("deadline", 1000 * timeout)
    return hypothesis.settings(*args, **kwargs)


_suppressed = list({hypothesis.HealthCheck.too_slow, *settings().suppress_health_check})
hypothesis.settings.register_profile("c2dropout", settings(), deadline=None, suppress_health_check=_suppressed)
hypothesis.settings.load_profile("c2dropout")


def is_sandcastle() -> bool:
    """Whether the tests run on the CI service of that name."""
    return os.environ.get("SANDCASTLE") == "1"


def is_travis() -> bool:
    """Whether the tests run on Travis CI."""
    return os.environ.get("TRAVIS") is not None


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
    dims: Sequence[int] | int, dtype: Any = np.float32, elements: Strategy | None = None, unique: bool = False
) -> Strategy:
    """Arrays of the shape `dims`, filled from `elements` or else `elements_of_type`."""
    chosen = elements_of_type(dtype) if elements is None else elements
    # Old tests pass st.floats() of width 64 for float32 arrays, which hypothesis would refuse.
    drawn = np.float64 if np.dtype(dtype).kind == "f" else dtype
    shape = tuple(map(int, np.atleast_1d(dims)))
    return numpy_strategies.arrays(drawn, shape, elements=chosen, unique=unique).map(lambda each: each.astype(dtype))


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


def segment_ids(size: int, is_sorted: bool) -> Strategy:
    """For each of `size` rows, the number of its segment. Sorted numbers start at 0 and skip none."""
    ids = arrays(size, np.int32, st.integers(0, 1 if is_sorted else 2 * size))
    return ids.map(lambda steps: (steps.cumsum() - steps[:1]).astype(np.int32)) if is_sorted else ids


def lengths(size: int, min_segments: int | None = None, max_segments: int | None = None, **kwargs: Any) -> Strategy:
    """Vectors of segment lengths that add up to `size`. A length may be 0."""
    most = size if max_segments is None else max_segments
    if size == most == 0:
        return arrays(0, np.int32)
    cuts = st.lists(st.integers(0, size), min_size=max(min_segments or 0, 1) - 1, max_size=most - 1)
    return cuts.map(lambda each: np.diff([0, *sorted(each), size]).astype(np.int32))


@st.composite
def segmented_tensor(
    draw: st.DrawFn,
    /,
    min_dim: int = 1,
    max_dim: int = 4,
    dtype: Any = np.float32,
    is_sorted: bool = True,
    elements: Strategy | None = None,
    segment_generator: Callable[..., Strategy] = segment_ids,
    allow_empty: bool = False,
    **kwargs: int,
) -> tuple[Any, Any]:
    """Pairs of an array and the segments of its rows. With `allow_empty`, some have an extra first axis of length 0."""
    shape = [0] * (allow_empty and draw(st.booleans())) + draw(_shapes(min_dim, max_dim, **kwargs))
    return draw(arrays(shape, dtype, elements)), draw(segment_generator(shape[0], is_sorted=is_sorted))


def lengths_tensor(
    min_segments: int | None = None, max_segments: int | None = None, *args: Any, **kwargs: Any
) -> Strategy:
    """`segmented_tensor`, with the segments as `lengths`."""
    kwargs["segment_generator"] = lambda size, is_sorted: lengths(size, min_segments, max_segments)
    return segmented_tensor(*args, **kwargs)


@st.composite
def sparse_segmented_tensor(
    draw: st.DrawFn,
    /,
    min_dim: int = 1,
    max_dim: int = 4,
    dtype: Any = np.float32,
    is_sorted: bool = True,
    elements: Strategy | None = None,
    allow_empty: bool = False,
    segment_generator: Callable[..., Strategy] = segment_ids,
    itype: Any = np.int64,
    **kwargs: int,
) -> tuple[Any, Any, Any]:
    """Triples of an array, indices of its rows, and the segments of those indices."""
    table = draw(tensor(min_dim, max_dim, dtype, elements, False, **kwargs))
    count = 0 if allow_empty and draw(st.booleans()) else draw(st.integers(1, len(table)))
    indices = draw(arrays(count, itype, st.integers(0, len(table) - 1)))
    return table, indices, draw(segment_generator(count, is_sorted=is_sorted))


def sparse_lengths_tensor(**kwargs: Any) -> Strategy:
    """`sparse_segmented_tensor`, with the segments as `lengths`."""
    return sparse_segmented_tensor(**kwargs, segment_generator=lengths)


cpu_do, hip_do = DeviceOption(), DeviceOption(device_type=DeviceTypeProto.Value("PROTO_HIP"))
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

    @classmethod
    def setUpClass(cls) -> None:
        """The first shape inference imports much of torch, which must not count against an example's deadline."""
        workspace.InferShapesAndTypes(
            [NetDef(op=[OperatorDef(type="Add", input=["x", "x"], output=["y"])])], {"x": [1]}
        )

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
        """The outputs equal `reference(*inputs)`. Returns the outputs.

        A wrong inferred shape is logged, or with `ensure_outputs_are_inferred` fails.

        With `grad_reference(gradient, outputs, inputs)`, the output named `output_to_grad` is fed back as its own
        gradient, and the inputs' gradients are compared too. A sparse one is (values, indices). None is skipped.
        """
        op = harness.seeded_copy(op, OperatorDef, device_option)
        positions = outputs_to_check or range(len(op.output))
        atol = threshold if atol is None else atol
        grad_name = f"{output_to_grad}_grad"
        if grad_reference is not None:
            if output_to_grad is None:
                raise TypeError("grad_reference needs output_to_grad")
            operators, gradients = core.GradientRegistry.GetBackwardPass([op], {output_to_grad: grad_name})
            settle_modes([op, *operators])

        def compare(name: str, actual: Any, wanted: Any, atol: float = threshold) -> None:
            message = f'{op.type}: "{name}" differs from the reference'
            if np.asarray(actual).dtype.kind in "OS":
                np.testing.assert_array_equal(actual, wanted, message)
            else:
                np.testing.assert_allclose(actual, wanted, threshold, atol, err_msg=message)

        with temp_workspace():
            harness.feed_inputs(op, inputs, input_device_options)
            names = [op.output[position] for position in positions]
            run_with_inference(op, names, ensure_outputs_are_inferred)
            expected = reference(*inputs)
            if not isinstance(expected, tuple | list):
                raise TypeError(f"the reference must return a tuple or list, got {type(expected).__name__}")
            if not outputs_to_check:
                self.assertGreaterEqual(len(expected), len(names), "the reference returns too few outputs")
            outputs = workspace.FetchBlobs(names[: len(expected)])
            for name, actual, wanted in zip(names, outputs, expected, strict=False):
                compare(name, actual, wanted, atol)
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
                if isinstance(gradients[name], core.GradientSlice) and isinstance(wanted, tuple | list):
                    indices, values = workspace.FetchBlobs(gradients[name])
                    compare(f"{name}_grad", values, wanted[0])
                    compare(f"{name}_grad", indices, wanted[1])
                else:
                    compare(f"{name}_grad", harness.fetch_gradient(gradients[name], value), wanted)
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
            validator(**dict(zip([*op.input, *op.output], [*inputs[: len(op.input)], *outputs], strict=False)))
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
