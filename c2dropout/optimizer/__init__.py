"""Adds the operators that update a model's parameters from their gradients."""

from c2dropout.optimizer.adagrad import AdagradOptimizer, build_adagrad
from c2dropout.optimizer.adam import AdamOptimizer, build_adam
from c2dropout.optimizer.base import AuxOptimizerParams, Optimizer, reset_optimizer_instance_count
from c2dropout.optimizer.rarer import (
    AdadeltaOptimizer,
    DecayAdagradOptimizer,
    FtrlOptimizer,
    GFtrlOptimizer,
    StormOptimizer,
    WngradOptimizer,
    YellowFinOptimizer,
    build_adadelta,
    build_decay_adagrad,
    build_ftrl,
    build_gftrl,
    build_storm,
    build_wngrad,
    build_yellowfin,
)
from c2dropout.optimizer.rms_prop import RmsPropOptimizer, build_rms_prop
from c2dropout.optimizer.sgd import (
    MultiPrecisionSgdOptimizer,
    SgdOptimizer,
    build_fp16_sgd,
    build_multi_precision_sgd,
    build_sgd,
)
from c2dropout.optimizer.updates import add_updates, blob_devices, get_lr_injection, get_param_device, set_lr_injection
from c2dropout.optimizer.weight_decay import WeightDecayBuilder, add_weight_decay

__all__ = [
    "AdadeltaOptimizer", "AdagradOptimizer", "AdamOptimizer", "AuxOptimizerParams", "DecayAdagradOptimizer",
    "FtrlOptimizer", "GFtrlOptimizer", "MultiPrecisionSgdOptimizer", "Optimizer", "RmsPropOptimizer", "SgdOptimizer",
    "StormOptimizer", "WeightDecayBuilder", "WngradOptimizer", "YellowFinOptimizer", "add_weight_decay",
    "build_adadelta", "build_adagrad", "build_adam", "build_decay_adagrad", "build_fp16_sgd", "build_ftrl",
    "build_gftrl", "build_multi_precision_sgd", "build_rms_prop", "build_sgd", "build_storm", "build_wngrad",
    "build_yellowfin", "get_lr_injection", "get_param_device", "reset_optimizer_instance_count", "set_lr_injection",
]  # fmt: skip

# Scripts with optimizers of their own use these private names of Caffe2's.
_get_param_to_device, _optimizer_instance_count = blob_devices, Optimizer._instance_counts
_build = add_updates
