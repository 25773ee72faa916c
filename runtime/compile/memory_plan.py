"""Laying blocks out in an arena, so that those whose lives do not overlap share memory."""

from recaffe.operators.backend.buffer import ALIGNMENT, Block, round_up

Lifetimes = dict[Block, tuple[int, int]]  # the first and last step that touch each block


def assign_offsets(lifetimes: Lifetimes, alignment: int = ALIGNMENT) -> tuple[dict[Block, int], int]:
    """The lowest place for each block that is free for all its life, and the size that all need."""
    offsets: dict[Block, int] = {}
    live: list[tuple[int, int, int]] = []  # start, end and last step, by start
    size = 0
    for block, (first, last) in sorted(lifetimes.items(), key=lambda item: (item[1][0], -item[0].nbytes)):
        live = [span for span in live if span[2] >= first]
        start, length = 0, round_up(block.nbytes, alignment)
        for begin, end, _ in live:
            if begin - start >= length:
                break
            start = end
        live = sorted([*live, (start, start + length, last)])
        offsets[block], size = start, max(size, start + length)
    return offsets, size
