"""What becomes of our operators in Inductor's graphs, just before it generates code.

A plain dropout becomes a draw of bits and a multiplication, which Inductor fuses with its neighbours. Under CUDA
graphs, keys that are not constants move into one tensor, since each new value of a number would need another graph.
"""

import functools
import math
import operator
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

from c2dropout import _torch
from c2dropout.functional.ops import dropout, recomputation, registration
from c2dropout.functional.ops.rewriting import fuse_norms, holds
from c2dropout.kernels.mask.key import from_words, signed
from c2dropout.kernels.mask.layout import canonical_axes, mask_shape
from c2dropout.kernels.mask.rules import rule_for
from c2dropout.kernels.operands import real_type

_WORD = 32


def install() -> None:
    """To be called wherever one of our operators is traced."""
    if _torch.is_compiling_graph():  # Inductor is slow to import.
        _install()


@functools.cache
def _install() -> None:
    _torch.before_differentiation(fuse_norms)
    _torch.before_code_generation(_rewrite)


def _rewrite(graph: Graph, has_cuda_graphs: bool) -> None:
    _torch.replace_calls(graph, dropout.FORWARD, _is_forward_fused, _forward)
    _torch.replace_calls(graph, dropout.BACKWARD, _is_backward_fused, _backward)
    _keep_draws_in_order(graph)
    if has_cuda_graphs:
        _move_keys_into_tensors(graph)


def _unpacks_well(x: Tensor, axes: Sequence[int]) -> bool:
    """On the CPU, Inductor uses vectors only if each has one bit of the mask, or one word's."""
    if x.device.type not in ("cpu", "cuda") or not holds(x.numel() > 0):
        return False
    if axes:
        return x.is_cuda or (x.is_contiguous() and x.dim() - 1 in canonical_axes(axes, x.dim()))
    return x.dim() > 0 and x.is_contiguous() and holds((x.numel() if x.is_cuda else x.shape[-1]) % _WORD == 0)


def _is_forward_fused(node: Any) -> bool:
    x, _, axes, _, save_bits, *rest = node.args
    has_generator = node.kwargs.get("generator") is not None or (len(rest) > 2 and rest[2] is not None)
    if not save_bits or has_generator or not _unpacks_well(x.meta["val"], axes):
        return False
    # With nothing to share a pass with, our own kernel is faster: it draws while it waits for memory.
    results = [each for each in node.users if each.target is operator.getitem and each.args[1] == 0]
    return any(map(_is_pointwise, [_source_of(x), *(user for each in results for user in _users_of(each))]))


def _is_backward_fused(node: Any) -> bool:
    grad, saved, _, axes, *_ = node.args
    return saved.meta["val"].dtype is torch.uint8 and _unpacks_well(grad.meta["val"], axes)


def _only_views(node: Node) -> bool:
    return getattr(node.target, "is_view", False)


def _is_pointwise(node: Node) -> bool:
    return torch.Tag.pointwise in getattr(node.target, "tags", ()) or "convert_element_type" in str(node.target)


def _source_of(node: Any) -> Any:
    return _source_of(node.args[0]) if _only_views(node) else node


def _users_of(node: Node) -> Iterator[Node]:
    for user in node.users:
        yield from _users_of(user) if _only_views(user) else (user,)


def _forward(
    x: Tensor,
    p: float,
    axes: list[int],
    alpha: bool,
    _: bool,
    key: list[int],
    token: Tensor | None,
    generator: None = None,
    shard: Sequence[int] = (),
) -> tuple[Tensor, Tensor]:
    bits = dropout.DRAW_BITS(x.new_empty(0), list(x.shape), p, axes, key, token, list(shard))
    rule, kept = rule_for(p, "alpha" if alpha else "plain"), _unpacked(bits, x, axes)
    y = x * _either(kept, rule.scale, 0.0, x)
    if rule.shifted:
        y = y + _either(kept, rule.kept_shift, rule.dropped_shift, x)
    return y.to(x.dtype), bits


def _backward(grad: Tensor, bits: Tensor, p: float, axes: list[int], alpha: bool, shard: Sequence[int] = ()) -> Tensor:
    scale = rule_for(p, "alpha" if alpha else "plain").scale
    return (grad * _either(_unpacked(bits, grad, axes), scale, 0.0, grad)).to(grad.dtype)


