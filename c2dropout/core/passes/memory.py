"""Edits a net so that its temporary blobs share memory, or are freed once they have been used."""

import collections
import math
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from typing import Any

from c2dropout.core.building.references import GradientSlice, as_list, blob_name
from c2dropout.core.passes.liveness import Temporary, blob_names, temporaries
from c2dropout.core.passes.packing import Slot, Tenant, pack_greedily
from c2dropout.proto import caffe2_pb2, copy_of

SHARED = "__shared"
"""Ends the name of a blob that holds several others in turn."""


def names_in(blobs: Any) -> set[str]:
    """The names of one blob, several or none. A sparse gradient counts as its two blobs."""
    parts = (each if isinstance(each, GradientSlice) else [each] for each in as_list(blobs))
    return {blob_name(blob) for part in parts for blob in part}


def sizes_of(shapes: Mapping[Any, Sequence[int]] | None) -> dict[str, int]:
    return {blob_name(blob): math.prod(map(int, shape)) for blob, shape in (shapes or {}).items()}


def scope_of(name: str, scopes: Iterable[str]) -> str | None:
    """The first of these name scopes that has the blob. A gradient's terms have `_` before their scope."""
    return next((scope for scope in scopes if name.startswith(scope) or name.lstrip("_").startswith(scope)), None)


def share_blobs(
    net: caffe2_pb2.NetDef,
    kept: Collection[str],
    group_of: Callable[[str, Temporary], Hashable | None] = lambda name, temporary: "",
    sizes: Mapping[str, int] | None = None,
    pack: Callable[[Sequence[Tenant]], list[Slot]] = pack_greedily,
) -> dict[str, list[str]]:
    """Gives one name to temporaries that are never live together. Returns each such name, with the blobs it replaced.

    Args:
        kept: Blobs to leave alone. No shared blob takes one of these names, either.
        group_of: Blobs share only within a group. None leaves a blob alone.
        sizes: How large the blobs are, where that is known. They guide the choice, and never decide what is safe.
        pack: Chooses who shares with whom.
    """
    sizes = sizes or {}
    pools: dict[Hashable, list[Tenant]] = collections.defaultdict(list)
    placed: dict[str | None, tuple[Hashable, Tenant]] = {}
    for name, temporary in temporaries(net, kept).items():
        if temporary.device is None or (group := group_of(name, temporary)) is None:
            continue
        place = group, temporary.device
        earlier_place, tenant = placed.get(temporary.replaces, (None, None))
        is_last = tenant is not None and (tenant.names[-1], tenant.last) == (temporary.replaces, temporary.first)
        if tenant is None or not is_last or earlier_place != place:
            tenant = Tenant([], temporary.first, temporary.last, 0)
            pools[place, name in sizes].append(tenant)
        tenant.names.append(name)
        tenant.last, tenant.size = temporary.last, max(tenant.size, sizes.get(name, 0))
        placed[name] = place, tenant

    slots = ([name for tenant in slot for name in tenant.names] for pool in pools.values() for slot in pack(pool))
    taken = {*blob_names(net), *kept}
    shared = {_shared_name(names[0], taken): names for names in slots if len(names) > 1}
    renames = {name: new for new, names in shared.items() for name in names}
    for op in net.op:
        for names in (op.input, op.output, op.control_input):
            names[:] = [renames.get(name, name) for name in names]
    return shared


def _shared_name(first: str, taken: set[str]) -> str:
    """Named after a blob of its own, so that nets which had no blob in common still have none."""
    if first.endswith(SHARED):
        return first
    name = first + SHARED
    while name in taken:
        name += SHARED
    taken.add(name)
    return name


def share_gradients(
    net: caffe2_pb2.NetDef, kept: Collection[str], scopes: Sequence[str], activations: bool, sizes: Mapping[str, int]
) -> None:
    """Shares the gradients within each scope, and with `activations` the blobs of the forward pass too."""
    end = max((position for position, op in enumerate(net.op) if op.is_gradient_op), default=len(net.op))

    def group_of(name: str, temporary: Temporary) -> str | None:
        is_gradient = net.op[temporary.first].is_gradient_op or name.removesuffix(SHARED).endswith("_grad")
        return scope_of(name, scopes) if is_gradient or (activations and temporary.first < end) else None

    share_blobs(net, {*kept, *_predictions(net, scopes)}, group_of, sizes)


def _predictions(net: caffe2_pb2.NetDef, scopes: Sequence[str]) -> list[str]:
    """In each scope, the outputs of the last two layers and the last softmax, which scripts fetch without saying so."""
    layers, softmaxes = collections.defaultdict(list), {}
    for op in net.op:
        if op.output and op.type.startswith(("FC", "Conv")) and not op.type.endswith("Gradient"):
            layers[scope_of(op.output[0], scopes)].append(op.output[0])
        elif op.output and op.type in ("Softmax", "SoftmaxWithLoss"):
            softmaxes[scope_of(op.output[0], scopes)] = op.output[0]
    return [*softmaxes.values(), *(name for names in layers.values() for name in names[-2:])]


def release_blobs(
    net: caffe2_pb2.NetDef, kept: Collection[str], is_chosen: Callable[[str], bool] | None = None
) -> None:
    """Adds a Free after the last reader of each temporary that `is_chosen`."""
    frees = collections.defaultdict(list)
    for name, temporary in temporaries(net, kept).items():
        if is_chosen is None or is_chosen(name):
            free = caffe2_pb2.OperatorDef(type="Free", input=[name], output=[name])
            if (writer := net.op[temporary.first]).HasField("device_option"):
                free.device_option.CopyFrom(writer.device_option)
            frees[temporary.last].append(free)
    replace_operators(net, [each for position, op in enumerate(net.op) for each in (op, *frees[position])])


def without_frees(net: caffe2_pb2.NetDef) -> caffe2_pb2.NetDef:
    """A copy, for code that would take a Free for the writer of a result."""
    replace_operators(made := copy_of(net), [op for op in net.op if op.type != "Free"])
    return made


def replace_operators(net: caffe2_pb2.NetDef, operators: Iterable[caffe2_pb2.OperatorDef]) -> None:
    """The new operators may be the net's own."""
    copies = caffe2_pb2.NetDef(op=operators)
    net.ClearField("op")
    net.MergeFrom(copies)
