"""Clipping each dense gradient by itself. For all together, see an optimizer's `max_gradient_norm`."""

from collections.abc import Iterable
from typing import Any

from caffe2.python.core import BlobReference, GradientSlice, Net
from caffe2.python.modeling.net_modifier import Devices, NetModifier, on_device_of
from recaffe.proto import RecaffeError

__all__ = ["GradientClipping"]


class GradientClipping(NetModifier):
    """Scales a gradient down to the norm `clip_threshold`, or clips its values.

    With `use_parameter_norm`, the threshold is a share of the parameter's norm.
    """

    L1_NORM, L2_NORM, BY_NORM, BY_VALUE = "l1_norm", "l2_norm", "by_norm", "by_value"
    GRAD_CLIP_METHODS, CLIP_GRADIENT_NORM_TYPES = (BY_NORM, BY_VALUE), (L2_NORM, L1_NORM)

    def __init__(
        self, grad_clip_method: str, clip_norm_type: str = "l2_norm", clip_threshold: float = 0.1,
        use_parameter_norm: bool = False, compute_norm_ratio: bool = False, clip_max: float = 1,
        clip_min: float = -1, blobs_to_include: Iterable[Any] | None = None,
        blobs_to_exclude: Iterable[Any] | None = None,
    ) -> None:  # fmt: skip
        for given, known in (
            (grad_clip_method, self.GRAD_CLIP_METHODS),
            (clip_norm_type, self.CLIP_GRADIENT_NORM_TYPES),
        ):
            assert given in known, f"expected {' or '.join(known)}, got {given!r}"
        self.grad_clip_method, self.clip_norm_type = grad_clip_method, clip_norm_type
        self.clip_threshold, self.clip_min, self.clip_max = map(float, (clip_threshold, clip_min, clip_max))
        self.use_parameter_norm, self.compute_norm_ratio = use_parameter_norm, compute_norm_ratio
        self.blobs_to_include, self.blobs_to_exclude = blobs_to_include, blobs_to_exclude

    def modify_net(
        self, net: Net, init_net: Any = None, grad_map: Any = None, blob_to_device: Devices = None,
        modify_output_record: bool = False,
    ) -> None:  # fmt: skip
        assert grad_map is not None, "clipping needs the grad_map that AddGradientOperators gave"
        excluded = set(map(BlobReference, self.blobs_to_exclude or ()))
        for param in map(BlobReference, grad_map if self.blobs_to_include is None else self.blobs_to_include):
            if param not in grad_map:
                raise RecaffeError(f"cannot clip the gradient of {str(param)!r}, as it has none")
            if param not in excluded and not isinstance(grad_map[param], GradientSlice):
                with on_device_of(param, blob_to_device):
                    self._clip(net, param, BlobReference(grad_map[param]))

    def _clip(self, net: Net, param: BlobReference, grad: BlobReference) -> None:
        if self.grad_clip_method == self.BY_VALUE:
            net.Clip(grad, grad, min=self.clip_min, max=self.clip_max)
            return
        norms = [self._norm(net, blob) for blob in ((grad, param) if self.use_parameter_norm else (grad,))]
        if self.use_parameter_norm and self.compute_norm_ratio:
            net.Div(norms, net.NextScopedBlob(f"{param}_norm_ratio"))
        net.ClipTensorByScaling([grad, *norms], grad, threshold=self.clip_threshold)

    def _norm(self, net: Net, blob: BlobReference) -> Any:
        p = 2 if self.clip_norm_type == self.L2_NORM else 1
        total = net.LpNorm(blob, net.NextScopedBlob(f"{blob}_{self.clip_norm_type}"), p=p)
        return net.Pow(total, exponent=0.5) if p == 2 else total
