"""Rewrites of the graph. The compiler and `optimize` use the same ones."""

from recaffe.runtime.graph.ir import Graph
from recaffe.runtime.graph.passes.activations import recognize_gelu
from recaffe.runtime.graph.passes.cleanup import drop_identity, remove_dead_operators
from recaffe.runtime.graph.passes.decomposition import decompose_for_kernels
from recaffe.runtime.graph.passes.folding import (
    drop_known,
    find_weights,
    fold_into_layer,
    fold_shuffle,
    merge_affine,
)
from recaffe.runtime.graph.passes.recognition import absorb_norm_affine, recognize_standardizing

__all__ = ["prepare_for_kernels", "remove_dead_operators"]


def prepare_for_kernels(graph: Graph) -> None:
    """The passes that run before lowering."""
    for rule in (
        decompose_for_kernels,
        drop_known,
        drop_identity,
        find_weights,
        recognize_standardizing,
        absorb_norm_affine,
        recognize_gelu,
        fold_shuffle,
        fold_into_layer,
        merge_affine,
        drop_known,
    ):
        if graph.sweep(rule):
            remove_dead_operators(graph)  # whose reads would keep a later rule from firing
    remove_dead_operators(graph)
