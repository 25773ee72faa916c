"""Reading a database."""

from caffe2.python.helpers.plain import db_input

__all__ = ["db_input"]
