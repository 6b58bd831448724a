from collections.abc import Sequence
from typing import Any

from c2dropout.core.building.definitions import free_blobs
from c2dropout.core.building.references import BlobLike, BlobReference, blob_name
from c2dropout.model_helper import ModelHelper

__all__ = ["cond", "loop"]


def _add(
    model: ModelHelper, kind: str, condition: BlobLike, external: Sequence[BlobLike], **parts: ModelHelper | None
) -> Any:
    shared, nets = set(map(blob_name, external)), {}
    for role, net in ((role, part.net) for role, part in parts.items() if part is not None):
        if missing := set(free_blobs(net.Proto())) - shared:
            raise ValueError(f'the {role} reads "{min(missing)}", so list it in external_blobs')
        prefix, written = model.net.NextBlob(role), {name for op in net.Proto().op for name in op.output}
        nets[role] = net.Clone(role, {name: f"{prefix}/{name}" for name in written - shared}).Proto()
    reads = {name for proto in nets.values() for name in free_blobs(proto)}
    writes = {name for proto in nets.values() for op in proto.op for name in op.output}
    inputs, outputs = ([BlobReference(name) for name in sorted(names)] for names in (reads, writes))
    return getattr(model.net, kind)([condition, *inputs], outputs, **nets)


def cond(
    model: ModelHelper,
    cond_blob: BlobLike,
    external_blobs: Sequence[BlobLike],
    then_model: ModelHelper,
    else_model: ModelHelper | None = None,
) -> None:
    """Runs the net of `then_model` if `cond_blob` is true, and otherwise that of `else_model`. It has no gradient.

    Those nets share only `external_blobs` with the model. Run their `param_init_net`s yourself.
    """
    _add(model, "If", cond_blob, external_blobs, then_net=then_model, else_net=else_model)


def loop(
    model: ModelHelper,
    cond_blob: BlobLike,
    external_blobs: Sequence[BlobLike],
    loop_model: ModelHelper,
    cond_model: ModelHelper | None = None,
) -> None:
    """Runs the net of `loop_model` while `cond_blob` is true, after that of `cond_model` each time. See `cond`."""
    _add(model, "While", cond_blob, external_blobs, loop_net=loop_model, cond_net=cond_model)
