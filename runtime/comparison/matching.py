"""Which value of one run stands for which of another, where the two nets need not have the same layers."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence

from recaffe.runtime.comparison.traces import Layer, Trace, Write

# For a value of the model, the other side's.
Pairs = dict[Write, Write]
# The names that translations and passes make up, which say nothing of a value.
_MADE_UP = re.compile(r"(.*/)?(part|unnamed|value)_\d+")


def match(ours: Trace, theirs: Trace, agree: Callable[[Write, Write], bool]) -> Pairs:
    """Outputs first, and from there backwards: the inputs of two like layers, or else blobs of one name."""
    if _outline(ours) == _outline(theirs):
        sides = ([y for layer in trace.layers for y in layer.outputs.values()] for trace in (ours, theirs))
        pairs = dict(zip(*sides))
    else:
        pairs = _match_backwards(ours, theirs, agree)
    for layer in ours.layers:
        if twin := twin_of(layer, pairs):
            pairs |= {x: y for x, y in zip(layer.inputs, twin.inputs) if not (x.layer or y.layer)}
    return pairs


def twin_of(layer: Layer, pairs: Pairs) -> Layer | None:
    """The other side's layer, if that is of the same kind."""
    twin = next((pairs[y].layer for y in layer.outputs.values() if y in pairs), None)
    is_alike = twin and twin.op.type_name == layer.op.type_name and len(twin.inputs) == len(layer.inputs)
    return twin if is_alike else None


def _outline(trace: Trace) -> list[object]:
    return [(layer.origin.type, [y.name for y in layer.outputs.values()]) for layer in trace.layers]


def _match_backwards(ours: Trace, theirs: Trace, agree: Callable[[Write, Write], bool]) -> Pairs:
    named, pairs = _by_name(ours, theirs), _by_output(ours.outputs, theirs.outputs)
    taken, others = set(pairs.values()), _writes(theirs)

    def offer(x: Write, y: Write | None) -> None:
        if y and x not in pairs and y not in taken:
            pairs[x] = y
            taken.add(y)

    for layer in reversed(ours.layers):
        for y in layer.outputs.values():
            equal = (other for other in reversed(others[y.name]) if other not in taken and agree(y, other))
            offer(y, named.get(y) or next(equal, None))
        if twin := twin_of(layer, pairs):
            # Like layers may agree though their inputs do not, as where a pass has moved a factor.
            differs = not all(agree(y, pairs[y]) for y in layer.outputs.values() if y in pairs)
            for x, other in _like_inputs(layer, twin, named):
                offer(x, other if differs or agree(x, other) else None)
    return pairs


def _like_inputs(layer: Layer, twin: Layer, named: Pairs) -> Iterator[tuple[Write, Write]]:
    """By position, unless names show that the operands come in another order."""
    for x, other in zip(layer.inputs, twin.inputs):
        other = named[x] if named.get(x) in twin.inputs else other
        if x.layer and other.layer and x.array.shape == other.array.shape:
            yield x, other


def _by_output(ours: Sequence[Write], theirs: Sequence[Write]) -> Pairs:
    """By name, and the rest in order if both sides have as many."""
    by_name = {y.name: y for y in theirs}
    pairs = {y: by_name[y.name] for y in ours if y.name in by_name}
    left, right = [y for y in ours if y not in pairs], [y for y in theirs if y not in pairs.values()]
    return pairs | (dict(zip(left, right)) if len(left) == len(right) else {})


def _by_name(ours: Trace, theirs: Trace) -> Pairs:
    """A name that is written several times counts only if the same kinds of layer write it on both sides."""

    def kinds(writes: list[Write]) -> list[str]:
        return [y.layer.op.type_name for y in writes if y.layer]

    others, pairs = _writes(theirs), Pairs()
    for name, writes in _writes(ours).items():
        if len(writes) == len(others[name]) == 1 or kinds(writes) == kinds(others[name]):
            pairs |= dict(zip(writes, others[name]))
    return pairs


def _writes(trace: Trace) -> dict[str, list[Write]]:
    writes = defaultdict(list)
    for y in (y for layer in trace.layers for y in layer.outputs.values()):
        if not _MADE_UP.fullmatch(y.name):
            writes[y.name].append(y)
    return writes
