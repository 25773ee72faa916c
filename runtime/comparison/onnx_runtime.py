"""A model's blobs as ONNX Runtime computes them."""

import os
from collections import Counter
from collections.abc import Collection, Mapping
from typing import Any

from recaffe.operators import Array, Spec
from recaffe.proto import NetDef, RecaffeError
from recaffe.proto.errors import optional_module
from recaffe.runtime.comparison.traces import Trace
from recaffe.runtime.graph.parsing import Parser, net_outputs
from recaffe.runtime.graph.writing import write_operators
from recaffe.runtime.onnx import workspace_to_onnx
from recaffe.runtime.onnx.files import load_model


def blobs_in_onnx_runtime(trace: Trace) -> dict[str, Array]:
    """Named as saved blobs are. An ONNX model runs from its own file, and any other is exported."""
    if (source := trace.inspection.model.onnx) is not None:
        model, path = load_model(source)
        return _run(model, trace.latest, trace.fed, path and path.parent)
    net, keys = _with_a_name_for_each_write(trace.inspection.model.predict)
    model = workspace_to_onnx(trace.weights, net, {name: Spec.of(x) for name, x in trace.fed.items()})
    return {keys[name]: array for name, array in _run(model, keys, trace.fed, None).items()}


def _with_a_name_for_each_write(net: NetDef) -> tuple[NetDef, dict[str, str]]:
    """Also the key of each name that stands for one value alone. Those that a sub-net uses cannot change."""
    graph = Parser(editing=True).parse(net)
    graph.set_results(net_outputs(net, graph))
    keys = {y: f"{y.name}#{node.origin.index}" for node in graph.nodes for y in node.outputs}
    for value, key in keys.items():
        value.name = value.name if value.is_result or value.is_bound else key
    renamed = NetDef(name=net.name, op=write_operators(graph, ()), external_input=net.external_input)
    renamed.external_output.extend(value.name for value in graph.results)
    counts = Counter(value.name for value in (*graph.inputs, *keys))
    return renamed, {y.name: key for y, key in keys.items() if counts[y.name] == 1}


def _run(
    source: Any, names: Collection[str], inputs: Mapping[str, Array], folder: os.PathLike[str] | None
) -> dict[str, Array]:
    """Those of `names` that its nodes give."""
    runtime, model = optional_module("onnxruntime", "onnxruntime"), type(source)()
    model.CopyFrom(source)
    wanted = [name for node in model.graph.node for name in node.output if name in names]
    declared = {output.name for output in model.graph.output}
    for name in wanted:
        if name not in declared:
            model.graph.output.add(name=name)
    options = runtime.SessionOptions()
    options.graph_optimization_level = runtime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level = 4  # its errors are raised as well
    if folder:
        options.add_session_config_entry("session.model_external_initializers_file_folder_path", str(folder))
    try:
        session = runtime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
        taken = {entry.name for entry in model.graph.input}
        arrays = session.run(wanted, {name: x for name, x in inputs.items() if name in taken})
    except Exception as error:  # its errors share no base class
        raise RecaffeError(f"ONNX Runtime cannot run the model: {error}") from None
    return dict(zip(wanted, arrays))
