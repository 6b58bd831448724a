"""Runs any step net along a sequence, by wrapping it in a RecurrentNetwork operator."""

import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from c2dropout import core, workspace
from c2dropout.core import BlobReference, GradientSlice
from c2dropout.core.autodiff.backward import backward_pass
from c2dropout.core.autodiff.gradient import operator_beside
from c2dropout.core.building.definitions import free_blobs
from c2dropout.core.building.net import as_net_definition
from c2dropout.core.building.references import BlobLike, Blobs, as_list, blob_name, full_name
from c2dropout.core.errors import suggestion
from c2dropout.core.passes.dropout_arguments import DROPOUTS
from c2dropout.core.runtime.blobs import unpacked
from c2dropout.core.runtime.randomness import RANDOM_FILLS
from c2dropout.proto import caffe2_pb2, copy_of
from c2dropout.workspace.values import existing_blob

__all__ = ["recurrent_net", "retrieve_step_blobs", "set_rnn_executor_config"]

_OTHER_DROPOUTS = set(DROPOUTS) - {"Dropout"}
"""Those that cannot be replayed from a saved mask."""


class _State(NamedTuple):
    before: str
    after: str
    initial: str
    history: str


class _Link(NamedTuple):
    """At step t, the step net's blob `internal` is row t + `offset` of `external`."""

    internal: str
    external: str
    offset: int


def recurrent_net(
    net: core.Net,
    cell_net: core.Net,
    inputs: Iterable[tuple[BlobLike, BlobLike]],
    initial_cell_inputs: Iterable[tuple[BlobLike, BlobLike]],
    links: Mapping[Any, BlobLike],
    timestep: BlobLike | None = None,
    scope: str | None = None,
    outputs_with_grads: Iterable[int] = (0,),
    recompute_blobs_on_backward: Blobs | None = None,
    forward_only: bool = False,
) -> tuple[BlobReference, ...]:
    """Adds an operator to `net` that runs `cell_net` once for each step. `cell_net` is left as it is.

    Args:
        inputs, initial_cell_inputs: Pairs of a step's input and its sequence; of a previous state and its first value.
        links: Maps each previous state to the new one. Any other blob that the step reads comes from `net`.
        outputs_with_grads: Is stored for Caffe2. Here gradients come back through every output that is used.
        recompute_blobs_on_backward: Blobs of the step that the backward pass computes again, instead of saving them.
        forward_only: Builds no backward step.
    Returns:
        Two blobs for each state: its value after every step, and after the last.
    Raises:
        ValueError: The inputs, states and links do not fit `cell_net`, or a blob cannot be recomputed.
    """
    step = copy_of(as_net_definition(cell_net))
    step.type = step.type or "simple"
    written = {name for op in step.op for name in op.output}
    step.external_input[:] = _needed_from_outside(step)
    known = {*step.external_input, *written}

    def inner(blob: BlobLike) -> str:
        return full_name(blob) if full_name(blob) in known else blob_name(blob)

    prefix = _unused_scope(net) if scope is None else scope
    step_index = "timestep" if timestep is None else inner(timestep)
    sequences = [_Link(inner(row), full_name(whole), 0) for row, whole in inputs]
    starts = [(inner(before), full_name(initial)) for before, initial in initial_cell_inputs]
    successors = {inner(before): inner(after) for before, after in links.items()}
    _check_wiring(step, [link.internal for link in sequences], [before for before, _ in starts], successors)
    states = [_State(before, successors[before], initial, f"{prefix}/{before}_states") for before, initial in starts]

    forward_links = []
    for state in states:
        forward_links += [_Link(state.before, state.history, 0), _Link(state.after, state.history, 1)]
    forward_links += sequences
    supplied = {step_index, *(link.internal for link in forward_links)}
    shared = [name for name in step.external_input if name not in supplied]
    operands = [*(link.external for link in sequences), *(state.initial for state in states), *shared]
    results = [f"{state.after}_{part}" for state in states for part in ("all", "last")]
    arguments = {
        "alias_src": [state.history for state in states for _ in range(2)],
        "alias_dst": results,
        "alias_offset": [1, -1] * len(states),
        "recurrent_states": [state.history for state in states],
        "initial_recurrent_state_ids": range(len(sequences), len(sequences) + len(states)),
        **_link_arguments("link", forward_links),
        "enable_rnn_executor": 1,
        "step_net": step,
        "timestep": step_index,
    }
    if not forward_only:
        differentiated = list(outputs_with_grads)
        if len(set(differentiated)) < len(differentiated) or not set(differentiated) <= set(range(len(results))):
            raise ValueError(
                f"recurrent_net: outputs_with_grads must be distinct positions from 0 to {len(results) - 1}, "
                f"got {differentiated}"
            )
        backward = _BackwardStep(step, states, [inner(blob) for blob in as_list(recompute_blobs_on_backward)])
        backward_links = []
        for state in states:
            backward_links += [
                _Link(backward.seeds[state.after], f"{state.history}_grad", 1),
                _Link(backward.own_gradient(state.before), f"{state.history}_grad", 0),
            ]
        backward_links += [_Link(backward.own_gradient(row), f"{whole}_grad", 0) for row, whole, _ in sequences]
        first_shared = len(operands) - len(shared)
        trained = {position: name for position, name in enumerate(shared, first_shared) if backward.reaches(name)}
        parameter_gradients = [backward.own_gradient(name) for name in trained.values()]
        arguments |= {
            "param": list(trained),
            **_link_arguments("backward_link", backward_links),
            "outputs_with_grads": differentiated,
            "recompute_blobs_on_backward": backward.recomputed,
            "param_grads": parameter_gradients,
            "backward_step_net": backward.finish(),
        }
    outputs = [*map(BlobReference, results), f"{prefix}/step_workspaces"]
    return tuple(net.RecurrentNetwork([BlobReference(name) for name in operands], outputs, **arguments)[:-1])


