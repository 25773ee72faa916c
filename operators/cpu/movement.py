"""Operators that only rearrange. Most become another view of the same memory."""

from collections.abc import Sequence
from typing import Any

from recaffe.operators.buffer import Buffer
from recaffe.operators.cpu.elementwise import copy, reshaped
from recaffe.operators.cpu.launch import NUMBA
from recaffe.operators.kernel import Site
from recaffe.operators.registry import OPERATORS
from recaffe.operators.shapes import ChannelShuffle, Concat, Permutation, Split, View


def _kinds_of(base: type) -> list[str]:
    return [name for name, kind in OPERATORS.items() if issubclass(kind, base)]


@NUMBA.kernel(*_kinds_of(View), "Dropout")
def view(op: Any, site: Site) -> Sequence[Buffer] | None:
    return None if op.random else [reshaped(site, site.inputs[0], *site.outputs[0].shape)]


@NUMBA.kernel(*_kinds_of(Permutation))
def permute(op: Permutation, site: Site) -> Sequence[Buffer]:
    return [site.inputs[0].transpose(op.permutation(site.inputs[0].ndim))]


@NUMBA.kernel("Split")
def split(op: Split, site: Site) -> Sequence[Buffer]:
    return op.pieces(site.inputs[0], site.outputs)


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
    source, target = op.to_nchw(site.inputs[0]), op.to_nchw(y)
    batch, channels, *space = source.shape
    grouped = source.reshaped(batch, op.group, channels // op.group, *space)
    swapped = grouped.transpose((0, 2, 1, *range(3, grouped.ndim)))
    copy(site, swapped, target.reshaped(*swapped.shape))
    return [y]
