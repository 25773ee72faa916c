"""Every operator, given wrong ranks, shapes, types, arguments and indices, with bounds checks on.

It must give what the reference gives, or one of recaffe's own errors.
RECAFFE_TEST_ROUNDS asks for a longer search.
"""

import os
import subprocess
import sys
import zlib

import numpy as np
import pytest
from guarded import check_bounds
from helpers import ENGINES, ROOT, assert_close, net, op, workspace_on
from samples import samples, with_gradients

from recaffe.operators import OPERATORS, checks
from recaffe.operators.arguments import argument_types
from recaffe.proto import OperatorDef, RecaffeError, make_argument
from recaffe.runtime.graph.host import ControlFlow
from recaffe.runtime.graph.parsing import parse_operator

ROUNDS = int(os.environ.get("RECAFFE_TEST_ROUNDS", "12"))
NUMBERS = [0, 1, -1, 2, 3, -3, 7, 10**6, 10**9, -(10**9), 2**62]
ARGUMENTS = [
    *NUMBERS,
    *NUMBERS,
    0.5,
    -1e30,
    np.nan,
    np.inf,
    "NHWC",
    "x",
    [],
    [0, 0],
    [-2, -3],
    [1, 2],
    [2**40] * 4,
]
TYPES = ["f2", "f8", "i4", "i8", "u1", "u8", "?", "f4", "S3"]


def pick(rng, options):
    return options[rng.randint(len(options))]


def reshaped(rng, x):
    shape = list(x.shape)
    at = rng.randint(len(shape) + 1)
    shape[at : at + rng.randint(2)] = pick(rng, [[], [0], [1], [2], [5], [17]])
    return np.resize(x, shape)


def retyped(rng, x):
    return np.zeros(x.shape, pick(rng, TYPES)) if x.dtype.kind not in "fiub" else x.astype(pick(rng, TYPES))


def with_a_wild_value(rng, x):
    x = x.copy()
    if x.size and x.dtype.kind in "fiu":
        wild = pick(rng, NUMBERS + [np.nan, np.inf, -np.inf] * (x.dtype.kind == "f"))
        x.flat[rng.randint(x.size)] = np.array(wild).astype(x.dtype)
    return x


def spoil(rng, definition, feeds):
    """Make one thing wrong."""
    names, choice = list(argument_types(OPERATORS[definition.type].arguments_from())), rng.randint(10)
    if choice < 3 and names:
        name = pick(rng, names + [argument.name for argument in definition.arg] * 3)
        others = [argument for argument in definition.arg if argument.name != name]
        del definition.arg[:]
        definition.arg.extend([*others, make_argument(name, pick(rng, ARGUMENTS))])
    elif choice == 3:
        side = pick(rng, [definition.input, definition.output])
        side[:] = pick(rng, [side[:-1], side[::-1], [*side, pick(rng, [*feeds, "more"])]])
    elif feeds:
        change = pick(rng, [reshaped, reshaped, retyped, with_a_wild_value, with_a_wild_value])
        seed, name = rng.randint(2**31), pick(rng, list(feeds))
        # Changing like tensors alike gets past the checks, to the kernels.
        for each in [n for n in feeds if feeds[n].shape == feeds[name].shape] if choice > 6 else [name]:
            feeds[each] = change(np.random.RandomState(seed), feeds[each])


def outcome(engine, definition, feeds):
    workspace = workspace_on(engine, **feeds)
    try:
        workspace.run_operator_once(definition)
        return [workspace.fetch_blob(name) for name in definition.output]
    except RecaffeError as error:
        assert error.__cause__ is None, f"{error.__cause__!r} was not foreseen"
        return None


def uses(sample):
    """The sample's operator and its gradient operators, each with the inputs that it gets."""
    whole, workspace = with_gradients(sample), workspace_on("REFERENCE", **sample.feeds)
    seen = set()
    for definition in whole.op:
        feeds = {name: np.asarray(workspace.fetch_blob(name)) for name in definition.input}
        workspace.run_operator_once(definition)
        if definition.type not in seen and (not seen or "Grad" in definition.type):
            seen.add(definition.type)
            yield definition, feeds


