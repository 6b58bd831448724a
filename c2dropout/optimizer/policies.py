"""The keywords that an optimizer passes on to its learning rate's policy."""

import inspect
from collections.abc import Mapping
from typing import Any

from c2dropout.core import registry
from c2dropout.core.building.definitions import OPERATOR_KEYWORDS
from c2dropout.core.errors import misspelt
from c2dropout.core.schema import HELPER_ARGUMENTS

_BUILDERS_KEYWORDS = ("max_gradient_norm", "allow_lr_injection")


class _DefaultPolicy(str):
    """A default that can be told from the same name in a call."""


FIXED: str = _DefaultPolicy("fixed")


def check_policy_keywords(optimizer: type, policy: str, keywords: Mapping[str, Any]) -> None:
    """Refuses those that nothing would read. One that is 0 or None turns off what is absent anyway, and is accepted."""
    of_policies = registry.entry("LearningRate").schema.arguments
    own = [*inspect.signature(optimizer).parameters, *_BUILDERS_KEYWORDS]
    for key, value in keywords.items():
        if value is None or key in OPERATOR_KEYWORDS or key in HELPER_ARGUMENTS:
            continue
        if key in of_policies or key.startswith("sub_policy_"):
            # A stepsize does nothing without a gamma, under any policy that could have been meant.
            if isinstance(policy, _DefaultPolicy) and key != "stepsize" and (key, value) != ("gamma", 1):
                raise TypeError(
                    f"{optimizer.__name__}: {key} belongs to a learning rate policy, and none is named; "
                    'pass one, such as policy="step", or policy="fixed" for a constant rate'
                )
        elif key in _BUILDERS_KEYWORDS:
            if value:
                raise TypeError(f"{optimizer.__name__} has no argument {key}; the build_* functions take it")
        elif meant := misspelt(key, [*own, *of_policies], ()):
            raise TypeError(f"{optimizer.__name__} has no argument {key}; did you mean {meant}?")
        elif not (isinstance(value, int | float) and value == 0):
            raise TypeError(f"{optimizer.__name__} has no argument {key}, and nor has any learning rate policy")
