"""The kernels that are generated from references: their functions, their types, and their chains."""

import numpy as np
import pytest
from guarded import check_bounds
from helpers import ENGINES, kernels, net, normal, op, positive, run, workspace_on
from kernel_checks import agree, kernels_only, nets_agree, references_run, tuned

from recaffe.operators import Operator, operator
from recaffe.operators.backend.code_cache import cached_code
from recaffe.operators.cpu.jit.generated import generated_loop
from recaffe.proto import TensorProto

SPECIAL = np.float32([0, -0.0, np.inf, -np.inf, np.nan, 1, -1, 3e38, -3e38, 88.5, -100, 1e-30, 1e7, 1e20])
MAGNITUDES = np.geomspace(1e-12, 80, 20_001, dtype=np.float32)
VALUES = np.concatenate([MAGNITUDES, -MAGNITUDES, SPECIAL])


@pytest.mark.parametrize(
    "kind", ["Exp", "Log", "Log1p", "Tanh", "Erf", "Sigmoid", "Softplus", "Elu", "Sin", "Cos"]
)
def test_a_function_is_right_to_a_few_units_in_the_last_place(kind):
    """A unit is at most 2 ** -23 of the value. Denormal results have fewer digits."""
    want = run(kind, VALUES.astype(float))
    with np.errstate(over="ignore"):
        np.testing.assert_allclose(tuned(kind, VALUES), want.astype("f4"), rtol=4 * 2**-23, atol=1e-38)


@pytest.mark.parametrize("fast", [0, 1])
def test_gelu_is_right_beside_its_input(fast):
    x = VALUES[np.isfinite(VALUES)]
    error = np.abs(tuned("Gelu", x, fast_gelu=fast) - run("Gelu", x.astype(float), fast_gelu=fast))
    assert (error <= 2 * 2**-23 * np.abs(x)).all()


def test_powers_follow_the_c_library():
    """The exponent's logarithm, of up to 12, is rounded three times."""
    a, b = (
        x.ravel()
        for x in np.meshgrid([*SPECIAL, *VALUES[::400]], np.float32([*SPECIAL[:7], 2, -3, 0.3, 7.5]))
    )
    with np.errstate(all="ignore"):
        want = (a.astype(float) ** b).astype("f4")
    np.testing.assert_allclose(tuned("Pow", a, b), want, rtol=3 * 12 * 2**-24, atol=1e-38)


TYPES = {
    "f4": "FLOAT",
    "?": "BOOL",
    "i1": "INT8",
    "u1": "UINT8",
    "u2": "UINT16",
    "i4": "INT32",
    "i8": "INT64",
}


@pytest.mark.parametrize("source", TYPES)
def test_every_cast(source):
    x = np.array([0, 0.5, 1, 2.9, 100, 127, -1, -2.9, -100] * 5)
    x = x.astype("i8").astype(source) if source != "f4" else x.astype(source)
    for target, name in TYPES.items():
        fitting = np.abs(x) if source == "f4" and target[0] == "u" else x
        agree("Cast", fitting, to=getattr(TensorProto, name), tolerance=0)


@pytest.mark.parametrize("dtype", ["f4", "u1", "i8"])
def test_comparing_and_choosing(dtype):
    a, b = (np.random.RandomState(k).randint(-130, 130, (3, 45)).astype(dtype) for k in (0, 1))
    if dtype == "f4":
        a[0, :9] = b[0, 5:14] = np.nan
    chain = ["LT a b p", "NE a b q", "Xor p q r", "Max a b c", "Sub a c d", "Where r d b y"]
    operators = [op(kind, inputs, y) for kind, *inputs, y in map(str.split, chain)]
    assert nets_agree(*operators, a=a, b=b, tolerance=0) == ["kernel", *["fused"] * 5]


