"""The optimizers' operators. tests/caffe2/test_optimizer.py has their recorded values."""

import numpy as np
import pytest
from helpers import ENGINES, assert_close, net, normal, op, positive, run, workspace_on

from recaffe.proto import OperatorError

LR, COUNT = np.array([0.25], np.float32), np.array([3])


def test_a_step_that_was_not_stored_can_still_be_fetched():
    workspace = workspace_on(
        "NUMBA", x=normal(40), moment=normal(40, seed=1), param=normal(40, seed=2), lr=LR
    )
    update = op("MomentumSGDUpdate", "grad moment lr param", "grad moment param", momentum=0.9, nesterov=1)
    workspace.create_net(net(op("Sqr", "x", "grad"), update)).run()
    assert_close(workspace.fetch_blob("grad"), normal(40, seed=2) - workspace.fetch_blob("param"))


@pytest.mark.parametrize("engine", ENGINES)
def test_adam_at_either_end_of_the_count(engine):
    zero, one = np.zeros(1, np.float32), np.ones(1, np.float32)

    def direction(count):
        return run("Adam", zero, zero, zero, one, LR, np.array([count]), outputs=4, epsilon=0, engine=engine)[
            3
        ]

    assert_close(direction(0), one)
    assert_close(direction(2**63 - 1), 0.1 * one / np.sqrt(0.001))
    with pytest.raises(OperatorError, match="should not be negative, got -1"):
        direction(-1)


@pytest.mark.parametrize("indices", [np.array([[2, 0, 2], [2, 1, 0]]), np.array(1, np.int32)])
def test_a_sparse_update_is_the_dense_one_row_by_row(indices):
    param, first, second, grad = normal(4, 2), normal(4, 2, seed=1), positive(4, 2), normal(*indices.shape, 2)
    got = run("SparseAdam", param, first, second, indices, grad, LR, COUNT, outputs=4)
    for place, row in np.ndenumerate(indices):
        inputs = param[row], first[row], second[row], grad[place], LR, COUNT
        param[row], first[row], second[row], grad[place] = run("Adam", *inputs, outputs=4)
    for table, want in zip(got, (param, first, second, grad)):
        assert_close(table, want)


@pytest.mark.parametrize(
    ("moment", "indices", "fault"),
    [
        (positive(4, 2), [0, 4], r"indices\[1\] is 4, outside \[0, 4\)"),
        (positive(4, 2), [-1, 0], r"indices\[0\] is -1"),
        (positive(4, 2), [0], r"grad should have shape \(1, 2\)"),
        (positive(4), [0, 1], r"moment should have shape \(4, 2\)"),
    ],
)
def test_a_bad_sparse_update_is_refused(moment, indices, fault):
    with pytest.raises(OperatorError, match=fault):
        run("SparseAdagrad", normal(4, 2), moment, np.array(indices), normal(2, 2), LR, outputs=2)


@pytest.mark.parametrize(("norm", "extra", "factor"), [(4, [], 0.25), (4, [2], 0.5), (0.5, [], 1)])
def test_clipping_scales_only_above_the_threshold(norm, extra, factor):
    values = [np.array([value], np.float32) for value in (norm, *extra)]
    assert_close(run("ClipTensorByScaling", normal(3), *values, threshold=1.0), normal(3) * factor)


@pytest.mark.parametrize("dtype", ["i8", "i4", "f8"])
@pytest.mark.parametrize(("kind", "shape"), [("SparseAdagrad", (3, 2)), ("RowWiseSparseAdagrad", (3,))])
def test_a_sparse_adagrad_moment_takes_the_parameters_type(kind, shape, dtype):
    def trained(moment):
        feeds = dict(p=normal(3, 2), m=moment, i=np.int64([0, 2]), g=normal(2, 2), lr=np.float32([-0.1]))
        workspace = workspace_on("REFERENCE", **feeds)
        workspace.create_net(net(op(kind, "p m i g lr", "p m")))
        workspace.run_net("net", 3)
        return map(workspace.fetch_blob, "pm")

    for got, want in zip(trained(np.zeros(shape, dtype)), trained(np.zeros(shape, "f4"))):
        np.testing.assert_array_equal(got, want, strict=True)


def test_a_moment_is_not_narrowed_to_float16():
    half = np.ones((1, 2), "f2")
    with pytest.raises(OperatorError, match="moment is float32 but param is float16"):
        run("SparseAdagrad", half, normal(1, 2), np.int64([0]), half, np.float32([1]), outputs=2)


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("dtype", ["i8", "i4", "f8"])
def test_a_dense_adagrad_moment_takes_the_parameters_type(dtype, engine):
    p, g, lr = normal(3, 2), normal(3, 2, seed=1), np.float32([-0.1])
    new_p, new_m = run("Adagrad", p, np.full((3, 2), 2, dtype), g, lr, outputs=2, engine=engine)
    assert new_m.dtype == np.float32
    assert_close(new_m, 2 + g * g)
    assert_close(new_p, p + lr * g / (np.sqrt(2 + g * g) + 1e-5))
