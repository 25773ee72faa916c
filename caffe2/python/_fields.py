"""The types of records: trees of Structs and Lists, with a tensor at each leaf. `schema` offers them."""

import copy
import itertools
import textwrap
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from caffe2.python._references import BlobReference

FIELD_SEPARATOR = ":"


class FeatureSpec(NamedTuple):
    feature_type: Any = None
    feature_names: Any = None
    feature_ids: Any = None
    feature_is_request_only: Any = None
    desired_hash_size: Any = None
    feature_to_index: Any = None


class Metadata(NamedTuple):
    """`categorical_limit` is one more than the largest value of an integer field."""

    categorical_limit: int | None = None
    expected_value: Any = None
    feature_specs: FeatureSpec | None = None


class Field:
    """The `field_` methods give something for each leaf, in order."""

    def __init__(self, children: Sequence["Field"]) -> None:
        self._parent: tuple[Field | None, int] = (None, 0)
        self._field_offsets = [0, *itertools.accumulate(len(child.all_scalars()) for child in children)]
        for index, child in enumerate(children):
            child._parent = self, index

    def _children(self) -> dict[str, "Field"]:
        raise NotImplementedError

    def _leaves(self) -> Iterator[tuple[str, "Scalar"]]:
        for name, child in self._children().items():
            for path, leaf in child._leaves():
                yield f"{name}{FIELD_SEPARATOR}{path}" if path else name, leaf

    def all_scalars(self) -> list["Scalar"]:
        return [leaf for _, leaf in self._leaves()]

    def field_names(self) -> list[str]:
        return [path for path, _ in self._leaves()]

    def field_types(self) -> list[Any]:
        return [leaf.dtype for leaf in self.all_scalars()]

    def field_metadata(self) -> list[Metadata | None]:
        return [leaf.metadata for leaf in self.all_scalars()]

    def field_blobs(self) -> list[Any]:
        return [leaf.get() for leaf in self.all_scalars()]

    def has_blobs(self) -> bool:
        return all(leaf._blob is not None for leaf in self.all_scalars())

    def clone(self, keep_blobs: bool = True) -> Self:
        raise NotImplementedError

    def clone_schema(self) -> Self:
        return self.clone(keep_blobs=False)

    def _holding(self, values: Sequence[Any], throw_on_type_mismatch: bool = False) -> Self:
        """A copy with a value for each leaf."""
        record = self.clone_schema()
        leaves = record.all_scalars()
        assert len(leaves) == len(values), (
            f"the record has {len(leaves)} fields, but got {len(values)} values"
        )
        for leaf, value in zip(leaves, values):
            leaf.set_value(value.get() if isinstance(value, Scalar) else value, throw_on_type_mismatch)
        return record

    def slice(self) -> slice:
        """Where its leaves are among those of the outermost record."""
        parent, index = self._parent
        start = parent.slice().start + parent._field_offsets[index] if parent is not None else 0
        return slice(start, start + len(self.all_scalars()))

    def _child(self, path: str) -> "Field":
        field = self
        for name in path.split(FIELD_SEPARATOR):
            if name not in field._children():
                raise KeyError(f"there is no field {path!r} among {self.field_names()}")
            field = field._children()[name]
        return field

    def __eq__(self, other: object) -> bool:
        parts = (Field.field_names, Field.field_types, Field.field_metadata)
        return isinstance(other, Field) and all(part(self) == part(other) for part in parts)

    def __repr__(self) -> str:
        lines = "".join(f"{name}={child!r},\n" for name, child in self._children().items())
        return f"{type(self).__name__}(\n{textwrap.indent(lines, '  ')})"


def as_field(value: Any, keep_blobs: bool = True) -> Field:
    """A copy of a field, or a Scalar for a type or a blob."""
    if isinstance(value, Field):
        return value.clone(keep_blobs)
    return Scalar(value) if isinstance(value, type | np.dtype) else Scalar(blob=value)


