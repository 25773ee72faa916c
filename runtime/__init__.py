"""Running Caffe2 nets: Workspace, Predictor and benchmarks."""

from recaffe.runtime.benchmark import BenchmarkReport, Layer, Timing
from recaffe.runtime.placement import EnginePreferences
from recaffe.runtime.predictor import Predictor
from recaffe.runtime.workspace import Workspace

__all__ = ["BenchmarkReport", "EnginePreferences", "Layer", "Predictor", "Timing", "Workspace"]