def set_rnn_executor_config(
    rnn_op: caffe2_pb2.OperatorDef, num_threads: int | None = None, max_cuda_streams: int | None = None
) -> None:
    """Stores settings for Caffe2's scheduler in the operator. They have no effect here."""
    if rnn_op.type not in ("RecurrentNetwork", "RecurrentNetworkGradient"):
        raise ValueError(f"set_rnn_executor_config takes a RecurrentNetwork or its gradient, got {rnn_op.type}")
    for setting, value in (("num_threads", num_threads), ("max_cuda_streams", max_cuda_streams)):
        if value is not None:
            name = f"rnn_executor.{setting}"
            found = next((message for message in rnn_op.arg if message.name == name), None)
            (rnn_op.arg.add(name=name) if found is None else found).i = value


def retrieve_step_blobs(net: core.Net, prefix: str = "rnn") -> list[bytes]:
    """Copies what the net's last run has kept of its steps into the workspace, as `<prefix>_<blob><step>`.

    That is each step's inputs, and its previous and new states. `STEPWISE` also keeps the blobs that the gradient
    reads, and `LAYERWISE` those between the layers.

    Returns:
        The new blobs' names, as bytes.
    Raises:
        ValueError: A RecurrentNetwork has not run, or was built with `forward_only`.
    """
    from c2dropout.operators.recurrent.layout import Layout  # Late, since it registers every operator.
    from c2dropout.operators.recurrent.tapes import step_values

    found: dict[str, object] = {}
    for op in as_net_definition(net).op:
        if op.type == "RecurrentNetwork":
            tape = existing_blob(op.output[-1]).value if workspace.HasBlob(op.output[-1]) else None
            for name, values in step_values(Layout(op, op.input), tape):
                found |= {f"{prefix}_{name}{step}": unpacked(value) for step, value in enumerate(values)}
    tensors = {name: value.clone() for name, value in found.items() if isinstance(value, Tensor)}
    for name, tensor in tensors.items():
        workspace.feed_tensor(BlobReference(name), tensor)
    return [name.encode() for name in tensors]


def _needed_from_outside(step: caffe2_pb2.NetDef) -> list[str]:
    """The declared inputs, and then any other blob that is read before it is written."""
    return list(dict.fromkeys([*step.external_input, *free_blobs(step)]))


def _unused_scope(net: core.Net) -> str:
    names = (f"{net}/recurrent{f'_{n}' if n > 1 else ''}" for n in itertools.count(1))
    return next(name for name in names if not net.BlobIsDefined(core.ScopedName(f"{name}/step_workspaces")))


def _check_wiring(step: caffe2_pb2.NetDef, rows: list[str], previous: list[str], successors: dict[str, str]) -> None:
    if not rows or not previous:
        raise ValueError("recurrent_net needs at least one input sequence and one state")
    if set(previous) != set(successors):
        raise ValueError(
            f"recurrent_net: links must map exactly the states in initial_cell_inputs, {previous}, "
            f"got {list(successors)}"
        )
    linked = [*rows, *previous, *successors.values()]
    if repeated := [name for name in linked if linked.count(name) > 1]:
        raise ValueError(f'recurrent_net: "{repeated[0]}" is named twice among the inputs and states; use a Copy of it')
    for name in (*rows, *previous):
        if name not in step.external_input:
            hint = suggestion(name, step.external_input)
            raise ValueError(f'recurrent_net: step net "{step.name}" has no input "{name}"{hint}')
    written = {name for op in step.op if op.type != "StopGradient" or op.input != op.output for name in op.output}
    for before, after in successors.items():
        if after not in written:
            raise ValueError(
                f'recurrent_net: step net "{step.name}" never writes "{after}"{suggestion(after, written)}'
            )
        if before in written:
            raise ValueError(f'recurrent_net: step net "{step.name}" must not overwrite the previous state "{before}"')


def _link_arguments(stem: str, links: Sequence[_Link]) -> dict[str, Any]:
    return {f"{stem}_{field}": column for field, column in zip(_Link._fields, zip(*links, strict=True), strict=True)}


