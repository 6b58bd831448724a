"""Stochastic gradient descent."""

from typing import Any

import numpy as np

from c2dropout import core
from c2dropout.core import BlobReference, GradientSlice, Net
from c2dropout.model_helper import ModelHelper
from c2dropout.optimizer.base import Optimizer, add_updates
from c2dropout.parameter_info import ParameterInfo
from c2dropout.proto import caffe2_pb2


class SgdOptimizer(Optimizer):
    """SGD with Caffe2's update rule, whose momentum is Nesterov's by default. Other keywords go to the `policy`."""

    def __init__(
        self,
        base_learning_rate: float = 0.01,
        policy: str = "fixed",
        momentum: float = 0.0,
        nesterov: bool = True,
        sparse_dedup_aggregator: str | None = None,
        lars: float | None = None,
        **kwargs: Any,
    ) -> None:
        for name, value in (("the learning rate", base_learning_rate), ("momentum", momentum), ("lars", lars or 0)):
            if not value >= 0:
                raise ValueError(f"SGD: {name} must not be negative, got {value}")
        super().__init__()
        self.base_learning_rate = base_learning_rate
        self.policy = policy
        self.momentum = momentum
        self.nesterov = nesterov
        self.sparse_dedup_aggregator = sparse_dedup_aggregator
        self.lars = lars
        self.init_kwargs = kwargs

    def scale_learning_rate(self, scale: float) -> None:
        """Affects the updates that are added after this."""
        self.base_learning_rate *= scale

    def _run(self, net: Net, param_init_net: Net, param_info: ParameterInfo) -> None:
        if self.base_learning_rate == 0:
            return
        param, grad = param_info.blob, param_info.grad
        # build_lr negates the rate, for an update that adds it. The momentum operators subtract.
        signed_rate = -self.base_learning_rate if self.momentum else self.base_learning_rate
        rate, _ = self.build_lr(net, param_init_net, signed_rate, policy=self.policy, **self.init_kwargs)
        if isinstance(grad, GradientSlice):
            grad = self.dedup(net, self.sparse_dedup_aggregator, grad)
        elif self.lars is not None:
            rate = self._layer_rate(net, param_init_net, param_info, rate)

        if self.momentum:
            velocity = param_init_net.ConstantFill(param, f"{param}_momentum", value=0.0)
            self._aux_params.local.append(velocity)
            settings = {"momentum": float(self.momentum), "nesterov": self.nesterov}
            if isinstance(grad, GradientSlice):
                inputs = [grad.values, velocity, rate, param, grad.indices]
                net.SparseMomentumSGDUpdate(inputs, [self._step_blob(net, grad.values), velocity, param], **settings)
            else:
                net.MomentumSGDUpdate(
                    [grad, velocity, rate, param], [self._step_blob(net, grad), velocity, param], **settings
                )
        elif isinstance(grad, GradientSlice):
            net.ScatterWeightedSum([param, self._one(param_init_net), grad.indices, grad.values, rate], param)
        else:
            net.WeightedSum([param, self._one(param_init_net), grad, rate], param)

    def _step_blob(self, net: Net, grad: Any) -> Any:
        """Where a momentum update writes its step: over the gradient, unless another parameter has that one too."""
        return net.NextBlob(f"{grad}_step") if str(grad) in self._shared_gradients else grad

    def _one(self, param_init_net: Net) -> BlobReference:
        device = core.CurrentDeviceScope() or caffe2_pb2.DeviceOption()
        one = core.ScopedBlobReference(f"ONE_{device.device_type}_{device.device_id}{device.node_name}")
        if not param_init_net.BlobIsDefined(one):
            param_init_net.ConstantFill([], one, shape=[1], value=1.0)
        if one not in self._aux_params.shared:
            self._aux_params.shared.append(one)
        return one

    def _layer_rate(self, net: Net, param_init_net: Net, info: ParameterInfo, rate: BlobReference) -> Any:
        settings = {"weight_decay": 0.0, "trust": 1.0, "lr_max": float(np.finfo(np.float32).max)}
        constants = [
            param_init_net.ConstantFill([], self.make_unique_blob_name(name), shape=[1], value=value)
            for name, value in settings.items()
        ]
        name = self.make_unique_blob_name(f"{info}_lars")
        factor = net.Lars([info.blob, info.grad, *constants], name, offset=self.lars, lr_min=0.0)
        return net.Mul([rate, factor], self.make_unique_blob_name("local_scaled_lr"), broadcast=1)


def build_sgd(
    model: ModelHelper,
    base_learning_rate: float,
    max_gradient_norm: float | None = None,
    allow_lr_injection: bool = False,
    **kwargs: Any,
) -> SgdOptimizer:
    """Adds SGD to a model that has its gradient operators. Other keywords are SgdOptimizer's.

    `max_gradient_norm` scales a step down when the joint norm of all gradients exceeds it. `allow_lr_injection`
    multiplies the rate by the blob "lr_injection", which the caller may feed between runs.
    """
    optimizer = SgdOptimizer(base_learning_rate, **kwargs)
    add_updates(model, optimizer, max_gradient_norm, allow_lr_injection)
    return optimizer
