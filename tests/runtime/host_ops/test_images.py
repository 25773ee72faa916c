"""ImageInput, and the prefetching of readers."""

import io
import threading

import numpy as np
import pytest
from helpers import net, op, workspace_on
from PIL import Image

from caffe2.proto.caffe2_legacy_pb2 import CaffeDatum
from caffe2.python import brew, model_helper, workspace
from recaffe.proto import FormatError, TensorProto, to_tensor_proto
from recaffe.proto.caffe2_pb2 import TensorProtos
from recaffe.proto.databases import write_records
from recaffe.runtime.host_ops.readers import TensorProtosDBInput

BGR = np.random.RandomState(0).randint(256, size=(8, 12, 3)).astype(np.uint8)


def png(pixels):
    Image.fromarray(pixels).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def record(image, *others):
    if isinstance(image, bytes):
        first = to_tensor_proto(np.array([image], object))
    else:
        first = TensorProto(data_type=TensorProto.BYTE, dims=image.shape, byte_data=image.tobytes())
    return TensorProtos(protos=[first, *map(to_tensor_proto, others or [np.int32([7])])]).SerializeToString()


@pytest.fixture
def database(tmp_path):
    def write(values):
        write_records("minidb", tmp_path / "db", ((b"key%d" % k, value) for k, value in enumerate(values)))
        made = workspace_on("REFERENCE")
        made.run_operator_once(op("CreateDB", [], "reader", db=str(tmp_path / "db"), db_type="minidb"))
        return made

    return write


@pytest.fixture
def read(database):
    def call(value, outputs=("images", "labels"), **arguments):
        made = database([value])
        definition = op(
            "ImageInput", "reader", outputs, **dict(batch_size=2, scale=8, crop=6, is_test=1) | arguments
        )
        definition.device_option.random_seed = 1
        made.run_operator_once(definition)
        return list(map(made.fetch_blob, outputs))

    return call


ENCODED = png(BGR[:, :, ::-1].copy())
RAW_DATUM = CaffeDatum(channels=3, height=8, width=12, data=BGR.transpose(2, 0, 1).tobytes(), label=7)


@pytest.mark.parametrize(
    "value",
    [record(BGR), record(ENCODED), RAW_DATUM, CaffeDatum(data=ENCODED, encoded=True, label=7)],
    ids=type,
)
def test_every_kind_of_record_gives_the_same_centre_in_bgr(read, value):
    is_datum = isinstance(value, CaffeDatum)
    value = value.SerializeToString() if is_datum else value
    images, labels = read(
        value, use_caffe_datum=is_datum, mean_per_channel=[1.0, 2.0, 3.0], std=4.0, mirror=1
    )
    assert images.dtype == np.float32 and (images == (BGR[1:7, 3:9] - np.float32([1, 2, 3])) / 4).all()
    assert labels.dtype == np.int32 and labels.tolist() == [7, 7]


def test_resizing_averages_areas_and_a_box_comes_first(read):
    large = BGR.repeat(2, 0).repeat(2, 1)
    assert (read(record(large))[0] == BGR[1:7, 3:9]).all()
    assert (read(record(large), scale=-1, minsize=8)[0] == large[5:11, 9:15]).all()
    assert (read(record(BGR[:, :8].repeat(3, 1)), warp=1)[0] == BGR[1:7, 1:7]).all()
    assert (read(record(BGR, np.int32([7]), np.int32([0, 4, 8, 8])))[0] == BGR[1:7, 5:11]).all()


def test_grey_and_sixteen_bit_images(read):
    grey = BGR[:, :, 0]
    assert (read(record(png(grey.astype(np.uint16) * 257)))[0] == grey[1:7, 3:9, None]).all()
    luma = BGR[1:7, 3:9] @ [0.114, 0.587, 0.299]
    for value in (record(BGR), record(ENCODED)):
        assert abs(read(value, color=0)[0][0, :, :, 0] - luma).max() <= 0.51


