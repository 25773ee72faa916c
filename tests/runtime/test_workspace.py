import multiprocessing
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from helpers import ENGINES, assert_close, kernels, net, normal, op, run, workspace_on

from recaffe.proto import DeviceError, DeviceOption, NetDef, caffe2_pb2
from recaffe.runtime import Predictor, Workspace
from recaffe.runtime.graph.writing import fill_for

X, W = normal(2, 8, 9, 9), normal(8, 8, 3, 3)
BLOCK = net(op("Conv", "x w", "conv", pad=1), op("Relu", "conv", "relu"), op("Scale", "relu", "y", scale=2.0))


@pytest.fixture
def block():
    workspace = workspace_on("NUMBA", x=X, w=W)
    workspace.create_net(BLOCK)
    return workspace


def test_a_net_can_be_created_before_its_inputs_are_fed():
    workspace = Workspace()
    workspace.create_net(BLOCK)
    assert b"uninitialized" in workspace.fetch_blob("y") and not workspace.has_blob("x")
    with pytest.raises(
        RuntimeError, match=r"net 'net', operator #0 Conv \(x, w -> conv\): blob 'x' has no value; feed it.*w"
    ):
        workspace.run_net("net")
    workspace.feed_blob("x", X)
    workspace.feed_blob("w", W)
    workspace.run_net("net")
    assert_close(workspace.fetch_blob("y"), 2 * np.maximum(run("Conv", X, W, pad=1), 0))


def test_feeds_and_fetches_are_copies(block):
    x = X.copy()
    block.feed_blob("x", x)
    x[:] = 0
    block.run_net("net")
    y = block.fetch_blob("y")
    kept = y.copy()
    for _ in range(4):
        block.feed_blob("x", x)
        block.run_net("net")
    assert kept.any() and (y == kept).all() and not block.fetch_blob("y").any()


def test_a_deferred_blob_has_the_value_of_its_own_run(block):
    block.run_net("net")
    for factor in range(2, 7):  # enough feeds to recycle any buffer that is not held
        block.feed_blob("x", X * factor)
        block.feed_blob("w", W * factor)
    assert_close(block.fetch_blob("conv"), run("Conv", X, W, pad=1))


def test_another_net_can_read_a_deferred_blob(block):
    block.run_net("net")
    block.run_operator_once(op("Negative", "conv", "negated"))
    assert_close(block.fetch_blob("negated"), -run("Conv", X, W, pad=1))


def test_fetching_every_blob_does_not_undo_fusion_in_the_benchmark(block):
    for _ in range(3):
        block.run_net("net")
        for name in block.blobs():
            block.fetch_blob(name)
    assert kernels(block)[1] == "fused"


def test_a_new_size_is_only_bound_and_shares_the_packed_weights(compiled):
    workspace = workspace_on("NUMBA", w=normal(40, 64, 1, 1))
    workspace.create_net(net(op("Conv", "x w", "y")))
    for size in (5, 6, 5, 6):
        workspace.feed_blob("x", normal(1, 64, size, size))
        workspace.run_net("net")
    assert len(compiled) == 1 and len(workspace._weights) == 1


def test_a_weight_that_keeps_changing_becomes_an_input(block, compiled):
    unit = 2 * np.maximum(run("Conv", X, W, pad=1), 0)
    compiled.clear()
    for factor in range(1, 9):
        block.feed_blob("w", W * factor)
        block.run_net("net")
        assert_close(block.fetch_blob("y"), factor * unit)
    assert len(compiled) == 4  # it is packed three times, and from then on in each run


def test_writes_to_exposed_memory_are_seen(block):
    weights = block.blob("w").expose()
    for factor in (1, 0):
        weights *= factor
        block.run_net("net")
        assert block.fetch_blob("y").any() == bool(factor)


def test_a_failed_run_leaves_the_workspace_as_it_was(block):
    block.run_net("net")
    y = block.fetch_blob("y")
    block.feed_blob("x", X[:, :3])
    for _ in range(2):
        with pytest.raises(RuntimeError, match="x has 3 channels"):
            block.run_net("net")
    assert (block.fetch_blob("y") == y).all() and (block.fetch_blob("x") == X[:, :3]).all()
    block.feed_blob("x", X)
    block.run_net("net")
    assert (block.fetch_blob("y") == y).all()


