"""Out of scope."""

from caffe2.python._out_of_scope import refuse

refuse(__name__)
