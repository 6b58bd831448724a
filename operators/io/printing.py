"""Operators that show a blob's values, on standard error or in a file."""

import itertools
import sys
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor

from c2dropout.core import Operator, Run, register_operator, stops_gradient
from c2dropout.operators.common import check_floating, host_array, register_io

_USUAL_LIMIT = 1000
_TYPE_NAMES = {"float32": "float", "float64": "double", "int32": "int", "object": "string"}
_TO_FILE = {"to_file": "Writes to a file in the root folder, named after the input"}
_PRINT_ARGUMENTS = {**_TO_FILE, "limit": "How many values to show (1000)", "every_n": "Shows one run in so many (1)"}


def _file_writer(op: Operator, suffix: str) -> Callable[[str], None]:
    """Writes lines to a file that is named after the input. The first line replaces what the file held."""
    root, name = Path(op.workspace.root_folder).resolve(), op.definition.input[0]
    path = (root / f"{name}{suffix}").resolve()
    # The net may come from a file, and must not choose a place outside the folder.
    if not path.is_relative_to(root):
        raise ValueError(f'the file for blob "{name}" would lie outside the workspace\'s root folder')
    modes = itertools.chain("w", itertools.repeat("a"))

    def write(line: str) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open(next(modes), encoding="utf-8") as file:
            print(line, file=file)

    return write


def _shown(item: object) -> str:
    if isinstance(item, bytes):
        return item.decode(errors="backslashreplace")
    return f"{item:g}" if isinstance(item, float) else f"{item:d}"


@register_io("Print", inputs=1, outputs=0, arguments=_PRINT_ARGUMENTS)
def print_blob(op: Operator) -> Run:
    name, limit, period = op.definition.input[0], op.args.int("limit", 0), op.args.int("every_n", 1)
    if limit < 0 or period < 1:
        raise ValueError(f"limit must be at least 0 and every_n at least 1, got {limit} and {period}")
    write = _file_writer(op, ".log") if op.args.bool("to_file", False) else lambda line: print(line, file=sys.stderr)
    runs = itertools.count()

    def run(value: object) -> None:
        if next(runs) % period:
            return
        array = host_array(value, name)
        kind, sizes = _TYPE_NAMES.get(array.dtype.name, array.dtype.name), "".join(f"{n}," for n in array.shape)
        items = ",".join(map(_shown, array.ravel()[: limit or _USUAL_LIMIT].tolist()))
        write(f"Tensor {name} of type {kind}. Dims: ({sizes}): {items}")

    return run


@register_operator(
    "Summarize",
    inputs=1,
    outputs=(0, 1),
    arguments=_TO_FILE,
    shapes=lambda args, x: [torch.empty(4, dtype=x.dtype, device="meta")],
    side_effects=lambda args: args.bool("to_file", False),
)
def summarize(op: Operator) -> Run:
    """The least and greatest value, the mean, and the sample standard deviation."""
    write = _file_writer(op, ".summary") if op.args.bool("to_file", False) else None

    def run(x: Tensor) -> None:
        check_floating(x)
        if not x.numel():
            raise ValueError(f"the input must have at least one element, got shape {list(x.shape)}")
        deviation, mean = torch.std_mean(x, correction=int(x.numel() > 1))
        summary = torch.stack([*torch.aminmax(x), mean, deviation])
        if write is not None:
            write(" ".join(map(_shown, summary.tolist())))
        for output in op.outputs:
            output.set(summary)

    return run


stops_gradient("Print", "Summarize")
