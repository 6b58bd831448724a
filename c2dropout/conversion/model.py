"""What is to be converted: the operators between some inputs and outputs, and the weights that they read."""

import operator
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from c2dropout.core import registry
from c2dropout.core.arguments import Arguments
from c2dropout.core.autodiff.gradient import Gradient
from c2dropout.core.building.definitions import free_blobs
from c2dropout.core.building.references import as_list, blob_name
from c2dropout.core.devices import HOST
from c2dropout.core.errors import OperatorError, operator_label, suggestion
from c2dropout.core.passes.dataflow import changed_outputs, inner_nets, python_inputs, ties_at, written_through
from c2dropout.core.passes.dropout_arguments import DROPOUTS, setting_blobs
from c2dropout.core.runtime.blobs import Blob, BlobTable, unpacked
from c2dropout.core.runtime.executor import BoundNet, device_option_of
from c2dropout.core.runtime.randomness import Randomness
from c2dropout.proto import caffe2_pb2, copy_of
from c2dropout.workspace.predictor import default_outputs, net_definition, placeholders
from c2dropout.workspace.spaces import current
from c2dropout.workspace.values import as_tensor

Labelled = tuple[str, caffe2_pb2.OperatorDef]


class ConversionError(ValueError):
    def __init__(self, problems: Iterable[str]) -> None:
        super().__init__("\n  ".join(["the net cannot be converted:", *problems]))


@dataclass
class Model:
    operators: list[Labelled]
    inputs: dict[str, Tensor]
    """Examples. One that was given as a shape is a meta tensor."""
    outputs: list[str]
    weights: dict[str, Any]
    """Copies, on the CPU. Those that train are Parameters."""
    problems: list[str]
    fed_integers: list[str]
    """The weights that may be no weights, but the last batch's labels or lengths."""


def reads(op: caffe2_pb2.OperatorDef) -> list[str]:
    """The blobs that an operator needs in a module, where `train()` stands in for a dropout's is_test blob."""
    if op.type in DROPOUTS:
        return list(op.input[: len(op.input) - len(setting_blobs(op)[1:])])
    args = Arguments(op.arg)
    own = {args.string("timestep", "timestep"), *args.strings("link_internal", ())} if _step_nets(op) else set()
    return [*op.input, *(name for net in _step_nets(op) for name in _free_blobs(net) if name not in own)]


def _free_blobs(net: caffe2_pb2.NetDef) -> list[str]:
    wanted = {name for op in net.op for name in reads(op)}
    return [name for name in free_blobs(net) if name in wanted]


def _step_nets(op: caffe2_pb2.OperatorDef) -> list[caffe2_pb2.NetDef]:
    return inner_nets(caffe2_pb2.OperatorDef(arg=[each for each in op.arg if each.name == "step_net"]))


def initial_states(op: caffe2_pb2.OperatorDef) -> list[str]:
    positions = Arguments(op.arg).ints("initial_recurrent_state_ids", ())
    return [name for position, name in enumerate(op.input) if position in positions]


def needed_operators(
    net: caffe2_pb2.NetDef, inputs: Iterable[str], outputs: Iterable[str], problems: list[str]
) -> tuple[list[Labelled], list[str]]:
    """Those that the outputs depend on, and the blobs other than inputs that they start from.

    An input stands for the first value that its blob gets, so what the net then does to it in place still applies.
    """
    starts = dict.fromkeys(inputs, -1)
    for name in starts:
        first = next((position for position, op in enumerate(net.op) if name in (*op.input, *op.output)), None)
        if first is not None and name not in net.op[first].input:
            starts[name] = first
    wanted, found = dict.fromkeys(outputs), []
    for position, (op, ties) in reversed(list(enumerate(zip(net.op, ties_at(net.op), strict=True)))):
        label = operator_label(op.type, position, net.name)
        for name in wanted.keys() & written_through(op, ties):
            problems.append(f'{label}: it changes "{name}" through an Alias')
        written = {name for name in (*op.output, *python_inputs(op)) if position > starts.get(name, -1)}
        if op.type != "Free" and written & wanted.keys():
            found.append((label, kept := copy_of(op)))
            kept.device_option.CopyFrom(device_option_of(op, net))
            wanted = dict.fromkeys([*reads(op), *(name for name in wanted if name not in written)])
    return found[::-1], [name for name in wanted if name not in starts]


def _example(name: str, given: Any) -> Tensor:
    if isinstance(given, Tensor | np.ndarray):
        return given if isinstance(given, Tensor) and given.is_meta else as_tensor(name, given)
    try:
        return torch.empty([operator.index(size) for size in given], dtype=torch.float32, device="meta")
    except (TypeError, RuntimeError):
        raise TypeError(f'input "{name}" must be an example tensor or a shape, got {given!r}') from None


