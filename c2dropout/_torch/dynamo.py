"""The tracer of torch.compile. It is slow to import, so that is left to the functions that need it."""

import functools
import gc
import math
import operator
import os
import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch

from c2dropout._torch.missing import private
from c2dropout._torch.tracing import as_python
from c2dropout._warnings import warn_once

_FEATURE = "accelerate() and keyed() under torch.compile"
_NO_FRAMES = "torch's caching_precompile cannot tell our dropout from torch's"
_RUN_ONCE = "tag_activation_checkpoint", "autograd.Function", "autograd_function_apply", "wrap", "hints_wrapper"


@private("torch.fx.experimental.sym_node.DynamicInt", feature="keys under torch.compile", otherwise=lambda: int)
def _dynamic_type() -> type[int]:
    return torch.fx.experimental.sym_node.DynamicInt


dynamic: Callable[[int], int] = functools.partial(int.__new__, _dynamic_type())
"""The same number, which compiled code takes as an input wherever it finds it. Arithmetic on it is slow."""


def break_graph(reason: str) -> None:
    torch._dynamo.graph_break(msg=reason)


def stop_caching_frames() -> None:
    """Switches off the one cache that keeps whole frames. It drops our guards, and the calls that we add to a graph."""
    if "torch._dynamo" not in sys.modules and os.environ.get("TORCH_CACHING_PRECOMPILE") != "1":
        return
    from torch._dynamo import config

    if not getattr(config, "caching_precompile", False):
        return
    from torch._dynamo.package import CompilePackage

    # torch.compile loads the frames at once, and keeps no list of them.
    if any(type(each) is CompilePackage for each in gc.get_objects()):
        raise RuntimeError(f"{_NO_FRAMES}, and torch.compile was called while it was on. Switch it off")
    config.caching_precompile = False
    warn_once(f"{_NO_FRAMES}, so c2dropout has switched it off")


@private("torch._dynamo.reset_code_caches", feature=_FEATURE)
def forget_compiled_frames() -> None:
    import torch._dynamo

    torch._dynamo.reset_code_caches()


@private("torch._dynamo.variables.torch.TorchInGraphFunctionVariable", feature=_FEATURE)
def _handlers() -> Any:
    """By function, `handler(variable, translator, *arguments)`. If that returns None, the call goes into the graph."""
    from torch._dynamo.variables.torch import TorchInGraphFunctionVariable

    return TorchInGraphFunctionVariable._get_handlers()


@private("torch._dynamo.variables.UserFunctionVariable", "torch._dynamo.variables.ConstantVariable", feature=_FEATURE)
def trace_first(original: Callable[..., Any], replacement: Callable[..., Any]) -> None:
    """Where compiled code calls one of torch's functions, `replacement(original, ...)` is traced in its place.

    If that returns None, the call stays as it was. Either way, the code is guarded on whatever the replacement read.
    """
    from torch._dynamo.variables import ConstantVariable, UserFunctionVariable

    earlier = _handlers().get(original)

    def handler(variable: Any, translator: Any, *arguments: Any, **options: Any) -> Any:
        if not translator.output.export:
            function = UserFunctionVariable(replacement)  # type: ignore[arg-type]
            result = translator.inline_user_function_return(function, [variable, *arguments], options)
            if not isinstance(result, ConstantVariable):
                return result
        return earlier and earlier(variable, translator, *arguments, **options)

    _handlers()[original] = handler


@private("torch._dynamo.variables.UserFunctionVariable", feature=_FEATURE)
def trace_inside(marker: Callable[..., Any]) -> None:
    """Where compiled code calls `marker(function, ...)`, the body of one of torch's Python functions is traced."""
    from torch._dynamo.variables import UserFunctionVariable

    def handler(_: Any, translator: Any, function: Any, /, *arguments: Any, **options: Any) -> Any:
        return translator.inline_user_function_return(UserFunctionVariable(function.value), list(arguments), options)

    _handlers()[torch.compiler.allow_in_graph(marker)] = handler


@private("torch._dynamo.symbolic_convert.InstructionTranslator", feature=_FEATURE)
def repeating_operator() -> str | None:
    """What is around the code being traced, if `call_before_graph` cannot tell how often that runs it."""
    from torch._dynamo.symbolic_convert import InstructionTranslator

    output = InstructionTranslator.current_tx().output
    if getattr(output.compiler_fn, "__name__", "") == "fullgraph_compiler":
        return "aot_compile"
    for _, target in output.current_tracer.source_fn_stack:
        if (name := getattr(target, "__name__", str(target)).removeprefix("torch.ops.higher_order.")) not in _RUN_ONCE:
            return name
    return None


class _FollowedBackend:
    """Stands in for the back end of one graph, and adds calls to each of its runs."""

    def __init__(self, backend: Any) -> None:
        self._backend, self.__name__ = backend, getattr(backend, "__name__", "backend")
        self.calls: list[tuple[Callable[..., None], Sequence[Any]]] = []

    def __getattr__(self, name: str) -> Any:
        return getattr(self._backend, name)

    def __call__(self, module: torch.fx.GraphModule, *rest: Any, **options: Any) -> Any:
        inputs = [each.meta.get("example_value") for each in module.graph.find_nodes(op="placeholder")]
        sizes = {each.node.expr: index for index, each in enumerate(inputs) if isinstance(each, torch.SymInt)}
        calls = [(function, [_reader(each, sizes) for each in arguments]) for function, arguments in self.calls]
        compiled = self._backend(module, *rest, **options)

        def run(*given: Any) -> Any:
            for function, readers in calls:
                function(*[read(given) for read in readers])
            return compiled(*given)

        return run


def _reader(value: Any, sizes: dict[Any, int]) -> Callable[[Sequence[Any]], Any]:
    """Gives an argument's value from a graph's inputs. A size that is not among them keeps the value that it had."""
    if not isinstance(value, torch.SymInt):
        return lambda _: value
    expression = value.node.expr
    if not expression.free_symbols <= sizes.keys():
        return lambda _: value.node.hint or 0
    names = {str(each): operator.itemgetter(sizes[each]) for each in expression.free_symbols}
    code, modules = compile(as_python(expression), "<size>", "eval"), {"math": math, "torch": torch}
    return lambda given: eval(code, modules, {name: read(given) for name, read in names.items()})


@private("torch._dynamo.variables.tensor.SymNodeVariable", "torch._dynamo.variables.ConstantVariable", feature=_FEATURE)
def call_before_graph(marker: Callable[..., int]) -> None:
    """Where compiled code calls `marker(function, ...)`, `function(...)` is called before each run of that graph.

    Its inputs have been read by then. The arguments are constants or sizes. The marker returns how often the graph has
    named that function so far. Unlike a side effect in traced code, this is allowed inside a checkpoint.
    """
    from torch._dynamo.variables import ConstantVariable
    from torch._dynamo.variables.tensor import SymNodeVariable

    def handler(_: Any, translator: Any, function: Any, *arguments: Any) -> Any:
        if not isinstance(backend := translator.output.compiler_fn, _FollowedBackend):
            backend = translator.output.compiler_fn = _FollowedBackend(backend)
        values = [
            each.sym_num if isinstance(each, SymNodeVariable) else each.as_python_constant() for each in arguments
        ]
        earlier = sum(each is function.fn for each, _ in backend.calls)
        backend.calls.append((function.fn, values))
        return ConstantVariable.create(earlier)

    _handlers()[torch.compiler.allow_in_graph(marker)] = handler
