def run(
    isa: int,
    threads: int,
    dtype: int,
    x: int,
    y: int,
    size: int,
    scale: float,
    draw: bool,
    bits: int,
    threshold: int,
    seed: int,
    counter: int,
    start: int,
    /,
) -> None: ...
def run_cell(isa: int, threads: int, fields: list[int], /) -> None: ...
def instruction_sets() -> list[str]: ...
def has_threads() -> bool: ...
def advise_huge_pages(address: int, size: int, /) -> None: ...
