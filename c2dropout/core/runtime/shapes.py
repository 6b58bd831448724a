"""Shape inference: a run of the net on meta tensors, which have shapes and types but no values."""

from collections.abc import Iterable, Mapping

import torch
from torch import Tensor

from c2dropout.core.errors import OperatorError, blaming, operator_label
from c2dropout.core.runtime.blobs import Blob
from c2dropout.core.runtime.executor import device_option_of
from c2dropout.core.runtime.operator import Operator
from c2dropout.core.runtime.randomness import Randomness
from c2dropout.proto import caffe2_pb2

META = torch.device("meta")


def infer_shapes(nets: Iterable[caffe2_pb2.NetDef], known: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """A tensor of the right shape and type for each blob where those follow from `known`."""
    blobs: dict[str, Blob] = {}
    for name, tensor in known.items():
        blobs[name] = Blob(name)
        blobs[name].value = tensor
    randomness = Randomness()
    for net in nets:
        for position, definition in enumerate(net.op):
            label = operator_label(definition.type, position, net.name)
            for name in definition.input:
                blobs.setdefault(name, Blob(name))
            with blaming(label):
                _infer(Operator(definition, device_option_of(definition, net), label, blobs, randomness, META))
    return {name: blob.value for name, blob in blobs.items() if isinstance(blob.value, Tensor)}


def _infer(operator: Operator) -> None:
    inputs = [blob.value for blob in operator.input_blobs]
    results: Iterable[Tensor | None] = ()
    try:
        if all(value is not None for value in inputs):
            if operator.schema.shapes is None:
                _engine = operator.choose_engine()
                operator.run()
                return
            results = operator.schema.shapes(operator.args, *inputs)
    except OperatorError as error:
        if not _needs_values(error.__cause__ or error):
            raise
    for blob in operator.output_blobs:
        blob.hold(None)
    for blob, result in zip(operator.output_blobs, results, strict=False):
        blob.hold(result)


def _needs_values(error: BaseException) -> bool:
    # torch has no one error for this, but its messages name the device.
    return isinstance(error, NotImplementedError) or "meta tensor" in str(error).lower()
