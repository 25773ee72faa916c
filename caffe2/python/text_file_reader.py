"""A reader for files of tab-separated values."""

import os
from typing import Any

from caffe2.python import core
from caffe2.python._references import as_list
from caffe2.python.dataio import Reader
from caffe2.python.schema import Scalar, Struct, data_type_for_dtype

__all__ = ["TextFileReader"]


class TextFileReader(Reader):
    """`schema` has a Scalar for each column."""

    def __init__(
        self, init_net: core.Net, filename: Any, schema: Struct, num_passes: int = 1, batch_size: int = 1
    ) -> None:
        is_flat = isinstance(schema, Struct) and all(isinstance(x, Scalar) for _, x in schema.get_children())
        assert is_flat, "the schema should be a Struct of Scalars"
        super().__init__(schema)
        self._batch_size, types = batch_size, [int(data_type_for_dtype(x)) for x in schema.field_types()]
        self._reader = init_net.CreateTextFileReader(
            [], filename=os.fspath(filename), num_passes=num_passes, field_types=types
        )

    def read(self, net: core.Net) -> tuple[Any, Any]:
        fields = as_list(
            net.TextFileReaderRead(self._reader, len(self.schema()), batch_size=self._batch_size)
        )
        return net.IsEmpty(fields[0]), fields
