import collections
import itertools
import warnings
from collections.abc import Iterable
from typing import Any

from c2dropout import core
from c2dropout.core.building.references import BlobLike, Blobs
from c2dropout.helpers.keywords import keywords_of, without_inherited
from c2dropout.model_helper import ModelHelper
from c2dropout.proto import caffe2_pb2

__all__ = ["accuracy", "add_weight_decay", "iter"]


def iter(model: ModelHelper, blob_out: BlobLike, **kwargs: Any) -> Any:
    """Adds an int64 counter on the CPU, which starts at 0 and goes up by one at each run. Returns its blob."""
    kwargs.pop("device_option", None)
    host = core.DeviceOption(caffe2_pb2.CPU)
    model.param_init_net.ConstantFill(
        [], blob_out, shape=[1], value=0, dtype=caffe2_pb2.TensorProto.INT64, device_option=host, **kwargs
    )
    return model.net.Iter(blob_out, blob_out, **kwargs)


def accuracy(model: ModelHelper, blob_in: Blobs, blob_out: BlobLike, **kwargs: Any) -> Any:
    """Adds an Accuracy: the share of rows of `blob_in[0]` whose label, in `blob_in[1]`, is among the `top_k` best."""
    return model.net.Accuracy(blob_in, blob_out, **without_inherited(kwargs, keywords_of("Accuracy")))


def replica_of(model: ModelHelper, name: str) -> int | None:
    """The position of the data-parallel replica in whose scope a name lies."""
    known = vars(model)
    scopes = [f"{known.get('_device_prefix')}_{number}/" for number in known.get("_devices", ())]
    return next((position for position, scope in enumerate(scopes) if name.startswith(scope)), None)


def shared_gradients(gradients: Iterable[object]) -> set[str]:
    """The blobs that are the gradient of several parameters."""
    uses = collections.Counter(str(grad.values if isinstance(grad, core.GradientSlice) else grad) for grad in gradients)
    return {name for name, count in uses.items() if count > 1}


def warn_if_updated(model: ModelHelper, weights: Iterable[BlobLike]) -> None:
    """Warns if a term that is added to the gradients would come after the update of one of these weights."""
    after_forward = itertools.dropwhile(lambda op: not op.is_gradient_op, model.net._net.op)
    written = {name for op in after_forward for name in op.output}
    if updated := next((weight for weight in map(str, weights) if weight in written), None):
        message = f'weight decay has no effect after the update of "{updated}"; add it before the optimizer'
        warnings.warn(message, stacklevel=3)


def add_weight_decay(model: ModelHelper, weight_decay: float) -> None:
    """Adds `weight_decay` times each weight to its gradient. Biases are left alone.

    In a data-parallel replica's own scope it applies to all that replica's weights, and in the first replica's to the
    shared ones too. In any other name scope it applies only to the weights directly in that scope.

    Raises:
        ValueError: A weight has no dense gradient.
    """
    if weight_decay <= 0:
        return
    scope, init_net = core.CurrentNameScope(), model.param_init_net
    if (replica := replica_of(model, scope)) is not None and scope.count("/") == 1:
        weights = [weight for weight in model.weights if (replica_of(model, str(weight)) or 0) == replica]
    else:
        weights = [weight for weight in model.weights if not scope or weight.GetNameScope() == scope]
    warn_if_updated(model, weights)
    decay = init_net.ConstantFill([], init_net.NextScopedBlob("wd"), shape=[1], value=float(weight_decay))
    one = init_net.ConstantFill([], "ONE", shape=[1], value=1.0)
    shared = shared_gradients(model.param_to_grad.values())
    for weight in weights:
        if not isinstance(gradient := model.param_to_grad.get(weight), core.BlobReference):
            raise ValueError(f'weight decay: "{weight}" has no dense gradient; call AddGradientOperators first')
        # The inputs of a Sum have one gradient blob, and each needs its own term.
        total = model.net.NextBlob(f"{gradient}_decayed") if str(gradient) in shared else gradient
        model.param_to_grad[weight] = model.net.WeightedSum([gradient, one, weight, decay], total)
