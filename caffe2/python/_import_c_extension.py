"""`workspace.C`: the functions of Caffe2's extension module, which act on the current workspace.

They take serialized messages, as Caffe2's did, and messages too.
"""

import threading
from collections.abc import Mapping, Sequence
from typing import Any

from caffe2.python._databases import DB as DB
from caffe2.python._databases import Cursor as Cursor
from caffe2.python._databases import Mode as Mode
from caffe2.python._databases import Transaction as Transaction
from caffe2.python._handles import ENGINES, NAMED
from caffe2.python._handles import Blob as Blob
from caffe2.python._handles import Net as Net
from caffe2.python._handles import TensorCPU as TensorCPU
from caffe2.python._handles import Workspace as Workspace
from caffe2.python._schema import OpSchema as OpSchema
from recaffe import runtime
from recaffe.operators import OPERATORS
from recaffe.proto import WorkspaceError, load_net
from recaffe.proto.databases import DB_TYPES
from recaffe.proto.files import FilePath
from recaffe.runtime.graph.devices import gpu_count
from recaffe.runtime.graph.placement import EnginesByDevice

has_hip_support = has_mkldnn = use_mkldnn = has_fbgemm = use_rocm = use_trt = is_asan = False


def current() -> Workspace:
    return NAMED.workspaces[NAMED.current]


def _text(name: str | bytes) -> str:
    if not isinstance(name, str | bytes):
        raise TypeError(f"a name should be a string, got {type(name).__name__}")
    return name if isinstance(name, str) else name.decode()


def current_workspace() -> str:
    return NAMED.current


def workspaces() -> list[str]:
    return list(NAMED.workspaces)


def switch_workspace(name: str | bytes, create_if_missing: bool | None = None) -> None:
    if _text(name) not in NAMED.workspaces:
        if not create_if_missing:
            raise WorkspaceError(
                f"there is no workspace {_text(name)!r}; pass create_if_missing=True to make it"
            )
        NAMED.workspaces[_text(name)] = Workspace()
    NAMED.current = _text(name)


def reset_workspace(root_folder: str | None = None) -> bool:
    current().inner.reset()
    current().inner.root_folder = root_folder or "."
    return True


def root_folder() -> str:
    return current().inner.root_folder


def global_init(args: Sequence[str]) -> None:
    """Caffe2's flags set up logging and memory pools, and none of them applies here."""


def blobs() -> list[str]:
    return current().inner.blobs()


def local_blobs() -> list[str]:
    return current().inner.local_blobs()


def has_blob(name: str | bytes) -> bool:
    return current().has_blob(_text(name))


def create_blob(name: str | bytes) -> bool:
    current().create_blob(_text(name))
    return True


def reset_blob(name: str | bytes) -> None:
    current().inner.blob(_text(name)).clear()


def feed_blob(name: str | bytes, arg: Any, device_option: Any = None) -> bool:
    return current().feed_blob(_text(name), arg, device_option)


def fetch_blob(name: str | bytes) -> Any:
    return current().fetch_blob(_text(name))


def get_blob_size_bytes(name: str | bytes) -> int:
    return current().inner.blob(_text(name)).spec().nbytes


def serialize_blob(name: str | bytes) -> bytes:
    return current().inner.serialize_blob(_text(name))


def deserialize_blob(name: str | bytes, data: bytes) -> None:
    current().inner.deserialize_blob(_text(name), data)


def create_db(db_type: str, source: FilePath, mode: Mode) -> DB:
    return DB(db_type, source, mode)


def registered_dbs() -> list[str]:
    return list(DB_TYPES)


def nets() -> list[str]:
    return current().inner.nets()


def create_net(net_def: Any, overwrite: bool = False) -> bool:
    net = load_net(net_def)
    if not net.HasField("name"):
        raise WorkspaceError("a net needs a name to be created; set net.name, or run it once instead")
    current().inner.create_net(net, overwrite)
    return True


def delete_net(name: str | bytes) -> None:
    current().inner.delete_net(_text(name))


def run_net(name: str | bytes, num_iter: int = 1, allow_fail: bool = False) -> bool:
    """As in Caffe2, an operator's exception is raised whatever `allow_fail` says."""
    current().inner.run_net(_text(name), num_iter)
    return True


def run_net_once(net_def: Any) -> bool:
    current().inner.run_net_once(net_def)
    return True


def run_operator_once(op_def: Any) -> bool:
    current().inner.run_operator_once(op_def)
    return True


def run_plan(plan_def: Any) -> bool:
    current().inner.run_plan(plan_def)
    return True


class BackgroundPlan:
    """A plan that runs on a thread of its own. `error` is what stopped it, if anything did."""

    def __init__(self, plan_def: Any) -> None:
        self.error: Exception | None = None
        self._thread = threading.Thread(target=self._run, args=(current().inner, plan_def))
        self._thread.start()

    def _run(self, workspace: runtime.Workspace, plan_def: Any) -> None:
        try:
            workspace.run_plan(plan_def)
        except Exception as error:
            self.error = error

    def is_done(self) -> bool:
        return not self._thread.is_alive()

    def is_succeeded(self) -> bool:
        """Wait for the plan, and say whether it ran to its end."""
        self._thread.join()
        return self.error is None


def run_plan_in_background(plan_def: Any) -> BackgroundPlan:
    return BackgroundPlan(plan_def)


def benchmark_net(name: str | bytes, warmup_runs: int, main_runs: int, run_individual: bool) -> list[float]:
    if min(warmup_runs, main_runs) < 0:
        raise TypeError(f"run counts cannot be negative, got {warmup_runs} and {main_runs}")
    return current().inner.benchmark_net(_text(name), warmup_runs, main_runs, run_individual)


def benchmark_net_once(name: str | bytes) -> float:
    return current().inner.benchmark(_text(name), 0, 1, per_layer=False).ms.mean


def registered_operators() -> list[str]:
    return sorted(OPERATORS)


def num_cuda_devices() -> int:
    return gpu_count()


def __getattr__(name: str) -> bool:
    """Looking for a GPU imports its libraries, so that waits until a script asks."""
    if name not in ("has_gpu_support", "has_cuda_support"):
        raise AttributeError(f"{name!r} is not part of recaffe's Caffe2 API")
    return gpu_count() > 0


def set_global_engine_pref(preferences: EnginesByDevice) -> None:
    ENGINES.set_global(preferences)


def set_per_op_engine_pref(preferences: Mapping[int, Mapping[str, Sequence[str]]]) -> None:
    ENGINES.set_per_operator(preferences)


def set_op_engine_pref(op_type: str, preferences: EnginesByDevice) -> None:
    ENGINES.set_for(op_type, preferences)


def set_engine_pref(per_op: Mapping[int, Mapping[str, Sequence[str]]], preferences: EnginesByDevice) -> None:
    set_per_op_engine_pref(per_op)
    set_global_engine_pref(preferences)


class Predictor(runtime.Predictor):
    """A Predictor that can read the current workspace's blobs."""

    def __init__(
        self, init_net: Any, predict_net: Any, *, device: str | None = None, allow_files: bool = False
    ) -> None:
        super().__init__(init_net, predict_net, current().inner, device=device, allow_files=allow_files)

    def _accepts(self, name: str) -> bool:
        """Caffe2 takes any blob that exists, whether the net reads it or not."""
        return super()._accepts(name) or self.workspace.has_blob(name)
