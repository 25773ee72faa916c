"""A net as a Graphviz picture. It needs recaffe[draw], and for anything but DOT text the `dot` program."""

import itertools
import shutil
import subprocess
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from recaffe.operators import Spec
from recaffe.proto import NetDef, RecaffeError
from recaffe.proto.errors import optional_module
from recaffe.runtime.graph.inference import infer_what_is_known
from recaffe.runtime.graph.ir import Graph, Node, Value
from recaffe.runtime.graph.parsing import Parser
from recaffe.runtime.tools.text import printable, shape_text

OPERATOR_STYLE = {"shape": "box", "style": '"filled,rounded"', "fillcolor": '"#dbe9f6"', "color": '"#4a7fb0"'}
BLOB_STYLE = {"shape": "ellipse", "color": '"#888888"'}


def label(*lines: str) -> str:
    """Lines as a quoted DOT string, so that a name is never read as markup."""
    escaped = (
        printable(line).replace("\\", "\\\\").replace('"', '\\"').replace("&", "&amp;") for line in lines
    )
    return '"' + "\\n".join(escaped) + '"'


def draw(
    net: NetDef,
    inputs: Mapping[str, Spec] | None = None,
    *,
    hidden: Iterable[str] = (),
    blobs: bool = False,
    direction: str = "TB",
    operator_node: Callable[[Node], Any] | None = None,
    blob_node: Callable[[Value], Any] | None = None,
) -> Any:
    """A pydot graph. Blobs between operators are edges, or with `blobs` nodes; `hidden` ones are left out.

    Shapes are shown as far as they follow from `inputs`. Sub-nets are drawn inside a frame.
    """
    pydot = optional_module("pydot", "draw")
    graph, skipped, numbers = Parser(editing=True).parse(net), set(hidden), itertools.count()
    for value in graph.inputs:
        value.spec = (inputs or {}).get(value.name)
    infer_what_is_known(graph)
    picture = pydot.Dot("net", graph_type="digraph", rankdir=direction, label=label(net.name), labelloc="t")
    picture.set_node_defaults(fontname="Helvetica", fontsize=11)
    picture.set_edge_defaults(fontname="Helvetica", fontsize=9)

    def add(frame: Any, made: Any, text: str, style: Mapping[str, str]) -> Any:
        node = made or pydot.Node(f"n{next(numbers)}", label=text, **style)
        frame.add_node(node)
        return node

    def add_blob(frame: Any, value: Value) -> Any:
        return add(frame, blob_node and blob_node(value), label(value.name, *_shape(value)), BLOB_STYLE)

    def add_graph(frame: Any, graph: Graph, owner: Any) -> None:
        """What a sub-net reads comes from `owner`, its operator."""
        shown = (value for value in graph.inputs if value.name not in skipped)
        sources = {value: owner or add_blob(frame, value) for value in shown}
        for node in graph.nodes:
            box = add(frame, operator_node and operator_node(node), _operator_label(node), OPERATOR_STYLE)
            for value in filter(sources.__contains__, dict.fromkeys(node.inputs)):
                text = label(*_shape(value)) if value.producer and not blobs else '""'
                picture.add_edge(pydot.Edge(sources[value], box, label=text))
            for index, value in enumerate(node.outputs):
                is_end = value.name in net.external_output or not (value.uses or index or node.bodies)
                sources[value] = add_blob(frame, value) if blobs or is_end else box
                if sources[value] is not box:
                    picture.add_edge(pydot.Edge(box, sources[value]))
            for name, body in node.bodies.items():
                inner = pydot.Cluster(f"c{next(numbers)}", label=label(name), style="dashed")
                add_graph(inner, body, box)
                frame.add_subgraph(inner)

    add_graph(picture, graph, None)
    return picture


def _shape(value: Value) -> Iterator[str]:
    if value.spec:
        yield shape_text(value.spec.shape)


def _operator_label(node: Node) -> str:
    origin = node.origin
    return label(f"{origin.type} #{origin.index}", origin.name or next(iter(origin.outputs), ""))


def render(picture: Any, kind: str) -> bytes:
    """The bytes of a file of this kind: dot, svg, png or pdf."""
    text: bytes = picture.to_string().encode()
    if kind == "dot":
        return text
    if not shutil.which("dot"):
        raise RecaffeError(
            f"making {kind} needs Graphviz's `dot` program; install graphviz, or write a .dot file"
        )
    done = subprocess.run(["dot", f"-T{kind}"], input=text, capture_output=True)
    if done.returncode:
        raise RecaffeError(f"Graphviz failed: {done.stderr.decode(errors='replace')[:300]}")
    return done.stdout
