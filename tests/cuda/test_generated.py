"""Kernels that are generated from expressions: what they fuse, and that compiled they are what NumPy ran."""

import numba
import numpy as np
import pytest
from gpu_checks import agree
from helpers import normal, op, positive

from recaffe.operators.cuda.source import ON_SCALARS

RINT = ON_SCALARS["rint"]
X, W, B, IMAGES = normal(5, 7), normal(6, 7), normal(6), normal(2, 4, 3, 5)


def launches_of(emulator, *operators, **feeds):
    workspace = agree(*operators, names="y", **feeds)
    before = emulator.launches
    workspace.run_net("net")
    return emulator.launches - before


def test_a_chain_is_one_launch(emulator):
    chain = op("Add", "x v", "a"), op("Gelu", "a", "b"), op("Mul", "a b", "c"), op("Softsign", "c", "y")
    assert launches_of(emulator, *chain, x=X, v=normal(7)) == 1


@pytest.mark.parametrize(
    ("layer", "feeds", "shape", "launches"),
    [
        (op("FC", "x w b", "a"), {"x": X, "w": W, "b": B}, (5, 6), 2),
        (op("BatchMatMul", "x w", "a"), {"x": normal(2, 5, 7), "w": normal(2, 7, 3)}, (2, 5, 3), 2),
        (
            op("Conv", "x w b", "a"),
            {"x": normal(1, 7, 3, 3), "w": W[..., None, None], "b": B},
            (1, 6, 3, 3),
            2,
        ),
        (op("LayerNorm", "x", "a mean std", axis=2), {"x": IMAGES}, (4, 1, 5), 2),
        (op("GroupNorm", "x v v", "a mean rstd", group=2), {"x": IMAGES, "v": normal(4)}, (3, 1), 2),
        (op("SpatialBN", "x v v v v", "a m s mean rstd"), {"x": IMAGES, "v": positive(4)}, (5,), 2),
        (op("Softmax", "x", "a"), {"x": X}, (5, 7), 3),
    ],
    ids=lambda each: getattr(each, "type", ""),
)
def test_a_chain_goes_into_the_last_pass_of_a_layer(layer, feeds, shape, launches, emulator):
    chain = op("Swish", "a", "c"), op("Add", "c other", "d"), op("Clip", "d", "y", min=-0.5, max=2.0)
    assert launches_of(emulator, layer, *chain, other=normal(*shape, seed=1), **feeds) == launches


def test_a_sum_of_any_number_of_inputs():
    feeds = {f"x{k}": normal(3, 4, seed=k) for k in range(70)}
    agree(op("Sum", list(feeds), "y"), names="y", **feeds)


@pytest.fixture
def compiling(emulator, monkeypatch):
    """The emulator compiles the templates and the scalar functions that a GPU gets."""
    monkeypatch.setattr(emulator, "uses_numpy", False)


def test_compiled_functions_of_scalars(compiling):
    """Several blocks, the last of them partly filled, with broadcast inputs and special values."""
    x = 3 * normal(37, 3, 41)
    x[0, 0, :6] = np.nan, np.inf, -np.inf, 0.5, 2.5, 1e30
    unary = ["Tanh", "Erf", "Floor", "Ceil", "Relu", "Sigmoid", "Softplus", "Sign"]
    operators = [op(kind, "a", kind) for kind in unary]
    operators += [op("Pow", "Relu p", "power"), op("Min", "x a", "least"), op("Sin", "Tanh", "sine")]
    terms = [name for each in operators for name in each.output]
    bounded = [op("Clip", name, f"{name}_", min=-9.0, max=9.0) for name in terms]
    total = op("Sum", [f"{name}_" for name in terms], "y")
    agree(op("Mul", "x v", "a"), *operators, *bounded, total, names="y", x=x, v=normal(3, 1), p=positive(41))


def test_compiled_rounding_takes_ties_to_even():
    x = np.float32([0.5, 1.5, 2.5, -0.5, -3.5, 0.49999997, 2**23 - 0.5, 2**23 + 1, -1e30, np.inf, np.nan])
    rint = numba.njit(lambda value: RINT(value))
    np.testing.assert_array_equal([rint(value) for value in x], np.rint(x))


def test_compiled_whole_numbers_and_truth_values(compiling):
    x = np.float32([-2.5, 0, 7.9, 3e9, -0.5])
    operators = (
        op("Cast", "x", "i", to=10),
        op("Mul", "i k", "m"),
        op("LT", "m k", "c"),
        op("Where", "c m k", "y"),
    )
    agree(*operators, names="y", x=x, k=np.int64([3, -2, 2**40, 5, 0]))


@pytest.mark.parametrize("order", ["NCHW", "NHWC"])
def test_compiled_reductions(order, compiling):
    """A few groups are shared among blocks, many share a block, and their values adjoin or do not."""
    for shape in ((1, 2, 70_000), (9, 70, 5)):
        x, v = normal(*shape) + np.float32(100), normal(shape[1])
        feeds = {"x": x if order == "NCHW" else x.swapaxes(1, 2).copy(), "v": v}
        norm = op("GroupNorm", "x v v", "y mean rstd", group=shape[1], order=order)
        agree(norm, names="y mean rstd", **feeds)
