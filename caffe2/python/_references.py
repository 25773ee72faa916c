"""References to blobs, and the building of single operators. Scripts reach both through `core`."""

from collections.abc import Callable, Iterable
from typing import Any

from caffe2.python import scope
from recaffe.operators import OPERATORS
from recaffe.operators.registry import why_missing
from recaffe.proto import Argument, DeviceOption, OperatorDef, make_argument

# Each is told of every operator that is built. Immediate mode runs them so.
OBSERVERS: list[Callable[[OperatorDef], object]] = []


class BlobReference:
    """A blob's full name, which scopes no longer change.

    Its methods add operators to the net it came from.
    """

    def __init__(self, name: Any, net: Any = None) -> None:
        self._name: str = name.decode() if isinstance(name, bytes) else str(name)
        self._from_net = net
        self.meta: dict[str, Any] = {}

    def __hash__(self) -> int:
        return hash(self._name)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, str | bytes | BlobReference) and self._name == BlobReference(other)._name

    def __lt__(self, other: object) -> bool:
        return self._name < str(other)

    def __str__(self) -> str:
        return self._name

    def __repr__(self) -> str:
        return f'BlobReference("{self._name}")'

    def __add__(self, other: str) -> "BlobReference":
        return BlobReference(self._name + other, self._from_net)

    def __radd__(self, other: str) -> "BlobReference":
        return BlobReference(other + self._name, self._from_net)

    def Net(self) -> Any:
        return self._from_net

    def GetNameScope(self) -> str:
        return self._name[: self._name.rfind("/") + 1]

    def GetUnscopedName(self) -> str:
        return self._name.removeprefix(self.GetNameScope())

    def __getattr__(self, op_type: str) -> Callable[..., Any]:
        require_operator(op_type, self)
        if self._from_net is None:
            raise AttributeError(f"{self!r} belongs to no net, so it cannot add a {op_type}")

        def add(inputs: Any = None, *args: Any, **kwargs: Any) -> Any:
            return getattr(self._from_net, op_type)([self, *as_list(inputs)], *args, **kwargs)

        return add


def require_operator(op_type: str, owner: object) -> None:
    if op_type not in OPERATORS:
        raise AttributeError(
            f"{type(owner).__name__} has no method or operator {op_type!r}{why_missing(op_type)}"
        )


def as_list(blobs: Any) -> list[Any]:
    """One blob, several or None, as a list."""
    return [blobs] if isinstance(blobs, str | bytes | BlobReference) else [] if blobs is None else list(blobs)


def ScopedName(name: str | bytes) -> str:
    """A name with the current name scope before it."""
    return scope.CurrentNameScope() + (name.decode() if isinstance(name, bytes) else name)


def ScopedBlobReference(name: str | bytes, net: Any = None) -> BlobReference:
    return BlobReference(ScopedName(name), net)


def references(blobs: Any, net: Any = None) -> list[BlobReference]:
    """Strings get the current name scope; references are left as they are."""
    items = as_list(blobs)
    for item in items:
        if not isinstance(item, str | bytes | BlobReference):
            raise TypeError(f"a blob is a string or a BlobReference, got {type(item).__name__}")
    return [item if isinstance(item, BlobReference) else ScopedBlobReference(item, net) for item in items]


def CreateOperator(
    operator_type: str,
    inputs: Any,
    outputs: Any,
    name: str = "",
    control_input: Any = None,
    device_option: DeviceOption | None = None,
    arg: Iterable[Argument] | None = None,
    engine: str | None = None,
    debug_info: str | None = None,
    **kwargs: Any,
) -> OperatorDef:
    """An OperatorDef in the current scopes. Keywords become arguments, unless they are None."""
    op = OperatorDef(type=operator_type, name=name, engine=engine, debug_info=debug_info, arg=arg)
    for names, blobs in ((op.input, inputs), (op.output, outputs), (op.control_input, control_input)):
        names.extend(map(str, references(blobs)))
    if (device := device_option or scope.CurrentDeviceScope()) is not None:
        op.device_option.CopyFrom(device)
    if (seed := kwargs.pop("random_seed", None)) is not None:
        op.device_option.random_seed = seed
    op.arg.extend(make_argument(key, value) for key, value in kwargs.items() if value is not None)
    for observe in OBSERVERS:
        observe(op)
    return op
