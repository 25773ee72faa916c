"""Build a Caffe2 model from the weights of microsoft/resnet-50 on Hugging Face, and classify a photo.

    pip install '.[examples]'
    python pretrained_resnet50.py photo.jpg [--save DIR]

The first run downloads about 100 MB.
"""

import argparse
import json
from pathlib import Path

import numpy as np

from caffe2.python import core, workspace
from recaffe.proto import save_net

try:
    from huggingface_hub import hf_hub_download
    from PIL import Image, ImageOps
    from safetensors.numpy import load_file
except ImportError as error:
    raise SystemExit(f"{error.name} is missing: install recaffe[examples]") from None

REPOSITORY = "microsoft/resnet-50"
SIZE, CROP_SHARE = 224, 0.875
MEAN, DEVIATION = np.float32([0.485, 0.456, 0.406]), np.float32([0.229, 0.224, 0.225])


def build_nets(weights, depths):
    init, net = core.Net("resnet50_init"), core.Net("resnet50")

    def weight(name):
        return init.Const(weights[name], name)

    def layer(x, name, stride=1):
        kernel = weights[f"{name}.convolution.weight"].shape[-1]
        y = net.Conv(
            [x, weight(f"{name}.convolution.weight")], name, kernel=kernel, stride=stride, pad=kernel // 2
        )
        parts = ("weight", "bias", "running_mean", "running_var")
        return y.SpatialBN(
            [weight(f"{name}.normalization.{part}") for part in parts], f"{name}.bn", is_test=1
        )

    def relu(x):
        return x.Relu([], x)

    x = relu(layer("data", "resnet.embedder.embedder", 2)).MaxPool([], "pool1", kernel=3, stride=2, pad=1)
    for stage, depth in enumerate(depths):
        for index in range(depth):
            name, stride = f"resnet.encoder.stages.{stage}.layers.{index}", 2 if stage and not index else 1
            shortcut = x if index else layer(x, f"{name}.shortcut", stride)
            x = relu(layer(relu(layer(x, f"{name}.layer.0")), f"{name}.layer.1", stride))
            x = relu(net.Sum([layer(x, f"{name}.layer.2"), shortcut], name))
    x = x.AveragePool([], "features", global_pooling=1)
    x = x.FC([weight("classifier.1.weight"), weight("classifier.1.bias")], "logits")
    net.AddExternalOutput(x.Softmax([], "prob"))
    return init.Proto(), net.Proto()


def read_photo(path):
    photo, side = ImageOps.exif_transpose(Image.open(path)).convert("RGB"), round(SIZE / CROP_SHARE)
    photo = ImageOps.crop(ImageOps.fit(photo, (side, side), Image.Resampling.BICUBIC), (side - SIZE) // 2)
    return ((np.asarray(photo, np.float32) / 255 - MEAN) / DEVIATION).transpose(2, 0, 1)[None]


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("photo")
    parser.add_argument("--save", type=Path, metavar="DIR", help="write init_net.pb and predict_net.pb there")
    args = parser.parse_args()
    photo = read_photo(args.photo)
    config = json.loads(Path(hf_hub_download(REPOSITORY, "config.json")).read_text())
    init, net = build_nets(load_file(hf_hub_download(REPOSITORY, "model.safetensors")), config["depths"])
    if args.save:
        args.save.mkdir(parents=True, exist_ok=True)
        save_net(init, args.save / "init_net.pb")
        save_net(net, args.save / "predict_net.pb")
    ((probabilities,),) = workspace.Predictor(init, net).run([photo])
    for index in np.argsort(-probabilities)[:5]:
        print(f"{probabilities[index]:6.1%}  {config['id2label'][str(index)]}")


if __name__ == "__main__":
    main()
