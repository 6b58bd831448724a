"""Errors that name the operator they came from."""

import contextlib
import difflib
import functools
import re
from collections.abc import Collection, Iterable, Iterator
from typing import NoReturn

import torch

_TORCH_WORDS = {"dim": "axis", "dims": "axes"}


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


def near_misses(name: str, known: Iterable[str]) -> list[str]:
    by_lower_case = {candidate.lower(): candidate for candidate in list(known)}  # Another thread may add to it.
    return [by_lower_case[match] for match in difflib.get_close_matches(name.lower(), by_lower_case, 3, 0.7)]


def suggestion(name: str, known: Iterable[str]) -> str:
    """The end of a message about an unknown name."""
    matches = near_misses(name, known)
    return f"; did you mean {' or '.join(matches)}?" if matches else ""


def misspelt(name: str, known: Collection[str], given: Collection[str]) -> str | None:
    """The known name that an unknown one was probably meant to be, unless that one is among those `given`."""
    nearest = _nearest(name, tuple(known))
    stems = {each.removesuffix("s") for each in given if each in known}  # `kernels` and `kernel` are one setting.
    return next((each for each in nearest if each.removesuffix("s") not in stems), None)


@functools.lru_cache(maxsize=1024)
def _nearest(name: str, known: tuple[str, ...]) -> list[str]:
    word = _TORCH_WORDS.get(name, name.lower())
    scores = {}
    for candidate in known:
        short, long = sorted((word, candidate.lower()), key=len)
        score = difflib.SequenceMatcher(None, short, long).ratio()
        # That score misses slips in short words: letters out of order (`mni`), and endings (`eps`, `padding`).
        if len(short) >= 3 and sorted(short) == sorted(long):
            score = max(score, 0.9)
        if score >= 0.75 or (len(short) >= 3 and re.fullmatch(f"{re.escape(short)}[a-z]{{1,4}}", long)):
            scores[candidate] = score
    return [candidate for candidate, score in scores.items() if score == max(scores.values())]
