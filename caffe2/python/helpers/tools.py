"""Reading images."""

from caffe2.python.helpers.plain import image_input

__all__ = ["image_input"]
