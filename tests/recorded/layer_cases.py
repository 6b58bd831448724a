"""Cases of convolutions, pools and the other image layers. The rules of cases.py hold here too."""

import numpy as np

from caffe2.proto import caffe2_pb2
from caffe2.python import brew, core, model_helper, workspace
from caffe2.python.helpers.conv import conv as bare_conv
from caffe2.python.helpers.pooling import max_pool as bare_max_pool
from caffe2.python.modeling.initializers import Initializer

from .cases import fetch, listing, values

NUMBERS, STRUCTURES, OPERATORS = {}, {}, {}


def layer(name, kind, inputs, outputs=("y",), backward=True, **arguments):
    """Its outputs, and the gradients of its inputs for a random gradient of the first output."""
    feeds = {f"in{position}": value for position, value in enumerate(inputs)}

    def build():
        net = core.Net("layer")
        getattr(net, kind)(list(feeds), list(outputs), **arguments)
        return net, net.AddGradientOperators({"y": net.AddExternalInput("slope")}) if backward else {}

    def run():
        for blob, value in feeds.items():
            workspace.FeedBlob(blob, value)
        workspace.RunOperatorOnce(core.CreateOperator(kind, list(feeds), list(outputs), **arguments))
        workspace.FeedBlob("slope", values(*workspace.FetchBlob("y").shape, seed=9))
        net, gradients = build()
        workspace.RunNetOnce(net)
        return {str(blob): fetch(blob) for blob in [*outputs, *(gradients[x] for x in feeds if x in gradients)]}

    NUMBERS[name], OPERATORS[name] = run, (build, feeds)


def in_both_orders(name, kind, inputs, *more, **arguments):
    layer(name, kind, inputs, *more, **arguments)
    moved = [np.ascontiguousarray(np.moveaxis(value, 1, -1)) if value.ndim > 2 else value for value in inputs]
    layer(name + "_nhwc", kind, moved, *more, order="NHWC", **arguments)


LINE, IMAGE, CLIP = values(2, 2, 6), values(1, 2, 5, 6), values(1, 2, 3, 4, 3)
FILTERS, BIAS = values(2, 2, 3, 3), values(2)
SIDES = {"pad_t": 0, "pad_l": 1, "pad_b": 2, "pad_r": 0}

in_both_orders("conv", "Conv", [IMAGE, FILTERS, BIAS], kernel=3, stride=2, pad=1)
in_both_orders("conv_groups", "Conv", [IMAGE, values(4, 1, 3, 2)], kernel_h=3, kernel_w=2, stride=2, group=2, **SIDES)
in_both_orders("conv_1d", "Conv1D", [LINE, values(3, 2, 2), values(3)], kernels=[2], strides=[2], pads=[0, 1])
SOLID = [CLIP, values(2, 2, 2, 3, 2), BIAS]
layer("conv_3d", "Conv3D", SOLID, kernels=[2, 3, 2], pads=[0, 1, 0, 1, 0, 0])
# In 3-D and NHWC, the original's gradient of the input disagrees with its own in NCHW.
in_both_orders("conv_3d_first", "Conv", SOLID, kernels=[2, 3, 2], strides=[1, 2, 1], no_gradient_to_input=1)
layer("conv_dilated", "Conv2D", [IMAGE, FILTERS], kernel=3, dilation_h=2, dilation_w=1, stride_h=1, stride_w=2)
layer("conv_first", "Conv", [IMAGE, FILTERS, BIAS], kernel=3, no_gradient_to_input=1)
layer("conv_first_no_bias", "Conv", [IMAGE, FILTERS], kernel=3, no_gradient_to_input=1)
for _legacy in (1, 2, 3):
    layer(f"conv_legacy_{_legacy}", "Conv", [IMAGE, FILTERS], kernel=3, stride=2, legacy_pad=_legacy)
layer("conv_same_skipping", "Conv", [IMAGE, values(2, 2, 1, 1)], kernel=1, stride=3, legacy_pad=2)
in_both_orders("transposed", "ConvTranspose", [values(1, 2, 2, 3), FILTERS, BIAS], kernel=3, stride=2, pad=1, adj=1)
layer("transposed_uneven", "ConvTranspose", [values(1, 2, 2, 3), FILTERS], kernel=3, stride=2, pads=[0, 1, 2, 0])
in_both_orders("transposed_groups", "ConvTranspose", [values(1, 2, 2, 3), FILTERS, values(4)], kernel=3, group=2)

for _kind in ("MaxPool", "AveragePool"):
    in_both_orders(_kind, _kind, [IMAGE], kernel=3, stride=2, pad=1)
    in_both_orders(_kind + "_uneven", _kind + "2D", [IMAGE], kernel=3, stride=2, **SIDES)
    in_both_orders(_kind + "_global", _kind, [IMAGE], kernel=0, global_pooling=1)
    in_both_orders(_kind + "_1d", _kind + "1D", [LINE], kernels=[3], strides=[2], pads=[2, 1])
    in_both_orders(_kind + "_3d", _kind + "3D", [CLIP], kernels=[2, 3, 2], strides=[1, 2, 2], pads=[0, 1, 1, 0, 1, 1])
    layer(_kind + "_caffe", _kind, [IMAGE], kernel=3, stride=2, legacy_pad=3)
    layer(_kind + "_caffe_padded", _kind, [IMAGE], kernel=2, stride=2, pad=1, legacy_pad=3)
    layer(_kind + "_same", _kind, [IMAGE], kernel=3, stride=2, legacy_pad=2)
    layer(_kind + "_pad_beside_sides", _kind, [IMAGE], kernel=3, stride=2, pad=1, **SIDES)
    layer(_kind + "_lists_win", _kind, [IMAGE], kernel=2, kernels=[3, 4], pad=1, pads=[0, 0, 0, 0])