@pytest.mark.parametrize("engine", ENGINES)
def test_state_advances_once_for_each_run(engine):
    workspace = workspace_on(engine, count=np.float32([0]), one=np.float32([1]))
    workspace.create_net(
        net(op("Copy", "count", "before"), op("Sqr", "before", "square"), op("Add", "count one", "count"))
    )
    workspace.run_net("net", 5)
    assert [workspace.fetch_blob(name).item() for name in ("before", "square", "count")] == [4, 16, 5]


def test_random_numbers_are_drawn_once_for_each_run_and_follow_the_seed():
    definition = net(op("UniformFill", [], "u", shape=[3]), op("Negative", "u", "u"), op("Sqr", "u", "y"))
    definition.device_option.random_seed = 1
    workspace = Workspace()
    workspace.create_net(definition).run()
    assert (-workspace.fetch_blob("u")).tolist() == np.float32([0.7576316, 0.27931088, 0.40306926]).tolist()
    workspace.run_net("net")
    assert (workspace.fetch_blob("u") ** 2 == workspace.fetch_blob("y")).all() and workspace.fetch_blob("u")[
        0
    ] != np.float32(-0.7576316)


def test_test_mode_dropout_leaves_its_mask_unwritten():
    y, mask = run("Dropout", X, outputs=2, is_test=1)
    assert (y == X).all() and b"uninitialized" in mask


@pytest.mark.parametrize("engine", ENGINES)
def test_a_shape_that_depends_on_data_is_planned_when_it_is_known(engine):
    workspace = workspace_on(engine, x=X, w=W)
    workspace.create_net(net(op("Relu", "x", "r"), op("Reshape", "r shape", "r old"), op("Conv", "r w", "y")))
    for shape in ([2, 8, 9, 9], [1, 8, 18, 9], [3, 8, 6, 9], [2, 8, 9, 9], [6, 8, 3, 9]):
        workspace.feed_blob("shape", np.int64(shape))
        workspace.run_net("net")
        assert_close(workspace.fetch_blob("y"), run("Conv", np.maximum(X, 0).reshape(shape), W))
    assert kernels(workspace)[2].startswith(engine)


@pytest.mark.parametrize("engine", ENGINES)
def test_if_and_while_share_the_nets_blobs(engine):
    workspace = workspace_on(engine, x=np.float32([3]), y=np.float32([7]), flag=np.array(False))
    branch = op("If", "flag", [], then_net=net(op("Sqr", "r", "s"), op("Negative", "s", "y")))
    workspace.create_net(net(op("Relu", "x", "r"), branch, op("Copy", "y", "z"))).run()
    assert workspace.fetch_blob("z").item() == 7
    workspace.feed_blob("flag", np.array(True))
    workspace.run_net("net")
    assert [workspace.fetch_blob(name).item() for name in "syz"] == [9, -9, -9]
    body = net(op("Scale", "x", "x", bias=-1.0), op("Scale", "y", "y", scale=2.0))
    workspace.run_operator_once(
        op("While", "go", [], loop_net=body, cond_net=net(op("Cast", "x", "go", to="BOOL")))
    )
    assert workspace.fetch_blob("y").item() == -72


def test_a_child_writes_to_its_parents_blobs_unless_it_is_isolated():
    parent = workspace_on("NUMBA", x=np.float32([1]))
    for isolated, expected in ((True, 1), (False, -1)):
        child = Workspace(parent, isolated=isolated)
        child.run_net_once(net(op("Negative", "x", "x"), op("Copy", "x", "own")))
        assert (child.fetch_blob("own").item(), parent.fetch_blob("x").item()) == (-1, expected)
        assert parent.blobs() == ["x"]


def on_device(outer, inner=None):
    definition = net(op("Relu", "x", "y"))
    definition.device_option.device_type = outer
    if inner is not None:
        definition.op[0].device_option.CopyFrom(inner)
    return definition


def test_device_options_are_inherited_field_by_field(monkeypatch):
    cuda, workspace = caffe2_pb2.PROTO_CUDA, workspace_on("NUMBA", x=X)
    workspace.run_net_once(on_device(cuda, DeviceOption(device_type=0)))
    workspace.run_net_once(on_device(caffe2_pb2.PROTO_IDEEP))
    for definition in (
        on_device(cuda),
        on_device(cuda, DeviceOption(random_seed=1)),
        on_device(caffe2_pb2.PROTO_HIP),
    ):
        with pytest.raises(DeviceError, match="RECAFFE_GPU=cpu"):
            workspace.run_net_once(definition)
        Workspace(workspace, device="cpu").run_net_once(definition)
    monkeypatch.setenv("RECAFFE_GPU", "cpu")
    workspace.run_net_once(on_device(cuda))
    with pytest.raises(DeviceError, match="OPENCL is not supported"):
        workspace.run_net_once(on_device(caffe2_pb2.PROTO_OPENCL))


