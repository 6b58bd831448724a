"""Every private or undocumented name of torch that this package uses. Each has a test, and a test looks for others."""

import contextlib
import functools
import types
from collections.abc import Callable, Iterator
from typing import Any, TypeVar, cast

import torch
from torch import Tensor
from torch._C import (
    DispatchKey,
    DispatchKeySet,
    _are_functorch_transforms_active,
    _dispatch_keys,
    _dispatch_tls_is_dispatch_key_included,
    _is_torch_function_mode_enabled,
    _is_tracing,
    _len_torch_dispatch_stack,
)
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.autograd import forward_ad
from torch.utils._python_dispatch import _disable_current_modes

from c2dropout.kernels import _native

_Function = TypeVar("_Function", bound=Callable[..., Any])

UNDOCUMENTED = (
    "torch.clamp_min",
    "torch.constant_pad_nd",
    "torch.convolution",
    "torch.cuda.default_generators",
    "torch.log_softmax",
    "torch.max_pool2d",
    "torch.max_pool3d",
    "torch.native_batch_norm",
    "torch.native_layer_norm",
    "torch.relu",
    "Generator.get_offset",
    "Generator.set_offset",
    "Placement.is_partial",
    "Placement.is_replicate",
    "ProcessGroup.group_name",
    "SafeKernelFunction.call_boxed",
    "Tensor.__dlpack_c_exchange_api__",
    "Tensor.clamp_min",
    "Tensor.clamp_min_",
    "Tensor.is_nested",
    "Tensor.log_softmax",
    "Tensor.relu",
    "Tensor.split_with_sizes",
    "UntypedStorage.resizable",
)
"""Spelled as public names, but without a docstring. Other modules, and the binding, use these directly."""

aten = types.SimpleNamespace(
    **{
        name: getattr(torch.ops.aten, name)
        for name in (
            *("avg_pool2d", "avg_pool3d", "elu", "gelu", "leaky_relu", "silu"),
            *("avg_pool2d_backward", "avg_pool3d_backward", "convolution_backward", "gelu_backward"),
            *("native_batch_norm_backward", "native_layer_norm_backward"),
            *("sigmoid_backward", "tanh_backward", "threshold_backward"),
        )
    }
)
"""ATen's operators that have no public form: gradients, and those that write into a given tensor."""

TRACING_TENSORS = (FakeTensor, FunctionalTensor)
"""What torch's compilers put in the place of plain tensors."""


current_raw_stream: Callable[[int], int] = getattr(torch._C, "_cuda_getCurrentRawStream", None)  # type: ignore[assignment]
"""The handle of a device's current stream, in a CUDA build. The public way costs as much as a launch."""
is_capturing: Callable[[], bool] = getattr(torch._C, "_cuda_isCurrentStreamCapturing", None)  # type: ignore[assignment]
"""torch.cuda.is_current_stream_capturing without a call in Python, in a CUDA build."""


def packed_linear(weight: Tensor, rows: int) -> Callable[[Tensor], Tensor] | None:
    """x -> x @ weight.T for `rows` float32 rows, with the weights laid out for MKL once. None if MKL cannot serve."""
    fits = weight.is_cpu and weight.dtype is torch.float32 and weight.dim() == 2 and weight.numel() and rows > 0
    if not (fits and torch.backends.mkl.is_available() and hasattr(torch.ops.mkl, "_mkl_linear")):
        return None
    packed = torch.ops.mkl._mkl_reorder_linear_weight(weight, rows)
    return lambda x: torch.ops.mkl._mkl_linear.default(x, packed, weight, None, rows)


def onednn_is_on() -> bool:
    return bool(torch.backends.mkldnn.is_available() and torch.backends.mkldnn.enabled)


def onednn_linear(x: Tensor, weight: Tensor) -> Tensor:
    """x @ weight.T for float32 matrices on the CPU, through oneDNN. torch's own products go through MKL."""
    return cast(Tensor, torch.ops.mkldnn._linear_pointwise.default(x, weight, None, "none", [], ""))


def _all_but(*names: str) -> int:
    return ~functools.reduce(int.__or__, (DispatchKeySet(getattr(DispatchKey, name)).raw_repr() for name in names))


_UNUSUAL = _all_but("CPU", "CUDA", "BackendSelect", "ADInplaceOrView", "AutogradCPU", "AutocastCPU", "AutocastCUDA")
_NOT_DENSE = _UNUSUAL & _all_but("Negative", "Conjugate")


