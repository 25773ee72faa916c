"""Dropout. Its gradient is generated."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from recaffe.operators.backend.buffer import Buffer
from recaffe.operators.backend.expression import tensor
from recaffe.operators.backend.kernel import LoweringContext
from recaffe.operators.cuda.elementwise import stored, with_epilogue
from recaffe.operators.cuda.launch import CUDA, OptionalTensor, optional, per_element, read
from recaffe.operators.cuda.scalars import Pointer
from recaffe.operators.cuda.templates import PerElement
from recaffe.operators.nn.dropout import Dropout
from recaffe.operators.sequence.seeding import Seeded
from recaffe.operators.spec import BOOL, FLOAT32, INT64

# SplitMix64, which gives the i-th random number without the ones before it.
_STEP, _FIRST_MIX, _SECOND_MIX = map(np.uint64, (0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB))
_TURN = 0x2545F4914F6CDD1D  # any large odd number, which sets the steps of a loop far apart in the sequence


@PerElement
def _draw_mask(i: int, seed: int, salt: OptionalTensor, threshold: int, mask: Pointer) -> None:
    bits = np.uint64(seed) + np.uint64(read(salt, 0)) + np.uint64(i) * _STEP
    bits = (bits ^ (bits >> np.uint64(30))) * _FIRST_MIX
    bits = (bits ^ (bits >> np.uint64(27))) * _SECOND_MIX
    mask[i] = np.int64(bits >> np.uint64(40)) >= threshold


def _drop(
    op: Dropout, ctx: LoweringContext, x: Buffer, seed: Callable[[], Any], salt: Buffer | None = None
) -> Sequence[Buffer]:
    mask = Buffer.new(x.shape, BOOL)
    per_element(ctx, _draw_mask, x.size, seed, optional(ctx, salt, np.int64(0)), int(op.ratio * 2**24), mask)
    return [stored(ctx, with_epilogue(ctx, op.backward(tensor(x), tensor(mask)))), mask]


@CUDA.kernel("Dropout", epilogue=True)
def dropout(op: Dropout, ctx: LoweringContext) -> Sequence[Buffer]:
    (x,), rng = ctx.inputs, ctx.rng
    if rng is None:
        return [stored(ctx, with_epilogue(ctx, tensor(x)))]
    return _drop(op, ctx, x, lambda: np.int64(rng.randint(1 << 62, dtype=np.int64)))


@CUDA.kernel(Seeded, any_type=True)
def dropout_in_loop(op: Seeded, ctx: LoweringContext) -> Sequence[Buffer] | None:
    if not isinstance(op.op, Dropout) or ctx.outputs[0].dtype != FLOAT32:
        return None
    seeds, step, x = ctx.inputs
    salt = tensor(seeds[0]) + tensor(step).astype(INT64) * _TURN + tensor(seeds[1]) * op.stream
    return _drop(op.op, ctx, x, np.int64, stored(ctx, salt))
