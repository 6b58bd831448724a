"""Predictor: a trained model, from the net that makes its weights and the net that uses them."""

import itertools
from collections.abc import Container, Mapping, Sequence
from typing import Any

import torch

from c2dropout._forks import Guard
from c2dropout.core.arguments import Arguments
from c2dropout.core.building.definitions import free_blobs
from c2dropout.core.building.net import as_net_definition
from c2dropout.core.building.python_functions import PYTHON_OPERATORS
from c2dropout.core.building.references import blob_name
from c2dropout.core.devices import torch_device
from c2dropout.core.errors import OperatorError, suggestion
from c2dropout.core.passes.dropout_modes import forbid_dropping
from c2dropout.core.passes.memory import share_blobs
from c2dropout.core.runtime.blobs import Blob, BlobTable, Output, tie_to, tied_groups, untie
from c2dropout.core.runtime.executor import BoundNet
from c2dropout.core.runtime.randomness import Randomness
from c2dropout.proto import caffe2_pb2, copy_of
from c2dropout.proto.net_files import parse_net
from c2dropout.workspace.nets import NetLike
from c2dropout.workspace.spaces import current
from c2dropout.workspace.values import as_tensor, copy_of_value


def net_definition(net: NetLike, role: str) -> caffe2_pb2.NetDef:
    if isinstance(net, str):
        raise TypeError(f"{role} must be a net or a file's bytes, got a str; read the file with mode 'rb'")
    return parse_net(net, role) if isinstance(net, bytes) else as_net_definition(net)


def _written(net: caffe2_pb2.NetDef) -> set[str]:
    return {name for op in net.op for name in op.output}


def default_outputs(net: caffe2_pb2.NetDef) -> list[str]:
    return list(net.external_output or next((op.output[:1] for op in reversed(net.op) if op.type != "Free"), ()))


def placeholders(init: caffe2_pb2.NetDef, predict: caffe2_pb2.NetDef) -> set[str]:
    """The inputs that the init net fills only because Caffe2 creates no net whose inputs are missing."""
    last_writes = {name: position for position, op in enumerate(init.op) for name in op.output}
    biases = {name for op in predict.op if op.type.startswith(("FC", "Conv")) for name in op.input[2:]}
    found, latest = set(), -1
    for name in dict.fromkeys([*predict.external_input, *free_blobs(predict)]):
        if name not in last_writes:
            continue
        fill = init.op[last_writes[name]]
        args = Arguments(fill.arg)
        # Published nets have a ConstantFill with a shape of [1] and no value, as does a new bias of one unit.
        if fill.type == "ConstantFill" and args.names() == ["shape"] and args.ints("shape") == [1]:
            found |= {name} - biases
        is_zero = fill.type == "GivenTensorFill" and args.ints("shape", None) == [1, 1] and args.floats("values") == [0]
        # Export fills the weights first and declares them last, which tells a weight that happens to be one zero.
        if is_zero and last_writes[name] > latest:
            found.add(name)
            latest = last_writes[name]
    return found


def _bind_with_shared_blobs(predict: caffe2_pb2.NetDef, blobs: BlobTable) -> BoundNet:
    """Binds a copy of the net whose temporaries share memory. The blobs that exist already are left alone."""
    try:
        share_blobs(shared := copy_of(predict), blobs)
        return BoundNet(shared, blobs, Randomness())
    except (OperatorError, TypeError, ValueError):
        pass  # The net as it was given reports the mistake in the user's own names.
    return BoundNet(predict, blobs, Randomness())


