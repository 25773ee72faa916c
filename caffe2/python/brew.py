"""Layers that add an operator to a model, together with its parameters."""

from typing import Any

from caffe2.python.model_helper import ModelHelper


def instance_norm(
    model: ModelHelper, blob_in: Any, blob_out: Any, dim_in: int, order: str | None = None, **kwargs: Any
) -> Any:
    """InstanceNorm with the parameters `<blob_out>_s` and `_b`. Unless `is_test`, it keeps its statistics."""
    blob_out = blob_out or model.net.NextName()
    scale = model.filled_param(blob_out + "_s", [dim_in], "ConstantFill", value=1.0)
    bias = model.filled_param(blob_out + "_b", [dim_in], "ConstantFill", value=0.0)
    outputs = [blob_out] if kwargs.get("is_test") else [blob_out, blob_out + "_sm", blob_out + "_siv"]
    made = model.net.InstanceNorm(
        [blob_in, scale, bias], outputs, order=order or model.arg_scope["order"], **kwargs
    )
    return made[0] if isinstance(made, tuple) else made
