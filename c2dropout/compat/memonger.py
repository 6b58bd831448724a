"""`caffe2.python.memonger`: passes that return a copy of a net which needs less memory. See docs/memory.md."""

import enum
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from c2dropout.core import Net
from c2dropout.core.building.net import as_net_definition
from c2dropout.core.building.references import Blobs, blob_name
from c2dropout.core.passes import memory, packing
from c2dropout.core.passes.dataflow import Dataflow
from c2dropout.core.passes.liveness import precedence
from c2dropout.core.runtime.blobs import PackedMask
from c2dropout.proto import as_message, caffe2_pb2, copy_of
from c2dropout.workspace.spaces import current

__all__ = [
    "AssignmentAlgorithm", "LiveRange", "collect_blob_sizes", "compute_interference_graph", "compute_statistics",
    "optimize_inference_fast", "optimize_inference_for_dag", "optimize_interference", "release_blobs_when_used",
    "share_grad_blobs", "topological_sort_traversal", "topological_sort_traversal_longest_path",
    "verify_graph_equality",
]  # fmt: skip


class AssignmentAlgorithm(enum.Enum):
    """How `optimize_interference` chooses which blobs share. The two differ only if it is given their sizes."""

    GREEDY = 0
    DYNAMIC_PROGRAMMING = 1


class LiveRange(NamedTuple):
    """The positions of a blob's first writer and last reader, and its size. Each is None if there is none to give."""

    defined: int | None
    used: int | None
    size: int | None


class Optimization(NamedTuple):
    net: caffe2_pb2.NetDef
    assignments: list[list[tuple[str, LiveRange]]]
    """For each blob of the new net, the blobs of the old one that it holds."""
    blob_assignments: dict[str, str]
    """The new name of each blob that was renamed."""


class Statistics(NamedTuple):
    baseline_nbytes: int
    optimized_nbytes: int


def _copy(net: Net | caffe2_pb2.NetDef) -> caffe2_pb2.NetDef:
    # Proto() makes a Net forget its blobs' names, which go stale when the caller gives it the result.
    return copy_of(net.Proto() if isinstance(net, Net) else as_net_definition(net))


def _as_scope(namescope: str) -> str:
    return namescope if not namescope or namescope.endswith("/") else f"{namescope}/"


def share_grad_blobs(
    net: Net | caffe2_pb2.NetDef,
    losses: Blobs,
    param_grads: Iterable[Any],
    namescope: str,
    dont_share_blobs: Blobs | None = None,
    share_activations: bool = False,
    blob_shapes: Mapping[Any, Sequence[int]] | None = None,
) -> caffe2_pb2.NetDef:
    """Returns a copy of a training net in which the gradients between layers share their memory.

    Args:
        net: A net that has its gradient operators.
        losses, param_grads, dont_share_blobs: Blobs to keep. A parameter's gradient may be sparse.
        namescope: Only blobs in this name scope are shared. An empty one has them all.
        share_activations: Shares the forward pass's blobs too, but for the outputs of the last two FC or Conv
            operators and of the last softmax.
        blob_shapes: Shapes by name, as from `InferShapesAndTypes`. They help to match blobs of one size.
    """
    made, kept = _copy(net), set[str]().union(*map(memory.names_in, (losses, param_grads, dont_share_blobs)))
    memory.share_gradients(made, kept, [_as_scope(namescope)], share_activations, memory.sizes_of(blob_shapes))
    return made


def optimize_inference_for_dag(
    net: Net | caffe2_pb2.NetDef, input_blobs: Blobs, namescope: str = ""
) -> caffe2_pb2.NetDef:
    """Returns a copy of a net in which the blobs between its inputs and its outputs share their memory.

    Args:
        net: Its external outputs are kept, and so are the blobs that it does not read.
        input_blobs: More blobs to keep.
        namescope: Only blobs in this name scope are shared. An empty one has them all.
    """
    made, scopes = _copy(net), [_as_scope(namescope)]
    memory.share_blobs(made, memory.names_in(input_blobs), lambda name, _: memory.scope_of(name, scopes))
    return made


def optimize_inference_fast(net: Net | caffe2_pb2.NetDef, static_blobs: Blobs) -> caffe2_pb2.NetDef:
    """Returns a copy of a net in which all temporary blobs share their memory.

    Args:
        net: Any net, with or without gradients.
        static_blobs: Blobs to keep.
    """
    return optimize_inference_for_dag(net, static_blobs)


def release_blobs_when_used(
    netproto: Net | caffe2_pb2.NetDef, dont_free_blobs: Blobs, selector_fun: Callable[[str], bool] | None = None
) -> caffe2_pb2.NetDef:
    """Returns a copy of a net with a Free operator after the last use of each temporary blob.

    Args:
        netproto: Any net, with or without gradients.
        dont_free_blobs: Blobs to keep.
        selector_fun: Gets a blob's name, and returns whether that blob may be freed.
    """
    memory.release_blobs(made := _copy(netproto), memory.names_in(dont_free_blobs), selector_fun)
    return made


def compute_interference_graph(ops: Iterable[caffe2_pb2.OperatorDef]) -> Any:
    """Returns a `networkx.DiGraph` in which a path leads from each operator to those that must run after it.

    Args:
        ops: A net's operators. Each node is a position among them, and has the operator as its attribute `op`.
    """
    import networkx  # Here, since it is slow to import and the other passes do without it.

    net = caffe2_pb2.NetDef(op=[as_message(op, caffe2_pb2.OperatorDef) for op in ops])
    graph = networkx.DiGraph()
    graph.add_nodes_from((position, {"op": op}) for position, op in enumerate(net.op))
    graph.add_edges_from(sorted(set(precedence(net))))
    return graph


