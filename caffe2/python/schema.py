"""Records: structured data with nested lists, kept as one flat tensor or blob for each leaf."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from caffe2.python import core, workspace
from caffe2.python._fields import (
    FIELD_SEPARATOR,
    FeatureSpec,
    Field,
    List,
    ListWithEvicted,
    Metadata,
    Scalar,
    Struct,
    as_field,
)
from caffe2.python._records import from_columns
from recaffe.proto import FormatError
from recaffe.proto.tensors import data_type, numpy_type

__all__ = [
    "FIELD_SEPARATOR",
    "ConstRecord",
    "FeatureSpec",
    "FeedRecord",
    "FetchRecord",
    "Field",
    "InitEmptyRecord",
    "List",
    "ListWithEvicted",
    "Map",
    "MapWithEvicted",
    "Metadata",
    "NamedTuple",
    "NewRecord",
    "RawTuple",
    "Scalar",
    "Struct",
    "Tuple",
    "as_record",
    "attach_metadata_to_scalars",
    "data_type_for_dtype",
    "dtype_for_core_type",
    "equal_schemas",
    "from_blob_list",
    "from_column_list",
    "from_dtype",
    "is_schema_subset",
    "schema_check",
]


def Map(
    keys: Any, values: Any, keys_name: str = "keys", values_name: str = "values", lengths_blob: Any = None
) -> List:
    """A List of pairs."""
    return List(Struct((keys_name, keys), (values_name, values)), lengths_blob)


def MapWithEvicted(
    keys: Any,
    values: Any,
    keys_name: str = "keys",
    values_name: str = "values",
    lengths_blob: Any = None,
    evicted_values: Any = None,
) -> ListWithEvicted:
    return ListWithEvicted(Struct((keys_name, keys), (values_name, values)), lengths_blob, evicted_values)


def NamedTuple(name_prefix: str, *fields: Any) -> Struct:
    return Struct(*((f"{name_prefix}_{number}", field) for number, field in enumerate(fields)))


def Tuple(*fields: Any) -> Struct:
    """A Struct of field_0, field_1 and so on."""
    return NamedTuple("field", *fields)


def RawTuple(num_fields: int, name_prefix: str = "field") -> Struct:
    """A tuple of fields that have no type."""
    return NamedTuple(name_prefix, *[np.void] * num_fields)


def from_dtype(dtype: Any, _outer_shape: tuple[int, ...] = ()) -> Field:
    """A structured type gives a Struct."""
    dtype = np.dtype(dtype)
    base, shape = dtype.base, _outer_shape + dtype.shape
    if base.names:
        return Struct(*((name, from_dtype(base[name], shape)) for name in base.names))
    return Scalar((base, shape) if shape else base)


def from_column_list(
    col_names: Sequence[str], col_types: Any = None, col_blobs: Any = None, col_metadata: Any = None
) -> Field:
    """The record whose `field_names` these are."""
    columns = [
        [None] * len(col_names) if each is None else each for each in (col_types, col_blobs, col_metadata)
    ]
    assert all(len(each) == len(col_names) for each in columns), "the lists should be equally long"
    return from_columns(dict(zip(col_names, map(Scalar, *columns))))


def from_blob_list(schema: Field, values: Sequence[Any], throw_on_type_mismatch: bool = False) -> Any:
    """A copy of the schema, with a blob or an array for each leaf."""
    return schema._holding(
        [values] if isinstance(values, core.BlobReference) else values, throw_on_type_mismatch
    )


def as_record(value: Any) -> Any:
    """A dict or a list of pairs as a Struct, any other list as a Tuple, and a blob as a Scalar."""
    if isinstance(value, dict):
        return Struct(*((name, as_record(each)) for name, each in value.items()))
    if isinstance(value, list | tuple):
        is_named = all(isinstance(x, list | tuple) and len(x) == 2 and isinstance(x[0], str) for x in value)
        return as_record(dict(value)) if is_named else Tuple(*map(as_record, value))
    return value if isinstance(value, Field) else as_field(value)


def FetchRecord(blob_record: Field, ws: Any = None, throw_on_type_mismatch: bool = False) -> Any:
    """A record of the blobs' arrays."""
    arrays = list(map((ws or workspace.C.current()).fetch_blob, blob_record.field_blobs()))
    return from_blob_list(blob_record, arrays, throw_on_type_mismatch)


def FeedRecord(blob_record: Field, arrays: Any, ws: Any = None) -> None:
    """`arrays` is a record or a list."""
    blobs, values = blob_record.field_blobs(), arrays.field_blobs() if isinstance(arrays, Field) else arrays
    assert len(blobs) == len(values), f"the record has {len(blobs)} fields, but got {len(values)} arrays"
    for blob, value in zip(blobs, values):
        (workspace.FeedBlob if ws is None else ws.feed_blob)(blob, value)


def NewRecord(net: core.Net, schema: Field) -> Any:
    """A record of new blobs, named after its fields."""
    return schema._holding([net.NextScopedBlob(name or "unnamed_scalar") for name in schema.field_names()])


def ConstRecord(net: core.Net, array_record: Field) -> Any:
    """A record of new blobs, which the net fills with the arrays."""
    record = NewRecord(net, array_record)
    for blob, array in zip(record.field_blobs(), array_record.field_blobs()):
        net.Const(array, blob, array.dtype)
    return record


def InitEmptyRecord(net: core.Net, schema_or_record: Field, enforce_types: bool = False) -> Any:
    """Have the net fill a record's blobs with no rows. Unless types are enforced, an unknown one is float."""
    record = schema_or_record if schema_or_record.has_blobs() else NewRecord(net, schema_or_record)
    for blob, dtype in zip(record.field_blobs(), record.field_types()):
        kind = data_type_for_dtype(dtype) if enforce_types or dtype.base.kind not in "VO" else None
        net.ConstantFill([], blob, shape=[0, *dtype.shape], dtype=kind)
    return record


def data_type_for_dtype(dtype: Any) -> Any:
    base = np.dtype(dtype).base
    try:
        return core.DataType.STRING if base.kind in "SU" else data_type(base)  # type: ignore[attr-defined]
    except FormatError as error:
        raise TypeError(str(error)) from None


def dtype_for_core_type(core_type: int) -> Any:
    try:
        return str if numpy_type(core_type).hasobject else numpy_type(core_type).type
    except FormatError as error:
        raise TypeError(str(error)) from None


def attach_metadata_to_scalars(field: Field, metadata: Metadata) -> None:
    for leaf in field.all_scalars():
        leaf.set_metadata(metadata)


def is_schema_subset(schema: Field, original_schema: Field) -> bool:
    return set(schema.field_names()) <= set(original_schema.field_names())


def equal_schemas(
    schema: Field,
    original_schema: Field,
    check_field_names: bool = True,
    check_field_types: bool = True,
    check_field_metas: bool = False,
) -> bool:
    checks = zip(
        (check_field_names, check_field_types, check_field_metas),
        (Field.field_names, Field.field_types, Field.field_metadata),
    )
    return all(part(schema) == part(original_schema) for is_wanted, part in checks if is_wanted)


def schema_check(schema: Any, previous: Field | None = None) -> Any:
    """`as_record`, which must match `previous`."""
    record = as_record(schema)
    assert previous is None or equal_schemas(record, previous), f"expected {previous}, got {record}"
    return record
