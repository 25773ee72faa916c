"""`recaffe run` over many files."""

import json
import os
import pickle
import signal
import subprocess
import sys
import time
import warnings
from pathlib import Path

import numpy as np
import onnx
import pytest
from commands import MODEL
from distributed import Client, LocalCluster
from helpers import assert_close, net, normal, op
from PIL import Image

from recaffe.proto import NetDef, save_net
from recaffe.runtime import Model, Predictor
from recaffe.runtime.cli import main
from recaffe.runtime.jobs import ImageSettings, Job, find_files, read_labels
from recaffe.runtime.jobs.cluster import run_on_cluster
from recaffe.runtime.jobs.conversion import Converter
from recaffe.runtime.jobs.inputs import decode
from recaffe.runtime.loading import read_model


def records(text):
    return {Path(record["input"]).name: record for record in map(json.loads, text.splitlines())}


def write_arrays(count, folder="in"):
    Path(folder).mkdir()
    for k in range(count):
        np.save(f"{folder}/{k:04}.npy", normal(1, 3, 6, 6, seed=k))


def expected(k):
    return Predictor("init.pb", "predict.pbtxt").run(normal(1, 3, 6, 6, seed=k))[0]


def output(record):
    return np.float32(*record["outputs"].values())


def test_bad_files_are_reported_and_the_rest_go_on(recaffe):
    write_arrays(5)
    np.savez("in/named.npz", data=normal(1, 3, 6, 6, seed=9))
    np.save("in/0001.npy", normal(1, 6, 6, 3))
    Path("in/0003.npy").write_bytes(Path("x.npy").read_bytes()[:-9])
    Path("in/cut.png").write_bytes(b"\x89PNG\r\n")
    Path("in/notes.txt").write_text("not an input")
    assert "4 done, 3 failed" in recaffe(f"run {MODEL} --batch 4 in --output out.jsonl", 1)
    found = records(Path("out.jsonl").read_text())
    for name, k in (("0000.npy", 0), ("0002.npy", 2), ("0004.npy", 4), ("named.npz", 9)):
        assert_close(output(found[name]), expected(k))
    for name, cause in (("0001.npy", "6 channels"), ("0003.npy", "not a whole"), ("cut.png", "whole image")):
        assert cause in found[name]["error"]


def test_outputs_without_a_batch_axis_are_not_mixed(recaffe):
    write_arrays(3)
    save_net(net(op("ReduceFrontSum", "data", "y", num_reduce_dim=3)), "predict.pbtxt")
    found = records(recaffe(f"run {MODEL} --input 'data=in/*.npy' --batch 3"))
    assert_close(output(found["0001.npy"]), normal(1, 3, 6, 6, seed=1).sum((0, 1, 2)))


def test_images_become_top_classes(recaffe):
    save_net(net(op("ReduceBackMean", "data", "y", num_reduce_dim=2)), "predict.pbtxt")
    Image.new("RGBA", (40, 30), (200, 100, 10, 255)).save("café 1.PNG")
    Path("labels.txt").write_bytes("blå\r\ngrön\r\nröd\r\n".encode("utf-8-sig"))
    line = f"run {MODEL} *.PNG --size 8 --bgr --mean 0,50,100 --scale 1/10 --top 2 --labels labels.txt"
    top = records(recaffe(line))["café 1.PNG"]["top"]
    assert top == [{"index": 2, "label": "röd", "score": 10}, {"index": 1, "label": "grön", "score": 5}]
    Path("labels.txt").write_text("one\ntwo\n")
    assert "2 labels, but the model gives 3" in recaffe(line, 1)


def test_an_image_is_turned_upright_cropped_and_brought_to_eight_bits(tmp_path):
    def read(image, name, settings, **options):
        image.save(tmp_path / name, **options)
        return decode(name, (tmp_path / name).read_bytes(), settings)[0][1]

    exif = Image.Exif()
    exif[0x0112] = 6  # it was taken with the camera on its side
    assert read(Image.new("RGB", (8, 4)), "a.jpg", ImageSettings(), exif=exif).shape == (1, 3, 8, 4)
    deep = Image.fromarray(np.uint16([[0, 0, 256, 512, 0, 0]] * 2))
    assert read(deep, "b.png", ImageSettings((2, 2), channels="L")).tolist() == [[[[1, 2]] * 2]]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "cp1252"])
