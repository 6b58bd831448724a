"""Every operator's schema, engines and gradient, and the order in which engines are tried."""

import importlib
import os
import re
import sys
import warnings
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeVar

from c2dropout.core.devices import DEVICE_KINDS, device_kind
from c2dropout.core.errors import misspelt, suggestion
from c2dropout.core.schema import Count, Schema, ShapeRule
from c2dropout.proto import caffe2_pb2

_BUILT_IN = "c2dropout.operators"
DEFAULT = "DEFAULT"
ALL_DEVICES = tuple(DEVICE_KINDS.values())

Run = Callable[..., object]
Factory = Callable[[Any], Run | None]
GradientRule = Callable[[Any], None]
Condition = Callable[[caffe2_pb2.OperatorDef, caffe2_pb2.DeviceOption], bool]
_F = TypeVar("_F", bound=Callable[..., Any])

# Engines that Caffe2 had. Nets name them freely, and DEFAULT stands in where they are missing.
_CAFFE2_ENGINES = {
    *("CUDNN", "TENSORCORE", "EIGEN", "NNPACK", "MKLDNN", "MIOPEN", "BLOCK", "SIMD", "SparseHash", "PACKED"),
    *("DEPTHWISE_3x3", "NVRTC", "GLOO", "NCCL", "FBGEMM", "DNNLOWP", "QNNPACK", "MOBILE"),
    *("CHANNELWISE_3D", "DNNLOWP_16", "DNNLOWP_ACC16", "DNNLOWP_ROWWISE", "DNNLOWP_ROWWISE_16"),
}
# By device kind, the engines whose masks are not DEFAULT's. Other engines agree with it within rounding.
_ENGINES_WITH_OWN_MASKS = {"cpu": ("MT19937",), "cuda": ("MT19937", "CUDNN")}
# The operators that passes and the gradient walk add to nets, or rewrite.
_RELIED_ON = re.compile(
    r"(\w*Dropout|RecurrentNetwork|Add|Alias|Concat|ConstantFill|FC|Free|Gelu|Relu|SparseToDense|Sum|Swish)(Grad|Gradient)?"
)


@dataclass
class Entry:
    schema: Schema
    engines: dict[tuple[str, str], Factory] = field(default_factory=dict)
    """By device kind and engine name."""
    conditions: dict[str, Condition] = field(default_factory=dict)
    """By engine name, for the engines that serve only some definitions."""
    gradient: GradientRule | None = None


_entries: dict[str, Entry] = {}
fallback_gradients: dict[str, GradientRule] = {}
"""From `GradientRegistry.RegisterGradient`, for types that have no rule or are not registered."""
_engine_names = {DEFAULT, *_CAFFE2_ENGINES}
_global_preferences: dict[str, list[str]] = {}
_operator_preferences: dict[tuple[str, str], list[str]] = {}


def _loaded() -> dict[str, Entry]:
    """Waits if another thread is loading. While the built-in operators register themselves, it returns at once."""
    try:
        importlib.import_module(_BUILT_IN)
    except BaseException:
        if _BUILT_IN not in sys.modules:
            # After Ctrl-C half way through a module, the next try would find its first operators registered already.
            _entries.clear()
            for name in [name for name in list(sys.modules) if name.startswith(f"{_BUILT_IN}.")]:
                del sys.modules[name]
        raise
    return _entries


def _finish_loading() -> None:
    """A child that was forked while another thread was loading would wait for that thread for ever."""
    if _BUILT_IN in sys.modules:
        _loaded()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_finish_loading)


def entry(operator_type: str) -> Entry:
    found = _loaded().get(operator_type)
    if found is None:
        raise ValueError(f"there is no operator {operator_type}{suggestion(operator_type, _entries)}")
    return found


def operator_types() -> list[str]:
    """The types of all registered operators but the internal ones, sorted."""
    return sorted(name for name in _loaded() if not name.startswith("_"))


def is_built_in(operator_type: str, engines: Collection[str] | None = None) -> bool:
    """Whether the operator exists, and its engines are ours: all of them, or those named.

    A user's may draw numbers, hold on to a tensor, hand out a view of one, or leave an output as it was.
    """
    found = _loaded()[operator_type].engines if operator_type in _loaded() else {}
    factories = [factory for (_, name), factory in found.items() if engines is None or name in engines]
    return bool(factories) and all(map(_is_ours, factories))


