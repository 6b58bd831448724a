"""Names of blobs, as nets are built."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, TypeAlias

from c2dropout.core import scope


class BlobReference:
    """A blob's full name. Unlike a string, it is never put into the current name scope.

    `blob.Relu(inputs, outputs)` adds an operator to the blob's net, with the blob as the first input.
    """

    def __init__(self, name: "BlobLike", net: Any = None) -> None:
        self._name = name.decode() if isinstance(name, bytes) else str(name)
        self._from_net = net
        self.meta: dict[str, Any] = {}

    def __str__(self) -> str:
        return self._name

    def __repr__(self) -> str:
        return f'BlobReference("{self._name}")'

    def __hash__(self) -> int:
        return hash(self._name)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, BlobLike) and self._name == blob_name(other)

    def __add__(self, suffix: str) -> "BlobReference":
        return BlobReference(self._name + suffix, self._from_net) if isinstance(suffix, str) else NotImplemented

    def __radd__(self, prefix: str) -> "BlobReference":
        return BlobReference(prefix + self._name, self._from_net) if isinstance(prefix, str) else NotImplemented

    def Net(self) -> Any:
        """The net that made this reference, or None."""
        return self._from_net

    def GetNameScope(self) -> str:
        """The name up to its last slash, with that slash."""
        return "".join(self._name.rpartition(scope._NAMESCOPE_SEPARATOR)[:2])

    def GetUnscopedName(self) -> str:
        """The name after its last slash."""
        return self._name.rpartition(scope._NAMESCOPE_SEPARATOR)[2]

    def __getattr__(self, operator_type: str) -> Callable[..., Any]:
        if operator_type.startswith("_"):
            raise AttributeError(operator_type)
        if self._from_net is None:
            raise AttributeError(f'blob "{self._name}" belongs to no net, so write net.{operator_type}(blob, ...)')
        add = getattr(self._from_net, operator_type)

        def add_with_self(inputs: "Blobs | None" = None, *args: Any, **kwargs: Any) -> Any:
            return add([self, *as_list(inputs)], *args, **kwargs)

        return add_with_self


BlobLike: TypeAlias = str | bytes | BlobReference
Blobs: TypeAlias = BlobLike | Iterable[BlobLike]


class GradientSlice(NamedTuple):
    """A sparse gradient: `values[i]` belongs to row `indices[i]`, and repeated rows add up."""

    indices: Any
    values: Any


def blob_name(blob: BlobLike) -> str:
    """The name as it stands, with no scope added."""
    if not isinstance(blob, BlobLike):
        raise TypeError(f"a blob must be named by a string or a BlobReference, got {type(blob).__name__}")
    return blob.decode() if isinstance(blob, bytes) else str(blob)


def as_list(blobs: Blobs | None) -> list[BlobLike]:
    if blobs is None:
        return []
    return [blobs] if isinstance(blobs, BlobLike) or not isinstance(blobs, Iterable) else list(blobs)


def ScopedName(name: str | bytes) -> str:
    """The name with the current name scope before it."""
    return scope.CurrentNameScope() + blob_name(name)


def ScopedBlobReference(name: str | bytes, net: Any = None) -> BlobReference:
    """A reference to the blob of this name in the current name scope."""
    return BlobReference(ScopedName(name), net)


def full_name(blob: BlobLike) -> str:
    """A reference's name, or a string's within the current scope."""
    return str(blob) if isinstance(blob, BlobReference) else ScopedName(blob)
