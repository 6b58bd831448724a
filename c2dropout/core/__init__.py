"""Builds nets, generates their gradients, and registers operators."""

from typing import TYPE_CHECKING

from c2dropout.core import scope
from c2dropout.core.arguments import Arguments
from c2dropout.core.autodiff.backward import IR, GradientRegistry
from c2dropout.core.autodiff.gradient import Gradient
from c2dropout.core.building.definitions import CreateOperator
from c2dropout.core.building.net import Net
from c2dropout.core.building.plans import ExecutionStep, Plan, execution_step
from c2dropout.core.building.python_functions import CreatePythonOperator
from c2dropout.core.building.references import BlobReference, GradientSlice, ScopedBlobReference, ScopedName
from c2dropout.core.building.versions import get_op_ids_in_path, get_output_producers, get_ssa, get_undefined_blobs
from c2dropout.core.datatypes import DataType
from c2dropout.core.devices import DeviceOption, GlobalInit, IsGPUDeviceType, device_option_equal
from c2dropout.core.errors import OperatorError
from c2dropout.core.passes.fusion import fuse_dropout
from c2dropout.core.registry import (
    IsOperator,
    IsOperatorWithEngine,
    SetEnginePref,
    SetGlobalEnginePref,
    SetOpEnginePref,
    SetPerOpEnginePref,
    operator_types,
    register_engine,
    register_gradient,
    register_operator,
    stops_gradient,
)
from c2dropout.core.registry import Run as Run
from c2dropout.core.runtime.blobs import Output
from c2dropout.core.runtime.operator import Operator
from c2dropout.core.scope import CurrentDeviceScope, CurrentNameScope, DeviceScope, NameScope
from c2dropout.files import handles as C

__all__ = [
    "IR", "Arguments", "BlobReference", "C", "CreateOperator", "CreatePythonOperator", "CurrentDeviceScope",
    "CurrentNameScope", "DataType", "DeviceOption", "DeviceScope", "ExecutionStep", "GlobalInit", "Gradient",
    "GradientRegistry", "GradientSlice", "IsGPUDeviceType", "IsOperator", "IsOperatorWithEngine", "NameScope", "Net",
    "Operator", "OperatorError", "Output", "Plan", "ScopedBlobReference", "ScopedName", "SetEnginePref",
    "SetGlobalEnginePref", "SetOpEnginePref", "SetPerOpEnginePref", "device_option_equal", "execution_step",
    "fuse_dropout", "get_op_ids_in_path", "get_output_producers", "get_ssa", "get_undefined_blobs", "register_engine",
    "register_gradient", "register_operator", "scope", "stops_gradient",
]  # fmt: skip

if not TYPE_CHECKING:

    def __getattr__(name):
        if name != "_REGISTERED_OPERATORS":  # Scripts look types up in it.
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return set(operator_types())
