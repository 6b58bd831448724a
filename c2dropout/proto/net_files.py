"""Reads a net from a binary or text file, and says what a file is when it is not one."""

import codecs
import os
import re
import struct
from pathlib import Path
from typing import Any

from google.protobuf import empty_pb2, text_format
from google.protobuf.message import DecodeError, Message
from google.protobuf.unknown_fields import UnknownFieldSet

from c2dropout.proto import caffe2_pb2

LARGEST_FILE = 2**31 - 1  # Protobuf's own limit.
DEEPEST_NESTING = 100  # Its limit for binary messages, which text gets too.

_MARKS = [(codecs.BOM_UTF32_LE, "utf-32"), (codecs.BOM_UTF32_BE, "utf-32")]
_MARKS += [(codecs.BOM_UTF16_LE, "utf-16"), (codecs.BOM_UTF16_BE, "utf-16")]
_OTHER_FILES = {
    b"version https://git-lfs": "a Git LFS pointer, and not the file that it stands for; run `git lfs pull`",
    b"PK\x03\x04": "a zip archive, such as torch.save writes",
    b"\x1f\x8b": "compressed with gzip; unpack it first",
    b"<": "HTML or XML, such as a download that failed",
}
_ONNX, _CAFFE = "an ONNX model, and not a Caffe2 net", "a Caffe 1 model; translate it to Caffe2 first"
_CONTROL_BYTES = re.compile(rb"[\x00-\x08\x0e-\x1f]")
_TOKENS = re.compile(rb"""  "(?:[^"\\\n]|\\.)*"?  |  '(?:[^'\\\n]|\\.)*'?  |  \#.*  |  \w+  |  [{}<>]""", re.VERBOSE)
_VARINT, _BYTES = 0, 2


class _NotANetError(Exception):
    """Its message follows the file's name."""


def read_net(path: str | os.PathLike[str]) -> caffe2_pb2.NetDef:
    """The net in a .pb or .pbtxt file, whatever its name. Raises ValueError, with the cause, if it holds none."""
    if (size := os.path.getsize(path)) > LARGEST_FILE:
        raise ValueError(f"{path} has {size} bytes, and protobuf cannot read more than {LARGEST_FILE}")
    net = parse_net(Path(path).read_bytes(), str(path))
    if not net.op:
        raise ValueError(f"{path} has no operators: it is empty, cut short, or another kind of message")
    return net


def parse_net(content: bytes, subject: str) -> caffe2_pb2.NetDef:
    """As `read_net`, for a file's bytes, and a net may be empty. An error starts with `subject`."""
    try:
        return _parse(content)
    except _NotANetError as error:
        raise ValueError(f"{subject} {error}") from None


def _parse(content: bytes) -> caffe2_pb2.NetDef:
    if _is_minidb(content):
        raise _NotANetError("is a minidb, and not a net; Load, CreateDB or predictor_exporter reads it")
    text = _as_utf8(content)
    for start, kind in _OTHER_FILES.items():
        if content.startswith(start) or (text is not None and text.lstrip().startswith(start)):
            raise _NotANetError(f"is {kind}")
    if text is None:
        return _parse_binary(content)
    try:
        return _parse_text(text)
    except _NotANetError as error:
        # A binary net whose lengths all happen to be printable looks like text.
        try:
            return _parse_binary(content)
        except _NotANetError:
            raise error from None


def _is_minidb(content: bytes) -> bool:
    """Whether it is records, each led by the lengths of its key and its value, that end just where it does."""
    offset = 0
    while offset + 8 < len(content) and min(lengths := struct.unpack_from("<ii", content, offset)) > 0:
        offset += 8 + sum(lengths)
    return 0 < offset == len(content)


def _as_utf8(content: bytes) -> bytes | None:
    """None if it is not text."""
    encoding = next((name for mark, name in _MARKS if content.startswith(mark)), None)
    if encoding is None and (unmarked := re.match(rb"((?:[\t-~]\0){4})|(?:\0[\t-~]){4}", content)):
        encoding = "utf-16-le" if unmarked[1] else "utf-16-be"
    if encoding is not None:
        try:
            content = content.decode(encoding).encode()
        except UnicodeError as error:
            raise _NotANetError(f"starts as {encoding.upper()} text, but is cut short or damaged") from error
    content = content.removeprefix(codecs.BOM_UTF8).removesuffix(b"\x1a")
    return None if _CONTROL_BYTES.search(content) else re.sub(rb"\r\n?", b"\n", content)


def _parse_text(content: bytes) -> caffe2_pb2.NetDef:
    depth, outermost = 0, set()

    def cleaned(token: re.Match[bytes]) -> bytes:
        nonlocal depth
        word = token[0]
        depth += (word in (b"{", b"<")) - (word in (b"}", b">"))
        if depth > DEEPEST_NESTING:
            raise _NotANetError(f"has messages nested more than {DEEPEST_NESTING} deep")
        if depth == 0:
            outermost.add(word)
        # A comment may be in any encoding. The other name is from before Caffe2 renamed the field.
        return b"" if word.startswith(b"#") else b"device_id" if word == b"cuda_gpu_id" else word

    content = _TOKENS.sub(cleaned, content)
    if outermost & {b"layer", b"layers", b"ir_version"}:
        raise _NotANetError(f"is {_ONNX if b'ir_version' in outermost else _CAFFE}")
    try:
        return text_format.Parse(content.decode(), caffe2_pb2.NetDef())
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise _NotANetError(f"is not UTF-8 at line {line}; save it as UTF-8") from error
    except (text_format.ParseError, ValueError) as error:
        cause = "is cut short, or lacks a closing brace" if depth > 0 else "is not a NetDef in text format"
        raise _NotANetError(f"{cause} ({str(error)[:200]})") from error


def _fields_of(content: bytes) -> list[Any]:
    """Without a schema."""
    fields = UnknownFieldSet(empty_pb2.Empty.FromString(content))
    return [fields[position] for position in range(len(fields))]


def _parse_binary(content: bytes) -> caffe2_pb2.NetDef:
    if content.startswith(b"\x08"):  # A number in field 1, where a net has its name.
        raise _NotANetError(f"is {_ONNX}")
    try:
        fields = _fields_of(content)
    except DecodeError as error:
        raise _NotANetError("is cut short or damaged, or is not a protobuf file") from error
    try:
        # Caffe 1 has its layers in field 100. Older files have them in field 2, with a number for a type in field 5.
        first = next((each.data for each in fields if (each.field_number, each.wire_type) == (2, _BYTES)), b"")
        is_old = any((each.field_number, each.wire_type) == (5, _VARINT) for each in _fields_of(first))
        if is_old or any(each.field_number == 100 for each in fields):
            raise _NotANetError(f"is {_CAFFE}")
        net = caffe2_pb2.NetDef.FromString(content)
    except (DecodeError, UnicodeDecodeError) as error:
        raise _NotANetError(f"is damaged, is not a NetDef, or is nested more than {DEEPEST_NESTING} deep") from error
    if not all(op.type for op in net.op) or _has_broken_names(net):
        raise _NotANetError("has a name that is not UTF-8, or an operator with no type: it is damaged, or not a NetDef")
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
