"""Runs a plan's steps."""

import itertools
import threading
import warnings
from collections.abc import Callable, Iterator, Mapping
from concurrent import futures
from typing import Any

import torch

from c2dropout.core.building.plans import ExecutionStep, Plan
from c2dropout.core.errors import suggestion
from c2dropout.core.runtime.executor import BoundNet
from c2dropout.core.runtime.graphed_net import GraphedNet
from c2dropout.proto import as_message, caffe2_pb2
from c2dropout.workspace.nets import CreateNet
from c2dropout.workspace.spaces import Space, current

_SUPPORTED_FIELDS = ("name", "substep", "network", "num_iter", "should_stop_blob", "concurrent_substeps")


def RunPlan(plan_or_step: Plan | ExecutionStep | Any) -> bool:
    """Runs a Plan, a step, or a PlanDef. Nets are created as their first outermost step starts, replacing namesakes.

    A net with the same operators as the one that it replaces continues that one's masks and random fills.
    """
    return run_plan(current(), plan_or_step)


def _started(function: Callable[..., object], *args: Any) -> "futures.Future[object]":
    """Calls a function in a daemon thread, so that one which waits for a queue cannot keep the process alive."""
    future = futures.Future[object]()

    def work() -> None:
        try:
            future.set_result(function(*args))
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=work, daemon=True).start()
    return future


class RunPlanInBackground:
    """Starts `RunPlan` in another thread."""

    def __init__(self, plan_or_step: Plan | ExecutionStep | Any) -> None:
        self._future = _started(run_plan, current(), plan_or_step)

    def is_done(self) -> bool:
        """Whether the plan has ended."""
        return self._future.done()

    def is_succeeded(self) -> bool:
        """Waits for the plan, and returns whether it ended without an error. An error is shown as a warning."""
        if (error := self._future.exception()) is not None:
            warnings.warn(str(error), stacklevel=2)
        return error is None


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
        _run(space, outermost, threading.Event())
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
            raise ValueError(f"{subject}: {field.name} is not supported")
    if step.network and step.substep:
        raise ValueError(f"{subject} may have nets or substeps, not both")
    if step.num_iter < 0:
        raise ValueError(f"{subject}: num_iter must not be negative, got {step.num_iter}")
    if step.HasField("should_stop_blob") and step.HasField("num_iter"):
        raise ValueError(f"{subject} may have num_iter or should_stop_blob, not both")
    for name in step.network:
        if name not in nets:
            raise ValueError(f'{subject} runs net "{name}", which is not in the plan{suggestion(name, nets)}')
    if step.concurrent_substeps:
        writers: dict[str, int] = {}
        for position, substep in enumerate(step.substep):
            used = (nets[name] for each in _with_substeps(substep) for name in each.network if name in nets)
            for blob in (blob for net in used for op in net.op if op.type != "AtomicIter" for blob in op.output):
                if writers.setdefault(blob, position) != position:
                    raise ValueError(f'{subject}: two of its concurrent substeps write blob "{blob}"')


def _run(space: Space, step: Any, abandoned: threading.Event) -> None:
    """Once a concurrent substep has failed, `abandoned` stops the others before their next nets."""
    parts = [*step.network] or ([None] if step.concurrent_substeps and step.substep else [*step.substep])
    open_ended = step.HasField("should_stop_blob")
    rounds = itertools.count() if open_ended else range(step.num_iter if step.HasField("num_iter") else 1)
    for _ in rounds if parts else ():
        for part in parts:
            if part is None:
                _run_together(space, step.substep, abandoned)
            elif isinstance(part, str):
                space.nets[part].run()
            else:
                _run(space, part, abandoned)
            if abandoned.is_set() or (open_ended and space.call(_is_true, step.should_stop_blob, step.name)):
                return


def _run_together(space: Space, steps: Any, abandoned: threading.Event) -> None:
    running = [_started(_run, space, step, abandoned) for step in steps]
    try:
        for future in futures.as_completed(running):
            future.result()
    except BaseException:
        abandoned.set()
        futures.wait(running, timeout=1)  # One that waits for a queue may never end.
        raise


def _is_true(name: str, step_name: str) -> bool:
    """A blob with no value yet is false, since a later net of the step may be the one that writes it."""
    subject, blobs = f'step "{step_name}": its should_stop_blob, "{name}",', current().blobs
    if name not in blobs:
        raise RuntimeError(f"{subject} is not in the workspace{suggestion(name, blobs)}")
    value = blobs[name].checked_value()
    if value is not None and not (isinstance(value, torch.Tensor) and value.dtype is torch.bool and value.numel() == 1):
        raise TypeError(f"{subject} must hold one bool")
    return bool(value)
