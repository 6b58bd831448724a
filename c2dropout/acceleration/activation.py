"""An activation and the dropout after it as one pass, in the modules whose code shows that nothing comes between them.

With ReLU, backward then keeps bits in the place of its result, so the next layer's input is the only copy.
"""

import functools
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling
from torch.nn import functional as F
from torch.overrides import has_torch_function_unary

from c2dropout import _torch
from c2dropout.acceleration import hooks, methods, report, tensors
from c2dropout.acceleration.methods import Method
from c2dropout.functional import eager
from c2dropout.functional.fused import fused_dropout
from c2dropout.kernels.mask.packing import packed_size

SMALLEST_ON_CPU, SMALLEST_ON_CUDA = 1 << 16, 1 << 24
"""With fewer elements the host needs longer than the passes that are saved. Neither may be below plain dropout's own,
or fusing would change the mask."""
_NAME = "activation"
_FUNCTIONS = {
    id(function): name
    for owner, name in [(F, "relu"), (torch, "relu"), (F, "gelu"), (F, "silu")]
    if (function := hooks.if_torchs(owner, name)) is not None
}
_GELUS = {"none": "gelu", "tanh": "gelu_tanh"}
_MAKERS = {
    each.forward for each in (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.BatchNorm1d, nn.LayerNorm, nn.GroupNorm)
}
_CONTAINERS = vars(torch.nn.modules.container)


def serve(model: nn.Module) -> list[Callable[[], None]]:
    """Returns what undoes it."""
    modules = list(model.modules())
    return [
        _sequences.serve(each for each in modules if isinstance(each, nn.Sequential) and _has_pair(each)),
        _transformer_layers.serve(filter(_is_transformer_layer, modules)),
        _t5_blocks.serve(filter(_is_t5_block, modules)),
    ]


def _home_of(name: str, module: nn.Module) -> str:
    """Where the method was written. A scripted module's class has no such function."""
    return str(getattr(getattr(type(module), name, None), "__module__", ""))


def _has_pair(sequence: nn.Sequential) -> bool:
    is_torchs = _home_of("__iter__", sequence) == nn.Sequential.__module__
    return is_torchs and len(_paired(list(sequence))) < len(sequence)


def _is_transformer_layer(module: nn.Module) -> bool:
    return _home_of(_torch.FEED_FORWARD, module) == nn.TransformerEncoderLayer.__module__


def _is_t5_block(module: nn.Module) -> bool:
    """Hugging Face's models that derive from T5 each have a copy of its class."""
    is_theirs = _home_of("forward", module).startswith("transformers.models.")
    return is_theirs and methods.owner_of("forward", module).__name__.endswith("DenseActDense")


def _name_of(activation: Any) -> str | None:
    """As `fused_dropout` calls it."""
    if (kind := type(activation)) is nn.ReLU or kind is nn.SiLU:
        return kind.__name__.lower()
    return _GELUS.get(activation.approximate) if kind is nn.GELU else _FUNCTIONS.get(id(activation))


def _pair_of(activation: Any, after: Any, before: Any = None) -> Callable[[Any], Any] | None:
    """What does the work of both, if they are of the kinds that we fuse. `before` made the input, if that is known."""
    name = _name_of(activation) if type(after) is nn.Dropout else None
    return None if name is None else functools.partial(_run, name, before, activation, after)


@_torch.never_compiled_alone
def _run(name: str, before: Any, activation: Any, after: nn.Dropout, x: Any) -> Any:
    size = x.numel() if type(x) is Tensor else None  # Under jit.trace it is a tensor, which must not be compared.
    is_large = type(size) is int and size >= (SMALLEST_ON_CUDA if x.is_cuda else SMALLEST_ON_CPU)
    # On the CPU the products take nearly all the time, so only ReLU pays, by its memory.
    if is_large and (x.is_cuda or name == "relu") and after.training and type(p := after.p) is float and 0 < p < 1:
        if (reason := _obstacle(name, before, activation, after, x)) is None:
            y = fused_dropout(x, p, activation=name)
            report.count("dropout", None, _bytes_not_saved(name, x) if y.requires_grad else 0)
            report.count(_NAME, None)
            return y
        report.count(_NAME, reason)
    return after(activation(x))


