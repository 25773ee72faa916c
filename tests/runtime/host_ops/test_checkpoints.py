"""Save, Load, database input, blob serialization, Print and Summarize."""

import os

import numpy as np
import pytest
from helpers import ENGINES, net, normal, op, run, workspace_on

from recaffe.operators.quantized import quantized_type
from recaffe.proto import FormatError, WorkspaceError, to_tensor_proto
from recaffe.proto.caffe2_pb2 import BlobSerializationOptions, SerializationOptions, TensorProtos
from recaffe.proto.databases import DB_TYPES, read_records, write_records
from recaffe.runtime import Workspace, optimize

DB = dict(db="db", db_type="minidb")
TYPES = ["f2", "f4", "f8", "?", "i1", "i2", "i4", "i8", "u1", "u2"]
BLOBS = {name: (np.arange(-6, 18).reshape(2, 12) * 1.5).astype(int).astype(name) for name in TYPES} | {
    "empty": np.zeros((0, 3), "f4"),
    "scalar": np.array(2.5, "f4"),
    "strings": np.array([b"a", b"", b"\xff\0"], object),
    "quantized": np.uint8([[1, 255]]).view(quantized_type("u1", 0.5, 3)),
}


@pytest.fixture(autouse=True)
def in_a_temporary_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def after(*operators, **feeds):
    workspace = workspace_on("REFERENCE", **feeds)
    workspace.run_net_once(net(*operators))
    return workspace


def values(workspace):
    return {name: workspace.fetch_blob(name).tolist() for name in workspace.blobs()}


@pytest.mark.parametrize("db_type", DB_TYPES)
@pytest.mark.parametrize("chunk_size", [-1, 0, 2])
def test_every_kind_of_blob_is_loaded_as_it_was_saved(db_type, chunk_size):
    after(
        op("Save", [*BLOBS, "text"], "", db="db", db_type=db_type, chunk_size=chunk_size), text=b"hi", **BLOBS
    )
    loaded = after(op("Load", "", "", db="db", db_type=db_type, load_all=True))
    assert loaded.fetch_blob("text") == b"hi"
    for name, array in BLOBS.items():
        np.testing.assert_array_equal(loaded.fetch_blob(name), array, strict=True)


def test_the_file_is_the_one_that_caffe2_writes():
    recorded = b"\5\0\0\0#\0\0\0it#%0\n\2it\x12\6Tensor\x1a\x15\x08\1\x10\n:\2itB\2\x08\0R\1\4Z\4\x08\0\x10\1"
    after(op("Save", "it", "", **DB), it=np.int64([4]))
    with open("db", "rb") as file:
        assert file.read() == recorded


def test_bfloat16_from_caffe2_is_read():
    tensor = b"\x08\2\x10\1Z\4\x08\0\x10\2j\4\x81?S\xc0x\1"
    workspace = Workspace()
    workspace.deserialize_blob("x", b"\x12\6Tensor\x1a" + bytes([len(tensor)]) + tensor)
    assert workspace.fetch_blob("x").tolist() == [1.0078125, -3.296875]


@pytest.mark.parametrize("name", BLOBS)
def test_a_serialized_blob_comes_back(name):
    workspace = workspace_on("REFERENCE", x=BLOBS[name])
    workspace.deserialize_blob("y", workspace.serialize_blob("x"))
    np.testing.assert_array_equal(workspace.fetch_blob("y"), BLOBS[name], strict=True)


def test_the_first_option_that_matches_sets_the_chunk_size():
    options = SerializationOptions(
        options=[
            BlobSerializationOptions(blob_name_regex=r, chunk_size=n) for r, n in [("a", -1), ("a|b", 2)]
        ]
    )
    after(op("Save", "a b c", "", chunk_size=3, options=options, **DB), **dict.fromkeys("abc", normal(5)))
    assert b" ".join(key for key, _ in read_records("minidb", "db")) == b"a#%0 b#%0 b#%1 b#%2 c#%0 c#%1"


@pytest.mark.parametrize(
    ("saving", "loading", "outputs", "name"),
    [
        (dict(strip_prefix="q/"), dict(load_all=True), "", "x"),
        (dict(blob_name_overrides=["y"]), dict(load_all=True), "", "y"),
        ({}, dict(strip_prefix="p/", add_prefix="k_"), "k_q/x", "k_q/x"),
        ({}, dict(source_blob_names=["p/q/x"]), "y", "y"),
    ],
)
def test_renaming(saving, loading, outputs, name):
    after(op("Save", "p/q/x", "", **DB, **saving), **{"p/q/x": np.float32([1])})
    assert values(after(op("Load", "", outputs, **DB, **loading))) == {name: [1]}


