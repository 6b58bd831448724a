"""CNNModelHelper: a ModelHelper whose layers are methods. New code calls `brew` instead."""

from collections.abc import Callable
from typing import Any

from c2dropout import brew, core
from c2dropout.helpers.parameters import Fill
from c2dropout.model_helper import ModelHelper
from c2dropout.proto import caffe2_pb2

__all__ = ["CNNModelHelper"]

_CONVOLUTION = ("order", "use_cudnn", "cudnn_exhaustive_search", "ws_nbytes_limit")


def _layer(helper: str, *attributes: str) -> Callable[..., Any]:
    """A method that calls a brew helper. The attributes are read at each call, since subclasses change them."""

    def method(self: "CNNModelHelper", *args: Any, **kwargs: Any) -> Any:
        return getattr(brew, helper)(self, *args, **{name: getattr(self, name) for name in attributes} | kwargs)

    method.__doc__ = f"As `brew.{helper}`."
    return method


class CNNModelHelper(ModelHelper):
    """Each layer method calls a brew helper, with the model's `order` and cuDNN settings as its defaults."""

    def __init__(
        self,
        order: str = "NCHW",
        name: str | None = None,
        use_cudnn: bool = True,
        cudnn_exhaustive_search: bool = False,
        ws_nbytes_limit: int | None = None,
        init_params: bool = True,
        skip_sparse_optim: bool = False,
        param_model: ModelHelper | None = None,
    ) -> None:
        if order not in ("NCHW", "NHWC"):
            raise ValueError(f'CNNModelHelper: order must be "NCHW" or "NHWC", got {order!r}')
        self.order, self.use_cudnn = order, use_cudnn
        self.cudnn_exhaustive_search, self.ws_nbytes_limit = cudnn_exhaustive_search, ws_nbytes_limit
        defaults = {each: getattr(self, each) for each in _CONVOLUTION if getattr(self, each) is not None}
        super().__init__(name or "CNN", init_params, True, skip_sparse_optim, param_model, defaults)

    Conv = _layer("conv", *_CONVOLUTION)
    ConvNd = _layer("conv_nd", *_CONVOLUTION)
    ConvTranspose = _layer("conv_transpose", *_CONVOLUTION)
    GroupConv = _layer("group_conv", *_CONVOLUTION)
    FC = _layer("fc")
    Dropout = _layer("dropout", "order", "use_cudnn")
    LRN = _layer("lrn", "order", "use_cudnn")
    SpatialBN = _layer("spatial_bn", "order")
    SpatialGN = _layer("spatial_gn", "order")
    InstanceNorm = _layer("instance_norm", "order")
    MaxPool = _layer("max_pool", "order", "use_cudnn")
    AveragePool = _layer("average_pool", "order", "use_cudnn")
    Relu = _layer("relu", "order", "use_cudnn")
    PRelu = _layer("prelu", "order")
    Softmax = _layer("softmax", "use_cudnn")
    Concat = _layer("concat", "order")
    DepthConcat = Concat
    Sum = _layer("sum")
    Transpose = _layer("transpose", "use_cudnn")
    Iter = _layer("iter")
    Accuracy = _layer("accuracy")
    AddWeightDecay = _layer("add_weight_decay")

    @property
    def XavierInit(self) -> Fill:
        return "XavierFill", {}

    @property
    def MSRAInit(self) -> Fill:
        return "MSRAFill", {}

    @property
    def ZeroInit(self) -> Fill:
        return "ConstantFill", {}

    def ConstantInit(self, value: float) -> Fill:
        """A `weight_init` or `bias_init` that fills with `value`."""
        return "ConstantFill", {"value": value}

    @property
    def CPU(self) -> caffe2_pb2.DeviceOption:
        return caffe2_pb2.DeviceOption(device_type=caffe2_pb2.CPU)

    @property
    def GPU(self) -> caffe2_pb2.DeviceOption:
        return core.DeviceOption(caffe2_pb2.CUDA)