class Predictor:
    """Runs `init_net` once, and `predict_net` at each `run`, on blobs of its own.

    A blob that the nets read but do not make starts as a copy of the current workspace's, if that has one. Every
    run starts from the blobs as `init_net` left them. A dropout that would drop raises, unless it says `always`.
    Blobs between the inputs and the outputs share their memory.
    """

    def __init__(self, init_net: NetLike, predict_net: NetLike) -> None:
        init, predict = (
            net_definition(init_net, "Predictor: init_net"),
            net_definition(predict_net, "Predictor: predict_net"),
        )
        if not free_blobs(predict) and not _written(predict).isdisjoint(free_blobs(init)):
            raise ValueError("Predictor: the nets are swapped; pass init_net, which makes the weights, first")
        if not predict.op:
            raise ValueError("Predictor: predict_net has no operators; it is empty, or is another kind of file")
        forbid_dropping((predict := copy_of(predict)).op, "Predictor")

        outer, initialized = current().blobs, _written(init)
        self._inputs = list(dict.fromkeys([*predict.external_input, *free_blobs(predict)]))
        self._blobs = BlobTable(outer.root_folder)
        for name in [*free_blobs(init), *(name for name in self._inputs if name not in initialized)]:
            blob = self._blobs[name] = Blob(name)
            value = outer[name].checked_value() if name in outer else None
            blob.value = value.clone() if isinstance(value, torch.Tensor) else value
        BoundNet(init, self._blobs, Randomness()).run()
        for blob in self._blobs.values():
            blob.room = None  # So a request, or an operator that works in place, takes new memory.
        unset = placeholders(init, predict)
        self._start = [(blob, None if name in unset else blob.value) for name, blob in self._blobs.items()]
        self._ties = [tuple(group) for group in tied_groups(self._blobs.values())]
        # A Python function can read what its output held, and may leave it as it is.
        lasting = {name for op in predict.op if op.type in PYTHON_OPERATORS for name in op.output}
        lasting.difference_update(self._blobs)
        self._net, self._as_given = _bind_with_shared_blobs(predict, self._blobs), predict
        self._start += [(self._blobs[name], None) for name in lasting]
        self._aliased = [
            self._blobs[name] for op in predict.op if op.type == "Alias" for name in (*op.input, *op.output)
        ]
        self._outputs = default_outputs(predict)
        # In reverse, so that a blob's first reader decides where it is fed.
        self._devices = {name: op.device for op in self._net.operators[::-1] for name in op.definition.input}
        self._default_device = torch_device(predict.device_option)
        self._guard = Guard()

        needed = {*free_blobs(predict), *(set(self._outputs) - _written(predict))}
        self._required = [blob.name for blob, value in self._start if value is None and blob.name in needed]

        # Some published nets list their weights first and `data` last, and a list of arrays is not meant for weights.
        data = {op.input[0] for op in predict.op if op.input} | unset | (set(self._inputs) - initialized)
        weights_first = bool(self._inputs) and self._inputs[0] not in data
        self._positional = [name for name in self._inputs if name in data or not weights_first]

    def run(self, inputs: Sequence[Any] | Mapping[Any, Any]) -> list[Any]:
        """Runs the net, and returns NumPy copies of its external outputs.

        Args:
            inputs: A dict of arrays, or a list in the order of the external inputs. A weight lasts for this run alone.

        Raises:
            ValueError: If an input is unknown, or one that is not a weight is missing.
        """
        if isinstance(inputs, Mapping):
            given = {blob_name(name): value for name, value in inputs.items()}
        elif not isinstance(inputs, list | tuple):
            raise TypeError(f"Predictor: run takes a list or a dict of arrays, got {type(inputs).__name__}")
        elif len(inputs) > len(self._positional):
            raise ValueError(f"Predictor: got {len(inputs)} arrays, but the net has {len(self._positional)} inputs")
        else:
            given = dict(zip(self._positional, inputs, strict=False))
        for name in given:
            if name not in self._inputs:
                raise ValueError(f'Predictor: the net has no input "{name}"{suggestion(name, self._inputs)}')
        for name in self._required:
            if name not in given:
                raise ValueError(f'Predictor: input "{name}" has no value; give it in every call of run')
        tensors = {name: as_tensor(name, value) for name, value in given.items()}
        with self._guard.lock:
            self._start_again(tensors)
            for name, tensor in tensors.items():
                Output(self._blobs[name], self._devices.get(name, self._default_device)).copy(tensor)
            try:
                self._net.run()
            except OperatorError as error:
                error.args = (self._with_given_names(str(error)),)
                raise
            return [copy_of_value(self._blobs[name]) for name in self._outputs]

    def _with_given_names(self, message: str) -> str:
        """An operator's error, with its inputs named as they were before they were shared."""
        for op, given in zip(self._net.operators, self._as_given.op, strict=True):
            if message.startswith(op.label):
                for shared, name in zip(op.definition.input, given.input, strict=True):
                    message = message.replace(f'"{shared}"', f'"{name}"')
        return message

    def _start_again(self, replaced: Container[str]) -> None:
        """Undoes the last run's writes and ties. A blob that is about to be replaced keeps its memory, for reuse."""
        for blob in itertools.chain(self._aliased, *self._ties):
            untie(blob)
        for blob, value in self._start:
            if blob.name not in replaced or any(blob in group for group in self._ties):
                blob.hold(value)
        for first, *others in self._ties:
            for blob in others:
                tie_to(first, blob, blob.value)
