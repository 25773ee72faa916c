"""A Caffe2 script as they were written in 2018: load a model, classify an image, and time the net.

    python classify_and_benchmark.py init_net.pb predict_net.pb image.npy [--gpu] [--per-layer]

The image is a float32 NCHW array. With no GPU, RECAFFE_GPU=cpu runs the --gpu branch on the CPU.
"""

import argparse

import numpy as np

import caffe2.python._import_c_extension as C
from caffe2.proto import caffe2_pb2
from caffe2.python import workspace

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
for name in ("init_net", "predict_net", "image"):
    parser.add_argument(name)
parser.add_argument("--gpu", action="store_true")
parser.add_argument("--per-layer", action="store_true")
parser.add_argument("--iters", type=int, default=100)
args = parser.parse_args()

opts = caffe2_pb2.DeviceOption()
if args.gpu:
    opts.device_type = caffe2_pb2.HIP
    opts.hip_gpu_id = 0
    C.set_global_engine_pref({caffe2_pb2.HIP: ["MIOPEN", ""]})
else:
    opts.device_type = caffe2_pb2.CPU


def read_net(path):
    net = caffe2_pb2.NetDef()
    with open(path, "rb") as file:
        net.ParseFromString(file.read())
    net.device_option.CopyFrom(opts)
    return net


C.run_net_once(read_net(args.init_net).SerializeToString())
net = read_net(args.predict_net)
C.create_net(net.SerializeToString())
C.feed_blob("data", np.load(args.image), opts.SerializeToString())
C.run_net(workspace.GetNetName(net), 1, False)

blobs = {name: workspace.FetchBlob(name) for name in workspace.Blobs()}
scores = blobs[net.external_output[0]].ravel()
print(f"Fetched {len(blobs)} blobs. Top class: {scores.argmax()}, score {scores.max():.4f}")

C.benchmark_net(workspace.GetNetName(net), 10, args.iters, args.per_layer)
