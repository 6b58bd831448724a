"""Strategies and assertions for property tests of operators.

Importing it lifts hypothesis's deadline and its check on slow data, as Caffe2's did: a first run compiles kernels.
"""

from collections.abc import Callable, Sequence
from typing import Any

import hypothesis
import numpy as np
from hypothesis import HealthCheck, settings

from c2dropout import core, workspace
from c2dropout.core.passes.dropout_modes import settle_modes
from c2dropout.proto.caffe2_pb2 import DeviceOption, OperatorDef
from c2dropout.testing import harness
from c2dropout.testing.device_checker import DeviceChecker
from c2dropout.testing.gradient_checker import GradientChecker, check_inferred_shapes
from c2dropout.testing.harness import DeviceOptions, temp_workspace
from c2dropout.testing.strategies import (
    arrays,
    cpu_do,
    cuda_do,
    device_checker_device_options,
    device_options,
    dims,
    elements_of_type,
    expanded_device_options,
    floats,
    gcs,
    gcs_cpu_only,
    gcs_cuda_only,
    gcs_gpu_only,
    gcs_no_hip,
    gpu_do,
    gradient_checker_device_option,
    tensor,
    tensor1d,
    tensors,
    tensors1d,
)  # fmt: skip
from c2dropout.testing.test_util import TestCase

__all__ = [
    "HypothesisTestCase", "arrays", "cpu_do", "cuda_do", "device_checker_device_options", "device_options", "dims",
    "elements_of_type", "expanded_device_options", "floats", "gcs", "gcs_cpu_only", "gcs_cuda_only", "gcs_gpu_only",
    "gcs_no_hip", "gpu_do", "gradient_checker_device_option", "runOpOnInput", "settings", "temp_workspace", "tensor",
    "tensor1d", "tensors", "tensors1d",
]  # fmt: skip

_suppressed = {HealthCheck.too_slow, *hypothesis.settings().suppress_health_check}
settings.register_profile("c2dropout", settings(), deadline=None, suppress_health_check=list(_suppressed))
settings.load_profile("c2dropout")


def runOpOnInput(
    device_option: DeviceOption, op: OperatorDef, inputs: Sequence[Any], input_device_options: DeviceOptions = None
) -> list[Any]:
    """The outputs of one run in a scratch workspace."""
    op = harness.placed(op, OperatorDef, device_option)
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
        """The gradient of the input at position `outputs_to_check`, as Caffe2 named it, fits finite differences."""
        right, gradient, estimate = GradientChecker(stepsize, threshold, device_option).CheckSimple(
            op,
            inputs,
            outputs_to_check,
            outputs_with_grads,
            grad_ops,
            input_device_options,
            ensure_outputs_are_inferred,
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
        op = harness.placed(op, OperatorDef, device_option)
        positions = range(len(op.output)) if outputs_to_check is None else outputs_to_check
        slope_name = f"{output_to_grad}_grad"
        if grad_reference is not None:
            if output_to_grad is None:
                raise TypeError("grad_reference needs output_to_grad")
            operators, gradients = core.GradientRegistry.GetBackwardPass([op], {output_to_grad: slope_name})
            settle_modes([op, *operators])

        def compare(name: str, actual: Any, wanted: Any) -> None:
            message = f'{op.type}: "{name}" differs from the reference'
            if np.asarray(actual).dtype.kind in "OS":
                np.testing.assert_array_equal(actual, wanted, message)
            else:
                np.testing.assert_allclose(
                    actual, wanted, threshold, threshold if atol is None else atol, err_msg=message
                )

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

            slope = workspace.FetchBlob(output_to_grad)
            workspace.feed_tensor(slope_name, workspace.fetch_tensor(output_to_grad).clone())
            workspace.RunOperatorsOnce(operators)
            for name, value, wanted in zip(op.input, inputs, grad_reference(slope, expected, inputs), strict=False):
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
        op = harness.placed(op, OperatorDef, device_option)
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
