"""A net as a Graphviz picture. It needs recaffe[draw], and for anything but DOT text the `dot` program."""

import contextlib
import itertools
import shutil
import subprocess
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from recaffe.operators import Spec
from recaffe.operators.layout import Windowed
from recaffe.operators.signature import by_name
from recaffe.proto import RecaffeError
from recaffe.proto.errors import optional_module
from recaffe.runtime.graph.ir import Graph, Node, Value
from recaffe.runtime.graph.parsing import Foreign
from recaffe.runtime.tools.inspection import Inspection, Sketch
from recaffe.runtime.tools.text import printable, shape_text

OPERATOR_STYLE = {"shape": "box", "style": '"filled,rounded"', "fillcolor": '"#dbe9f6"', "color": '"#4a7fb0"'}
_LACKING_STYLE = OPERATOR_STYLE | {"fillcolor": '"#fbe0dd"', "color": '"#c53030"'}
BLOB_STYLE = {"shape": "ellipse", "color": '"#888888"'}


def label(*lines: str) -> str:
    """Lines as a quoted DOT string, so that a name is never read as markup."""
    escaped = (
        printable(line).replace("\\", "\\\\").replace('"', '\\"').replace("&", "&amp;") for line in lines
    )
    return '"' + "\\n".join(escaped) + '"'


def draw(
    inspection: Inspection,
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
    net, skipped, numbers = inspection.model.predict, set(hidden), itertools.count()
    sketches = inspection.sketches(inputs or {})
    picture = pydot.Dot("net", graph_type="digraph", rankdir=direction, label=label(net.name), labelloc="t")
    picture.set_node_defaults(fontname="Helvetica", fontsize=11)
    picture.set_edge_defaults(fontname="Helvetica", fontsize=9)

    def add(frame: Any, made: Any, text: str, style: Mapping[str, str]) -> Any:
        node = made or pydot.Node(f"n{next(numbers)}", label=text, **style)
        frame.add_node(node)
        return node

    def add_blob(frame: Any, value: Value) -> Any:
        text = label(value.name, *_shape(sketches.get(value)))
        return add(frame, blob_node and blob_node(value), text, BLOB_STYLE)

    def add_graph(frame: Any, graph: Graph, owner: Any) -> None:
        """What a sub-net reads comes from `owner`, its operator."""
        shown = (value for value in graph.inputs if value.name not in skipped)
        sources = {value: owner or add_blob(frame, value) for value in shown}
        for node in graph.nodes:
            style = _LACKING_STYLE if _is_lacking(node, inspection) else OPERATOR_STYLE
            box = add(frame, operator_node and operator_node(node), _operator_label(node, sketches), style)
            for value in filter(sources.__contains__, dict.fromkeys(node.inputs)):
                text = label(*_shape(sketches.get(value))) if value.producer and not blobs else '""'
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

    add_graph(picture, inspection.graph, None)
    return picture


def _is_lacking(node: Node, inspection: Inspection) -> bool:
    """An ONNX operator may also be left untranslated only because it follows one that is lacking."""
    lacking = inspection.model.lacking
    return isinstance(node.op, Foreign) and (not lacking or node.origin.type in lacking)


def _shape(sketch: Sketch | None) -> Iterator[str]:
    if sketch:
        yield shape_text(sketch.shape)


def _operator_label(node: Node, sketches: Mapping[Value, Sketch]) -> str:
    lines = [f"{node.origin.type} #{node.origin.index}", node.origin.layer]
    if isinstance(node.op, Windowed):
        with contextlib.suppress(RecaffeError):  # its kernel is that of weights which are not at hand
            lines.append(_window(node.op, [sketches.get(value) for value in node.inputs]))
    return label(*lines)


def _window(op: Windowed, inputs: Sequence[Sketch | None]) -> str:
    """As in "kernel 3x3, stride 2x2"."""
    if getattr(op, "global_pooling", False):
        return "global"
    ports = by_name(op.signature.inputs, inputs)
    w: Any = ports.get("w")
    ranks = (len(known.shape) - 2 for known in (ports.get("x"), w) if known)
    rank = len(op.kernels) or len(op.strides) or next(ranks, 2)
    is_implied = w and not (op.kernel or op.kernels or op.kernel_h)
    kernel, stride, dilation = op.steps(rank, op.split(Spec(w.shape))[2] if is_implied else None)
    parts = [f"kernel {shape_text(kernel)}", f"stride {shape_text(stride)}"]
    parts += [f"dilation {shape_text(dilation)}"] * (max(dilation) > 1)
    groups = getattr(op, "group", 1)
    return ", ".join(parts + [f"{groups} groups"] * (groups > 1))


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