def meets_padding(definition, feeds):
    """Whether a convolution multiplies its zero padding by something that is not finite."""
    others = (feeds[name] for name in definition.input[1:] if name in feeds)
    return definition.type.startswith("Conv") and not all(np.isfinite(x).all() for x in others)


def assert_same(got, want, finite_only):
    """As docs/limits.md allows, an infinity may come out as NaN. A sum that cancels is judged against 1."""
    assert (got.shape, got.dtype) == (want.shape, want.dtype)
    if want.dtype.kind != "f":
        return np.testing.assert_array_equal(got, want)
    both = np.isfinite(got) & np.isfinite(want)
    assert finite_only or np.array_equal(np.isfinite(got), np.isfinite(want))
    return assert_close(np.append(got[both], 1), np.append(want[both], 1), 1e-3)


ALL = [each for each in samples(3) if not isinstance(parse_operator(each.definition), ControlFlow)]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("sample", ALL, ids=[f"{each.definition.type}-{k}" for k, each in enumerate(ALL)])
def test_wrong_input_gives_the_reference_result_or_a_clear_error(sample, monkeypatch):
    check_bounds(monkeypatch)
    monkeypatch.setattr(checks, "available_bytes", lambda: 10**7)
    rng = np.random.RandomState(zlib.crc32(sample.definition.SerializeToString()))
    for original, given in uses(sample):
        for turn in range(ROUNDS):
            definition, feeds = OperatorDef.FromString(original.SerializeToString()), dict(given)
            definition.device_option.random_seed = 1
            for _ in range(min(turn, 1 + turn % 2)):
                spoil(rng, definition, feeds)
            print(
                "trying",
                str(definition).replace("\n", " "),
                {n: (x.dtype, x.shape) for n, x in feeds.items()},
            )
            expected, tuned = (outcome(engine, definition, feeds) for engine in ENGINES)
            assert (expected is None) == (tuned is None)
            for got, want in zip(tuned or (), expected or ()):
                assert_same(np.asarray(got), np.asarray(want), meets_padding(definition, feeds))


@pytest.mark.parametrize(
    ("definition", "feeds", "cause"),
    [
        (
            op("Conv", "x w", "y", stride=0),
            {"x": np.ones((1, 1, 4, 4)), "w": np.ones((1, 1, 2, 2))},
            "stride",
        ),
        (op("Div", "a b", "y"), {"a": np.int32([4]), "b": np.int32([0])}, "division by zero"),
        (op("Accuracy", "x t", "y"), {"x": np.ones((1, 3)), "t": np.int32([10**9])}, r"\[0\] is 1000000000"),
        (op("ConstantFill", [], "y", shape=[-2, -3]), {}, r"\(-2, -3\)"),
        (op("ConstantFill", [], "y", shape=[10**6] * 2), {}, "memory"),
        (
            op("RoIAlign", "x r", "y"),
            {"x": np.ones((1, 1, 4, 4), "f4"), "r": np.float32([[1e6, 0, 0, 1, 1]])},
            "1e.06|1000000",
        ),
        (op("AffineChannel", "x s s", "y"), {"x": np.ones((1, 9, 2, 2)), "s": np.ones(2)}, "9"),
    ],
)
@pytest.mark.parametrize("engine", ENGINES)
def test_what_the_original_dies_of(engine, definition, feeds, cause):
    with pytest.raises(RecaffeError, match=cause):
        workspace_on(engine, **feeds).run_net_once(net(definition))


def test_the_bounds_checks_catch_a_stray_read():
    code = """
import guarded, helpers, pytest
from recaffe.operators.cpu import elementwise
guarded.check_bounds(pytest.MonkeyPatch())
grid = elementwise._grid
elementwise._grid = lambda ctx, rows, width, cycles: grid(ctx, rows, width + 1, cycles)
for _ in range(2):
    helpers.run("Relu", helpers.normal(5), engine="NUMBA")
"""
    assert subprocess.run([sys.executable, "-c", code], cwd=ROOT / "tests").returncode < 0
