"""`keyed()`: blocks in which one key decides every mask. docs/mask-stream.md defines the keys."""

import collections
import contextlib
import math
import threading
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from c2dropout import _torch
from c2dropout.functional.keys import checkpoints
from c2dropout.kernels.mask import stream
from c2dropout.kernels.mask.key import Key, from_signed, signed
from c2dropout.kernels.mask.layout import Axes, mask_shape
from c2dropout.kernels.mask.shards import Shard

_BLOCKS = stream.INDEX_LIMIT - 1
"""Is folded into a block's key, so that its masks differ from those of whatever else the program derives from it."""
_ROW_SIZES = 2**31 - 1
_OPEN = 2**63
_OUTSIDE = "keyed() runs outside of compiled graphs. Put the block around the compiled code"
_NOT_REWOUND = (
    "a dropout with no key runs in the backward pass of a keyed() block, and the state from torch.get_rng_state() has "
    "not been restored, so a recomputed mask would differ. Give a checkpoint preserve_rng_state=True, or a hook key="
)


class Block(NamedTuple):
    """Its numbers are inputs of compiled code, and not constants."""

    seed: int
    own_seed: int
    """For the tensors that are no part of a whole batch's."""
    samples: tuple[int, int] | None
    """The first one, and how many there are."""


class _Thread(threading.local):
    def __init__(self) -> None:
        """The compiler of torch 2.11 would read a default in the class in the place of the thread's value."""
        self.block: Block | None = None
        self.position = 0
        self.task = -1
        """The backward pass for which the others were set, or -1."""


_thread = _Thread()
_nodes: collections.deque[list[int]] = collections.deque(maxlen=4096)
"""For each of the latest blocks, the range of the sequence numbers of autograd's nodes that were made in it."""
at_first_use: list[Callable[[], None]] = []


@_torch.never_compiled_alone
def keyed(key: Key, samples: range | None = None) -> contextlib.AbstractContextManager[None]:
    """A `with` block in which every dropout without a key or a generator takes its mask from `key` and its position.

    That goes for this thread's calls of our functions, and under `accelerate()` for torch's too, at any size. They
    draw nothing from torch's generators, and get the same masks on every device.

    Args:
        key: Give each training step another, such as `Key(seed).fold_in(step)`.
        samples: This batch's place in the whole one. A tensor whose first axis runs over those samples, alone or
            flattened with the next axes, gets that part of the whole batch's mask.

    Raises:
        TypeError, ValueError: `key` is no Key, or `samples` is no range of consecutive numbers from 0 up.
    """
    if is_dynamo_compiling():
        _torch.break_graph(_OUTSIDE)
    if not isinstance(key, Key):
        raise TypeError(f"keyed: key must be a c2dropout.Key, got {type(key).__name__}")
    if samples is not None and not isinstance(samples, range):
        raise TypeError(f"keyed: samples must be a range, got {type(samples).__name__}")
    if samples is not None and not (samples.step == 1 and 0 <= samples.start <= samples.stop < stream.INDEX_LIMIT):
        raise ValueError(f"keyed: samples must be consecutive numbers between 0 and 2**63 - 2, got {samples}")
    whole = key.fold_in(_BLOCKS)
    own = whole if samples is None else whole.fold_in(samples.start)
    part = None if samples is None else (_torch.dynamic(samples.start), _torch.dynamic(len(samples)))
    return _Entered(Block(_torch.dynamic(signed(whole.seed)), _torch.dynamic(signed(own.seed)), part))


class _Entered(contextlib.AbstractContextManager[None]):
    def __init__(self, block: Block) -> None:
        self._block = block
        self._open: list[tuple[tuple[Block | None, int, int], list[int]]] = []

    @_torch.never_compiled_alone
    def __enter__(self) -> None:
        if is_dynamo_compiling():
            _torch.break_graph(_OUTSIDE)
        if not _nodes:
            checkpoints.carry(_remember)
            for each in at_first_use:
                each()
        _torch.stop_caching_frames()
        _nodes.append(nodes := [_torch.next_node_number(), _OPEN])
        self._open.append(((_thread.block, _thread.position, _thread.task), nodes))
        _thread.block, _thread.position, _thread.task = self._block, _torch.dynamic(0), _torch.backward_task()

    @_torch.never_compiled_alone
    def __exit__(self, *_: object) -> None:
        (_thread.block, _thread.position, _thread.task), nodes = self._open.pop()
        nodes[1] = _torch.next_node_number()


def _remember() -> Callable[[], None]:
    """As checkpoints.carry."""
    block, position, task, taken_in = _thread.block, _thread.position, _thread.task, _torch.backward_task()

    def restore() -> None:
        if (now := _torch.backward_task()) == -1 and (block is None or block is not _thread.block):
            return  # Outside backward, a state rewinds its own block as it does the generator, and nothing else.
        # Whoever puts a state back within the backward pass that took it is tidying up.
        _thread.block, _thread.position, _thread.task = block, position, task if now == taken_in else now

    return restore


def has_been_used() -> bool:
    return bool(_nodes)


def is_open() -> bool:
    """Whether a block decides this thread's next mask."""
    if is_dynamo_compiling():
        return _thread.block is not None
    if not _nodes:
        return False
    if _torch.backward_task() in (-1, _thread.task):
        return _thread.block is not None
    # On the CPU a backward pass runs in its caller's thread, but it is no more in the caller's block than on a GPU.
    node = _torch.running_node_number()
    if any(first <= node < end for first, end in tuple(_nodes)):
        raise RuntimeError(_NOT_REWOUND)
    return False


def decides(x: Tensor) -> bool:
    """Whether a call on `x` that has no key and no generator is to `take` one. A recorded program must not hold it."""
    if not is_open():
        return False
    if is_dynamo_compiling():
        from c2dropout.functional.adapters.compile_time import is_exporting

        return not is_exporting()
    return not (_torch.is_fake(x) or _torch.is_recorded() or torch.jit.is_tracing())  # type: ignore[attr-defined, no-untyped-call]


def take(shape: Sequence[int], shard: Shard = (), axes: Axes = (), has_samples: bool = True) -> tuple[Key, Shard]:
    """The next key of the open block, and the shard of the whole batch's tensor that this one is."""
    block, rank = _thread.block, len(shape)
    assert block is not None
    whole, start = (shard[:rank], shard[rank:]) if len(shard) else (tuple(shape), (0,) * rank)
    # Batches that are padded to different lengths would otherwise share stretches of the stream.
    offset = (math.prod(mask_shape(whole, axes)[1:]) % _ROW_SIZES) * 2**32 + stream.OFFSET_STEP * _next_position()
    if block.samples is None:
        return from_signed(block.seed, offset), shard
    first, count = block.samples
    if not (has_samples and rank and count != 0 and whole[0] % count == 0):
        return from_signed(block.own_seed, offset), shard
    before = first * (whole[0] // count)
    return from_signed(block.seed, offset), (before + whole[0], *whole[1:], before + start[0], *start[1:])


def _next_position() -> int:
    if is_dynamo_compiling():
        from c2dropout.functional.adapters.compile_time import before_graph, constant

        if (name := constant(_torch.repeating_operator)) is not None:
            raise RuntimeError(f"keyed() cannot number the dropouts that are compiled by {name}. Pass key= to them")
        return _thread.position + before_graph(_advance)
    position = int(_thread.position)
    _thread.position = _torch.dynamic(position + 1)
    return position


def _advance() -> None:
    if is_open():
        _next_position()
