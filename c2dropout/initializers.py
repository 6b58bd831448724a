"""How a parameter gets its first value."""

from collections.abc import Mapping, Sequence
from typing import Any

from c2dropout.core import BlobReference, Net
from c2dropout.core.building.references import BlobLike, full_name
from c2dropout.parameter_info import ParameterInfo
from c2dropout.proto import caffe2_pb2

__all__ = [
    "ExternalInitializer", "Initializer", "PseudoFP16Initializer", "ReversePseudoFP16Initializer", "pFP16Initializer",
    "update_initializer",
]  # fmt: skip


class Initializer:
    """Fills a parameter with the operator `operator_name`, which gets `kwargs` and the shape."""

    def __init__(self, operator_name: str | None = None, **kwargs: Any) -> None:
        self.operator_name = operator_name
        self.operator_kwargs = kwargs

    def update(self, operator_name: str, kwargs: Mapping[str, Any]) -> None:
        """Sets the fill of an initializer that has none yet."""
        if self.operator_name is not None:
            raise ValueError(f"this initializer uses {self.operator_name} already")
        self.operator_name, self.operator_kwargs = operator_name, dict(kwargs)

    def create_param(self, param_name: BlobLike, init_net: Net, shape: Sequence[int]) -> ParameterInfo:
        """Adds the parameter's fill to `init_net`, and describes the parameter."""
        if self.operator_name is None:
            raise ValueError(f'the initializer of "{param_name!s}" names no fill operator')
        blob = getattr(init_net, self.operator_name)([], param_name, shape=shape, **self.operator_kwargs)
        return ParameterInfo(None, blob, shape=shape)


class ExternalInitializer(Initializer):
    """For a parameter that is in the workspace already, as a test model's are after training."""

    def create_param(self, param_name: BlobLike, init_net: Net, shape: Sequence[int]) -> ParameterInfo:
        return ParameterInfo(None, BlobReference(full_name(param_name), init_net), shape=shape)


class PseudoFP16Initializer(Initializer):
    """Fills the float32 blob `<name>_fp32`, and rounds it into a float16 parameter. See `build_multi_precision_sgd`."""

    def create_param(self, param_name: BlobLike, init_net: Net, shape: Sequence[int]) -> ParameterInfo:
        param = BlobReference(full_name(param_name))
        master = super().create_param(param + "_fp32", init_net, shape).blob
        copies = {caffe2_pb2.TensorProto.FLOAT: master}
        return ParameterInfo(None, init_net.FloatToHalf(master, param), shape=shape, blob_copy=copies)


pFP16Initializer = PseudoFP16Initializer
"""The name that older scripts import."""


class ReversePseudoFP16Initializer(Initializer):
    """Fills a float32 parameter, and rounds it once into the float16 blob `<name>_fp16`."""

    def create_param(self, param_name: BlobLike, init_net: Net, shape: Sequence[int]) -> ParameterInfo:
        info = super().create_param(param_name, init_net, shape)
        info.blob_copy = {caffe2_pb2.TensorProto.FLOAT16: init_net.FloatToHalf(info.blob, info.blob + "_fp16")}
        return info


def update_initializer(
    initializer_class: type[Initializer] | None,
    operator_name_and_kwargs: tuple[str, Mapping[str, Any]] | None,
    default_operator_name_and_kwargs: tuple[str, Mapping[str, Any]],
) -> Initializer:
    """An initializer of this class for the given fill, or else for the default one."""
    fill: object = operator_name_and_kwargs or default_operator_name_and_kwargs
    match fill:
        case [str(name), Mapping() as kwargs]:
            return (initializer_class or Initializer)(name, **kwargs)
    raise TypeError(f'an init must be a fill operator and its arguments, such as ("XavierFill", {{}}), got {fill!r}')
