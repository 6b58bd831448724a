"""Applies the memory passes to the replicas of a data-parallel model."""

from collections.abc import Mapping, Sequence
from typing import Any

from c2dropout import workspace
from c2dropout.core.building.references import Blobs, blob_name
from c2dropout.core.passes.liveness import blob_names
from c2dropout.core.passes.memory import names_in, release_blobs, share_gradients, sizes_of
from c2dropout.data_parallel_model.replicas import replicas_of
from c2dropout.model_helper import ModelHelper


def _kept(model: ModelHelper, asked: Blobs | None) -> set[str]:
    """The losses, the parameters' gradients, what the model's other nets use, and each replica's `asked` blobs."""
    replicas = replicas_of(model)
    others = (blob_names(net.Proto()) for net in (model.param_init_net, *(replicas.block_nets or ())))
    scoped = {prefix + name for name in names_in(asked) for prefix in ("", *replicas.prefixes)}
    return scoped.union(replicas.losses, names_in(model.param_to_grad.values()), *others)


def OptimizeGradientMemory(
    model: ModelHelper,
    input_shapes: Mapping[Any, Sequence[int]] | None,
    excluded_blobs: Blobs | None,
    recycle_activations: bool,
) -> None:
    """Has the gradients between each replica's layers share their memory. Call it before the net is created.

    Args:
        model: A model that has been through `Parallelize`. Its losses and its parameters' gradients are kept.
        input_shapes: The shapes of a replica's inputs, which help to match blobs of one size. It may be empty.
        excluded_blobs: Other blobs to keep. These and the inputs are named without their `gpu_N/` or `cpu_N/`.
        recycle_activations: Shares the blobs of the forward pass too.
    """
    prefixes, shapes = replicas_of(model).prefixes, None
    if input_shapes:
        given = {prefix + blob_name(name): shape for name, shape in input_shapes.items() for prefix in prefixes}
        shapes, _ = workspace.InferShapesAndTypes([model.param_init_net, model.net], given)
    share_gradients(model.net.Proto(), _kept(model, excluded_blobs), prefixes, recycle_activations, sizes_of(shapes))


def release(model: ModelHelper, blobs_to_keep: Blobs | None) -> None:
    release_blobs(model.net.Proto(), _kept(model, blobs_to_keep))
