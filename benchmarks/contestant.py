"""Times one runtime on one job, in a process of its own: contestant.py RUNTIME FOLDER THREADS.

It also runs under the Python 3.9 that Caffe2 needs.
"""

import sys
import time
from pathlib import Path

import numpy as np

SECONDS = 0.7


def caffe2_steps(folder, weights):
    from caffe2.proto import caffe2_pb2
    from caffe2.python import workspace

    net = caffe2_pb2.NetDef.FromString((folder / "net.pb").read_bytes())
    workspace.RunNetOnce(caffe2_pb2.NetDef.FromString((folder / "fills.pb").read_bytes()))
    for name, value in weights.items():
        workspace.FeedBlob(name, value)
    workspace.CreateNet(net, input_blobs=["x"])
    output = net.op[-1].output[0]
    return (
        lambda x: workspace.FeedBlob("x", x),
        lambda: workspace.RunNet(net.name),
        lambda: workspace.FetchBlob(output),
    )


def onnx_steps(infer, copies):
    """For an operator the input is copied, as a feed would, so that it is as fresh in the cache."""
    held = {}
    return (
        lambda x: held.update(x=x.copy() if copies else x),
        lambda: held.update(y=infer(held["x"])),
        lambda: held["y"],
    )


def onnxruntime_function(folder, threads):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(str(folder / "net.onnx"), options)
    return lambda x: session.run(None, {"x": x})[0]


def openvino_function(folder, threads):
    sys.modules["openvino_telemetry"] = None  # it would send usage data
    import openvino

    settings = {"INFERENCE_NUM_THREADS": threads, "INFERENCE_PRECISION_HINT": "f32"}
    request = openvino.Core().compile_model(str(folder / "net.onnx"), "CPU", settings).create_infer_request()
    return lambda x: request.infer([x], share_inputs=True, share_outputs=True)[0]


def main(runtime, folder, threads):
    weights = dict(np.load(folder / "arrays.npz"))
    inputs, is_net = list(np.load(folder / "inputs.npz").values()), weights.pop("is_net")
    onnx = {"onnxruntime": onnxruntime_function, "openvino": openvino_function}.get(runtime)
    feed, run, fetch = (
        onnx_steps(onnx(folder, threads), not is_net) if onnx else caffe2_steps(folder, weights)
    )

    def once(turn):
        marks = [time.perf_counter()]
        for step in (lambda: feed(inputs[turn % len(inputs)]), run, fetch):
            output = step()
            marks.append(time.perf_counter())
        return marks[3] - marks[0] if is_net else marks[2] - marks[1], output

    outputs = np.concatenate([np.array(once(turn)[1]).ravel() for turn in range(4)][2:])
    times, end = [], time.perf_counter() + SECONDS
    while len(times) + 4 < len(inputs) if len(inputs) > 2 else len(times) < 5 or time.perf_counter() < end:
        times.append(once(4 + len(times))[0])
    np.savez(folder / f"{runtime}.npz", ms=1e3 * np.median(times), outputs=outputs)


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]), int(sys.argv[3]))
