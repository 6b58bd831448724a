"""Creates, runs and times nets in the current workspace."""

import collections
import operator
import time
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from c2dropout.core.building.net import Net, as_net_definition
from c2dropout.core.building.references import BlobLike, blob_name
from c2dropout.core.datatypes import data_type, torch_dtype
from c2dropout.core.errors import OperatorError, suggestion
from c2dropout.core.passes.dropout_modes import settle_modes
from c2dropout.core.runtime.blobs import PackedMask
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

    Args:
        overwrite: Replaces a created net of the same name, which otherwise raises RuntimeError.
        input_blobs: Blobs to create empty. Each input must be in the workspace, though it needs no value yet.
        cuda_graph: Replays one CUDA graph while shapes stay the same. A net that cannot warns, and runs as usual.

    Raises:
        OperatorError: If an operator is unknown, lacks an input or has a bad argument.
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
    """Runs a created net `num_iter` times, and returns True.

    Args:
        name: The net, or its name.
        allow_fail: If an operator fails, warns and returns False.

    Raises:
        OperatorError: If an operator fails, without `allow_fail`.
    """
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
    """Returns a created net's position in its masks and seeded fills, as plain data that can be pickled."""
    return created_net(net).randomness.get_state()


def set_dropout_state(net: NetLike, state: Mapping[str, Any]) -> None:
    """Restores a state from `get_dropout_state`. One that does not fit raises ValueError, and changes nothing."""
    created_net(net).randomness.set_state(state)


def InferShapesAndTypes(
    nets: Iterable[NetLike],
    blob_dimensions: Mapping[Any, Sequence[int]] | None = None,
    nets_proto: bool = False,
    blob_types: Mapping[Any, int] | None = None,
) -> tuple[dict[str, list[int]], dict[str, int]]:
    """Finds the shapes and types of blobs without running the nets.

    Args:
        blob_dimensions: The shapes to start from. The default is those of the workspace's blobs.
        nets_proto: Has no effect, since Nets and NetDefs are both accepted.
        blob_types: The DataTypes that go with `blob_dimensions`. The default is float32.

    Returns:
        Two dicts by blob name, of shapes and of DataTypes. They leave out blobs whose shapes depend on values.
    """
    known: dict[str, torch.Tensor] = {}
    if blob_dimensions is None:
        if blob_types is not None:
            raise ValueError("InferShapesAndTypes: blob_types needs blob_dimensions")
        for name, blob in current().blobs.copy().items():
            if isinstance(blob.value, PackedMask | torch.Tensor):
                dtype = torch.bool if isinstance(blob.value, PackedMask) else blob.value.dtype
                known[name] = torch.empty(blob.value.shape, dtype=dtype, device=META)
    else:
        types = {blob_name(name): torch_dtype(number) for name, number in (blob_types or {}).items()}
        for key, shape in blob_dimensions.items():
            name = blob_name(key)
            known[name] = torch.empty(tuple(shape), dtype=types.get(name, torch.float32), device=META)
    found = infer_shapes(map(as_net_definition, nets), known)
    shapes = {name: list(tensor.shape) for name, tensor in found.items()}
    return shapes, {name: data_type(tensor.dtype) for name, tensor in found.items()}


def BenchmarkNet(name: NetLike, warmup_runs: int, main_runs: int, run_individual: bool) -> list[float]:
    """Prints and returns the mean milliseconds of a run, and then those of each operator.

    Args:
        name: A created net.
        warmup_runs, main_runs: How many runs come before the clock starts, and how many are timed.
        run_individual: Times each operator, in another `main_runs` runs. Without it, their figures are 0.
    """
    net = created_net(name)
    if warmup_runs < 0 or main_runs < 1:
        raise ValueError(f"BenchmarkNet needs warmup_runs >= 0 and main_runs >= 1, got {warmup_runs} and {main_runs}")
    if run_individual and isinstance(net, GraphedNet):
        raise ValueError("BenchmarkNet cannot time the operators of a CUDA graph; create the net without cuda_graph")
    gpus = {op.device for op in with_inner_operators(net.operators) if op.device.type == "cuda"}

    def milliseconds(work: Callable[[], None], count: int) -> float:
        start = time.perf_counter()
        for _ in range(count):
            work()
        for gpu in gpus:
            torch.cuda.synchronize(gpu)
        return 1000 * (time.perf_counter() - start)

    milliseconds(net.run, warmup_runs)
    whole, parts = milliseconds(net.run, main_runs) / main_runs, [0.0] * len(net.operators)
    print(f'Net "{net.name}": {whole:.4g} ms a run')
    if run_individual:
        by_type: dict[str, float] = collections.defaultdict(float)
        for _ in range(main_runs):
            for position, op in enumerate(net.operators):
                parts[position] += (share := milliseconds(op.run, 1) / main_runs)
                by_type[op.definition.type] += share
        for kind, total in sorted(by_type.items(), key=lambda item: -item[1]):
            print(f"{total:>12.4g} ms  {kind}")
    return [whole, *parts]
