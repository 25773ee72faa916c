"""Arithmetic: element by element, in matrix products, and in reductions."""
