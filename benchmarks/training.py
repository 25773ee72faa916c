"""Time a training step beside PyTorch's eager mode and Caffe2, and check that all learn alike.

    python benchmarks/training.py --torch /path/to/python-with-torch --caffe2 /path/to/python-with-torch-1.10

A step feeds a batch of 64, runs forward and backward, updates with Nesterov momentum, and fetches the loss.
Each runtime has a process of its own, and the same weights and data. A figure is the lowest median of
interleaved rounds.
"""

import argparse
import json
import resource
import sys
import time
import zlib

import numpy as np
from processes import run_apart

# At ten times this rate, ResNet amplifies rounding so much that no two runtimes stay together.
BATCH, RATE, MOMENTUM, COMPARED_STEPS = 64, 0.001, 0.9, 20


def lenet(m, x):
    x = m.max_pool(m.conv(x, "conv1", 1, 20, 5))
    x = m.max_pool(m.conv(x, "conv2", 20, 50, 5))
    return m.fc(m.relu(m.fc(x, "fc3", 800, 500)), "fc4", 500, 10)


def resnet(m, x):
    """ResNet-20, for 32 x 32 images."""

    def layer(x, name, before, after, kernel=3, stride=1):
        return m.norm(
            m.conv(x, name, before, after, kernel, stride, kernel // 2, bias=False), f"{name}_bn", after
        )

    x, before = m.relu(layer(x, "stem", 3, 16)), 16
    for block, after in enumerate([16] * 3 + [32] * 3 + [64] * 3):
        stride = after // before
        y = layer(m.relu(layer(x, f"a{block}", before, after, 3, stride)), f"b{block}", after, after)
        x, before = m.relu(m.add(y, x if stride == 1 else layer(x, f"c{block}", before, after, 1, 2))), after
    return m.fc(m.global_pool(x), "fc", 64, 10)


NETS = {"lenet": (lenet, (1, 28, 28)), "resnet": (resnet, (3, 32, 32))}


def weights(name, *shape):
    bound = np.sqrt(3 / np.prod(shape[1:]))
    return np.random.RandomState(zlib.crc32(name.encode())).uniform(-bound, bound, shape).astype("f4")


class Caffe2:
    """The same script runs on recaffe and on Caffe2."""

    def __init__(self, build):
        from caffe2.python import brew, model_helper, optimizer, workspace

        self.brew, self.workspace, self.model = brew, workspace, model_helper.ModelHelper("train")
        _, loss = self.model.SoftmaxWithLoss([build(self, "x"), "labels"], ["probabilities", "loss"])
        self.model.AddGradientOperators([loss])
        optimizer.build_sgd(self.model, RATE, policy="fixed", momentum=MOMENTUM)
        workspace.RunNetOnce(self.model.param_init_net)
        for name in map(str, self.model.weights):
            if name.endswith("_w"):
                workspace.FeedBlob(name, weights(name[:-2], *workspace.FetchBlob(name).shape))
        workspace.CreateNet(self.model.net, input_blobs=["x", "labels"])

    def step(self, x, labels):
        self.workspace.FeedBlob("x", x)
        self.workspace.FeedBlob("labels", labels)
        self.workspace.RunNet(self.model.net)
        return float(self.workspace.FetchBlob("loss"))

    def conv(self, x, name, before, after, kernel, stride=1, pad=0, bias=True):
        return self.brew.conv(
            self.model, x, name, before, after, kernel, stride=stride, pad=pad, no_bias=not bias
        )

    def fc(self, x, name, before, after):
        return self.brew.fc(self.model, x, name, before, after)

    def norm(self, x, name, channels):
        return self.brew.spatial_bn(self.model, x, name, channels, is_test=False)

    def relu(self, x):
        return self.brew.relu(self.model, x, x)

    def add(self, x, y):
        return self.brew.sum(self.model, [x, y], x + "_sum")

    def max_pool(self, x):
        return self.brew.max_pool(self.model, x, x + "_pool", kernel=2, stride=2)

    def global_pool(self, x):
        return self.brew.average_pool(self.model, x, x + "_pool", global_pooling=True)


class Torch:
    def __init__(self, build, channels_last=False):
        import torch

        self.torch, self.f, self.build, self.tensors = torch, torch.nn.functional, build, {}
        self.layout = torch.channels_last if channels_last else torch.contiguous_format
        self.optimizer = None

    def tensor(self, name, make, trained=True):
        if name not in self.tensors:
            made = self.torch.as_tensor(make(), dtype=self.torch.float32)
            made = made.contiguous(memory_format=self.layout) if made.ndim == 4 else made
            self.tensors[name] = made.requires_grad_(trained)
        return self.tensors[name]

    def step(self, x, labels):
        scores = self.build(self, self.torch.from_numpy(x).contiguous(memory_format=self.layout))
        loss = self.f.cross_entropy(scores, self.torch.from_numpy(labels).long())
        if not self.optimizer:
            trained = [tensor for tensor in self.tensors.values() if tensor.requires_grad]
            self.optimizer = self.torch.optim.SGD(trained, RATE, MOMENTUM, nesterov=True)
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step()
        return loss.item()

    def conv(self, x, name, before, after, kernel, stride=1, pad=0, bias=True):
        w = self.tensor(name, lambda: weights(name, after, before, kernel, kernel))
        return self.f.conv2d(
            x, w, self.tensor(f"{name}_b", lambda: np.zeros(after)) if bias else None, stride, pad
        )

    def fc(self, x, name, before, after):
        w = self.tensor(name, lambda: weights(name, after, before))
        return self.f.linear(x.flatten(1), w, self.tensor(f"{name}_b", lambda: np.zeros(after)))

    def norm(self, x, name, channels):
        vectors = [
            self.tensor(f"{name}_{k}", lambda start=start: np.full(channels, start), trained=k > 1)
            for k, start in enumerate((0, 1, 1, 0))
        ]
        return self.f.batch_norm(x, *vectors, training=True)

    def relu(self, x):
        return x.relu_()

    def add(self, x, y):
        return x + y

    def max_pool(self, x):
        return self.f.max_pool2d(x, 2)

    def global_pool(self, x):
        return x.mean((2, 3))


def contestant(runtime, name, steps):
    """Prints the first losses, the time of a step, and how much the peak memory grew after them."""
    build, shape = NETS[name]
    trainer = Torch(build, "last" in runtime) if runtime.startswith("torch") else Caffe2(build)
    rng = np.random.RandomState(0)
    labels = rng.randint(10, size=(COMPARED_STEPS, BATCH)).astype("i4")
    images = (
        rng.standard_normal((10, *shape))[labels] / 4 + rng.standard_normal((*labels.shape, *shape))
    ).astype("f4")
    losses, times = [trainer.step(*batch) for batch in zip(images, labels)], []
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    for turn in np.arange(steps) % COMPARED_STEPS:
        began = time.perf_counter()
        trainer.step(images[turn], labels[turn])
        times.append(time.perf_counter() - began)
    growth = (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) / 1024
    print(json.dumps({"losses": losses, "ms": 1e3 * np.median(times), "growth": growth}))


def measure(python, runtime, name, steps, threads):
    return json.loads(run_apart(python, __file__, ["--contestant", runtime, name, steps], threads))


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--torch", metavar="PYTHON", help="an interpreter that has PyTorch")
    parser.add_argument("--caffe2", metavar="PYTHON", help="an interpreter that has Caffe2")
    for name, default in (("threads", 2), ("rounds", 3), ("steps", 30)):
        parser.add_argument(f"--{name}", type=int, default=default)
    options = parser.parse_args()
    pythons = {"recaffe": sys.executable, "caffe2": options.caffe2}
    pythons |= dict.fromkeys(("torch", "torch, channels last"), options.torch)
    print("| net | runtime | ms | over recaffe's | largest gap in 20 losses | memory growth, MB |")
    print("|---|---|--:|--:|--:|--:|")
    for name in NETS:
        rounds = [
            {
                key: measure(python, key, name, options.steps, options.threads)
                for key, python in pythons.items()
                if python
            }
            for _ in range(options.rounds)
        ]
        times = {runtime: min(each[runtime]["ms"] for each in rounds) for runtime in rounds[0]}
        for runtime, result in rounds[0].items():
            gap = np.abs(np.subtract(result["losses"], rounds[0]["recaffe"]["losses"])).max()
            speed = f"{times[runtime]:.3g} | {times[runtime] / times['recaffe']:.2f}"
            print(f"| {name} | {runtime} | {speed} | {gap:.1g} | {result['growth']:.0f} |", flush=True)


if __name__ == "__main__":
    contestant(*sys.argv[2:4], int(sys.argv[4])) if "--contestant" in sys.argv else main()
