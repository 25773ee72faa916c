"""All that recaffe assumes about numba beyond its documented interface.

That is its private options, its typing templates, its symbols' names and its calling convention:

    int32 status = body(result *, exception **, each number and pointer of each argument, in order)

It is not imported before a microkernel is compiled, so the reference engine works with any numba.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numba
from llvmlite import binding as llvm
from llvmlite import ir
from numba import extending, types

from recaffe.operators.cpu.jit.declarations import DECLARED, Declaration, Inline, PointerType, VectorType
from recaffe.proto import RecaffeError

_KNOWN_GOOD = "numba>=0.61,<0.69"
_OPTIONS = {
    "error_model": "numpy",
    "fastmath": {"contract"},  # not True, which would assume that there is no NaN
    "_nrt": False,
    "no_cpython_wrapper": True,
    "no_cfunc_wrapper": True,
}
# Symbols of numba and Python, which a process that only loads code from the cache could not resolve.
_RUNTIME_PREFIXES = ("NRT_", "numba", "Py", "_Py", "_ZN")


class IncompatibleNumbaError(RecaffeError):
    """The installed numba does not compile the CPU kernels as recaffe needs."""

    @classmethod
    def because(cls, cause: str) -> "IncompatibleNumbaError":
        return cls(
            f"numba {numba.__version__} cannot compile recaffe's CPU kernels: {cause}. Install another with "
            f"pip install '{_KNOWN_GOOD}', or set RECAFFE_ENGINE=REFERENCE to run without them"
        )


class _Vector(types.Type):  # type: ignore[misc]
    def __init__(self, described: VectorType) -> None:
        self.described = described
        super().__init__(f"vector({described.element}, {described.lanes})")


@extending.register_model(_Vector)
class _VectorModel(extending.models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, kind: _Vector) -> None:
        element = manager.lookup(_numba_type(kind.described.element)).get_value_type()
        super().__init__(manager, kind, ir.VectorType(element, kind.described.lanes))


@extending.typeof_impl.register(Inline)  # type: ignore[untyped-decorator]
def _type_of_helper(helper: Inline, context: Any) -> Any:
    helper.dispatcher = helper.dispatcher or numba.njit(forceinline=True, **_OPTIONS)(helper.py_func)
    return numba.typeof(helper.dispatcher)


def _numba_type(described: Any) -> Any:
    if isinstance(described, VectorType):
        return _Vector(described)
    if isinstance(described, PointerType):
        return types.CPointer(_numba_type(described.element))
    if isinstance(described, tuple):  # a record
        return types.BaseTuple.from_types(list(map(_numba_type, described[1])), described[0])
    return getattr(types, described) if isinstance(described, str) else described


def _described(kind: Any) -> Any:
    return (
        PointerType(str(kind.dtype)) if isinstance(kind, types.CPointer) else getattr(kind, "described", kind)
    )


def _register(declaration: Declaration) -> None:
    def lower(context: Any, builder: Any, signature: Any, values: Sequence[Any]) -> Any:
        unpacked = (_unpacked(context, builder, *each) for each in zip(values, signature.args))
        emitted = declaration.emit(builder, *unpacked)
        return context.get_dummy_value() if signature.return_type == types.void else emitted

    _register_template(
        declaration.function, lambda *kinds: _numba_type(declaration.typer(*map(_described, kinds)))
    )
    operands = (_Vector, _Vector), (_Vector, types.Number), (types.Number, _Vector)
    for kinds in operands if declaration.is_operator else [(types.VarArg(types.Any),)]:
        extending.lower_builtin(declaration.function, *kinds)(lower)


def _unpacked(context: Any, builder: Any, value: Any, kind: Any) -> Any:
    """An integer as int64, and a record as its NamedTuple of LLVM values."""
    if isinstance(kind, types.BaseNamedTuple):
        fields = ((builder.extract_value(value, index), field) for index, field in enumerate(kind))
        return kind.instance_class(*(_unpacked(context, builder, *field) for field in fields))
    is_whole = isinstance(kind, types.Integer | types.Boolean)
    return context.cast(builder, value, kind, types.int64) if is_whole else value


def compile_body(function: Callable[..., Any], result: str, parameters: Sequence[Any]) -> tuple[Any, str]:
    """An optimized LLVM module, and the name of the function in it."""
    with (
        _reported(function.__qualname__)
        if function.__module__.startswith("recaffe.")
        else contextlib.nullcontext()
    ):
        while DECLARED:
            _register(DECLARED[-1])
            DECLARED.pop()
        signature = _numba_type(result)(*map(_numba_type, parameters))
        compiled = numba.njit(signature, **_OPTIONS)(function)
        module = llvm.parse_assembly(compiled.inspect_llvm(signature.args))
        name = compiled.overloads[signature.args].fndesc.mangled_name
    for symbol in (*module.functions, *module.global_variables):
        if symbol.is_declaration and symbol.name.startswith(_RUNTIME_PREFIXES):
            raise IncompatibleNumbaError.because(f"{function.__qualname__} would need {symbol.name}")
    return module, name


def call_body(builder: Any, module: Any, name: str, arguments: Sequence[Any]) -> Any:
    """Emit a call of a body in `module`, with its records flattened. Gives the int64 that it may return."""
    result, exception = (builder.alloca(ir.IntType(64)) for _ in range(2))
    builder.store(ir.IntType(64)(0), result)
    arguments = [result, exception, *arguments]
    kind = ir.FunctionType(ir.IntType(32), [argument.type for argument in arguments])
    body = ir.Function(builder.module, kind, name)
    with _reported(name):
        found, expected = (
            _type_of(each.get_function(name)) for each in (module, llvm.parse_assembly(str(body)))
        )
    if found != expected:  # LLVM would link them all the same
        raise IncompatibleNumbaError.because(f"a function has the type {found}, not {expected}")
    builder.call(body, arguments)
    return builder.load(result)


def _type_of(function: Any) -> str:
    """With all pointers alike, as they are in newer versions of LLVM."""
    arguments = ("ptr" if argument.type.is_pointer else str(argument.type) for argument in function.arguments)
    return f"{str(function.global_value_type).split()[0]} ({', '.join(arguments)})"


def _register_template(function: Any, typer: Callable[..., Any]) -> None:
    from numba.core.typing import templates

    class Template(templates.AbstractTemplate):  # type: ignore[misc]
        key = function

        def generic(self, kinds: Sequence[Any], keywords: Any) -> Any:
            result = typer(*kinds)
            return None if result is None else result(*kinds)

    templates.infer_global(function, types.Function(Template))


@contextlib.contextmanager
def _reported(name: str) -> Iterator[None]:
    try:
        yield
    except MemoryError:
        raise
    except Exception as error:
        summary = str(error).strip().partition("\n")[0]
        raise IncompatibleNumbaError.because(f"{type(error).__name__} in {name} ({summary})") from error
