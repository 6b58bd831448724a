"""Finds the axes of the inputs that may have any size, and converts a model with those left free."""

import itertools
import warnings
from collections.abc import Iterator, Sequence

from c2dropout.conversion.model import ConversionError, Model, initial_states
from c2dropout.conversion.module import ConvertedNet
from c2dropout.conversion.translation import Axis, Translation

_MOST_TRIALS = 256
_NEARBY = 16


def _factors() -> Iterator[int]:
    """Primes that no layer's width is likely to have, so that no two sizes are equal by chance."""
    return (number for number in itertools.count(103, 2) if all(number % each for each in range(3, number // 2, 2)))


def _subsets(kinds: Sequence[list[Axis]], counts: range) -> Iterator[list[list[Axis]]]:
    subsets = (list(subset) for count in counts for subset in itertools.combinations(kinds, count))
    return itertools.islice(subsets, _MOST_TRIALS)


def _candidates(model: Model) -> dict[int, dict[object, list[Axis]]]:
    """The axes to try, by their examples' sizes, since only equal ones can be tied. Those of one kind go together."""
    states = {name for _, op in model.operators for name in initial_states(op)}
    found: dict[int, dict[object, list[Axis]]] = {}
    for name, example in model.inputs.items():
        for axis, size in enumerate(example.shape[: 1 if example.dim() > 3 else 3]):
            if size and (name not in states or axis == example.dim() - 2):
                kind = "state" if name in states else (example.shape, example.dtype, axis)
                found.setdefault(size, {}).setdefault(kind, []).append((name, axis))
    return found


def _fits(model: Model, sizes: dict[Axis, int]) -> bool:
    return not Translation(model, sizes, symbolic=False, quick=True).problems


def _free_sizes(model: Model) -> dict[Axis, int]:
    """Another size for each free axis. Those that must agree get the same.

    The net is tried with larger sizes. Of images and clips, only the first axis is tried.
    """
    sizes: dict[Axis, int] = {}
    factors = _factors()

    def grow(kinds: list[list[Axis]], size: int) -> bool:
        tried = sizes | {axis: size for kind in kinds for axis in kind}
        if fits := _fits(model, tried):
            sizes.update(tried)
        return fits

    for size, by_kind in _candidates(model).items():
        kinds, larger = list(by_kind.values()), size * next(factors)
        free = next((subset for subset in _subsets(kinds, range(len(kinds), 0, -1)) if grow(subset, larger)), [])
        # The batch and the length may have had equal examples.
        larger = size * next(factors)
        any(grow(subset, larger) for subset in _subsets(free, range(1, min(len(free) // 2, 3) + 1)))
    return sizes


def _misfits(model: Model, sizes: dict[Axis, int], translation: Translation) -> dict[Axis, str]:
    """The axes for which the net takes another way at the example's size or a nearby one, as SAME padding does."""
    if found := translation.misfits({(name, axis): model.inputs[name].shape[axis] for name, axis in sizes}):
        return found
    for moved, step in itertools.product(sorted(set(sizes.values())), range(1, _NEARBY + 1)):
        nearby = {axis: size + step * (size == moved) for axis, size in sizes.items()}
        if (found := translation.misfits(nearby)) and _fits(model, nearby):
            return found
    return {}


def convert(model: Model) -> tuple[ConvertedNet, dict[Axis, int]]:
    """The module, and a size that each of its free axes may have."""
    if problems := Translation(model, {}, symbolic=False).problems:
        raise ConversionError(dict.fromkeys(problems))
    sizes = _free_sizes(model)
    while True:
        translation = Translation(model, sizes, symbolic=True, quick=True)
        if not (fixed := translation.fixed or _misfits(model, sizes, translation)):
            break
        for (name, axis), label in fixed.items():
            kept = f'axis {axis} of "{name}" keeps the size {model.inputs[name].shape[axis]}'
            warnings.warn(f"to_torch: {kept}, because {label} depends on it", stacklevel=3)
        ended = {sizes[axis] for axis in fixed}
        sizes = {axis: size for axis, size in sizes.items() if size not in ended}
    if translation.problems:
        raise ConversionError(translation.problems)
    module = translation.module()
    held = {*module.parameters(), *module.buffers()}
    for name in (name for name in model.fed_integers if model.weights[name] in held):
        kept = f'"{name}" keeps the integers that it has in the workspace'
        warnings.warn(f"to_torch: {kept}; if they vary, make it an input", stacklevel=3)
    return module, sizes
