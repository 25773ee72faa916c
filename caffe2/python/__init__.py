"""Caffe2's Python API. It builds nets and holds the current workspace; recaffe.runtime runs them."""