def _is_ours(function: object) -> bool:
    return (getattr(function, "__module__", None) or "").startswith(f"{_BUILT_IN}.")


def _gives_way(name: str, old: object, new: object) -> bool:
    """A user's function replaces ours, so that a program still runs once an operator that it adds is built in."""
    return _is_ours(old) and not _is_ours(new) and not _RELIED_ON.fullmatch(name)


def runs_built_in(op: caffe2_pb2.OperatorDef) -> bool:
    """Whether every engine that the definition could get, were it created now, is ours."""
    preferred = [
        *_global_preferences.values(),
        *(_operator_preferences.get((op.type, kind), ()) for kind in ALL_DEVICES),
    ]
    return is_built_in(op.type, {DEFAULT, forced_engine() or DEFAULT, *_split(op.engine)}.union(*preferred))


def IsOperator(op_type: str) -> bool:
    """Whether an operator of this type is registered."""
    return op_type in _loaded()


def IsOperatorWithEngine(op_type: str, engine: str) -> bool:
    """Whether the operator exists and has this engine on some device. An empty name is DEFAULT."""
    return IsOperator(op_type) and any(name == (engine or DEFAULT) for _, name in entry(op_type).engines)


def register_operator(
    name: str,
    *,
    inputs: Count,
    outputs: Count,
    arguments: Collection[str] = (),
    in_place: Collection[tuple[int, int]] | bool = (),
    any_device: Collection[int] = (),
    opaque: Collection[int] = (),
    shapes: ShapeRule | None = None,
    writes_to_host: bool = False,
    side_effects: bool | Callable[[Any], bool] = False,
    devices: Collection[str] = ALL_DEVICES,
) -> Callable[[_F], _F]:
    """Adds an operator, with the decorated function as its DEFAULT engine.

    That function gets an `Operator` when a net is created, and returns what each run calls with the inputs.

    Args:
        inputs, outputs: A count, or a (least, most) pair. A most of None is no limit.
        arguments: The arguments' names, or a mapping from each name to its meaning.
        in_place: The (input, output) positions that may be one blob, or True for all.
        any_device: The positions of inputs that may be on another device than the operator.
        opaque: The positions of inputs that arrive unchecked, and need not be tensors.
        shapes: `shapes(args, *meta_inputs)` returns the outputs as meta tensors. By default, a run on those tells.
        writes_to_host: Whether the outputs are on the CPU wherever the operator runs.
        side_effects: Whether a run does more than write the outputs, which rules out a CUDA graph. It may be a
            function of the `Arguments`.
        devices: "cpu", "cuda" or both, in a list.

    Raises:
        ValueError: If the name is taken by another of your operators, or by a built-in one that cannot be replaced.
    """

    def decorate(factory: _F) -> _F:
        if name in _loaded() and not _gives_way(name, next(iter(_entries[name].engines.values())), factory):
            raise ValueError(f"operator {name} is already registered")
        _check_devices(devices)
        _entries[name] = Entry(
            Schema(name, inputs, outputs, arguments, in_place, any_device, opaque, shapes, writes_to_host, side_effects)
        )
        return register_engine(name, DEFAULT, devices=devices)(factory)

    return decorate


def register_engine(name: str, engine: str, *, devices: Collection[str] = ALL_DEVICES) -> Callable[[_F], _F]:
    """A decorator that adds an engine. Its function may return None, to leave the work to the next engine.

    Args:
        name, engine: The names of a registered operator and of its new engine.
        devices: The kinds of device that it serves, of "cpu" and "cuda".

    Raises:
        ValueError: The operator has that engine already, or the engine's name is not valid.
    """

    def decorate(factory: _F) -> _F:
        engines = entry(name).engines
        _check_devices(devices)
        if _split(engine) != [engine]:
            raise ValueError(f"an engine needs a name without commas or outer spaces, got {engine!r}")
        if any((kind, engine) in engines for kind in devices):
            raise ValueError(f"operator {name} already has engine {engine}")
        engines.update({(kind, engine): factory for kind in devices})
        _engine_names.add(engine)
        return factory

    return decorate


def restrict_engine(name: str, engine: str, condition: Condition) -> None:
    """Skips the engine unless `condition(definition, device_option)` holds, which passes can ask without a device."""
    entry(name).conditions[engine] = condition


