"""What nets read and write at run time."""

import contextlib
import functools
import math
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Protocol

import torch
from torch import Tensor

from c2dropout import kernels
from c2dropout._forks import Guard
from c2dropout.kernels import _native
from c2dropout.kernels.mask import layout
from c2dropout.kernels.memory import allocate as allocate
from c2dropout.kernels.memory import outside_inference_mode

adding_blobs = Guard()
"""Held from finding that a name is new to adding its blob, so that two threads never make one each."""


class Sharing:
    changes: ClassVar[int] = 0
    """Grows when a blob is tied or exposed, so that a net can tell when to look at its blobs again."""


class User(Protocol):
    def forget(self) -> None: ...


class Blob:
    """A named slot. Its value is None until written, and usually a tensor after that."""

    __slots__ = ("__weakref__", "exposed", "is_reused", "name", "room", "tie", "users", "value", "withdrawn")

    def __init__(self, name: str) -> None:
        self.name = name
        self.value: Any = None
        self.room: Any = None
        """The memory that the value is in, if that is this blob's alone, and so may be written over."""
        self.is_reused = False
        """Whether a net gives it several values in each run. Its room then stays as large as the largest."""
        self.users: weakref.WeakSet[User] | None = None
        """Those that keep views of its memory, and must let go of them when it gets other memory."""
        self.exposed = False
        """Whether it has ever shared a tensor with the user, who may free that tensor's storage."""
        self.tie: Tie | None = None
        self.withdrawn = False
        """Whether it counts as absent while it has no value. It cannot be deleted, since created nets may hold it."""

    @property
    def exists(self) -> bool:
        return self.value is not None or not self.withdrawn

    def hold(self, value: Any, room: Any = None) -> None:
        """Takes a new value. Without a `room`, no operator will write into it."""
        if self.users and value is not self.value and (room is None or room is not self.room):
            with contextlib.suppress(KeyError):
                while True:
                    self.users.pop().forget()
        self.value, self.room = value, room

    def add_user(self, user: User) -> None:
        if self.users is None:
            self.users = weakref.WeakSet()
        self.users.add(user)

    def expose(self) -> None:
        if not self.exposed:
            self.exposed = True
            Sharing.changes += 1

    def checked_value(self) -> Any:
        """The value. It raises for a tensor whose storage was freed, on which torch's operators would crash."""
        value = self.value
        if type(value) is Tensor and (self.exposed or self.tie):
            try:
                _native.check_plain(value, "its tensor")
            except ValueError as error:
                raise ValueError(
                    f'the storage of blob "{self.name}" was freed or shrunk: {error}; feed the blob again'
                ) from None
        return value


class Tie:
    """Blobs that Alias has made one. Each has its own shape, and a new value for one is a new value for all.

    A blob leaves when it gets a value of another size, type or device.
    """

    def __init__(self) -> None:
        self.members: list[weakref.ref[Blob]] = []
        self.owned = False
        """Whether the memory is the members' alone. It stands in for their rooms, which stay None."""

    def blobs(self) -> list[Blob]:
        return [blob for member in self.members if (blob := member()) is not None]


class _TiedBlob(Blob):
    """A blob has this class while it is tied, so that no other blob pays for ties."""

    __slots__ = ()

    def __setattr__(self, name: str, new: Any) -> None:
        tie = self.tie
        assert tie is not None
        if name == "room":
            tie.owned = new is not None
        elif name != "value":
            _assign(self, name, new)
        elif not _fits(self.value, new):
            untie(self)
            self.value = new
        elif new is not self.value:
            tie.owned = False
            for blob in tie.blobs():
                is_reshaped = blob is not self and isinstance(new, Tensor) and new.shape != blob.value.shape
                _assign(blob, "value", new.reshape(blob.value.shape) if is_reshaped else new)


_assign = object.__setattr__
_tying = Guard()


def _fits(old: object, new: object) -> bool:
    if isinstance(old, Tensor) and isinstance(new, Tensor):
        return old.numel() == new.numel() and old.dtype is new.dtype and old.device == new.device
    return type(old) is type(new) and getattr(old, "shape", None) == getattr(new, "shape", None)


def tie_to(source: Blob, alias: Blob, view: Any) -> bool:
    """Gives `alias` a view of `source`'s value, and ties the two. Returns whether they were apart until now."""
    with _tying.lock:
        is_new = alias is not source and (source.tie is None or alias.tie is not source.tie)
        if is_new:
            untie(alias)
            tie = source.tie or Tie()
            tie.owned |= source.room is not None
            for blob in (source, alias):
                if blob.tie is None:
                    blob.room, blob.tie, blob.__class__ = None, tie, _TiedBlob
                    tie.members = [*map(weakref.ref, (*tie.blobs(), blob))]
        _assign(alias, "value", view)
        return is_new


def untie(blob: Blob) -> None:
    """The blob and those that it was tied to keep the value, and each takes new memory at its next write."""
    with _tying.lock:
        if (tie := blob.tie) is None:
            return
        others = [each for each in tie.blobs() if each is not blob]
        tie.members, tie.owned = [*map(weakref.ref, others)], False
        for each in (blob, *others) if len(others) == 1 else (blob,):
            _assign(each, "__class__", Blob)
            each.tie = None


