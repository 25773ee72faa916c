"""examples/mask_rcnn.py, on a net that always finds the same cat."""

import runpy
import sys

import numpy as np
import pytest
from helpers import ROOT

from caffe2.python import core
from recaffe.proto import save_net

Image = pytest.importorskip("PIL.Image")


@pytest.mark.parametrize(("score", "said"), [(0.9, "cat 90.0% at (40, 20, 160, 140)"), (0, "Drew 0 objects")])
def test_the_box_and_mask_are_drawn_in_the_scale_of_the_photo(score, said, tmp_path, monkeypatch, capsys):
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
    monkeypatch.setattr(sys, "argv", ["", "init.pb", "net.pb", "photo.png", "drawn.png", "--size", "80"])
    runpy.run_path(str(ROOT / "examples" / "mask_rcnn.py"), run_name="__main__")
    assert said in capsys.readouterr().out
    painted = np.flatnonzero(np.asarray(Image.open("drawn.png"))[90].any(1)).tolist()
    assert painted == ([40, *range(100, 161)] if score else [])
