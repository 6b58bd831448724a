"""Takes keys from torch's generators or from a `keyed()` block, and keeps them in tensors."""

import operator

import torch
from torch import Tensor

from c2dropout import _torch
from c2dropout.functional.keys import blocks
from c2dropout.functional.keys.generators import source
from c2dropout.kernels.mask.key import AnyKey, DeviceKey, from_words, save_key, to_words
from c2dropout.kernels.operands import describe


@_torch.never_compiled_alone
def next_key(x: Tensor, generator: torch.Generator | None) -> AnyKey:
    """Takes one key from `generator`, or else from the open block, or the default generator for the device of `x`."""
    if generator is None and blocks.is_open():  # Only an operator in a recorded program gets here without having asked.
        return blocks.take((), has_samples=False)[0]
    if generator is None and x.is_cuda:
        generator = torch.cuda.default_generators[x.get_device()]
    if generator is None or generator.device.type == "cpu":
        return source.from_cpu(generator)
    if torch.cuda.is_current_stream_capturing():
        # The offset is not known until each replay, and only torch's own kernels are told it.
        return DeviceKey(torch.randint(2**63 - 1, (2,), generator=generator, dtype=torch.int64, device=x.device))
    return source.from_gpu(generator)


@_torch.never_compiled_alone
def next_checked_key(x: Tensor, generator: torch.Generator | None) -> AnyKey:
    check_generator(generator, x)
    return next_key(x, generator)


def check_generator(generator: torch.Generator | None, x: Tensor) -> None:
    """An operator cannot do this, since the dispatcher hands it another object for the same generator."""
    if generator is None or torch.compiler.is_dynamo_compiling():
        return
    kind = generator.device.type
    if kind not in ("cpu", "cuda"):
        raise ValueError(f"generator must be a CPU or CUDA generator, got one for {generator.device}")
    if kind == "cpu" and x.is_cuda and torch.cuda.is_current_stream_capturing():
        raise RuntimeError("a CPU generator would give every replay of a CUDA graph the same mask; use a CUDA one")
    if _torch.is_in_backward() and generator not in (torch.default_generator, *torch.cuda.default_generators):
        raise RuntimeError(
            "dropout got generator= during a backward pass. Activation checkpointing rewinds only torch's default "
            "generators, so this mask would differ from the forward pass's. Pass key= instead"
        )


def to_tensor(key: AnyKey, device: torch.device) -> Tensor:
    """A seed and an offset, as two int64s."""
    if isinstance(key, DeviceKey):
        return key.base
    save_key(key, both := torch.empty(2, dtype=torch.int64, device=device))
    return both


def as_arguments(key: AnyKey) -> tuple[list[int], Tensor | None]:
    """A key as an operator's `key` and `token`."""
    if isinstance(key, DeviceKey):
        return [], key.base
    words = to_words(key)
    if torch.compiler.is_dynamo_compiling():
        from c2dropout.functional.adapters.compile_time import is_exporting

        if is_exporting():  # An exported program holds its key, where compiled code takes it as an input.
            words[:2] = map(operator.index, words[:2])
    return words, None


def from_arguments(x: Tensor, words: list[int], token: Tensor | None, generator: torch.Generator | None) -> AnyKey:
    """The key that an operator was given, or else a new one."""
    if words:
        return from_words(words)
    return from_tensor(token) if token is not None and token.numel() else next_key(x, generator)


def from_tensor(both: Tensor) -> AnyKey:
    if both.shape != (2,) or both.dtype is not torch.int64:
        raise ValueError(f"what dropout saved must be a packed mask or two int64s, got {describe(both)}")
    return DeviceKey(both) if both.is_cuda else from_words(both.tolist())
