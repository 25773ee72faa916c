"""What the emulator gives a kernel in place of pointers and thread indices.

As on a GPU, a pointer can only be indexed. Here every index is checked, negative ones too, and while
`RECORDER` is set it is told of each access and of each change of thread.
"""

# mypy: allow-untyped-decorators

import ctypes
import operator
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.imputils import RefType, iternext_impl
from numba.extending import NativeValue, intrinsic, lower_builtin, models, register_model, unbox

from recaffe.operators.spec import Array

# A C function of one int64. That is a thread's index, WHOLE_BLOCK, or an access: its address, then a bit
# that is set for a store, and then the pointer's number, which starts at 1.
RECORDER = ctypes.c_void_p()
WHOLE_BLOCK = -1  # what follows is outside any loop over threads, so every thread does it
ADDRESS_BITS = 48

_WORD = ir.IntType(64)
_FIELDS = "address", "length", "number"


class _PointerType(types.CPointer):  # type: ignore[misc]
    def __init__(self, dtype: Any) -> None:
        super().__init__(dtype)
        self.name = f"checked {dtype}*"


class CheckedPointer:
    """To a flat array. One whose `number` is 0 is not recorded."""

    def __init__(self, array: Array, number: int = 0) -> None:
        self.array, self.address, self.length, self.number = array, array.ctypes.data, array.size, number
        self._numba_type_ = _PointerType(numba.from_dtype(array.dtype))

    def __getitem__(self, indices: Any) -> Any:
        """For a kernel that runs in NumPy, which does all its threads' accesses at once."""
        return self.array[_not_negative(indices)]

    def __setitem__(self, indices: Any, values: Any) -> None:
        indices, values = np.broadcast_arrays(_not_negative(indices), values)
        self.array[indices] = values


def _not_negative(indices: Any) -> Any:
    if np.min(indices, initial=0) < 0:
        raise IndexError("a kernel's index is out of bounds")
    return indices


@register_model(_PointerType)
class _PointerModel(models.StructModel):  # type: ignore[misc]
    def __init__(self, manager: Any, kind: Any) -> None:
        super().__init__(manager, kind, [(name, types.int64) for name in _FIELDS])


@unbox(_PointerType)
def _unbox(kind: Any, given: Any, c: Any) -> Any:
    pointer = cgutils.create_struct_proxy(kind)(c.context, c.builder)
    for name in _FIELDS:
        value = c.pyapi.object_getattr_string(given, name)
        setattr(pointer, name, c.pyapi.long_as_longlong(value))
        c.pyapi.decref(value)
    return NativeValue(pointer._getvalue())


def _record(builder: Any, word: Any) -> None:
    kind = ir.FunctionType(ir.VoidType(), [_WORD]).as_pointer()
    recorder = builder.load(builder.inttoptr(_WORD(ctypes.addressof(RECORDER)), kind.as_pointer()))
    with cgutils.if_unlikely(builder, cgutils.is_not_null(builder, recorder)):
        builder.call(recorder, [word])


def _element(context: Any, builder: Any, signature: Any, arguments: Any, is_store: bool) -> Any:
    start, length, number = (builder.extract_value(arguments[0], k) for k in range(len(_FIELDS)))
    index = context.cast(builder, arguments[1], signature.args[1], types.int64)
    with cgutils.if_unlikely(builder, builder.icmp_unsigned(">=", index, length)):
        context.call_conv.return_user_exc(builder, IndexError, ("a kernel's index is out of bounds",))
    kind = context.get_data_type(signature.args[0].dtype).as_pointer()
    element = builder.gep(builder.inttoptr(start, kind), [index])
    with cgutils.if_unlikely(builder, builder.icmp_unsigned("!=", number, _WORD(0))):
        tag = builder.or_(builder.shl(number, _WORD(ADDRESS_BITS + 1)), _WORD(is_store << ADDRESS_BITS))
        _record(builder, builder.or_(tag, builder.ptrtoint(element, _WORD)))
    return element


@lower_builtin(operator.getitem, _PointerType, types.Integer)
def _load(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    return builder.load(_element(context, builder, signature, arguments, is_store=False))


@lower_builtin(operator.setitem, _PointerType, types.Integer, types.Any)
def _store(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
    value = context.cast(builder, arguments[2], signature.args[2], signature.args[0].dtype)
    builder.store(value, _element(context, builder, signature, arguments, is_store=True))


@intrinsic
def nth_part(typing: Any, pointer: Any, index: Any, length: Any) -> Any:
    """One of the runs of `length` elements that a pointer's memory consists of."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        step = builder.mul(arguments[2], _WORD(pointer.dtype.bitwidth // 8))
        start = builder.add(builder.extract_value(arguments[0], 0), builder.mul(arguments[1], step))
        return builder.insert_value(builder.insert_value(arguments[0], start, 0), arguments[2], 1)

    return pointer(pointer, types.int64, types.int64), generate


class _ThreadsType(types.SimpleIteratorType):  # type: ignore[misc]
    """Its value points to the number of threads that are still to run."""


@register_model(_ThreadsType)
class _ThreadsModel(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, kind: Any) -> None:
        super().__init__(manager, kind, _WORD.as_pointer())


@intrinsic
def all_threads(typing: Any, count: Any) -> Any:
    """A block's thread indices: backwards, so that nothing comes to rely on an order."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return cgutils.alloca_once_value(builder, arguments[0])

    return _ThreadsType("threads", types.int64)(types.int64), generate


@lower_builtin("iternext", _ThreadsType)
@iternext_impl(RefType.UNTRACKED)
def _next_thread(context: Any, builder: Any, signature: Any, arguments: Any, result: Any) -> None:
    thread = builder.add(builder.load(arguments[0]), _WORD(-1))  # after the last, that is WHOLE_BLOCK
    builder.store(thread, arguments[0])
    _record(builder, thread)
    result.set_valid(builder.icmp_signed(">=", thread, _WORD(0)))
    result.yield_(thread)