class Scalar(Field):
    """A leaf: its rows' type, such as np.int32 or (np.float32, (2, 3)), and perhaps a blob or an array."""

    def __init__(self, dtype: Any = None, blob: Any = None, metadata: Metadata | None = None) -> None:
        super().__init__([])
        self._metadata: Metadata | None = None
        self.set(dtype, blob, metadata)

    def _children(self) -> dict[str, Field]:
        return {}

    def _leaves(self) -> Iterator[tuple[str, "Scalar"]]:
        yield "", self

    def set(
        self, dtype: Any = None, blob: Any = None, metadata: Metadata | None = None, unsafe: bool = False
    ) -> None:
        if isinstance(blob, str | bytes):
            raise ValueError(f"{blob!r} could be a name or a value; pass a BlobReference or an array")
        self._declared, row = dtype, _row_type(dtype)
        if row.kind != "V" or row.subdtype:
            if blob is not None and not isinstance(blob, BlobReference):
                blob = _rows(blob, row)
                row = np.dtype((row.base, blob.shape[1:])) if blob.ndim > 1 and row.base.itemsize else row
        else:
            assert blob is None or isinstance(blob, BlobReference | np.ndarray), (
                f"a field with no type holds a BlobReference or an array, got {type(blob).__name__}"
            )
        self.dtype, self._blob = row, blob
        self.set_metadata(metadata or self._metadata)

    def set_value(self, blob: Any, throw_on_type_mismatch: bool = False, unsafe: bool = False) -> None:
        if throw_on_type_mismatch and isinstance(blob, np.ndarray) and self.dtype.base.kind not in "VSU":
            assert blob.dtype == self.dtype.base, f"expected {self.dtype.base}, got {blob.dtype}"
        self.set(self._declared, blob)

    def set_type(self, dtype: Any) -> None:
        self._declared, self.dtype = dtype, _row_type(dtype)
        self.set_metadata(self._metadata)

    def set_metadata(self, value: Metadata | None) -> None:
        assert value is None or isinstance(value, Metadata), f"expected Metadata, got {type(value).__name__}"
        assert value is None or value.categorical_limit is None or self.dtype.base.kind in "iuV", (
            f"only integers can have a categorical_limit, not {self.dtype}"
        )
        self._metadata = value

    @property
    def metadata(self) -> Metadata | None:
        return self._metadata

    def field_type(self) -> Any:
        return self.dtype

    def get(self) -> Any:
        assert self._blob is not None, "the field has no value"
        return self._blob

    __call__ = get

    def id(self) -> int:
        """Its position among the leaves of the outermost record."""
        return int(self.slice().start)

    def clone(self, keep_blobs: bool = True) -> Self:
        twin = copy.copy(self)
        twin._parent = (None, 0)
        if not keep_blobs:
            twin.set(self._declared)
        return twin

    def __repr__(self) -> str:
        return f"Scalar({self.dtype!r}, {self._blob!r}, {self._metadata!r})"


def _row_type(dtype: Any) -> Any:
    if isinstance(dtype, tuple) and dtype[0] is np.void:
        raise TypeError("a field with no type cannot have a shape")
    if isinstance(dtype, tuple) and isinstance(dtype[1], int) and dtype[0] is not str:
        dtype = dtype[0], (dtype[1],)
    row = np.dtype(np.void if dtype is None else dtype)
    assert not row.fields, "a Scalar cannot have a structured type; use from_dtype"
    return row


def _rows(values: Any, row: Any) -> Any:
    array = np.asarray(values, object if row.base.kind == "U" else row.base)
    if row.base.kind == "U":  # blobs hold strings as bytes
        texts = [x.decode(errors="surrogateescape") if isinstance(x, bytes) else x for x in array.flat]
        array = np.array(texts, str).reshape(array.shape)
    is_empty_list = not array.size and not isinstance(values, np.ndarray)
    return array.reshape(0, *row.shape) if is_empty_list else np.atleast_1d(array)


class List(Field):
    """Any number of `values` for each row. They are stored end to end, and `lengths` says how many."""

    def __init__(self, values: Any, lengths_blob: Any = None) -> None:
        self.lengths = (
            as_field(lengths_blob) if isinstance(lengths_blob, Field) else Scalar(np.int32, lengths_blob)
        )
        self._items = as_field(values)
        super().__init__(list(self._children().values()))

    def _children(self) -> dict[str, Field]:
        return {"lengths": self.lengths, "values": self._items}

    def clone(self, keep_blobs: bool = True) -> Self:
        lengths, values, *others = (child.clone(keep_blobs) for child in self._children().values())
        return type(self)(values, lengths, *others)

    def __getitem__(self, item: str) -> Any:
        return self._child(item)

    def __getattr__(self, item: str) -> Any:
        """The fields of its Structs, or else `value` or `items`."""
        if not item.startswith("_"):
            if isinstance(self._items, Struct):
                return getattr(self._items, item)
            if item in ("value", "items"):
                return self._items
        raise AttributeError(f"the list has no field {item!r}")


