"""Other kinds of net than the classic image classifiers: a job for each kind of layer that they lack."""

import numpy as np
from models import Builder


class WideBuilder(Builder):
    def layer(self, x, channels, kernel, stride=1, group=1, dilation=1):
        """A convolution over as many axes as `kernel` has."""
        shape, rank = (channels, self.channels[x] // group, *kernel), len(kernel)
        bound, pads = np.sqrt(5 / np.prod(shape[1:])), [k // 2 * dilation for k in kernel] * 2
        window = dict(kernels=kernel, strides=[stride] * rank, dilations=[dilation] * rank, pads=pads)
        w, b = self.weight(shape, -bound, bound), self.weight(channels, -0.1, 0.1)
        return self.add("Conv", x, w, b, channels=channels, group=group, **window)

    def swish(self, x):
        return self.add("Mul", x, self.add("Sigmoid", x))

    def linear(self, x, outputs):
        bound = np.sqrt(3 / self.channels[x])
        w, b = self.weight((outputs, self.channels[x]), -bound, bound), self.weight(outputs, -0.1, 0.1)
        return self.add("FC", x, w, b, channels=outputs, axis=2)

    def layer_norm(self, x):
        scale, bias = self.weight(self.channels[x], 0.8, 1.2), self.weight(self.channels[x], -0.1, 0.1)
        return self.add("LayerNorm", x, scale, bias, axis=2, elementwise_affine=1)

    def attention(self, x, heads):
        width = self.channels[x]
        parts = (self.add("Reshape", self.linear(x, width), shape=[0, 0, heads, -1]) for _ in range(3))
        q, k, v = (self.add("Transpose", part, axes=[0, 2, 1, 3]) for part in parts)
        scores = self.add("Scale", self.add("BatchMatMul", q, k, trans_b=1), scale=(width / heads) ** -0.5)
        mixed = self.add("BatchMatMul", self.add("Softmax", scores, axis=3), v)
        return self.linear(
            self.add("Reshape", self.add("Transpose", mixed, axes=[0, 2, 1, 3]), shape=[0, 0, -1]), width
        )


def transformer(batch):
    m, x = WideBuilder(batch), "x"
    m.shape, m.channels["x"] = (batch, 128, 256), 256
    for _ in range(6):
        x = m.add("Add", x, m.attention(m.layer_norm(x), 8))
        x = m.add("Add", x, m.linear(m.add("Gelu", m.linear(m.layer_norm(x), 1024)), 256))
    return m


def efficientnet(batch):
    m = WideBuilder(batch)
    x = m.swish(m.conv("x", 32, 3, 2))
    for channels, blocks, stride, kernel in (
        (24, 2, 2, 3),
        (40, 2, 2, 5),
        (80, 3, 2, 3),
        (112, 3, 1, 5),
        (192, 4, 2, 5),
    ):
        for block in range(blocks):
            y = m.swish(m.conv(x, 4 * m.channels[x]))
            y = m.swish(m.conv(y, m.channels[y], kernel, 1 if block else stride, group=m.channels[y]))
            gate = m.swish(m.conv(m.add("AveragePool", y, global_pooling=1), channels // 4))
            y = m.conv(m.add("Mul", y, m.add("Sigmoid", m.conv(gate, m.channels[y]))), channels)
            x = m.add("Add", x, y) if block else y
    return m.classify(x)


def shufflenet_v2(batch):
    m = WideBuilder(batch)
    x = m.pool(m.relu(m.conv("x", 24, 3, 2)))

    def branch(x, half, stride):
        return m.relu(m.conv(m.conv(x, m.channels[x], 3, stride, group=m.channels[x]), half))

    for half, blocks in ((58, 4), (116, 8), (232, 4)):
        kept, y = branch(x, half, 2), x
        for block in range(blocks):
            x = m.concat(kept, branch(m.relu(m.conv(y, half)), half, 1 if block else 2))
            x = m.add("ChannelShuffle", x, group=2)
            bounds = (dict(starts=[0, at, 0, 0], ends=[-1, at + half, -1, -1]) for at in (0, half))
            if block + 1 < blocks:
                kept, y = (m.add("Slice", x, channels=half, **each) for each in bounds)
    return m.classify(m.relu(m.conv(x, 1024)))


def residual_net(m, x, stages, block):
    for width, repeats, *settings in stages:
        for index in range(repeats):
            y = block(x, width, index, *settings)
            x = m.relu(m.add("Sum", x, y) if index else y)
    return x


def resnext(batch):
    m = WideBuilder(batch)

    def block(x, width, index, stride):
        y = m.relu(m.conv(m.relu(m.conv(x, width)), width, 3, 1 if index else stride, group=32))
        return m.norm(m.conv(y, 2 * width), gain=0.4)

    x = m.pool(m.relu(m.conv("x", 64, 7, 2)))
    return m.classify(residual_net(m, x, [(128, 2, 1), (256, 2, 2), (512, 2, 2), (1024, 2, 2)], block))


def dilated_segmenter(batch):
    m = WideBuilder(batch, 256)

    def block(x, width, index, stride, dilation):
        y = m.relu(m.layer(x, width, (3, 3), 1 if index else stride, dilation=dilation))
        return m.norm(m.layer(y, width, (3, 3), dilation=dilation), gain=0.5)

    x = m.pool(m.relu(m.conv("x", 32, 7, 2)))
    x = residual_net(m, x, [(64, 2, 2, 1), (128, 2, 1, 2), (256, 2, 1, 4)], block)
    m.add("UpsampleBilinear", m.conv(x, 21), height_scale=8.0, width_scale=8.0)
    return m


def video_net(batch):
    m = WideBuilder(batch)
    m.shape = batch, 3, 8, 64, 64

    def block(x, width, index):
        return m.norm(
            m.layer(m.relu(m.layer(x, width, (3, 3, 3), 1 if index else 2)), width, (3, 3, 3)), gain=0.5
        )

    return m.classify(residual_net(m, m.relu(m.layer("x", 32, (1, 7, 7))), [(64, 2), (128, 2)], block))


def wavenet(batch):
    m = WideBuilder(batch)
    m.shape, m.channels["x"] = (batch, 1, 4000), 1
    x = m.layer("x", 96, (3,))
    for dilation in 2 ** np.arange(8):
        parts = (m.add(kind, m.layer(x, 96, (3,), dilation=int(dilation))) for kind in ("Tanh", "Sigmoid"))
        x = m.add("Add", x, m.layer(m.add("Mul", *parts), 96, (1,)))
    m.layer(x, 1, (1,))
    return m


def jobs(batch):
    builders = transformer, efficientnet, shufflenet_v2, resnext, dilated_segmenter, video_net, wavenet
    return {build.__name__: build(batch) for build in builders}
