"""Rewrites of the graph. Plans and `optimize` use the same ones."""

from recaffe.runtime.graph import Graph
from recaffe.runtime.passes.cleanup import drop_identity, remove_dead_operators
from recaffe.runtime.passes.folding import find_weights, fold_into_layer, merge_affine

__all__ = ["prepare_for_kernels", "remove_dead_operators"]


def prepare_for_kernels(graph: Graph) -> None:
    """The passes of a compiled plan."""
    for rule in (drop_identity, find_weights, fold_into_layer, merge_affine):
        graph.sweep(rule)
    remove_dead_operators(graph)
