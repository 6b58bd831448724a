"""Reads a net from a binary or text file, and says what a file is when it is not one."""

import os
import re
import struct
from pathlib import Path
from typing import Any

from google.protobuf import empty_pb2
from google.protobuf.message import DecodeError, Message
from google.protobuf.unknown_fields import UnknownFieldSet

from c2dropout.proto import caffe2_pb2
from c2dropout.proto.text_nets import CAFFE, DEEPEST_NESTING, ONNX, NotANetError, as_text, parse_text

LARGEST_FILE = 2**31 - 1  # Protobuf's own limit.

_OTHER_BINARIES = {
    b"PK\x03\x04": "a zip archive, such as torch.save writes",
    b"\x1f\x8b": "compressed with gzip; unpack it first",
}
_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0e-\x19\x1b-\x1f]")
_OPERATOR_IN_TEXT = re.compile(r"\bop ?[:{]")
_NO_NAME_THEN_AN_OPERATOR = b"\n\0\x12"
_VARINT, _BYTES = 0, 2


def read_net(path: str | os.PathLike[str]) -> caffe2_pb2.NetDef:
    """Returns the NetDef in a binary or text file, whatever its name. Raises ValueError if it holds none."""
    if (size := os.path.getsize(path)) > LARGEST_FILE:
        raise ValueError(f"{path} has {size} bytes, and protobuf cannot read more than {LARGEST_FILE}")
    net = parse_net(Path(path).read_bytes(), str(path))
    if not net.op:
        raise ValueError(f"{path} has no operators: it is empty, cut short, or another kind of message")
    return net


def parse_net(content: bytes, subject: str) -> caffe2_pb2.NetDef:
    """As `read_net`, for a file's bytes, and a net may be empty. An error starts with `subject`."""
    refuse_lfs_pointer(content, subject)
    try:
        return _parse(content)
    except NotANetError as error:
        raise ValueError(f"{subject} {error}") from None


def refuse_lfs_pointer(start: bytes, subject: str) -> None:
    if start.startswith(b"version https://git-lfs"):
        raise ValueError(f"{subject} is a Git LFS pointer, and not the file that it stands for; run `git lfs pull`")


def _parse(content: bytes) -> caffe2_pb2.NetDef:
    if _is_minidb(content):
        raise NotANetError("is a minidb, and not a net; Load, CreateDB or predictor_exporter reads it")
    for mark, kind in _OTHER_BINARIES.items():
        if content.startswith(mark):
            raise NotANetError(f"is {kind}")
    head = as_text(content[:4096], "replace").read()
    control = _CONTROL_CHARACTERS.search(head)
    is_garbled_text = "\x12" not in head and _OPERATOR_IN_TEXT.search(head)  # In binary, that byte starts an operator.
    if content.startswith(_NO_NAME_THEN_AN_OPERATOR) or (control and not is_garbled_text):
        return _parse_binary(content)
    try:
        if head.lstrip().startswith("<"):
            raise NotANetError("is HTML or XML, such as a download that failed")
        if control:
            line = head.count("\n", 0, control.start()) + 1
            raise NotANetError(f"has the control character {control[0]!r} at line {line}; remove it")
        return parse_text(content)
    except NotANetError as error:
        # A binary net whose lengths all happen to be printable looks like text.
        try:
            return _parse_binary(content)
        except NotANetError:
            raise error from None


def _is_minidb(content: bytes) -> bool:
    """Whether it is records, each led by the lengths of its key and its value, that end just where it does."""
    offset = 0
    while offset + 8 < len(content) and min(lengths := struct.unpack_from("<ii", content, offset)) > 0:
        offset += 8 + sum(lengths)
    return 0 < offset == len(content)


def _fields_of(content: bytes) -> list[Any]:
    """Without a schema."""
    fields = UnknownFieldSet(empty_pb2.Empty.FromString(content))
    return [fields[position] for position in range(len(fields))]


def _parse_binary(content: bytes) -> caffe2_pb2.NetDef:
    if content.startswith(b"\x08"):  # A number in field 1, where a net has its name.
        raise NotANetError(f"is {ONNX}")
    try:
        fields = _fields_of(content)
    except DecodeError as error:
        raise NotANetError("is cut short or damaged, or is not a protobuf file") from error
    try:
        # Caffe 1 has its layers in field 100. Older files have them in field 2, with a number for a type in field 5.
        first = next((each.data for each in fields if (each.field_number, each.wire_type) == (2, _BYTES)), b"")
        is_old = any((each.field_number, each.wire_type) == (5, _VARINT) for each in _fields_of(first))
        if is_old or any(each.field_number == 100 for each in fields):
            raise NotANetError(f"is {CAFFE}")
        net = caffe2_pb2.NetDef.FromString(content)
    except (DecodeError, UnicodeDecodeError) as error:
        raise NotANetError(f"is damaged, is not a NetDef, or is nested more than {DEEPEST_NESTING} deep") from error
    if not all(op.type for op in net.op) or _has_broken_names(net):
        raise NotANetError("has a name that is not UTF-8, or an operator with no type: it is damaged, or not a NetDef")
    return net


def _has_broken_names(message: Message) -> bool:
    """Protobuf lets such a string through, as bytes."""
    for field, value in message.ListFields():
        values: Any = [value] if isinstance(value, Message | str | bytes) else value
        if field.type == field.TYPE_STRING and any(isinstance(each, bytes) for each in values):
            return True
        if field.type == field.TYPE_MESSAGE and any(map(_has_broken_names, values)):
            return True
    return False
