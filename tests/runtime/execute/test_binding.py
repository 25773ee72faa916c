"""New sizes are bound, not compiled, and give the bits that compiling for them would."""

import itertools

import numpy as np
import pytest
from guarded import check_bounds
from helpers import assert_close, net, normal, op, workspace_on
from samples import samples, with_gradients

from caffe2.python import core
from recaffe.operators import Operator, checks
from recaffe.operators.backend.buffer import Buffer
from recaffe.operators.nn.resampling import scaled
from recaffe.operators.onnx.forms import OnnxSlice
from recaffe.operators.spec import specs_of
from recaffe.operators.symbolic import Tape
from recaffe.runtime import Workspace
from recaffe.runtime.execute import cache
from recaffe.runtime.graph.parsing import parse_operator


def created(definition, **feeds):
    workspace = workspace_on("NUMBA", **feeds)
    workspace.create_net(definition)
    return workspace


def results(workspace, names, **feeds):
    for name, value in feeds.items():
        workspace.feed_blob(name, value)
    workspace.run_net("net")
    return [workspace.blob(name).read().array for name in names]


def for_these_sizes_only(definition, names, **feeds):
    """A net that runs once has no symbols."""
    workspace = workspace_on("NUMBA", **feeds)
    workspace.run_net_once(definition)
    return [workspace.blob(name).read().array for name in names]


@pytest.fixture
def no_second_attempts(monkeypatch):
    """A rule or kernel that fails on symbols is tried again without, which would hide it from these tests."""
    compile_partition = cache.compile_partition

    def strict(source, start, values, assumptions, settings):
        try:
            return compile_partition(source, start, values, assumptions, settings)
        except Exception as error:
            compile_partition(source, start, values, assumptions._replace(free=()), settings)
            pytest.fail(f"only with symbols: {error!r}")

    monkeypatch.setattr(cache, "compile_partition", strict)


SAMPLES = [
    each
    for each in zip(*map(samples, (3, 5, 0, 2)))
    if len({sample.definition.SerializeToString() for sample in each}) == 1
]


@pytest.mark.parametrize("batches", SAMPLES, ids=[each[0].definition.type for each in SAMPLES])
def test_every_sample_at_one_batch_after_another(batches, monkeypatch, no_second_attempts):
    check_bounds(monkeypatch)
    definition = with_gradients(batches[0])
    names = definition.external_output[:] = sorted({name for each in definition.op for name in each.output})
    workspace = created(definition)
    if any(node.op.random for node in workspace.net("net").graph.nodes):
        names = []
    for sample in batches:
        try:
            want = for_these_sizes_only(definition, names, **sample.feeds)
        except RuntimeError:  # some samples' indices suit only some batches
            assert sample is not batches[0]
            with pytest.raises(RuntimeError):
                results(workspace, names, **sample.feeds)
            continue
        got = results(workspace, names, **sample.feeds)
        for name, pair in zip(names, zip(got, want)):
            # Weights that are fed again become inputs, and are then not folded.
            assert_close(*pair, 2e-5, name)


