"""ResNet and ResNeXt. Blobs have the names that they had in Caffe2, so its checkpoints load."""

from typing import Any

from caffe2.python import brew

__all__ = ["ResNetBuilder", "create_resnet50", "create_resnet_32x32", "create_resnext"]

RESNEXT_BLOCK_CONFIG = {
    18: (2, 2, 2, 2),
    34: (3, 4, 6, 3),
    50: (3, 4, 6, 3),
    101: (3, 4, 23, 3),
    152: (3, 8, 36, 3),
    200: (3, 24, 36, 3),
}
RESNEXT_STRIDES = [1, 2, 2, 2]
_MSRA: tuple[str, dict[str, Any]] = ("MSRAFill", {})


class ResNetBuilder:
    """Each method adds layers after `prev_blob`, and moves that on."""

    def __init__(
        self,
        model: Any,
        prev_blob: Any,
        no_bias: int,
        is_test: bool,
        bn_epsilon: float = 1e-5,
        bn_momentum: float = 0.9,
    ) -> None:
        self.model, self.prev_blob, self.no_bias, self.is_test = model, prev_blob, int(bool(no_bias)), is_test
        self.bn_epsilon, self.bn_momentum = bn_epsilon, bn_momentum
        self.comp_count = self.comp_idx = 0  # blocks so far, and convolutions in this one

    def _conv(self, name: str, *sizes: int, **arguments: Any) -> Any:
        self.prev_blob = brew.conv(
            self.model, self.prev_blob, name, *sizes, weight_init=_MSRA, no_bias=self.no_bias, **arguments
        )
        return self.prev_blob

    def _norm(self, name: str, channels: int, **arguments: Any) -> Any:
        arguments = arguments or {"epsilon": self.bn_epsilon, "momentum": self.bn_momentum}
        self.prev_blob = brew.spatial_bn(
            self.model, self.prev_blob, name, channels, is_test=self.is_test, **arguments
        )
        return self.prev_blob

    def add_conv(
        self, in_filters: int, out_filters: int, kernel: int, stride: int = 1, group: int = 1, pad: int = 0
    ) -> Any:
        self.comp_idx += 1
        name = f"comp_{self.comp_count}_conv_{self.comp_idx}"
        return self._conv(name, in_filters, out_filters, kernel, stride=stride, group=group, pad=pad)

    def add_relu(self) -> Any:
        self.prev_blob = brew.relu(self.model, self.prev_blob, self.prev_blob)
        return self.prev_blob

    def add_spatial_bn(self, num_filters: int) -> Any:
        return self._norm(f"comp_{self.comp_count}_spatbn_{self.comp_idx}", num_filters)

    def _block(
        self, layers: list[tuple[int, ...]], projects: bool, normalizes: bool, **shortcut_norm: Any
    ) -> None:
        """`layers` holds the arguments of each `add_conv`."""
        self.comp_idx, shortcut = 0, self.prev_blob
        for number, layer in enumerate(layers):
            if number:
                self.add_relu()
            self.add_conv(*layer)
            if normalizes:
                self.add_spatial_bn(layer[1])
        branch, name, channels = self.prev_blob, f"shortcut_projection_{self.comp_count}", layers[-1][1]
        if projects:
            self.prev_blob = shortcut
            shortcut = self._conv(name, layers[0][0], channels, 1, stride=max(layer[3] for layer in layers))
            shortcut = self._norm(f"{name}_spatbn", channels, **shortcut_norm) if normalizes else shortcut
        self.prev_blob = brew.sum(
            self.model, [shortcut, branch], f"comp_{self.comp_count}_sum_{self.comp_idx}"
        )
        self.add_relu()
        self.comp_count, self.comp_idx = self.comp_count + 1, self.comp_idx + 1

    def add_bottleneck(
        self,
        input_filters: int,
        base_filters: int,
        output_filters: int,
        stride: int = 1,
        group: int = 1,
        spatial_batch_norm: bool = True,
    ) -> int:
        layers = [
            (input_filters, base_filters, 1, 1),
            (base_filters, base_filters, 3, stride, group, 1),
            (base_filters, output_filters, 1, 1),
        ]
        self._block(layers, output_filters != input_filters, spatial_batch_norm)
        return output_filters

    def add_simple_block(
        self,
        input_filters: int,
        num_filters: int,
        down_sampling: bool = False,
        spatial_batch_norm: bool = True,
    ) -> None:
        layers: list[tuple[int, ...]] = [
            (input_filters, num_filters, 3, 2 if down_sampling else 1, 1, 1),
            (num_filters, num_filters, 3, 1, 1, 1),
        ]
        self._block(layers, num_filters != input_filters, spatial_batch_norm, epsilon=1e-3)