def test_labels_in_any_usual_encoding(tmp_path, encoding):
    (tmp_path / "labels").write_bytes("café \r\n\r\ncat, tabby\r\n\r\n".encode(encoding))
    assert read_labels(tmp_path / "labels") == ["café", "", "cat, tabby"]


def test_a_killed_job_resumes_without_repeating_or_losing_any(recaffe):
    write_arrays(1500)
    line, results = f"run {MODEL} in --output out.jsonl", Path("out.jsonl")
    code = "from recaffe.runtime.cli import main; main()"
    with subprocess.Popen([sys.executable, "-c", code, *line.split()]) as process:
        while process.poll() is None and not (results.exists() and results.stat().st_size > 5000):
            time.sleep(0.001)
        process.kill()
    torn = results.read_bytes()[:-7]
    results.write_bytes(torn)
    recaffe(line)
    assert 0 < torn.count(b"\n") < 1500 and results.read_bytes().startswith(torn[: torn.rindex(b"\n")])
    assert len(records(results.read_text())) == len(results.read_text().splitlines()) == 1500
    assert "other settings" in recaffe(f"{line} --top 1", 1)
    Path("notes.jsonl").write_text("precious")
    assert "not a result" in recaffe(f"run {MODEL} in --output notes.jsonl", 1)
    assert Path("notes.jsonl").read_text() == "precious"


def test_a_failed_input_is_tried_again(recaffe):
    write_arrays(2)
    Path("in/0001.npy").write_bytes(b"")
    recaffe(f"run {MODEL} in --output out.jsonl", 1)
    np.save("in/0001.npy", normal(1, 3, 6, 6, seed=1))
    recaffe(f"run {MODEL} in --output out.jsonl")
    first, second = map(json.loads, Path("out.jsonl").read_text().splitlines())
    assert first["input"].endswith("0000.npy")
    assert_close(output(second), expected(1))


@pytest.mark.parametrize(
    "saved",
    [
        lambda data: data.rstrip(),
        lambda data: b"\xef\xbb\xbf" + data.replace(b"\n", b"\r\n\r\n"),
        lambda data: data.replace(b"\n", b"\r"),
        lambda data: data.decode().encode("utf-16"),
    ],
    ids=["no last line end", "Windows", "CR", "UTF-16"],
)
def test_a_job_resumes_from_results_that_an_editor_saved(recaffe, monkeypatch, saved):
    write_arrays(3)
    results = Path("out.jsonl")
    recaffe(f"run {MODEL} in/0000.npy in/0001.npy --output {results}")
    results.write_bytes(saved(results.read_bytes()))
    monkeypatch.setattr("recaffe.proto.files.MAX_FILE_BYTES", results.stat().st_size - 1)  # it is for nets
    recaffe(f"run {MODEL} in --output {results}")
    lines = results.read_bytes().decode().rstrip().split("\n")
    assert [json.loads(line)["input"] for line in lines] == [f"in/{k:04}.npy" for k in range(3)]


STORED = '{"job": "%s", "input": "x.npy", "top": []}\n'


def test_a_job_with_a_short_digest_is_checked_and_resumes(recaffe):
    Path("predict.pbtxt").write_text('op { type: "Flatten" input: "data" output: "y" }')
    Path("none.pbtxt").write_text('name: "none"')
    Path("labels.txt").write_text("".join(f"é{k}\n" for k in range(108)), "utf-8")
    np.save("z.npy", np.load("x.npy"))
    Path("out.jsonl").write_text(STORED % "e551a21a")  # as the first release wrote it
    line = "run none.pbtxt predict.pbtxt x.npy z.npy --labels labels.txt --mean 1,2,3 --output out.jsonl"
    assert "other settings" in recaffe(f"{line} --top 1", 1)
    for _ in range(2):
        recaffe(line)
        assert [len(record["top"]) for record in records(Path("out.jsonl").read_text()).values()] == [0, 5]


