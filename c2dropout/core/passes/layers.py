"""A net's layers, with the shapes and parameter counts that follow from its inputs and its init net."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from torch import Tensor

from c2dropout.core.building.definitions import free_blobs
from c2dropout.core.errors import OperatorError
from c2dropout.core.runtime.shapes import infer_shapes
from c2dropout.proto import caffe2_pb2


class Layer(NamedTuple):
    op: caffe2_pb2.OperatorDef
    result: Tensor | None
    """Stands for its first output."""
    parameters: int
    """The values from the init net that it is the first to read."""
    problem: str


def layers(net: caffe2_pb2.NetDef, init_net: caffe2_pb2.NetDef, inputs: Mapping[str, Tensor]) -> Iterator[Layer]:
    known: dict[str, Tensor] = {}
    for op in init_net.op:
        _infer(op, known)
    uncounted = {name: known[name].numel() for name in free_blobs(net) if name in known and name not in inputs}
    for position, op in enumerate(each for each in net.op if each.input):
        # Exporters fill the data too, often with one value in place of a batch.
        if op.input[0] in uncounted and op.type != "Gather":
            if uncounted[op.input[0]] == 1 and known[op.input[0]].is_floating_point():
                del known[op.input[0]], uncounted[op.input[0]]
            elif not position:
                del uncounted[op.input[0]]
    known.update(inputs)
    for op in net.op:
        if op.is_gradient_op:
            uncounted.clear()  # What only the update reads is the optimizer's.
        problem = _infer(op, known)
        count = sum(uncounted.pop(name, 0) for name in op.input)
        yield Layer(op, known.get(op.output[0]) if op.output else None, count, problem)


def _infer(op: caffe2_pb2.OperatorDef, known: dict[str, Tensor]) -> str:
    """Updates `known` with the operator's outputs. Returns why it refuses its inputs, if it does."""
    found, problem = {}, ""
    if all(name in known for name in op.input):
        try:
            found = infer_shapes([caffe2_pb2.NetDef(op=[op])], {name: known[name] for name in op.input})
        except OperatorError as error:
            problem = str(error.__cause__ or error)
    for name in op.output:
        known.pop(name, None)
    known.update(found)
    return problem
