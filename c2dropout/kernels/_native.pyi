from collections.abc import Callable
from types import FrameType
from typing import Any

from torch import Generator, Tensor

from c2dropout.kernels.mask.key import AnyKey, DeviceKey, Key
from c2dropout.kernels.mask.rules import Rule

FEWEST_BYTES_TO_STREAM: int

def instruction_sets() -> list[str]: ...
def has_threads() -> bool: ...
def advise_huge_pages(tensor: Tensor) -> None:
    """Makes the first write to a large, new CPU tensor cheaper: page faults would cost more than a dropout."""

def current_stream(device: int) -> int: ...
def is_plain(tensor: object) -> bool:
    """Whether it is a dense tensor, of no subclass, with memory behind every element."""

def check_plain(tensor: object, name: str) -> None:
    """Raises unless `is_plain`."""

def check_storage(tensor: Tensor, name: str) -> None:
    """Raises only for a tensor whose storage is too short for it."""

def use_profiler(owner: object, flag: str, range: Callable[[str], object]) -> None: ...
def attach(ctx: Any, /, *inputs_and_made: Any) -> Any: ...
def as_method(function: Callable[..., Any], /) -> Any: ...

class Kernel: ...

class CpuKernel(Kernel):
    def __init__(self, name: str, instruction_set: str) -> None: ...

class Driver:
    def __init__(self, address_of: Callable[[str], int | None], context: int, device: int) -> None: ...

class CudaKernel(Kernel):
    def __init__(
        self, name: str, driver: Driver, handle: int, threads: int, shared_bytes: int, job_size: int
    ) -> None: ...

class Runner:
    plans: dict[object, object]
    def __init__(
        self,
        make_plan: Callable[..., Any],
        operand_name: Callable[..., str],
        key_type: type[Key],
        device_key_type: type[DeviceKey],
        most_plans: int,
    ) -> None: ...
    def run(
        self,
        planner: Callable[..., Any],
        options: tuple[Any, ...],
        tensors: tuple[Tensor | None, ...],
        rule: Rule | None = None,
        key: object = None,
        backend: object = None,
    ) -> Any: ...

class BoundCall:
    def __init__(
        self,
        runner: Runner,
        planner: Callable[..., Any],
        options: tuple[Any, ...],
        tensors: tuple[Tensor | None, ...],
        rule: Rule | None = None,
        backend: object = None,
    ) -> None: ...
    def __call__(self, key: object = None, time_step: int = 0) -> None: ...

class Steps:
    def __init__(
        self,
        steps: tuple[Callable[[], object], ...],
        inputs: list[Any],
        values: list[Any],
        outputs: list[Any],
        readings: list[tuple[Callable[[], object], object]],
        /,
    ) -> None: ...
    def run(self) -> bool: ...

class KeySource:
    def __init__(
        self,
        key_type: type[Key],
        scratch: object,
        is_wait: Callable[[FrameType], bool],
        among_threads: Callable[[Generator], Key],
    ) -> None: ...
    def from_cpu(self, generator: Generator | None, /) -> Key: ...
    def from_gpu(self, generator: Generator, /) -> Key: ...
    def move_offset(self, generator: Generator, /) -> Key: ...

class Eager:
    def __init__(
        self,
        runner: Runner,
        signs_of_watchers: Callable[[], tuple[tuple[Callable[[], object], object], ...]],
        is_recorded: Callable[[], bool],
        rule_for: Callable[..., Rule],
        next_key: Callable[[Tensor, Generator | None], AnyKey],
        keys: KeySource,
        apply: Callable[..., Any],
        watched_backward: Callable[..., Any],
    ) -> None: ...
    def is_watched(self) -> bool: ...
    def decline_draws_if(self, condition: Callable[[], bool], /) -> None: ...
    def forward(
        self,
        planner: Callable[..., Any],
        options: tuple[Any, ...],
        tensors: tuple[Tensor | None, ...],
        p: object,
        key: AnyKey | None,
        generator: Generator | None,
        /,
    ) -> Any: ...
    def backward(self, ctx: Any, /, *gradients: Tensor | None) -> Any: ...
