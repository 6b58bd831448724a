from collections.abc import Callable
from types import CodeType
from typing import Any

from torch import Generator, Tensor

from c2dropout.kernels.key import Key
from c2dropout.kernels.rules import Rule
from c2dropout.kernels.shards import Runs

PIECE_WIDTH: int
PIECE_HEIGHT: int
FEWEST_BYTES_TO_STREAM: int

def run(
    isa: int,
    threads: int,
    dtype: int,
    x: int,
    y: int,
    size: int,
    rule: Rule,
    bits: int,
    draws: tuple[bool, int, int, Runs],
    /,
) -> None: ...
def run_strided(
    isa: int, threads: int, dtype: int, x: int, y: int, size: int, rule: Rule, bits: int, bytes: int, axes: bytes, /
) -> None: ...

class FusedJob:
    def __init__(
        self,
        dtype: int,
        x: int,
        y: int,
        size: int,
        rule: Rule,
        bits: int,
        draws: tuple[bool, int, int, Runs],
        narrow: int,
        backward: bool,
        activation: int,
        second: int,
        bias: int,
        saved_bits: int,
        width: int,
        /,
    ) -> None: ...

def run_fused(isa: int, threads: int, job: FusedJob, sums: int, parts: int, /) -> None: ...
def run_norm(
    isa: int,
    threads: int,
    dropout: FusedJob,
    addresses: list[int],
    width: int,
    centred: bool,
    eps: float,
    sums: int,
    parts: int,
    /,
) -> None: ...
def run_cell(isa: int, threads: int, fields: list[int], /) -> None: ...
def instruction_sets() -> list[str]: ...
def has_threads() -> bool: ...
def advise_huge_pages(address: int, size: int, /) -> None: ...
def use_profiler(module: object, flag: str, range: Callable[[str], object], /) -> None: ...
def adopt(ctx: Any, /, *inputs_and_made: Any) -> Any: ...
def as_method(function: Callable[..., Any], /) -> Any: ...

class Context:
    def __init__(self, functions: list[int], context: int, device: int, /) -> None: ...
    def launch(self, name: str, kernel: int, blocks: int, threads: int, stream: int, argument: bytes, /) -> None: ...

class Shortcut:
    def run(self, x: Tensor, rule: Rule, key: Any, bits: Tensor | None, out: Tensor | None, /) -> Tensor | None: ...

class CpuShortcut(Shortcut):
    def __init__(self, isa: int, stream_from: int, /) -> None: ...

class CudaShortcut(Shortcut):
    def __init__(
        self,
        context: Context,
        threads: int,
        load: Callable[[int, int, bool, bool], tuple[int, int]],
        current_stream: Callable[[int], int],
        /,
    ) -> None: ...

class Program:
    def __init__(
        self, arguments: int, constants: list[Any], steps: list[tuple[Any, list[int]]], result: int, /
    ) -> None: ...
    def run(self, arguments: tuple[Any, ...], /) -> Any: ...

class Signer:
    def __init__(
        self, observers: tuple[Callable[[], object], ...], key_type: type[Key], is_capturing: Callable[[], bool], /
    ) -> None: ...
    def sign(self, arguments: tuple[Any, ...], /) -> bytes | None: ...

class Reserver:
    def __init__(
        self, key_type: type[Key], waits: tuple[CodeType, ...], among_threads: Callable[[Generator], Key], /
    ) -> None: ...
    def __call__(self, generator: Generator, /) -> Key: ...
    def move_offset(self, generator: Generator, /) -> Key: ...

class Eager:
    def __init__(
        self,
        *,
        observers: tuple[Callable[[], object], ...],
        tools_for: Callable[[int], tuple[Shortcut | None, Generator | None]],
        rule_for: Callable[[float], Rule],
        key_type: type[Key],
        draw_seed: Callable[[], int],
        reserve: Reserver,
        is_capturing: Callable[[], bool],
        attach: Callable[[Tensor, Any], Tensor],
        any_backward: Callable[[Any, Tensor], tuple[Tensor, None]],
        largest_to_redraw: int,
    ) -> None: ...
    def forward(self, x: Any, p: Any, /) -> Tensor | None: ...
    def backward(self, ctx: Any, grad: Tensor, /) -> tuple[Tensor, None]: ...
