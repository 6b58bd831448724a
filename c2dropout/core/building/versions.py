"""Numbers the values that each blob of a net takes. Version 0 comes from outside, and each write adds one."""

from collections.abc import Iterable, Mapping
from typing import Any

from c2dropout.core.building.references import BlobLike, blob_name

Version = tuple[str, int]
Ssa = list[tuple[list[Version], list[Version]]]


def get_ssa(net: Any, blob_versions: dict[str, int] | None = None) -> tuple[Ssa, dict[str, int]]:
    """The versions that each operator reads and writes, and each blob's last. `blob_versions` is continued in place."""
    definition = net.Proto() if hasattr(net, "Proto") else net
    latest = {} if blob_versions is None else blob_versions
    latest.update({name: 0 for name in definition.external_input if name not in latest})
    found = []
    for op in definition.op:
        read = [(name, latest.setdefault(name, 0)) for name in op.input]
        latest.update(written := [(name, latest.get(name, 0) + 1) for name in op.output])
        found.append((read, written))
    return found, latest


def get_undefined_blobs(ssa: Ssa) -> set[str]:
    """The blobs that are read before they are written."""
    return {name for read, _ in ssa for name, version in read if not version}


def get_output_producers(ssa: Ssa) -> dict[Version, int]:
    """The position of the operator that writes each version."""
    return {value: position for position, (_, written) in enumerate(ssa) for value in written}


def get_op_ids_in_path(
    ssa: Ssa, blob_versions: Mapping[str, int], inputs: Iterable[BlobLike], outputs: Iterable[BlobLike]
) -> list[int]:
    """The positions of the operators that `outputs` need if `inputs` are given, each at its last version."""
    given, needed = ({(name, blob_versions[name]) for name in map(blob_name, each)} for each in (inputs, outputs))
    positions = []
    for position, (read, written) in reversed(list(enumerate(ssa))):
        if any(value in needed and value not in given for value in written):
            positions.append(position)
            needed.update(read)
    return positions[::-1]
