"""Operators that only rearrange. Most become another view of the same memory."""

from collections.abc import Sequence
from typing import Any

from recaffe.operators.backend.buffer import Buffer
from recaffe.operators.backend.kernel import Site
from recaffe.operators.cpu.elementwise import copy, reshaped
from recaffe.operators.cpu.launch import NUMBA
from recaffe.operators.registry import types_derived_from
from recaffe.operators.tensor.permutations import ChannelShuffle, Permutation
from recaffe.operators.tensor.shapes import Concat, Split, View
from recaffe.operators.tensor.slicing import Slice


@NUMBA.kernel(*types_derived_from(View), "Dropout")
def view(op: Any, site: Site) -> Sequence[Buffer] | None:
    return None if op.random else [reshaped(site, site.inputs[0], *site.outputs[0].shape)]


@NUMBA.kernel(*types_derived_from(Permutation))
def permute(op: Permutation, site: Site) -> Sequence[Buffer]:
    return [site.inputs[0].transpose(op.permutation(site.inputs[0].ndim))]


@NUMBA.kernel("Split")
def split(op: Split, site: Site) -> Sequence[Buffer]:
    return op.pieces(site.inputs[0], site.outputs)


@NUMBA.kernel("Slice")
def crop(op: Slice, site: Site) -> Sequence[Buffer] | None:
    x, *bounds = site.inputs
    return None if bounds else [x[op.window(x.shape)]]


@NUMBA.kernel("Concat")
def concat(op: Concat, site: Site) -> Sequence[Buffer]:
    """Producers were offered their piece of the output to write in. Those that did not are copied."""
    y = site.output(range(site.outputs[0].ndim) if op.add_axis else site.inputs[0].order)
    for part, piece in zip(site.inputs, op.pieces(y, [part.spec for part in site.inputs])):
        if part != piece:
            copy(site, part, piece)
    return [y]


@NUMBA.kernel("ChannelShuffle")
def channel_shuffle(op: ChannelShuffle, site: Site) -> Sequence[Buffer]:
    y = site.output(site.inputs[0].order)
    copy(site, *op.interleaving(site.inputs[0], y, op.group))
    return [y]
