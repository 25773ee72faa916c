"""Values that follow from weights alone, described so that they are computed late and only once."""

from collections.abc import Callable, Hashable, Iterator
from typing import Any, NamedTuple

from recaffe.operators import Array, Operator
from recaffe.runtime.graph.tensor import Tensor


class Derived(NamedTuple):
    """`function(*arguments)`, with each argument that is a constant given as its array.

    Equal descriptions stand for equal arrays, so a description is also a cache key.
    """

    function: Callable[..., Array]
    arguments: tuple[Hashable, ...]


Constant = Tensor | Derived


def array_of(constant: Constant) -> Array:
    if isinstance(constant, Tensor):
        return constant.array
    return constant.function(*(array_of(a) if isinstance(a, Constant) else a for a in constant.arguments))


def sources(constant: Any) -> Iterator[Tensor]:
    """The tensors that a constant depends on."""
    if isinstance(constant, Tensor):
        yield constant
    elif isinstance(constant, Derived):
        for argument in constant.arguments:
            yield from sources(argument)


def output_of(op: Operator, index: int, *inputs: Array) -> Array:
    return op(*inputs)[index]
