"""Errors that name the operator they came from."""

import contextlib
import difflib
from collections.abc import Iterable, Iterator
from typing import NoReturn

import torch


class OperatorError(RuntimeError):
    """An operator could not be created, differentiated or run."""


def operator_label(operator_type: str, position: int, net_name: str | None) -> str:
    return operator_type if net_name is None else f'{operator_type} (operator {position} of net "{net_name}")'


def blame(label: str, error: Exception) -> NoReturn:
    """Raises an OperatorError that starts with `label`. Torch's OutOfMemoryError keeps the type that callers catch."""
    kind = torch.OutOfMemoryError if isinstance(error, torch.OutOfMemoryError) else OperatorError
    raise kind(f"{label}: {str(error) or type(error).__name__}") from error


@contextlib.contextmanager
def blaming(label: str) -> Iterator[None]:
    """Blames `label` for any failure, except a warning that was made an error."""
    try:
        yield
    except (OperatorError, Warning):
        raise
    except Exception as error:
        blame(label, error)


def near_misses(name: str, known: Iterable[str], cutoff: float = 0.7) -> list[str]:
    by_lower_case = {candidate.lower(): candidate for candidate in list(known)}  # Another thread may add to it.
    return [by_lower_case[match] for match in difflib.get_close_matches(name.lower(), by_lower_case, 3, cutoff)]


def suggestion(name: str, known: Iterable[str]) -> str:
    """The end of a message about an unknown name."""
    matches = near_misses(name, known)
    return f"; did you mean {' or '.join(matches)}?" if matches else ""
