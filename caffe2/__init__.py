"""The names that Caffe2 scripts import, served by recaffe."""