def test_training_crops_anywhere_and_mirrors_and_a_seed_repeats_it(read):
    images, again = (read(record(BGR), is_test=0, mirror=1, batch_size=400)[0] for _ in range(2))
    crops = [BGR[y : y + 6, x : x + 6][:, ::step] for y in range(3) for x in range(7) for step in (1, -1)]
    assert {x.astype(np.uint8).tobytes() for x in images} == {x.tobytes() for x in crops}
    assert (images == again).all()


def test_jitter_keeps_a_grey_image_grey_within_its_brightness(read):
    value = record(np.full((20, 30, 3), 100, np.uint8))
    images = read(value, is_test=0, batch_size=20, color_jitter=1, scale_jitter_type=1)[0].reshape(20, -1)
    assert np.ptp(images, 1).max() < 1e-3 and 60 <= images.min() < 90 and 110 < images.max() <= 140


@pytest.mark.parametrize(
    ("kind", "tensors", "expected"),
    [
        (1, [np.int32([0, 2])], [1, 0, 1]),
        (2, [np.float32([0.5, 0, 1])], [0.5, 0, 1]),
        (3, [np.int32([2]), np.float32([0.25])], [0, 0, 0.25]),
    ],
)
def test_several_labels_and_further_outputs(read, kind, tensors, expected):
    value = record(BGR, *tensors, np.int64([5, 6]))
    _, labels, more = read(value, ("images", "labels", "more"), label_type=kind, num_labels=3)
    assert labels.tolist() == [expected] * 2 and more.tolist() == [[5, 6]] * 2


@pytest.mark.parametrize(
    ("value", "cause"),
    [
        (record(ENCODED[:60]), "cannot decode its image"),
        (record(b"<html>"), "its format is unknown"),
        (record(BGR, np.int32([1, 2])), "its label should be 1 numbers"),
        (record(BGR[:, :, :2]), "1 or 3 channels"),
        (RAW_DATUM.SerializeToString(), "use_caffe_datum"),
        (b"\xff\xff", ""),
    ],
    ids=range(6),
)
def test_a_bad_record_gives_its_key(read, value, cause):
    with pytest.raises(FormatError, match=f"record 'key0' of .*db: .*{cause}"):
        read(value)


def test_other_records_than_datums_are_named_as_such(read):
    with pytest.raises(FormatError, match="drop use_caffe_datum"):
        read(record(ENCODED), use_caffe_datum=1)


def test_brew_gives_channels_first(database, tmp_path):
    database([record(BGR)])
    model = model_helper.ModelHelper()
    reader = model.CreateDB("reader", str(tmp_path / "db"), "minidb")
    data, _ = brew.image_input(model, reader, ["data", "label"], batch_size=1, scale=8, crop=8, is_test=True)
    workspace.RunNetOnce(model.GetCompleteNet())
    assert (workspace.FetchBlob(data) == BGR[:, 2:10].transpose(2, 0, 1)).all()


def test_replicas_that_share_a_reader_each_prefetch_and_keep_its_order(database, monkeypatch):
    rows = [TensorProtos(protos=[to_tensor_proto(np.full(5000, k, np.float32))]) for k in range(12)]
    made, in_line, decode = (
        database([*(x.SerializeToString() for x in rows), b"\xff"]),
        [],
        TensorProtosDBInput.decode,
    )

    def noting(*args):
        in_line.append(threading.current_thread() is threading.main_thread())
        return decode(*args)

    monkeypatch.setattr(TensorProtosDBInput, "decode", noting)
    made.create_net(net(*(op("TensorProtosDBInput", "reader", name, batch_size=1) for name in "ab")))
    for run in range(6):
        made.run_net("net")
        assert [made.fetch_blob(name)[0, 0] for name in "ab"] == [2 * run, 2 * run + 1]
    assert sum(in_line) == 4 and made.blob("reader").read().held.peek()[0] == b"key12"
    with pytest.raises(FormatError, match="record 'key12'"):
        made.run_net("net")
