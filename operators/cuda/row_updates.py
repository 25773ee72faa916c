"""Sparse updates. Their formulas are generated into a kernel that takes a row's steps in order."""

import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from recaffe.operators.backend.buffer import Buffer
from recaffe.operators.backend.expression import number, tensor
from recaffe.operators.backend.kernel import LoweringContext
from recaffe.operators.cuda.elementwise import decline_where, stored
from recaffe.operators.cuda.generated import digest
from recaffe.operators.cuda.indices import checked_indices, clamped, rows_at, sort
from recaffe.operators.cuda.launch import CUDA, per_element
from recaffe.operators.cuda.movement import copy
from recaffe.operators.cuda.scalars import MOST_ELEMENTS, Divisor, Pointer, device_function, divide, narrow
from recaffe.operators.cuda.source import ON_SCALARS, Source, compiled, placeholders
from recaffe.operators.cuda.templates import PerElement
from recaffe.operators.cuda.updates import bias_correction, is_bad_count
from recaffe.operators.signature import by_name
from recaffe.operators.sparse.in_place import InPlace, SavedRows
from recaffe.operators.sparse.row_updates import RowUpdate
from recaffe.operators.spec import FLOAT32, Spec

_MOST_TERMS = 8  # of a ScatterWeightedSum
_SPARE = 2  # values that a rule can carry along besides its tables': one that starts as the first, and a 0


class _Step(NamedTuple):
    """What a rule sees of one index. Each is a matrix with a row for each index, or broadcasts to that."""

    ctx: LoweringContext
    inputs: Sequence[Buffer]
    given: Mapping[str, Any]  # the tables' rows as the earlier steps left them, and the other inputs
    spare: Sequence[Any]

    def squares(self, op: Any, slope: Any, table: str) -> Any:
        if table not in op.per_row:
            return slope * slope
        return tensor(stored(self.ctx, (slope * slope).sum(1, keepdims=True))) / slope.shape[1]


def _momentum(op: Any, step: _Step) -> dict[str, Any]:
    move, moment = op.descend(*map(step.given.__getitem__, ("grad", "moment", "lr")))
    return {"grad": move, "moment": moment, "param": step.given["param"] - move}


def _adagrad(op: Any, step: _Step) -> dict[str, Any]:
    param, moment, grad, lr = map(step.given.__getitem__, ("param", "moment", "grad", "lr"))
    slope = grad + op.weight_decay * param if op.weight_decay else grad
    moment = moment + step.squares(op, slope, "moment")
    return {"param": param + lr * slope / (np.sqrt(moment) + op.epsilon), "moment": moment}


def _adam(op: Any, step: _Step) -> dict[str, Any]:
    given = step.given
    decline_where(step.ctx, is_bad_count(given["count"]))
    squares = step.squares(op, given["grad"], "second")
    first, second = op.moments(given["first"], given["second"], given["grad"], squares)
    way = op.corrected(first, second, bias_correction(op, given["count"]))
    return {"param": given["param"] + given["lr"] * way, "first": first, "second": second, "grad": way}


def _adadelta(op: Any, step: _Step) -> dict[str, Any]:
    names = "param", "squares", "moves", "grad", "lr"
    return dict(zip(names, op.step(*map(step.given.__getitem__, names))))


def _weighted_sum(op: Any, step: _Step) -> dict[str, Any]:
    """What is added to a row that is named again does not decay."""
    pairs, count = step.inputs[3:], step.inputs[2].size
    terms = (tensor(x).reshape(count, -1) * tensor(w.reshaped()) for x, w in zip(pairs[::2], pairs[1::2]))
    kept, added = step.spare[0] * step.given["decay"], functools.reduce(operator.add, terms, step.spare[1])
    return {"x": kept + added, "spare": (kept, added)}


_RULES: dict[str, Callable[[Any, _Step], dict[str, Any]]] = {
    "SparseMomentumSGDUpdate": _momentum,
    "SparseAdagrad": _adagrad,
    "RowWiseSparseAdagrad": _adagrad,
    "SparseAdam": _adam,
    "RowWiseSparseAdam": _adam,
    "SparseAdadelta": _adadelta,
    "ScatterWeightedSum": _weighted_sum,
    "ScatterAssign": lambda op, step: {"x": step.given["slices"]},
}


def can_update(op: Any, inputs: Sequence[Spec]) -> bool:
    """A row's one moment cannot follow a weight decay, since the row's threads do not meet between steps."""
    return (
        op.type_name in _RULES
        and all(x.size <= MOST_ELEMENTS and (x.dtype == FLOAT32 or x.dtype.kind in "iu") for x in inputs)
        and all(inputs[k].dtype == FLOAT32 for k in op.tables)
        and all(inputs[k].size for k in op.indexed_tables)
        and len(inputs) <= 3 + 2 * _MOST_TERMS
        and not (getattr(op, "weight_decay", 0) and op.per_row)
        and not getattr(op, "enableRAdam", False)
        and min(getattr(op, "beta1", 0), getattr(op, "beta2", 0)) >= 0
        and not (op.type_name.endswith("Adagrad") and op.counter_halflife > 0 and op.weight_decay)
    )


