"""Reads the arguments of a RecurrentNetwork: how its step nets are tied to its inputs, states and outputs."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from c2dropout.core import Arguments, OperatorError
from c2dropout.core.autodiff.overwrites import protect_inputs
from c2dropout.core.building.definitions import free_blobs
from c2dropout.core.passes.dataflow import editable_inner_nets
from c2dropout.core.passes.dropout_arguments import is_fixed_in_test_mode
from c2dropout.core.runtime.prepared import Steps
from c2dropout.operators.common import checking_indices
from c2dropout.proto import caffe2_pb2, copy_of

STEPS_AT_ONCE = 64
"""Work over a sequence that no backward pass needs is done in parts of so many steps, which bounds its scratch."""
ARGUMENTS = {
    "step_net": "The net that runs at each step. `recurrent.recurrent_net` writes all these arguments",
    "backward_step_net": "The gradient of one step",
    "timestep": "The blob in which a step finds its number",
    "recurrent_states": "The names of the states' histories",
    "initial_recurrent_state_ids": "For each state, the position of the input that it starts from",
    "link_internal": "For each link, a blob of the step net, which is a slice of a state or an input",
    "link_external": "For each link, that state or input",
    **dict.fromkeys(("link_offset", "link_window"), "At step t, the slice starts at t + offset and is a window long"),
    **dict.fromkeys(
        ("backward_link_internal", "backward_link_external", "backward_link_offset"), "The same, for gradients"
    ),
    **dict.fromkeys(("alias_src", "alias_offset"), "For each output, a state, and where in its history it starts"),
    "param": "The positions of the inputs that are parameters",
    "param_grads": "The blob in which the backward net leaves each one's gradient",
    "outputs_with_grads": "The outputs that pass a gradient back. Any other that has one does too",
    **dict.fromkeys(
        ("alias_dst", "recompute_blobs_on_backward", "enable_rnn_executor"), "Accepted, and has no effect here"
    ),
}


class Link(NamedTuple):
    """At step t, the step net's blob `internal` is `external[t + offset : t + offset + window]`."""

    internal: str
    external: str
    offset: int
    window: int

    def view(self, sequence: Tensor, step: int) -> Tensor:
        return sequence[step + self.offset : step + self.offset + self.window]


class Alias(NamedTuple):
    """An output: `state[offset:]`, where the state's history starts with its initial value."""

    state: str
    offset: int


def _rows(**columns: Sequence[Any]) -> list[tuple[Any, ...]]:
    if len({len(column) for column in columns.values()}) > 1:
        raise ValueError(f"these arguments must have one length: {', '.join(columns)}")
    return list(zip(*columns.values(), strict=True))


def _links(args: Arguments, prefix: str) -> list[Link]:
    internal, external, offset = (f"{prefix}link_{part}" for part in ("internal", "external", "offset"))
    columns = {
        internal: args.strings(internal, ()),
        external: args.strings(external, ()),
        offset: args.ints(offset, ()),
    }
    columns["link_window"] = (not prefix and args.ints("link_window", ())) or [1] * len(columns[internal])
    links = [Link(*row) for row in _rows(**columns)]
    if any(link.offset < 0 or link.window < 1 for link in links):
        raise ValueError("a link's offset must not be negative, and its window must be at least 1")
    return links


def _keeping_masks(backward: caffe2_pb2.NetDef) -> caffe2_pb2.NetDef:
    """Where the backward net repeats a Dropout to save memory, it applies the step's mask instead of drawing one."""
    for op in backward.op:
        if op.type == "Dropout" and len(op.output) == 2 and not is_fixed_in_test_mode(op):
            ratio = [copy_of(argument) for argument in op.arg if argument.name == "ratio"]
            op.type, op.input[:], op.output[:] = "DropoutGrad", [op.input[0], op.output[1]], op.output[:1]
            op.ClearField("arg")
            op.arg.extend(ratio)
    return backward


