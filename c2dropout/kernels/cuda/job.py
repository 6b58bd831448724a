"""The fields of job.cuh and octets.cuh, and the keys that they can hold."""

from dataclasses import dataclass

import torch
from torch import Tensor

from c2dropout.kernels import replay
from c2dropout.kernels.cuda.variants import JOB, VECTOR_BYTES, Mask
from c2dropout.kernels.jobs import Masking, address_of
from c2dropout.kernels.key import Key, seed_and_counter
from c2dropout.kernels.rules import Rule, rule_for

MASKING = f"{JOB}3Q"


@dataclass(frozen=True, slots=True)
class DeviceKey:
    """A key that the kernel reads when it runs, so that each replay of a CUDA graph can have another."""

    base: Tensor
    """A seed and an offset, as two contiguous int64s on the GPU."""
    offset: int = 0
    """Added to the base's."""


AnyKey = Key | DeviceKey
Steps = tuple[int, int]
"""The bytes of mask in each time step, and how far the counter moves from one to the next."""
Fields = tuple[Mask, bool, tuple[float, ...]]
"""Where the mask comes from, whether that takes a general variant, and the numbers to pack."""


def are_aligned(*tensors: Tensor | None) -> bool:
    return not any(address_of(tensor) % VECTOR_BYTES for tensor in tensors)


def job_for(
    x: int, y: int, size: int, rule: Rule, key: AnyKey | None, bits: Tensor | None, start: int, steps: Steps = (0, 0)
) -> Fields:
    seed, counter, address = 0, 0, 0
    if key is None:
        mask: Mask = "kAll" if bits is None else "kRead"
    else:
        mask = "kDraw" if bits is None else "kDrawAndSave"
        if isinstance(key, Key):
            seed, counter = replay.step(seed_and_counter, key)
        else:
            counter, address = key.offset // 4, key.base.data_ptr()
    threshold, scale, _, kept, dropped = rule
    fields = (x, y, address_of(bits), size, start, seed, counter, threshold, address, *steps)
    return mask, bool(address or steps[0]), (*fields, scale, kept, dropped, scale, kept, dropped)


def masking_for(x: Tensor, y: Tensor, masking: Masking, saved_key: Tensor | None) -> Fields:
    ratio, key, bits, runs = masking
    addresses = [0, 0, address_of(saved_key)]
    if isinstance(ratio, Tensor):
        addresses[ratio.dtype is torch.float64], ratio = ratio.data_ptr(), 0.0
    mask, general, fields = job_for(x.data_ptr(), y.data_ptr(), x.numel(), rule_for(ratio), key, bits, runs.start)
    return mask, general or any(addresses[:2]), (*fields, *addresses)