def test_an_onnx_job_that_cannot_be_checked_resumes_and_says_so(recaffe, capsys):
    recaffe(f"export {MODEL} --shape data=1,3,6,6 --output m.onnx --no-check")
    onnx.save(
        onnx.load("m.onnx"), "m.onnx", save_as_external_data=True, location="m.data", size_threshold=400
    )
    np.save("z.npy", np.load("x.npy"))
    Path("out.jsonl").write_text(STORED % "0123abcd")
    line = "run m.onnx x.npy z.npy --output out.jsonl"
    assert main(line.split()) == 0
    said = capsys.readouterr().err
    assert said.count("cannot be checked") == 1 and "1 done, 0 failed, 1 done earlier" in said
    Path("m.data").write_bytes(bytes(Path("m.data").stat().st_size))
    assert "another model" in recaffe(line, 1)


def test_labels_in_another_encoding_need_its_name(recaffe):
    save_net(net(op("ReduceBackMean", "data", "y", num_reduce_dim=2)), "predict.pbtxt")
    labels, line = ["домашняя собака", "рыжая кошка", "перелётная птица"], f"run {MODEL} x.npy --labels l.txt"
    Path("l.txt").write_text("\n".join(labels), "cp1251")
    assert "--encoding" in recaffe(line, 1)
    assert "not in the encoding utf-8" in recaffe(f"{line} --encoding utf-8", 1)
    top = json.loads(recaffe(f"{line} --encoding cp1251"))["top"]
    assert {each["index"]: each["label"] for each in top} == dict(enumerate(labels))


@pytest.mark.parametrize("text", ["A-Z\ncafé\n狗\n°C\nn01440764", "# coding: cp1252\ncafé"])
def test_utf_8_is_not_taken_for_cp1252(tmp_path, text):
    (tmp_path / "labels").write_text(text, "utf-8")
    assert read_labels(tmp_path / "labels") == text.splitlines()


@pytest.mark.parametrize("pixels", [np.int32([[200, 70000, -3]]), np.float32([[0.25, 300, -1]])])
def test_a_32_bit_image_keeps_its_values(tmp_path, pixels):
    Image.fromarray(pixels).save(tmp_path / "a.tif")
    ((_, array),) = decode("a.tif", (tmp_path / "a.tif").read_bytes(), ImageSettings())
    assert array.tolist() == [[pixels.tolist()] * 3]


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP"])
def test_bad_exif_does_not_spoil_an_image(tmp_path, kind):
    Image.new("RGB", (8, 4), (128,) * 3).save(tmp_path / "a", kind, exif=b"Exif\0\0nonsense, all of it")
    assert decode("a", (tmp_path / "a").read_bytes(), ImageSettings())[0][1].shape == (1, 3, 4, 8)


def test_a_folder_is_searched_by_content_and_the_rest_is_counted(tmp_path):
    for name, kind in (("a.jfif", "JPEG"), ("b", "PNG"), ("c.tga", "TGA"), ("d.eps", "EPS"), (".e", "PNG")):
        Image.new("RGB", (4, 4)).save(tmp_path / name, kind)
    (tmp_path / "notes").write_text("not an input")
    os.mkfifo(tmp_path / "pipe")
    with pytest.warns(UserWarning, match="passed over 4 of 7 files"):
        assert [Path(path).name for path in find_files([str(tmp_path)])] == ["a.jfif", "b", "c.tga"]


def test_float64_is_converted_where_the_model_wants_float32(recaffe):
    write_arrays(3)
    for k in (1, 2):
        np.save(f"in/{k:04}.npy", np.float64(normal(1, 3, 6, 6, seed=k)))
    recaffe(f"export {MODEL} --input in/0001.npy --output m.onnx")
    for model in (MODEL, "m.onnx"):
        assert_close(output(records(recaffe(f"run {model} in --batch 3"))["0002.npy"]), expected(2))
        assert "float32" in recaffe(f"run {model} --input in/0001.npy")
    recaffe(f"bench {MODEL} --input in/0001.npy --runs 1")
    np.save("x.npy", np.full((1, 3, 6, 6), 1e300))
    assert "do not fit" in recaffe(f"run {MODEL} --input x.npy", 1)
    save_net(net(op("Negative", "data", "y")), "predict.pbtxt")
    assert "float64" in recaffe(f"run {MODEL} --input x.npy")