def create_resnet_32x32(
    model: Any, data: Any, num_input_channels: int, num_groups: int, num_labels: int, is_test: bool = False
) -> Any:
    """The CIFAR model, with 2 * `num_groups` blocks at each of three sizes. Gives the softmax."""
    x = brew.conv(model, data, "conv1", num_input_channels, 16, kernel=3, stride=1)
    x = brew.spatial_bn(model, x, "conv1_spatbn", 16, epsilon=1e-3, is_test=is_test)
    builder, channels = ResNetBuilder(model, brew.relu(model, x, "relu1"), no_bias=0, is_test=is_test), 16
    for width in (16, 32, 64):
        for _ in range(2 * num_groups):
            builder.add_simple_block(channels, width, down_sampling=width != channels)
            channels = width
    x = brew.average_pool(model, builder.prev_blob, "final_avg", kernel=8, stride=1)
    return brew.softmax(model, brew.fc(model, x, "last_out", 64, num_labels), "softmax")


def create_resnext(
    model: Any,
    data: Any,
    num_input_channels: int,
    num_labels: int,
    num_layers: int,
    num_groups: int,
    num_width_per_group: int,
    label: Any = None,
    is_test: bool = False,
    no_loss: bool = False,
    no_bias: int = 1,
    conv1_kernel: int = 7,
    conv1_stride: int = 2,
    final_avg_kernel: int = 7,
    log: Any = None,
    bn_epsilon: float = 1e-5,
    bn_momentum: float = 0.9,
) -> Any:
    """Gives the softmax, with a `label` the softmax and the loss, or with `no_loss` the logits."""
    if num_layers not in RESNEXT_BLOCK_CONFIG:
        raise ValueError(f"num_layers should be one of {list(RESNEXT_BLOCK_CONFIG)}, got {num_layers}")
    builder, channels = ResNetBuilder(model, data, no_bias, is_test, bn_epsilon, bn_momentum), 64
    builder._conv("conv1", num_input_channels, channels, conv1_kernel, stride=conv1_stride, pad=3)
    builder._norm("conv1_spatbn_relu", channels)
    builder.prev_blob = brew.max_pool(model, builder.add_relu(), "pool1", kernel=3, stride=2, pad=1)
    for stage, (blocks, stride) in enumerate(zip(RESNEXT_BLOCK_CONFIG[num_layers], RESNEXT_STRIDES)):
        inner, outer = num_groups * num_width_per_group << stage, (64 if num_layers < 50 else 256) << stage
        for block in range(blocks):
            channels = builder.add_bottleneck(channels, inner, outer, 1 if block else stride, num_groups)
    x = brew.average_pool(
        model, builder.prev_blob, "final_avg", kernel=final_avg_kernel, stride=1, global_pooling=True
    )
    logits = brew.fc(model, x, f"last_out_L{num_labels}", channels, num_labels)
    if no_loss:
        return logits
    if label is None:
        return brew.softmax(model, logits, "softmax")
    return model.SoftmaxWithLoss([logits, label], ["softmax", "loss"])


def create_resnet50(
    model: Any,
    data: Any,
    num_input_channels: int,
    num_labels: int,
    label: Any = None,
    is_test: bool = False,
    no_loss: bool = False,
    no_bias: int = 0,
    conv1_kernel: int = 7,
    conv1_stride: int = 2,
    final_avg_kernel: int = 7,
) -> Any:
    options = label, is_test, no_loss, no_bias, conv1_kernel, conv1_stride, final_avg_kernel
    return create_resnext(model, data, num_input_channels, num_labels, 50, 1, 64, *options)
