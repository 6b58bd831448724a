"""Keeps a traced backward pass from drawing a key a second time, which would give it another mask.

To save memory, torch.compile may recompute any operator in backward, and it rewinds the generator only for those inside
a checkpoint. Several settings ask for that, so we act on the outcome: backward is always given what a draw returned.
torch.cond and its kin run a whole branch again, and can be given nothing, so there a draw raises.
"""

import functools
import operator
import re
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch.fx import GraphModule, Node
from torch.utils.checkpoint import CheckpointPolicy

from c2dropout import _torch

_DRAWN_AGAIN = (
    "this backward pass would draw a dropout mask again without rewinding the generator, as that of torch.cond does, "
    "and the gradient would be wrong. Pass key= to the dropout"
)
_CHECKPOINTED = CheckpointPolicy.MUST_RECOMPUTE, CheckpointPolicy.PREFER_RECOMPUTE
_argument_names: dict[object, list[str]] = {}


def add_random_operator(target: object, schema: str) -> None:
    _argument_names[target] = re.findall(r"(\w+)(?:=[^,)]*)?[,)]", schema.partition("->")[0])


def argument_names(target: object) -> list[str]:
    """Those of one of our random operators. Anything else has none."""
    return _argument_names.get(target, []) if callable(target) else []


def protect(target: object, arguments: Sequence[Any]) -> None:
    """To be called wherever autograd sees one of our operators."""
    if not (torch.is_grad_enabled() and _draws(target, arguments)):
        return
    if not (_torch.is_fake(arguments[0]) or _torch.is_recorded()):
        return
    if _torch.is_in_backward() and _torch.is_recorded() and not _torch.is_compiling_graph():
        raise RuntimeError(_DRAWN_AGAIN)
    _install()


def _draws(target: object, arguments: Sequence[Any]) -> bool:
    if target not in _argument_names:
        return False
    given = dict(zip(_argument_names[target], arguments, strict=False))
    has_key = given.get("key") or (given["token"] is not None and given["token"].numel())
    return not has_key and (given.get("p") != 0 or given.get("ratio") is not None)


@functools.cache
def _install() -> None:
    _torch.before_partition(_save_draws)


def _save_draws(joint: GraphModule, saved: list[Node]) -> None:
    known = set(saved)
    backward: set[Node] = set()
    for node in joint.graph.nodes:
        if node.name.startswith("tangents") or not backward.isdisjoint(node.all_input_nodes):
            backward.add(node)
            if _has_a_draw_inside(node, joint):
                raise RuntimeError(_DRAWN_AGAIN)
        elif _is_random(node, joint) and node.meta.get("recompute") not in _CHECKPOINTED:
            saved.extend(each for each in _tensors_of(node) if each not in known)


def is_draw(node: Node) -> bool:
    """Whether it calls one of our operators, which takes a key from a generator."""
    return _draws(node.target, [each.meta.get("val") if isinstance(each, Node) else each for each in node.args])


def _is_random(node: Node, module: GraphModule) -> bool:
    return node.op == "call_function" and (is_draw(node) or _has_a_draw_inside(node, module))


def _has_a_draw_inside(node: Node, module: GraphModule) -> bool:
    parts = (operator.attrgetter(str(each.target))(module) for each in node.all_input_nodes if each.op == "get_attr")
    return any(_is_random(each, part) for part in parts if isinstance(part, GraphModule) for each in part.graph.nodes)


def _tensors_of(node: Node) -> Iterator[Node]:
    """A graph takes several results apart with getitem."""
    if isinstance(node.meta.get("val"), torch.Tensor):
        yield node
        return
    for user in node.users:
        if user.target is operator.getitem:
            yield from _tensors_of(user)
