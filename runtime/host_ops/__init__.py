"""Operators that need nets, blob names or files. Importing this package registers them."""

from recaffe.runtime.host_ops import checkpoints, control, printing, python, readers  # noqa: F401
