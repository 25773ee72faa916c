"""Batched products and softmax, apart and together."""

import numpy as np
import pytest
from guarded import check_bounds
from helpers import normal, op, run
from kernel_checks import agree, nets_agree, tuned


@pytest.mark.parametrize(
    ("a", "b", "arguments"),
    [
        ((130, 9, 64), (130, 9, 64), {"trans_b": 1}),
        ((3, 700, 90), (3, 700, 150), {"trans_a": 1}),
        ((2, 1, 5, 7, 20), (3, 1, 20, 33), {"broadcast": 1}),
        ((4, 3, 50), (50, 70), {"broadcast": 1}),
        ((50,), (4, 50, 3), {"broadcast": 1}),
        ((4, 3, 50), (50,), {"broadcast": 1}),
        ((50,), (50,), {}),
    ],
)
def test_batched_products(threads, a, b, arguments):
    agree("BatchMatMul", normal(*a), normal(*b, seed=1), **arguments)


MASKS = {
    "none": [],
    "added": [op("Add", "s bias", "s")],
    "chosen": [op("Expand", "causal shape", "m"), op("Expand", "low shape", "l"), op("Where", "m s l", "s")],
}


@pytest.mark.parametrize("mask", MASKS)
@pytest.mark.parametrize(
    ("batch", "heads", "length", "width"), [(2, 3, 37, 20), (1, 1, 300, 64), (5, 8, 4, 8)]
)
def test_attention_is_one_step(threads, mask, batch, heads, length, width, monkeypatch):
    if length < 100:
        check_bounds(monkeypatch)
    feeds = {name: normal(batch, length, heads, width, seed=k) for k, name in enumerate("qkv")}
    feeds |= {"bias": normal(batch, 1, 1, length), "low": np.array(-np.inf, "f4")}
    feeds |= {"causal": np.tri(length, dtype=bool), "shape": np.array([batch, heads, length, length])}
    found = nets_agree(
        *(op("Transpose", name, f"{name}t", axes=[0, 2, 1, 3]) for name in "qkv"),
        op("BatchMatMul", "qt kt", "s", trans_b=1),
        op("Scale", "s", "s", scale=width**-0.5),
        *MASKS[mask],
        op("Softmax", "s", "p", axis=3),
        op("BatchMatMul", "p vt", "h"),
        op("Transpose", "h", "y", axes=[0, 2, 1, 3]),
        varying="qkv",
        **feeds,
    )
    assert found[3] == "attention" and set(found[4:]) <= {"fused", "view", "removed"}


def test_either_half_of_attention():
    feeds = {"a": normal(3, 20, 20), "b": normal(3, 20, 20, seed=1)}
    softmax, product = op("Softmax", "a", "a", axis=-1), op("BatchMatMul", "a b", "a")
    assert nets_agree(softmax, product, **feeds)[1] == nets_agree(product, softmax, **feeds)[1] == "fused"
    nets_agree(*[product, softmax] * 4, **feeds)


@pytest.mark.parametrize("kind", ["Softmax", "OnnxLogSoftmax"])
@pytest.mark.parametrize("width", [1, 10, 64, 100, 5000])
def test_softmax_of_rows_that_are_not_finite(kind, width):
    x = 30 * normal(40, width)
    x[0, -1], x[1, 0], x[2], x[3, 0], x[4] = np.nan, np.inf, -np.inf, -np.inf, 7
    agree(kind, x, axis=1)


def test_the_logarithm_keeps_the_digits_of_a_near_certainty():
    x = np.float32([[0, -20, -25]])
    np.testing.assert_allclose(tuned("OnnxLogSoftmax", x), run("OnnxLogSoftmax", x.astype(float)), rtol=1e-6)
