"""The input and output records that a `core.Net` may declare."""

from collections.abc import Mapping
from typing import Any

from caffe2.python._fields import FIELD_SEPARATOR, Field, List, ListWithEvicted, Scalar, Struct
from caffe2.python._references import BlobReference, ScopedName
from caffe2.python._ssa import get_ssa


class WithRecords:
    """Its methods' `self` is a Net."""

    _input_record: Field | None = None
    _output_record: Field | None = None

    def input_record(self) -> Any:
        return self._input_record

    def output_record(self) -> Any:
        return self._output_record

    def set_input_record(self: Any, input_record: Field) -> Any:
        """A record with no blobs gets new ones."""
        assert self._input_record is None, f"net {self.Name()!r} has an input record already"
        if not input_record.has_blobs():
            names = (
                ScopedName(f"{self.Name()}/{name or 'unnamed_scalar'}") for name in input_record.field_names()
            )
            input_record = input_record._holding([self.NextBlob(name) for name in names])
        self.AddExternalInput(*{x: None for x in input_record.field_blobs() if not self.is_external_input(x)})
        self._input_record = input_record
        return input_record

    def set_output_record(self: Any, record: Field) -> None:
        for blob in record.field_blobs():
            if str(blob) not in self.Proto().external_output:
                self.AddExternalOutput(blob)
        self._output_record = record

    def AppendOutputRecordField(self: Any, field_name: str, record: Field) -> None:
        assert self._output_record is not None, f"net {self.Name()!r} has no output record yet"
        self.set_output_record(self._output_record + Struct((field_name, record)))

    def recover_input_record_by_prefix(self: Any, prefix: str) -> None:
        """From the external inputs whose names are `prefix` and a field's."""
        if record := _by_prefix(self.external_inputs, prefix):
            self.set_input_record(record)

    def recover_output_record_by_prefix(self: Any, prefix: str) -> None:
        if record := _by_prefix(self.external_outputs, prefix):
            self.set_output_record(record)

    def _take_records(self, source: "WithRecords", names: Mapping[str, str]) -> None:
        """Those of the net that this is a clone of."""

        def renamed(record: Field | None) -> Field | None:
            if record is None:
                return None
            return record._holding([BlobReference(names.get(str(x), x), self) for x in record.field_blobs()])

        self._input_record, self._output_record = (
            renamed(source._input_record),
            renamed(source._output_record),
        )


def _by_prefix(blobs: list[BlobReference], prefix: str) -> Any:
    chosen = {str(blob).removeprefix(prefix): blob for blob in blobs if str(blob).startswith(prefix)}
    return from_columns({name: Scalar(blob=blob) for name, blob in chosen.items()})


def from_columns(leaves: Mapping[str, Field]) -> Field:
    """The record whose leaves have these paths."""
    if "" in leaves:
        assert len(leaves) == 1, "a field cannot both be a leaf and have fields"
        return leaves[""]
    groups: dict[str, dict[str, Field]] = {}
    for path, leaf in leaves.items():
        name, _, rest = path.partition(FIELD_SEPARATOR)
        groups.setdefault(name, {})[rest] = leaf
    children = {name: from_columns(group) for name, group in groups.items()}
    if children.keys() == {"lengths", "values"}:
        return List(children["values"], children["lengths"])
    if children.keys() == {"lengths", "values", "_evicted_values"}:
        return ListWithEvicted(children["values"], children["lengths"], children["_evicted_values"])
    return Struct(*children.items())


def clone_and_bind_net(
    net: Any,
    name: str,
    prefix: str,
    blob_remap: Mapping[Any, Any] | None = None,
    inputs: Field | None = None,
    keep_schema: bool = True,
) -> tuple[Any, dict[str, str]]:
    """A copy that reads `inputs` for its input record and writes blobs with `prefix`, and the new names."""
    names = {str(old): str(new) for old, new in (blob_remap or {}).items()}
    if inputs is not None:
        own, given = net.input_record(), dict(zip(inputs.field_names(), inputs.field_blobs()))
        assert own is not None, f"net {net.Name()!r} has no input record"
        lacking = sorted(set(own.field_names()) - set(given))
        assert not lacking, f"net {net.Name()!r} needs the fields {lacking}"
        names |= {str(blob): str(given[field]) for field, blob in zip(own.field_names(), own.field_blobs())}
    for reads, writes in get_ssa(net.Proto())[0]:
        for blob, version in (*reads, *writes):
            names.setdefault(blob, prefix + blob if version else blob)
    return net.Clone(name, names, keep_schema=keep_schema), names
