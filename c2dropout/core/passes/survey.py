"""What would happen to a net here, found without running it and without its blobs or devices."""

import contextlib
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, field

from c2dropout.core import registry
from c2dropout.core.arguments import Arguments
from c2dropout.core.devices import device_kind
from c2dropout.core.errors import OperatorError, operator_label, suggestion
from c2dropout.core.passes.dataflow import inner_nets
from c2dropout.core.passes.dropout_arguments import DROPOUTS, is_fixed_in_test_mode, setting_blobs
from c2dropout.core.passes.dropout_modes import depends_on_a_blob, may_drop_unasked, settle_modes
from c2dropout.core.runtime.blobs import Blob, BlobTable
from c2dropout.core.runtime.executor import device_option_of, inner_net
from c2dropout.core.runtime.operator import Operator
from c2dropout.core.runtime.randomness import Randomness
from c2dropout.core.runtime.shapes import META
from c2dropout.proto import caffe2_pb2, copy_of


@dataclass
class Survey:
    dropouts: list[str] = field(default_factory=list)
    training: list[str] = field(default_factory=list)
    """The outputs of the dropouts that a Predictor refuses."""
    switched: list[str] = field(default_factory=list)
    """The outputs of those that it refuses unless a blob turns them off."""
    problems: dict[str, list[str]] = field(default_factory=dict)
    """The operators that have each."""
    warnings: list[str] = field(default_factory=list)


def expected_engine(op: caffe2_pb2.OperatorDef, net: caffe2_pb2.NetDef) -> str:
    """The engine that would take the operator, if its device is there, and its input is one that the engine serves."""
    return next(registry.engines_to_try(op, device_option_of(op, net), op.type))[0]


def survey(net: caffe2_pb2.NetDef) -> Survey:
    found, net = Survey(), copy_of(net)
    settle_modes(net.op)
    in_step_nets: dict[str, list[str]] = {}
    for label, op, owner in _every_operator(net):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            try:
                # As CreateNet does. It opens no file and calls no user's function: only a run does.
                Operator(op, device_option_of(op, owner), label, _AnyBlobs(), Randomness(), META).choose_engine()
            except OperatorError as error:
                in_step_nets.setdefault(str(error.__cause__ or error), []).append(label)
            except Exception as error:  # CreateNet refuses an operator whatever its set-up raises.
                found.problems.setdefault(str(error), []).append(label)
            else:
                messages = [str(each.message) for each in caught]
                # The operators of a step net have their own turns.
                found.warnings += [each for each in messages if each.startswith(label) or not inner_nets(op)]
                found.dropouts += [f"{label}: {_describe(op, owner)}"] if op.type in DROPOUTS else []
                if may_drop_unasked(op):
                    (found.switched if depends_on_a_blob(op) else found.training).append(op.output[0])
    for problem, labels in in_step_nets.items():
        found.problems.setdefault(problem, labels)
    named = {*net.external_input, *(name for op in net.op for name in (*op.input, *op.output))}
    for name in net.external_output:
        if name not in named:
            found.problems[f'never writes its output "{name}"{suggestion(name, named)}'] = [f'net "{net.name}"']
    return found


def _every_operator(net: caffe2_pb2.NetDef) -> Iterator[tuple[str, caffe2_pb2.OperatorDef, caffe2_pb2.NetDef]]:
    for position, op in enumerate(net.op):
        yield operator_label(op.type, position, net.name), op, net
        nets = []
        # A gradient operator repeats the nets of its forward one. Binding has reported any that is malformed.
        with contextlib.suppress(ValueError):
            nets = [] if op.is_gradient_op else inner_nets(op)
        for inner in nets:
            yield from _every_operator(inner_net(inner, device_option_of(op, net)))


class _AnyBlobs(BlobTable):
    """Stands for a workspace that has whatever an operator reads."""

    def __contains__(self, name: object) -> bool:
        return True

    def __missing__(self, name: str) -> Blob:
        return Blob(name)


def _describe(op: caffe2_pb2.OperatorDef, net: caffe2_pb2.NetDef) -> str:
    kind = device_kind(device_option_of(op, net).device_type)
    if is_fixed_in_test_mode(op):
        return f'"{op.output[0]}", in test mode, on {kind}: a copy, which needs no engine'
    ratio = "from a blob" if setting_blobs(op) else f"{Arguments(op.arg).float('ratio', 0.5):.6g}"
    return f'"{op.output[0]}", ratio {ratio}, on {kind}: engine {expected_engine(op, net)}'