layer("AveragePool_counting_pads", "AveragePool", [IMAGE], kernel=3, stride=2, pad=1, count_include_pad=1)
layer("AveragePool_counting_caffe", "AveragePool", [IMAGE], kernel=3, stride=2, legacy_pad=3, count_include_pad=1)
layer("MaxPool_ties", "MaxPool", [IMAGE.round()], kernel=3, stride=2, pad=1)
layer("MaxPool_global_ties", "MaxPool", [IMAGE.round()], global_pooling=1)

DEEP = values(2, 4, 1, 3)
in_both_orders("lrn", "LRN", [3 * DEEP], ("y", "scale"), size=3, alpha=0.5, beta=0.75, bias=2.0)
layer("lrn_wide", "LRN", [3 * DEEP], size=11, alpha=2.0, beta=0.4)
STATE = [values(4), values(4, seed=1), values(4, seed=2), values(4, seed=3, low=0.2)]
TRAINED = "y", "in3", "in4", "mean", "spread"
in_both_orders("bn", "SpatialBN", [DEEP, *STATE], TRAINED, is_test=0, momentum=0.7, epsilon=0.01)
layer("bn_1d", "SpatialBN", [values(2, 4, 3), *STATE], TRAINED, is_test=0)
layer("bn_3d", "SpatialBN", [values(1, 4, 2, 1, 2), *STATE], TRAINED, is_test=0)
layer("bn_empty", "SpatialBN", [values(0, 4, 2, 2), *STATE], TRAINED, is_test=0)
in_both_orders("bn_test", "SpatialBN", [DEEP, *STATE], backward=False, is_test=1)
in_both_orders("affine", "AffineChannel", [DEEP, *STATE[:2]], is_learnable=1)
layer("affine_frozen", "AffineChannel", [DEEP, *STATE[:2]])
RAMP = np.linspace(-1, 1, 9, dtype=np.float32)
layer("leaky", "LeakyRelu", [RAMP])
layer("leaky_steep", "LeakyRelu", [RAMP], alpha=0.3)
layer("clip", "Clip", [RAMP], min=-0.5, max=0.6)
layer("clip_below", "Clip", [RAMP], min=0.0)
layer("elu", "Elu", [RAMP])
layer("elu_shallow", "Elu", [RAMP], alpha=0.3)
in_both_orders("prelu", "PRelu", [DEEP, values(4)])
in_both_orders("prelu_shared", "PRelu", [DEEP, values(1)])
layer("prelu_matrix", "PRelu", [RAMP.reshape(3, 3), values(3)])
layer("to_nhwc", "NCHW2NHWC", [DEEP])
layer("to_nchw", "NHWC2NCHW", [values(1, 2, 1, 3, 2)])

STRUCTURES["gradient_operators"] = lambda: {name: listing(build()[0]) for name, (build, _) in OPERATORS.items()}


class Doubling(Initializer):
    def __init__(self, operator_name, value):
        super().__init__(operator_name, value=2 * value)


def helpers(**options):
    model = model_helper.ModelHelper(name="layers", **options)
    gaussian = "GaussianFill", {"std": 0.5}

    def halve_filters(model, blob_out, inputs):
        inputs[1] = model.net.Scale(inputs[1], blob_out + "_halved", scale=0.5)

    results = [
        brew.conv(model, "x", "a", 4, 6, 3, gaussian, ("ConstantFill", {"value": 1.0}), stride=2),
        brew.conv(model, "x", "b", 4, 6, [3, 2], no_bias=True, group=2, transform_inputs=halve_filters),
        brew.conv(model, "x", None, 4, 6, 1, cudnn_exhaustive_search=True, ws_nbytes_limit=64, float16_compute=True),
        bare_conv(model, "x", "c", 4, 6, 1),
        brew.conv_nd(model, "x", "d", 4, 6, [3, 2, 1], order="NCHW"),
        brew.group_conv(model, "x", "e", 4, 6, 3, group=2),
        brew.conv_transpose(model, "x", "f", 4, 6, 3, gaussian, stride=2),
        brew.max_pool(model, "x", "g", kernel=2),
        bare_max_pool(model, "x", "h", kernel=2),
        brew.average_pool(model, "x", "i", global_pooling=True),
        brew.lrn(model, "x", "j", size=3),
        brew.lrn(model, "x", core.ScopedBlobReference("k"), size=3),
        brew.spatial_bn(model, "x", "l", 4, 2.0, 0.5, is_test=False),
        brew.spatial_bn(model, "x", "m", 4, is_test=True, ScaleInitializer=Doubling),
    ]
    lists = results, model.params, model.weights, model.biases, model.GetComputedParams()
    names = [[str(blob).replace(model.net.Name() + "/", "NET/") for blob in blobs] for blobs in lists]
    fills = [line.replace(model.net.Name() + "/", "NET/") for line in listing(model.param_init_net)]
    return [fills, listing(model.net), names]


def helpers_on_a_gpu():
    with core.NameScope("gpu_0"), core.DeviceScope(core.DeviceOption(caffe2_pb2.CUDA)):
        return helpers()


STRUCTURES["helpers"] = helpers
STRUCTURES["helpers_on_a_gpu"] = helpers_on_a_gpu
STRUCTURES["helpers_nhwc"] = lambda: helpers(arg_scope={"order": "NHWC", "use_cudnn": False})
STRUCTURES["helpers_without_init"] = lambda: helpers(init_params=False)
