"""What a model knows about each of its parameters."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from caffe2.python._references import BlobReference

__all__ = ["ParameterInfo", "ParameterTags"]


class ParameterTags:
    """What a parameter is. Weight decay, for one, applies to weights alone."""

    BIAS = "BIAS"
    WEIGHT = "WEIGHT"
    COMPUTED_PARAM = "COMPUTED_PARAM"  # kept up by the net itself, as running statistics are


class ParameterInfo:
    """`blob_copy` names copies of the parameter in other precisions, by data type."""

    def __init__(
        self,
        param_id: int | None,
        param: BlobReference,
        key: Any = None,
        shape: Sequence[int] | None = None,
        length: int | None = None,
        grad: Any = None,
        blob_copy: Mapping[int, BlobReference] | None = None,
    ) -> None:
        assert isinstance(param, BlobReference), f"a parameter is a BlobReference, got {type(param).__name__}"
        self.param_id, self.name, self.blob, self.key = param_id, str(param), param, key
        self.shape, self.size = shape, None if shape is None else math.prod(shape)
        self.length = max(1, length or 1)
        self.grad, self.blob_copy = grad, blob_copy
        self.optimizer: Any = None  # one of its own, in place of the model's

    @property
    def parameter(self) -> BlobReference:
        return self.blob

    def __str__(self) -> str:
        return self.name
