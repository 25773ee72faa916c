"""A key-value store in a folder that processes share."""

import hashlib
import os
from collections.abc import Mapping, Sequence
from contextlib import closing
from pathlib import Path

import numpy as np

from recaffe.operators import operator, require
from recaffe.proto import BlobProto
from recaffe.proto.atomic_write import AtomicFile, file_errors
from recaffe.proto.files import parse_binary
from recaffe.runtime.graph.host import HostCall, HostOperator, Resource
from recaffe.runtime.graph.tensor import Tensor
from recaffe.runtime.graph.waiting import poll
from recaffe.runtime.host_ops.serialization import assemble, blob_protos

_TIMEOUT = 30  # seconds, as in Caffe2


class FileStore(Resource):
    description = "a store from FileStoreHandlerCreate"

    def __init__(self, folder: str, prefix: str) -> None:
        self._folder, self._prefix = Path(folder).absolute(), prefix

    def file(self, key: str) -> Path:
        return self._folder / hashlib.sha256(f"{self._prefix}/{key}".encode()).hexdigest()

    def wait(self, keys: Sequence[str]) -> None:
        is_set = poll(lambda: all(self.file(key).exists() for key in keys), _TIMEOUT)
        require(is_set, f"nothing set all of {list(keys)} in {self._folder} within {_TIMEOUT} seconds")


class OnStore(HostOperator):
    @property
    def touches_files(self) -> bool:
        return True


@operator("-> store")
class FileStoreHandlerCreate(OnStore):
    """The store in the folder `path`. Runs with different prefixes can share a folder."""

    path: str = ""
    prefix: str = ""

    def perform(self, call: HostCall) -> Mapping[str, Tensor]:
        require(os.path.isdir(self.path), f"`path` should be a folder that exists, got {self.path!r}")
        return call.results(FileStore(self.path, self.prefix))


@operator("store x ->")
class StoreSet(OnStore):
    """Store x under `blob_name`, or under its own name."""

    blob_name: str = ""

    def perform(self, call: HostCall) -> Mapping[str, Tensor]:
        key = self.blob_name or call.origin.inputs[1]
        path, (message,) = call.held(FileStore).file(key), blob_protos(key, call.inputs[1])
        with file_errors("write", path), closing(AtomicFile(path)) as pending:
            pending.file.write(message.SerializeToString())
            pending.publish()
        return {}


@operator("store -> x")
class StoreGet(OnStore):
    """Wait for the key `blob_name`, or for the output's name, and give its value."""

    blob_name: str = ""

    def perform(self, call: HostCall) -> Mapping[str, Tensor]:
        store, key = call.held(FileStore), self.blob_name or call.origin.outputs[0]
        store.wait([key])
        with file_errors("read", store.file(key)):
            data = store.file(key).read_bytes()
        return call.results(assemble([parse_binary(BlobProto, data, f"the value of {key!r}")]))


@operator("store names? ->")
class StoreWait(OnStore):
    """Wait for the keys in `blob_names`, and those in a tensor of strings."""

    blob_names: tuple[str, ...] = ()

    def perform(self, call: HostCall) -> Mapping[str, Tensor]:
        names = [name for x in call.arrays[1:] for name in x.flat]
        require(all(isinstance(name, bytes) for name in names), "names should be strings")
        call.held(FileStore).wait([*self.blob_names, *(name.decode() for name in names)])
        return {}


@operator("store -> total")
class StoreAdd(OnStore):
    """Add `add_value` to the counter `blob_name`, which starts at 0."""

    blob_name: str = ""
    add_value: int = 1

    def perform(self, call: HostCall) -> Mapping[str, Tensor]:
        path = call.held(FileStore).file(self.blob_name).with_suffix(".counter")
        # Appending is atomic, so the file is a list of what was added.
        with file_errors("write", path), open(path, "ab", buffering=0) as file:
            file.write(np.array(self.add_value, "<i8").tobytes())
            return call.results(np.fromfile(path, "<i8", file.tell() // 8).sum(keepdims=True))
