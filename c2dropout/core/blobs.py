"""What nets read and write at run time."""

import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from c2dropout import kernels
from c2dropout._forks import Guard
from c2dropout.kernels import cpu, layout

adding_blobs = Guard()
"""Held from finding that a name is new to adding its blob, so that two threads never make one each."""


class Blob:
    """A named slot. Its value is None until written, and usually a tensor after that."""

    __slots__ = ("__weakref__", "name", "owned", "value", "withdrawn")

    def __init__(self, name: str) -> None:
        self.name = name
        self.value: Any = None
        self.owned = False
        """Whether the value's memory is this blob's alone, and so may be written over."""
        self.withdrawn = False
        """Whether it counts as absent while it has no value. It cannot be deleted, since created nets may hold it."""

    @property
    def exists(self) -> bool:
        return self.value is not None or not self.withdrawn


class BlobTable(dict[str, Blob]):
    """A workspace's blobs by name, and the folder that its operators' file names start from."""

    def __init__(self, root_folder: str = ".") -> None:
        super().__init__()
        self.root_folder = root_folder


@dataclass(slots=True)
class Mask:
    """The value of a mask blob: one bit per element, and what the gradient needs to know of the forward pass."""

    bits: Tensor | None
    """None if every element was kept."""
    shape: torch.Size
    device: torch.device
    ratio: float
    ratio_from_blob: bool
    axes: layout.Axes = ()
    """Those of `shape` along which the bits are shared."""

    def to_bool(self) -> Tensor:
        if self.bits is None:
            return torch.ones(self.shape, dtype=torch.bool, device=self.device)
        return kernels.unpack(self.bits, layout.mask_shape(self.shape, self.axes)).expand(self.shape).contiguous()


def allocate(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    # A tensor made in inference mode could not be written to by a later run outside it.
    with torch.inference_mode(False) if torch.is_inference_mode_enabled() else contextlib.nullcontext():
        tensor = torch.empty(tuple(shape), dtype=dtype, device=device)
    cpu.advise_huge_pages(tensor)
    return tensor


def show(blobs: Mapping[str, Blob], values: Mapping[str, Any]) -> None:
    """Gives blobs, by name, values that operators may read but will not write into."""
    for name, value in values.items():
        blob = blobs[name]
        blob.value, blob.owned = value, False


def share_memory(a: Tensor, b: Tensor) -> bool:
    first, second = a.untyped_storage(), b.untyped_storage()
    return a.device == b.device and -first.nbytes() < first.data_ptr() - second.data_ptr() < second.nbytes()


class Output:
    """An operator's handle on a blob that it writes. It reuses the blob's storage from run to run."""

    __slots__ = ("_blob", "_device")

    def __init__(self, blob: Blob, device: torch.device) -> None:
        self._blob = blob
        self._device = device

    @property
    def name(self) -> str:
        return self._blob.name

    def empty(self, shape: Sequence[int], dtype: torch.dtype, device: torch.device | None = None) -> Tensor:
        """A contiguous tensor to write the result into, on the operator's device unless another is given.

        Where the operator runs in place this may be the input itself. It is never a tensor that the user fed.
        """
        blob, device = self._blob, device or self._device
        held = blob.value
        reusable = blob.owned and type(held) is Tensor and held.dtype is dtype and held.device == device
        if reusable and held.shape == tuple(shape):
            return held  # type: ignore[no-any-return]
        tensor = blob.value = allocate(shape, dtype, device)
        blob.owned = True
        return tensor

    def like(self, model: Tensor) -> Tensor:
        """As `empty`, with the shape and type of `model`."""
        return self.empty(model.shape, model.dtype)

    def copy(self, source: Tensor, device: torch.device | None = None) -> Tensor:
        """Makes the result equal `source`, and returns it for further writing. In place this costs nothing."""
        target = self.empty(source.shape, source.dtype, device)
        return target if target is source else target.copy_(source)

    def _previous(self) -> Any:
        """The value that is about to be replaced, if its memory may be used again."""
        return self._blob.value if self._blob.owned else None

    def share(self, tensor: Tensor) -> None:
        """Makes the result a tensor whose memory something else uses too. No operator will write into it."""
        self._blob.value, self._blob.owned = tensor, False

    def set(self, value: object) -> None:
        """Makes `value` the result. It must share memory with no input: use `copy` for a view."""
        if isinstance(value, Tensor):
            value = value.contiguous()
        self._blob.value = value
        self._blob.owned = not (isinstance(value, Tensor) and value.is_inference())
