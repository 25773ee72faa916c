"""Indexes, which number the keys that they meet, and maps between integers."""

import threading
from collections.abc import Mapping
from typing import Any, ClassVar, Self

import numpy as np

from recaffe.operators import Array, Spec, operator, require
from recaffe.operators.arguments import element_type
from recaffe.operators.checks import require_positive, require_size
from recaffe.operators.registry import table_row
from recaffe.operators.spec import INT32, INT64, DType
from recaffe.operators.tensor.strings import STRING, checked_strings
from recaffe.proto import BlobProto, FormatError, TensorProto, from_tensor_proto, to_tensor_proto
from recaffe.proto.caffe2_pb2 import TensorProtos
from recaffe.proto.files import parse_binary
from recaffe.runtime.graph.host import HostCall, HostOperator, Resource, SharedOperator
from recaffe.runtime.graph.tensor import Tensor


def _saved(array: Array) -> TensorProto:
    proto = to_tensor_proto(array)
    proto.segment.begin, proto.segment.end = 0, array.size
    return proto


class Index(Resource):
    """Keys are numbered from 1, in the order in which they came. 0 stands for any that it does not have."""

    description, saved_type = "an index", "std::unique_ptr<caffe2::IndexBase>"

    def __init__(self, dtype: DType, max_elements: int, is_frozen: bool = False) -> None:
        self.dtype, self.max_elements, self.is_frozen = dtype, max_elements, is_frozen
        self.ids: dict[Any, int] = {}
        self._lock = threading.Lock()

    def get(self, keys: Array) -> Array:
        listed = self._listed(keys)
        with self._lock:
            new = [] if self.is_frozen else [key for key in dict.fromkeys(listed) if key not in self.ids]
            size = len(self.ids) + len(new) + 1
            require(not new or size <= self.max_elements, self._too_many(size))
            self.ids.update(zip(new, range(size - len(new), size)))
            return np.array([self.ids.get(key, 0) for key in listed], INT64).reshape(keys.shape)

    def load(self, keys: Array) -> None:
        ids = {key: number for number, key in enumerate(self._listed(keys), 1)}
        require(len(ids) == keys.size, f"only {len(ids)} of the {keys.size} keys are different")
        require(len(ids) <= self.max_elements, self._too_many(len(ids)))
        with self._lock:
            self.ids = ids

    def keys(self) -> Array:
        with self._lock:
            return np.array(list(self.ids), self.dtype)

    def to_proto(self) -> BlobProto:
        return BlobProto(tensor=_saved(self.keys()), content=b"%d %d" % (self.max_elements, self.is_frozen))

    @classmethod
    def from_proto(cls, saved: BlobProto) -> Self:
        keys, settings = from_tensor_proto(saved.tensor), saved.content.split()
        if len(settings) != 2 or not all(map(bytes.isdigit, settings)):
            raise FormatError(f"blob {saved.name!r} is a damaged index")
        index = cls(keys.dtype, int(settings[0]), bool(int(settings[1])))
        index.load(keys)
        return index

    def _listed(self, keys: Array) -> list[Any]:
        wanted = "strings" if self.dtype == STRING else self.dtype
        require(keys.dtype == self.dtype, f"the index's keys are {wanted}, got {Spec.of(keys)}")
        return checked_strings(keys) if self.dtype == STRING else list(keys.ravel().tolist())

    def _too_many(self, size: int) -> str:
        return f"the index would have {size} elements, and max_elements is {self.max_elements}"


class IndexCreate(HostOperator):
    dtype: ClassVar[DType]

    max_elements: int = 2**31 - 1

    def perform(self, call: HostCall) -> Mapping[str, Tensor]:
        require_positive("max_elements", self.max_elements)
        return call.results(Index(self.dtype, self.max_elements))


for _name, _noun, _dtype in (("Int", "int32", INT32), ("Long", "int64", INT64), ("String", "string", STRING)):
    _doc = f"An empty index of {_noun} keys, which it will number from 1 up to `max_elements`."
    operator("-> index")(table_row(f"{_name}IndexCreate", IndexCreate, _doc, dtype=_dtype))


