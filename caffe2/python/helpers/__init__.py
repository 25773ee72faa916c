"""The layers behind `brew`. Their blob names are Caffe2's, because saved weights depend on them."""
