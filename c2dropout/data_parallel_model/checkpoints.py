"""Gives all replicas their state: alike at the start, and as it was after a checkpoint."""

import re
from collections.abc import Iterable

import numpy as np

from c2dropout import workspace
from c2dropout.core import BlobReference
from c2dropout.core.building.references import BlobLike, as_list, blob_name
from c2dropout.data_parallel_model import recording, state
from c2dropout.data_parallel_model.replicas import HOST, Replicas, operator, replicas_of
from c2dropout.data_parallel_model.sharing import DeviceMap, broadcasts, device_map_of, device_of
from c2dropout.model_helper import ModelHelper
from c2dropout.operators.collectives import parcels
from c2dropout.operators.collectives.replica_state import tensors_in
from c2dropout.proto import caffe2_pb2


def add_initial_broadcast(model: ModelHelper, replicas: Replicas) -> None:
    """Ends the init net by giving every replica the first one's state."""
    filled = state.filled(model.param_init_net)
    names = [name for name in state.of_first_replica(model, replicas) if name in filled]
    groups = [[each for each in replicas.counterparts(name) if each in filled] for name in names]
    model.param_init_net.extend_ops(broadcasts(replicas, groups, device_map_of(model.param_init_net)))


def GetCheckpointParams(model: ModelHelper) -> set[BlobReference]:
    """The blobs to save: the first replica's parameters and optimizer state, counters, and the model's records.

    The records hold the position of all masks and random fills, and the state in which other replicas differ.
    Neither this nor saving them talks to other processes, so rank 0 alone may do both.
    """
    replicas = replicas_of(model)
    names = [*state.of_first_replica(model, replicas), *recording.saved_records(model, replicas)]
    return set(map(BlobReference, names))


def FinalizeAfterCheckpoint(
    model: ModelHelper, blobs: Iterable[BlobLike] | None = None, cpu_mode: bool = False
) -> None:
    """Gives every replica its state from what rank 0 has loaded, on the right device. Every process must call it.

    Args:
        blobs: The blobs to restore; by default, the whole checkpoint. `cpu_mode` has no effect.
    Raises:
        RuntimeError: One of the blobs does not exist, as when the init net has not run.
        ValueError: A replica has state that is not recorded and has no counterpart in the first replica.
    """
    replicas = replicas_of(model)
    names, records = state.of_first_replica(model, replicas), list(replicas.records or ())
    device_map = {
        **device_map_of(model.param_init_net, *(replicas.block_nets or ()), model.net),
        **dict.fromkeys(records, HOST),
    }
    groups = _groups(model, replicas, names, device_map)
    if blobs is not None:
        chosen = {_in_first_replica(replicas, blob_name(blob)) for blob in as_list(blobs)}
        # Sorted, because the order of a set differs from process to process.
        names = sorted(chosen.difference(records))
        records = records if chosen.intersection(records[2:]) else records[:2]
    if missing := [name for name in (*names, *records) if not workspace.HasBlob(name)]:
        raise RuntimeError(f'there is no blob "{missing[0]}"; run the init net in every process, and then load')
    moves = [operator("Copy", [name], [name], device_of(replicas, device_map, name)) for name in (*names, *records)]
    everything = [groups.get(name) or _counterparts(replicas, name, device_map) for name in (*names, *records)]
    sends = broadcasts(replicas, everything, device_map, resize=True)
    operators = [*_adopt_tagged_records(model, replicas), *moves, *sends]
    workspace.RunNetOnce(caffe2_pb2.NetDef(name=f"{model.name}_after_checkpoint", op=operators))
    for record in records[2:]:
        _restore_own_state(model, replicas, record, device_map)


def _in_first_replica(replicas: Replicas, name: str) -> str:
    scope = re.match(r"[cg]pu_\d+/", name)
    return name.replace(scope[0], replicas.prefixes[0]) if scope else name


def _counterparts(replicas: Replicas, name: str, device_map: DeviceMap) -> list[str]:
    """State that the nets give to the first replica only is of no use to the others."""
    return [each for each in replicas.counterparts(name) if each in device_map or name not in device_map]


def _groups(model: ModelHelper, replicas: Replicas, names: list[str], device_map: DeviceMap) -> dict[str, list[str]]:
    """For each of the first replica's blobs, those that take its value.

    State whose names differ by more than the scope, as made-up ones do, is matched by the order in which it was made.
    """
    groups = {name: _counterparts(replicas, name, device_map) for name in names}
    matched, own = {each for group in groups.values() for each in group}, set(recording.own_state(model, replicas))
    changing = state.changed_by_steps(model, replicas)
    for position in range(1, len(replicas.prefixes)):
        unmatched = [name for name in changing if replicas.owner(name) == position and name not in matched]
        firsts = [
            name
            for name in changing
            if name.startswith(replicas.prefixes[0]) and replicas.counterparts(name)[position] not in matched
        ]
        if len(unmatched) == len(firsts):
            for first, other in zip(firsts, unmatched, strict=True):
                groups[first].append(other)
        elif lost := [name for name in unmatched if name not in own]:
            raise ValueError(
                f'"{lost[0]}" cannot be restored, since it matches none of the first replica\'s state; give it the '
                "same name in every replica, apart from the scope"
            )
    return groups


def _adopt_tagged_records(model: ModelHelper, replicas: Replicas) -> list[caffe2_pb2.OperatorDef]:
    """Moves records that `load_all` left under a tagged name into the model's own.

    A model's records are tagged if it was saved beside another model of the same name.
    """
    pairs = zip(recording.record_names(model, replicas.fingerprint), replicas.records or (), strict=False)
    found = {
        tagged: own
        for tagged, own in pairs
        if tagged != own and workspace.HasBlob(tagged) and workspace.fetch_tensor(tagged).numel()
    }
    moves = [operator("Copy", [tagged], [own], HOST) for tagged, own in found.items()]
    return [*moves, *recording.clear_records(found)]


def _restore_own_state(model: ModelHelper, replicas: Replicas, record: str, device_map: DeviceMap) -> None:
    """Replaces the copies of the first replica's blobs with each replica's own values.

    Where the first replica's value is not the recorded one, it came from elsewhere, and the copies stand.
    """
    recorded = parcels.unpack_blob(workspace.fetch_tensor(record), record)
    saved = {each: tensors_in(recorded[each]) for each in {0, *replicas.numbers} & recorded.keys()}
    names = {name: recording.stored_name(replicas, name) for name in recording.own_state(model, replicas)}
    replaced = {
        stored
        for name, stored in names.items()
        if not replicas.owner(name)
        and stored in saved.get(0, ())
        and not np.array_equal(parcels.to_words(saved[0][stored]), parcels.to_words(workspace.fetch_tensor(name)))
    }
    for name, stored in names.items():
        own = saved.get(replicas.numbers[replicas.owner(name) or 0], {})
        if stored in own and stored not in replaced:
            workspace.FeedBlob(BlobReference(name), own[stored], device_of(replicas, device_map, name))
