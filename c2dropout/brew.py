"""Layer helpers, with default arguments filled in.

`brew.fc(model, ...)` calls the helper of that name. An argument comes from the call, or else from the innermost
`brew.arg_scope`, or else from the model's `arg_scope`.
"""

import functools
import inspect
from typing import Any

from c2dropout.helpers import algebra as _algebra
from c2dropout.helpers import array_helpers as _array_helpers
from c2dropout.helpers import control_ops as _control_ops
from c2dropout.helpers import conv as _conv
from c2dropout.helpers import db_input as _db_input
from c2dropout.helpers import dropout as _dropout
from c2dropout.helpers import elementwise_linear as _elementwise_linear
from c2dropout.helpers import fc as _fc
from c2dropout.helpers import nonlinearity as _nonlinearity
from c2dropout.helpers import normalization as _normalization
from c2dropout.helpers import pooling as _pooling
from c2dropout.helpers import train as _train
from c2dropout.helpers.arg_scope import Helper, arg_scope, get_current_scope, inherited_keywords, inheriting, overlay
from c2dropout.helpers.keywords import check_spelling
from c2dropout.model_helper import ModelHelper

__all__ = [
    "Register", "accuracy", "add_weight_decay", "alpha_dropout", "arg_min", "arg_scope", "average_pool",
    "batch_mat_mul", "concat", "cond", "conv", "conv_nd", "conv_transpose", "db_input", "depth_concat", "drop_path",
    "dropout", "elementwise_linear", "fc", "feature_alpha_dropout", "feature_dropout", "fused_dropout", "group_conv",
    "has_helper", "instance_norm", "iter", "layer_norm", "loop", "lrn", "mat_mul", "max_pool", "prelu", "reduce_sum",
    "relu", "softmax", "spatial_bn", "spatial_gn", "sub", "sum", "tanh", "transpose",
]  # fmt: skip

_helpers: dict[str, Helper] = {}
_INITIALIZERS = ("weight_init", "bias_init", "WeightInitializer", "BiasInitializer")


def _register(helper: Helper, operator: str | None = None) -> Helper:
    """`operator` is the one that the helper's other keywords go to, if brew should check their spelling."""
    name = helper.__name__
    signature = inspect.getfullargspec(helper)
    named = {*signature.args, *signature.kwonlyargs}
    parameters = {key: each for key, each in inspect.signature(helper).parameters.items() if key in named}

    def takes(key: str) -> bool:
        # The other keywords of a built-in helper become an operator's arguments, which an initializer cannot be.
        is_for_parameters = name in __all__ and key in _INITIALIZERS
        return key in named or (signature.varkw is not None and not is_for_parameters)

    @functools.wraps(helper)
    def with_defaults(*args: Any, **kwargs: Any) -> Any:
        model = args[0] if args else kwargs.get("model")
        if not isinstance(model, ModelHelper):
            raise TypeError(f"brew.{name} takes a ModelHelper first, got {type(model).__name__}")
        from_model = {key: value for key, value in model.arg_scope.items() if takes(key)}
        scopes = get_current_scope()
        positional = dict(zip(signature.args, args, strict=False))
        called = {**positional, **kwargs}
        merged = overlay(overlay(from_model, scopes.get(name, {})), called)
        # A registered helper may pass on what it has inherited.
        own = {key: value for key, value in called.items() if key not in inherited_keywords()}
        with inheriting(merged.keys() - own.keys() - named):
            if operator:
                for_others = {key for other, scope in scopes.items() if other != name for key in scope}
                only_here = {key: value for key, value in scopes.get(name, {}).items() if key not in for_others}
                check_spelling(name, parameters, operator, only_here | own)
            keywords = {key: value for key, value in merged.items() if key not in positional or key in kwargs}
            return helper(*args, **keywords)

    _helpers[name] = with_defaults
    return with_defaults


accuracy = _register(_train.accuracy, "Accuracy")
add_weight_decay = _register(_train.add_weight_decay)
alpha_dropout = _register(_dropout.alpha_dropout)
arg_min = _register(_algebra.arg_min, "ArgMin")
average_pool = _register(_pooling.average_pool, "AveragePool")
batch_mat_mul = _register(_algebra.batch_mat_mul, "BatchMatMul")
concat = _register(_array_helpers.concat, "Concat")
cond = _register(_control_ops.cond)
conv = _register(_conv.conv, "Conv")
conv_nd = _register(_conv.conv_nd, "Conv")
conv_transpose = _register(_conv.conv_transpose, "ConvTranspose")
db_input = _register(_db_input.db_input)
depth_concat = _register(_array_helpers.depth_concat, "Concat")
drop_path = _register(_dropout.drop_path)
dropout = _register(_dropout.dropout)
elementwise_linear = _register(_elementwise_linear.elementwise_linear, "ElementwiseLinear")
fc = _register(_fc.fc, "FC")
feature_alpha_dropout = _register(_dropout.feature_alpha_dropout)
feature_dropout = _register(_dropout.feature_dropout)
fused_dropout = _register(_dropout.fused_dropout)
group_conv = _register(_conv.group_conv, "Conv")
instance_norm = _register(_normalization.instance_norm, "InstanceNorm")
iter = _register(_train.iter)
layer_norm = _register(_normalization.layer_norm)
loop = _register(_control_ops.loop)
lrn = _register(_normalization.lrn, "LRN")
mat_mul = _register(_algebra.mat_mul, "MatMul")
max_pool = _register(_pooling.max_pool, "MaxPool")
prelu = _register(_nonlinearity.prelu, "PRelu")
reduce_sum = _register(_algebra.reduce_sum, "ReduceSum")
relu = _register(_nonlinearity.relu)
softmax = _register(_normalization.softmax, "Softmax")
spatial_bn = _register(_normalization.spatial_bn, "SpatialBN")
spatial_gn = _register(_normalization.spatial_gn, "GroupNorm")
sub = _register(_algebra.sub, "Sub")
sum = _register(_algebra.sum)
tanh = _register(_nonlinearity.tanh)
transpose = _register(_algebra.transpose, "Transpose")


def Register(helper: Helper) -> Helper:
    """Makes a function that takes a ModelHelper first available as `brew.<its name>`. It may be a decorator."""
    if helper.__name__ in _helpers or helper.__name__ in __all__:
        raise AttributeError(f"brew has a {helper.__name__} already; give the helper another name")
    return _register(helper)


def has_helper(helper_or_helper_name: Helper | str) -> bool:
    """Whether brew has a helper of this name, or of this function's name."""
    return getattr(helper_or_helper_name, "__name__", helper_or_helper_name) in _helpers


def __getattr__(name: str) -> Helper:
    if name not in _helpers:
        raise AttributeError(f"brew has no helper {name}; it has {', '.join(sorted(_helpers))}")
    return _helpers[name]