@pytest.mark.parametrize("seed", range(12))
def test_a_random_chain_of_arithmetic_has_the_bits_of_numpy(seed, monkeypatch):
    """On broadcast, transposed and sliced tensors."""
    check_bounds(monkeypatch)
    rng = np.random.RandomState(seed)
    shape = tuple(rng.choice([1, 2, 3, 17, 70], 3))
    feeds = {"x": normal(*shape), "turned": normal(*shape[::-1]), "wide": normal(*shape[:2], shape[2] + 3)}
    feeds |= {f"b{k}": positive(*np.where(rng.rand(3) < 0.5, 1, shape)) for k in range(3)}
    operators = [op("Transpose", "turned", "t"), op("Slice", "wide", "s", starts=[0, 0, 3], ends=[-1] * 3)]
    names = ["t", "s", *feeds.keys() - {"turned", "wide", "x"}, "x"]
    names[2:5] = sorted(names[2:5])
    for k in range(8):
        kind = rng.choice(["Add", "Sub", "Mul", "Relu", "Floor", "Abs", "Div"])
        other = rng.choice(names[2:5] if kind == "Div" else names)
        operators.append(op(kind, [names[-1], other][: 1 + (len(kind) == 3 and kind != "Abs")], f"v{k}"))
        names.append(f"v{k}")
    assert nets_agree(*operators, tolerance=0, varying=feeds, **feeds)[3:] == ["fused"] * 7


@pytest.mark.parametrize("shape", [(1,), (5, 3), (7, 16), (3, 70), (301, 211)])
def test_a_long_formula_on_rows_of_any_width(threads, shape):
    steps = op("Mul", "x b", "a"), op("Tanh", "a", "t"), op("Mul", "t a", "y")
    nets_agree(*steps, x=normal(*shape), b=normal(shape[-1], seed=1))


def test_numbers_are_arguments_and_many_inputs_need_few_loops():
    def loops_made_by(*work):
        before = generated_loop.cache_info().currsize
        for kind, inputs, arguments in work:
            agree(kind, *inputs, **arguments)
        return generated_loop.cache_info().currsize - before

    assert loops_made_by(*(("LeakyRelu", [normal(9)], {"alpha": k / 7}) for k in range(1, 7))) <= 1
    assert loops_made_by(("Sum", [normal(9, seed=k) for k in range(500)], {})) <= 3


def test_the_cache_of_loops_is_bounded(tmp_path):
    for k in range(50):
        assert cached_code(tmp_path / f"{k}.o", lambda: b"code", most_files=8) == b"code"
    assert 6 <= len(list(tmp_path.iterdir())) <= 8


@operator("x -> y", gradient="x dy -> dx")
class OwnSnake(Operator):
    """x + sin(x) ** 2, or with `shifted` a function that is not element-wise after all."""

    elementwise = True

    shifted: bool = False

    def infer(self, x):
        return x.like()

    def reference(self, x):
        return np.roll(x, 1) if self.shifted else x + np.sin(x) ** 2

    def backward(self, x, dy):
        return dy * (1 + np.sin(2 * x))


def test_a_users_operator_joins_in():
    feeds = {"x": normal(5, 20), "w": normal(30, 20)}
    assert nets_agree(op("FC", "x w", "a"), op("OwnSnake", "a", "y"), **feeds) == ["gemm", "fused"]
    agree("OwnSnakeGradient", normal(40), normal(40, seed=1))
    with references_run() as types:
        assert run("OwnSnake", np.float32([1, 2]), engine="NUMBA", shifted=1).tolist() == [2, 1]
    assert types == ["OwnSnake"]


LAYERS = {
    "direct": (op("Conv", "x p", "a"), {"p": (24, 24, 1, 1)}),
    "grouped": (op("Conv", "x p", "a", group=2), {"p": (24, 12, 1, 1)}),
    "depthwise": (op("Conv", "x p", "a", group=24, pad=1), {"p": (24, 1, 3, 3)}),
    "transposed": (op("ConvTranspose", "x p", "a", stride=2, pads=[0, 0, 19, 19]), {"p": (24, 24, 2, 2)}),
    "fc": (op("FC", "x p", "a", axis=3), {"p": (19, 19)}),
    "batched": (op("BatchMatMul", "x x", "a", trans_a=1), {}),
    "instance": (op("InstanceNorm", "x p p", "a"), {"p": (24,)}),
    "group": (op("GroupNorm", "x p p", "a", group=4), {"p": (24,)}),
    "layer": (op("LayerNorm", "x", "a mean std", axis=2), {}),
}
ENDINGS = {
    "residual": ["Add r a y", "Relu y y"],
    "twice": ["Add a c b", "Sigmoid b s", "Mul s b y"],
    "late": ["Relu a b", "Add b r b", "Mul b g y"],
    "masked": ["GT r a m", "Where m a r y"],
}