def is_ordinary(tensor: Tensor) -> bool:
    """Whether it is dense CPU or CUDA memory, with no wrapper, lazy negation or `__torch_dispatch__` in front."""
    return not _dispatch_keys(tensor).raw_repr() & _UNUSUAL


def memory_of(tensor: Tensor) -> Tensor | None:
    """The dense tensor that holds its elements, inside a DTensor or torch.func's wrappers. None if there is none."""
    while torch._C._functorch.is_functorch_wrapped_tensor(tensor):
        tensor = torch._C._functorch.get_unwrapped(tensor)
    tensor = getattr(tensor, "_local_tensor", tensor)
    is_dense = not _dispatch_keys(tensor).raw_repr() & _NOT_DENSE
    return tensor if is_dense and not _is_tracing() else None


def is_in_flight(tensor: Tensor) -> bool:
    """Whether it is the result of a collective. Any operator waits for it, and then gets a plain tensor."""
    kind = type(tensor)
    return kind.__name__ == "AsyncCollectiveTensor" and kind.__module__ == "torch.distributed._functional_collectives"


def goes_straight_to_kernel(dispatch_keys: Any) -> bool:
    """Whether an operator's autograd kernel, called with these keys, has nothing to record and nobody below it."""
    return not (torch.is_grad_enabled() or forward_ad._current_level >= 0 or dispatch_keys.raw_repr() & _UNUSUAL)


def _has_hidden_observer() -> bool:
    # Tracing before dispatch keeps its modes apart. It is slower to ask about, and always has a function mode too.
    return forward_ad._current_level >= 0 or (
        _is_torch_function_mode_enabled() and _dispatch_tls_is_dispatch_key_included(DispatchKey.PreDispatch)
    )


OBSERVERS = (_len_torch_dispatch_stack, _are_functorch_transforms_active, _is_tracing, _has_hidden_observer)
"""Each says whether some tracer, transform, dispatch mode or forward-mode level must see this thread's operations."""


def is_unobserved() -> bool:
    return not (
        _len_torch_dispatch_stack() or _are_functorch_transforms_active() or _is_tracing() or _has_hidden_observer()
    )


def function_modes_are_off() -> bool:
    """Whether a torch function mode would see nothing, as within some subclasses' `__torch_function__`."""
    return torch._C._is_torch_function_all_disabled()


def is_transforming() -> bool:
    """Whether this runs inside a transform of torch.func."""
    return _are_functorch_transforms_active()


def has_forward_mode() -> bool:
    return forward_ad._current_level >= 0


def is_tracing() -> bool:
    """Whether operations are being recorded into a graph, or run on fake tensors."""
    modes = torch._C._TorchDispatchModeKey
    return any(torch._C._get_dispatch_mode(key) is not None for key in (modes.PROXY, modes.FAKE, modes.FUNCTIONAL))


def is_traced_for_quantization(value: object) -> bool:
    """Whether it is a proxy of the torch.fx trace with which FX quantization begins."""
    return isinstance(value, torch.fx.Proxy) and type(value.tracer).__name__ == "QuantizationTracer"


def has_symbolic_sizes(tensor: Tensor) -> bool:
    """Whether its sizes may stand for others too, so that no branch should depend on them."""
    return isinstance(tensor, TRACING_TENSORS) or _is_tracing()


def version_of(tensor: Tensor) -> int | None:
    """How often it has been written. None for an inference tensor, which does not count."""
    return None if tensor.is_inference() else tensor._version


def is_in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


# The binding gives the profiler a range for each kernel, if this flag of this module is set.
_native.use_profiler(torch.autograd.profiler, "_is_profiler_enabled", torch._C._profiler._RecordFunctionFast)


def is_compiling_graph() -> bool:
    """Whether any stage of torch.compile is running. In torch 2.11, `is_compiling` knows only the first."""
    return torch._guards.TracingContext.try_get() is not None


def before_partition(hook: Callable[[torch.fx.GraphModule, list[torch.fx.Node]], None]) -> None:
    """Has torch.compile call `hook(joint_module, saved_values)` just before it splits forward from backward.

    By then every setting has had its say. The hook may add to the list, and what backward does not read is left out.
    """
    from torch._functorch import partitioners

    split = partitioners._extract_fwd_bwd_modules

    @functools.wraps(split)
    def split_after_hook(joint_module: Any, saved_values: Any, *rest: Any, **options: Any) -> Any:
        hook(joint_module, saved_values)
        return split(joint_module, saved_values, *rest, **options)

    partitioners._extract_fwd_bwd_modules = split_after_hook


