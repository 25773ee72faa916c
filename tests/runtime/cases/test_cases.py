import codecs
import copy
import json

import numpy as np
import pytest
from helpers import ROOT, normal, op

from recaffe.proto import FormatError
from recaffe.runtime.cases import read_cases, run_case
from recaffe.runtime.cases.arithmetic import evaluate
from recaffe.runtime.cases.comparison import output_error, relative_error
from recaffe.runtime.graph.parsing import parse_operator

SMOKE = [
    case
    for path in sorted((ROOT / "cases").glob("*.json"))
    for case in read_cases(path)
    if case.preset == "smoke"
]
CASE = {
    "name": "sum",
    "inputs": {"x": {"shape": [2, 2], "data": {"kind": "cycle", "values": [1, 2, 3]}}},
    "outputs": {"y": {"shape": [2], "data": {"kind": "values", "values": [4, 3]}}},
    "bench": {"primary": True, "metrics": [{"type": "gflops", "value": "2 * 2"}]},
}


def written(tmp_path, key=None, value=None, name="reduce_front_sum.json"):
    """A file with CASE in it, changed at a dotted key. None removes the key."""
    case = holder = copy.deepcopy(CASE)
    *path, last = (key or "unused").split(".")
    for step in path:
        holder = holder[int(step) if step.isdecimal() else step]
    holder.pop(last, None) if value is None else holder.update({last: value})
    (tmp_path / name).write_bytes(
        codecs.BOM_UTF8 + json.dumps({"cases": [case]}, indent=1).replace("\n", "\r\n").encode()
    )
    return tmp_path / name


@pytest.mark.parametrize("engine", ["REFERENCE", "NUMBA"])
@pytest.mark.parametrize("case", SMOKE, ids=lambda case: case.name)
def test_the_smoke_cases_pass(case, engine, monkeypatch):
    monkeypatch.setenv("RECAFFE_ENGINE", engine)
    assert run_case(case).fault is None


def test_a_case_is_checked_and_timed(tmp_path):
    outcome = run_case(*read_cases(written(tmp_path)), bench=True)
    assert (outcome.fault, outcome.operator, outcome.checked_against) == (
        None,
        "ReduceFrontSum",
        "stored values",
    )
    assert outcome.rates == [("gflops", pytest.approx(4 / outcome.report.ms.median / 1e6), "GFLOP/s")]


@pytest.mark.parametrize(
    ("key", "value", "fault"),
    [
        ("outputs.y.data.values", [4, 3.01], "off by"),
        ("outputs.y.shape", [1, 2], r"declares float32 (1, 2)"),
        ("outputs.y.dtype", "float64", "declares float64"),
        ("attrs", {"num_reduce_dim": 3}, "x has 2 axes"),
    ],
)
def test_a_wrong_result_fails_its_case(tmp_path, key, value, fault):
    assert fault in run_case(*read_cases(written(tmp_path, key, value))).fault


def listed(x):
    data = {"kind": "values", "values": x.ravel().tolist()}
    return {"shape": list(x.shape), "dtype": x.dtype.name, "data": data}


def fault_of(tmp_path, kind, inputs, y, **keys):
    tensors = {"inputs": {f"x{k}": listed(x) for k, x in enumerate(inputs)}, "outputs": {"y": listed(y)}}
    (tmp_path / "a.json").write_text(json.dumps({"cases": [{"name": "a", "op": kind, **tensors, **keys}]}))
    return run_case(*read_cases(tmp_path / "a.json")).fault


TERMS = np.random.RandomState(0).permutation(np.concatenate([normal(300), -normal(300)]))
ONES = np.ones(600, "f4")


@pytest.mark.parametrize("unit", [1e-12, 1, 1e12])
@pytest.mark.parametrize(
    ("kind", "x", "others", "attrs", "shape", "weight"),
    [
        ("SumElements", (600,), [], {}, (), 1),
        ("ReduceMean", (600,), [], {}, (1,), 1 / 600),
        ("ReduceFrontSum", (600, 1), [], {}, (1,), 1),
        ("FC", (1, 600), [ONES[None], 0 * ONES[:1]], {}, (1, 1), 1),
        ("MatMul", (1, 600), [ONES[:, None]], {}, (1, 1), 1),
        ("Conv", (1, 24, 5, 5), [ONES.reshape(1, 24, 5, 5)], {"kernel": 5}, (1, 1, 1, 1), 1),
        ("AveragePool", (1, 1, 20, 30), [], {"global_pooling": 1}, (1, 1, 1, 1), 1 / 600),
        ("SparseLengthsSum", (600, 1), [np.arange(600), np.int32([600])], {}, (1, 1), 1),
    ],
)
def test_a_sum_that_cancels_may_round_but_not_be_wrong(tmp_path, kind, x, others, attrs, shape, weight, unit):
    inputs = [TERMS.reshape(x) * np.float32(unit), *others]

    def fault(y, **keys):
        return fault_of(tmp_path, kind, inputs, np.full(shape, y * weight * unit, "f4"), attrs=attrs, **keys)

    assert fault(0) is None and fault(1e-5) is None
    assert "off by" in fault(0.01)  # a hundredth of one term
    assert "off by" in fault(1e-5, tolerance=0)