@pytest.mark.parametrize("ending", ENDINGS)
@pytest.mark.parametrize("layer", LAYERS)
def test_a_layer_takes_the_chain_after_it(layer, ending, monkeypatch):
    check_bounds(monkeypatch)
    first, shapes = LAYERS[layer]
    shapes = shapes | {"x": (2, 24, 19, 19), "c": (24, 1, 1), "g": (2, 1, 19, 1)}
    feeds = {name: normal(*shape) for name, shape in shapes.items()} | {"r": normal(2, 24, 19, 19, seed=1)}
    chain = [op(kind, inputs, y) for kind, *inputs, y in map(str.split, ENDINGS[ending])]
    assert nets_agree(first, *chain, **feeds)[1:] == ["fused"] * len(chain)


@pytest.mark.parametrize("arguments", [{}, {"stride": 2}, {"pad": 1}])
def test_a_convolution_takes_the_chain_in_front(threads, arguments):
    """As after a squeeze-and-excite block."""
    feeds = {"image": normal(2, 30, 31, 40), "gate": normal(2, 40, 1, 1), "w": normal(70, 40, 1, 1)}
    steps = op("NHWC2NCHW", "image", "x"), op("Mul", "x gate", "s"), op("Conv", "s w", "y", **arguments)
    assert nets_agree(*steps, **feeds)[1:] == ["fused", "direct"]


@pytest.mark.parametrize("axes", [[0], [2], [0, 1], [1], [0, 2], [0, 1, 2]])
@pytest.mark.parametrize(("shape", "other"), [((90, 37, 50), (90, 37, 50)), ((700, 9, 3), (9, 1))])
def test_a_reduction_takes_the_chain_in_front(threads, shape, other, axes):
    steps = op("Sub", "a b", "d"), op("Sqr", "d", "s"), op("ReduceMean", "s", "y", axes=axes)
    assert nets_agree(*steps, a=normal(*shape), b=normal(*other, seed=1)) == ["fused", "fused", "mean"]


def test_a_step_of_an_optimizer_takes_the_chain_in_front():
    feeds = {name: positive(50, 7, seed=k) for k, name in enumerate(["w", "g", "m"])} | {"lr": normal(1)}
    definition = net(
        op("WeightedSum", "g lr w lr", "d"), op("MomentumSGDUpdate", "d m lr w", "d m w", momentum=0.9)
    )
    plain, fast = (workspace_on(engine, **feeds) for engine in ENGINES)
    plain.run_net_once(definition)
    with kernels_only():
        fast.create_net(definition).run()
    for name in "dmw":
        np.testing.assert_array_equal(fast.fetch_blob(name), plain.fetch_blob(name))
    assert kernels(fast)[1] == "fused"


def spelled_out(*lines, **numbers):
    feeds = {name: np.array(value, "f4") for name, value in numbers.items()}
    operators = [op(kind, inputs, y) for kind, *inputs, y in map(str.split, lines)]
    workspace = workspace_on("NUMBA", x=normal(4, 50), **feeds)
    nets_agree(*operators, x=normal(4, 50), **feeds)
    steps = []
    workspace.create_net(net(*operators)).run(lambda step, seconds: steps.append(step))
    return [each.op.type_name for step in steps for each in step.work.computations]


@pytest.mark.parametrize("ending", [["Mul x g p", "Mul p half y"], ["Mul x half h", "Mul g h y"]])
def test_gelu_is_recognized_when_it_is_spelled_out(ending):
    exact = ["Div x root u", "Erf u e", "Add e one g", *ending]
    assert spelled_out(*exact, root=2**0.5, one=1, half=0.5) == ["Gelu"]
    assert "Gelu" not in spelled_out(*exact, root=1.41, one=1, half=0.5)
    fast = ["Mul x x s", "Mul s x c", "Mul c k t", "Add x t i", "Mul i root u", "Tanh u e", "Add e one g"]
    assert spelled_out(*fast, *ending, k=0.044715, root=(2 / np.pi) ** 0.5, one=1, half=0.5) == ["Gelu"]
