"""Finds a data-parallel model's state: the blobs that its nets carry from step to step, and those that differ."""

from c2dropout import core
from c2dropout.core import GradientSlice
from c2dropout.core.building.definitions import free_blobs
from c2dropout.core.passes.dataflow import changed_blobs, python_inputs
from c2dropout.data_parallel_model.replicas import Replicas
from c2dropout.model_helper import ModelHelper


def filled(init_net: core.Net) -> dict[str, None]:
    """The blobs that an init net fills with numbers. Readers, queues and mutexes stay each replica's own."""
    operators = init_net.Proto().op
    others = (op for op in operators if "Create" in op.type or "String" in op.type)
    excluded = {name for op in others for name in op.output}
    return {name: None for op in operators for name in op.output if name not in excluded}


def _carried_over(net: core.Net) -> set[str]:
    """The blobs that one run leaves for the next."""
    operators = net.Proto().op
    written = {name for op in operators for name in op.output}.union(*changed_blobs(operators))
    return written.intersection(free_blobs(net.Proto()))


def _counters(model: ModelHelper) -> list[str]:
    return [op.output[0] for op in model.net.Proto().op if op.type in ("Iter", "AtomicIter")]


def _candidates(model: ModelHelper, replicas: Replicas) -> list[str]:
    """In the order in which they are made. A script may add some at any time."""
    made = [name for net in (model.param_init_net, *(replicas.block_nets or ())[:1]) for name in filled(net)]
    names = dict.fromkeys([*made, *map(str, model.GetAllParams("")), *_counters(model)])
    return [name for name in names if name not in (replicas.records or ())]


def of_first_replica(model: ModelHelper, replicas: Replicas) -> list[str]:
    """The first replica's blobs, and those outside any replica that change."""
    changing = (name for net in (model.net, *(replicas.block_nets or ())[1:]) for name in _carried_over(net))
    kept = {*map(str, model.GetAllParams("")), *_counters(model), *changing}
    return [
        name
        for name in _candidates(model, replicas)
        if name.startswith(replicas.prefixes[0]) or (name in kept and replicas.owner(name) is None)
    ]


def changed_by_steps(model: ModelHelper, replicas: Replicas) -> list[str]:
    """The state of all replicas that a step updates, or lets a Python function update."""
    carried = {*_carried_over(model.net), *_counters(model)}.union(*map(python_inputs, model.net.Proto().op))
    return [name for name in _candidates(model, replicas) if name in carried]


def synchronized_blobs(model: ModelHelper) -> set[str]:
    """The blobs that summed gradients keep the same in all replicas, and the counters of their steps."""
    gradients = model.param_to_grad.values()
    found = {str(blob) for grad in gradients for blob in (grad if isinstance(grad, GradientSlice) else [grad])}
    for op in model.net.Proto().op:
        if not found.isdisjoint(op.input):
            found.update(op.output)
    return {*found, *_counters(model)}
