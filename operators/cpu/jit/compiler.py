"""Compiling numba functions to machine code that has one calling convention."""

import ctypes
import functools
import os
import struct
import threading
import typing
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import llvmlite
import numba
import numpy as np
from llvmlite import binding as llvm
from llvmlite import ir
from numba import types

from recaffe.operators.buffer import address_of
from recaffe.operators.code_cache import cache_folder, cached_code
from recaffe.operators.cpu.jit import target
from recaffe.operators.cpu.jit.vector import DOUBLE, FLOAT, I32, I64, Doubles, Floats, Int32s, Ints

F = TypeVar("F", bound=Callable[..., Any])

# A pointer travels as one word: the number of its block, then a signed offset of this many bits.
OFFSET_BITS = 44
SCRATCH_SLOT = 0

Entry = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int64)

_OPTIONS = {
    "error_model": "numpy",
    "fastmath": {"contract"},  # not True, which would assume that there is no NaN
    "_nrt": False,
    "no_cpython_wrapper": True,
    "no_cfunc_wrapper": True,
}
_TYPES = {
    int: types.int64,
    float: types.float32,
    bool: types.int64,
    Floats: types.CPointer(types.float32),
    Doubles: types.CPointer(types.float64),
    Ints: types.CPointer(types.int64),
    Int32s: types.CPointer(types.int32),
}
_lock = threading.RLock()


def inline(function: F) -> F:
    """Compile a helper into the microkernels that call it."""
    return numba.njit(forceinline=True, **_OPTIONS)(function)  # type: ignore[no-any-return]


class Invocation(NamedTuple):
    microkernel: "Microkernel"
    arguments: tuple[Any, ...]


class Microkernel:
    """A serial numba function on pointers and numbers. Calling it only records an `Invocation` for a launch.

    It may return True to decline its data, and the operator's reference then takes over.
    """

    def __init__(self, function: Callable[..., Any], *variant: object) -> None:
        self.function = function
        module = function.__module__.removeprefix("recaffe.operators.cpu.").split(".")
        self.name = "_".join([*module, function.__name__.strip("_"), *map(str, variant)])
        hints = typing.get_type_hints(function)
        self.returns = hints.pop("return") is not type(None)
        self.parameters = list(hints.values())
        self._frame = struct.Struct("".join("d" if kind is float else "q" for kind in self.parameters))

    def __call__(self, *arguments: Any) -> Invocation:
        assert len(arguments) == len(self.parameters), f"{self.name} takes {len(self.parameters)} arguments"
        return Invocation(self, arguments)

    def run(self, *arguments: Any) -> bool:
        """Call it now, on this thread, with contiguous arrays for its pointers. Gives whether it declined."""
        blocks, words = [0], []
        for argument in arguments:
            if isinstance(argument, np.ndarray):
                blocks.append(address_of(argument))
            words.append((len(blocks) - 1) << OFFSET_BITS if isinstance(argument, np.ndarray) else argument)
        return bool(self.entry(self._frame.pack(*words), struct.pack(f"{len(blocks)}q", *blocks), 0))

    @functools.cached_property
    def entry(self) -> Any:
        return Entry(self.address)

    @functools.cached_property
    def address(self) -> int:
        """Where `int64 entry(int64 *frame, int64 *blocks, int64 scratch)` is loaded."""
        with _lock:
            code = cached_code(
                kernel_folder() / f"{self.name}.o", lambda: _machine().emit_object(self.module())
            )
            engine = _engine()
            if not engine.get_function_address(f"recaffe_{self.name}"):
                engine.add_object_file(llvm.ObjectFileRef.from_data(code))
                engine.finalize_object()
            return int(engine.get_function_address(f"recaffe_{self.name}"))

    def module(self) -> Any:
        """The function as optimized LLVM code, with its entry point."""
        signature = (types.int64 if self.returns else types.void)(*(_TYPES[kind] for kind in self.parameters))
        compiled = numba.njit(signature, **_OPTIONS)(self.function)
        module = llvm.parse_assembly(compiled.inspect_llvm(signature.args))
        module.link_in(
            llvm.parse_assembly(str(self._entry(compiled.overloads[signature.args].fndesc.mangled_name)))
        )
        for symbol in (*module.functions, *module.global_variables):
            if not symbol.is_declaration and not symbol.name.startswith(("recaffe_", "llvm.")):
                symbol.linkage = "internal"
        return module

    def _entry(self, body_name: str) -> Any:
        """A function that unpacks a frame of words and calls the body as numba would."""
        module, words = ir.Module(), I64.as_pointer()
        entry = ir.Function(module, ir.FunctionType(I64, [words, words, I64]), f"recaffe_{self.name}")
        b = ir.IRBuilder(entry.append_basic_block())
        frame, blocks, scratch = entry.args
        result, error = b.alloca(I64), b.alloca(I64)
        arguments = [result, error]
        for index, kind in enumerate(self.parameters):
            word = b.load(b.gep(frame, [I64(index)]))
            if kind is float:
                word = b.fptrunc(b.bitcast(word, DOUBLE), FLOAT)
            elif kind not in (int, bool):
                slot = b.ashr(b.add(word, I64(1 << OFFSET_BITS - 1)), I64(OFFSET_BITS))
                base = b.select(
                    b.icmp_signed("==", slot, I64(SCRATCH_SLOT)), scratch, b.load(b.gep(blocks, [slot]))
                )
                word = b.inttoptr(b.add(base, b.sub(word, b.shl(slot, I64(OFFSET_BITS)))), words)
            arguments.append(word)
        b.call(ir.Function(module, ir.FunctionType(I32, [a.type for a in arguments]), body_name), arguments)
        b.ret(b.load(result) if self.returns else I64(0))
        return module


def kernel_folder() -> Path:
    return cache_folder("cpu", numba.__version__, llvmlite.__version__, target.CPU, target.FEATURES)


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
