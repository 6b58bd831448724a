"""L2 regularisation, as a term in the gradients of a model's weights."""

from c2dropout import core
from c2dropout.core import BlobReference, GradientSlice, Net
from c2dropout.model_helper import ModelHelper
from c2dropout.optimizer.base import Optimizer, device_suffix
from c2dropout.optimizer.updates import devices_of, shared_gradients
from c2dropout.parameter_info import ParameterInfo


class WeightDecayBuilder(Optimizer):
    """Adds `weight_decay` times a parameter to its gradient."""

    def __init__(self, weight_decay: float) -> None:
        super().__init__()
        self._check_not_negative(weight_decay=weight_decay)
        self.weight_decay = weight_decay
        self._factors: dict[tuple[Net, str], BlobReference] = {}

    def _run(self, net: Net, param_init_net: Net, param_info: ParameterInfo) -> None:
        grad = param_info.grad
        if isinstance(grad, GradientSlice):
            raise ValueError(f'weight decay needs a dense gradient, and that of "{param_info}" is sparse')
        total = net.NextBlob(f"{grad}_decayed") if str(grad) in self._shared_gradients else grad
        terms = [grad, self._one(param_init_net), param_info.blob, self._factor(param_init_net)]
        param_info.grad = net.WeightedSum(terms, total)

    def _factor(self, param_init_net: Net) -> BlobReference:
        usual = core.ScopedBlobReference(f"wd_{device_suffix()}")
        key = (param_init_net, str(usual))
        if key not in self._factors:
            # Another builder's factor may have the usual name, and a different value.
            name = self.make_unique_blob_name("wd") if param_init_net.BlobIsDefined(usual) else usual
            self._factors[key] = param_init_net.ConstantFill([], name, shape=[1], value=float(self.weight_decay))
        return self._factors[key]


def add_weight_decay(model: ModelHelper, weight_decay: float) -> None:
    """Decays `model.weights`, and no biases. Call it after AddGradientOperators, and before an optimizer is built."""
    model.Validate()
    builder, infos = WeightDecayBuilder(weight_decay), model.GetOptimizationParamInfo()
    builder._shared_gradients = shared_gradients(infos)
    weights = set(map(str, model.weights))
    for info, device in zip(infos, devices_of(model, infos), strict=True):
        if info.name in weights:
            with core.DeviceScope(device):
                builder(model.net, model.param_init_net, info)
            assert info.grad is not None
            model.param_to_grad[info.blob] = info.grad
