"""Every operator that a forward pass may have converts to what it computes, at other sizes too, or is listed here."""

import contextlib
import functools
import tempfile

import pytest
import torch

from c2dropout import core, workspace
from c2dropout.conversion.axes import convert
from c2dropout.conversion.model import read_model
from c2dropout.core import registry
from c2dropout.proto import caffe2_pb2, copy_of
from tests.operators.stride_cases import CASES

RANDOM = {"Float16UniformFill", "GaussianFill", "MSRAFill", "UniformFill", "UniformIntFill", "XavierFill"}
REFUSED = {"BooleanMask", "LengthsRangeFill", "LengthsToSegmentIds", "RemovePadding", "SegmentIdsToLengths", "Unique"}
"""Their outputs' shapes depend on values."""
REFUSED.add("DiagonalFill")  # Torch has it only in place.
FIXING = {"AddPadding", "MSRAFill"}
"""They need some size as a plain number."""
if torch.__version__ < "2.13":  # There a strided pool's shape function branches on the size.
    FIXING |= {"AveragePool1D", "MaxPool1D"}
MAY_FIX = [pytest.mark.filterwarnings("ignore:to_torch")]
TESTED_ELSEWHERE = {"AlphaDropout", "Dropout", "FusedDropout", "RecurrentNetwork", "SpatialBN"}
KINDS = [
    kind
    for kind in registry.operator_types()
    if registry.entry(kind).gradient and "Grad" not in kind.replace("StopGradient", "") and kind not in TESTED_ELSEWHERE
]


@functools.cache
def calls():
    """By type, the first call that reads and writes only tensors."""
    found, original = {}, core.Operator.run

    def run(op):
        inputs = {blob.name: blob.value.clone() for blob in op.input_blobs if isinstance(blob.value, torch.Tensor)}
        original(op)
        is_plain = set(inputs) == set(op.definition.input) and not op.schema.side_effects
        if is_plain and op.clock is None and op.outputs and isinstance(op.output_blobs[0].value, torch.Tensor):
            found.setdefault(op.definition.type, (copy_of(op.definition), inputs))

    with pytest.MonkeyPatch.context() as patch, tempfile.TemporaryDirectory() as folder:
        patch.setattr(core.Operator, "run", run)
        patch.chdir(folder)
        for name, program in CASES.items():
            workspace.ResetWorkspace(".")
            if "process" not in name:
                program()
    workspace.ResetWorkspace()
    return found


def result_of(op, inputs):
    for name, value in inputs.items():
        workspace.feed_tensor(name, value)
    workspace.RunOperatorOnce(op)
    return workspace.fetch_tensor(op.output[0]).clone()


@pytest.mark.filterwarnings("ignore::c2dropout.PerformanceWarning", "ignore:.*keeps the integers")
@pytest.mark.parametrize("kind", [pytest.param(kind, marks=MAY_FIX * (kind in FIXING)) for kind in KINDS])
def test_an_operator_converts(kind):
    if kind not in calls():
        pytest.skip("it has side effects, works on strings or needs a GPU")
    op, values = calls()[kind]
    net, inputs = caffe2_pb2.NetDef(name="one", op=[op]), values
    try:
        module, free = convert(read_model(net, None, inputs, op.output[0]))
    except ValueError:  # The other inputs may be settings.
        inputs = dict(list(values.items())[: not kind.endswith(("Fill", "Range"))])
        for name, value in values.items():
            workspace.feed_tensor(name, value)
        with pytest.raises(ValueError, match=f"{kind} .operator 0") if kind in REFUSED else contextlib.nullcontext():
            module, free = convert(read_model(net, None, inputs, op.output[0]))
        if kind in REFUSED:
            return
    assert kind not in REFUSED
    for resize in (
        lambda x, axis: x,
        lambda x, axis: torch.cat([x, x.flip(axis)], axis),
        lambda x, axis: x.narrow(axis, 0, 1),
    ):
        given = dict(inputs)
        for name, axis in free:
            given[name] = resize(given[name], axis).contiguous()
        try:
            expected = result_of(op, values | given)
        except core.OperatorError:  # Its indices may no longer fit.
            assert any(given[name].shape != x.shape for name, x in inputs.items())
            continue
        try:
            found = module(*(x.clone().requires_grad_(x.is_floating_point()) for x in given.values()))
        except ValueError as error:  # Such as a slice that is longer than the axis.
            assert "the inputs must have" in str(error) and any(given[name].shape[axis] == 1 for name, axis in free)
            continue
        if kind not in RANDOM:
            torch.testing.assert_close(found.nan_to_num(), expected.nan_to_num(), rtol=1e-3, atol=1e-5)
        else:
            assert (found.shape, found.dtype) == (expected.shape, expected.dtype) and found.any()
        if found.requires_grad:
            found.sum().backward()
    for dtype in (torch.float64, torch.bfloat16)[: 1 if kind == "AveragePool3D" else 2]:  # Torch lacks that on the CPU.
        module.to(dtype)(*(x.to(dtype) if x.is_floating_point() else x for x in inputs.values()))
