"""Inductor, the code generator of torch.compile."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Graph, Node

from c2dropout._torch.missing import private

_FEATURE = "fusing dropout into compiled code"


@private("torch._inductor.compile_fx.pre_grad_passes", feature=_FEATURE, otherwise=lambda _: None)
def before_differentiation(rewrite: Callable[[Graph], None]) -> None:
    """Has Inductor call `rewrite(graph)` on each graph of torch's functions, as the tracer has recorded it."""
    from torch._inductor import compile_fx

    passes = compile_fx.pre_grad_passes  # type: ignore[attr-defined]

    @functools.wraps(passes)
    def rewrite_first(module: torch.fx.GraphModule, *rest: Any, **options: Any) -> Any:
        rewrite(module.graph)
        module.recompile()
        return passes(module, *rest, **options)

    compile_fx.pre_grad_passes = rewrite_first  # type: ignore[attr-defined, assignment]


@private("torch._inductor.compile_fx.post_grad_passes", feature=_FEATURE, otherwise=lambda _: None)
def before_code_generation(rewrite: Callable[[Graph, bool], None]) -> None:
    """Has Inductor call `rewrite(graph, has_cuda_graphs)` on each forward and backward graph, before its own passes.

    Its settings have room for one custom pass, which is left for the program's.
    """
    from torch._inductor import compile_fx, config

    passes = compile_fx.post_grad_passes  # type: ignore[attr-defined]

    @functools.wraps(passes)
    def rewrite_first(module: torch.fx.GraphModule, *rest: Any, **options: Any) -> Any:
        rewrite(module.graph, config.triton.cudagraphs and config.graph_partition)
        return passes(module, *rest, **options)

    compile_fx.post_grad_passes = rewrite_first  # type: ignore[attr-defined, assignment]


@private("torch._inductor.pattern_matcher.register_graph_pattern", feature=_FEATURE, otherwise=lambda *_: None)
def replace_calls(graph: Graph, target: Any, applies: Callable[[Node], bool], replacement: Callable[..., Any]) -> None:
    """Puts what `replacement` does with the same arguments in the place of the calls to which it applies."""
    from torch._inductor.pattern_matcher import CallFunctionVarArgs, PatternMatcherPass, register_graph_pattern

    def replace(match: Any, *arguments: Any, **options: Any) -> None:
        match.replace_by_example(functools.partial(replacement, **options), arguments, run_functional_passes=False)

    patterns = PatternMatcherPass()
    pattern, check = CallFunctionVarArgs(target), lambda match: applies(match.output_node())
    register_graph_pattern(pattern, check, pass_dict=patterns)(replace)
    patterns.apply(graph)


def value_of(argument: Any) -> Any:
    """The fake value of a node. The tracer and the later stages each have a name for it."""
    if not isinstance(argument, Node):
        return argument
    return argument.meta.get("example_value", argument.meta.get("val"))


@private("torch._guards.detect_fake_mode", feature=_FEATURE)
def add_call(graph: Graph, target: Any, arguments: tuple[Any, ...]) -> Node:
    """A new node, with the fake result that later passes expect."""
    node, values = graph.call_function(target, arguments), torch.fx.map_arg(arguments, value_of)
    if any("example_value" in each.meta for each in node.all_input_nodes):
        node.meta["example_value"] = target(*values)  # The tracer's tensors have a fake mode of their own.
    else:
        with torch._guards.detect_fake_mode(values):  # type: ignore[union-attr]
            node.meta["val"] = target(*values)
    return node
