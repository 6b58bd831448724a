"""Parallelize_BMUF: replicas that train apart for a block of steps, and then move a global model by their average.

BMUF stands for blockwise model-update filtering.
"""

import operator
from collections.abc import Iterable, Mapping
from typing import Any

from c2dropout import core
from c2dropout.core import BlobReference
from c2dropout.core.building.references import BlobLike
from c2dropout.data_parallel_model import building, checkpoints, memory, recording, sharing
from c2dropout.data_parallel_model.building import Builder, ForwardBuilder
from c2dropout.data_parallel_model.nets import AddBlobSync
from c2dropout.data_parallel_model.processes import DEFAULT_TIMEOUT
from c2dropout.model_helper import ModelHelper


def Parallelize_BMUF(
    model_helper_obj: ModelHelper,
    input_builder_fun: Builder,
    forward_pass_builder_fun: ForwardBuilder,
    param_update_builder_fun: Builder,
    block_learning_rate: float = 1.0,
    block_momentum: float | None = None,
    devices: Iterable[int] | None = None,
    rendezvous: Mapping[str, Any] | None = None,
    net_type: str = "dag",
    master_device: int | None = None,
    use_nccl: bool = False,
    nesterov: bool = False,
    optimize_gradient_memory: bool = False,
    reset_momentum_sgd: bool = False,
    warmup_iterations: int | None = None,
    max_concurrent_distributed_ops: int = 4,
    add_blobs_to_sync: Iterable[BlobLike] | None = None,
    num_threads_per_device: int = 4,
    cpu_device: bool = False,
    barrier_net_timeout_sec: float | None = DEFAULT_TIMEOUT,
) -> None:
    """Builds replicas that train apart, and are averaged at the end of each block: one call of this module's RunNet.

    Args:
        block_learning_rate, block_momentum: For the global model's step. The momentum is 1 - 1 / replicas by default.
        reset_momentum_sgd: Zeroes the replicas' SGD momentum at the end of each block.
        add_blobs_to_sync: Blobs that the end of each block copies from the first replica, as AddBlobSync does.
        warmup_iterations: The steps that RunWarmup runs. Arguments that `Parallelize` also has mean the same.
    """
    model = model_helper_obj
    building.check_functions(input_builder_fun=input_builder_fun, forward_pass_builder_fun=forward_pass_builder_fun)
    building.check_functions(param_update_builder_fun=param_update_builder_fun)
    with building.replicating(model, devices, cpu_device, rendezvous, barrier_net_timeout_sec, net_type) as replicas:
        if master_device not in (None, replicas.options[0].device_id):
            raise ValueError(f"master_device must be the first of the devices, got {master_device}")
        losses = building.add_forward_passes(model, replicas, input_builder_fun, forward_pass_builder_fun, True)
        replicas.fingerprint = recording.fingerprint(model, replicas)
        building.add_gradients(model, replicas, losses)
        building.for_each_replica(model, replicas, param_update_builder_fun)
        checkpoints.add_initial_broadcast(model, replicas)

        groups = building.parameter_groups(replicas, model.params, "is a parameter")
        device_map = sharing.device_map_of(model.param_init_net)
        parts = "block_init", "block_end", "warmup_end"
        setup, block_end, warmup_end = (core.Net(f"{model.name}_{part}") for part in parts)
        replicas.block_nets = setup, block_end
        if warmup_iterations is not None:
            replicas.warmup = operator.index(warmup_iterations), warmup_end
        momentum = 1 - 1 / replicas.total if block_momentum is None else float(block_momentum)

        warmup_end.extend_ops(sharing.broadcasts(replicas, groups, device_map))
        sharing.add_sums(block_end, replicas, groups, device_map)
        for param in (BlobReference(group[0]) for group in groups):
            with core.DeviceScope(sharing.device_of(replicas, device_map, str(param))):
                warmup_end.Copy(param, param + "_g")
                block_end.Scale(param, param, scale=1 / replicas.total)
                _add_global_update(setup, block_end, param, float(block_learning_rate), momentum, nesterov)
        block_end.extend_ops(sharing.copies(replicas, groups, device_map))
        AddBlobSync(model, add_blobs_to_sync or [], block_end)
        for op in model.net.Proto().op:
            if reset_momentum_sgd and "MomentumSGD" in op.type:
                velocity = BlobReference(op.input[1])
                block_end.ConstantFill(velocity, velocity, value=0.0, device_option=op.device_option)
        recording.add_recording(model, replicas)
    if optimize_gradient_memory:
        memory.OptimizeGradientMemory(model, None, (), recycle_activations=False)


def _add_global_update(
    setup: core.Net, block_end: core.Net, param: BlobReference, rate: float, momentum: float, nesterov: bool
) -> None:
    """Takes `param` from the replicas' average to the new global model."""
    velocity, shared = setup.ConstantFill(param, param + "_v", value=0.0), setup.Copy(param, param + "_g")
    step = block_end.Scale(block_end.Sub([param, shared], param), param, scale=rate)
    block_end.Add([block_end.Scale(velocity, velocity, scale=momentum), step], velocity)
    block_end.Add([shared, velocity], shared)
    if nesterov:
        before = setup.ConstantFill(param, param + "_prev", value=0.0)
        change = block_end.Sub([velocity, before], param)
        block_end.Sub([shared, block_end.Scale(change, param, scale=momentum)], shared)
        block_end.Copy(velocity, before)
    block_end.Copy(shared, param)


def Parallelize_CPU_BMUF(*args: Any, **kwargs: Any) -> None:
    """Parallelize_BMUF, with `cpu_device=True`."""
    Parallelize_BMUF(*args, **{**kwargs, "cpu_device": True})


def Parallelize_GPU_BMUF(*args: Any, **kwargs: Any) -> None:
    """Parallelize_BMUF, with `cpu_device=False`."""
    Parallelize_BMUF(*args, **{**kwargs, "cpu_device": False})
