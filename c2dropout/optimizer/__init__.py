"""Adds the operators that update a model's parameters from their gradients."""

from c2dropout.optimizer.base import Optimizer
from c2dropout.optimizer.sgd import SgdOptimizer, build_sgd

__all__ = ["Optimizer", "SgdOptimizer", "build_sgd"]
