"""Datasets in memory, collectors and text files. Values are those that Caffe2 gives."""

import numpy as np
import pytest
from helpers import net, op, workspace_on

from recaffe.operators import Spec
from recaffe.proto import FormatError, OperatorError
from recaffe.runtime.inference import infer_shapes

FIELDS = ["a", "b:lengths", "b:values:lengths", "b:values:values"]
DATA = dict(
    zip("ALMV", map(np.int32, ([3, 1, 2, 0, 5], [1, 0, 2, 1, 1], [2, 1, 0, 1, 1], [10, 11, 12, 13, 14])))
)


@pytest.fixture
def do():
    workspace = workspace_on("REFERENCE", **DATA, order=np.int64([4, 2, 0, 1, 3]))

    def call(kind, inputs, outputs, fetch=True, **arguments):
        workspace.run_operator_once(op(kind, inputs.split(), outputs.split(), **arguments))
        return [workspace.fetch_blob(name).tolist() for name in outputs.split() if fetch]

    call("CreateTreeCursor", "", "cursor", False, fields=FIELDS)
    call.workspace = workspace
    return call


def test_batches_follow_the_nested_lengths_and_a_saved_cursor_goes_on(do):
    read = "ReadNextBatch", "cursor A L M V", "a l m v"
    assert do(*read, batch_size=3) == [[3, 1, 2], [1, 0, 2], [2, 1, 0], [10, 11, 12]]
    saved = do.workspace.serialize_blob("cursor")
    assert do(*read, batch_size=3, enforce_batch_size=True) == [[]] * 4
    assert do("GetCursorOffset", "cursor", "offsets") == [[5, 5, 5]]
    do.workspace.deserialize_blob("cursor", saved)
    assert do(*read, batch_size=3) == [[0, 5], [1, 1], [1, 1], [13, 14]]


@pytest.mark.parametrize(
    ("arguments", "later"),
    [
        ({}, [[1, 0], []]),
        ({"loop_over": 1}, [[1, 0], [5, 2, 3]]),
        ({"enforce_batch_size": 1}, [[], []]),
        ({"loop_over": 1, "enforce_batch_size": 1}, [[5, 2, 3]] * 2),
    ],
)
def test_random_batches(do, arguments, later):
    do("ComputeOffset", "cursor A L M V", "offsets")
    first, *others = (
        do("ReadRandomBatch", "cursor order offsets A L M V", "a l m v", batch_size=3, **arguments)
        for _ in range(3)
    )
    assert first == [[5, 2, 3], [1, 2, 1], [1, 1, 0, 2], [14, 12, 10, 11]]
    assert [batch[0] for batch in others] == later


def test_shuffling_is_in_caffe2s_order_unless_it_is_seeded(do):
    shuffle = "SortAndShuffle", "cursor A L M V", "order"
    assert do(*shuffle) == [[4, 1, 2, 3, 0]]
    assert do(*shuffle, batch_size=2, shuffle_size=2) == [[0, 1, 3, 4, 2]]
    assert do(*shuffle, batch_size=2, sort_by_field_idx=1) == [[4, 3, 0, 1, 2]]
    seeded = op("SortAndShuffle", ["cursor", *DATA], "order", sort_by_field_idx=-1)
    seeded.device_option.random_seed = 1
    do.workspace.run_operator_once(seeded)
    assert do.workspace.fetch_blob("order").tolist() == np.random.RandomState(1).permutation(5).tolist()


def test_packed_records_can_be_reordered_and_trimmed(do):
    do("PackRecords", "A L M V", "packed", False, fields=FIELDS)
    do("Gather", "packed order", "packed", False)
    assert do("UnPackRecords", "packed", "A L M V", fields=FIELDS)[3] == [14, 12, 10, 11, 13]
    assert do("TrimDataset", "A L M V", "A L M V", fields=FIELDS, multiple_of=3)[3] == [14, 12, 10, 11]


@pytest.mark.parametrize(
    ("field", "values", "cause"),
    [
        ("V", [1, 2], "counts more values than there are"),
        ("V", [1] * 6, "has 6 rows, and should have 5"),
        ("L", [1, -1, 0, 0, 0], "none negative"),
    ],
)
def test_an_inconsistent_dataset_names_the_field(do, field, values, cause):
    do.workspace.feed_blob(field, np.int32(values))
    with pytest.raises(OperatorError, match=f"'b:.*{cause}"):
        do("CheckDatasetConsistency", "A L M V", "", fields=FIELDS)


