"""What a data-parallel model's state is, and how all replicas come to have the same."""

import re
import warnings
from collections.abc import Iterable, Iterator

from c2dropout import core, workspace
from c2dropout.core import BlobReference
from c2dropout.core.dataflow import inner_nets
from c2dropout.core.definitions import free_blobs
from c2dropout.core.dropout_arguments import is_fixed_in_test_mode
from c2dropout.core.references import BlobLike, as_list, blob_name
from c2dropout.data_parallel_model.replicas import HOST, Replicas, operator, replicas_of
from c2dropout.data_parallel_model.sharing import broadcasts, home, homes_of
from c2dropout.model_helper import ModelHelper
from c2dropout.proto import caffe2_pb2


def _dropouts(operators: Iterable[caffe2_pb2.OperatorDef]) -> Iterator[caffe2_pb2.OperatorDef]:
    for op in operators:
        if op.type.endswith("Dropout") and not is_fixed_in_test_mode(op):
            yield op
        for inner in inner_nets(op):
            yield from _dropouts(inner.op)


def _filled(init_net: core.Net) -> dict[str, None]:
    """The blobs that an init net fills with numbers. Readers, queues and mutexes stay each replica's own."""
    operators = init_net.Proto().op
    others = (op for op in operators if "Create" in op.type or "String" in op.type)
    excluded = {name for op in others for name in op.output}
    return {name: None for op in operators for name in op.output if name not in excluded}


def _carried(net: core.Net) -> set[str]:
    """The blobs that one run leaves for the next."""
    return set(free_blobs(net.Proto())) & {name for op in net.Proto().op for name in op.output}


def _state(model: ModelHelper, replicas: Replicas) -> list[str]:
    """The first replica's blobs, and those outside any replica that change. A script may add some at any time."""
    filled = [name for net in (model.param_init_net, *(replicas.block_nets or ())[:1]) for name in _filled(net)]
    parameters = list(map(str, model.GetAllParams("")))
    counters = [op.output[0] for op in model.net.Proto().op if op.type in ("Iter", "AtomicIter")]
    changing = (name for net in (model.net, *(replicas.block_nets or ())[1:]) for name in _carried(net))
    kept = {*parameters, *counters, *changing}
    return [
        name
        for name in dict.fromkeys([*filled, *parameters, *counters])
        if name.startswith(replicas.prefixes[0]) or (name in kept and replicas.owner(name) is None)
    ]


def start_alike(model: ModelHelper, replicas: Replicas) -> None:
    """Ends the init net by giving every replica the first one's state."""
    filled = _filled(model.param_init_net)
    names = [name for name in _state(model, replicas) if name in filled]
    groups = [[each for each in replicas.counterparts(name) if each in filled] for name in names]
    model.param_init_net.extend_ops(broadcasts(replicas, groups, homes_of(model.param_init_net)))


def track_masks(model: ModelHelper, replicas: Replicas) -> None:
    """Has each run start its masks from a blob of the checkpoint, and leave their new position there."""
    operators = model.net.Proto().op
    drawing = [position for position, op in enumerate(operators) if list(_dropouts([op]))]
    if not drawing:
        return
    name = replicas.mask_positions = f"{model.name}_dropout_state"
    empty = operator("ConstantFill", [], [name], HOST, shape=[0, 0, 2], value=0, dtype=caffe2_pb2.TensorProto.INT64)
    model.param_init_net.extend_ops([empty])
    model.net.AddExternalInput(name)
    pending = f"_{name}_pending"
    operators.insert(drawing[-1] + 1, replicas.collective("_GatherMasks", [pending], [pending]))
    operators.insert(0, replicas.collective("_SeekMasks", [name], [pending]))
    model.net.Proto().op.append(operator("_RecordMasks", [pending], [name, pending], HOST))


def GetCheckpointParams(model: ModelHelper) -> set[BlobReference]:
    """The blobs to save: the first replica's parameters and optimizer state, counters, and the position of all masks.

    Neither this nor saving them talks to other processes, so rank 0 alone may do both.
    """
    return set(map(BlobReference, _state(model, replicas_of(model))))


def FinalizeAfterCheckpoint(
    model: ModelHelper, blobs: Iterable[BlobLike] | None = None, cpu_mode: bool = False
) -> None:
    """Gives every replica the values that rank 0's first one has loaded. Every process must call it.

    `blobs` narrows it down from the whole checkpoint. A blob that was loaded onto the wrong device is moved.
    """
    replicas = replicas_of(model)
    names = _state(model, replicas)
    matched = {each for name in names for each in replicas.counterparts(name)}
    if strays := sorted((_carried(model.net) & _filled(model.param_init_net).keys()) - matched):
        message = f'"{strays[0]}" is not restored; give it the same name in every replica, apart from the scope'
        warnings.warn(message, stacklevel=2)
    if blobs is not None:
        # Sorted, because the order of a set differs from process to process.
        chosen = {_in_first_replica(replicas, blob_name(blob)) for blob in as_list(blobs)}
        names = sorted(chosen | ({replicas.mask_positions} if replicas.mask_positions else set()))
    if missing := [name for name in names if not workspace.HasBlob(name)]:
        raise RuntimeError(f'there is no blob "{missing[0]}"; run the init net in every process, and then load')
    if any("MT19937" in (core.registry.forced_engine() or op.engine) for op in _dropouts(model.net.Proto().op)):
        message = "the checkpoint does not hold the MT19937 engine's generators; use workspace.set_dropout_state"
        warnings.warn(message, stacklevel=2)
    homes = homes_of(model.param_init_net, *(replicas.block_nets or ()), model.net)
    # State that the nets give to the first replica only is of no use to the others.
    groups = [[each for each in replicas.counterparts(name) if each in homes or name not in homes] for name in names]
    moves = [operator("Copy", [name], [name], home(replicas, homes, name)) for name in names]
    sharing = broadcasts(replicas, groups, homes, resize=True)
    workspace.RunNetOnce(caffe2_pb2.NetDef(name=f"{model.name}_after_checkpoint", op=[*moves, *sharing]))


def _in_first_replica(replicas: Replicas, name: str) -> str:
    scope = re.match(r"[cg]pu_\d+/", name)
    return name.replace(scope[0], replicas.prefixes[0]) if scope else name
