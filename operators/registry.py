"""The table of operator types."""

import importlib
import pkgutil
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

from recaffe.operators.base import Operator
from recaffe.operators.gradient import derive_gradients
from recaffe.proto import OperatorError
from recaffe.proto.errors import suggestion

Kind = TypeVar("Kind", bound=type[Operator])

_types: dict[str, type[Operator]] = {}
_families: list[str] = []
_loaded: set[str] = set()
_owners: dict[str, str] = {}  # for each name that a user has registered, the operator that it came with
# It grows with each operator or kernel that a user defines, so that nets which are kept can tell.
USER_DEFINITIONS: list[str] = []


def add_family(package: str) -> None:
    """Name a package whose modules define operators. They are imported only in search of one."""
    _families.append(package)


def load_families(within: str = "", until: str | None = None) -> None:
    """Import the families inside the package `within`, or just enough to find the operator `until`."""
    for family in _families:
        if family.startswith(within) and family not in _loaded and until not in _types:
            for module in pkgutil.iter_modules(importlib.import_module(family).__path__):
                importlib.import_module(f"{family}.{module.name}")
            _loaded.add(family)


class _Operators(Mapping[str, type[Operator]]):
    def __getitem__(self, name: str) -> type[Operator]:
        # Python's own probes, such as `__deepcopy__` on a net, are not worth a search.
        if name not in _types and not str(name).startswith("_"):
            load_families(until=name)
        return _types[name]

    def __iter__(self) -> Iterator[str]:
        load_families()
        return iter(list(_types))

    def __len__(self) -> int:
        load_families()
        return len(_types)


OPERATORS: Mapping[str, type[Operator]] = _Operators()


def operator(
    ports: str, *, gradient: str = "", gradient_name: str = "", aliases: Sequence[str] = ()
) -> Callable[[Kind], Kind]:
    """Register an operator class under its own name.

    `ports` is its signature. With `gradient`, the signature of an XGradient operator that runs the
    class's `backward`, that one is registered too. An alias is another name for the same class.
    Defining one of your own again replaces it in the nets that are made from then on.
    """

    def register(kind: Kind) -> Kind:
        kind.type_name, kind.ports, kind.gradient_type = kind.__name__, ports, None
        entries: dict[str, type[Operator]] = dict.fromkeys([kind.type_name, *aliases], kind)
        if gradient:
            derived = derive_gradients(kind, gradient, gradient_name or f"{kind.type_name}Gradient")
            entries |= {each.type_name: each for each in derived}
            entries |= {f"{alias}Gradient": kind.gradient_type for alias in aliases}
        if is_built_in(kind):
            _require_free(entries)
        else:
            _make_room(kind.type_name, list(entries))
        _types.update(entries)
        return kind

    return register


def is_built_in(definition: Any) -> bool:
    return str(getattr(definition, "__module__", "")).startswith("recaffe.")


def _require_free(names: Iterable[str]) -> None:
    for name in names:
        if name in _types:
            raise OperatorError(f"an operator called {name!r} is already registered, as one of recaffe's own")


def _make_room(name: str, entries: list[str]) -> None:
    """For a user's operator. Its earlier definition goes, with that one's gradients and aliases."""
    load_families()  # so that a clash of names is found now
    _require_free(each for each in entries if each not in _owners)
    for old in [each for each, owner in _owners.items() if owner == name]:
        del _types[old], _owners[old]
    _owners.update(dict.fromkeys(entries, name))
    USER_DEFINITIONS.append(name)


def operator_type(name: str) -> type[Operator]:
    """The class of the operator with this name. If there is none, an `OperatorError` says why."""
    if name not in OPERATORS:
        raise OperatorError(f"there is no operator {name!r}{why_missing(name)}")
    return _types[name]


def why_missing(name: str) -> str:
    """What to add to a message that says that there is no such operator."""
    return suggestion(name, list(_types))


def types_derived_from(base: type[Operator]) -> list[str]:
    """Of those whose families are loaded."""
    return [name for name, kind in list(_types.items()) if issubclass(kind, base)]


def table_row(name: str, base: type[Operator], doc: str, **members: Any) -> Any:
    """A class for one row of a family's table, to be registered like any other."""
    functions = {key: staticmethod(value) for key, value in members.items() if callable(value)}
    return type(name, (base,), {"__doc__": doc, "__module__": base.__module__, **members, **functions})