WEIGHTS = {
    "w": normal(16, 3, 3, 3),
    "square": normal(16, 16, 3, 3) / 12,
    "each": normal(16, 1, 3, 3),
    "v": normal(16),
    "fc": normal(5, 16),
    "few": normal(2, 16, 5, 5),
    "rois": np.float32([[0, 1, 1, 9, 7]] * 3),
}
LAYERS = {
    "winograd": [op("Conv", "h square v", "a", pad=1), op("Sum", "a h", "b"), op("Relu", "b", "y")],
    "strided": [op("Conv", "h square", "y", stride=2, dilation=2, pad=2)],
    "depthwise": [op("Conv", "h each", "y", group=16, stride=2, pad=1)],
    "few outputs": [op("Conv", "h few", "y", pad=2)],
    "transposed": [op("ConvTranspose", "h square", "y", stride=2)],
    "pools": [
        op("MaxPool", "h", "a", kernel=3, stride=2, legacy_pad=3),
        op("AveragePool", "a", "y", kernel=3, pad=1),
    ],
    "resized": [
        op("ResizeNearest", "h", "a", height_scale=2.0, width_scale=2.0),
        op("PadImage", "a", "b", pad=1, mode="reflect"),
        op("Conv", "b square", "y", stride=2),
    ],
    "resized as in ONNX": [
        op("GivenTensorFill", "", "factors", shape=[4], values=[1.0, 1.0, 0.5, 2.0]),
        op("OnnxResize", "h factors", "y", mode="linear"),
    ],
    "norms": [
        op("InstanceNorm", "h v v", "a"),
        op("GroupNorm", "a v v", "b", group=4),
        op("LRN", "b", "y", size=3, alpha=0.1, beta=0.5),
    ],
    "joined": [op("Tanh", "h", "a"), op("Concat", "a h", "b sizes"), op("ChannelShuffle", "b", "y", group=2)],
    "classifier": [
        op("AveragePool", "h", "a", global_pooling=1),
        op("FC", "a fc", "b"),
        op("Softmax", "b", "y"),
    ],
    "regions": [op("RoIAlign", "h rois", "y", pooled_h=2, pooled_w=2)],
    "shape arithmetic": [
        op("Shape", "h", "dims"),
        op("Slice", "dims", "front", starts=[0], ends=[2]),
        op("ConstantFill", "", "rest", shape=[1], value=-1, dtype=10),
        op("Concat", "front rest", "new sizes", axis=0),
        op("Reshape", "h new", "a old"),
        op("Transpose", "a", "b", axes=[0, 2, 1]),
        op("FC", "b fc", "y", axis=2),
    ],
}


@pytest.mark.parametrize("name", LAYERS)
def test_images_of_one_class_of_sizes_share_an_executable(
    name, compiled, monkeypatch, no_second_attempts, threads
):
    check_bounds(monkeypatch)
    definition, rng = (
        net(op("Conv", "x w", "h", pad=1), *LAYERS[name], outputs=["y"]),
        np.random.RandomState(0),
    )
    workspace, inputs = (
        created(definition, **WEIGHTS),
        [normal(2, 3, *rng.randint(18, 32, 2)) for _ in range(10)],
    )
    outputs = [results(workspace, "y", x=x)[0] for x in inputs]
    assert len(compiled) <= 3  # a reduction may change its method
    for x, y in zip(inputs, outputs):
        np.testing.assert_array_equal(y, for_these_sizes_only(definition, "y", x=x, **WEIGHTS)[0])
    plain = workspace_on("REFERENCE", x=inputs[-1], **WEIGHTS)
    plain.run_net_once(definition)
    assert_close(outputs[-1], plain.fetch_blob("y"), 3e-5)


@pytest.mark.parametrize(
    "name", [name for name in LAYERS if name not in ("shape arithmetic", "resized as in ONNX")]
)
def test_training_on_one_size_after_another(name, monkeypatch, no_second_attempts):
    check_bounds(monkeypatch)
    built = core.Net(net(op("Conv", "x w", "h", pad=1), *LAYERS[name], op("SumSqrElements", "y", "loss")))
    names = [str(built.AddGradientOperators(["loss"])["w"])]
    definition = net(*built.Proto().op, outputs=names)
    workspace = created(definition, **WEIGHTS)
    for x in (normal(6, 3, 20, 21), normal(7, 3, 26, 19), normal(5, 3, 23, 30)):
        (want,) = for_these_sizes_only(definition, names, x=x, **WEIGHTS)
        assert_close(results(workspace, names, x=x)[0], want, 2e-5)


def whole(name, *values):
    return op("GivenTensorInt64Fill", "", name, shape=[len(values)], values=values)