def test_a_file_does_not_get_the_input_of_the_one_before(recaffe):
    save_net(net(op("Mul", "data v", "y")), "predict.pbtxt")
    np.savez("a.npz", data=np.ones(4, "f4"), v=np.full(4, 100, "f4"))
    np.savez("b.npz", data=np.full(4, 3, "f4"))
    assert output(records(recaffe(f"run {MODEL} a.npz b.npz"))["b.npz"]).tolist() == [3] * 4


def test_a_cluster_with_no_workers_says_so(recaffe):
    job = Job(Model(*MODEL.split()), convert=Converter(read_model(*MODEL.split())))
    np.save("x.npy", np.float64(normal(1, 3, 6, 6, seed=1)))
    settings = {
        "n_workers": 0,
        "threads_per_worker": 1,
        "dashboard_address": "127.0.0.1:0",
        "host": "127.0.0.1",
    }
    with LocalCluster(**settings) as cluster, warnings.catch_warnings(action="always"):
        warnings.showwarning = lambda message, *_: "no workers" in str(message) and cluster.scale(1)
        (record,) = run_on_cluster(job, ["x.npy"], 1, cluster.scheduler_address)
    assert_close(output(record), expected(1))


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda data: data.replace(b"\n", b"\r\n"), "line ends converted"),
        (lambda data: b"version https://git-lfs.github.com/spec/v1", "git lfs pull"),
        (lambda data: b"PK\x05\x06" + bytes(18), "holds no arrays"),
    ],
)
def test_a_damaged_array_is_refused_with_the_cause(recaffe, damage, cause):
    Path("x.npy").write_bytes(damage(Path("x.npy").read_bytes()))
    assert cause in recaffe(f"run {MODEL} --input x.npy", 1)


def test_a_labels_file_must_be_text(recaffe):
    assert "a label on each line" in recaffe(f"run {MODEL} x.npy --labels x.npy", 1)


def test_files_feed_the_input_that_is_named(recaffe):
    write_arrays(2)
    save_net(net(op("Sub", "a b", "y")), "predict.pbtxt")
    found = records(recaffe(f"run {MODEL} --input x.npy --input a=in"))
    assert_close(output(found["0001.npy"]), normal(1, 3, 6, 6, seed=1) - np.load("x.npy"))


def test_a_cluster_finishes_the_job_after_losing_a_worker(recaffe):
    write_arrays(120)
    job = Job(pickle.loads(pickle.dumps(Predictor("init.pb", "predict.pbtxt"))))
    settings = {
        "n_workers": 2,
        "threads_per_worker": 1,
        "dashboard_address": "127.0.0.1:0",
        "host": "127.0.0.1",
    }
    with LocalCluster(**settings) as cluster, Client(cluster, set_as_default=False) as client:
        found, victim = [], min(client.run(os.getpid).values())
        for record in run_on_cluster(
            job, sorted(map(str, Path("in").iterdir())), 2, cluster.scheduler_address
        ):
            found.append(record)
            if len(found) == 30:
                os.kill(victim, signal.SIGKILL)
        client.wait_for_workers(2)
        shown = records(recaffe(f"run {MODEL} in/0007.npy --scheduler {cluster.scheduler_address}"))
    assert sorted(record["input"] for record in found) == [f"in/{k:04}.npy" for k in range(120)]
    for record in (*found, shown["0007.npy"]):
        assert_close(output(record), expected(int(Path(record["input"]).stem)))


def test_a_model_that_touches_files_needs_leave(recaffe):
    save_net(NetDef(op=[op("Save", "w", [], db="stolen", db_type="minidb")]), "predict.pbtxt")
    assert "--allow-files" in recaffe(f"run {MODEL}", 1) and not Path("stolen").exists()
    recaffe(f"run {MODEL} --allow-files")
    assert Path("stolen").exists()
