"""Running Caffe2 nets: Model, Workspace, Predictor, benchmarks and graph passes."""

from recaffe.runtime.benchmark import BenchmarkReport, Layer, Timing
from recaffe.runtime.graph.placement import EnginePreferences
from recaffe.runtime.loading import TensorType
from recaffe.runtime.model import Model
from recaffe.runtime.optimization import Optimized, optimize, optimize_model, set_device
from recaffe.runtime.predictor import Predictor
from recaffe.runtime.workspace import Workspace

__all__ = [
    "BenchmarkReport",
    "EnginePreferences",
    "Layer",
    "Model",
    "Optimized",
    "Predictor",
    "TensorType",
    "Timing",
    "Workspace",
    "optimize",
    "optimize_model",
    "set_device",
]