def _either(kept: Tensor, if_kept: float, if_dropped: float, x: Tensor) -> Tensor:
    """In the type of the arithmetic on `x`."""
    first, second = (x.new_full((1,) * x.dim(), each, dtype=real_type(x.dtype)) for each in (if_kept, if_dropped))
    return torch.where(kept, first, second)


def _unpacked(bits: Tensor, x: Tensor, axes: Sequence[int]) -> Tensor:
    """Bools in the mask's shape."""
    shape = mask_shape(x.shape, canonical_axes(axes, x.dim()))
    size = math.prod(shape)
    words, width = (bits[: size // 8].view(torch.int32), _WORD) if holds(size % _WORD == 0) else (bits.int(), 8)
    spread = (words[:, None] >> torch.arange(width, dtype=torch.int32, device=x.device)) & 1
    return spread.view(-1)[:size].view(shape) != 0


def _keep_draws_in_order(graph: Graph) -> None:
    """As in eager code. Each one's token becomes an empty slice of the last one's result, so that it must wait."""
    latest: dict[torch.device, Any] = {}
    for node in list(graph.nodes):
        if node.op != "call_function" or not recomputation.is_draw(node):
            continue
        device = node.args[0].meta["val"].device
        if (earlier := latest.get(device)) is not None:
            if not isinstance(results := earlier.meta["val"], Tensor):
                with graph.inserting_after(earlier):
                    earlier = _torch.add_call(graph, operator.getitem, (earlier, len(results) - 1))
            with graph.inserting_before(node):
                token = _torch.add_call(graph, _torch.aten.slice.Tensor, (earlier, 0, 0, 0))
            node.update_arg(recomputation.argument_names(node.target).index("token"), token)
        latest[device] = node


def _move_keys_into_tensors(graph: Graph) -> None:
    """Each device's is filled at the start, where the graph is cut anyway for an operator that cannot be captured."""
    by_device: dict[torch.device, list[tuple[Any, int]]] = {}
    for node in graph.nodes:
        # A checkpoint's draws are arguments of an operator that saves the generator's state.
        for first, target in enumerate([node.target, *node.args[:2]]):
            if (at := registration.position_of_key(target)) is not None:
                words = [each for each in node.args[first + at] if isinstance(each, Node)]
                if words and all(map(_is_known_at_start, words)):
                    by_device.setdefault(node.args[first].meta["val"].device, []).append((node, first + at))
    start = next(node for node in graph.nodes if node.op != "placeholder")
    for device, calls in by_device.items():
        with graph.inserting_before(start):
            keys = [[_copied(graph, word) for word in node.args[at]] for node, at in calls]
            arguments = [word for words in keys for word in words], [len(words) for words in keys], device
            table = _torch.add_call(graph, KEY_TABLE, arguments)
        for row, (node, at) in enumerate(calls):
            with graph.inserting_before(node):
                node.update_arg(at + 1, _torch.add_call(graph, _torch.aten.select.int, (table, 0, row)))
            node.update_arg(at, [])
    graph.eliminate_dead_code(lambda node: node.op != "call_function" or not _is_number(node))


def _is_number(node: Node) -> bool:
    return isinstance(node.meta.get("val"), torch.SymInt) and not node.meta.get("unbacked_bindings")


def _is_known_at_start(node: Node) -> bool:
    if node.op == "placeholder":
        return True
    return _is_number(node) and all(map(_is_known_at_start, node.all_input_nodes))


def _copied(graph: Graph, word: Any) -> Any:
    if not isinstance(word, Node) or word.op == "placeholder":
        return word
    return graph.node_copy(word, functools.partial(_copied, graph))


def _key_table(words: list[int], lengths: list[int], device: torch.device) -> Tensor:
    rest = iter(words)
    keys = [from_words([next(rest) for _ in range(length)]) for length in lengths]
    table = torch.tensor([[signed(key.seed), signed(key.offset)] for key in keys], dtype=torch.int64, device="cpu")
    return table.to(device, non_blocking=True)


# A seed and an offset for each of several keys, whose words are as key.to_words gives them.
KEY_TABLE = registration.define(
    "key_table(SymInt[] words, int[] lengths, Device device) -> Tensor",
    run=_key_table,
    fake=lambda _, lengths, device: torch.empty(len(lengths), 2, dtype=torch.int64, device=device),
    attach=lambda table, *_: table,
    tags=[torch.Tag.cudagraph_unsafe],
)
registration.when_traced.append(install)
