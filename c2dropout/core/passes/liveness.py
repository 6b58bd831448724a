"""Which blobs of a net are temporary, when each is live, and in which other orders the operators may run."""

import itertools
from collections.abc import Collection, Hashable, Iterator
from dataclasses import dataclass

from c2dropout.core import registry
from c2dropout.core.arguments import Arguments
from c2dropout.core.passes.dataflow import Dataflow, inner_nets, named_within
from c2dropout.core.passes.dropout_arguments import DROPOUTS
from c2dropout.core.runtime.randomness import RANDOM_FILLS
from c2dropout.proto import caffe2_pb2

# For each type, the input that its first output may replace. A schema allows more, but the caller of Add or Cast must
# know that the shape and type stay. These keep both for any input, and give the same bits in place.
_ACTIVATIONS = ("Relu", "Tanh", "Sigmoid", "LeakyRelu", "Elu", "Clip")
_IN_PLACE = {
    **dict.fromkeys((*_ACTIVATIONS, "Scale", "Negative", "Sqr", "Sqrt", "Exp", "Log", "Sum"), 0),
    **dict.fromkeys(("Dropout", "DropoutGrad", "AlphaDropout", "AlphaDropoutGrad"), 0),
    **{f"{name}Gradient": 1 for name in _ACTIVATIONS},
}
# For each type, where its outputs start to be masks, statistics, sizes or counters. These are small, and some are on
# the CPU wherever the operator runs. A mask's name also decides its seed. Iter may read a blob that it does not list.
_FIRST_SMALL_OUTPUT = {
    **dict.fromkeys((*DROPOUTS, "Concat", "Reshape", "LayerNorm", "SpatialBN"), 1),
    **dict.fromkeys(("Shape", "Iter", "AtomicIter", "LearningRate", "CreateMutex"), 0),
}
_BETWEEN_DEVICES = ("CopyCPUToGPU", "CopyGPUToCPU", "CopyFromCPUInput", "EnsureCPUOutput", "CopyOnDeviceLike")


@dataclass(frozen=True, slots=True)
class Temporary:
    """A blob that each run writes and uses up."""

    first: int
    """The position of the first operator that writes it."""
    last: int
    """The position of the last operator that reads it."""
    device: Hashable | None
    """Equal for blobs on one device. It is None if the blob must keep its name, and so can be freed but not shared."""
    replaces: str | None
    """An input that its first writer could write it over."""


def blob_names(net: caffe2_pb2.NetDef) -> set[str]:
    """Every blob that the net or its inner nets name."""
    used = (name for op in net.op for name in (*op.input, *op.output, *op.control_input, *named_within(op)))
    return {*used, *net.external_input, *net.external_output}


def _has_side_effects(op: caffe2_pb2.OperatorDef) -> bool:
    return registry.entry(op.type).schema.has_side_effects(Arguments(op.arg))


def _is_opaque(op: caffe2_pb2.OperatorDef) -> bool:
    """Whether the operator, or one within it, may do more than its inputs and outputs show."""
    if not registry.is_built_in(op.type) or _has_side_effects(op):
        return True
    return any(_is_opaque(inner) for net in inner_nets(op) for inner in net.op)


def _lasting(op: caffe2_pb2.OperatorDef) -> Collection[str]:
    """The operator's blobs that must be neither renamed nor freed."""
    if not registry.is_built_in(op.type):
        return [*op.input, *op.output, *named_within(op)]
    if _has_side_effects(op):  # Load, a queue and a Python function may leave an output with the last run's value.
        return list(op.output)
    return list(op.output[_FIRST_SMALL_OUTPUT.get(op.type, len(op.output)) :])


def _named(op: caffe2_pb2.OperatorDef) -> Collection[str]:
    """The operator's blobs that must keep their names."""
    if not registry.is_built_in(op.type) or _has_side_effects(op):  # Save stores the names, and Print shows them.
        return list(op.input)
    if inner_nets(op):
        linked = (name.decode(errors="replace") for each in op.arg for name in each.strings)
        own = () if op.type == "RecurrentNetworkGradient" else (*op.input, *op.output)
        return [*own, *linked, *named_within(op)]
    # A random fill's output decides its seed. A CUDA graph needs what enters the GPU to stay as it came.
    return list(op.output) if op.type in RANDOM_FILLS or op.type in _BETWEEN_DEVICES or not op.input else []


def _device(op: caffe2_pb2.OperatorDef) -> Hashable:
    """It leaves out the net's option, which RunAllOnGPU may yet change."""
    option = op.device_option
    return tuple(getattr(option, field) if option.HasField(field) else None for field in ("device_type", "device_id"))


def _replaceable_input(op: caffe2_pb2.OperatorDef) -> str | None:
    inputs, position = list(op.input), _IN_PLACE.get(op.type, len(op.input))
    return inputs[position] if position < len(inputs) and inputs.count(inputs[position]) == 1 else None


def temporaries(net: caffe2_pb2.NetDef, kept: Collection[str]) -> dict[str, Temporary]:
    """The blobs, other than those `kept`, whose memory is free for part of each run, in the order of their writers."""
    if any(op.type == "Load" and Arguments(op.arg).bool("load_all", False) for op in net.op):
        return {}  # It writes whichever blobs its file names.
    flow = Dataflow(net, {*kept, *net.external_input, *(name for op in net.op for name in _lasting(op))})
    devices: dict[str, Hashable | None] = {}
    for op in net.op:
        device = _device(op)
        for name in op.output:
            devices[name] = device if devices.get(name, device) == device else None
    named = {name for op in net.op for name in _named(op)}

    found = {}
    for name in filter(flow.is_temporary, devices):
        first, last = flow.lifetime(name)
        assert first is not None and last is not None
        replaces = _replaceable_input(writer) if (writer := net.op[first]).output[0] == name else None
        found[name] = Temporary(first, last, None if name in named else devices[name], replaces)
    return found


def precedence(net: caffe2_pb2.NetDef) -> Iterator[tuple[int, int]]:
    """Pairs of positions. Any order of the operators that respects them gives the same results and masks."""
    flow = Dataflow(net, ())
    yield from flow.conflicts()
    # Random operators take their seeds, and their places in a saved dropout state, in order.
    draws = (at for at, op in enumerate(net.op) if op.type in DROPOUTS or op.type in RANDOM_FILLS or inner_nets(op))
    yield from itertools.pairwise(draws)
    barrier = -1
    for position, op in enumerate(net.op):
        if barrier >= 0:
            yield barrier, position
        # A Predictor takes the last operator's output for the result, if the net declares none.
        if op.type == "Alias" or _is_opaque(op) or position == len(net.op) - 1:
            yield from ((earlier, position) for earlier in range(barrier + 1, position))
            barrier = position