class ListWithEvicted(List):
    """A List with a further field, for the ids that a hash table has dropped."""

    def __init__(self, values: Any, lengths_blob: Any = None, evicted_values: Any = None) -> None:
        is_field = isinstance(evicted_values, Field)
        self._evicted_values = as_field(evicted_values) if is_field else Scalar(np.int64, evicted_values)
        super().__init__(values, lengths_blob)

    def _children(self) -> dict[str, Field]:
        return {**super()._children(), "_evicted_values": self._evicted_values}


class Struct(Field):
    """Named fields, given as pairs. The name "a:b" is the field b of an inner Struct a."""

    fields: dict[str, Field]

    def __init__(self, *fields: tuple[str, Any]) -> None:
        children: dict[str, Field] = {}
        for path, value in fields:
            name, _, rest = path.partition(FIELD_SEPARATOR)
            assert name and name != "lengths", f"a Struct's field cannot be called {name!r}"
            child, old = Struct((rest, value)) if rest else as_field(value), children.get(name)
            if old is not None and not (isinstance(old, Struct) and isinstance(child, Struct)):
                raise ValueError(f"there are two fields called {name!r}")
            children[name] = child if old is None else old + child  # type: ignore[operator]
        vars(self)["fields"] = children
        super().__init__(list(children.values()))

    def __setattr__(self, key: str, value: Any) -> None:
        if not key.startswith("_"):
            raise TypeError("a Struct's fields cannot be assigned; add another Struct to it")
        super().__setattr__(key, value)

    def _children(self) -> dict[str, Field]:
        return self.fields

    def get_children(self) -> list[tuple[str, Field]]:
        return list(self.fields.items())

    def clone(self, keep_blobs: bool = True) -> Self:
        twin = copy.copy(self)
        vars(twin)["fields"] = {name: child.clone(keep_blobs) for name, child in self.fields.items()}
        Field.__init__(twin, list(twin.fields.values()))
        return twin

    def get(self, item: str, default_value: Any) -> Any:
        return self.fields.get(item, default_value)

    def __len__(self) -> int:
        return len(self.fields)

    def __contains__(self, item: str) -> bool:
        try:
            return self._child(item) is not None
        except KeyError:
            return False

    def __getitem__(self, item: Any) -> Any:
        """A field by its path or position, or a Struct of several."""
        if isinstance(item, list | tuple):
            names = (list(self.fields)[key] if isinstance(key, int) else key for key in item)
            return Struct(*((name, self[name]) for name in names))
        return list(self.fields.values())[item] if isinstance(item, int) else self._child(item)

    def __getattr__(self, item: str) -> Any:
        if item not in vars(self).get("fields", ()):
            raise AttributeError(f"the struct has no field {item!r}")
        return self.fields[item]

    def __add__(self, other: "Struct") -> "Struct":
        """The fields of both. Structs of the same name are merged."""
        if not isinstance(other, Struct):
            return NotImplemented
        try:
            return Struct(*self.get_children(), *other.get_children())
        except ValueError as error:
            raise TypeError(f"{error}, and only Structs can be merged") from None

    def __sub__(self, other: "Struct") -> "Struct":
        """Without the fields that the other has, nor the inner Structs that this leaves empty."""
        if not isinstance(other, Struct):
            return NotImplemented
        kept = dict(self.fields)
        for name in self.fields.keys() & other.fields.keys():
            own, theirs = self.fields[name], other.fields[name]
            if type(own) is not type(theirs):
                raise TypeError(f"field {name!r} is a {type(own).__name__} and a {type(theirs).__name__}")
            if isinstance(own, Struct) and (rest := own - theirs):  # type: ignore[operator]
                kept[name] = rest
            else:
                del kept[name]
        return Struct(*kept.items())