class Layout:
    def __init__(self, definition: caffe2_pb2.OperatorDef, inputs: Sequence[str]) -> None:
        """`inputs` are the forward operator's."""
        definition = copy_of(definition)
        editable_inner_nets(definition)
        args = Arguments(definition.arg)
        self.inputs = list(inputs)
        self.step_net = args.net("step_net")
        self.backward_net = _keeping_masks(args.net("backward_step_net")) if "backward_step_net" in args else None
        self.timestep = args.string("timestep", "timestep")
        self.links, self.backward_links = _links(args, ""), _links(args, "backward_")

        names, positions = args.strings("recurrent_states", ()), args.ints("initial_recurrent_state_ids", ())
        self.states: dict[str, int] = dict(_rows(recurrent_states=names, initial_recurrent_state_ids=positions))
        """The position among the inputs of each state's initial value."""
        sources, offsets = args.strings("alias_src", ()), args.ints("alias_offset", ())
        self.aliases = [Alias(*row) for row in _rows(alias_src=sources, alias_offset=offsets)]
        params = args.ints("param", ())
        for position in (*params, *positions):
            if not 0 <= position < len(inputs):
                raise ValueError(f"its arguments name input {position}, but it has {len(inputs)} inputs")
        grads = args.strings("param_grads", ()) or [f"{inputs[position]}_grad" for position in params]
        self.params: dict[int, str] = dict(_rows(param=params, param_grads=grads))
        """The blob in the backward net with each parameter's gradient for one step, by position among the inputs."""

        for name in (*sources, *(link.external for link in self.links)):
            if name not in self.states and (name not in inputs or name in sources):
                raise ValueError(f'"{name}" is linked or aliased, but is not one of its states or input sequences')
        self.updates: dict[str, Link] = {}
        """The link through which a step gives each state its next value: its latest."""
        made = {name for op in self.step_net.op for name in op.output}.difference(free_blobs(self.step_net))
        for state in self.states:
            own = [link for link in self.links if link.external == state]
            latest = max(own, key=lambda link: (link.offset, link.internal in made), default=None)
            if latest is None or not (latest.offset or latest.internal in made):
                raise ValueError(f'no link gives state "{state}" its next value')
            for link in own:
                if link.offset + link.window > latest.offset + 1:
                    raise ValueError(f'the window of "{link.internal}" reaches past the next value of state "{state}"')
            self.updates[state] = latest
        self.reads = [link for link in self.links if link not in self.updates.values()]
        self.overlapping = [
            link
            for link in self.reads
            if link.external in self.states and link.offset + link.window > self.updates[link.external].offset
        ]
        """The reads whose window ends with the value that the same step writes."""

        if self.backward_net is not None:
            # The walk over one step took these for the start of all gradients, which they are not.
            needed = {*(link.internal for link in self.links), *(inputs[position] for position in self.params)}
            for op in self.step_net.op:
                protect_inputs(op, needed)
            for op in self.backward_net.op:
                protect_inputs(op, needed.intersection(inputs))

        self.lengths = {
            op.input[-2]
            for op in self.step_net.op
            if op.type in ("LSTMUnit", "GRUUnit")
            and len(op.input) > 1
            and Arguments(op.arg).bool("sequence_lengths", True)
        }

        linked = {*self.lengths, *(link.external for link in self.reads)}
        self._tensor_inputs = {0, *positions, *(position for position, name in enumerate(inputs) if name in linked)}

    def describing_states(self, inputs: Sequence[Any], work: Callable[[], object]) -> None:
        """Does the work. Only the step net knows what width and type a state should have, so its errors list them."""
        try:
            work()
        except OperatorError as error:
            each = (f'"{self.inputs[i]}" {inputs[i].dtype} {list(inputs[i].shape)}' for i in self.states.values())
            raise ValueError(f"{error}; the initial states are {', '.join(each)}") from error

    def differentiable_inputs(self) -> list[int]:
        """Positions of the inputs with a gradient, in the gradient operator's order. Caffe2's stops at the states."""
        grads = {link.external for link in self.backward_links}
        sequences = dict.fromkeys(
            self.inputs.index(link.external) for link in self.reads if link.external not in self.states
        )
        more = [position for position in sequences if position and f"{self.inputs[position]}_grad" in grads]
        return [0, *self.params, *self.states.values(), *more]

    def checking(self, inputs: Sequence[Any]) -> Steps:
        """Checks the shapes of the forward operator's inputs, and yields the steps that check their values."""
        for position in self._tensor_inputs:
            if not isinstance(inputs[position], Tensor):
                found = type(inputs[position]).__name__
                raise TypeError(f'input "{self.inputs[position]}" must be a tensor of numbers, got {found}')
        first = inputs[0]
        if first.dim() < 2:
            raise ValueError(f'input "{self.inputs[0]}" must have shape [steps, batch, ...], got {list(first.shape)}')
        steps, batch = first.shape[:2]
        for link in self.reads:
            if link.external not in self.states:
                sequence, needed = inputs[self.inputs.index(link.external)], steps + link.offset + link.window - 1
                if sequence.dim() == 0 or sequence.shape[0] < needed:
                    raise ValueError(
                        f'input "{link.external}" must have {needed} steps, got shape {list(sequence.shape)}'
                    )
        for state, position in self.states.items():
            initial, history = inputs[position], self.updates[state].offset
            leading = {1: (), 2: (batch,), 3: (history, batch)}.get(initial.dim())
            if initial.shape[:-1] != leading or not (history or initial.dim() == 3):
                raise ValueError(
                    f'initial state "{self.inputs[position]}" must have shape [width], [{batch}, width] or '
                    f"[{history}, {batch}, width] for a batch of {batch}, got {list(initial.shape)}"
                )
            if initial.device != first.device:
                raise ValueError(f'initial state "{self.inputs[position]}" is on {initial.device}, not {first.device}')
        for name in self.lengths.intersection(self.inputs):
            lengths = inputs[self.inputs.index(name)]
            if lengths.numel() != batch:
                raise ValueError(
                    f'"{name}" must hold one length for each of {batch} sequences, got {list(lengths.shape)}'
                )
            # A length past the last step only means that the sequence does not end here.
            yield from checking_indices(lengths, 2**31 - 1, f'the sequence lengths in "{name}"')