LENGTH = [op("Shape", "x", "dims"), op("Slice", "dims", "n", starts=[0], ends=[1])]
AS_FLOAT = op("Cast", "n", "real", to=1)
FROM_A_LENGTH = {
    "positions": [whole("zero", 0), op("OnnxSlice", "table zero n zero", "part"), op("Add", "x part", "y")],
    "range": [op("Range", "n", "steps"), op("Gather", "table steps", "part"), op("Add", "x part", "y")],
    "scale": [AS_FLOAT, op("Sqrt", "real", "root"), op("Div", "x root", "y")],
}


@pytest.mark.parametrize("name", FROM_A_LENGTH)
def test_what_follows_from_a_length_does_not_pin_it(name, compiled, no_second_attempts):
    definition, table = net(*LENGTH, *FROM_A_LENGTH[name], outputs=["y"]), normal(300, 4)
    workspace, inputs = created(definition, table=table), [normal(n, 4) for n in range(9, 30)]
    outputs = [results(workspace, "y", x=x)[0] for x in inputs]
    assert len(compiled) <= 2
    for x, y in zip(inputs, outputs):
        assert_close(y, x / np.sqrt(np.float32(len(x))) if name == "scale" else x + table[: len(x)], 1e-6)


def test_a_shape_that_comes_through_floats_is_still_known_when_compiling(compiled):
    halved = [AS_FLOAT, op("Scale", "real", "half", scale=0.5), op("Cast", "half", "m", to=10)]
    fill = op("ConstantFill", "m", "y", input_as_shape=1, value=1.0)
    workspace = created(net(*LENGTH, *halved, fill, outputs=["y"]))
    assert [results(workspace, "y", x=normal(n, 4))[0].size for n in (9, 12, 15)] == [4, 6, 7]
    assert len(compiled) == 3  # and no second partition


@pytest.mark.parametrize("source", ["counted", "ones"])
def test_a_size_is_pinned_only_by_values_that_a_shape_needs(compiled, source):
    """Both tensors follow from x's length. The Expand reads only the shape of one, or a constant."""
    counting = [*LENGTH, op("Range", "n", "counted"), op("Shape", "w", "two"), op("Range", "two", "ones")]
    spread = [op("Shape", source, "shape"), op("Expand", "one shape", "y")]
    workspace = created(net(*counting, *spread, outputs=["y", "counted"]), one=np.ones(1, "f4"), w=normal(2))
    for n in (9, 12, 15):
        y, counted = results(workspace, ["y", "counted"], x=normal(n, 4))
        assert y.tolist() == [1] * (n if source == "counted" else 2) and counted.tolist() == list(range(n))
    assert len(compiled) == 1


def test_a_shape_can_be_rearranged_by_a_list_of_axes(compiled):
    turned = [op("Gather", "dims axes", "new"), op("Reshape", "x new", "y old")]
    workspace = created(net(LENGTH[0], *turned, outputs=["y"]), axes=np.int64([1, 0]))
    assert [results(workspace, "y", x=normal(n, 4))[0].shape for n in (9, 11)] == [(4, 9), (4, 11)]
    assert len(compiled) == 1


def test_a_whole_number_that_comes_first_may_still_be_a_setting(compiled):
    counting = [op("Gather", "dims zero", "n"), op("Range", "zero n", "y")]
    workspace = created(net(LENGTH[0], *counting, outputs=["y"]), zero=np.array(0))
    for n in (9, 12, 15):
        assert results(workspace, "y", x=normal(n, 4))[0].tolist() == list(range(n))
    assert {partition.stop for partition in compiled} == {3}  # none ends at the Range
    for axis in (1, 0, 1, 0, 1):
        y = results(workspace, "y", zero=np.array(axis))[0]
        assert y.tolist() == list(range(axis, (15, 4)[axis]))


