"""What a training net adds."""

from caffe2.python.helpers.plain import accuracy, add_weight_decay, counter

iter = counter

__all__ = ["accuracy", "add_weight_decay", "iter"]
