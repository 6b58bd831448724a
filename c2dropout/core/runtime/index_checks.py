"""Checks of index values, which a CUDA graph cannot make while it runs and so makes before each replay."""

import threading
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor


class RangeCheck(NamedTuple):
    """These values, of which there is at least one, must lie in [lowest, limit)."""

    values: Tensor
    lowest: int
    limit: int
    name: str

    def verify(self, found: Sequence[int]) -> None:
        least, most = min(found), max(found)
        if least < self.lowest or most >= self.limit:
            bad = least if least < self.lowest else most
            raise ValueError(f"{self.name} must be between {self.lowest} and {self.limit - 1}, got {bad}")

    def summary(self) -> Tensor:
        """Values with the same least and greatest. For a batch of labels, Python finds those faster than ATen."""
        return self.values if len(self.values) <= 256 else torch.stack(torch.aminmax(self.values))


class _Deferred(threading.local):
    checks: list[RangeCheck] | None = None
    """Not None while this thread captures a graph."""


deferred = _Deferred()


def check_range(check: RangeCheck) -> None:
    if deferred.checks is not None and check.values.is_cuda:
        deferred.checks.append(check)
    else:
        check.verify(check.summary().tolist())