def test_appending_reuses_memory_and_leaves_earlier_values_as_they_were(do):
    memories = set()
    for _ in range(64):
        do("Append", "A L", "A")
        memories.add(do.workspace.blob("A").read().array.base.size)
    assert len(memories) <= 6
    (first,), (second,) = do("Append", "A M", "first"), do("Append", "A V", "second")
    assert (do.workspace.fetch_blob("first").tolist(), second[-5:]) == (first, DATA["V"].tolist())


def test_the_window_of_the_last_rows_is_a_ring(do):
    do.workspace.feed_blob("rows", np.int32([1, 2, 3]))
    windows = [
        do("LastNWindowCollector", "window next rows", "window next", num_to_collect=4) for _ in range(3)
    ]
    assert windows == [[[1, 2, 3], 3], [[2, 3, 3, 1], 2], [[3, 3, 1, 2], 1]]


def test_a_window_has_a_shape_before_it_has_rows():
    collect = net(
        op("LastNWindowCollector", ["window", "next", "rows"], ["window", "next"], num_to_collect=7)
    )
    assert infer_shapes([collect], {"rows": Spec.of(np.zeros((3, 2)))})["window"].shape == (7, 2)


def test_a_reservoir_is_a_uniform_sample():
    workspace, chosen = workspace_on("REFERENCE", a=np.arange(3), b=np.arange(3, 8), mutex=np.zeros(1)), []
    parts = [
        op("ReservoirSampling", ["kept", "seen", x, "mutex"], ["kept", "seen"], num_to_collect=2)
        for x in "ab"
    ]
    for seed, part in enumerate(parts):
        part.device_option.random_seed = seed
    workspace.create_net(net(*parts))
    for _ in range(400):
        workspace.feed_blob("kept", np.zeros(0))
        workspace.feed_blob("seen", np.array(0))
        workspace.run_net("net")
        chosen += workspace.fetch_blob("kept").tolist()
    # Each is chosen 100 times, give or take 8.7.
    assert abs(np.bincount(chosen, minlength=8) - 100).max() < 35 and workspace.fetch_blob("seen") == 8


def test_a_reservoir_takes_no_id_twice(do):
    for name, value in dict(
        kept=np.zeros(0), seen=np.array(0), ids=np.int64([7, 7, 8, 7, 9]), held=np.int64([])
    ).items():
        do.workspace.feed_blob(name, value)
    do("CreateMap", "", "map", False)
    for _ in range(2):
        do("ReservoirSampling", "kept seen A A ids map held", "kept seen map held", False, num_to_collect=4)
    assert [do.workspace.fetch_blob(name).tolist() for name in ("kept", "seen")] == [[3, 2, 5], 3]
    assert do("MapToKeyValue", "map", "keys places") == [[7, 8, 9], [0, 1, 2]]


def read_text(do, path, data, types=(4, 1)):
    path.write_bytes(data)
    do("CreateTextFileReader", "", "reader", False, filename=str(path), field_types=list(types), num_passes=2)
    return [do("TextFileReaderRead", "reader", "name value", batch_size=3) for _ in range(3)]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    "text", ["é 007\t1.5\n\t2\n", "é 007\t1.5\r\n\r\n\t2", "é 007\t1.5\t\r\t2\t\r\t\t\r"]
)
def test_a_text_file_reads_alike_however_it_was_saved(do, tmp_path, encoding, text):
    name = "é 007".encode()
    expected = [[[name, b"", name], [1.5, 2, 1.5]], [[b""], [2]], [[], []]]
    assert read_text(do, tmp_path / "rows.tsv", text.encode(encoding)) == expected


@pytest.mark.parametrize(
    ("line", "cause"), [(b"b,2", "expected 2 tab-separated"), (b"b\t2,5", "'2,5' is not a number")]
)
def test_a_bad_line_is_named(do, tmp_path, line, cause):
    with pytest.raises(FormatError, match=f"rows.tsv, line 2: {cause}"):
        read_text(do, tmp_path / "rows.tsv", b"a\t1\n" + line)
