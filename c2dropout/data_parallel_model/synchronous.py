"""Parallelize: replicas that add up their gradients at every step."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from c2dropout.core.building.references import Blobs
from c2dropout.core.runtime.randomness import RANDOM_FILLS
from c2dropout.data_parallel_model import building, checkpoints, joint_norms, memory, recording, sharing, state
from c2dropout.data_parallel_model.building import Builder, ForwardBuilder
from c2dropout.data_parallel_model.processes import DEFAULT_TIMEOUT
from c2dropout.data_parallel_model.replicas import Replicas
from c2dropout.model_helper import ModelHelper


def Parallelize(
    model_helper_obj: ModelHelper,
    input_builder_fun: Builder,
    forward_pass_builder_fun: ForwardBuilder,
    param_update_builder_fun: Builder | None = None,
    optimizer_builder_fun: Builder | None = None,
    post_sync_builder_fun: Builder | None = None,
    pre_grad_net_transformer_fun: Builder | None = None,
    net_transformer_fun: Callable[[Any, int, str, int], object] | None = None,
    devices: Iterable[int] | None = None,
    rendezvous: Mapping[str, Any] | None = None,
    net_type: str = "dag",
    broadcast_computed_params: bool = True,
    optimize_gradient_memory: bool = False,
    dynamic_memory_management: bool = False,
    blobs_to_keep: Blobs | None = None,
    use_nccl: bool = False,
    max_concurrent_distributed_ops: int = 16,
    cpu_device: bool = False,
    ideep: bool = False,
    num_threads_per_device: int = 4,
    shared_model: bool = False,
    combine_spatial_bn: bool = False,
    barrier_net_timeout_sec: float | None = DEFAULT_TIMEOUT,
) -> None:
    """Builds a replica of the model on each device, under `gpu_N/` or `cpu_N/`, and sums their gradients at each step.

    Args:
        input_builder_fun: Is called with the model for each replica, and adds its inputs.
        forward_pass_builder_fun: Is called next with `(model, loss_scale)`, and returns a list of the scaled losses.
        param_update_builder_fun, optimizer_builder_fun: Add the update, for each replica or once for all of them.
            With neither, the model only runs forwards.
        devices, cpu_device: The numbers of this process's devices, and whether they are CPUs instead of GPUs.
        rendezvous: How to find the other processes. With None, a process that torchrun started joins the others.
        barrier_net_timeout_sec: How long to wait for them.
        optimize_gradient_memory: Has the gradients between layers share their memory.
        dynamic_memory_management: Frees each temporary blob after its last use.
        blobs_to_keep: Blobs that those two leave alone, named without their `gpu_N/` or `cpu_N/`.
            docs/data-parallel.md has the remaining arguments.
    Raises:
        ValueError: Both kinds of update are given, the replicas' parameters differ, or an option is not supported.
    """
    model = model_helper_obj
    building.check_functions(input_builder_fun=input_builder_fun, forward_pass_builder_fun=forward_pass_builder_fun)
    building.check_functions(
        optional=True,
        param_update_builder_fun=param_update_builder_fun,
        optimizer_builder_fun=optimizer_builder_fun,
        post_sync_builder_fun=post_sync_builder_fun,
        pre_grad_net_transformer_fun=pre_grad_net_transformer_fun,
        net_transformer_fun=net_transformer_fun,
    )
    if param_update_builder_fun and optimizer_builder_fun:
        raise ValueError("give param_update_builder_fun or optimizer_builder_fun, not both")
    if ideep:
        raise ValueError("IDEEP devices are not supported; use cpu_device=True")
    if shared_model and not cpu_device:
        raise ValueError("shared_model needs cpu_device=True")
    trains = bool(param_update_builder_fun or optimizer_builder_fun)

    with building.replicating(model, devices, cpu_device, rendezvous, barrier_net_timeout_sec, net_type) as replicas:
        start = len(model.net.Proto().op)
        losses = building.add_forward_passes(model, replicas, input_builder_fun, forward_pass_builder_fun, trains)
        replicas.fingerprint = recording.fingerprint(model, replicas)
        if combine_spatial_bn:
            joint_norms.join_statistics(model.net, start, replicas)
        if pre_grad_net_transformer_fun:
            pre_grad_net_transformer_fun(model)
        if trains:
            building.add_gradients(model, replicas, losses)
        if net_transformer_fun:
            known = vars(model)
            net_transformer_fun(model, len(replicas.options), known["_device_prefix"], known["_device_type"])
        if not trains:
            if dynamic_memory_management:
                memory.release(model, blobs_to_keep)
            return

        trained = building.parameter_groups(replicas, model.params, "is a parameter")
        computed = building.parameter_groups(replicas, model.GetComputedParams(""), "is a parameter")
        device_map = sharing.device_map_of(model.param_init_net)
        sharing.share_gradients(model, replicas)
        if broadcast_computed_params:
            model.net.extend_ops(sharing.broadcasts(replicas, computed, device_map))
        if shared_model:
            _keep_first_parameters(model, trained)
        if param_update_builder_fun:
            building.for_each_replica(model, replicas, param_update_builder_fun, 1 if shared_model else None)
        elif optimizer_builder_fun:
            vars(model)["_optimizer"] = optimizer_builder_fun(model)
        if shared_model:
            # Before a step, for values that a script has fed to the first replica. After it, for a test model.
            for copy in sharing.copies(replicas, trained, device_map):
                model.net.Proto().op.insert(0, copy)
            model.net.extend_ops(sharing.copies(replicas, trained, device_map))

        checkpoints.add_initial_broadcast(model, replicas)
        noise = _add_after_sync(model, replicas, post_sync_builder_fun) if post_sync_builder_fun else []
        copied = [*trained, *(computed if broadcast_computed_params else ())]
        synchronized = {*state.synchronized_blobs(model), *(name for group in copied for name in group)}
        changing = dict.fromkeys([*state.changed_by_steps(model, replicas), *noise])
        replicas.own_state = [name for name in changing if name not in synchronized]
        recording.add_recording(model, replicas)
    if optimize_gradient_memory:
        memory.OptimizeGradientMemory(model, None, blobs_to_keep, recycle_activations=False)
    if dynamic_memory_management:
        memory.release(model, blobs_to_keep)


def Parallelize_CPU(*args: Any, **kwargs: Any) -> None:
    """Parallelize, with `cpu_device=True`."""
    Parallelize(*args, **{**kwargs, "cpu_device": True})


def Parallelize_GPU(*args: Any, **kwargs: Any) -> None:
    """Parallelize, with `cpu_device=False`."""
    Parallelize(*args, **{**kwargs, "cpu_device": False})


def _add_after_sync(model: ModelHelper, replicas: Replicas, build: Builder) -> list[str]:
    """Returns the blobs that `build` has the init net fill at random, which each process does in its own way."""
    start = len(model.param_init_net.Proto().op)
    building.for_each_replica(model, replicas, build)
    fills = [op for op in model.param_init_net.Proto().op[start:] if op.type in RANDOM_FILLS]
    replicas.assign_replica(fills, 0)
    return [op.output[0] for op in fills]


def _keep_first_parameters(model: ModelHelper, groups: list[list[str]]) -> None:
    """Hides the other replicas' parameters from the update."""
    hidden = {name for group in groups for name in group[1:]}
    for blobs in (model.params, model.weights, model.biases):
        blobs[:] = [blob for blob in blobs if str(blob) not in hidden]
    model.param_to_grad = {param: grad for param, grad in model.param_to_grad.items() if str(param) not in hidden}