class _BackwardStep:
    """Builds the net that takes the gradients of one step's new states back to everything that the step reads."""

    def __init__(self, step: caffe2_pb2.NetDef, states: Sequence[_State], recompute: Sequence[str]) -> None:
        self._step = step
        self.seeds = {state.after: f"{state.after}_grad" for state in states}
        self._replay, self.recomputed = _replay(step, recompute, kept=self.seeds)
        self._operators, gradients = backward_pass(step.op, self.seeds, step.name)
        self._gradients = {str(blob): gradient for blob, gradient in gradients.items()}
        self._taken = set(self.seeds.values())

    def reaches(self, blob: str) -> bool:
        return blob in self._gradients

    def own_gradient(self, blob: str) -> str:
        """A blob that the net fills with this one's dense gradient, and that stands for nothing else.

        The operator binds each link and each parameter's gradient to storage of its own, so none may share a name.
        """
        gradient = self._gradients.get(blob)
        if isinstance(gradient, BlobReference) and self._can_bind(str(gradient)):
            name = str(gradient)
        else:
            used = {*self._taken, *(name for op in (*self._step.op, *self._operators) for name in op.output)}
            names = itertools.chain([f"{blob}_grad"], (f"{blob}_grad_{n}" for n in itertools.count(1)))
            name = next(name for name in names if name not in used)
            reader = next((op for op in self._step.op if blob in op.input), self._step.op[0])
            if gradient is None:
                made = operator_beside(reader, "ConstantFill", [blob], [name], value=0.0)
            elif isinstance(gradient, GradientSlice):
                made = operator_beside(reader, "SparseToDense", [*map(str, gradient), blob], [name])
            else:
                made = operator_beside(reader, "Copy", [str(gradient)], [name])
            self._operators.append(made)
        self._taken.add(name)
        return name

    def _can_bind(self, name: str) -> bool:
        """Whether the blob is free and keeps one shape, being written once and then only added to."""
        writers = [op for op in self._operators if name in op.output]
        only_added_to = all(op.type == "Sum" and name in op.input for op in writers[1:])
        return name not in self._taken and bool(writers) and only_added_to

    def finish(self) -> caffe2_pb2.NetDef:
        name = core.Net("RecurrentBackwardStep").Name()
        backward = caffe2_pb2.NetDef(name=name, type=self._step.type, op=[*self._replay, *self._operators])
        declared = [*self.seeds.values(), *self._step.external_input, *self.seeds]
        saved = [name for name in _needed_from_outside(backward) if name not in declared]
        backward.external_input.extend(dict.fromkeys([*saved, *declared]))
        if self._step.HasField("device_option"):
            backward.device_option.CopyFrom(self._step.device_option)
        return backward


def _replay(
    step: caffe2_pb2.NetDef, wanted: Sequence[str], kept: Iterable[str]
) -> tuple[list[caffe2_pb2.OperatorDef], list[str]]:
    """The operators that compute the `wanted` blobs again, and the blobs that therefore need not be saved.

    States and masks are always saved. A Dropout is replayed by applying its saved mask. Its other forms cannot be,
    so their outputs are saved too.
    """
    last_write = {name: position for position, op in enumerate(step.op) for name in op.output}
    for name in wanted:
        if name not in last_write:
            hint = suggestion(name, last_write)
            raise ValueError(f'recurrent_net: cannot recompute "{name}", which the step net never writes{hint}')
    masks = {name for op in step.op if op.type == "Dropout" for name in op.output[1:]}
    saved = masks.union(kept, *(op.output for op in step.op if op.type in _OTHER_DROPOUTS))
    unsaved = [name for name in dict.fromkeys(wanted) if name not in saved]

    # A replayed operator may disturb its other outputs, or read a value that was overwritten later in the step.
    redone: set[str] = set()
    affected = set(unsaved)
    while affected != redone:
        redone = set(affected)
        for position, op in enumerate(step.op):
            if redone.intersection(op.output):
                affected.update(set(op.output) - masks)
                affected.update(name for name in op.input if last_write.get(name, -1) > position)

    operators = []
    for op in step.op:
        if not redone.intersection(op.output):
            continue
        draws = op.type in RANDOM_FILLS or op.type in _OTHER_DROPOUTS
        if draws or set(op.output).intersection(step.external_input):
            reason = "draws new numbers each time" if draws else "overwrites an input of the step"
            raise ValueError(f'recurrent_net: cannot recompute "{op.output[0]}", since its {op.type} {reason}')
        operators.append(_with_saved_mask(op) if op.type == "Dropout" else op)
    return operators, unsaved


def _with_saved_mask(dropout: caffe2_pb2.OperatorDef) -> caffe2_pb2.OperatorDef:
    """Dropout multiplies by its mask, so its gradient operator, given the input, yields the output."""
    (masking,), _ = backward_pass([dropout], {dropout.output[0]: dropout.input[0]})
    masking.output[0] = dropout.output[0]
    masking.ClearField("is_gradient_op")
    return masking