@operator("index:any keys:any -> ids")
class IndexGet(SharedOperator):
    """Each key's number. A new key gets the next, or 0 if the index is frozen."""

    def infer(self, index: Spec, keys: Spec) -> Spec:
        return Spec(keys.shape, INT64)

    def perform(self, call: HostCall) -> Mapping[str, Tensor]:
        return call.results(call.held(Index).get(call.inputs[1].array))


@operator("index:any -> same")
class IndexFreeze(SharedOperator):
    """Keep an index from taking in new keys."""

    def perform(self, call: HostCall) -> Mapping[str, Tensor]:
        call.held(Index).is_frozen = True
        return call.results(call.held(Index))


@operator("index:any keys:any -> same")
class IndexLoad(SharedOperator):
    """Replace an index's keys. `skip_first_entry` is for a list that starts with a placeholder for 0."""

    skip_first_entry: bool = False

    def perform(self, call: HostCall) -> Mapping[str, Tensor]:
        call.held(Index).load(call.inputs[1].array.ravel()[self.skip_first_entry :])
        return call.results(call.held(Index))


@operator("index:any -> keys")
class IndexStore(HostOperator):
    """An index's keys, in the order of their numbers."""

    def perform(self, call: HostCall) -> Mapping[str, Tensor]:
        return call.results(call.held(Index).keys())


@operator("index:any -> size")
class IndexSize(HostOperator):
    """How many numbers an index gives out, counting 0."""

    def infer(self, index: Spec) -> Spec:
        return Spec((), INT64)

    def perform(self, call: HostCall) -> Mapping[str, Tensor]:
        return call.results(np.int64(len(call.held(Index).ids) + 1))


class Map(Resource):
    """It never changes. There is a subclass for each pair of types, as each is saved under its own name."""

    description = "a map"

    def __init__(self, keys: Array, values: Array) -> None:
        self.keys, first = np.unique(keys, return_index=True)
        self.values = values.take(first)

    @staticmethod
    def of(keys: Array, values: Array) -> "Map":
        types = keys.dtype, values.dtype
        require(types in _MAPS, f"a map's keys and values are int32 or int64, got {types[0]} and {types[1]}")
        require_size(keys.size, values=Spec.of(values))
        return _MAPS[types](keys, values)

    def to_proto(self) -> BlobProto:
        both = TensorProtos(protos=[_saved(self.keys), _saved(self.values)])
        return BlobProto(content=both.SerializeToString())

    @classmethod
    def from_proto(cls, saved: BlobProto) -> Any:
        both = parse_binary(TensorProtos, saved.content, f"blob {saved.name!r}").protos
        if len(both) != 2:
            raise FormatError(f"blob {saved.name!r} is a damaged map")
        return Map.of(*map(from_tensor_proto, both))


_MAPS: dict[tuple[DType, DType], type[Map]] = {
    (key, value): type("Map", (Map,), {"saved_type": f"(std::unordered_map<{key}_t, {value}_t>)"})
    for key in (INT32, INT64)
    for value in (INT32, INT64)
}


@operator("-> map")
class CreateMap(HostOperator):
    """An empty map. Its keys and its values are each int32 or int64."""

    key_dtype: int = TensorProto.INT32
    value_dtype: int = TensorProto.INT32

    def perform(self, call: HostCall) -> Mapping[str, Tensor]:
        empty = (np.empty(0, element_type(number)) for number in (self.key_dtype, self.value_dtype))
        return call.results(Map.of(*empty))


@operator("keys:int values:int -> map")
class KeyValueToMap(HostOperator):
    """A map from each key to its value. Of a repeated key, the first counts."""

    def perform(self, call: HostCall) -> Mapping[str, Tensor]:
        return call.results(Map.of(*call.arrays))


@operator("map:any -> keys values")
class MapToKeyValue(HostOperator):
    """A map's keys, in rising order, and their values."""

    def perform(self, call: HostCall) -> Mapping[str, Tensor]:
        found = call.held(Map)
        return call.results(found.keys, found.values)
