"""Caffe2's protobuf messages."""

from typing import Any

from google.protobuf.message import DecodeError, EncodeError, Message

from c2dropout.proto import caffe2_pb2
from c2dropout.proto.net_files import LARGEST_FILE, parse_net, read_net

__all__ = ["caffe2_pb2", "read_net"]


def is_message(value: object, kind: Any) -> bool:
    """Whether `value` is this kind of message, from any copy of caffe2.proto."""
    return isinstance(value, Message) and value.DESCRIPTOR.full_name == kind.DESCRIPTOR.full_name


def as_message(value: Any, kind: Any) -> Any:
    """`value` itself if it is our message of this kind; else one parsed from it, or from a foreign message's bytes."""
    if isinstance(value, kind):
        return value
    if is_message(value, kind):
        return kind.FromString(value.SerializeToString())
    if isinstance(value, bytes) and kind is caffe2_pb2.NetDef:
        net = parse_net(value, subject := f"what was given as a net ({len(value)} bytes)")
        if not net.ListFields():
            raise ValueError(f"{subject} is empty")
        return net
    if isinstance(value, bytes):
        try:
            return kind.FromString(value)
        except (DecodeError, UnicodeDecodeError, RecursionError) as error:  # The pure-Python parser raises all three.
            raise ValueError(f"these {len(value)} bytes are not a serialized {kind.__name__}") from error
    raise TypeError(f"expected a {kind.__name__}, got {type(value).__name__}")


def to_bytes(message: Message, subject: str) -> bytes:
    """Some versions of protobuf would write a message that none of the compiled parsers can read."""
    too_large = ValueError(f"{subject} needs more than {LARGEST_FILE} bytes, which is protobuf's limit for a message")
    try:
        content = message.SerializeToString()
    except EncodeError as error:
        if not message.IsInitialized():
            raise
        raise too_large from error
    if len(content) > LARGEST_FILE:
        raise too_large
    return content


def copy_of(message: Any) -> Any:
    duplicate = type(message)()
    duplicate.CopyFrom(message)
    return duplicate
