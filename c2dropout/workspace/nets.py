"""Creates and runs nets in the current workspace."""

import operator
import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from c2dropout.core.building.net import Net, as_net_definition
from c2dropout.core.building.references import BlobLike, blob_name
from c2dropout.core.datatypes import data_type, torch_dtype
from c2dropout.core.errors import OperatorError, suggestion
from c2dropout.core.passes.dropout_modes import settle_modes
from c2dropout.core.runtime.blobs import Mask
from c2dropout.core.runtime.executor import BoundNet, with_inner_operators
from c2dropout.core.runtime.graphed_net import GraphedNet
from c2dropout.core.runtime.randomness import Randomness
from c2dropout.core.runtime.shapes import META, infer_shapes
from c2dropout.proto import as_message, caffe2_pb2, copy_of
from c2dropout.workspace.spaces import current
from c2dropout.workspace.values import CreateBlob

NetLike = Net | Any
"""A Net, a NetDef or its bytes. Where a created net is meant, its name does too."""


def GetNetName(net: NetLike) -> str:
    """The name of a net, in whatever form it is given."""
    if isinstance(net, bytes) and net.decode(errors="replace") in current().nets:
        return net.decode()
    return net if isinstance(net, str) else str(as_net_definition(net).name)


def Nets() -> list[str]:
    """The names of the nets that have been created in the current workspace."""
    return list(current().nets)


def created_net(net: NetLike) -> BoundNet:
    name, nets = GetNetName(net), current().nets
    if name not in nets:
        raise RuntimeError(f'there is no net "{name}" in the workspace; call CreateNet first{suggestion(name, nets)}')
    return nets[name]


def CreateNet(
    net: NetLike, overwrite: bool = False, input_blobs: Iterable[BlobLike] | None = None, *, cuda_graph: bool = False
) -> bool:
    """Checks a net and binds its operators, for `RunNet`. Its masks and seeded fills start from the beginning.

    Each input must be in the workspace, though it needs no value yet; `input_blobs` creates empty ones.
    With `cuda_graph`, runs with unchanged shapes replay one CUDA graph. A net that cannot warns, and runs as usual.
    """
    definition, space = as_net_definition(net), current()
    if definition.name in space.nets and not overwrite:
        raise RuntimeError(f'the workspace has a net "{definition.name}" already; pass overwrite=True to replace it')
    for name in input_blobs or ():
        CreateBlob(name)
    kind = GraphedNet if cuda_graph else BoundNet
    space.nets[definition.name] = kind(definition, space.blobs, Randomness())
    return True


def RunNet(name: NetLike, num_iter: int = 1, allow_fail: bool = False) -> bool:
    """Runs a created net. With `allow_fail`, an operator's error gives a warning and False."""
    net = created_net(name)
    if operator.index(num_iter) < 0:
        raise ValueError(f"RunNet: num_iter must not be negative, got {num_iter}")
    try:
        for _ in range(num_iter):
            net.run()
    except OperatorError as error:
        if not allow_fail:
            raise
        warnings.warn(str(error), stacklevel=2)
        return False
    return True


def RunNetOnce(net: NetLike) -> bool:
    """Creates a net, runs it and forgets it. A seeded net therefore draws the same masks at every call."""
    BoundNet(as_net_definition(net), current().blobs, Randomness()).run()
    return True


def RunOperatorMultiple(operator: caffe2_pb2.OperatorDef, num_runs: int) -> bool:
    """Creates an operator once, and runs it so many times."""
    net = caffe2_pb2.NetDef(op=[as_message(operator, caffe2_pb2.OperatorDef)])
    bound = BoundNet(net, current().blobs, Randomness(), named=False)
    for _ in range(num_runs):
        bound.run()
    return True


def RunOperatorOnce(operator: caffe2_pb2.OperatorDef) -> bool:
    """Creates an operator, runs it and forgets it."""
    return RunOperatorMultiple(operator, 1)


def RunOperatorsOnce(operators: Iterable[caffe2_pb2.OperatorDef]) -> bool:
    """`RunOperatorOnce` for each, in order."""
    definitions = [copy_of(as_message(each, caffe2_pb2.OperatorDef)) for each in operators]
    settle_modes(definitions)
    return all(map(RunOperatorOnce, definitions))


class EngineUse(NamedTuple):
    operator: str
    outputs: tuple[str, ...]
    engine: str


def engines_used(net: NetLike) -> list[EngineUse]:
    """For each operator of a created net, in order, the engine of its last run, or before that the one chosen.

    The operators inside a RecurrentNetwork follow it.
    """
    operators = [
        op for op in with_inner_operators(created_net(net).operators) if not op.definition.type.startswith("_")
    ]
    return [EngineUse(op.definition.type, tuple(op.definition.output), op.engine) for op in operators]


def get_dropout_state(net: NetLike) -> dict[str, Any]:
    """A created net's position in its masks, on any engine, and its seeded fills, as plain data for pickle."""
    return created_net(net).randomness.get_state()


def set_dropout_state(net: NetLike, state: Mapping[str, Any]) -> None:
    """Makes a created net go on from a saved position. A state that does not fit raises, and changes nothing."""
    created_net(net).randomness.set_state(state)


def InferShapesAndTypes(
    nets: Iterable[NetLike],
    blob_dimensions: Mapping[Any, Sequence[int]] | None = None,
    nets_proto: bool = False,
    blob_types: Mapping[Any, int] | None = None,
) -> tuple[dict[str, list[int]], dict[str, int]]:
    """The shape and DataType of each blob where they can be known without a run.

    It starts from `blob_dimensions`, with `blob_types` or float32, or else from the blobs in the workspace.
    """
    known: dict[str, torch.Tensor] = {}
    if blob_dimensions is None:
        if blob_types is not None:
            raise ValueError("InferShapesAndTypes: blob_types needs blob_dimensions")
        for name, blob in current().blobs.copy().items():
            if isinstance(blob.value, Mask | torch.Tensor):
                dtype = torch.bool if isinstance(blob.value, Mask) else blob.value.dtype
                known[name] = torch.empty(blob.value.shape, dtype=dtype, device=META)
    else:
        types = {blob_name(name): torch_dtype(number) for name, number in (blob_types or {}).items()}
        for key, shape in blob_dimensions.items():
            name = blob_name(key)
            known[name] = torch.empty(tuple(shape), dtype=types.get(name, torch.float32), device=META)
    found = infer_shapes(map(as_net_definition, nets), known)
    shapes = {name: list(tensor.shape) for name, tensor in found.items()}
    return shapes, {name: data_type(tensor.dtype) for name, tensor in found.items()}
