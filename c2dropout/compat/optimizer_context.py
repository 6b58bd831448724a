"""Chooses an optimizer for some parameters, as they are made."""

import contextlib
from collections.abc import Mapping

from c2dropout.optimizer import Optimizer
from c2dropout.parameter_info import parameter_rules

__all__ = ["UseOptimizer"]


def UseOptimizer(optimizers: Optimizer | Mapping[str, Optimizer]) -> contextlib.AbstractContextManager[None]:
    """Gives the parameters that are made in the block an optimizer, which `build_*` then uses in place of its own.

    A mapping has one for each tag, such as "WEIGHT" or "BIAS", and for other parameters under "DEFAULT".
    """
    return parameter_rules(optimizers=optimizers if isinstance(optimizers, Mapping) else {"DEFAULT": optimizers})
