"""combine_spatial_bn: each SpatialBN takes its statistics from the batches of all of a process's replicas."""

from collections.abc import Iterator, Sequence

from c2dropout import core
from c2dropout.data_parallel_model.replicas import Replicas, operator
from c2dropout.proto import caffe2_pb2, copy_of


def join_statistics(net: core.Net, start: int, replicas: Replicas) -> None:
    """Interleaves the forward passes, which begin at operator `start`, so that they reach each norm together."""
    operators, count = [copy_of(op) for op in net.Proto().op[start:]], len(replicas.options)
    if count == 1 or not any(map(_is_training_norm, operators)):
        return
    if core.IsGPUDeviceType(replicas.options[0].device_type):
        raise ValueError("combine_spatial_bn is not supported on several GPUs; give one GPU the whole batch")
    length = len(operators) // count
    rows = [operators[position::length] for position in range(length)]
    if not rows or any(len(row) != count or len({op.type for op in row}) > 1 for row in rows):
        raise ValueError("combine_spatial_bn needs every replica to have the same operators")
    del net.Proto().op[start:]
    net._blobs()  # Its index of names starts afresh only if it sees that the net has shrunk.
    for row in rows:
        net.extend_ops(_joined(row) if _is_training_norm(row[0]) else row)


def _is_training_norm(op: caffe2_pb2.OperatorDef) -> bool:
    return op.type == "SpatialBN" and not core.Arguments(op.arg).bool("is_test", False)


def _joined(norms: Sequence[caffe2_pb2.OperatorDef]) -> Iterator[caffe2_pb2.OperatorDef]:
    """Each replica normalizes the whole batch and keeps its own part, so the usual gradients add up correctly."""
    whole, sizes = (f"{norms[0].output[1]}_{suffix}" for suffix in ("batch", "batch_sizes"))
    yield operator("Concat", [op.input[0] for op in norms], [whole, sizes], norms[0].device_option, axis=0)
    for position, op in enumerate(norms):
        parts = [op.output[0] if each == position else f"{op.output[1]}_part_{each}" for each in range(len(norms))]
        op.input[0], op.output[0] = whole, f"{op.output[1]}_normalized"
        yield op
        yield operator("Split", [op.output[0], sizes], parts, op.device_option, axis=0)
