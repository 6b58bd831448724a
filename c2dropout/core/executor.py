"""Binds a net's operators once, and then runs them in order."""

import collections
import contextlib
from collections.abc import Iterator, MutableMapping

import torch

from c2dropout.core.blobs import Blob
from c2dropout.core.errors import OperatorError, operator_label, suggestion
from c2dropout.core.operator import Operator
from c2dropout.core.randomness import Randomness
from c2dropout.proto import caffe2_pb2, copy_of


def device_option_of(definition: caffe2_pb2.OperatorDef, net: caffe2_pb2.NetDef) -> caffe2_pb2.DeviceOption:
    """The operator's option, with the net's filling in what it leaves unset."""
    option = copy_of(net.device_option)
    option.MergeFrom(definition.device_option)
    return option


@contextlib.contextmanager
def blaming(label: str) -> Iterator[None]:
    """Turns any failure into an OperatorError that starts with `label`."""
    try:
        yield
    except (OperatorError, torch.OutOfMemoryError, Warning):
        raise
    except Exception as error:
        raise OperatorError(f"{label}: {error}") from error


class BoundNet:
    def __init__(
        self, net: caffe2_pb2.NetDef, blobs: MutableMapping[str, Blob], randomness: Randomness, *, named: bool = True
    ) -> None:
        """Adds the net's outputs to `blobs`, but only if every operator binds. Later edits of `net` have no effect."""
        net = copy_of(net)
        self.name: str = net.name
        self.randomness = randomness
        self.operators: list[Operator] = []
        created: dict[str, Blob] = {}
        visible = collections.ChainMap(created, blobs)
        for position, definition in enumerate(net.op):
            label = operator_label(definition.type, position, net.name if named else None)
            with blaming(label):
                operator = Operator(definition, device_option_of(definition, net), label, visible, randomness)
                operator.choose_engine()
            self.operators.append(operator)
        for name in net.external_output:
            if name not in visible:
                raise OperatorError(f'net "{net.name}" never writes its output "{name}"{suggestion(name, visible)}')
        blobs.update(created)

    def run(self) -> None:
        for operator in self.operators:
            operator.run()
