"""Plan and ExecutionStep: build a PlanDef, which says which nets to run, in what order and how often."""

from collections.abc import Iterable
from typing import Any

from c2dropout.core.building.net import Net
from c2dropout.core.building.references import BlobLike, blob_name
from c2dropout.proto import caffe2_pb2

_UNSUPPORTED_OPTIONS = (
    "report_net", "report_interval", "concurrent_substeps", "only_once", "num_concurrent_instances", "create_workspace",
    "run_every_ms",
)  # fmt: skip


def _listed(given: object) -> list[Any]:
    return [] if given is None else list(given) if isinstance(given, Iterable) else [given]


def _checked_net(net: object) -> Net:
    if not isinstance(net, Net):
        raise TypeError(f"a step runs core.Net objects, such as model.net, got {type(net).__name__}")
    return net


class ExecutionStep:
    """Runs its nets or its substeps in order: once, `num_iter` times, or until a blob is true."""

    def __init__(self, name: str, nets: Net | Iterable[Net] | None = None, num_iter: int | None = None) -> None:
        self._step = caffe2_pb2.ExecutionStep(name=name)
        self._nets: dict[str, Net] = {}
        self._substeps: list[ExecutionStep] = []
        self._is_copied = False
        for net in _listed(nets):
            self.AddNet(net)
        if num_iter is not None:
            self.SetIter(num_iter)

    def Name(self) -> str:
        """The name that the step was given."""
        return str(self._step.name)

    def __str__(self) -> str:
        return self.Name()

    def Proto(self) -> Any:
        """The step's message itself."""
        return self._step

    def Nets(self) -> list[Net]:
        """The nets that the step and its substeps run."""
        return list(self._nets.values())

    def Substeps(self) -> list["ExecutionStep"]:
        """The steps directly within this one."""
        return list(self._substeps)

    def _editable(self) -> Any:
        if self._is_copied:
            raise RuntimeError(f'step "{self}" is in a plan or another step already, which would not see the change')
        return self._step

    def _copy_into(self, steps: Any) -> None:
        steps.append(self._step)
        self._is_copied = True

    def SetIter(self, num_iter: int) -> None:
        """Makes the step run so many times."""
        self._editable().num_iter = num_iter

    def SetShouldStopBlob(self, should_stop_blob: BlobLike) -> None:
        """Makes the step repeat until this blob is true. It is read after each net or substep."""
        self._editable().should_stop_blob = blob_name(should_stop_blob)

    def AddNet(self, net: Net) -> "ExecutionStep":
        """Adds a net after the others. Returns this step."""
        name = _checked_net(net).Name()
        self._editable().network.append(name)
        self._nets[name] = net
        return self

    def AddSubstep(self, substep: "ExecutionStep") -> "ExecutionStep":
        """Adds a step after the others, after which it can no longer be changed. Returns this step."""
        _checked_step(substep)._copy_into(self._editable().substep)
        self._substeps.append(substep)
        self._nets.update(substep._nets)
        return self


def _checked_step(step: object) -> ExecutionStep:
    if not isinstance(step, ExecutionStep):
        raise TypeError(f"expected an ExecutionStep, got {type(step).__name__}; core.execution_step makes one of nets")
    return step


def execution_step(
    default_name: str,
    steps_or_nets: Net | ExecutionStep | Iterable[Net | ExecutionStep],
    num_iter: int | None = None,
    *,
    should_stop_blob: BlobLike | None = None,
    **options: Any,
) -> ExecutionStep:
    """Returns a step that runs nets, steps, or a mixture of them, in order.

    Args:
        num_iter: How many times to run them. The default is once.
        should_stop_blob: Repeats them until this blob is true.
        **options: Caffe2's options for concurrency and reports, which raise ValueError if set.
    """
    for name, value in options.items():
        if name not in _UNSUPPORTED_OPTIONS:
            raise TypeError(f"execution_step has no argument {name}")
        if value:
            raise ValueError(f"execution_step: {name} is not supported; steps run one after another")
    step = ExecutionStep(default_name, num_iter=num_iter)
    if should_stop_blob is not None:
        step.SetShouldStopBlob(should_stop_blob)
    parts = _listed(steps_or_nets)
    has_substeps = any(isinstance(part, ExecutionStep) for part in parts)
    for part in parts:
        if isinstance(part, ExecutionStep):
            step.AddSubstep(part)
        elif has_substeps:
            step.AddSubstep(ExecutionStep(str(part), part))
        else:
            step.AddNet(part)
    return step


class Plan:
    """Steps for `workspace.RunPlan`. It copies each step and net as it gets it."""

    def __init__(self, name_or_step: str | ExecutionStep) -> None:
        self._plan = caffe2_pb2.PlanDef(name=str(name_or_step))
        self._nets: dict[str, Net] = {}
        self._steps: list[ExecutionStep] = []
        if not isinstance(name_or_step, str):
            self.AddStep(name_or_step)

    def __str__(self) -> str:
        return str(self._plan.name)

    def Proto(self) -> Any:
        """The PlanDef itself."""
        return self._plan

    def Nets(self) -> list[Net]:
        """Each net that has been added, once."""
        return list(self._nets.values())

    def Steps(self) -> list[ExecutionStep]:
        """The outermost steps, in order."""
        return list(self._steps)

    def AddNets(self, nets: Iterable[Net]) -> None:
        """Copies in the nets whose names the plan does not have yet."""
        for net in map(_checked_net, nets):
            if net.Name() not in self._nets:
                self._nets[net.Name()] = net
                self._plan.network.append(net.Proto())

    def AddStep(self, step: ExecutionStep) -> None:
        """Copies in a step and its nets, after which the step can no longer be changed."""
        _checked_step(step)._copy_into(self._plan.execution_step)
        self._steps.append(step)
        self.AddNets(step.Nets())
