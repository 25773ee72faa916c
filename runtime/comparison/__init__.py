"""Finding the layer at which a model goes wrong, by running it beside something else."""

from recaffe.runtime.comparison.comparing import compare
from recaffe.runtime.comparison.verdict import Comparison, LayerComparison

__all__ = ["Comparison", "LayerComparison", "compare"]
