"""Every operator gives the same results however a fed tensor lies in memory, and leaves that tensor as it was."""

import collections
import itertools
import tempfile

import pytest
import torch

from c2dropout import core, workspace
from c2dropout.core import registry
from c2dropout.core.runtime.blobs import PackedMask
from tests.operators.stride_cases import CASES

pytestmark = pytest.mark.filterwarnings("ignore::c2dropout.PerformanceWarning")


def in_a_buffer(x, strides, offset):
    """A copy of `x` with these strides, among values that would spoil any result."""
    span = offset + 1 + sum(max(size - 1, 0) * stride for size, stride in zip(x.shape, strides, strict=True))
    buffer = x.new_full((span + x.numel(),), torch.nan if x.is_floating_point() else 99)
    return buffer.as_strided(x.shape, strides, offset).copy_(x)


def strides_in_order(x, axes):
    """Dense strides, where `axes` lists the outermost axis first."""
    inner_first = list(axes)[::-1]
    steps = itertools.accumulate((max(x.shape[axis], 1) for axis in inner_first), int.__mul__, initial=1)
    return [step for _, step in sorted(zip(inner_first, steps, strict=False))]


def sliced(x):
    return in_a_buffer(x, [2 * stride for stride in strides_in_order(x, range(x.dim()))], 3)


def offset(x):
    return in_a_buffer(x, strides_in_order(x, range(x.dim())), 1)


def permuted(x):
    return in_a_buffer(x, strides_in_order(x, reversed(range(x.dim()))), 0)


def channels_last(x):
    """The one other dense layout that ATen has kernels of its own for."""
    return in_a_buffer(x, strides_in_order(x, [0, *range(2, x.dim()), 1] if x.dim() > 2 else range(x.dim())), 0)


def expanded(x):
    """This one changes the values: they repeat along the first axis that is longer than 1."""
    axis = next((axis for axis, size in enumerate(x.shape) if size > 1), None)
    return x.clone() if axis is None else offset(x.narrow(axis, 0, 1)).expand(x.shape)


def memory(tensor):
    return torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage())


class Trace:
    """Runs a program, and feeds each operator its input at `position` in a layout just before it runs."""

    def __init__(self, program, position=0, layout=None):
        self.kinds, self.results, self.fed, self.error = set(), [], [], None
        self._position, self._layout = position, layout
        self.ranks = collections.Counter()
        """The most axes that an input has at each position."""
        original = core.Operator.run

        def run(op):
            self.kinds.add(op.definition.type)
            # A step net's blobs are its RecurrentNetwork's own, and see what is fed to that.
            is_outermost = op.clock is None
            if is_outermost:
                self._feed(op)
            original(op)
            if is_outermost:
                self._keep(op)

        with pytest.MonkeyPatch.context() as patch, tempfile.TemporaryDirectory() as folder:
            patch.setattr(core.Operator, "run", run)
            patch.chdir(folder)
            workspace.ResetWorkspace(".")
            torch.manual_seed(0)
            try:
                self.returned = program()
            except core.OperatorError as error:
                self.returned = self.error = error

    def _feed(self, op):
        for position, blob in enumerate(op.input_blobs):
            self.ranks[position] = max(self.ranks[position], getattr(blob.value, "ndim", 0))
        for blob in op.input_blobs[self._position :][:1] if self._layout else ():
            if isinstance(blob.value, torch.Tensor):
                tensor = self._layout(blob.value)
                workspace.feed_tensor(blob.name, tensor)
                assert (blob.value.data_ptr(), blob.value.stride()) == (tensor.data_ptr(), tensor.stride())
                self.fed.append((op.definition.type, tensor, memory(tensor).clone()))

    def _keep(self, op):
        for position, blob in enumerate(op.output_blobs):
            value = blob.value.to_bool() if isinstance(blob.value, PackedMask) else blob.value
            if isinstance(value, torch.Tensor):
                self.results.append((f"output {position} of {op.definition.type}", value.clone()))
                if blob.room is not None:  # It may be written into, so it must not be a view of a fed tensor.
                    shared = {tensor.untyped_storage().data_ptr() for _, tensor, _ in self.fed}
                    assert value.untyped_storage().data_ptr() not in shared, self.results[-1][0]


def assert_alike(actual, expected, setting):
    assert (actual.error is None) == (expected.error is None), (setting, actual.error, expected.error)
    for (name, value), (_, wanted) in zip(actual.results, expected.results, strict=True):
        tolerance = 2e-3 if value.dtype is torch.float16 else 1e-4
        torch.testing.assert_close(
            value, wanted, rtol=tolerance, atol=tolerance, equal_nan=True, msg=f"{name}, {setting}: {{}}".format
        )
    for kind, tensor, before in actual.fed:
        assert torch.equal(memory(tensor), before), f"{kind} wrote into a fed tensor, {setting}"


@pytest.mark.parametrize("name", CASES)
def test_layout_does_not_matter(device, name):
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        plain = Trace(CASES[name])
        assert plain.error is None
        for position, rank in plain.ranks.items():
            # Each layout needs one more axis than the one before it to be a new one.
            for layout in (offset, sliced, permuted, channels_last)[: rank + 1]:
                trace = Trace(CASES[name], position, layout)
                assert_alike(trace, plain, f"with input {position} {layout.__name__}")
                if name == "printed_files":
                    assert trace.returned == plain.returned
            # Repeated values may be no valid shape. Then both runs must fail, at the same operator.
            repeated = Trace(CASES[name], position, lambda x: expanded(x).contiguous())
            assert_alike(Trace(CASES[name], position, expanded), repeated, f"with input {position} expanded")


def test_every_operator_has_a_case(device):
    registered = {
        name
        for name, entry in registry._loaded().items()
        if any(
            kind == device and engine.__module__.startswith("c2dropout.") for (kind, _), engine in entry.engines.items()
        )
    }
    covered = set().union(*(Trace(program).kinds for program in CASES.values()))
    assert "Relu" in registered
    assert sorted(registered - covered) == [], "add a case to stride_cases.py"
