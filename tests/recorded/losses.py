"""Twenty steps of two small nets. Run under Caffe2 with a file name, it records their losses there."""

import json
import sys

import numpy as np

from caffe2.python import brew, model_helper, optimizer, workspace


def lenet(model):
    x = brew.max_pool(model, brew.conv(model, "data", "conv1", 3, 8, 5), "pool1", kernel=2, stride=2)
    x = brew.max_pool(model, brew.conv(model, x, "conv2", 8, 16, 3), "pool2", kernel=2, stride=2)
    x = brew.relu(model, brew.fc(model, x, "fc3", 16 * 2 * 2, 32), "fc3")
    return brew.fc(model, x, "scores", 32, 4)


def resnet(model):
    def layer(x, name, before, after, kernel=3, stride=1):
        x = brew.conv(model, x, name, before, after, kernel, stride=stride, pad=kernel // 2, no_bias=True)
        return brew.spatial_bn(model, x, f"{name}_bn", after, is_test=False)

    def relu(x):
        return brew.relu(model, x, x)

    x = relu(layer("data", "stem", 3, 8))
    for name, after, stride in (("block1", 8, 1), ("block2", 16, 2)):
        shortcut = x if stride == 1 else layer(x, f"{name}_shortcut", 8, after, 1, stride)
        x = layer(relu(layer(x, f"{name}_a", 8, after, 3, stride)), f"{name}_b", after, after)
        x = relu(brew.sum(model, [x, shortcut], name))
    return brew.fc(model, brew.average_pool(model, x, "pool", global_pooling=True), "scores", 16, 4)


NETS = {"lenet": lenet, "resnet": resnet}


def train(name):
    """Each image is noise plus the pattern of its class."""
    workspace.ResetWorkspace()
    model, random = model_helper.ModelHelper(name), np.random.RandomState(0)
    _, loss = model.SoftmaxWithLoss([NETS[name](model), "label"], ["probabilities", "loss"])
    model.AddGradientOperators([loss])
    optimizer.add_weight_decay(model, 1e-3)
    optimizer.build_sgd(model, 0.01, policy="step", stepsize=10, gamma=0.5, momentum=0.9)
    workspace.RunNetOnce(model.param_init_net)
    for weight in model.weights:
        old = workspace.FetchBlob(weight)
        if old.ndim > 1:
            workspace.FeedBlob(weight, (random.randn(*old.shape) / old[0].size ** 0.5).astype(np.float32))
    patterns, losses = random.randn(4, 3, 1, 1), []
    for step in range(20):
        labels = random.randint(4, size=16).astype(np.int32)
        workspace.FeedBlob("data", (patterns[labels] + random.randn(16, 3, 16, 16)).astype(np.float32))
        workspace.FeedBlob("label", labels)
        if step == 0:
            workspace.CreateNet(model.net)
        workspace.RunNet(model.net)
        losses.append(round(float(workspace.FetchBlob(loss)), 6))
    return losses


if __name__ == "__main__":
    with open(sys.argv[1], "w") as file:
        file.write("{\n" + ",\n".join(f"{json.dumps(k)}: {json.dumps(train(k))}" for k in NETS) + "\n}\n")
