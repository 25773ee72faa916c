"""ShuffleNet V2. Blobs have the names that they had in Caffe2, so its checkpoints load."""

from typing import Any

from caffe2.python import brew

__all__ = ["ShuffleNetV2Builder", "create_shufflenet"]

OUTPUT_CHANNELS = {
    "0.5x": [24, 48, 96, 192, 1024],
    "1.0x": [24, 116, 232, 464, 1024],
    "1.5x": [24, 176, 352, 704, 1024],
    "2.0x": [24, 244, 488, 976, 2048],
}
_MSRA: tuple[str, dict[str, Any]] = ("MSRAFill", {})


class ShuffleNetV2Builder:
    """`create` adds the model, whose logits are then `last_out`. `detection` widens the receptive field."""

    def __init__(
        self,
        model: Any,
        data: Any,
        num_input_channels: int,
        num_labels: int,
        num_groups: int = 2,
        width: str = "1.0x",
        is_test: bool = False,
        detection: bool = False,
        bn_epsilon: float = 1e-5,
    ) -> None:
        self.model, self.prev_blob, self.num_input_channels = model, data, num_input_channels
        self.num_labels, self.num_groups, self.output_channels = (
            num_labels,
            num_groups,
            OUTPUT_CHANNELS[width],
        )
        self.stage_repeats, self.is_test, self.detection, self.bn_epsilon = (
            [3, 7, 3],
            is_test,
            detection,
            bn_epsilon,
        )

    def create(self) -> None:
        model, (channels, *stages, last) = self.model, self.output_channels
        x = brew.conv(
            model,
            self.prev_blob,
            "stage1_conv",
            self.num_input_channels,
            channels,
            3,
            weight_init=_MSRA,
            stride=2,
        )
        self.prev_blob = brew.max_pool(model, x, "stage1_pool", kernel=3, stride=2)
        for stage, (width, repeats) in enumerate(zip(stages, self.stage_repeats), 2):
            self.add_spatial_ds_unit(f"stage{stage}_stride2", channels, width)
            channels = width
            for repeat in range(repeats):
                self.add_basic_unit(f"stage{stage}_stride1_repeat{repeat + 1}", channels)
        self.last_conv = brew.conv(model, self.prev_blob, "conv5", channels, last, kernel=1)
        self.avg_pool = model.AveragePool(self.last_conv, "avg_pool", kernel=7)
        self.last_out = brew.fc(model, self.avg_pool, f"last_out_L{self.num_labels}", last, self.num_labels)

    def add_spatial_ds_unit(
        self, prefix: str, in_channels: int, out_channels: int, stride: int = 2
    ) -> tuple[Any, int]:
        left = self._widened(self.prev_blob, f"{prefix}_left", in_channels)
        left = self.add_dwconv3x3_bn(left, f"{prefix}left_dwconv", in_channels, stride)
        left = self.add_conv1x1_bn(left, f"{prefix}_left_conv1", in_channels, out_channels // 2)
        return self._joined(
            prefix, left, self.prev_blob, in_channels, out_channels // 2, stride
        ), out_channels

    def add_basic_unit(self, prefix: str, in_channels: int, stride: int = 1) -> Any:
        left, right = self.model.net.Split(self.prev_blob, [f"{prefix}_left", f"{prefix}_right"])
        return self._joined(prefix, left, right, in_channels // 2, in_channels // 2, stride)

    def _joined(self, prefix: str, left: Any, x: Any, channels: int, half: int, stride: int) -> Any:
        """Add the right branch, and shuffle it with the left."""
        x = self.add_conv1x1_bn(
            self._widened(x, f"{prefix}_right", channels), f"{prefix}_right_conv1", channels, half
        )
        x = self.add_dwconv3x3_bn(x, f"{prefix}_right_dwconv", half, stride)
        x = brew.concat(
            self.model,
            [self.add_conv1x1_bn(x, f"{prefix}_right_conv2", half, half), left],
            f"{prefix}_concat",
        )
        self.prev_blob = self.model.net.ChannelShuffle(
            x, f"{prefix}_ch_shuffle", group=self.num_groups, kernel=1
        )
        return self.prev_blob

    def _widened(self, x: Any, prefix: str, channels: int) -> Any:
        return self.add_detection_unit(x, f"{prefix}_detection", channels, channels) if self.detection else x

    def _layer(self, x: Any, conv: str, norm: str, *sizes: int, **arguments: Any) -> Any:
        x = brew.conv(self.model, x, conv, *sizes, weight_init=_MSRA, **arguments)
        return brew.spatial_bn(self.model, x, norm, sizes[1], epsilon=self.bn_epsilon, is_test=self.is_test)

    def add_detection_unit(
        self, prev_blob: Any, prefix: str, in_channels: int, out_channels: int, kernel: int = 3, pad: int = 1
    ) -> Any:
        sizes = in_channels, out_channels, kernel
        return self._layer(prev_blob, f"{prefix}_conv", f"{prefix}_bn", *sizes, group=in_channels, pad=pad)

    def add_conv1x1_bn(self, prev_blob: Any, blob: str, in_channels: int, out_channels: int) -> Any:
        x = self._layer(prev_blob, blob, f"{blob}_bn", in_channels, out_channels, 1)
        return brew.relu(self.model, x, x)

    def add_dwconv3x3_bn(self, prev_blob: Any, blob: str, channels: int, stride: int) -> Any:
        return self._layer(
            prev_blob, blob, f"{blob}_bn", channels, channels, 3, group=channels, stride=stride, pad=1
        )


def create_shufflenet(
    model: Any,
    data: Any,
    num_input_channels: int,
    num_labels: int,
    label: Any = None,
    is_test: bool = False,
    no_loss: bool = False,
) -> Any:
    """Gives the logits with `no_loss`, or with a `label` the softmax and the loss."""
    builder = ShuffleNetV2Builder(model, data, num_input_channels, num_labels, is_test=is_test)
    builder.create()
    if no_loss or label is None:
        return builder.last_out
    return model.SoftmaxWithLoss([builder.last_out, label], ["softmax", "loss"])
