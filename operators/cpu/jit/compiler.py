"""Compiling numba functions to machine code that has one calling convention."""

import ctypes
import functools
import inspect
import itertools
import os
import struct
import threading
import typing
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import llvmlite
import numpy as np
from llvmlite import binding as llvm
from llvmlite import ir

from recaffe.operators.backend.buffer import address_of
from recaffe.operators.backend.code_cache import cache_folder, cached_code
from recaffe.operators.cpu.jit import target
from recaffe.operators.cpu.jit.declarations import PointerType, compiler_settings
from recaffe.operators.cpu.jit.vector import DOUBLE, FLOAT, I64, Doubles, Floats, Int32s, Ints, TaskInt

# A pointer travels as one word: the number of its block, then a signed offset of this many bits.
OFFSET_BITS = 44
SCRATCH_SLOT = 0
TABLE_SLOT = -1  # the word before the table of blocks holds that table's own address

Entry = ctypes.CFUNCTYPE(ctypes.c_int64)  # ctypes passes pointers sooner if it has no types to check

_WORD_TYPES: dict[Any, Any] = {
    int: "int64",
    float: "float32",
    Floats: PointerType("float32"),
    Doubles: PointerType("float64"),
    Ints: PointerType("int64"),
    Int32s: PointerType("int32"),
}
LOADED: dict["Microkernel", None] = {}  # those of the cache that this process has used
_lock, _serial_numbers = threading.RLock(), itertools.count()


class _Parameter(NamedTuple):
    """One word, or a record of `fields`."""

    name: str
    kind: Any
    fields: tuple[Any, ...]
    is_nested: bool  # whether any of its fields is a record

    @classmethod
    def each_of(cls, annotated: Any) -> tuple["_Parameter", ...]:
        """Those of a function, or the fields of a record."""
        hints = typing.get_type_hints(annotated, include_extras=True)
        kinds = {name: int if kind in (bool, TaskInt) else kind for name, kind in hints.items()}
        kinds.pop("return", None)
        return tuple(cls._of(name, kind) for name, kind in kinds.items())

    @classmethod
    def _of(cls, name: str, kind: Any) -> "_Parameter":
        fields = () if kind in _WORD_TYPES else cls.each_of(kind)
        return cls(name, kind, fields, any(field.fields for field in fields))

    def word_kinds(self) -> Iterator[Any]:
        if not self.fields:
            yield self.kind
        for field in self.fields:
            yield from field.word_kinds()

    def described(self) -> Any:
        """Its type: for a record, the class and the types of the fields."""
        return (
            (self.kind, [field.described() for field in self.fields])
            if self.fields
            else _WORD_TYPES[self.kind]
        )


def _flatten(parameters: Iterable[_Parameter], values: Iterable[Any], words: list[Any]) -> list[Any]:
    for (name, kind, fields, is_nested), value in zip(parameters, values):
        if not fields:
            words.append(value)
        elif type(value) is not kind:
            raise TypeError(f"{name} should be {kind.__name__}, got {type(value).__name__}")
        elif is_nested:
            _flatten(fields, value, words)
        else:
            words += value
    return words


class Invocation(NamedTuple):
    microkernel: "Routine"
    arguments: list[Any]  # one for each word of its frame


class Routine:
    """Machine code that takes a frame of words. It is compiled and loaded when its address is asked for."""

    name: str
    word_kinds: list[Any]

    @functools.cached_property
    def address(self) -> int:
        """Where `int64 entry(int64 *frame, int64 *blocks, int64 scratch)` is loaded."""
        with _lock:
            code, engine = self._object_code(), _engine()
            if not engine.get_function_address(f"recaffe_{self.name}"):
                engine.add_object_file(llvm.ObjectFileRef.from_data(code))
                engine.finalize_object()
            return int(engine.get_function_address(f"recaffe_{self.name}"))

    def module(self) -> Any:
        """Its LLVM code, with the entry point."""
        raise NotImplementedError

    def _object_code(self) -> bytes:
        return self._compiled()

    def _compiled(self) -> bytes:
        return bytes(_machine().emit_object(self.module()))

    def _begin_entry(self) -> tuple[Any, list[Any]]:
        """A builder in the entry point of a new module, and the arguments unpacked from the frame."""
        words = I64.as_pointer()
        entry = ir.Function(ir.Module(), ir.FunctionType(I64, [words, words, I64]), f"recaffe_{self.name}")
        b = ir.IRBuilder(entry.append_basic_block())
        frame, blocks, scratch = entry.args
        return b, [
            _decode(b, b.load(b.gep(frame, [I64(index)])), kind, blocks, scratch)
            for index, kind in enumerate(self.word_kinds)
        ]