@pytest.mark.parametrize(
    ("kind", "inputs"),
    [
        ("Exp", [np.float32([-20, -21])]),
        ("Relu", [np.float32([-1e6, 1e-3])]),
        ("ReduceMax", [np.float32([-1e6, 1e-3])]),
        ("Mul", [np.float32([1e6, 1e-6]), np.float32([1e-6, 1e6])]),
        ("Sub", [np.float32([101]), np.float32([100])]),
        ("InstanceNorm", [normal(1, 2, 9, 9) + 1e4, ONES[:2], ONES[:2]]),
        ("RoIAlign", [normal(1, 2, 9, 9), np.float32([[0, 1, 1, 5, 5]])]),
        ("ReduceSum", [np.float32([1e-30, 2e-30])]),
    ],
)
def test_large_inputs_alone_excuse_nothing(kind, inputs):
    parsed = parse_operator(op(kind, [f"x{k}" for k in range(len(inputs))], "y"))
    want = parsed(*inputs)[0]
    got = want * np.float32(1.001)
    assert output_error(parsed, inputs, 0, got, want, 1e-4) > 1e-4


def test_a_nan_among_the_sums_must_match_and_leaves_the_others_their_room():
    parsed, x = parse_operator(op("ReduceBackSum", "x", "y")), np.stack([TERMS, TERMS * np.nan])
    got, want = np.float32([1e-5, np.nan]), np.float32([0, np.nan])
    assert output_error(parsed, [x], 0, got, want, 1e-4) < 1e-4 < relative_error(got, want)
    assert output_error(parsed, [x], 0, np.float32([0, 0]), want, 1e-4) == np.inf


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("op", "ReduceFrontSun"),
        ("preset", "quick"),
        ("inputs", []),
        ("outputs", None),
        ("attr", {}),
        ("inputs.x.shape", [2, -1]),
        ("inputs.x.shape", [10**6, 10**6]),
        ("inputs.x.dtype", "float"),
        ("inputs.x.data", None),
        ("inputs.x.data.kind", "ramp"),
        ("inputs.x.data.values", ["a"]),
        ("outputs.y.data.values", [1]),
        ("inputs.x.data.values", [1e300]),
        ("tolerance", float("nan")),
        ("bench.primary", "yes"),
        ("bench.metrics.0.value", "__import__('os')"),
    ],
)
def test_a_malformed_case_is_refused_by_name_and_key(tmp_path, key, value):
    with pytest.raises(FormatError) as caught:
        read_cases(written(tmp_path, key, value))
    assert f"case 'sum': key '{key.replace('.0', '[0]')}'" in str(caught.value)


@pytest.mark.parametrize(
    ("key", "value", "fault"),
    [
        ("name", "\ud800", "not valid JSON"),
        ("outputs", {"\ud800": {"shape": [2]}}, "not valid JSON"),
        ("inputs.x.data", {"kind": "fillFloat32", "sinStep": 1, "cosStep": 10**400}, "cosStep.*finite"),
        ("inputs.x.data", {"kind": "fillFloat32", "sinStep": np.inf, "cosStep": 1}, "sinStep.*finite"),
        ("inputs.x", {"shape": [2], "dist": "normal", "scale": 10**400}, "scale.*finite"),
    ],
)
def test_what_fuzzing_found(tmp_path, key, value, fault):
    with pytest.raises(FormatError, match=fault):
        read_cases(written(tmp_path, key, value))


def test_a_case_may_not_write_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    case = CASE | {"op": "Summarize", "attrs": {"to_file": 1}}
    (tmp_path / "a.json").write_text(json.dumps({"cases": [case]}))
    assert "writes files" in run_case(*read_cases("a.json")).fault
    assert [path.name for path in tmp_path.iterdir()] == ["a.json"]


def test_the_made_up_inputs_are_as_documented(tmp_path):
    (case,) = read_cases(
        written(tmp_path, "inputs.x.data", {"kind": "fillFloat32", "sinStep": 0.5, "cosStep": 2})
    )
    np.testing.assert_allclose(
        case.inputs["x"].make().ravel(), [np.sin(i / 2) + np.cos(2 * i) for i in range(4)], 1e-6
    )
    (case,) = read_cases(
        written(tmp_path, "inputs.x", {"shape": [4], "dist": "normal", "seed": 3, "scale": 2})
    )
    np.testing.assert_allclose(case.inputs["x"].make(), 2 * np.random.RandomState(3).standard_normal(4), 1e-6)


def test_arithmetic():
    assert evaluate(" -(2 + 3) * 4 / 8 + 2 ** 3 + 7 // 2 + 1e1") == 18.5
    for text in (
        "",
        "1 +",
        "x",
        "1 / 0",
        "9 ** 9 ** 9",
        "'a' * 3",
        "True",
        "(-1) ** 0.5",
        "1e999",
        "(" * 250,
        "1\0",
        "1+" * 200 + "1",
    ):
        with pytest.raises(ValueError):
            evaluate(text)
