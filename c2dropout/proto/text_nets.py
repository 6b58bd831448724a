"""Parses a net in protobuf's text format, in memory that is proportional to the text."""

import contextlib
import io
import json
import re
from collections.abc import Iterable, Iterator

from google.protobuf import text_format

from c2dropout.proto import caffe2_pb2

DEEPEST_NESTING = 100  # Protobuf's limit for binary messages, which text gets too.
ONNX, CAFFE = "an ONNX model, and not a Caffe2 net", "a Caffe 1 model; translate it to Caffe2 first"

_FOREIGN_FIELDS = {"ir_version": ONNX, "layer": CAFFE, "layers": CAFFE}
_NOTABLE = re.compile(rf"""["'#{{}}<>\x1a]|\s{{64,}}|\b(?:cuda_gpu_id|{"|".join(_FOREIGN_FIELDS)})\b""")
# A piece ends before a backslash or far after one, and so never within an escape.
_STRING_PIECES = {quote: re.compile(rf"(?:(?:\\.|[^{quote}\\\n])[^{quote}\\\n]{{0,255}}){{1,256}}") for quote in "\"'"}
_UNDECODED = re.compile("[\udc80-\udcff]")


class NotANetError(Exception):
    """Its message follows the file's name."""


def as_text(content: bytes, errors: str) -> io.TextIOWrapper:
    """UTF-8, UTF-16 or UTF-32, with or without a byte order mark, and with any line ends."""
    return io.TextIOWrapper(io.BytesIO(content), json.detect_encoding(content), errors)


def parse_text(content: bytes) -> caffe2_pb2.NetDef:
    text = as_text(content, "surrogateescape")  # A comment may be in any encoding.
    lines = _Lines(text)
    try:
        return text_format.ParseLines(lines, caffe2_pb2.NetDef())  # type: ignore[attr-defined]  # The stubs lack it.
    except UnicodeDecodeError as error:
        raise NotANetError(f"starts as {text.encoding.upper()} text, but is cut short or damaged") from error
    except (text_format.ParseError, ValueError) as error:
        report = (str(error) if len(lines.latest) < 100 else str(error).replace(f"'{lines.latest}': ", ""))[:240]
        cause = "is cut short, or lacks a closing brace" if lines.end_unclosed() else "is not a NetDef in text format"
        raise NotANetError(f"{cause} ({report})") from None


class _Lines:
    """The lines as protobuf's parser should get them.

    Its patterns take hundreds of bytes for each escape in a string, and for each blank in a run. So a long string
    becomes adjacent short ones, which it joins, and a long run of blanks becomes one.
    """

    def __init__(self, lines: Iterable[str]) -> None:
        self.latest = ""
        """The line that the parser quotes before the cause of an error."""
        self._depth = 0
        self._rest = (self._prepared(number, line) for number, line in enumerate(lines, 1))

    def __iter__(self) -> Iterator[str]:
        return self._rest

    def end_unclosed(self) -> bool:
        """Goes through the lines that are left."""
        with contextlib.suppress(UnicodeDecodeError):
            for _ in self._rest:
                pass
        return self._depth > 0

    def _prepared(self, number: int, line: str) -> str:
        result, position, end = io.StringIO(), 0, len(line) - line.endswith("\n")
        while found := _NOTABLE.search(line, position, end):
            result.write(line[position : found.start()])
            token, position = found[0], found.end()
            if token == "#":
                position = end
            elif token in _STRING_PIECES:
                position = _copy_string(line, position, token, result)
            else:
                result.write(self._translated(token))
        result.write(line[position:end])
        prepared = self.latest = result.getvalue()
        if not prepared.isascii() and _UNDECODED.search(prepared):
            raise NotANetError(f"is not UTF-8 at line {number}; save it as UTF-8")
        return prepared

    def _translated(self, token: str) -> str:
        if token in _FOREIGN_FIELDS and self._depth == 0:
            raise NotANetError(f"is {_FOREIGN_FIELDS[token]}")
        self._depth += (token in ("{", "<")) - (token in ("}", ">"))
        if self._depth > DEEPEST_NESTING:
            raise NotANetError(f"has messages nested more than {DEEPEST_NESTING} deep")
        if token == "cuda_gpu_id":  # From before Caffe2 renamed the field.
            return "device_id"
        return " " if token.isspace() or token == "\x1a" else token  # Windows' `copy` ends a file with \x1a.


def _copy_string(line: str, position: int, quote: str, result: io.StringIO) -> int:
    """Copies the string whose opening quote lies just before `position`, and returns the position after it."""
    result.write(quote)
    start = position
    while piece := _STRING_PIECES[quote].match(line, position):
        result.write(piece[0] if position == start else f"{quote} {quote}{piece[0]}")
        position = piece.end()
    if not line.startswith(quote, position):
        return position
    result.write(quote)
    return position + 1