@functools.cache
def _updating(text: str) -> PerElement:
    functions = compiled(text, ON_SCALARS)
    start, step, finish = (device_function(functions[name]) for name in ("start", "step", "finish"))

    def update(i: int, width: Divisor, count: int, rows: Pointer, places: Pointer, arguments: Any) -> None:
        """Of the sorted indices that name one row, the first's threads take all its steps."""
        k, column = divide(i, width)
        row = rows[k]
        if k == 0 or rows[k - 1] != row:
            state = start(places[k], column, *arguments)
            while k < count and rows[k] == row:
                state, k = step(places[k], column, state, *arguments), narrow(k + 1)
            finish(row, column, state, *arguments)

    return PerElement(update, digest(text))


def _as_rows(x: Buffer, count: int) -> Buffer:
    return x.reshaped(count, x.size // count)


def _update(op: RowUpdate, ctx: LoweringContext, inputs: Sequence[Buffer], grad: Buffer | None) -> None:
    """Change the tables among `inputs`. An update that replaces its gradient writes that to `grad`."""
    names, given = [port.name for port in op.signature.inputs], by_name(op.signature.inputs, inputs)
    tables = {names[k]: _as_rows(inputs[k], inputs[k].shape[0]) for k in op.indexed_tables}
    indices, (height, width) = given.pop("indices"), (tables.get("param") or tables["x"]).shape
    rows, count = checked_indices(ctx, tensor(indices).ravel(), height), indices.size
    # A table with one value for a row is read from a copy, as another column's thread may have written it.
    starts = [rows_at(table, tensor(rows)) for table in tables.values()]
    starts = [x if x.shape[1] == width else tensor(stored(ctx, x)) for x in starts]
    state = placeholders([FLOAT32] * (len(tables) + _SPARE))
    known: dict[str, Any] = {
        name: tensor(_as_rows(given[name], count)) for name in ("grad", "slices") if name in given
    }
    known |= {name: tensor(given[name].reshaped()) for name in ("lr", "count", "decay") if name in given}
    step = _Step(ctx, inputs, known | dict(zip(tables, state)), state[len(tables) :])
    new, source, both = _RULES[op.type_name](op, step), Source(), [[0], [1]]
    following = [*map(new.__getitem__, tables), *new.get("spare", step.spare)]
    moves = [(_as_rows(grad, count), new["grad"])] if grad else []
    source.define("start", (count, width), both, returns=[*starts, starts[0], number(0)])
    source.define("step", (count, width), both, returns=following, stores=moves, takes_tuple=True)
    source.define("finish", (height, width), both, stores=list(zip(tables.values(), state)), takes_tuple=True)
    order = Divisor.of(width), count, *sort(ctx, rows)
    per_element(ctx, _updating(source.text), count * width, *order, tuple(source.arguments))


@CUDA.kernel(*_RULES)
def update_copies(op: RowUpdate, ctx: LoweringContext) -> Sequence[Buffer] | None:
    """For an update that leaves its inputs as they are."""
    if not can_update(op, [x.spec for x in ctx.inputs]):
        return None
    outputs, inputs = {k: Buffer.new(ctx.inputs[k].shape) for k in op.tables}, list(ctx.inputs)
    for k in op.indexed_tables:
        inputs[k] = copy(ctx, inputs[k], outputs[k])
    _update(op, ctx, inputs, next((outputs[k] for k in op.tables if k not in op.indexed_tables), None))
    return list(outputs.values())


@CUDA.kernel(InPlace, any_type=True)
def update_in_place(op: InPlace, ctx: LoweringContext) -> Sequence[Buffer]:
    outputs = [Buffer.new(spec.shape) for spec in ctx.outputs]
    _update(op.update, ctx, ctx.inputs, outputs[0] if op.replaces_gradient else None)
    return outputs


@CUDA.kernel(SavedRows, any_type=True)
def save_rows(op: SavedRows, ctx: LoweringContext) -> Sequence[Buffer]:
    indices, *tables = ctx.inputs
    rows = stored(ctx, clamped(tensor(indices).ravel(), tables[0].shape[0]))
    values = (stored(ctx, rows_at(table, tensor(rows))) for table in tables)
    return [rows, *(x.reshaped(*spec.shape) for x, spec in zip(values, ctx.outputs[1:]))]
