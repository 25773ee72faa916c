"""Branches and loops."""

from caffe2.python.helpers.plain import cond, loop

__all__ = ["cond", "loop"]
