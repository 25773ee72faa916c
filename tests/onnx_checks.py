"""Exporting a net, and comparing the model's results with the net's."""

import functools

import onnx
import onnxruntime
from helpers import assert_close, net, workspace_on

from recaffe.operators import Spec
from recaffe.runtime.graph.writing import exact_fills
from recaffe.runtime.onnx import from_onnx, to_onnx


def session(model):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    return onnxruntime.InferenceSession(model.SerializeToString(), options)


def in_onnx_runtime(model, feeds):
    return session(model).run(None, feeds)


def loaded(init, predict, feeds, engine="REFERENCE"):
    workspace = workspace_on(engine)
    workspace.run_net_once(init)
    for name, x in feeds.items():
        workspace.feed_blob(name, x)
    workspace.create_net(predict)
    workspace.run_net(predict.name)
    return workspace


def results(init, predict, feeds):
    return list(map(loaded(init, predict, feeds).fetch_blob, predict.external_output))


def fills(**weights):
    return net(*(fill for name, x in weights.items() for fill in exact_fills(name, x)), name="init")


def dimensions(declared):
    """0 for a size that is unknown."""
    return {
        end.name: [d.dim_param or d.dim_value for d in end.type.tensor_type.shape.dim] for end in declared
    }


def exported(init, predict, feeds, dims=None):
    model = to_onnx(init, predict, {name: Spec.of(x) for name, x in feeds.items()}, dims)
    onnx.checker.check_model(model, full_check=True)
    return model


def check(init, predict, feeds, *other_feeds, dims=None):
    """The model gives the net's results in ONNX Runtime, and again once it is imported."""
    model = exported(init, predict, feeds, dims)
    nets = from_onnx(model)
    runners = [lambda given: results(*nets, given)]
    sizes = (onnx.helper.get_node_attr_value(n, "size") for n in model.graph.node if n.op_type == "LRN")
    if all(size % 2 for size in sizes):  # ONNX Runtime has only odd ones
        runners.append(functools.partial(session(model).run, None))
    for given in (feeds, *other_feeds):
        expected = results(init, predict, given)
        for outputs in (run(given) for run in runners):
            for name, got, want in zip(predict.external_output, outputs, expected, strict=True):
                assert got.dtype == want.dtype, name
                assert_close(got, want, 1e-4, name)
    return model
