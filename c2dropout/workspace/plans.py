"""Runs a plan's steps, one after another, in the current workspace."""

import itertools
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from c2dropout.core.building.plans import ExecutionStep, Plan
from c2dropout.core.errors import suggestion
from c2dropout.core.runtime.executor import BoundNet
from c2dropout.core.runtime.graphed_net import GraphedNet
from c2dropout.proto import as_message, caffe2_pb2
from c2dropout.workspace.nets import CreateNet
from c2dropout.workspace.spaces import Space, current

_SUPPORTED_FIELDS = ("name", "substep", "network", "num_iter", "should_stop_blob")


def RunPlan(plan_or_step: Plan | ExecutionStep | Any) -> bool:
    """Runs a Plan, a step, or a PlanDef. Nets are created as their first outermost step starts, replacing namesakes.

    A net with the same operators as the one that it replaces continues that one's masks and random fills.
    """
    return run_plan(current(), plan_or_step)


def run_plan(space: Space, plan_or_step: Plan | ExecutionStep | Any) -> bool:
    given = Plan(plan_or_step) if isinstance(plan_or_step, ExecutionStep) else plan_or_step
    plan = as_message(given.Proto() if isinstance(given, Plan) else given, caffe2_pb2.PlanDef)
    uncreated = {net.name: net for net in plan.network}
    if len(uncreated) < len(plan.network):
        raise ValueError(f'plan "{plan.name}" has two nets with one name')
    for outermost in plan.execution_step:
        for step in _with_substeps(outermost):
            _check(step, uncreated)
    for outermost in plan.execution_step:
        for name in (name for step in _with_substeps(outermost) for name in step.network):
            if name in uncreated:
                space.call(_create, uncreated.pop(name))
        _run(space, outermost)
    return True


def _create(definition: caffe2_pb2.NetDef) -> None:
    nets = current().nets
    replaced = nets.get(definition.name)
    CreateNet(definition, overwrite=True, cuda_graph=isinstance(replaced, GraphedNet))
    if replaced is not None and _operators(replaced) == _operators(nets[definition.name]):
        nets[definition.name].randomness.continue_from(replaced.randomness)


def _operators(net: BoundNet) -> list[tuple[caffe2_pb2.OperatorDef, caffe2_pb2.DeviceOption]]:
    return [(op.definition, op.option) for op in net.operators]


def _with_substeps(step: Any) -> Iterator[Any]:
    yield step
    for substep in step.substep:
        yield from _with_substeps(substep)


def _check(step: Any, nets: Mapping[str, Any]) -> None:
    subject = f'step "{step.name}"'
    for field, value in step.ListFields():
        if value and field.name not in _SUPPORTED_FIELDS:
            raise ValueError(f"{subject}: {field.name} is not supported; steps run one after another")
    if step.network and step.substep:
        raise ValueError(f"{subject} may have nets or substeps, not both")
    if step.num_iter < 0:
        raise ValueError(f"{subject}: num_iter must not be negative, got {step.num_iter}")
    if step.HasField("should_stop_blob") and step.HasField("num_iter"):
        raise ValueError(f"{subject} may have num_iter or should_stop_blob, not both")
    for name in step.network:
        if name not in nets:
            raise ValueError(f'{subject} runs net "{name}", which is not in the plan{suggestion(name, nets)}')


def _run(space: Space, step: Any) -> None:
    parts = [*step.network, *step.substep]
    open_ended = step.HasField("should_stop_blob")
    rounds = itertools.count() if open_ended else range(step.num_iter if step.HasField("num_iter") else 1)
    for _ in rounds if parts else ():
        for part in parts:
            space.nets[part].run() if isinstance(part, str) else _run(space, part)
            if open_ended and space.call(_is_true, step.should_stop_blob, step.name):
                return


def _is_true(name: str, step_name: str) -> bool:
    """A blob with no value yet is false, since a later net of the step may be the one that writes it."""
    subject, blobs = f'step "{step_name}": its should_stop_blob, "{name}",', current().blobs
    if name not in blobs:
        raise RuntimeError(f"{subject} is not in the workspace{suggestion(name, blobs)}")
    value = blobs[name].checked_value()
    if value is not None and not (isinstance(value, torch.Tensor) and value.dtype is torch.bool and value.numel() == 1):
        raise TypeError(f"{subject} must hold one bool")
    return bool(value)
