"""Find the objects in a photo with a Mask R-CNN trained on COCO, and draw their boxes and masks.

    pip install '.[examples]'
    python mask_rcnn.py init_net.pb predict_net.pb photo.jpg drawn.jpg

The defaults suit Mask R-CNN2Go, from github.com/facebookarchive/models. Detectron's ResNet models want
`--size 800 --mean 102.98 115.95 122.77`. A net with no masks, such as Faster R-CNN, gets boxes alone.
"""

import argparse
import colorsys
from pathlib import Path

import numpy as np

from caffe2.python import workspace
from recaffe.proto import load_net

try:
    from PIL import Image, ImageDraw, ImageFont, ImageOps
except ImportError as error:
    raise SystemExit(f"{error.name} is missing: install recaffe[examples]") from None

# The categories of the COCO data set (cocodataset.org).
CLASSES = (  # noqa: SIM905
    "background,person,bicycle,car,motorcycle,airplane,bus,train,truck,boat,traffic light,fire hydrant,"
    "stop sign,parking meter,bench,bird,cat,dog,horse,sheep,cow,elephant,bear,zebra,giraffe,backpack,"
    "umbrella,handbag,tie,suitcase,frisbee,skis,snowboard,sports ball,kite,baseball bat,baseball glove,"
    "skateboard,surfboard,tennis racket,bottle,wine glass,cup,fork,knife,spoon,bowl,banana,apple,sandwich,"
    "orange,broccoli,carrot,hot dog,pizza,donut,cake,chair,couch,potted plant,bed,dining table,toilet,tv,"
    "laptop,mouse,remote,keyboard,cell phone,microwave,oven,toaster,sink,refrigerator,book,clock,vase,"
    "scissors,teddy bear,hair drier,toothbrush"
).split(",")


def detect(init, net, photo, size, mean):
    """Each object's score, class, box in the photo's pixels, and mask (or None), best first."""
    scale = min(size / min(photo.size), 2 * size / max(photo.size))
    small = photo.resize([max(round(side * scale), 1) for side in photo.size], Image.Resampling.BILINEAR)
    workspace.RunNetOnce(init)
    workspace.FeedBlob("data", (np.float32(small)[..., ::-1] - np.float32(mean)).transpose(2, 0, 1)[None])
    # Only some nets undo the scale that they are told of, so it is 1 here and undone below.
    workspace.FeedBlob("im_info", np.float32([[small.height, small.width, 1]]))
    workspace.RunNetOnce(net)
    scores, boxes, classes = workspace.FetchBlobs(["score_nms", "bbox_nms", "class_nms"])
    masks = workspace.FetchBlob("mask_fcn_probs") if workspace.HasBlob("mask_fcn_probs") else None
    for index in np.argsort(-scores):
        kind = int(classes[index])
        mask = None if masks is None else masks[index, kind if masks.shape[1] > 1 else 0]
        x1, y1, x2, y2 = (round(edge / scale) for edge in (boxes[index] + [0, 0, 1, 1]).tolist())
        yield scores[index], kind, (x1, y1, max(x2, x1 + 1), max(y2, y1 + 1)), mask


def draw(photo, label, box, mask, colour):
    if mask is not None:
        inside = Image.fromarray(mask).resize((box[2] - box[0], box[3] - box[1]), Image.Resampling.BILINEAR)
        photo.paste(colour, box, Image.fromarray(np.uint8(np.asarray(inside) > 0.5) * 110))
    pen, line = ImageDraw.Draw(photo), max(min(photo.size) // 200, 1)
    font = ImageFont.load_default(max(8 * line, 12))
    pen.rectangle(box, outline=colour, width=line)
    pen.rectangle(pen.textbbox(box[:2], f" {label} ", font, anchor="lt", stroke_width=line), fill=colour)
    pen.text(box[:2], f" {label} ", "black", font, anchor="lt")


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    for name in ("init_net", "predict_net", "photo", "output"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--size", type=int, default=320, help="the shorter side of the net's input")
    parser.add_argument("--mean", type=float, nargs=3, default=[0, 0, 0], metavar=("B", "G", "R"))
    parser.add_argument("--least", type=float, default=0.5, help="the lowest score that is drawn")
    args = parser.parse_args()
    photo = ImageOps.exif_transpose(Image.open(args.photo)).convert("RGB")
    objects = detect(load_net(args.init_net), load_net(args.predict_net), photo, args.size, args.mean)
    objects = [each for each in objects if each[0] >= args.least]
    for index, (score, kind, box, mask) in enumerate(objects):
        label = f"{CLASSES[kind] if kind < len(CLASSES) else kind} {score:.1%}"
        colour = tuple(round(255 * part) for part in colorsys.hsv_to_rgb(0.85 + 0.618 * index, 0.7, 1))
        draw(photo, label, box, mask, colour)
        print(f"{label} at {box}")
    photo.save(args.output)
    print(f"Drew {len(objects)} object{'s' * (len(objects) != 1)} in {args.output}")


if __name__ == "__main__":
    main()
