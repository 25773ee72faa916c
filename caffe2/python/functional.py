"""Operators as functions of arrays: `Functional.Relu(x)[0]`."""

import functools
from collections import namedtuple
from collections.abc import Callable, Sequence
from typing import Any

from caffe2.python import _handles, core, scope
from caffe2.python._references import require_operator
from caffe2.python._schema import OpSchema
from recaffe.operators import OPERATORS
from recaffe.proto import DeviceOption

__all__ = ["Functional", "namedtupledict"]


def namedtupledict(typename: str, field_names: Sequence[str], *args: Any, **kwargs: Any) -> Any:
    """A named tuple that can be indexed by name too, even by one that is no identifier."""
    places = {name: index for index, name in enumerate(field_names)}

    def item(self: tuple[Any, ...], key: Any) -> Any:
        return tuple.__getitem__(self, places[key] if isinstance(key, str) else key)

    make: Any = namedtuple
    return type(
        typename, (make(typename, field_names, *args, **{"rename": True} | kwargs),), {"__getitem__": item}
    )


def _run(
    op_type: str, /, *inputs: Any, num_output: int | None = None, device_option: DeviceOption | None = None,
    **arguments: Any,
) -> Any:  # fmt: skip
    schema, workspace = OpSchema(OPERATORS[op_type]), _handles.Workspace()
    if num_output is None and schema.max_output == schema.inf:
        raise ValueError(f"{op_type} gives any number of outputs; say how many with num_output")
    count, reads = (
        schema.max_output if num_output is None else num_output,
        [f"input_{k}" for k in range(len(inputs))],
    )
    if not schema.min_output <= count <= schema.max_output:
        raise ValueError(f"{op_type} gives {schema.min_output} to {schema.max_output} outputs, not {count}")
    device, writes = device_option or DeviceOption(), [f"output_{k}" for k in range(count)]
    for name, array in zip(reads, inputs):
        workspace.feed_blob(name, array, device)
    with scope.EmptyNameScope():
        workspace.run(core.CreateOperator(op_type, reads, writes, device_option=device, **arguments))
    return namedtupledict("output", writes)(*map(workspace.fetch_blob, writes))


class _Functional:
    """Each operator is a method. It runs in a workspace of its own, and gives all outputs or `num_output`."""

    def __getattr__(self, op_type: str) -> Callable[..., Any]:
        require_operator(op_type, self)
        return functools.partial(_run, op_type)


Functional = _Functional()
