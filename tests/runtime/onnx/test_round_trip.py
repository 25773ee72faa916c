"""Whatever was imported exports again: ONNX's node tests go in and out, and must still pass."""

import collections
import contextlib
import copy
import warnings

import numpy as np
import onnx
import pytest
from onnx.backend.test.case.node import collect_testcases
from onnx_checks import dimensions, in_onnx_runtime, results

from recaffe.operators import Spec
from recaffe.runtime.onnx import UntranslatableError, from_onnx, to_onnx


@pytest.fixture(scope="module")
def cases():
    """By operator. Bernoulli's outputs are one runtime's draws."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        everything = collect_testcases(None)
    found = collections.defaultdict(list)
    for case in everything:
        if "_expanded" not in case.name and "bernoulli" not in case.name:
            found[case.model.graph.node[0].op_type].append(case)
    return found


def arrays(values):
    return [
        onnx.numpy_helper.to_array(v) if isinstance(v, onnx.TensorProto) else np.asarray(v) for v in values
    ]


def agree(got, want, case):
    return all(
        (a.shape, a.dtype) == (b.shape, b.dtype) and np.allclose(a, b, case.rtol, case.atol, equal_nan=True)
        for a, b in zip(got, want, strict=True)
    )


def passes_in_onnx_runtime(model, feeds, case):
    try:
        found = in_onnx_runtime(model, feeds)
    except Exception:  # its errors share no base class
        return False
    return agree(found, arrays(case.data_sets[0][1]), case)


def as_published(model, feeds):
    """With all inputs but the first as weights, and a name for the size of its first axis."""
    model = copy.deepcopy(model)
    model.graph.initializer.extend(onnx.numpy_helper.from_array(feeds.pop(k), k) for k in list(feeds)[1:])
    del model.graph.input[1:]
    for shape in (end.type.tensor_type.shape for end in model.graph.input):
        if len(shape.dim) > 1:
            shape.dim[0].dim_param = "batch"
    return model


def imported(cases, has_weights):
    """The first of the cases that can be, with its model and its feeds."""
    for case in cases:
        with contextlib.suppress(UntranslatableError):
            from_onnx(case.model)
            feeds = dict(zip((end.name for end in case.model.graph.input), arrays(case.data_sets[0][0])))
            source = as_published(case.model, feeds) if has_weights else case.model
            return case, source, feeds, from_onnx(source)
    return None


@pytest.mark.parametrize("has_weights", [False, True])
def test_a_node_test_of_each_operator_passes_after_a_round_trip(cases, has_weights):
    """Where ONNX Runtime fails the test as it was, the model is imported once more."""
    tried = [imported(each[::-1] if has_weights else each, has_weights) for each in cases.values()]
    wrong = []
    for case, source, feeds, nets in filter(None, tried):
        dims = dimensions(source.graph.input) if has_weights else None
        model = to_onnx(*nets, {name: Spec.of(x) for name, x in feeds.items()}, dims)
        onnx.shape_inference.infer_shapes(model, check_type=True, strict_mode=True)
        if not passes_in_onnx_runtime(model, feeds, case) and (
            passes_in_onnx_runtime(source, feeds, case)
            or not agree(results(*from_onnx(model), feeds), results(*nets, feeds), case)
        ):
            wrong.append(case.name)
    assert not wrong and sum(map(bool, tried)) > 140
