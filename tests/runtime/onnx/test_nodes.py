"""ONNX's own node tests, for every operator that is imported."""

import warnings

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx.backend.test.case.node import collect_testcases

from caffe2.python.onnx import backend
from recaffe.runtime.onnx import UntranslatableError
from recaffe.runtime.onnx.functions import is_defined
from recaffe.runtime.onnx.reader import RULES

# ONNX Runtime fails these too, and we are held to its outputs.
DISPUTED = (
    "test_averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True",  # it counts the overhang
    "test_attention_4d_causal_fp16",  # it rounds each step to float16
)
# Their outputs in onnx 1.17 align a corner that lies between pixels. Later releases agree with ONNX Runtime.
CORRECTED = [f"test_resize_downsample_scales_{mode}_align_corners" for mode in ("linear", "cubic")]
UNTESTED = ("GlobalLpPool", "MaxRoiPool")  # test_export.py takes them there and back
# Each runtime draws its own values, so test_import_operators.py checks how ours are distributed.
RANDOM = (
    "Bernoulli",
    "Multinomial",
    "RandomNormal",
    "RandomNormalLike",
    "RandomUniform",
    "RandomUniformLike",
)
DEFINED = {schema.name for schema in onnx.defs.get_all_schemas() if is_defined(schema.name)}
IMPORTED = sorted({*RULES, *DEFINED} - set(RANDOM))
HELD = "FLOAT DOUBLE FLOAT16 INT64 INT32 INT16 INT8 UINT16 UINT8 BOOL"


@pytest.fixture(scope="module")
def cases():
    """By operator. The "expanded" ones test ONNX's definitions of its functions, not an operator."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        everything = collect_testcases(None)
    found = {name: [] for name in IMPORTED}
    for case in everything:
        first, *others = case.model.graph.node
        if not (others or first.domain or "_expanded" in case.name) and first.op_type in found:
            found[first.op_type].append(case)
    return found


def group(case):
    """Why a case is left out, from the case alone, or "passed"."""
    graph = case.model.graph
    types = {
        onnx.TensorProto.DataType.Name(end.type.tensor_type.elem_type)
        for end in (*graph.input, *graph.output)
    }
    if not types <= set(HELD.split()) or graph.node[0].op_type == "Pack":  # which is defined in uint32
        return "type"
    return "training" if "training" in case.name else "passed"


def arrays(values):
    return [
        onnx.numpy_helper.to_array(v) if isinstance(v, onnx.TensorProto) else np.asarray(v) for v in values
    ]


@pytest.mark.parametrize("operator", IMPORTED)
def test_node_tests(cases, operator):
    assert cases[operator] or operator in UNTESTED or not onnx.defs.has(operator)  # withdrawn, or newer
    for case in cases[operator]:
        if group(case) in ("type", "training"):
            with pytest.raises(UntranslatableError, match=operator):
                backend.prepare(case.model)
            continue
        for inputs, outputs in case.data_sets:
            if case.name in DISPUTED or (case.name in CORRECTED and onnx.__version__.startswith("1.17.")):
                feeds = {end.name: x for end, x in zip(case.model.graph.input, inputs)}
                outputs = onnxruntime.InferenceSession(case.model.SerializeToString()).run(None, feeds)
            for got, want in zip(backend.run_model(case.model, arrays(inputs)), arrays(outputs), strict=True):
                assert (got.shape, got.dtype) == (want.shape, want.dtype), case.name
                np.testing.assert_allclose(got, want, case.rtol, case.atol, err_msg=case.name)