def topological_sort_traversal(g: Any) -> list[int]:
    """Returns the operators' positions in the net's own order.

    Args:
        g: A graph from `compute_interference_graph`.
    """
    import networkx

    return list(networkx.lexicographical_topological_sort(g))


def topological_sort_traversal_longest_path(g: Any) -> list[int]:
    """Returns an order that finishes the longest branch first, and runs each of the others just before it is needed.

    Args:
        g: A graph from `compute_interference_graph`.
    """
    depths: dict[int, int] = {}
    for node in topological_sort_traversal(g):
        depths[node] = 1 + max((depths[each] for each in g.predecessors(node)), default=0)

    def deepest_last(nodes: Iterable[int]) -> list[tuple[int, bool]]:
        return [(node, False) for node in sorted(nodes, key=lambda node: (depths[node], -node))]

    order: dict[int, None] = {}
    stack = deepest_last(node for node in g if not g.out_degree(node))
    while stack:
        node, is_ready = stack.pop()
        if is_ready:
            order[node] = None
        elif node not in order:
            stack += [(node, True), *deepest_last(g.predecessors(node))]
    return list(order)


def _reorder(net: caffe2_pb2.NetDef, ordering_function: Callable[[Any], Iterable[int]]) -> None:
    graph = compute_interference_graph(net.op)
    edges, order = list(graph.edges), list(ordering_function(graph))
    if sorted(order) != list(range(len(net.op))):
        raise ValueError(f"ordering_function must return the position of each of the {len(net.op)} operators once")
    places = {position: place for place, position in enumerate(order)}
    for before, after in edges:
        if places[before] > places[after]:
            raise ValueError(f"ordering_function put operator {after} before operator {before}, which it must follow")
    memory.replace_operators(net, [net.op[position] for position in order])


def optimize_interference(
    net: Net | caffe2_pb2.NetDef,
    static_blobs: Blobs,
    ordering_function: Callable[[Any], Iterable[int]] | None = None,
    blob_sizes: Mapping[Any, int] | None = None,
    algo: AssignmentAlgorithm | None = None,
) -> Optimization:
    """Orders a net's operators, and then has all its temporary blobs share their memory.

    Args:
        net: Any net, with or without gradients.
        static_blobs: Blobs to keep.
        ordering_function: Gets the graph from `compute_interference_graph`, and returns a topological order of it.
            None keeps the net's order.
        blob_sizes: Sizes by name, as from `collect_blob_sizes`. They help to match blobs of one size.
        algo: GREEDY, the default, takes the best fit for one blob at a time. DYNAMIC_PROGRAMMING searches for a
            smaller total.

    Returns:
        A named tuple of the new `net`, its `assignments` for `compute_statistics`, and `blob_assignments`, which has
        the new name of each renamed blob.

    Raises:
        ValueError: If the order is not a topological one, or `algo` is unknown.
    """
    is_greedy = algo is None or AssignmentAlgorithm(algo) is AssignmentAlgorithm.GREEDY
    made, sizes = _copy(net), {blob_name(blob): int(size) for blob, size in (blob_sizes or {}).items()}
    if ordering_function is not None:
        _reorder(made, ordering_function)
    flow = Dataflow(made, ())
    ranges = {name: LiveRange(*flow.lifetime(name), sizes.get(name)) for name in _listed_blobs(made)}
    pack = packing.pack_greedily if is_greedy else packing.pack_by_search
    shared = memory.share_blobs(made, memory.names_in(static_blobs), sizes=sizes, pack=pack)
    renames = {name: new for new, names in shared.items() for name in names}
    groups = [*shared.values(), *([name] for name in ranges if name not in renames)]
    return Optimization(made, [[(name, ranges[name]) for name in group] for group in groups], renames)


def _listed_blobs(net: caffe2_pb2.NetDef) -> Iterable[str]:
    return dict.fromkeys(name for op in net.op for name in (*op.input, *op.output))


def _bytes_in(name: str) -> int:
    value = blob.value if (blob := current().blobs.get(name)) is not None else None
    value = value.bits if isinstance(value, PackedMask) else value
    return int(value.nbytes) if isinstance(value, Tensor | np.ndarray) else 0


def collect_blob_sizes(net: Net | caffe2_pb2.NetDef) -> dict[str, int]:
    """Returns the bytes that each blob of a net holds in the current workspace. One with no tensor or mask has 0.

    Args:
        net: A net that has run.
    """
    return {name: _bytes_in(name) for name in _listed_blobs(as_net_definition(net))}


def compute_statistics(assignments: Iterable[Iterable[tuple[str, LiveRange]]]) -> Statistics:
    """Returns the bytes that a net's blobs need without and with sharing: `baseline_nbytes` and `optimized_nbytes`.

    Args:
        assignments: From `optimize_interference`. The net that it was given must have run in the current workspace.
    """
    sizes = [[_bytes_in(name) for name, _ in group] for group in assignments]
    return Statistics(sum(map(sum, sizes)), sum(max(group, default=0) for group in sizes))


def verify_graph_equality(net_a: Net | caffe2_pb2.NetDef, net_b: Net | caffe2_pb2.NetDef) -> bool:
    """Returns whether two nets have the same operators, each of which reads the same outputs of the others.

    Args:
        net_a, net_b: The nets. Their operators' types, engines and devices count. Names and arguments do not.
    """

    def wiring(net: caffe2_pb2.NetDef) -> list[object]:
        sources: dict[str, tuple[int, int]] = {}
        found: list[object] = []
        for position, op in enumerate(net.op):
            found.append((op.type, op.engine, op.device_option, [sources.get(name) for name in op.input]))
            sources.update({name: (position, output) for output, name in enumerate(op.output)})
        return found

    return wiring(as_net_definition(net_a)) == wiring(as_net_definition(net_b))
