"""Packs tenants, each of which needs memory for a stretch of a run, into as little memory as it can find."""

import bisect
import heapq
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

_MOST_WASTE = 8
"""A small tenant leaves a slot that is so many times its size for a large one, and starts a slot of its own."""
_SEARCH_STEPS = 2_000_000


@dataclass(slots=True)
class Tenant:
    """Blobs that are written over one another, in place."""

    names: list[str]
    first: int
    last: int
    size: int


Slot = list[Tenant]
"""Tenants that take turns in one piece of memory, which is as large as the largest."""


def _total(slots: Sequence[Slot]) -> int:
    return sum(max(tenant.size for tenant in slot) for slot in slots)


def pack_greedily(tenants: Sequence[Tenant], choices: Sequence[int | None] | None = None) -> list[Slot]:
    """Gives each tenant the smallest free slot that holds it, or else enlarges the largest. Tenants come by `first`.

    `choices` overrides that rule. It has the size of the slot that each tenant takes, or None for a new one.
    """
    slots: list[Slot] = []
    busy: list[tuple[int, int, int]] = []
    free: list[tuple[int, int, int]] = []  # Of one size, the slot that was used last comes first: it may be in cache.
    for number, tenant in enumerate(tenants):
        while busy and busy[0][0] < tenant.first:
            last, size, slot = heapq.heappop(busy)
            bisect.insort(free, (size, -last, slot))
        wanted = _best_fit(free, tenant.size) if choices is None else choices[number]
        if wanted is None:
            size, slot = 0, len(slots)
            slots.append([])
        else:
            size, _, slot = free.pop(bisect.bisect_left(free, (wanted,)))
        slots[slot].append(tenant)
        heapq.heappush(busy, (tenant.last, max(size, tenant.size), slot))
    return slots


def _best_fit(free: Sequence[tuple[int, int, int]], size: int) -> int | None:
    smaller = bisect.bisect_left(free, (size,))
    if smaller < len(free) and free[smaller][0] <= _MOST_WASTE * size:
        return free[smaller][0]
    return free[smaller - 1][0] if smaller else None


def pack_by_search(tenants: Sequence[Tenant]) -> list[Slot]:
    """Dynamic programming over the slots' sizes and the times at which they fall free.

    It finds the least memory for a small net. For a larger one it follows only the cheapest states, and so bounds its
    time. The result is never worse than the greedy one.
    """
    greedy = pack_greedily(tenants)
    sizes = len({tenant.size for tenant in tenants})
    width = _SEARCH_STEPS // max(len(tenants) * (len(greedy) + 8) * min(sizes + 1, len(greedy) + 1), 1)
    if sizes < 2 or width < 2:
        return greedy
    # A state has a (last use, size) for each slot, with -1 if it is free. It maps to its bytes and how it was reached.
    states: dict[tuple[tuple[int, int], ...], tuple[int, Any]] = {(): (0, None)}
    for tenant in tenants:
        reached: dict[tuple[tuple[int, int], ...], tuple[int, Any]] = {}
        for state, (total, trail) in states.items():
            slots = [(last if last >= tenant.first else -1, size) for last, size in state]
            for choice in (*sorted({size for last, size in slots if last < 0}), None):
                after = [*slots, (tenant.last, max(choice or 0, tenant.size))]
                if choice is not None:
                    after.remove((-1, choice))
                reached.setdefault(tuple(sorted(after)), (total + max(tenant.size - (choice or 0), 0), (choice, trail)))
        states = dict(heapq.nsmallest(width, reached.items(), key=lambda item: item[1][0]))
    choices, (_, trail) = [], next(iter(states.values()))
    while trail is not None:
        choice, trail = trail
        choices.append(choice)
    return min(greedy, pack_greedily(tenants, choices[::-1]), key=_total)