def tied_groups(blobs: Iterable[Blob]) -> set[frozenset[Blob]]:
    return {frozenset(tie.blobs()) for blob in blobs if (tie := blob.tie) is not None}


class BlobTable(dict[str, Blob]):
    """A workspace's blobs by name, and the folder that its operators' file names start from."""

    def __init__(self, root_folder: str = ".") -> None:
        super().__init__()
        self.root_folder = root_folder


@dataclass(slots=True)
class PackedMask:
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


def unpacked(value: Any) -> Any:
    """A blob's value, with a mask as a bool tensor."""
    return value.to_bool() if isinstance(value, PackedMask) else value


def _view_of(room: Tensor, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    return room.view(-1).view(torch.uint8)[: math.prod(shape) * dtype.itemsize].view(dtype).view(shape)


def allocate_bits(count: int, device: torch.device) -> Tensor:
    """Room for a packed mask of so many elements, which any engine can use."""
    return outside_inference_mode(kernels.empty_bits, count, device)


def bind_read_only(blobs: Mapping[str, Blob], values: Mapping[str, Any]) -> None:
    """Gives blobs, by name, values that operators may read but will not write into. That ends their ties."""
    for name, value in values.items():
        blob = blobs[name]
        if blob.tie:
            untie(blob)
        blob.hold(value)


def share_memory(a: Tensor, b: Tensor) -> bool:
    first, second = a.untyped_storage(), b.untyped_storage()
    return a.device == b.device and -first.nbytes() < first.data_ptr() - second.data_ptr() < second.nbytes()


class Output:
    """An operator's handle on a blob that it writes. It reuses the blob's storage from run to run."""

    __slots__ = ("_blob", "_device", "_inputs")

    def __init__(self, blob: Blob, device: torch.device, inputs: Sequence[Blob] = ()) -> None:
        self._inputs = inputs
        self._blob = blob
        self._device = device

    @property
    def name(self) -> str:
        return self._blob.name

    def empty(self, shape: Sequence[int], dtype: torch.dtype, device: torch.device | None = None) -> Tensor:
        """A contiguous tensor to write the result into, on the operator's device unless another is given.

        Where the operator runs in place this may be the input itself. It is never a tensor that the user fed.
        """
        blob, device, shape = self._blob, device or self._device, tuple(shape)
        held, room = blob.value, blob.room
        is_ours = room is not None or (blob.tie and self._may_write(blob.tie))
        if is_ours and type(held) is Tensor and held.device == device:
            if held.dtype is dtype and held.shape == shape:
                return held
            may_share = blob.is_reused and room is not None and blob not in self._inputs and not room.storage_offset()
            if may_share and 0 < math.prod(shape) * dtype.itemsize <= room.nbytes:
                view = blob.value = outside_inference_mode(_view_of, room, shape, dtype)
                return view
        tensor = allocate(shape, dtype, device)
        blob.hold(tensor, tensor)
        return tensor

    def _may_write(self, tie: Tie) -> bool:
        """An operator that reads this memory under another name does not know that it would be working in place."""
        return tie.owned and all(each.tie is not tie or each is self._blob for each in self._inputs)

    def like(self, model: Tensor) -> Tensor:
        """As `empty`, with the shape and type of `model`."""
        return self.empty(model.shape, model.dtype)

    def copy(self, source: Tensor, device: torch.device | None = None) -> Tensor:
        """Makes the result equal `source`, and returns it for further writing. In place this costs nothing."""
        target = self.empty(source.shape, source.dtype, device)
        return target if target is source else target.copy_(source)

    def _copying(self, source: Tensor, device: torch.device | None = None) -> list[Callable[[], object]]:
        """As `copy`, for a prepared operator: the steps that it takes."""
        target = self.empty(source.shape, source.dtype, device)
        return [] if target is source else [functools.partial(target.copy_, source)]

    def _reshaping(self, source: Tensor, shape: Sequence[int]) -> list[Callable[[], object]]:
        """The steps that give the result `source`'s elements in another shape. In place there are none."""
        if source is self._blob.value and self._blob.room is not None:
            self._blob.value = source.view(shape)
            return []
        return self._copying(source.reshape(shape))

    def _previous(self) -> Any:
        """The value that is about to be replaced, if its memory may be used again."""
        return None if self._blob.room is None else self._blob.value

    def share(self, tensor: Tensor) -> None:
        """Makes the result a tensor whose memory something else uses too. No operator will write into it."""
        for each in self._inputs:
            is_writable = isinstance(each.value, Tensor) and (each.room is not None or each.tie)
            if is_writable and isinstance(tensor, Tensor) and share_memory(each.value, tensor):
                each.room = None
        self._blob.hold(tensor)

    def set(self, value: object) -> None:
        """Makes `value` the result. It must share memory with no input: use `copy` for a view."""
        if isinstance(value, Tensor):
            value = value.contiguous()
        self._blob.hold(value, None if isinstance(value, Tensor) and value.is_inference() else value)
