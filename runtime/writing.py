"""Making OperatorDefs by hand."""

from recaffe.runtime.graph.writing import fill_for, operator_def

__all__ = ["fill_for", "operator_def"]