@pytest.mark.parametrize("engine", ENGINES)
def test_a_net_sees_what_it_loads_and_saves_what_it_computes(engine):
    after(op("Save", "w other", "", **DB), w=np.float32([10]), other=np.float32([7]))
    workspace = workspace_on(engine, x=np.float32([1]))
    save = op("Save", "h", "", db="out", db_type="minidb")
    workspace.run_net_once(
        net(op("Load", "", "", load_all=True, **DB), op("Add", "x w", "h"), save, op("Add", "h h", "h"))
    )
    assert values(workspace) == dict(x=[1], w=[10], other=[7], h=[22])
    assert values(after(op("Load", "", "h", db="out", db_type="minidb"))) == dict(h=[11])


def test_passes_keep_the_names_that_files_depend_on():
    model = net(op("Relu", "x", "a"), op("Copy", "a", "b"), op("Relu", "x", "c"), op("Save", "b c", "", **DB))
    after(*optimize(model).op, x=np.float32([3]))
    loading = optimize(net(op("Load", "", "", load_all=True, **DB), op("Add", "b c", "y")))
    assert values(after(*loading.op)) == dict(b=[3], c=[3], y=[6])


def test_a_missing_blob_loads_nothing_unless_that_is_allowed():
    after(op("Save", "weight", "", **DB), weight=np.float32([1]))
    workspace = workspace_on("REFERENCE", weight=np.float32([5]), weights=np.float32([6]))
    with pytest.raises(FormatError, match=r"db has no blob 'weights' \(did you mean 'weight'"):
        workspace.run_operator_once(op("Load", "", "weight weights", **DB))
    assert values(workspace) == dict(weight=[5], weights=[6])
    load = op("Load", "", "weight weights", allow_incomplete=True, **DB)
    workspace.run_net_once(net(load, op("Add", "weight weights", "y")))
    assert values(workspace) == dict(weight=[1], weights=[6], y=[7])


def test_a_file_cut_anywhere_is_refused_and_changes_no_blob():
    after(op("Save", "a b", "", chunk_size=2, **DB), a=normal(2), b=normal(3))
    workspace = workspace_on("REFERENCE", a=np.float32([1]), b=np.float32([2]))
    for size in reversed(range(os.path.getsize("db"))):
        os.truncate("db", size)
        with pytest.raises(FormatError, match=r"\./db "):
            workspace.run_operator_once(op("Load", "", "a b", **DB))
    assert values(workspace) == dict(a=[1], b=[2])


@pytest.mark.parametrize("kept", [[0, 2], [1, 2], [0, 1], [0, 1, 1, 2]])
def test_every_piece_must_be_there_once(kept):
    after(op("Save", "x", "", chunk_size=2, **DB), x=normal(6))
    records = list(read_records("minidb", "db"))
    write_records("minidb", "db", [records[k] for k in kept])
    with pytest.raises(FormatError, match=r"db is damaged.*'x'"):
        after(op("Load", "", "", load_all=True, **DB))


def test_a_failed_save_leaves_the_old_file():
    after(op("Save", "a", "", **DB), a=np.float32([1]))
    with pytest.raises(FormatError, match="no type for uint64"):
        after(op("Save", "a b", "", **DB), a=np.float32([2]), b=np.uint64([3]))
    assert values(after(op("Load", "", "", load_all=True, **DB))) == dict(a=[1])
    assert os.listdir() == ["db"]


def test_what_is_loaded_stays_if_the_run_fails_later():
    after(op("Save", "a", "", **DB), a=np.float32([1]))
    workspace = Workspace()
    with pytest.raises(WorkspaceError, match="'x' has no value"):
        workspace.run_net_once(net(op("Load", "", "", load_all=True, **DB), op("Relu", "x", "y")))
    assert workspace.fetch_blob("a") == 1


def test_a_sub_net_can_load_everything():
    after(op("Save", "a", "", **DB), a=np.float32([-1]))
    branch = op("If", "c", "", then_net=net(op("Load", "", "", load_all=True, **DB)))
    assert after(branch, op("Negative", "a", "y"), c=np.array(True)).fetch_blob("y") == 1


def test_checkpoints_go_in_the_root_folder():
    os.mkdir("root")
    workspace = Workspace()
    workspace.root_folder = "root"
    exists = op("DBExists", "", "found", db_name="at_004", db_type="minidb")
    workspace.create_net(net(op("Checkpoint", "i", "", db="at_%03d", db_type="minidb", every=2), exists))
    for i in range(1, 6):
        workspace.feed_blob("i", np.int64([i]))
        workspace.run_net("net")
        assert workspace.fetch_blob("found") == (i >= 4)
    assert sorted(os.listdir("root")) == ["at_002", "at_004"]


def test_blobs_load_onto_a_gpu_or_where_they_were(monkeypatch):
    monkeypatch.setenv("RECAFFE_GPU", "emulate")
    on_gpu = Workspace(device="cuda")
    on_gpu.feed_blob("x", np.float32([1]))
    on_gpu.run_operator_once(op("Save", "x", "", **DB))
    for keep, device in ((False, "cpu"), (True, "emulated cuda:0")):
        loaded = after(op("Load", "", "x", keep_device=keep, **DB))
        assert (loaded.blob_device("x"), values(loaded)) == (device, dict(x=[1]))


