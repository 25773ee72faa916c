"""Time an LSTM, a GRU and a small While beside ONNX Runtime, PyTorch and Caffe2.

    python benchmarks/recurrent.py --torch /path/to/python-with-torch --caffe2 /path/to/python-with-torch-1.10

The nets have 2 layers of 256, on 64 steps of 256 features, and the GRU is PyTorch's. Inference feeds a batch
and fetches the outputs. A training step feeds one, runs both ways, updates by SGD, and fetches the loss. The
While counts to 1,000 and scales a vector on the way. Each runtime has a process of its own, and the same
weights. A figure is the lowest median of interleaved rounds.
"""

import argparse
import functools
import itertools
import json
import os
import sys
import time
import zlib

import numpy as np
from processes import run_apart

LAYERS, SIZE, STEPS, RATE, TRIPS = 2, 256, 64, 0.01, 1000
PEERS = {"inference": ["onnxruntime"], "training": ["caffe2", "torch"], "loop": ["caffe2"]}
CASES = [*itertools.product(("inference", "training"), ("LSTM", "GRU"), (1, 32)), ("loop", "While", 1)]


def values(name, *shape):
    return (np.random.RandomState(zlib.crc32(name.encode())).standard_normal(shape) / 16).astype("f4")


def caffe2_model(cell, batch, trains):
    from caffe2.python import gru_cell, model_helper, rnn_cell, workspace

    model, states = (
        model_helper.ModelHelper("net"),
        [f"state_{k}" for k in range(LAYERS * (1 + (cell == "LSTM")))],
    )
    for state in states:
        workspace.FeedBlob(state, np.zeros(SIZE, "f4"))
    make = (
        rnn_cell.LSTMCell if cell == "LSTM" else functools.partial(gru_cell.GRUCell, linear_before_reset=True)
    )
    cells = [make(SIZE, SIZE, forget_bias=0, memory_optimization=False) for _ in range(LAYERS)]
    layers = rnn_cell.MultiRNNCell(cells, name="rnn", forward_only=not trains)
    y = layers.apply_over_sequence(model, "x", None, states)[0]
    workspace.RunNetOnce(model.param_init_net)
    for name in map(str, model.params):
        workspace.FeedBlob(name, values(name, *workspace.FetchBlob(name).shape))
    workspace.FeedBlob("x", values("x", STEPS, batch, SIZE))
    return model, y


def caffe2(task, cell, batch, x):
    from caffe2.python import core, workspace

    if task == "loop":
        net, body, test, y = core.Net("net"), core.Net("body"), core.Net("test"), "v"
        net.Copy("start", "i"), net.Copy("x", "v"), test.LT(["i", "trips"], "goes_on")
        body.Add(["i", "one"], "i"), body.Scale("v", "v", scale=0.999)
        net.While(
            ["goes_on", "i", "v", "one", "trips"], ["i", "v"], loop_net=body.Proto(), cond_net=test.Proto()
        )
        for name, value in dict(start=[0], one=[1], trips=[TRIPS], goes_on=[False]).items():
            workspace.FeedBlob(name, np.array(value))
        workspace.FeedBlob("x", x := x[0, 0])
    else:
        model, y = caffe2_model(cell, batch, task == "training")
        net = model.net
    if task == "training":
        y = net.AveragedLoss(net.Sqr(y, "squares"), "loss")
        grads = model.AddGradientOperators([y])
        workspace.FeedBlob("one", np.float32([1])), workspace.FeedBlob("rate", np.float32([-RATE]))
        for param in model.params:
            net.WeightedSum([param, "one", grads[param], "rate"], param)
    workspace.CreateNet(net)

    def step():
        workspace.FeedBlob("x", x)
        workspace.RunNet(net.Name())
        return workspace.FetchBlob(y)

    return step


