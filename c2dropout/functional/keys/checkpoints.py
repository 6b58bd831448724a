"""Lets whatever decides a mask travel with the CPU generator's state, which every kind of checkpoint restores.

The generator itself is never written: that would rewind the draws of other threads. Nor are a state's bytes, which
programs compare and save. So `torch.get_rng_state` and `torch.set_rng_state` are wrapped, from the first time that
anything needs it, and a state is known by its identity.
"""

import functools
from collections.abc import Callable

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from c2dropout import _torch

_Restore = Callable[[], None]

_carried: dict[Callable[[], _Restore], tuple[int, _Restore]] = {}
"""For each passenger, the number of the first node of autograd that may have it, and its state before that."""
_states = WeakIdKeyDictionary()


def carry(remember: Callable[[], _Restore]) -> None:
    """Calls `remember()` whenever a state is taken, and its result when that state is put back.

    What it says now stands for every forward pass that has already run.
    """
    if not _carried:
        torch.get_rng_state = torch.random.get_rng_state = _remembering(torch.get_rng_state)
        torch.set_rng_state = torch.random.set_rng_state = _restoring(torch.set_rng_state)  # type: ignore[assignment]
    if remember not in _carried:
        _carried[remember] = _torch.next_node_number(), remember()


def _remembering(original: Callable[[], Tensor]) -> Callable[[], Tensor]:
    @functools.wraps(original)
    @_torch.never_compiled_alone
    def get_rng_state() -> Tensor:
        state = original()
        _states[state] = {remember: remember() for remember in tuple(_carried)}
        return state

    return get_rng_state


def _restoring(original: Callable[[Tensor], None]) -> Callable[[Tensor], None]:
    @functools.wraps(original)
    @_torch.never_compiled_alone
    def set_rng_state(new_state: Tensor) -> None:
        original(new_state)
        known = _states.get(new_state)
        for remember, (first_node, at_first) in tuple(_carried.items()):
            if known is not None:
                known.get(remember, at_first)()
            elif 0 <= _torch.running_node_number() < first_node:
                at_first()

    return set_rng_state
