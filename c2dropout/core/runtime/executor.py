"""Binds a net's operators once, and then runs them in order."""

import collections
from collections.abc import Iterable, Iterator, MutableMapping

import torch

from c2dropout.core.autodiff.overwrites import check_outer_ties
from c2dropout.core.errors import OperatorError, blame, blaming, operator_label, suggestion
from c2dropout.core.passes.dataflow import reshapes
from c2dropout.core.passes.dropout_modes import settle_modes
from c2dropout.core.registry import Run
from c2dropout.core.runtime.blobs import Blob, Sharing, adding_blobs
from c2dropout.core.runtime.collector import collector_paused_for
from c2dropout.core.runtime.operator import Clock, Operator
from c2dropout.core.runtime.randomness import Randomness
from c2dropout.proto import caffe2_pb2, copy_of


def device_option_of(definition: caffe2_pb2.OperatorDef, net: caffe2_pb2.NetDef) -> caffe2_pb2.DeviceOption:
    """The operator's option, with the net's filling in what it leaves unset."""
    option = copy_of(net.device_option)
    option.MergeFrom(definition.device_option)
    return option


def inner_net(net: caffe2_pb2.NetDef, outer: caffe2_pb2.DeviceOption) -> caffe2_pb2.NetDef:
    """A copy of a net that an operator runs, with that operator's option filling in what it leaves unset."""
    made = copy_of(net)
    made.device_option.CopyFrom(outer)
    made.device_option.MergeFrom(net.device_option)
    return made


class BoundNet:
    def __init__(
        self,
        net: caffe2_pb2.NetDef,
        blobs: MutableMapping[str, Blob],
        randomness: Randomness,
        *,
        named: bool = True,
        clock: Clock | None = None,
        device: torch.device | None = None,
    ) -> None:
        """Adds the net's outputs to `blobs`, but only if every operator binds. Later edits of `net` have no effect."""
        net = copy_of(net)
        settle_modes(net.op)
        self.name: str = net.name
        self.randomness = randomness
        self.operators: list[Operator] = []
        self._engines: list[Run] = []
        self._is_inner = clock is not None
        self._changes_seen = 0
        self._shared: list[Blob] = []
        """The net's blobs that are exposed or tied."""
        created: dict[str, Blob] = {}
        visible = collections.ChainMap(created, blobs)
        with adding_blobs.lock, collector_paused_for(net.op):
            for position, definition in enumerate(net.op):
                label = operator_label(definition.type, position, net.name if named else None)
                with blaming(label):
                    option = device_option_of(definition, net)
                    operator = Operator(definition, option, label, visible, randomness, device, clock)
                    self._engines.append(operator.choose_engine())
                self.operators.append(operator)
            for name in net.external_output:
                if name not in visible:
                    raise OperatorError(f'net "{net.name}" never writes its output "{name}"{suggestion(name, visible)}')
            blobs.update(created)
        written: set[Blob] = set()
        for operator in self.operators:
            for blob in operator.output_blobs:
                blob.withdrawn = False
                blob.is_reused |= blob in written and (
                    blob not in operator.input_blobs or reshapes(operator.definition)
                )
                written.add(blob)

    def _check_sharing(self) -> None:
        """Raises if memory that the net's blobs share, with the user or with each other, makes a run unsafe."""
        if self._changes_seen != (changes := Sharing.changes) and not self._is_inner:
            blobs = (blob for op in self.operators for blob in (*op.input_blobs, *op.output_blobs))
            self._shared = list(dict.fromkeys(blob for blob in blobs if blob.exposed or blob.tie))
            if any(blob.tie for blob in self._shared):
                check_outer_ties(self.operators)
            self._changes_seen = changes
        for blob in self._shared:
            try:
                blob.checked_value()
            except ValueError as error:
                user = next(op for op in self.operators if blob in (*op.input_blobs, *op.output_blobs))
                blame(user.label, error)

    def run(self) -> None:
        self._check_sharing()
        for operator in self.operators:
            operator.run()

    def cancel(self) -> None:
        """Closes the queues that the net uses. A run that waits for one, in another thread, raises."""
        for op in with_inner_operators(self.operators):
            if op.definition.type.endswith("queueBlobs") and hasattr(queue := op.input_blobs[0].value, "close"):
                queue.close(cancelling=True)


def bind_inner_net(op: Operator, net: caffe2_pb2.NetDef, blobs: MutableMapping[str, Blob], clock: Clock) -> BoundNet:
    """Binds a net that `op` runs. It inherits the operator's device and seed, and the outer net's randomness."""
    device = op.device if op.device.type == "meta" else None
    bound = BoundNet(inner_net(net, op.option), blobs, op.randomness, clock=clock, device=device)
    op.inner_operators += bound.operators
    return bound


def with_inner_operators(operators: Iterable[Operator]) -> Iterator[Operator]:
    for op in operators:
        yield op
        yield from with_inner_operators(op.inner_operators)
