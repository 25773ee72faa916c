"""What Caffe2 kept of Caffe 1: its data records, and the values of `legacy_pad`."""

from recaffe.proto.caffe1_pb2 import CAFFE_LEGACY_POOLING, NOTSET, SAME, VALID, Datum, LegacyPadding

__all__ = ["CAFFE_LEGACY_POOLING", "NOTSET", "SAME", "VALID", "CaffeDatum", "LegacyPadding"]

CaffeDatum = Datum
