"""The rarer operators, against what Caffe2 gave for the same random inputs."""

import json

import numpy as np
import pytest
from helpers import ROOT, assert_close
from recorded import families

RECORDED = json.loads((ROOT / "tests/recorded/families.json").read_text())
CASES = families.cases()


@pytest.mark.parametrize("name", CASES)
def test_outputs_and_gradients_are_caffe2s(name):
    for got, (dtype, shape, values) in zip(families.results(*CASES[name]), RECORDED[name], strict=True):
        want = np.array([value.encode() for value in values] if dtype == "O" else values, dtype)
        assert got.dtype == want.dtype
        assert_close(got, want.reshape(shape), 2e-3 if dtype == "f2" else 2e-5)
