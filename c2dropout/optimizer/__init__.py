"""Adds the operators that update a model's parameters from their gradients."""

from c2dropout.optimizer.adagrad import AdagradOptimizer, build_adagrad
from c2dropout.optimizer.adam import AdamOptimizer, build_adam
from c2dropout.optimizer.base import Optimizer
from c2dropout.optimizer.rms_prop import RmsPropOptimizer, build_rms_prop
from c2dropout.optimizer.sgd import MultiPrecisionSgdOptimizer, SgdOptimizer, build_multi_precision_sgd, build_sgd
from c2dropout.optimizer.updates import get_lr_injection, set_lr_injection
from c2dropout.optimizer.weight_decay import WeightDecayBuilder, add_weight_decay

__all__ = [
    "AdagradOptimizer", "AdamOptimizer", "MultiPrecisionSgdOptimizer", "Optimizer", "RmsPropOptimizer", "SgdOptimizer",
    "WeightDecayBuilder", "add_weight_decay", "build_adagrad", "build_adam", "build_multi_precision_sgd",
    "build_rms_prop", "build_sgd", "get_lr_injection", "set_lr_injection",
]  # fmt: skip