def _trained(op: caffe2_pb2.OperatorDef) -> Iterator[str]:
    """The blobs that the operator gives a gradient to."""
    if op.type == "RecurrentNetwork":  # One that was built with forward_only has no gradient to ask.
        yield from (op.input[0], *initial_states(op))
        yield from (name for net in _step_nets(op) for inner in net.op for name in _trained(inner))
        return
    g = Gradient(op, ["gradient", *[None] * (len(op.output) - 1)], lambda name: f"{name}_grad", lambda name: False)
    try:
        registry.entry(op.type).gradient(g)  # type: ignore[misc]
    except (TypeError, ValueError, IndexError):  # Caffe2 has no gradient for it, but autograd may.
        yield from op.input
    else:
        yield from (name for name, flow in zip(op.input, g.input_flows, strict=True) if flow is not None)


def _stored_values(init: caffe2_pb2.NetDef | None, net: caffe2_pb2.NetDef, names: Sequence[str]) -> dict[str, Any]:
    """What the init net gives these blobs, or else the workspace."""
    space = current().blobs
    blobs = BlobTable(space.root_folder)
    for name in {*names, *(free_blobs(init) if init else ())}.intersection(space):
        blobs[name] = Blob(name)
        value = unpacked(space[name].checked_value())
        blobs[name].value = value.to(HOST) if isinstance(value, Tensor) else value
    if init is not None:
        # Its other operators may open data sets. One that loads every blob of a file names none.
        is_needed = {op.SerializeToString() for _, op in needed_operators(init, (), names, [])[0]}
        for op in init.op:
            op.device_option.CopyFrom(device_option_of(op, init))
        kept = [op for op in init.op if op.SerializeToString() in is_needed or op.type == "Load"]
        BoundNet(caffe2_pb2.NetDef(name=init.name, op=kept), blobs, Randomness(), device=HOST).run()
        for name in placeholders(init, net):
            blobs.pop(name, None)
    return {name: blobs[name].value for name in names if name in blobs and blobs[name].value is not None}


def read_model(net: Any, init_net: Any, inputs: Mapping[Any, Any], outputs: Any) -> Model:
    definition = net_definition(net, "net")
    init = None if init_net is None else copy_of(net_definition(init_net, "init_net"))
    if not isinstance(inputs, Mapping):
        raise TypeError(f"inputs must map each name to an example tensor or a shape, got {type(inputs).__name__}")
    examples = {blob_name(name): _example(blob_name(name), given) for name, given in inputs.items()}
    forward = copy_of(definition)
    is_backward = [op.is_gradient_op or "".join(op.output).endswith("_autogen_grad") for op in definition.op]
    del forward.op[[*is_backward, True].index(True) :]
    results = default_outputs(forward) if outputs is None else [blob_name(name) for name in as_list(outputs)]
    if not results:
        reason = ", since the net ends with none" if outputs is None else ""
        raise ValueError(f"outputs must name at least one blob{reason}")
    known = {name for op in definition.op for name in (*reads(op), *op.input, *op.output)}
    for role, names in (("input", examples), ("output", results)):
        for name in set(names) - known:
            raise ValueError(f'the net has no blob "{name}" to be an {role}{suggestion(name, known)}')

    # A training net's gradients may reuse the blobs of its forward pass.
    is_forward = {name for op in forward.op for name in op.output}.issuperset(results)
    problems: list[str] = []
    operators, free = needed_operators(forward if is_forward else definition, examples, results, problems)
    try:
        stored = _stored_values(init, definition, free)
    except OperatorError as error:  # The net's own problems are still worth listing.
        return Model(operators, examples, results, {}, [*problems, str(error)], [])
    trained = {name for _, op in operators for name in _trained(op)}
    used = [*(name for _, op in operators for name in reads(op)), *results]
    weights: dict[str, Any] = {}
    for name in dict.fromkeys(name for name in used if name in free):
        if isinstance(value := stored.get(name), Tensor):
            value = value.detach().to(HOST, copy=True, memory_format=torch.contiguous_format)
            weights[name] = torch.nn.Parameter(value) if name in trained and value.is_floating_point() else value
        elif value is None:
            source = "the workspace" if init is None else "init_net or the workspace"
            problems.append(f'"{name}" is not among the inputs, and has no value from {source}')
        else:
            problems.append(f'"{name}" holds {type(value).__name__}, and not a tensor of numbers')
    changed = {name for op in forward.op if op.type != "SpatialBN" for name in changed_outputs(op)}
    for name in (name for name in weights if name in changed):
        problems.append(f'"{name}" is changed by each run, and a module keeps no such state; make it an input')
    made = {name for op in (init.op if init else ()) for name in op.output}
    integers = [name for name, value in weights.items() if not value.is_floating_point() and name not in made]
    return Model(operators, examples, results, weights, problems, integers)
