"""The steps that every kind of data-parallel model is built by."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from c2dropout import core
from c2dropout.core import BlobReference
from c2dropout.core.building.references import as_list, full_name
from c2dropout.core.errors import suggestion
from c2dropout.data_parallel_model.processes import find_processes
from c2dropout.data_parallel_model.replicas import Replicas, checked_devices, operator, scope_name
from c2dropout.model_helper import ModelHelper
from c2dropout.proto import caffe2_pb2

Builder = Callable[[Any], object]
ForwardBuilder = Callable[[Any, float], Any]


def check_functions(*, optional: bool = False, **functions: object) -> None:
    for name, function in functions.items():
        if not callable(function) and not (optional and function is None):
            raise TypeError(f"{name} must be a function, got {type(function).__name__}")


@contextlib.contextmanager
def replicating(
    model: ModelHelper,
    devices: Iterable[int] | None,
    on_cpu: bool,
    rendezvous: Mapping[str, Any] | None,
    timeout: float | None,
    net_type: str,
) -> Iterator[Replicas]:
    """Gives a model its replicas. Of the caller's device scope, only the seed reaches into the block."""
    if not isinstance(model, ModelHelper):
        raise TypeError(f"the model must be a ModelHelper, got {type(model).__name__}")
    if "_replicas" in vars(model):
        raise ValueError(f'model "{model.name}" has been through Parallelize already; make a new ModelHelper')
    if core.CurrentNameScope():
        raise ValueError(f'Parallelize makes its own name scopes, so call it outside "{core.CurrentNameScope()}"')
    processes = find_processes(rendezvous, timeout)
    numbers = checked_devices(devices, on_cpu, processes)
    outer, kind = core.CurrentDeviceScope(), caffe2_pb2.CPU if on_cpu else caffe2_pb2.CUDA
    seed = outer.random_seed if outer is not None and outer.HasField("random_seed") else None
    replicas = Replicas([core.DeviceOption(kind, number, seed) for number in numbers], processes)
    model.net.Proto().type = net_type
    # Caffe2's own examples read all of these but the first.
    prefix = scope_name(replicas.options[0]).partition("_")[0]
    vars(model).update(
        _replicas=replicas, _devices=numbers, _device_type=kind, _device_prefix=prefix, _rendezvous=rendezvous
    )
    with core.scope.EmptyDeviceScope():
        yield replicas
    replicas.assign_replica(model.net.Proto().op)


def for_each_replica(model: ModelHelper, replicas: Replicas, build: Builder, count: int | None = None) -> list[Any]:
    """Calls `build` in the scopes of each replica, or of the first `count`."""
    results = []
    for position in range(count or len(replicas.options)):
        start = len(model.net.Proto().op)
        with replicas.scope(position):
            results.append(build(model))
        replicas.assign_replica(model.net.Proto().op[start:], position)
    return results


def add_forward_passes(
    model: ModelHelper, replicas: Replicas, add_inputs: Builder, add_forward: ForwardBuilder, needs_losses: bool
) -> list[list[str]]:
    """Returns each replica's losses."""

    def build(model: ModelHelper) -> list[str]:
        add_inputs(model)
        returned = add_forward(model, 1 / replicas.total)
        if not needs_losses:
            return []
        losses = as_list(returned)
        if not losses or not all(isinstance(loss, str | BlobReference) for loss in losses):
            raise TypeError(f"forward_pass_builder_fun must return a list of the loss blobs, got {returned!r}")
        return [full_name(loss) for loss in losses]

    found = for_each_replica(model, replicas, build)
    replicas.losses = [name for losses in found for name in losses]
    model.Validate()
    return found


def add_gradients(model: ModelHelper, replicas: Replicas, losses: list[list[str]]) -> None:
    replicas.assign_replica(model.net.Proto().op)
    writers = {name: op.device_option for op in model.net.Proto().op for name in op.output}
    starts = {}
    for loss in (name for names in losses for name in names):
        if loss not in writers:
            raise ValueError(f'no operator of net "{model.net}" writes the loss "{loss}"{suggestion(loss, writers)}')
        starts[loss] = f"{loss}_grad"
        model.net.extend_ops([operator("ConstantFill", [loss], [starts[loss]], writers[loss], value=1.0)])
    model.AddGradientOperators(starts)


def parameter_groups(replicas: Replicas, parameters: Iterable[Any], condition: str) -> list[list[str]]:
    """Each parameter's names in all replicas. One that is outside their scopes is shared by them, and has one name."""
    names = dict.fromkeys(map(str, parameters))
    groups = []
    for name in names:
        owner = next((i for i, prefix in enumerate(replicas.prefixes) if name.startswith(prefix)), 0)
        first = name.replace(replicas.prefixes[owner], replicas.prefixes[0])
        group = replicas.counterparts(first)
        if missing := [each for each in group if each not in names]:
            raise ValueError(f'every replica must be the same model, but "{name}" {condition} and "{missing[0]}" not')
        if not owner:
            groups.append(group)
    return groups