def is_checkpointed(node: torch.fx.Node) -> bool:
    """Whether a checkpoint asks for it to be recomputed. If it is random, the compiler then rewinds the generator."""
    from torch._functorch import partitioners

    return partitioners.must_recompute(node)


def autograd_allows_writing(tensor: Tensor) -> bool:
    """Whether autograd can record a change in place. A Function finds that out only after it has made the change."""
    base, autograd = tensor._base, cast(Any, torch._C._autograd)
    if base is not None and autograd._get_creation_meta(tensor) != autograd.CreationMeta.DEFAULT:
        return False
    return not tensor.requires_grad or not (tensor if base is None else base).is_leaf


class BareFunction(torch.autograd.function._SingleLevelFunction):
    """autograd.Function without the Python wrapper of `apply`, which costs microseconds and takes over torch.func."""

    apply: Any
    _compiled_autograd_key = staticmethod(torch.autograd.Function._compiled_autograd_key)


def call_in_backward(function: type[BareFunction], backward: Callable[..., Any]) -> None:
    """Has autograd's node call `backward(ctx, *grads)` itself, and not through two Python calls that look for it."""
    cast(Any, function)._backward_cls.apply = _native.as_method(backward)


def with_forward_mode() -> Any:
    """A context for a Function's `jvp`, which otherwise hides its work from the forward-mode levels outside it."""
    return forward_ad._set_fwd_grad_enabled(True)


below_autograd: Any = torch._C._AutoDispatchBelowAutograd
"""A context in which operators skip their autograd kernels."""


@contextlib.contextmanager
def as_autograd_kernel() -> Iterator[None]:
    """Lets a BareFunction record for the current level of torch.func, as a built-in operator's derivative does."""
    functorch = torch._C._functorch
    allowed = functorch.get_single_level_autograd_function_allowed()
    functorch.set_single_level_autograd_function_allowed(True)
    try:
        yield
    finally:
        functorch.set_single_level_autograd_function_allowed(allowed)


def never_compiled_alone(function: _Function) -> _Function:
    """Keeps torch.compile from starting a graph in this function or below it. Traced callers still inline it.

    torch.compiler.disable would forbid that too, import the whole compiler, and add to every call.
    """
    frames: Any = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    return function


def runs_while_compiling(function: _Function) -> _Function:
    """Has torch.compile call this once as it traces. torch.compiler.assume_constant_result imports the compiler."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


@contextlib.contextmanager
def outside_all_modes() -> Iterator[None]:
    """Operations here run for real, unseen by tracers, checkpoints and fake tensors."""
    with _disable_current_modes():
        yield


def native_dropout(x: Tensor, p: float) -> tuple[Tensor, Tensor]:
    """Torch's dropout in training mode, and where it kept an element."""
    return torch.native_dropout(x, p, True)


def make_fx_leaf(module: torch.nn.Module) -> None:
    """Has every torch.fx tracer keep a call of this module, as it does for torch's own, and not look inside.

    Tracers ask the instance which package it is from. Pickle asks the class, which is left as it is.
    """
    vars(module)["__module__"] = "torch.nn"


def child_of(module: torch.nn.Module, name: str) -> Any:
    """A submodule. Reading it as an attribute takes several times as long."""
    return module._modules[name]


def has_forward_hooks(module: torch.nn.Module) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks)


class RenamingModule(torch.nn.Module):
    """A module that also loads state dicts with older names. `RENAMED` has pairs of an older name and today's."""

    RENAMED: tuple[tuple[str, str], ...] = ()

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any, **options: Any) -> None:
        for older, newer in self.RENAMED:
            if prefix + older in state_dict:
                state_dict[prefix + newer] = state_dict.pop(prefix + older)
        super()._load_from_state_dict(state_dict, prefix, *rest, **options)


def unregister(library: torch.library.Library) -> None:
    """Removes a library's kernels now, and not whenever it is collected."""
    library._destroy()


def overridden_operator(name: str) -> Any:
    """One of ATen's dropout operators, which `accelerate` replaces. All take (input, p, train)."""
    return getattr(torch.ops.aten, name).default


def forget_kernels(operator: Any) -> None:
    """Must follow any change to an operator's kernels. The tracers remember which they chose, and crash if it goes."""
    operator._dispatch_cache.clear()
