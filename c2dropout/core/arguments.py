"""Operator arguments: from Python values to messages, and back with their types checked."""

import builtins
import enum
import numbers
from collections.abc import Iterable
from typing import Any, TypeVar

import numpy as np

from c2dropout.core.building.references import BlobLike, blob_name
from c2dropout.core.errors import misspelt
from c2dropout.proto import as_message, caffe2_pb2, is_message

_T = TypeVar("_T")
_LISTS = {"i": "ints", "f": "floats", "s": "strings", "n": "nets", "t": "tensors"}
_DESCRIPTIONS = {"i": "an integer", "s": "a string", "n": "a net", "t": "a tensor"}


def _classify(name: str, value: Any) -> tuple[str, Any]:
    """The field that holds one such value, and the value as that field takes it."""
    if isinstance(value, numbers.Integral | np.bool_):
        if not -(2**63) <= int(value) < 2**63:
            raise ValueError(f"argument {name} must fit in 64 bits, got {value}")
        return "i", int(value)
    if isinstance(value, numbers.Real):
        return "f", float(value)
    if isinstance(value, BlobLike):
        return "s", value if isinstance(value, bytes) else blob_name(value).encode()
    for field, kind in (("n", caffe2_pb2.NetDef), ("t", caffe2_pb2.TensorProto)):
        if is_message(value, kind):
            return field, as_message(value, kind)
    raise TypeError(f"argument {name} must hold numbers, strings, NetDefs or TensorProtos, got {type(value).__name__}")


def MakeArgument(key: str, value: Any) -> caffe2_pb2.Argument:
    """The message for a number, string, NetDef or TensorProto, or for a list or array of one of these."""
    if isinstance(value, np.ndarray):
        flat = value.ravel().tolist()
        if value.dtype.kind in "fi":
            return caffe2_pb2.Argument(name=key, **{_LISTS[value.dtype.kind]: flat})
        value = flat
    if isinstance(value, BlobLike | dict) or not isinstance(value, Iterable):
        return caffe2_pb2.Argument(name=key, **dict([_classify(key, value)]))
    items = [_classify(key, item) for item in value]
    fields = {field for field, _ in items} or {"f"}
    if fields == {"i", "f"}:
        fields = {"f"}
    if len(fields) > 1:
        raise TypeError(f"argument {key} mixes {' and '.join(sorted(_LISTS[field] for field in fields))}")
    return caffe2_pb2.Argument(name=key, **{_LISTS[fields.pop()]: [item for _, item in items]})


class _Required(enum.Enum):
    REQUIRED = enum.auto()


_REQUIRED = _Required.REQUIRED


class Arguments:
    """An operator's arguments. Each getter raises if the type is wrong, or if there is neither value nor default."""

    def __init__(self, messages: Iterable[caffe2_pb2.Argument]) -> None:
        self._messages: dict[str, caffe2_pb2.Argument] = {}
        self._asked: dict[str, Any] = {}
        """Each name that a getter was asked for, with the default that it was given."""
        for message in messages:
            if self._messages.setdefault(message.name, message) != message:
                raise ValueError(f"argument {message.name} is given twice, with different values")

    def __contains__(self, name: str) -> builtins.bool:
        return name in self._messages

    def names(self) -> list[str]:
        """The names of all the arguments, in the definition's order."""
        return list(self._messages)

    def _unread(self) -> list[str]:
        """The arguments that no getter has been asked for."""
        return [name for name in self._messages if name not in self._asked]

    def _mark_read(self, name: str) -> None:
        """For an argument that is read without a getter."""
        self._asked.setdefault(name, _REQUIRED)

    def _holds_default_of(self, name: str, other: str) -> builtins.bool:
        """Whether an argument has the value that a getter took in place of the absent `other`."""
        field = self.field(name)
        if other not in self._asked or field not in ("i", "f", "s"):
            return False
        default = self._asked[other]
        value = getattr(self._messages[name], field)
        if isinstance(default, builtins.float):
            default = builtins.float(np.float32(default))
        return builtins.bool(value == (default.encode() if isinstance(default, str) else default))

    def field(self, name: str) -> str | None:
        """The message field that holds this argument. None if it is absent, or an empty list."""
        fields = self._messages[name].ListFields() if name in self else []
        return next((field.name for field, _ in fields if field.name != "name"), None)

    def _get(
        self, name: str, default: Any, fields: tuple[str, ...], expected: str, decode: builtins.bool = True
    ) -> Any:
        self._asked[name] = default
        if name not in self:
            if default is _REQUIRED:
                slips = [each for each in self._unread() if misspelt(each, [name], ())]
                raise ValueError(f"argument {name} is required" + (f", got {slips[0]} instead" if slips else ""))
            return default
        field = self.field(name)
        if field is None and fields[0] not in _LISTS:
            return []
        if field is None or field not in fields:
            found = _DESCRIPTIONS.get(field or "", f"a list of {field}" if field else "an empty list")
            if field == "f":
                found = f"the float {np.float32(self._messages[name].f)!s}"
            raise TypeError(f"{name} must be {expected}, got {found}")
        value = getattr(self._messages[name], field)
        values = [value] if field in _LISTS else list(value)
        if decode and field in ("s", "strings"):
            values = [item.decode() for item in values]
        elif fields[0] in ("f", "floats"):
            values = [builtins.float(item) for item in values]
        return values[0] if fields[0] in _LISTS else values

    def int(self, name: str, default: _T | _Required = _REQUIRED) -> builtins.int | _T:
        """An integer. A float is refused, even a whole one."""
        return self._get(name, default, ("i",), "an integer")  # type: ignore[no-any-return]

    def float(self, name: str, default: _T | _Required = _REQUIRED) -> builtins.float | _T:
        """A number, which may be stored as an integer."""
        return self._get(name, default, ("f", "i"), "a number")  # type: ignore[no-any-return]

    def bool(self, name: str, default: builtins.bool | _Required = _REQUIRED) -> builtins.bool:
        """Whether an integer is not 0."""
        return builtins.bool(self._get(name, default, ("i",), "true or false"))

    def string(self, name: str, default: _T | _Required = _REQUIRED) -> str | _T:
        """One string, decoded from UTF-8."""
        return self._get(name, default, ("s",), "a string")  # type: ignore[no-any-return]

    def net(self, name: str, default: Any = _REQUIRED) -> caffe2_pb2.NetDef:
        """The NetDef itself, which must not be edited."""
        return self._get(name, default, ("n",), "a net")

    def ints(self, name: str, default: _T | _Required = _REQUIRED) -> list[builtins.int] | _T:
        """A list of integers. A single one counts as a list."""
        return self._get(name, default, ("ints", "i"), "a list of integers")  # type: ignore[no-any-return]

    def floats(self, name: str, default: _T | _Required = _REQUIRED) -> list[builtins.float] | _T:
        """A list of numbers, which may be stored as integers."""
        return self._get(name, default, ("floats", "ints"), "a list of numbers")  # type: ignore[no-any-return]

    def strings(self, name: str, default: _T | _Required = _REQUIRED) -> list[str] | _T:
        """A list of strings, decoded from UTF-8. A single one counts as a list."""
        return self._get(name, default, ("strings", "s"), "a list of strings")  # type: ignore[no-any-return]

    def byte_strings(self, name: str) -> list[bytes]:
        """Strings that need not be text. There are none if the argument is absent."""
        return self._get(name, [], ("strings", "s"), "a list of strings", decode=False)  # type: ignore[no-any-return]
