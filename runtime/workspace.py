"""The Workspace: named blobs, and the nets that run on them."""

import weakref
from collections.abc import Container, Hashable, Mapping
from typing import Any

import numpy as np

from recaffe.operators.spec import FLOAT32, INT32, INT64
from recaffe.proto import BlobProto, DeviceOption, NetDef, NetSource, OperatorDef, WorkspaceError, load_net
from recaffe.proto.caffe2_pb2 import PlanDef
from recaffe.proto.errors import suggestion
from recaffe.proto.files import parse, parse_binary
from recaffe.runtime import host_ops  # noqa: F401 (it adds a family of operators)
from recaffe.runtime.benchmark import BenchmarkReport, benchmark
from recaffe.runtime.blob import Blob, feedable, is_on_a_gpu
from recaffe.runtime.compile.pipeline import Settings
from recaffe.runtime.compile.weight_cache import WeightCache
from recaffe.runtime.execute.plan_def import run_plan
from recaffe.runtime.execute.tracing import Traced
from recaffe.runtime.graph.devices import find_gpu
from recaffe.runtime.graph.parsing import Parser
from recaffe.runtime.graph.placement import CUDA, EnginePreferences, settings_key
from recaffe.runtime.graph.tensor import Tensor, placed
from recaffe.runtime.host_ops.serialization import assemble, blob_protos
from recaffe.runtime.net import Net, NetCode
from recaffe.runtime.store import BlobStore

# The least work, in the units of `Operator.flops`, for which a net is compiled unless an engine is named.
# A created net will run many times, so any work at all repays that.
_CREATED_WORK, _ONE_OFF_WORK = 1, 2e7
_ONE_OFF_NETS_KEPT = 4
_USUAL = (FLOAT32, INT64, INT32)  # types that can be fed with no more checks


