"""Finds dropout, a sum and a norm in a row in a graph that is bound for Inductor, and makes them our one operator.

Its kernel draws while it waits for memory, and keeps only a key. Inductor's own would wait for a draw of bits, and is
then slowed by reading them.
"""

import operator
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node
from torch.nn import functional as F

from c2dropout import _torch
from c2dropout.functional.adapters.scripted import default_eps
from c2dropout.functional.ops import dropout, norm
from c2dropout.kernels.operands import DTYPES

_NORMS: dict[Any, tuple[str, tuple[str, ...]]] = {
    **dict.fromkeys([F.layer_norm, torch.layer_norm], ("layer", ("weight", "bias", "eps"))),
    **dict.fromkeys([F.rms_norm, torch.rms_norm], ("rms", ("weight", "eps"))),
}
"""Each function's kind, and its arguments after the input and the shape."""
_WIDTHS = range(64, 8193)


def holds(condition: Any) -> bool:
    """Whether it is true for all the sizes that the graph accepts."""
    from torch.fx.experimental.symbolic_shapes import statically_known_true

    return statically_known_true(condition)


def fuse_norms(graph: Graph) -> None:
    for first in graph.find_nodes(op="call_function", target=dropout.FORWARD):
        following = list(_next_calls(first, 3))
        if len(following) == 3 and (arguments := _fused_arguments(first, *following)) is not None:
            dropped, total, normed = following
            with graph.inserting_before(normed):
                fused = _torch.add_call(graph, norm.FORWARD, arguments)
                results = [_torch.add_call(graph, operator.getitem, (fused, index)) for index in (0, 1)]
            for each in (fused, *results):
                each.meta = normed.meta | each.meta
            for old, new in zip((normed, total), results, strict=True):
                old.replace_all_uses_with(new)
            for each in (normed, total, dropped, first):
                graph.erase_node(each)


def _next_calls(node: Node, count: int) -> Iterator[Node]:
    """With nothing between them, nothing can write to their operands, draw a number or change a mode."""
    while count and (node := node.next).op != "output":
        if node.op not in ("placeholder", "get_attr") and (node.users or node.target is not operator.getitem):
            count -= 1
            yield node


def _fused_arguments(first: Any, dropped: Any, total: Any, normed: Any) -> tuple[Any, ...] | None:
    given_all: list[Any] = list(first.args) + [None, []][len(first.args) - 7 :]  # The last two have defaults.
    x, p, axes, alpha, save_bits, words, token, generator, shard = given_all
    is_plain = save_bits and not (axes or alpha or first.kwargs) and generator is None
    if not (
        is_plain and list(first.users) == [dropped] and dropped.args[1:] == (0,) and list(dropped.users) == [total]
    ):
        return None
    others = [each for each in total.args if each is not dropped]
    if total.target not in (operator.add, torch.add, "add") or total.kwargs or len(others) != 1:
        return None
    if normed.target not in _NORMS or len(normed.args) < 2 or normed.args[0] is not total:
        return None
    kind, names = _NORMS[normed.target]
    given = dict(zip(names, normed.args[2:], strict=False)) | normed.kwargs
    operands = x, others[0], given.get("weight"), given.get("bias")
    values: Any = [_torch.value_of(each) for each in (*operands, normed)]
    if not _fit(*values) or (shard and not holds(_torch.value_of(shard[len(shard) // 2 - 1]) == values[0].shape[-1])):
        return None
    eps = default_eps(kind, *values[:2]) if given.get("eps") is None else given["eps"]
    if type(eps) is not float or eps < 0:
        return None
    return *operands, kind, eps, p, None, words, token, None, shard


def _fit(x: Any, residual: Any, weight: Any, bias: Any, normed: Tensor) -> bool:
    """Whether the kernel takes these as they are, and gives the results that the separate calls do."""
    given = x, residual, weight, *(() if bias is None else (bias,))
    if not all(isinstance(each, Tensor) and _torch.is_fake(each) and each.dtype in DTYPES for each in given):
        return False
    if x.device.type not in ("cpu", "cuda") or any(each.device != x.device for each in given):
        return False
    if x.dim() < 2 or weight.dim() != 1 or type(width := weight.shape[0]) is not int or width not in _WIDTHS:
        return False
    is_same = x.dim() == residual.dim() and all(holds(a == b) for a, b in zip(x.shape, residual.shape, strict=True))
    is_narrower = x.dtype.itemsize == 2 and residual.dtype is torch.float32
    has_types = normed.dtype is residual.dtype and (x.dtype is residual.dtype or is_narrower)
    return is_same and has_types and holds(x.numel() > 0) and x.is_contiguous() and residual.is_contiguous()
