"""`caffe2.python.net_drawer`: nets as pydot graphs. Scripts that only import it need no pydot."""

import importlib
import json
from collections.abc import Callable, Iterable
from typing import Any, TypeAlias

from c2dropout.core import Net
from c2dropout.proto import caffe2_pb2

__all__ = [
    "BLOB_STYLE", "OP_STYLE", "GetBlobNodeProducer", "GetOpNodeProducer", "GetPydotGraph", "GetPydotGraphMinimal",
]  # fmt: skip

OP_STYLE = {"shape": "box", "style": "filled", "fillcolor": "lightsteelblue"}
BLOB_STYLE = {"shape": "ellipse"}

Drawable: TypeAlias = Net | caffe2_pb2.NetDef | Iterable[caffe2_pb2.OperatorDef]
OpNodeProducer = Callable[[caffe2_pb2.OperatorDef, int], Any]
BlobNodeProducer = Callable[..., Any]


def _pydot() -> Any:
    try:
        return importlib.import_module("pydot")
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError("drawing a net needs pydot: pip install 'c2dropout[drawing]'") from error


def _quoted(text: str) -> str:
    # Unquoted, a colon in a name would select a port of another node.
    return json.dumps(text, ensure_ascii=False)


def _start(source: Drawable, name: str | None, rankdir: str) -> tuple[Any, Iterable[caffe2_pb2.OperatorDef]]:
    net: Any = source.Proto() if hasattr(source, "Proto") else source
    title = name or getattr(net, "name", "") or "unnamed"
    return _pydot().Dot(_quoted(title), rankdir=rankdir), getattr(net, "op", net)


def GetOpNodeProducer(append_output: bool, **kwargs: Any) -> OpNodeProducer:
    """Makes operators' nodes with these Graphviz attributes. With `append_output`, they list their outputs."""

    def produce(op: caffe2_pb2.OperatorDef, op_id: int) -> Any:
        title = f"{op.name}/{op.type}" if op.name else op.type
        lines = [f"{title} (op#{op_id})", *(op.output if append_output else ())]
        return _pydot().Node(_quoted("\n".join(lines)), **kwargs)

    return produce


def GetBlobNodeProducer(**kwargs: Any) -> BlobNodeProducer:
    """Makes blobs' nodes with these Graphviz attributes."""
    return lambda node_name, label: _pydot().Node(node_name, label=label, **kwargs)


def GetPydotGraph(
    operators_or_net: Drawable,
    name: str | None = None,
    rankdir: str = "LR",
    op_node_producer: OpNodeProducer | None = None,
    blob_node_producer: BlobNodeProducer | None = None,
) -> Any:
    """Operators and blobs. A blob gets a new node each time that it is written, so there are no cycles."""
    graph, operators = _start(operators_or_net, name, rankdir)
    op_node = op_node_producer or GetOpNodeProducer(False, **OP_STYLE)
    blob_node = blob_node_producer or GetBlobNodeProducer(**BLOB_STYLE)
    versions: dict[str, list[Any]] = {}

    def new_version(blob: str) -> Any:
        nodes = versions.setdefault(blob, [])
        nodes.append(blob_node(_quoted(f"{blob}#{len(nodes)}"), label=_quoted(blob)))
        graph.add_node(nodes[-1])
        return nodes[-1]

    for position, op in enumerate(operators):
        graph.add_node(node := op_node(op, position))
        for blob in op.input:
            graph.add_edge(_pydot().Edge(versions[blob][-1] if blob in versions else new_version(blob), node))
        for blob in op.output:
            graph.add_edge(_pydot().Edge(node, new_version(blob)))
    return graph


def GetPydotGraphMinimal(
    operators_or_net: Drawable,
    name: str | None = None,
    rankdir: str = "LR",
    minimal_dependency: bool = False,
    op_node_producer: OpNodeProducer | None = None,
) -> Any:
    """Operators only. With `minimal_dependency`, an edge that a longer path implies is left out."""
    graph, operators = _start(operators_or_net, name, rankdir)
    op_node = op_node_producer or GetOpNodeProducer(False, **OP_STYLE)
    nodes: list[Any] = []
    ancestors: list[set[int]] = []
    writers: dict[str, int] = {}
    for position, op in enumerate(operators):
        nodes.append(op_node(op, position))
        graph.add_node(nodes[-1])
        parents = {writers[blob] for blob in op.input if blob in writers}
        indirect = {ancestor for parent in parents for ancestor in ancestors[parent]}
        for parent in sorted(parents - indirect if minimal_dependency else parents):
            graph.add_edge(_pydot().Edge(nodes[parent], nodes[-1]))
        ancestors.append(parents | indirect)
        writers.update(dict.fromkeys(op.output, position))
    return graph
