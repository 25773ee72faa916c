"""Train a two-layer LSTM to predict the next character of a text, and show what it writes as it learns.

    python examples/char_model.py [TEXT_FILE] [--steps N]

Without a file it reads the language reference that comes with Python. It takes under a minute on two cores.
"""

import argparse
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np

from caffe2.python import brew, model_helper, optimizer, rnn_cell, workspace
from caffe2.python.modeling.initializers import Initializer

BATCH, LENGTH, SIZE, REPORTS = 32, 64, 128, 5
STATES = ["hidden_0", "cell_0", "hidden_1", "cell_1"]


def build(alphabet, trains):
    """The writer shares the trainer's parameters. A run leaves its last states for the next."""
    model = model_helper.ModelHelper("trainer" if trains else "writer", init_params=trains)
    table = model.create_param("table", [alphabet, SIZE], Initializer("GaussianFill")) if trains else "table"
    outputs = rnn_cell.LSTM(
        model, model.Gather([table, "characters"], "embedded"), None, STATES, SIZE, [SIZE, SIZE], "lstm",
        forward_only=not trains, return_last_layer_only=False,
    )  # fmt: skip
    scores = brew.fc(model, outputs[4], "scores", SIZE, alphabet, axis=2)
    if trains:
        rows = model.Reshape(scores, ["rows", "old_shape"], shape=[-1, alphabet])[0]
        model.AddGradientOperators([model.SoftmaxWithLoss([rows, "following"], ["chances", "loss"])[1]])
        optimizer.build_adam(model, base_learning_rate=0.01)
    for state, last in zip(STATES, outputs[1::2]):
        model.Copy(last, state)
    workspace.RunNetOnce(model.param_init_net)
    workspace.CreateNet(model.net)
    return model.net


def forget():
    for state in STATES:
        workspace.FeedBlob(state, np.zeros(SIZE, np.float32))


def write(writer, alphabet, rng, count=200):
    forget()
    codes = [rng.integers(len(alphabet))]
    for _ in range(count):
        workspace.FeedBlob("characters", np.int32([codes[-1:]]))
        workspace.RunNet(writer)
        scores = workspace.FetchBlob("scores").ravel()
        codes.append(np.argmax(scores / 0.6 + rng.gumbel(size=scores.size)))  # a draw at temperature 0.6
    return "".join(alphabet[codes[1:]])


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("text", nargs="?", type=Path, help="a file in UTF-8")
    parser.add_argument("--steps", type=int, default=400)
    options = parser.parse_args()
    words = (options.text.read_text("utf-8-sig") if options.text else " ".join(topics.values())).split()
    alphabet, codes = np.unique(list(" ".join(words)), return_inverse=True)
    if len(codes) <= LENGTH:
        parser.error(f"the text should have more than {LENGTH} characters")
    trainer, writer = build(len(alphabet), True), build(len(alphabet), False)
    rng, losses = np.random.default_rng(0), []
    for step in range(1, options.steps + 1):
        batch = codes[np.arange(LENGTH + 1)[:, None] + rng.integers(len(codes) - LENGTH, size=BATCH)]
        forget()
        workspace.FeedBlob("characters", batch[:-1].astype(np.int32))
        workspace.FeedBlob("following", batch[1:].ravel().astype(np.int32))
        workspace.RunNet(trainer)
        losses.append(workspace.FetchBlob("loss") / np.log(2))
        if step == 1 or step % max(options.steps // REPORTS, 1) == 0:
            print(
                f"Step {step}: {np.mean(losses[-10:]):.2f} bits a character\n  {write(writer, alphabet, rng)}"
            )


if __name__ == "__main__":
    main()
