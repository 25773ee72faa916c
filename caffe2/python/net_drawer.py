"""Pictures of nets and plans, as pydot graphs. They need recaffe[draw]."""

import itertools
import json
from collections.abc import Callable
from typing import Any

from caffe2.python._handles import as_message
from recaffe.proto import NetDef, OperatorDef, RecaffeError
from recaffe.proto.caffe2_pb2 import ExecutionStep, PlanDef
from recaffe.proto.errors import optional_module
from recaffe.runtime.loading import ModelFiles
from recaffe.runtime.tools.drawing import BLOB_STYLE, OPERATOR_STYLE, draw, label, render
from recaffe.runtime.tools.inspection import Inspection

OP_STYLE = OPERATOR_STYLE
__all__ = [
    "BLOB_STYLE",
    "OP_STYLE",
    "GetGraphInJson",
    "GetGraphPngSafe",
    "GetOpNodeProducer",
    "GetPlanGraph",
    "GetPydotGraph",
    "GetPydotGraphMinimal",
]


def _as_net(operators_or_net: Any, name: str | None = None) -> NetDef:
    given = as_message(operators_or_net)
    return NetDef(name=name or getattr(given, "name", ""), op=getattr(given, "op", given))


def GetOpNodeProducer(append_output: bool, **kwargs: Any) -> Callable[[OperatorDef, int], Any]:
    """A function from an operator and its index to a pydot node, with `kwargs` as its style."""

    def produce(op: OperatorDef, op_id: int) -> Any:
        text = label(
            f"{op.name + '/' if op.name else ''}{op.type} (op#{op_id})", *list(op.output) * append_output
        )
        return optional_module("pydot", "draw").Node(f"op{next(numbers)}", label=text, **kwargs)

    numbers = itertools.count()
    return produce


def _draw(net: NetDef, rankdir: str, op_node_producer: Any, **options: Any) -> Any:
    producer = op_node_producer and (lambda node: op_node_producer(node.origin.definition, node.origin.index))
    return draw(Inspection(ModelFiles(None, net)), direction=rankdir, operator_node=producer, **options)


def GetPydotGraph(
    operators_or_net: Any,
    name: str | None = None,
    rankdir: str = "LR",
    op_node_producer: Any = None,
    blob_node_producer: Any = None,
) -> Any:
    """Every operator, and every value of every blob."""
    numbers = itertools.count()
    producer = blob_node_producer and (lambda x: blob_node_producer(f"b{next(numbers)}", label=label(x.name)))
    return _draw(_as_net(operators_or_net, name), rankdir, op_node_producer, blobs=True, blob_node=producer)


def GetPydotGraphMinimal(
    operators_or_net: Any,
    name: str | None = None,
    rankdir: str = "LR",
    minimal_dependency: bool = False,
    op_node_producer: Any = None,
) -> Any:
    """The operators and the net's outputs. Every dependency is drawn, whatever `minimal_dependency` is."""
    net = _as_net(operators_or_net, name)
    return _draw(net, rankdir, op_node_producer, hidden=[blob for op in net.op for blob in op.input])


def GetPlanGraph(plan_def: PlanDef, name: str | None = None, rankdir: str = "TB") -> Any:
    """Each step, with an edge to each of its nets and substeps."""
    pydot, numbers = optional_module("pydot", "draw"), itertools.count()
    picture = pydot.Dot("plan", graph_type="digraph", rankdir=rankdir, label=label(name or plan_def.name))

    def add(part: ExecutionStep | str) -> Any:
        is_net = isinstance(part, str)
        text = label(part) if isinstance(part, str) else label(part.name, f"x{part.num_iter or 1}")
        picture.add_node(node := pydot.Node(f"n{next(numbers)}", label=text, **OP_STYLE if is_net else {}))
        if not isinstance(part, str):
            for child in [*map(add, part.network), *map(add, part.substep)]:
                picture.add_edge(pydot.Edge(node, child))
        return node

    for step in plan_def.execution_step:
        add(step)
    return picture


def GetGraphPngSafe(func: Callable[..., Any], *args: Any, **kwargs: Any) -> bytes | None:
    """The picture that `func` makes, or None if it cannot be drawn here."""
    try:
        return render(func(*args, **kwargs), "png")
    except RecaffeError:
        return None


def GetGraphInJson(operators_or_net: Any, output_filepath: str) -> None:
    """Write the nodes and edges of `GetPydotGraph`."""
    picture = GetPydotGraph(operators_or_net)
    nodes = [node for node in picture.get_nodes() if node.get_label()]
    ids = {node.get_name(): index for index, node in enumerate(nodes)}
    edges = [{"source": ids[e.get_source()], "target": ids[e.get_destination()]} for e in picture.get_edges()]
    listed = [
        {"id": index, "label": node.get_label()[1:-1], "type": "op" if node.get_shape() == "box" else "blob"}
        for index, node in enumerate(nodes)
    ]
    with open(output_filepath, "w") as file:
        json.dump({"nodes": listed, "edges": edges}, file)
