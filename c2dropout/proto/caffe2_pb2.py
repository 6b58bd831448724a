"""The messages of caffe2.proto, in a private pool, so that they cannot clash with another copy of that file."""

from importlib import resources
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from google.protobuf.internal.enum_type_wrapper import EnumTypeWrapper

_POOL = descriptor_pool.DescriptorPool()
_COMPILED = descriptor_pb2.FileDescriptorSet.FromString((resources.files(__package__) / "caffe2.binpb").read_bytes())
DESCRIPTOR = _POOL.AddSerializedFile(_COMPILED.file[0].SerializeToString())


def _reduce(message: Any) -> tuple[Any, ...]:
    # Protobuf's own looks a nested message up in the default pool.
    return type(message), (), message.__getstate__()


def _message(name: str) -> Any:
    """The class for a message, named so that pickle finds it here."""
    descriptor = _POOL.FindMessageTypeByName(f"caffe2.{name}")
    made = message_factory.GetMessageClass(descriptor)
    made.__module__, made.__qualname__ = __name__, name
    made.__reduce__ = _reduce  # type: ignore[method-assign,assignment]
    for nested in descriptor.nested_types:
        setattr(made, nested.name, _message(f"{name}.{nested.name}"))
    return made


NetDef: Any = _message("NetDef")
OperatorDef: Any = _message("OperatorDef")
Argument: Any = _message("Argument")
DeviceOption: Any = _message("DeviceOption")
TensorProto: Any = _message("TensorProto")
TensorProtos: Any = _message("TensorProtos")
BlobProto: Any = _message("BlobProto")
DBReaderProto: Any = _message("DBReaderProto")
MetaNetDef: Any = _message("MetaNetDef")
PlanDef: Any = _message("PlanDef")
ExecutionStep: Any = _message("ExecutionStep")
globals().update({name: _message(name) for name in DESCRIPTOR.message_types_by_name if name not in globals()})

DeviceTypeProto = EnumTypeWrapper(DESCRIPTOR.enum_types_by_name["DeviceTypeProto"])
CPU: int = DeviceTypeProto.Value("PROTO_CPU")
CUDA: int = DeviceTypeProto.Value("PROTO_CUDA")
globals().update(DeviceTypeProto.items())
globals().update({name.removeprefix("PROTO_"): number for name, number in DeviceTypeProto.items()})

_DEVICE_NAMES = [name for full, _ in DeviceTypeProto.items() for name in (full, full.removeprefix("PROTO_"))]
__all__ = ["DESCRIPTOR", "DeviceTypeProto", *DESCRIPTOR.message_types_by_name, *_DEVICE_NAMES]  # noqa: PLE0604