def register_gradient(*names: str) -> Callable[[_F], _F]:
    """Makes the decorated function the gradient rule of these operators. It gets a `Gradient` to add operators to."""

    def decorate(rule: _F) -> _F:
        for name in names:
            if (old := entry(name).gradient) is not None and not _gives_way(name, old, rule):
                raise ValueError(f"operator {name} already has a gradient")
            entry(name).gradient = rule
        return rule

    return decorate


def gradient_rule(operator_type: str) -> GradientRule | None:
    own = entry(operator_type).gradient if IsOperator(operator_type) else None
    return own or fallback_gradients.get(operator_type)


def pass_nothing_back(gradient: object) -> None:
    """The rule of every operator that stops gradients."""


def stops_gradient(*names: str) -> None:
    """Declares that no gradient flows back through these operators."""
    register_gradient(*names)(pass_nothing_back)


def _check_devices(devices: Collection[str]) -> None:
    if not devices or not set(devices) <= set(ALL_DEVICES):
        raise ValueError(f"devices must be a list of {' or '.join(map(repr, ALL_DEVICES))}, got {devices!r}")


def _split(engines: str | Iterable[str]) -> list[str]:
    names = engines.split(",") if isinstance(engines, str) else engines
    return [name.strip() for name in names if name.strip()]


def forced_engine() -> str | None:
    forced = os.environ.get("C2DROPOUT_ENGINE")
    _loaded()
    if forced and forced not in _engine_names:
        raise ValueError(f"C2DROPOUT_ENGINE names no engine: {forced!r}{suggestion(forced, _engine_names)}")
    return forced or None


def engines_to_try(
    op: caffe2_pb2.OperatorDef, option: caffe2_pb2.DeviceOption, label: str
) -> Iterator[tuple[str, Factory]]:
    """The forced engine, the definition's own, the operator's preferences, the device's, and at last DEFAULT."""
    kind, forced = device_kind(option.device_type), forced_engine()
    engines, conditions = entry(op.type).engines, entry(op.type).conditions
    if forced and any(name == forced for _, name in engines):
        names = [forced]
    else:
        names = _split(op.engine)
        names += _operator_preferences.get((op.type, kind), []) + _global_preferences.get(kind, [])
    for name in names:
        if name not in _engine_names:
            if op.type == "Dropout" and (meant := misspelt(name, _ENGINES_WITH_OWN_MASKS[kind], names)):
                raise ValueError(f"there is no engine {name}; did you mean {meant}, which draws other masks?")
            hint = suggestion(name, _engine_names)
            warnings.warn(f"{label}: engine {name} is unknown and skipped{hint}", stacklevel=2)
    for name in dict.fromkeys([*names, DEFAULT]):
        if (kind, name) in engines and (name not in conditions or conditions[name](op, option)):
            yield name, engines[kind, name]


def SetGlobalEnginePref(preferences: Mapping[int, Iterable[str]]) -> None:
    """Sets the engines that every operator tries after its own, as in `{caffe2_pb2.CUDA: ["CUDNN"]}`."""
    chosen = {device_kind(device_type): _split(names) for device_type, names in preferences.items()}
    _global_preferences.clear()
    _global_preferences.update(chosen)


def SetPerOpEnginePref(preferences: Mapping[int, Mapping[str, Iterable[str]]]) -> None:
    """Sets the engines to try before the global ones, as in `{caffe2_pb2.CUDA: {"Dropout": ["CUDNN"]}}`."""
    chosen = {
        (entry(operator_type).schema.name, device_kind(device_type)): _split(names)
        for device_type, by_operator in preferences.items()
        for operator_type, names in by_operator.items()
    }
    _operator_preferences.clear()
    _operator_preferences.update(chosen)


def SetEnginePref(
    per_operator: Mapping[int, Mapping[str, Iterable[str]]], for_all: Mapping[int, Iterable[str]]
) -> None:
    """SetPerOpEnginePref and SetGlobalEnginePref in one call."""
    SetPerOpEnginePref(per_operator)
    SetGlobalEnginePref(for_all)


def SetOpEnginePref(op_type: str, preferences: Mapping[int, Iterable[str]]) -> None:
    """Sets one operator's preferences, by device type, and leaves the others'."""
    name = entry(op_type).schema.name
    _operator_preferences.update({(name, device_kind(kind)): _split(names) for kind, names in preferences.items()})