def test_engines_are_tried_from_the_operators_own_to_the_global(monkeypatch):
    workspace = Workspace()
    workspace.feed_blob("x", np.float32([1]))

    def chosen(listed=""):
        definition = net(op("Relu", "x", "y"))
        definition.op[0].engine = listed
        workspace.create_net(definition, overwrite=True)
        return kernels(workspace)[0].split()[0]

    assert (chosen(), chosen("CUDNN,REFERENCE")) == ("NUMBA", "REFERENCE")
    workspace.engines.set_global({0: ["MIOPEN", "REFERENCE"]})
    assert (chosen("NNPACK"), chosen("DEFAULT"), chosen("NUMBA")) == ("REFERENCE", "NUMBA", "NUMBA")
    workspace.engines.set_for("Relu", {0: ["NUMBA"]})
    assert (chosen(), chosen("REFERENCE")) == ("NUMBA", "REFERENCE")
    monkeypatch.setenv("RECAFFE_ENGINE", "NUMBA")
    assert chosen("REFERENCE") == "NUMBA"


def model(*filled, inputs=("w", "x", "unused")):
    init = NetDef(op=[fill_for(name, {"w": W, "x": X[:1] * 0}[name]) for name in filled])
    return init, NetDef(op=BLOCK.op, external_input=inputs, external_output=["y"])


@pytest.mark.parametrize(
    "nets", [model("w"), model("w", "x", inputs=("x", "w"))], ids=["listed last", "dummy fill"]
)
def test_the_predictor_finds_the_input_and_leaves_its_parent_alone(nets):
    parent = workspace_on("NUMBA", x=np.float32([1]), y=np.float32([2]), w=np.float32([3]))
    predictor, expected = Predictor(*nets, parent), 2 * np.maximum(run("Conv", X, W, pad=1), 0)
    for inputs in ([X], {"x": X}, X):
        assert_close(*predictor.run(inputs), expected)
    assert {name: parent.fetch_blob(name).item() for name in parent.blobs()} == {"x": 1, "y": 2, "w": 3}
    with pytest.raises(RuntimeError, match="no input 'data'"):
        predictor.run({"data": X})
    with pytest.raises(RuntimeError, match="got 4 inputs"):
        predictor.run([X] * 4)


def test_the_predictor_can_take_its_weights_from_its_parent():
    predictor = Predictor(*model(), workspace_on("NUMBA", w=W))
    assert_close(*predictor.run([X]), 2 * np.maximum(run("Conv", X, W, pad=1), 0))


def test_one_predictor_serves_many_threads():
    predictor, images = Predictor(*model("w")), [normal(1, 8, 40, 40 + k % 3, seed=k) for k in range(48)]
    with ThreadPoolExecutor(8) as pool:
        for x, (y,) in zip(images, pool.map(predictor.run, images)):
            assert_close(y, 2 * np.maximum(run("Conv", x, W, pad=1), 0))


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_can_run_nets():
    predictor, x = Predictor(*model("w")), normal(4, 8, 64, 64)
    (expected,) = predictor.run(x)
    child = multiprocessing.get_context("fork").Process(
        target=lambda: assert_close(*predictor.run(x), expected)
    )
    child.start()
    child.join(60)
    assert child.exitcode == 0


def test_a_branch_that_is_not_taken_leaves_its_blobs_alone():
    workspace = workspace_on("NUMBA", x=np.float32([3]), t=np.float32([7]), yes=np.array(True))
    inner = op("If", "flag", [], then_net=net(op("Sqr", "x", "t"), op("Negative", "t", "y")))
    workspace.create_net(net(op("If", "yes", [], then_net=net(inner))))
    for flag, x, expected in ((False, 3, 7), (True, 3, 9), (False, 4, 9), (True, 5, 25)):
        workspace.feed_blob("flag", np.array(flag))
        workspace.feed_blob("x", np.float32([x]))
        workspace.run_net("net")
        assert workspace.fetch_blob("t").item() == expected
