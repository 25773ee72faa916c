"""A compiled net equals the plain reference on every blob, for nets drawn at random."""

import numpy as np
import pytest
from helpers import assert_close, net, op, workspace_on

from recaffe.operators.cpu.conv import forward
from recaffe.operators.cpu.jit import target


class RandomNet:
    """Builds a net a layer at a time. Blobs are images, each with a channel count and a size class."""

    def __init__(self, seed):
        self.rng = np.random.RandomState(seed)
        self.operators, self.weights = [], {}
        self.input_channels = self.pick([1, 3, 5, 16, 33])
        self.images, self.latest, self.sizes = {"data": (self.input_channels, 0)}, "data", 0
        layers = [self.conv] * 4 + [self.affine, self.activation, self.join] * 2
        for _ in range(self.rng.randint(3, 14)):
            source = self.latest if self.rng.rand() < 0.75 else self.pick(list(self.images))
            self.pick([*layers, self.pool, self.resample, self.normalize, self.transposed])(source)
        if self.rng.rand() < 0.5:
            self.classify(self.latest)

    def pick(self, options):
        return options[self.rng.randint(len(options))]

    def weight(self, *shape, scale=0.5, shift=0.0):
        name = f"w{len(self.weights)}"
        self.weights[name] = (self.rng.uniform(-scale, scale, shape) + shift).astype(np.float32)
        return name

    def add(self, kind, inputs, channels=None, resized=False, side=(), **arguments):
        """The output is a new blob, the first input, or any older one."""
        old_channels, size = self.images[inputs[0]]
        self.sizes += resized
        name = self.pick([f"b{len(self.operators)}"] * 3 + [inputs[0], self.pick(list(self.images))])
        self.operators.append(op(kind, inputs, [name, *side], **arguments))
        self.images[name], self.latest = (channels or old_channels, self.sizes if resized else size), name

    def conv(self, x):
        channels, kernel = self.images[x][0], self.pick([1, 1, 3, 3, 3, 5])
        group = self.pick([1, 1, 1, channels, *(g for g in (2, 3) if channels % g == 0)])
        outputs = self.pick([channels, group * self.pick([1, 3, 8, 17, 40][: 5 if group < 4 else 2])])
        stride, dilation = self.pick([1, 1, 1, 2]), self.pick([1, 1, 1, 2])
        w = self.weight(
            outputs, channels // group, kernel, kernel, scale=2 / kernel / (channels / group) ** 0.5
        )
        inputs = [x, w, self.weight(outputs)][: self.pick([2, 3])]
        window = dict(kernel=kernel, pad=kernel // 2 * dilation, stride=stride, dilation=dilation)
        self.add("Conv", inputs, outputs, stride > 1, group=group, **window)

    def transposed(self, x):
        channels, outputs, kernel = self.images[x][0], self.pick([2, 7, 20]), self.pick([2, 3])
        w = self.weight(channels, outputs, kernel, kernel, scale=channels**-0.5)
        self.add(
            "ConvTranspose",
            [x, w, self.weight(outputs)],
            outputs,
            True,
            kernel=kernel,
            stride=self.pick([1, 2]),
        )

    def affine(self, x):
        channels, kind = (
            self.images[x][0],
            self.pick(["SpatialBN", "SpatialBN", "Mul", "Add", "Sub", "AffineChannel"]),
        )
        vectors = [self.weight(channels, shift=shift) for shift in (1, 0, 0, 1)]
        if kind in ("SpatialBN", "AffineChannel"):
            self.add(kind, [x, *vectors][: 5 if kind == "SpatialBN" else 3], is_test=1)
        elif self.rng.rand() < 0.5:
            self.add(kind, [x, vectors[0]], broadcast=1, axis=1)
        else:
            self.add(kind, [x, self.weight(channels, 1, 1, shift=1)])

    def activation(self, x):
        kind = self.pick(
            ["Relu"] * 5 + ["Sigmoid", "Tanh", "LeakyRelu", "Copy", "Dropout", "Scale", "Gelu", "Abs"]
        )
        self.add(
            kind, [x], **{"Dropout": {"is_test": 1}, "Scale": {"scale": self.pick([1.0, -0.5])}}.get(kind, {})
        )

    def join(self, x):
        alike = [name for name, image in self.images.items() if image == self.images[x]]
        if self.rng.rand() < 0.5:
            self.add(
                self.pick(["Sum", "Add", "Add", "Sub", "Max"]), [x, self.pick(alike)][:: self.pick([1, -1])]
            )
            return
        same_size = [name for name, image in self.images.items() if image[1] == self.images[x][1]]
        parts = [self.pick(same_size) for _ in range(self.rng.randint(3))] + [x]
        self.add("Concat", parts, sum(self.images[name][0] for name in parts), side=["sizes"])

    def pool(self, x):
        stride = self.pick([1, 2])
        self.add(
            self.pick(["MaxPool", "AveragePool"]), [x], resized=stride > 1, kernel=3, pad=1, stride=stride
        )

    def resample(self, x):
        if self.rng.rand() < 0.3:
            self.add("ResizeNearest", [x], resized=True, height_scale=2.0, width_scale=1.5)
        else:
            self.add(
                "PadImage",
                [x],
                resized=True,
                pad=1,
                mode=self.pick(["constant", "edge"]),
                value=self.pick([0.0, 1.0]),
            )

    def normalize(self, x):
        channels = self.images[x][0]
        if self.rng.rand() < 0.5:
            self.add("LRN", [x], side=["scale"], size=3, alpha=0.1, beta=0.75)
        else:
            self.add("InstanceNorm", [x, self.weight(channels, shift=1), self.weight(channels)], epsilon=0.1)

    def classify(self, x):
        self.add("AveragePool", [x], resized=True, global_pooling=1)
        self.add("FC", [self.latest, self.weight(11, self.images[self.latest][0]), self.weight(11)])
        self.add("Softmax", [self.latest])


@pytest.mark.parametrize("seed", range(60))
def test_the_plan_equals_the_reference_on_every_blob(seed, monkeypatch):
    if (
        seed % 2
    ):  # with tiny caches, these small nets are cut into bands and parts of the batch as large ones are
        monkeypatch.setattr(target, "SHARED_CACHE_BYTES", 4000)
        monkeypatch.setattr(forward, "CACHE_BYTES", 8000)
    model = RandomNet(seed)
    rng, definition = model.rng, net(*model.operators)
    plain, tuned = workspaces = [workspace_on(engine, **model.weights) for engine in ("REFERENCE", "NUMBA")]
    written = sorted({name for operator in model.operators for name in operator.output})

    def feed(name, array):
        for workspace in workspaces:
            workspace.feed_blob(name, array)

    def change_a_weight():
        name = model.pick(list(model.weights) or ["unused"])
        feed(name, model.weights.get(name, np.ones(1)) * np.float32(rng.uniform(0.5, 1.5)))

    for workspace in workspaces:
        workspace.create_net(definition)
    shape = None
    for turn in range(6):
        if turn % 2 == 0:
            shape = (
                model.pick([0, 1, 1, 2, 3]),
                model.input_channels,
                rng.randint(3, 20),
                rng.randint(3, 20),
            )
        feed("data", rng.standard_normal(shape).astype(np.float32))
        for workspace in workspaces:
            workspace.run_net("net")
        if rng.rand() < 0.6:  # before the fetches, which must still give the values of the run
            change_a_weight()
        for name in written if turn in (0, 4, 5) else [model.latest]:
            assert_close(tuned.fetch_blob(name), plain.fetch_blob(name), 1e-4, f"{name} on turn {turn}")
