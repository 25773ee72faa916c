"""Well-known architectures with seeded weights, and single operators, as jobs to time."""

from dataclasses import dataclass, field
from itertools import pairwise, product

import numpy as np

from caffe2.python import core

SIDE_OUTPUTS = {"Concat": 1, "Reshape": 1, "LayerNorm": 2}


@dataclass
class Job:
    """Operators that read `x` and the weights. A net is timed from feed to fetch, an operator for its run."""

    shape: tuple
    operators: list = field(default_factory=list)
    weights: dict = field(default_factory=dict)
    is_net: bool = True
    shapes: tuple = ()  # of one input after another, if it changes
    fills: list = field(default_factory=list)  # operators that make further weights
    tolerance = 2e-3  # of another runtime's output, as a share of its largest value

    def inputs(self):
        rng = np.random.RandomState(1)
        return [rng.standard_normal(shape).astype("f4") for shape in self.shapes or [self.shape] * 2]


class Lookup(Job):
    """Here `x` picks rows of the table, at random."""

    def inputs(self):
        return list(np.random.RandomState(1).randint(len(self.weights["table"]), size=(2, *self.shape)))


class Builder(Job):
    """Adds layers. Each method takes and gives blob names."""

    def __init__(self, batch, size=224):
        super().__init__((batch, 3, size, size))
        self.rng, self.channels = np.random.RandomState(0), {"x": 3}

    def weight(self, shape, low, high):
        self.weights[name := f"w{len(self.weights)}"] = self.rng.uniform(low, high, shape).astype("f4")
        return name

    def add(self, kind, x, *others, channels=None, **arguments):
        name = f"b{len(self.operators)}"
        outputs = [name, *(f"{name}_{k}" for k in range(SIDE_OUTPUTS.get(kind, 0)))]
        self.operators.append(core.CreateOperator(kind, [x, *others], outputs, **arguments))
        self.channels[name] = channels or self.channels[x]
        return name

    def conv(self, x, channels, kernel=1, stride=1, group=1, pad=None):
        shape = (channels, self.channels[x] // group, kernel, kernel)
        bound = np.sqrt(5 / np.prod(shape[1:]))
        window = dict(kernel=kernel, stride=stride, group=group, pad=kernel // 2 if pad is None else pad)
        w, b = self.weight(shape, -bound, bound), self.weight(channels, -0.1, 0.1)
        return self.add("Conv", x, w, b, channels=channels, **window)

    def norm(self, x, kind="SpatialBN", gain=1.0):
        ranges = [(0.8 * gain, 1.2 * gain), (-0.1, 0.1), (-0.1, 0.1), (0.8, 1.2)]
        parameters = [
            self.weight(self.channels[x], *bounds) for bounds in ranges[: 4 if kind == "SpatialBN" else 2]
        ]
        return self.add(kind, x, *parameters, is_test=1)

    def relu(self, x):
        return self.add("Relu", x)

    def pool(self, x, stride=2, kind="MaxPool", kernel=3, pad=1):
        return self.add(kind, x, kernel=kernel, stride=stride, pad=pad)

    def concat(self, *parts):
        return self.add("Concat", *parts, channels=sum(self.channels[part] for part in parts))

    def dense(self, x, inputs, outputs):
        bound = np.sqrt(3 / inputs)
        w, b = self.weight((outputs, inputs), -bound, bound), self.weight(outputs, -0.1, 0.1)
        return self.add("FC", x, w, b, channels=outputs)

    def classify(self, x):
        x = self.add("AveragePool", x, global_pooling=1)
        self.add("FC", x, self.weight((1000, self.channels[x]), -0.05, 0.05), self.weight(1000, -0.1, 0.1))
        return self


def squeezenet(batch):
    m = Builder(batch, 227)
    x = m.relu(m.conv("x", 64, 3, 2, pad=0))
    for stage in ([16, 16], [32, 32], [48, 48, 64, 64]):
        x = m.pool(x, pad=0)
        for width in stage:
            x = m.relu(m.conv(x, width))
            x = m.concat(*(m.relu(m.conv(x, 4 * width, kernel)) for kernel in (1, 3)))
    m.add("AveragePool", m.relu(m.conv(x, 1000)), global_pooling=1)
    return m


def mobilenet_v2(batch):
    m = Builder(batch)
    x = m.relu(m.conv("x", 32, 3, 2))
    stages = [(16, 1, 1), (24, 2, 2), (32, 3, 2), (64, 4, 2), (96, 3, 1), (160, 3, 2), (320, 1, 1)]
    for channels, blocks, stride in stages:
        for block in range(blocks):
            y = x if channels == 16 else m.relu(m.conv(x, 6 * m.channels[x]))
            y = m.relu(m.conv(y, m.channels[y], 3, 1 if block else stride, group=m.channels[y]))
            x = m.add("Sum", m.conv(y, channels), x) if block else m.conv(y, channels)
    return m.classify(m.relu(m.conv(x, 1280)))


def inception_v1(batch):
    m = Builder(batch)
    lrn = dict(size=5, alpha=1e-4, beta=0.75, bias=1.0)
    x = m.add("LRN", m.pool(m.relu(m.conv("x", 64, 7, 2))), **lrn)
    x = m.add("LRN", m.relu(m.conv(m.relu(m.conv(x, 64)), 192, 3)), **lrn)
    third = [(64, 96, 128, 16, 32, 32), (128, 128, 192, 32, 96, 64)]
    fourth = [(192, 96, 208, 16, 48, 64), (160, 112, 224, 24, 64, 64), (128, 128, 256, 24, 64, 64)]
    fourth += [(112, 144, 288, 32, 64, 64), (256, 160, 320, 32, 128, 128)]
    for stage in (third, fourth, [fourth[-1], (384, 192, 384, 48, 128, 128)]):
        x = m.pool(x)
        for one, before_three, three, before_five, five, pooled in stage:
            branches = [m.relu(m.conv(x, one))]
            for narrow, wide, kernel in ((before_three, three, 3), (before_five, five, 5)):
                branches.append(m.relu(m.conv(m.relu(m.conv(x, narrow)), wide, kernel)))
            x = m.concat(*branches, m.relu(m.conv(m.pool(x, 1), pooled)))
    return m.classify(x)


def resnet50(batch):
    m = Builder(batch)
    x = m.pool(m.relu(m.norm(m.conv("x", 64, 7, 2))))
    for width, blocks in ((64, 3), (128, 4), (256, 6), (512, 3)):
        for block in range(blocks):
            stride = 1 if block or width == 64 else 2
            y = m.relu(m.norm(m.conv(m.relu(m.norm(m.conv(x, width))), width, 3, stride)))
            y = m.norm(m.conv(y, 4 * width), gain=0.3)
            x = m.relu(m.add("Sum", y, x if block else m.norm(m.conv(x, 4 * width, 1, stride))))
    return m.classify(x)


def densenet121(batch):
    m = Builder(batch)
    x = m.pool(m.relu(m.norm(m.conv("x", 64, 7, 2))))
    for stage, layers in enumerate((6, 12, 24, 16)):
        if stage:
            x = m.pool(m.conv(m.relu(m.norm(x)), m.channels[x] // 2), 2, "AveragePool", 2, 0)
        for _ in range(layers):
            x = m.concat(x, m.conv(m.relu(m.norm(m.conv(m.relu(m.norm(x)), 128))), 32, 3))
    return m.classify(m.relu(m.norm(x)))


def style_transfer(batch):
    m = Builder(batch)

    def conv(x, channels, kernel=3, stride=1):
        return m.conv(m.add("PadImage", x, pad=kernel // 2, mode="reflect"), channels, kernel, stride, pad=0)

    def layer(*arguments):
        return m.norm(conv(*arguments), "InstanceNorm")

    x = m.relu(layer(m.relu(layer(m.relu(layer("x", 32, 9)), 64, 3, 2)), 128, 3, 2))
    for _ in range(5):
        x = m.add("Sum", layer(m.relu(layer(x, 128)), 128), x)
    for channels in (64, 32):
        x = m.relu(layer(m.add("ResizeNearest", x, height_scale=2.0, width_scale=2.0), channels))
    conv(x, 3, 9)
    return m


NETS = {
    build.__name__: build
    for build in (squeezenet, mobilenet_v2, inception_v1, resnet50, densenet121, style_transfer)
}


def perceptron(batch, *widths):
    m, x = Builder(batch), "x"
    m.shape = batch, widths[0]
    for inputs, outputs in pairwise(widths[:-1]):
        x = m.relu(m.dense(x, inputs, outputs))
    m.dense(x, *widths[-2:])
    return m


def small_nets(batch):
    lenet, x = Builder(batch, 28), "x"
    for channels in (8, 16):
        x = lenet.pool(lenet.relu(lenet.conv(x, channels, 5)), kernel=2, pad=0)
    lenet.dense(x, 16 * 7 * 7, 10)
    one_sum = Job((batch, 16, 8), [core.CreateOperator("ReduceFrontSum", "x", "y", num_reduce_dim=2)])
    return {"one_sum": one_sum, "perceptron": perceptron(batch, 32, 64, 64, 4), "lenet": lenet}


def changing_sizes():
    """No shape comes twice."""
    rng, scorer, photos = np.random.RandomState(0), perceptron(1, 128, 256, 256, 256, 1), squeezenet(1)
    scorer.shapes = [(int(batch), 128) for batch in 2 + rng.permutation(100)]
    photos.shapes = [(1, 3, int(height), rng.randint(160, 250)) for height in 160 + rng.permutation(90)]
    return {"perceptron_batch_2_to_101": scorer, "squeezenet_160_to_250_pixels": photos}


def single(kind, shape, inputs, outputs="y", arguments=None, **weights):
    weights = {name: np.asarray(value, "f4") for name, value in weights.items()}
    return Job(
        shape, [core.CreateOperator(kind, inputs.split(), outputs.split(), **arguments or {})], weights, False
    )


def random_boxes(rng, count, images, sizes=(30, 300)):
    corners = rng.uniform(0, 500, (count, 2))
    sides = rng.uniform(*sizes, (count, 2))
    return np.column_stack([np.arange(count) % images, corners, corners + sides])


def operators(large=False):
    """RoIAlign, InstanceNorm and ReduceFrontSum, then their gradients. `large` adds sizes for a GPU."""
    rng = np.random.default_rng(0)
    detector = dict(pooled_h=7, pooled_w=7, spatial_scale=0.125, sampling_ratio=2)
    whole = dict(pooled_h=1, pooled_w=1, spatial_scale=1.0, sampling_ratio=0, aligned=1)
    regions = {
        "roi_300_boxes": ((1, 256, 100, 100), random_boxes(np.random.RandomState(0), 300, 1), detector),
        "roi_2000_small_boxes": ((1, 64, 70, 70), random_boxes(rng, 2000, 1, (8, 48)), detector),
        "roi_huge_box_2x2": (
            (1, 8, 2048, 2048),
            [[0, 0, 0, 2040, 2040]],
            dict(whole, pooled_h=2, pooled_w=2),
        ),
        "roi_huge_box_1x1": ((1, 8, 1024, 1024), [[0, 0, 0, 1023, 1023]], whole),
    }
    norms = {
        "norm_7x7_planes": (64, 256, 7, 7),
        "norm_2_mb": (8, 32, 32, 64),
        "norm_64_mb": (4, 64, 256, 256),
    }
    sums = {"sum_wide": ((256, 64, 1024), 1), "sum_tall": ((1024, 1024, 12), 2)}
    if large:
        adaptive = dict(detector, spatial_scale=0.25, sampling_ratio=0)
        regions["roi_1000_boxes"] = (2, 256, 200, 200), random_boxes(rng, 1000, 2), adaptive
        norms["norm_512_mb"] = 128, 256, 64, 64
        sums["sum_512_mb"] = (1 << 17, 1024), 1
    jobs, gradients = {}, {}
    for name, (shape, rois, arguments) in regions.items():
        jobs[name] = single("RoIAlign", shape, "x rois", "y", arguments, rois=rois)
        pooled = (len(rois), shape[1], arguments["pooled_h"], arguments["pooled_w"])
        gradients[name] = single(
            "RoIAlignGradient", pooled, "data rois x", "y", arguments, rois=rois, data=np.zeros(shape, "f4")
        )
    for name, shape in norms.items():
        vectors = dict(scale=rng.uniform(0.5, 1.5, shape[1]), bias=rng.uniform(-1, 1, shape[1]))
        jobs[name] = single("InstanceNorm", shape, "x scale bias", **vectors)
        dy = rng.standard_normal(shape, "f4")
        gradients[name] = single(
            "InstanceNormGradient", shape, "x scale bias dy", "y ds db", dy=dy, **vectors
        )
    for name, (shape, count) in sums.items():
        arguments = dict(num_reduce_dim=count)
        jobs[name] = single("ReduceFrontSum", shape, "x", "y", arguments)
        gradients[name] = single(
            "ReduceFrontSumGradient", shape[count:], "x data", "y", arguments, data=np.zeros(shape, "f4")
        )
    return jobs, {f"{name}_gradient": job for name, job in gradients.items()}


def embeddings():
    """Sums of 40 rows each, from a table with a million."""
    jobs, operators = {}, [core.CreateOperator("SparseLengthsSum", ["table", "x", "lengths"], "y")]
    for width, bags in ((32, 128), (64, 2048)):
        table = np.random.default_rng(0).random((10**6, width), "f4")
        weights = {"table": table, "lengths": np.full(bags, 40, "i4")}
        jobs[f"{bags}_sums_of_width_{width}"] = Lookup((40 * bags,), operators, weights, False)
    for bits, (width, bags) in product((8, 4, 2), ((32, 128), (64, 2048))):
        rng = np.random.default_rng(0)
        scales = (rng.random((10**6, 2)) / [2**bits, -2]).astype("f4" if bits == 8 else "f2")
        table = np.hstack([rng.integers(256, size=(10**6, width * bits // 8), dtype="u1"), scales.view("u1")])
        summed = core.CreateOperator(f"SparseLengthsSumFused{bits}BitRowwise", ["table", "x", "lengths"], "y")
        weights = {"table": table, "lengths": np.full(bags, 40, "i4")}
        jobs[f"{bags}_sums_of_width_{width}_in_{bits}_bits"] = Lookup((40 * bags,), [summed], weights, False)
    return jobs


def jobs(group, batch):
    if group == "nets":
        return {name: build(batch) for name, build in NETS.items()}
    if group in ("small", "changing"):
        return small_nets(batch) if group == "small" else changing_sizes()
    return embeddings() if group == "embeddings" else operators()[group == "gradients"]
