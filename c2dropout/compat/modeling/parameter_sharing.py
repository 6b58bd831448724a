"""Lets layers in different name scopes use the same parameters."""

import contextlib
from collections.abc import Mapping
from types import SimpleNamespace

from c2dropout import core
from c2dropout.parameter_info import parameter_name, parameter_rules

__all__ = ["ParameterSharing", "parameter_sharing_context"]

parameter_sharing_context = SimpleNamespace(get_parameter_name=parameter_name)
"""`get_parameter_name(name)` is the full name that a new parameter would get."""


def ParameterSharing(shared_scopes: Mapping[str, str]) -> contextlib.AbstractContextManager[None]:
    """Within the block, parameters of each key's scope are those of its value's. Both lie within the current scope."""

    def whole(scope: str) -> str:
        return core.CurrentNameScope() + (scope and scope.removesuffix("/") + "/")

    return parameter_rules(shared={whole(key): whole(value) for key, value in shared_scopes.items()})
