"""Train a small convolutional net on handwritten digits, export it, and use it through Predictor.

    pip install 'recaffe[examples]'
    python examples/train_digits.py [FOLDER]

The data is scikit-learn's copy of the UCI optical digits (E. Alpaydin and C. Kaynak, CC BY 4.0).
"""

import sys
from pathlib import Path

import numpy as np
from rich.progress import track
from sklearn.datasets import load_digits

from caffe2.python import brew, model_helper, optimizer, workspace
from caffe2.python.predictor import mobile_exporter

EPOCHS, BATCH = 20, 32


def build(is_test):
    """The test model reads the parameters that the training model makes."""
    model = model_helper.ModelHelper("test" if is_test else "train", init_params=not is_test)
    x = "data"
    for name, before, after in (("conv1", 1, 32), ("conv2", 32, 64)):
        x = brew.conv(model, x, name, before, after, kernel=3, pad=1)
        x = brew.relu(model, brew.spatial_bn(model, x, f"{name}_bn", after, is_test=is_test), f"{name}_relu")
    x = brew.max_pool(model, x, "pool", kernel=2, stride=2)
    return model, brew.fc(model, x, "scores", 64 * 4 * 4, 10)


def train(images, labels):
    model, scores = build(is_test=False)
    _, loss = model.SoftmaxWithLoss([scores, "label"], ["probabilities", "loss"])
    model.AddGradientOperators([loss])
    optimizer.build_sgd(model, 0.02, policy="step", stepsize=300, gamma=0.3, momentum=0.9)
    model.param_init_net.set_rand_seed(1)
    workspace.RunNetOnce(model.param_init_net)
    workspace.CreateNet(model.net)
    rng = np.random.RandomState(0)
    for _ in track(range(EPOCHS), "Training"):
        for batch in rng.permutation(len(images))[: len(images) // BATCH * BATCH].reshape(-1, BATCH):
            workspace.FeedBlob("data", images[batch])
            workspace.FeedBlob("label", labels[batch])
            workspace.RunNet(model.net)
    print(f"last loss: {workspace.FetchBlob('loss'):.4f}")


def main(folder="digits_model"):
    digits = load_digits()
    images, labels = (digits.images[:, None] / 16).astype("f4"), digits.target.astype("i4")
    held_out = np.random.RandomState(0).permutation(len(images)) < len(images) // 5
    train(images[~held_out], labels[~held_out])

    model, scores = build(is_test=True)
    model.net.AddExternalOutput(scores)
    workspace.FeedBlob("data", images[held_out])
    workspace.RunNetOnce(model.net)
    predicted = workspace.FetchBlob(scores).argmax(1)
    print(f"accuracy on {held_out.sum()} held-out digits: {(predicted == labels[held_out]).mean():.1%}")

    paths = [Path(folder, name) for name in ("init_net.pb", "predict_net.pb")]
    Path(folder).mkdir(parents=True, exist_ok=True)
    for path, net in zip(paths, mobile_exporter.Export(workspace, model.net, model.params)):
        path.write_bytes(net.SerializeToString())
    (reloaded,) = workspace.Predictor(*(path.read_bytes() for path in paths)).run([images[held_out]])
    print(f"saved in {folder}; reloaded, it agrees on {(reloaded.argmax(1) == predicted).sum()} of them")


if __name__ == "__main__":
    main(*sys.argv[1:])