@pytest.mark.parametrize(
    ("layer", "settings"),
    [
        (op("OnnxSlice", "x a b c d", "y"), dict(zip("abcd", np.int64([[-2], [-99], [0], [-2]])))),
        (op("OnnxResize", "x a", "y", mode="linear"), dict(a=np.float32([0.7, 1]))),
    ],
    ids=["backwards", "a scale of 0.7"],
)
def test_these_settings_do_not_pin_a_size(layer, settings, compiled, no_second_attempts):
    workspace, inputs = created(net(layer), **settings), [normal(n, 4) for n in range(17, 31)]
    outputs = [results(workspace, "y", x=x)[0] for x in inputs]
    assert len(compiled) == 1
    for x, y in zip(inputs, outputs):
        assert_close(y, *parse_operator(layer)(x, *settings.values()))


def test_a_scaled_size_is_rounded_as_in_float32():
    for factor, size in itertools.product(np.float32([0.7, 1 / 300, 1 / 3, 1.1, 2.3]), range(0, 3001, 5)):
        assert scaled(size, factor) == int(np.float32(size) * factor)


def test_the_length_of_an_onnx_slice_is_pythons():
    ends = [-(2**63), -7, -5, -1, 0, 2, 5, 7, 2**63 - 1]
    for size, start, end, step in itertools.product((0, 1, 5), ends, ends, (-3, -1, 1, 2)):
        given = np.arange(size), *np.int64([[start], [end], [0], [step]])
        assert OnnxSlice().infer(*specs_of(*given)).shape == OnnxSlice().reference(*given).shape
        part = slice(start, end, step)
        assert Buffer.holding(given[0])[part].within(given[0]).tolist() == given[0][part].tolist()


def test_a_table_of_symbols_as_objects_is_refused():
    with pytest.raises(TypeError, match="objects of symbols"):
        Buffer.holding(np.array([Tape().input(3)]))


def test_batches_from_none_to_many_take_a_few_executables(compiled):
    definition = net(op("FC", "x w", "a"), op("Relu", "a", "b"), op("FC", "b w", "y"))
    workspace = created(definition, w=(w := normal(32, 32)))
    for batch in np.random.RandomState(0).permutation(200):
        x = normal(batch, 32)
        assert_close(*results(workspace, "y", x=x), np.maximum(x @ w.T, 0) @ w.T)
    assert len(compiled) == 3  # for none, for one, and for more


def test_sizes_that_do_not_fit_are_refused_as_the_first_would_be(monkeypatch):
    workspace = created(
        net(op("UpsampleNearest", "x", "a", scale=40), op("Add", "a b", "y")), b=normal(80, 1)
    )
    results(workspace, "y", x=normal(2, 2, 2, 2))
    with pytest.raises(RuntimeError, match=r"#1 Add .* cannot be broadcast"):
        results(workspace, "y", x=normal(2, 2, 3, 2))
    monkeypatch.setattr(checks, "available_bytes", lambda: 10**7)
    with pytest.raises(RuntimeError, match=r"net 'net', operator #0 .* GB of memory is available"):
        results(workspace, "y", x=normal(30, 30, 2, 2))
    assert results(workspace, "y", x=normal(3, 2, 2, 5))[0].shape == (3, 2, 80, 200)


def test_a_shape_rule_that_wants_real_integers_still_works(monkeypatch):
    def infer(self, x):
        assert all(isinstance(size, int) for size in x.shape)
        return x.like()

    kind = next(kind for kind in Operator.__subclasses__() if kind.__name__ == "Softmax")
    monkeypatch.setattr(kind, "infer", infer)
    workspace = Workspace()
    workspace.create_net(net(op("Softmax", "x", "y")))
    for rows in (2, 3):
        assert_close(results(workspace, "y", x=normal(rows, 4))[0].sum(1), np.ones(rows))


@pytest.mark.parametrize("period", [1, 8, 9, 40])
def test_an_operand_that_is_fed_now_and_then_costs_a_few_compilations(period, compiled):
    workspace, x = created(net(op("FC", "x w", "y"))), normal(2, 8)
    for run in range(200):
        feeds = {} if run % period else {"x": x, "w": (w := normal(8, 8, seed=run))}
        assert_close(*results(workspace, "y", **feeds), x @ w.T)
    assert len(compiled) == 4