class Microkernel(Routine):
    """A serial numba function. Calling it only records an `Invocation` for a launch.

    It takes pointers, numbers and NamedTuple records of those, which are all flattened into one frame of
    words. It may return True to decline its data, and the operator's reference then takes over.
    """

    def __init__(self, function: Callable[..., Any], *variant: object) -> None:
        self.function = function
        module = function.__module__.removeprefix("recaffe.operators.cpu.").split(".")
        self.name = "_".join([*module, function.__name__.strip("_"), *map(str, variant)])
        # Nothing tells when someone else's code has been edited, so that is never cached, nor its name
        # reused.
        self._is_ours = _is_ours(function)
        self.name += "" if self._is_ours else f"_{next(_serial_numbers)}"
        self._returns = function.__annotations__["return"] is not None
        self._parameters = _Parameter.each_of(function)
        self._names = [parameter.name for parameter in self._parameters]
        self.word_kinds = [kind for parameter in self._parameters for kind in parameter.word_kinds()]
        self._pointers = [index for index, kind in enumerate(self.word_kinds) if kind not in (int, float)]
        self._frame = struct.Struct("".join("d" if kind is float else "q" for kind in self.word_kinds))

    def __call__(self, *values: Any, **named: Any) -> Invocation:
        rest = self._names[len(values) :]
        if len(values) > len(self._names) or named.keys() != set(rest):
            raise TypeError(f"{self.name} takes {self._names}, got {len(values)} by place and {list(named)}")
        return Invocation(self, _flatten(self._parameters, (*values, *map(named.get, rest)), []))

    def bound(self, *values: Any) -> Callable[[], int]:
        """A function that calls it on the caller's thread, with contiguous arrays for its pointers."""
        blocks, words = [0], _flatten(self._parameters, values, [])
        for index in self._pointers:
            blocks.append(address_of(words[index]))
            words[index] = (len(blocks) - 1) << OFFSET_BITS
        call = functools.partial(
            self.entry, self._frame.pack(*words), struct.pack(f"{len(blocks)}q", *blocks), None
        )
        vars(call)["memory"] = values
        return call

    @functools.cached_property
    def entry(self) -> Any:
        return Entry(self.address)

    def _object_code(self) -> bytes:
        def compile_checked() -> bytes:
            _check_calling_convention()
            return self._compiled()

        if not self._is_ours:
            return compile_checked()
        LOADED[self] = None
        return cached_code(kernel_folder() / f"{self.name}.o", compile_checked)

    def module(self) -> Any:
        """The function as optimized LLVM code, with its entry point."""
        from recaffe.operators.cpu.jit import abi  # it imports numba

        kinds = [parameter.described() for parameter in self._parameters]
        module, body = abi.compile_body(self.function, "int64" if self._returns else "void", kinds)
        module.link_in(llvm.parse_assembly(str(self._entry(module, body))))
        for symbol in (*module.functions, *module.global_variables):
            if not symbol.is_declaration and not symbol.name.startswith(("recaffe_", "llvm.")):
                symbol.linkage = "internal"
        return module

    def _entry(self, compiled: Any, body: str) -> Any:
        """A module with the function that unpacks a frame of words and calls the body."""
        from recaffe.operators.cpu.jit import abi

        b, arguments = self._begin_entry()
        result = abi.call_body(b, compiled, body, arguments)
        b.ret(result if self._returns else I64(0))
        return b.module


def _is_ours(function: Any) -> bool:
    """Whether it and the functions that it closes over are recaffe's."""
    function = getattr(function, "py_func", function)
    if not inspect.isfunction(function):
        return True
    inner = (cell.cell_contents for cell in function.__closure__ or ())
    return function.__module__.startswith("recaffe.") and all(map(_is_ours, inner))


def _decode(b: Any, word: Any, kind: Any, blocks: Any, scratch: Any) -> Any:
    if kind is int:
        return word
    if kind is float:
        return b.fptrunc(b.bitcast(word, DOUBLE), FLOAT)
    slot = b.ashr(b.add(word, I64(1 << OFFSET_BITS - 1)), I64(OFFSET_BITS))
    base = b.select(b.icmp_signed("==", slot, I64(SCRATCH_SLOT)), scratch, b.load(b.gep(blocks, [slot])))
    return b.inttoptr(b.add(base, b.sub(word, b.shl(slot, I64(OFFSET_BITS)))), I64.as_pointer())


class _Probe(Microkernel):
    def _object_code(self) -> bytes:
        """Never from the cache, as it is the compiler that is on trial."""
        return self._compiled()


class _ProbeRange(NamedTuple):
    low: int
    high: int


class _ProbeRecord(NamedTuple):
    x: Floats
    ends: _ProbeRange
    factor: float
    y: Floats


def _probe(first: int, record: _ProbeRecord, shift: float) -> int:
    """It stays in bounds however arguments of one type are swapped."""
    record.y[0] = record.x[0] * record.factor + shift
    return first * 100 + record.ends.low * 10 + record.ends.high


@functools.cache
def _check_calling_convention() -> None:
    """Types cannot show that arguments and results are where numba used to put them, so try it once."""
    from recaffe.operators.cpu.jit import abi

    x, y = np.array([3], np.float32), np.array([0], np.float32)
    result = _Probe(_probe).bound(
        1, _ProbeRecord(x=x, ends=_ProbeRange(low=2, high=3), factor=5.0, y=y), 7.0
    )()
    if (result, x[0], y[0]) != (123, 3, 22):
        raise abi.IncompatibleNumbaError.because("a trial function gave wrong numbers")


def kernel_folder() -> Path:
    return cache_folder("cpu", llvmlite.__version__, *compiler_settings(), target.CPU, target.FEATURES)


def _machine() -> Any:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    return llvm.Target.from_triple(target.TRIPLE).create_target_machine(
        target.CPU, target.FEATURES, opt=3, jit=True
    )


@functools.cache
def _engine() -> Any:
    return llvm.create_mcjit_compiler(llvm.parse_assembly(""), _machine())


if hasattr(os, "register_at_fork"):  # a child must not inherit the lock in mid-compile
    os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)