class Workspace:
    """Holds blobs and nets.

    A child workspace sees its parent's blobs and, as in Caffe2, writes to them; with `isolated` it
    writes to copies of its own. A `device` of "cpu", "cuda" or "cuda:1" takes every net and blob,
    whatever their options say. Operators such as Save keep their files in `root_folder`.
    """

    def __init__(
        self,
        parent: "Workspace | None" = None,
        *,
        isolated: bool = False,
        device: str | None = None,
        engines: EnginePreferences | None = None,
    ) -> None:
        find_gpu(DeviceOption(), device)
        self.parent, self.isolated = parent, isolated
        self.engines: EnginePreferences = engines or (parent.engines if parent else EnginePreferences())
        self._weights: WeightCache = parent._weights if parent else WeightCache()
        self._nets: dict[str, Net] = {}
        self._one_off_nets: dict[Hashable, Net] = {}
        if parent:
            self._own(BlobStore(parent._store, isolated, device or parent.device))
        else:
            self._own(BlobStore(None, isolated, device))

    def _own(self, store: BlobStore) -> "Workspace":
        """A net can outlive its workspace. A Python operator of that net then gets a new one."""
        this, engines, self._store = weakref.ref(self), self.engines, store
        store.workspace = lambda blobs: this() or Workspace(engines=engines)._own(blobs)
        return self

    @property
    def device(self) -> str | None:
        """The device that takes every net and blob, if there is one."""
        return self._store.device

    @device.setter
    def device(self, device: str | None) -> None:
        self._store.device = device

    @property
    def root_folder(self) -> str:
        """Where operators such as Save keep their files."""
        return self._store.root_folder

    @root_folder.setter
    def root_folder(self, folder: str) -> None:
        self._store.root_folder = folder

    @property
    def version(self) -> int:
        """Grows whenever a blob is added or removed, here or in a parent."""
        return self._store.changes + (self.parent.version if self.parent else 0)

    def child(self, tensors: Mapping[str, Tensor]) -> "Workspace":
        """An isolated child that starts with these blobs of its own."""
        child = Workspace(self, isolated=True)
        for name, tensor in tensors.items():
            child.create_blob(name).write(tensor)
        return child

    def blobs(self) -> list[str]:
        """The names of all blobs that can be fetched, newest first."""
        return self._store.names()

    def local_blobs(self) -> list[str]:
        """The names of its own blobs, without its parent's."""
        return list(reversed(self._store.own))

    def find_blob(self, name: str) -> Blob | None:
        """The blob of this name, here or in a parent, or None."""
        return self._store.find(name)

    def has_blob(self, name: str) -> bool:
        """Whether it or a parent has this blob, written or not."""
        return self.find_blob(name) is not None

    def blob(self, name: str) -> Blob:
        """`find_blob` for one that must exist."""
        blob = self.find_blob(name)
        if blob is None:
            raise WorkspaceError(f"there is no blob {name!r}{suggestion(name, self.blobs())}")
        return blob

    def create_blob(self, name: str) -> Blob:
        """The blob that a write to `name` goes to. One that exists keeps its value."""
        return self._store.create(name)

    def remove_blob(self, name: str) -> bool:
        """Drop a blob of its own, and say whether it had one."""
        return self._store.remove(name)

    def feed_blob(self, name: str, value: Any, device_option: DeviceOption | bytes | None = None) -> None:
        """Store a copy of an array, a string or a TensorProto.

        Without a device option, an array that is on a GPU stays on it.
        """
        blob = self._store.own.get(name)
        if (
            blob
            and type(value) is np.ndarray
            and value.dtype in _USUAL
            and not (device_option or self._store.device)
        ):
            blob.copy_in(value)
            return
        if isinstance(device_option, bytes):
            device_option = parse(DeviceOption, device_option, "the device option")
        if device_option is None and is_on_a_gpu(value):
            device_option = DeviceOption(device_type=CUDA, device_id=value.__dlpack_device__()[1])
        gpu = find_gpu(device_option or DeviceOption(), self.device) if device_option or self.device else None
        array = feedable(name, value, gpu)
        self.create_blob(name).feed(array)

    def fetch_blob(self, name: str) -> Any:
        """A copy of a blob's array, or a string's bytes."""
        return (self._store.own.get(name) or self.blob(name)).fetch()

    def fetch_dlpack(self, name: str) -> Any:
        """A copy of a blob on the device where it lives, for `torch.from_dlpack` and the like."""
        tensor = self.blob(name).read()
        return tensor.gpu.copy(tensor.storage) if tensor.gpu else self.fetch_blob(name)

    def serialize_blob(self, name: str, saved_name: str | None = None) -> bytes:
        """A blob as a BlobProto, in which it is called `saved_name` if that is given."""
        (whole,) = blob_protos(name if saved_name is None else saved_name, self.blob(name).read())
        return whole.SerializeToString()

    def deserialize_blob(self, name: str, data: bytes) -> None:
        """A tensor goes to the device that it was serialized from."""
        saved = parse_binary(BlobProto, data, "the serialized blob")
        tensor = placed(assemble([saved]), find_gpu(saved.tensor.device_detail, self.device))
        self.create_blob(name).write(tensor)

    def blob_device(self, name: str) -> str:
        """Where a blob lives: "cpu", or the name of a GPU."""
        gpu = self.blob(name).read().gpu
        return gpu.name if gpu else "cpu"

    def nets(self) -> list[str]:
        """The names of the created nets."""
        return list(self._nets)

    def net(self, name: str) -> Net:
        """A created net."""
        if name not in self._nets:
            raise WorkspaceError(
                f"there is no net {name!r}{suggestion(name, self._nets) or '; create it first'}"
            )
        return self._nets[name]

    def create_net(self, net: NetSource, overwrite: bool = False) -> Net:
        """Check a net and keep it under its name. Its inputs may be fed later."""
        definition = load_net(net)
        if definition.name in self._nets and not overwrite:
            raise WorkspaceError(
                f"there is already a net {definition.name!r}; pass overwrite=True to replace it"
            )
        created = self._nets[definition.name] = self._instantiate(definition, _CREATED_WORK)
        return created

    def delete_net(self, name: str) -> None:
        """Drop a created net, if there is one of this name. Its blobs stay."""
        self._nets.pop(name, None)

    def run_net(self, name: str, num_iter: int = 1) -> None:
        """Run a created net. A run that fails changes no blob since its last commit point."""
        net = self._nets.get(name) or self.net(name)
        while num_iter > 0:
            net.run()
            num_iter -= 1

    def run_net_once(self, net: NetSource) -> None:
        """Run a net without keeping it under its name."""
        definition = load_net(net)
        # Scripts often do this for each image, so recent nets are kept. A net with fills is not: it may be
        # huge, and a seeded fill starts again each time.
        if any(op.type.endswith("Fill") for op in definition.op):
            self._instantiate(definition, _ONE_OFF_WORK).run()
            return
        key = definition.SerializeToString(), settings_key(self.engines)
        once = self._one_off_nets.pop(key, None) or self._instantiate(definition, _ONE_OFF_WORK)
        if all(node.is_pure for node in once.graph.nodes):
            self._one_off_nets[key] = once
            for old in list(self._one_off_nets)[:-_ONE_OFF_NETS_KEPT]:
                self._one_off_nets.pop(old, None)  # another thread may have dropped it
        once.run()

    def run_operator_once(self, operator: OperatorDef | bytes) -> None:
        """Run one operator, as a net of its own."""
        definition = parse(OperatorDef, operator, "the operator") if isinstance(operator, bytes) else operator
        net = NetDef(name=definition.name, external_output=definition.output)
        net.op.add().CopyFrom(definition)  # `op=` would parse it, and fail on deep nesting in its own words
        self.run_net_once(net)

    def run_plan(self, plan: PlanDef | bytes) -> None:
        """Run a plan's steps. The nets that they name are created first, and stay in the workspace."""
        definition = parse(PlanDef, plan, "the plan") if isinstance(plan, bytes) else plan
        run_plan(definition, self)

    def benchmark(
        self, name: str, warmup_runs: int = 10, main_runs: int = 100, per_layer: bool = True
    ) -> BenchmarkReport:
        """Time a created net as a whole and, with `per_layer`, step by step."""
        return benchmark(self.net(name), warmup_runs, main_runs, per_layer)

    def benchmark_net(
        self, name: str, warmup_runs: int, main_runs: int, run_individual: bool = False
    ) -> list[float]:
        """Caffe2's benchmark: prints its lines, and gives the net's milliseconds and then each operator's."""
        report = self.benchmark(name, warmup_runs, main_runs, run_individual)
        print(report.caffe2_text(), flush=True)
        return report.caffe2_times()

    def reset(self) -> None:
        """Drop all blobs and nets."""
        self._nets, self._one_off_nets = {}, {}
        self._store.clear()

    def _instantiate(self, definition: NetDef, least_work: float) -> Net:
        return Net(self._compile(definition, least_work), self._store)

    def _compile(
        self, definition: NetDef, least_work: float = _CREATED_WORK, inputs: Container[str] | None = None
    ) -> NetCode:
        return NetCode(
            definition, Parser(self.engines, self.device), Settings(self._weights, least_work, inputs)
        )

    def _traced(self, definition: NetDef) -> list[Traced]:
        """Run a net as a created one would, and give all that its operators read and wrote."""
        trace: list[Traced] = []
        Net(self._compile(definition), self._store, trace=trace).run()
        return trace

    def _share(self, code: NetCode, defers: bool = True) -> Net:
        """Create a net from what has been compiled for another."""
        created = self._nets[code.name] = Net(code, self._store, defers)
        return created