def onnxruntime(task, cell, batch, x):
    import onnxruntime

    from caffe2.python import workspace
    from recaffe.operators import Spec
    from recaffe.runtime import Workspace
    from recaffe.runtime.onnx import workspace_to_onnx

    (model, y), weights, options = caffe2_model(cell, batch, False), Workspace(), onnxruntime.SessionOptions()
    model.net.AddExternalOutput(y)
    for name in model.Proto().external_input:
        weights.feed_blob(name, workspace.FetchBlob(name))
    exported = workspace_to_onnx(weights, model.Proto(), {"x": Spec(x.shape)})
    assert [node.op_type for node in exported.graph.node].count(cell) == LAYERS
    options.intra_op_num_threads = int(os.environ["OMP_NUM_THREADS"])
    session = onnxruntime.InferenceSession(exported.SerializeToString(), options)
    return lambda: session.run(None, {"x": x})[0]


def torch(task, cell, batch, x):
    import torch

    layers, gates = getattr(torch.nn, cell)(SIZE, SIZE, LAYERS), 4 if cell == "LSTM" else 3
    for name, param in layers.named_parameters():
        kind, side, k = name.split("_")
        stems = (
            ["i2h"]
            if side == "ih"
            else ["gates_t"]
            if gates == 4
            else ["reset_gate_t", "update_gate_t", "output_gate_t"]
        )
        scope = "rnn" if (side, k) == ("ih", "l0") else f"rnn/layer_{k[1:]}"
        shape = (len(param) // len(stems), *param.shape[1:])
        whole = np.concatenate([values(f"{scope}/{stem}_{kind[0]}", *shape) for stem in stems])
        parts = np.split(whole, gates)
        param.data = torch.from_numpy(
            np.concatenate([parts[k] for k in ([0, 1, 3, 2] if gates == 4 else range(3))])
        )
    optimizer = torch.optim.SGD(layers.parameters(), RATE)

    def step():
        optimizer.zero_grad()
        loss = layers(torch.from_numpy(x))[0].square().mean()
        loss.backward()
        optimizer.step()
        return loss.item()

    return step


def contestant(runtime, task, cell, batch, seconds):
    """Prints the time of a step, and the size of the third step's result."""
    x = values("x", STEPS, int(batch), SIZE)
    step = {"onnxruntime": onnxruntime, "torch": torch}.get(runtime, caffe2)(task, cell, int(batch), x)
    result, times = [step() for _ in range(5)][2], []
    while len(times) < 3 or sum(times) < float(seconds):
        began = time.perf_counter()
        step()
        times.append(time.perf_counter() - began)
    print(json.dumps({"ms": 1e3 * np.median(times), "size": float(np.abs(result).mean())}))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--torch", metavar="PYTHON", help="an interpreter that has PyTorch")
    parser.add_argument("--caffe2", metavar="PYTHON", help="an interpreter that has Caffe2")
    parser.add_argument("--only", default="", help="the cases that have these words, such as 'GRU 32'")
    for name, default in (("threads", 2), ("rounds", 3), ("seconds", 0.5)):
        parser.add_argument(f"--{name}", type=type(default), default=default)
    options = parser.parse_args()
    pythons = {"recaffe": sys.executable, "onnxruntime": sys.executable, **vars(options)}
    print("| task | net | batch | recaffe, ms | peer | over recaffe's time | gap in results |")
    print("|---|---|--:|--:|---|--:|--:|")
    for case in (case for case in CASES if set(options.only.split()) <= set(map(str, case))):
        runs = {runtime: [] for runtime in ("recaffe", *PEERS[case[0]]) if pythons[runtime]}
        for runtime in list(runs) * options.rounds:
            arguments = ["--contestant", runtime, *case, options.seconds]
            runs[runtime].append(
                json.loads(run_apart(pythons[runtime], __file__, arguments, options.threads))
            )
        best = {runtime: min(each, key=lambda run: run["ms"]) for runtime, each in runs.items()}
        ours = best.pop("recaffe")
        for peer, theirs in best.items():
            figures = f"{theirs['ms'] / ours['ms']:.2f} | {abs(theirs['size'] / ours['size'] - 1):.0e}"
            print(f"| {' | '.join(map(str, case))} | {ours['ms']:.3g} | {peer} | {figures} |", flush=True)


if __name__ == "__main__":
    contestant(*sys.argv[2:]) if "--contestant" in sys.argv else main()
