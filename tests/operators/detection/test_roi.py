import numpy as np
import pytest
from helpers import ENGINES, run

RAMP = np.arange(100, dtype=np.float32).reshape(1, 1, 10, 10)
both_engines = pytest.mark.parametrize("engine", ENGINES)


@both_engines
@pytest.mark.parametrize(
    ("aligned", "row"), [(1, [8.25, 8.75, 9.25, 9.75]), (0, [13.75, 14.25, 14.75, 15.25])]
)
def test_the_first_row_on_a_ramp(engine, aligned, row):
    y = run(
        "RoIAlign",
        RAMP,
        np.float32([[0, 1, 1, 3, 3]]),
        pooled_h=4,
        pooled_w=4,
        sampling_ratio=1,
        aligned=aligned,
        engine=engine,
    )
    assert y[0, 0, 0].tolist() == row
    mode = "half_pixel" if aligned else "output_half_pixel"
    onnx = dict(output_height=4, output_width=4, sampling_ratio=1, coordinate_transformation_mode=mode)
    assert (
        run("RoiAlign", RAMP, np.float32([[1, 1, 3, 3]]), np.uint32([0]), engine=engine, **onnx) == y
    ).all()


@both_engines
def test_a_box_of_no_area_gives_zero(engine):
    assert not run(
        "RoIAlign", RAMP + 1, np.float32([[0, 3, 3, 3, 3]]), aligned=1, pooled_h=2, engine=engine
    ).any()


@both_engines
@pytest.mark.parametrize("kind", ["RoIAlign", "RoIAlignGradient"])
@pytest.mark.parametrize(
    ("box", "cause"),
    [
        ([0, 5, 1, 4, 3], "inverted"),
        ([0, np.nan, 1, 4, 3], "not finite"),
        ([0, 1, 1, np.inf, 3], "not finite"),
        ([0, -3e38, 1, 3e38, 3], "not finite"),
        ([1, 1, 1, 4, 3], "batch index"),
        ([1e6, 1, 1, 4, 3], "batch index"),
        ([-1, 1, 1, 4, 3], "batch index"),
        ([np.nan, 1, 1, 4, 3], "batch index"),
    ],
)
def test_a_bad_box_is_named(engine, kind, box, cause):
    inputs = [RAMP, np.float32([[0, 1, 1, 2, 2], box]), np.ones((2, 1, 1, 1), "f4")]
    with pytest.raises(RuntimeError, match=f"RoI 1, .*{cause}"):
        run(kind, *inputs[: 2 + kind.endswith("Gradient")], aligned=1, engine=engine)


@both_engines
@pytest.mark.parametrize("size", [1e3, 1e9, 1e30])
def test_a_huge_box_visits_only_the_image(engine, size):
    """Visiting every sample would take for ever. Those from -1 to 10 each way are inside: 11 x 11."""
    ones, side = np.ones_like(RAMP), np.float32(size)
    y = run("RoIAlign", ones, np.float32([[0, -1, -1, side, side]]), engine=engine)
    np.testing.assert_allclose(y.item(), 121 / (float(side) + 1) ** 2, 1e-5, 1e-40)
    assert (
        0
        <= run("RoIAlignRotated", ones, np.float32([[0, 5, 5, side, side, 30]]), engine=engine).item()
        < 2e-4
    )
    assert run("RoIPool", RAMP, np.float32([[0, -1, -1, side, side]]), engine=engine).item() == 99


def test_the_two_meanings_of_max():
    box, outside = np.float32([[0.5, 0.5, 2.5, 2.5]]), np.float32([[20, 20, 22, 22]])
    samples = dict(sampling_ratio=1, pooled_h=1, pooled_w=1)
    for engine in ENGINES:
        assert run("RoIAlign", RAMP, box, mode="max", engine=engine, **samples).item() == 16.5
        assert run("RoIAlign", RAMP, box, mode="max_corner", engine=engine, **samples).item() == 22 / 4
        assert run("RoIAlign", RAMP, outside, mode="max", engine=engine, **samples).item() == -np.inf
        assert run("RoIAlign", RAMP, outside, mode="max_corner", engine=engine, **samples).item() == 0


@both_engines
def test_roi_pool_conventions(engine):
    box = np.float32([[0, 0, 2.5, 4.5], [20, 20, 22, 22]])
    y, argmax = run("RoIPool", RAMP, box, outputs=2, engine=engine)
    assert (y.ravel().tolist(), argmax.ravel().tolist()) == ([53, 0], [53, -1])
    assert run("RoIPool", RAMP, box, rounding="half_even", engine=engine).ravel().tolist() == [42, 0]
    chainer = dict(rounding="half_even", inclusive=0, box_order="yxyx", engine=engine)
    assert run("RoIPool", RAMP, box, empty=-np.inf, **chainer).ravel().tolist() == [13, -np.inf]
    assert run("RoIPool", RAMP, box, mode="avg", **chainer).ravel().tolist() == [6.5, 0]
