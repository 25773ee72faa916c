"""The messages that describe a model which `predictor_exporter` wrote."""

from recaffe.proto.caffe2_pb2 import BlobsMap, MetaNetDef, ModelInfo, NetsMap, PlansMap, StringMap

__all__ = ["BlobsMap", "MetaNetDef", "ModelInfo", "NetsMap", "PlansMap", "StringMap"]