def test_estimated_sizes_are_caffe2s():
    workspace = after(op("EstimateAllBlobSizes", "", "n z"), a=np.zeros(1000, "f4"), b=np.zeros(1000, "u1"))
    sizes = dict(zip(workspace.fetch_blob("n"), workspace.fetch_blob("z")))
    assert sizes == {b"a": 4051, b"b": 2051, b"n": 251, b"z": 83}


def write_examples(db_type, sizes=(2, 2, 2)):
    rows = ([np.full(size, k, "u1"), np.array(k, "i4")] for k, size in enumerate(sizes))
    messages = (TensorProtos(protos=map(to_tensor_proto, row)) for row in rows)
    write_records(db_type, "db", ((b"%d" % k, m.SerializeToString()) for k, m in enumerate(messages)))
    return after(op("CreateDB", "", "reader", db="db", db_type=db_type))


@pytest.mark.parametrize("db_type", DB_TYPES)
def test_batches_go_round_the_database(db_type):
    workspace = write_examples(db_type)
    workspace.create_net(
        net(op("TensorProtosDBInput", "reader", "x label", batch_size=2), op("Cast", "x", "y", to=1))
    )
    for labels in ([0, 1], [2, 0], [1, 2]):
        workspace.run_net("net")
        assert workspace.fetch_blob("label").tolist() == labels
        assert workspace.fetch_blob("y").tolist() == [[k, k] for k in labels]
    workspace.run_operator_once(op("TensorProtosDBInput", "reader", "x label"))
    assert (workspace.fetch_blob("x").shape, workspace.fetch_blob("label").shape) == ((2,), ())


def test_a_saved_lmdb_reader_goes_on_where_it_was():
    workspace, read = write_examples("lmdb"), op("TensorProtosDBInput", "reader", "x label", batch_size=2)
    workspace.run_net_once(net(read, op("Save", "reader", "", db="state", db_type="minidb")))
    resumed = after(op("Load", "", "reader", db="state", db_type="minidb"), read)
    assert resumed.fetch_blob("label").tolist() == [2, 0]


@pytest.mark.parametrize(
    ("source", "outputs", "fault"),
    [
        ("reader", "x label", r"record '1' of .*db: 'x' is uint8 \(3,\), but uint8 \(2,\)"),
        ("reader", "x", r"record '0' of .*db: it holds 2 tensors"),
        ("text", "x", "expected a database reader"),
    ],
)
def test_a_record_that_does_not_fit_is_named(source, outputs, fault):
    workspace = write_examples("minidb", sizes=(2, 3))
    workspace.feed_blob("text", "db")
    with pytest.raises(RuntimeError, match=fault):
        workspace.run_operator_once(op("TensorProtosDBInput", source, outputs, batch_size=2))


def test_print_and_summarize_write_caffe2s_lines(capsys):
    after(op("Print", "v", "", limit=4), v=np.float32([[1.5, 2e-7, 1234567], [4, 5, 6]]))
    assert capsys.readouterr().err == "Tensor v of type float. Dims: (2,3,): 1.5,2e-07,1.23457e+06,4\n"
    workspace = workspace_on("REFERENCE", x=np.float32([1.5, 2, 7]))
    logging = net(op("Print", "a/i", "", to_file=True, every_n=3), op("Summarize", "x", "", to_file=True))
    for _ in range(2):  # a new net starts the files again
        workspace.create_net(logging, overwrite=True)
        for i in range(4):
            workspace.feed_blob("a/i", np.int64([i]))
            workspace.run_net("net")
    with open("a/i.log") as printed, open("x.summary") as summary:
        assert list(printed) == [f"Tensor a/i of type long int. Dims: (1,): {i}\n" for i in (0, 3)]
        assert list(summary) == ["1.5 7 3.5 3.04138\n"] * 4


@pytest.mark.parametrize("name", ["../../up", "/up", "a/../../../up"])
def test_a_blobs_name_does_not_lead_out_of_the_root_folder(name, tmp_path):
    workspace = workspace_on("REFERENCE", **{name: np.float32([1])})
    workspace.root_folder = str(root := tmp_path / "deep" / "root")
    workspace.run_net_once(net(op("Print", name, "", to_file=True)))
    assert [root in path.parents for path in tmp_path.rglob("up.log")] == [True]


def test_loading_caffe_1s_training_data_says_what_it_is():
    write_records("minidb", "db", [(b"00000000", bytes.fromhex("0801 1001 1802 2202 0709 2805"))])
    with pytest.raises(RuntimeError, match="Caffe 1 Datum"):
        after(op("Load", "", "", load_all=1, **DB))


@pytest.mark.parametrize(
    ("x", "summary"), [([1, 2, 3], [1, 3, 2, 1]), ([5], [5, 5, 5, 0]), ([], [0, 0, 0, 0])]
)
def test_summarize(x, summary):
    assert run("Summarize", np.float32(x)).tolist() == summary
