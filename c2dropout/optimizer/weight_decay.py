"""L2 regularisation, as a term in the gradients of a model's weights."""

from c2dropout import core
from c2dropout.core import BlobReference, Net
from c2dropout.helpers.train import shared_gradients, warn_if_updated
from c2dropout.model_helper import ModelHelper
from c2dropout.optimizer.base import Optimizer, device_suffix
from c2dropout.optimizer.updates import devices_of, of_current_replica
from c2dropout.parameter_info import ParameterInfo


class WeightDecayBuilder(Optimizer):
    """Adds `weight_decay` times a parameter to its gradient."""

    def __init__(self, weight_decay: float) -> None:
        super().__init__()
        self._check_not_negative(weight_decay=weight_decay)
        self.weight_decay = weight_decay
        self._factors: dict[tuple[Net, str], BlobReference] = {}

    def _run(self, net: Net, param_init_net: Net, param_info: ParameterInfo) -> None:
        param_info.grad = self._add_parameter(net, param_init_net, param_info, self._factor(param_init_net))

    def _factor(self, param_init_net: Net) -> BlobReference:
        usual = core.ScopedBlobReference(f"wd_{device_suffix()}")
        key = (param_init_net, str(usual))
        if key not in self._factors:
            # Another builder's factor may have the usual name, and a different value.
            name = self.make_unique_blob_name("wd") if param_init_net.BlobIsDefined(usual) else usual
            self._factors[key] = param_init_net.ConstantFill([], name, shape=[1], value=float(self.weight_decay))
        return self._factors[key]


def add_weight_decay(model: ModelHelper, weight_decay: float) -> None:
    """Adds `weight_decay` times each of `model.weights` to its gradient. Call it after AddGradientOperators.

    Raises:
        ValueError: `weight_decay` is negative, or a weight's gradient is sparse.
    """
    model.Validate()
    builder, infos = WeightDecayBuilder(weight_decay), model.GetOptimizationParamInfo()
    builder._shared_gradients = shared_gradients(info.grad for info in infos)
    weights = set(map(str, model.weights))
    infos = [info for info in of_current_replica(model, infos) if info.name in weights]
    if weight_decay:
        warn_if_updated(model, [info.blob for info in infos])
    for info, device in zip(infos, devices_of(model, infos), strict=True):
        with core.DeviceScope(device):
            builder(model.net, model.param_init_net, info)
        assert info.grad is not None
        model.param_to_grad[info.blob] = info.grad