def _obstacle(name: str, before: Any, activation: Any, after: nn.Dropout, x: Tensor) -> str | None:
    if hooks.is_customised(after) or (isinstance(activation, nn.Module) and hooks.is_customised(activation)):
        return "it or its dropout has a hook or has been patched"
    if after.inplace or (getattr(activation, "inplace", False) and not _gives_new_tensor(before)):
        return "it or its dropout works in place"
    if eager.is_watched() or has_torch_function_unary(x):
        return "a mode, a tracer or torch.func must see it"
    # Those can hold in only one of a checkpoint's passes, yet both must save the same. With the others, they do.
    if name == "relu" and _torch.has_saved_tensor_hooks():
        return "a checkpoint or a hook takes what ReLU saves"
    return tensors.obstacle(x, False) or (None if x.is_contiguous() else "its input is not contiguous")


def _gives_new_tensor(layer: Any) -> bool:
    """If so, nobody would miss a write to it."""
    return getattr(type(layer), "forward", None) in _MAKERS and not _torch.has_hooks(layer)


def _bytes_not_saved(name: str, x: Tensor) -> int:
    mask = x.numel() if x.is_cuda else x.nbytes
    return mask + x.nbytes - packed_size(x.numel()) if name == "relu" else mask


def _paired(layers: list[Any]) -> list[Any]:
    calls: list[Any] = []
    for before, activation, layer in zip([None, None, *layers], [None, *layers], layers, strict=False):
        if type(layer) is nn.Dropout and (pair := _pair_of(activation, layer, before)) is not None:
            calls[-1] = pair
        else:
            calls.append(layer)
    return calls


def _iterator_in_place_of(original: Method) -> Method:
    """A Sequential's `forward` must stay torch's: its file decides how torch.compile enters the module."""

    @functools.wraps(original)
    @_torch.never_compiled_alone
    def layers(self: nn.Sequential) -> Any:
        if is_dynamo_compiling() or not (methods.is_served(self) and self.training):
            return original(self)
        caller = sys._getframe(1)  # Any other loop may use what the activation returns.
        is_forward = caller.f_code.co_name == "forward" and caller.f_globals is _CONTAINERS
        return iter(_paired(list(original(self)))) if is_forward else original(self)

    return layers


class _StandIn:
    """For `self` in a block's method. Its activation only wraps the input, so that only the dropout can use it."""

    def __init__(self, block: nn.Module, activation: str, pair: Callable[[Any], Any]) -> None:
        own = {"_block": block, activation: lambda x: (x,), "dropout": lambda wrapped: pair(*wrapped)}
        self.__dict__ = vars(block).get(_torch.CHILDREN, {}) | own  # They are found sooner here than in the block.

    def __getattr__(self, name: str) -> Any:
        return getattr(self._block, name)


def _method_in_place_of(activation: str, original: Method) -> Method:
    @functools.wraps(original)
    def method(self: Any, *arguments: Any, **options: Any) -> Any:
        is_served = not is_dynamo_compiling() and self.training and methods.is_served(self)
        if is_served and (pair := _pair_of(getattr(self, activation), self.dropout)) is not None:
            self = _StandIn(self, activation, pair)
        return original(self, *arguments, **options)

    return method


_sequences = methods.Replacement("__iter__", _iterator_in_place_of)
_transformer_layers = methods.Replacement(_torch.FEED_FORWARD, functools.partial(_method_in_place_of, "activation"))
_t5_blocks = methods.Replacement("forward", functools.partial(_method_in_place_of, "act"))
