"""Laying blocks out in an arena, so that those whose lives do not overlap share memory."""

import bisect
import itertools
from collections import defaultdict
from collections.abc import Sequence

from recaffe.operators.backend.buffer import ALIGNMENT, Block, round_up
from recaffe.operators.symbolic import greatest, hint
from recaffe.runtime.compile.steps import Step

Lifetimes = dict[Block, tuple[int, int]]  # the first and last step that touch each block


def lifetimes_of(steps: Sequence[Step]) -> Lifetimes:
    lifetimes: Lifetimes = {}
    for index, step in enumerate(steps):
        for block in step.blocks():
            if not block.per_thread:
                lifetimes[block] = lifetimes.get(block, (index,))[0], index
        if step.repeats:  # what a loop is given, its next step needs again
            start = index - step.repeats
            lifetimes |= {
                block: (first, index) for block, (first, last) in lifetimes.items() if first <= start < last
            }
    return lifetimes


def assign_offsets(lifetimes: Lifetimes, alignment: int = ALIGNMENT) -> tuple[dict[Block, int], int]:
    """Each block's place, and the size that all need.

    Blocks take turns in regions, each as large as its largest. That holds at any sizes, symbols too.
    """
    regions = _share_regions(lifetimes)
    sizes = (round_up(greatest(*(block.nbytes for block in region)), alignment) for region in regions)
    *starts, total = itertools.accumulate(sizes, initial=0)
    return {block: start for region, start in zip(regions, starts) for block in region}, total


def _share_regions(lifetimes: Lifetimes) -> list[list[Block]]:
    """A block takes the smallest free region that holds it, or else the largest, which grows."""
    born, dead = defaultdict(list), defaultdict(list)
    for block, (first, last) in lifetimes.items():
        born[first].append((hint(block.nbytes), last, block))
    regions: list[list[Block]] = []
    free: list[tuple[int, int, int]] = []  # by size, and then the last used first, as that is in the cache
    for step in range(1 + max(born, default=-1)):
        for nbytes, last, block in sorted(born[step], key=lambda entry: -entry[0]):
            at = min(bisect.bisect_left(free, (nbytes,)), len(free) - 1)
            # A small block that lives long would keep a large region from the next large block.
            if at < 0 or free[at][0] > 16 * nbytes + 4096:
                regions.append([])
                size, region = nbytes, len(regions) - 1
            else:
                size, _, region = free.pop(at)
            regions[region].append(block)
            dead[last].append((max(size, nbytes), -last, region))
        for entry in dead.pop(step, ()):
            bisect.insort(free, entry)
    return regions
