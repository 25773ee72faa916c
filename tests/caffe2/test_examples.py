"""Every example that needs no download."""

import re
import runpy
import sys

import numpy as np
import pytest
from helpers import ENGINES, ROOT, normal
from PIL import Image

from caffe2.python import core
from recaffe.proto import save_net


def run_example(name, *arguments):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "argv", [name, *map(str, arguments)])
        runpy.run_path(str(ROOT / "examples" / name), run_name="__main__")


@pytest.mark.parametrize("engine", ENGINES)
def test_the_empty_batch_example(engine, monkeypatch, capsys):
    monkeypatch.setenv("RECAFFE_ENGINE", engine)
    run_example("empty_batch.py")
    assert "num_reduce_dim=1: (0, 4, 3, 5) -> (4, 3, 5)" in capsys.readouterr().out


@pytest.mark.parametrize("gpu", [False, True])
def test_the_classifying_example(gpu, tmp_path, monkeypatch, capsys):
    init, net = core.Net("init"), core.Net("classifier")
    conv = net.Conv(
        ["data", init.Const(np.abs(normal(5, 8, 3, 3)) * np.float32([1, 1, 1, 2, 1])[:, None, None, None])],
        "conv",
    )
    net.AddExternalOutput(conv.Relu([], conv).AveragePool(global_pooling=1).Softmax([], "prob"))
    files = [tmp_path / name for name in ("init.pb", "net.pb", "image.npy")]
    save_net(init.Proto(), files[0])
    save_net(net.Proto(), files[1])
    np.save(files[2], np.ones((1, 8, 32, 32), np.float32))
    arguments = ("classify_and_benchmark.py", *files, "--per-layer", "--iters", 2, *["--gpu"] * gpu)
    if gpu:
        with pytest.raises(RuntimeError, match="RECAFFE_GPU=cpu"):
            run_example(*arguments)
        monkeypatch.setenv("RECAFFE_GPU", "cpu")
    run_example(*arguments)
    printed = capsys.readouterr().out
    assert "Top class: 3" in printed and "Fused into #0 Conv: #1 Relu" in printed


@pytest.mark.parametrize(("score", "said"), [(0.9, "cat 90.0% at (40, 20, 160, 140)"), (0, "Drew 0 objects")])
def test_the_box_and_mask_are_drawn_in_the_scale_of_the_photo(score, said, tmp_path, monkeypatch, capsys):
    """On a net that always finds the same cat."""
    scores, masks = np.zeros((1, 17), "f4"), np.zeros((1, 17, 4, 4), "f4")
    scores[0, 16], masks[0, 16, :, 2:] = score, 1
    init, net = core.Net("init"), core.Net("detector")
    init.Const(masks, "mask_fcn_probs")
    found = [init.Const(scores), init.Const(np.float32([[20, 10, 79, 69]]))]
    net.BoxWithNMSLimit(found, ["score_nms", "bbox_nms", "class_nms"], cls_agnostic_bbox_reg=1)
    monkeypatch.chdir(tmp_path)
    save_net(init.Proto(), "init.pb")
    save_net(net.Proto(), "net.pb")
    Image.new("RGB", (240, 160)).save("photo.png")
    run_example("mask_rcnn.py", "init.pb", "net.pb", "photo.png", "drawn.png", "--size", 80)
    assert said in capsys.readouterr().out
    painted = np.flatnonzero(np.asarray(Image.open("drawn.png"))[90].any(1)).tolist()
    assert painted == ([40, *range(100, 161)] if score else [])


def test_the_digits_example_learns_and_reloads(tmp_path, capsys):
    run_example("train_digits.py", tmp_path)
    printed = capsys.readouterr().out
    assert float(re.search(r"accuracy on 359 held-out digits: ([\d.]+)%", printed)[1]) >= 97
    assert "reloaded, it agrees on 359 of them" in printed


def test_the_character_model_learns(tmp_path, capsys):
    (tmp_path / "text.txt").write_text("pack my box with five dozen liquor jugs. " * 9)
    run_example("char_model.py", tmp_path / "text.txt", "--steps", 30)
    printed = capsys.readouterr().out
    first, *_, last = map(float, re.findall(r"([\d.]+) bits", printed))
    assert first > 4 and last < 0.5 and "five dozen liquor" in printed
