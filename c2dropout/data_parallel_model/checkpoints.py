"""Gives all replicas their state: alike at the start, and as it was after a checkpoint."""

import re
from collections.abc import Iterable

import numpy as np

from c2dropout import workspace
from c2dropout.core import BlobReference
from c2dropout.core.building.references import BlobLike, as_list, blob_name
from c2dropout.data_parallel_model import recording, state
from c2dropout.data_parallel_model.replicas import HOST, Replicas, operator, replicas_of
from c2dropout.data_parallel_model.sharing import Homes, broadcasts, home, homes_of
from c2dropout.model_helper import ModelHelper
from c2dropout.operators.collectives import parcels
from c2dropout.operators.collectives.replica_state import tensors_in
from c2dropout.proto import caffe2_pb2


def start_alike(model: ModelHelper, replicas: Replicas) -> None:
    """Ends the init net by giving every replica the first one's state."""
    filled = state.filled(model.param_init_net)
    names = [name for name in state.of_first_replica(model, replicas) if name in filled]
    groups = [[each for each in replicas.counterparts(name) if each in filled] for name in names]
    model.param_init_net.extend_ops(broadcasts(replicas, groups, homes_of(model.param_init_net)))


def GetCheckpointParams(model: ModelHelper) -> set[BlobReference]:
    """The blobs to save: the first replica's parameters and optimizer state, counters, and the model's records.

    The records hold the position of all masks and random fills, and the state in which other replicas differ.
    Neither this nor saving them talks to other processes, so rank 0 alone may do both.
    """
    replicas = replicas_of(model)
    return set(
        map(BlobReference, [*state.of_first_replica(model, replicas), *recording.saved_records(model, replicas)])
    )


def FinalizeAfterCheckpoint(
    model: ModelHelper, blobs: Iterable[BlobLike] | None = None, cpu_mode: bool = False
) -> None:
    """Gives every replica its state from what rank 0 has loaded. Every process must call it.

    `blobs` narrows it down from the whole checkpoint. A blob that was loaded onto the wrong device is moved.
    """
    replicas = replicas_of(model)
    names, records = state.of_first_replica(model, replicas), list(replicas.records or ())
    homes = {**homes_of(model.param_init_net, *(replicas.block_nets or ()), model.net), **dict.fromkeys(records, HOST)}
    groups = _groups(model, replicas, names, homes)
    if blobs is not None:
        chosen = {_in_first_replica(replicas, blob_name(blob)) for blob in as_list(blobs)}
        # Sorted, because the order of a set differs from process to process.
        names = sorted(chosen.difference(records))
        records = records if chosen.intersection(records[2:]) else records[:2]
    if missing := [name for name in (*names, *records) if not workspace.HasBlob(name)]:
        raise RuntimeError(f'there is no blob "{missing[0]}"; run the init net in every process, and then load')
    moves = [operator("Copy", [name], [name], home(replicas, homes, name)) for name in (*names, *records)]
    everything = [groups.get(name) or _counterparts(replicas, name, homes) for name in (*names, *records)]
    operators = [*_taking_tagged(model, replicas), *moves, *broadcasts(replicas, everything, homes, resize=True)]
    workspace.RunNetOnce(caffe2_pb2.NetDef(name=f"{model.name}_after_checkpoint", op=operators))
    for record in records[2:]:
        _restore_own_state(model, replicas, record, homes)


def _in_first_replica(replicas: Replicas, name: str) -> str:
    scope = re.match(r"[cg]pu_\d+/", name)
    return name.replace(scope[0], replicas.prefixes[0]) if scope else name


def _counterparts(replicas: Replicas, name: str, homes: Homes) -> list[str]:
    """State that the nets give to the first replica only is of no use to the others."""
    return [each for each in replicas.counterparts(name) if each in homes or name not in homes]


def _groups(model: ModelHelper, replicas: Replicas, names: list[str], homes: Homes) -> dict[str, list[str]]:
    """For each of the first replica's blobs, those that take its value.

    State whose names differ by more than the scope, as made-up ones do, is matched by the order in which it was made.
    """
    groups = {name: _counterparts(replicas, name, homes) for name in names}
    matched, own = {each for group in groups.values() for each in group}, set(recording.own_state(model, replicas))
    changing = state.changed_by_steps(model, replicas)
    for position in range(1, len(replicas.prefixes)):
        strays = [name for name in changing if replicas.owner(name) == position and name not in matched]
        firsts = [
            name
            for name in changing
            if name.startswith(replicas.prefixes[0]) and replicas.counterparts(name)[position] not in matched
        ]
        if len(strays) == len(firsts):
            for first, stray in zip(firsts, strays, strict=True):
                groups[first].append(stray)
        elif lost := [name for name in strays if name not in own]:
            raise ValueError(
                f'"{lost[0]}" cannot be restored, since it matches none of the first replica\'s state; give it the '
                "same name in every replica, apart from the scope"
            )
    return groups


def _taking_tagged(model: ModelHelper, replicas: Replicas) -> list[caffe2_pb2.OperatorDef]:
    """`load_all` leaves the records under the tag that the model had when it was saved beside one of the same name."""
    pairs = zip(recording.record_names(model, replicas.fingerprint), replicas.records or (), strict=False)
    found = {
        tagged: own
        for tagged, own in pairs
        if tagged != own and workspace.HasBlob(tagged) and workspace.fetch_tensor(tagged).numel()
    }
    return [*(operator("Copy", [tagged], [own], HOST) for tagged, own in found.items()), *recording.emptying(found)]


def _restore_own_state(model: ModelHelper, replicas: Replicas, record: str, homes: Homes) -> None:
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
            workspace.FeedBlob(BlobReference(name), own[stored], home(replicas, homes, name))
