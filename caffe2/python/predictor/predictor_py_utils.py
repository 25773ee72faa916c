"""Reading and writing the named parts of a MetaNetDef."""

from collections.abc import Iterable
from typing import Any

from caffe2.proto.metanet_pb2 import MetaNetDef
from caffe2.python import core
from caffe2.python._handles import as_message
from recaffe.proto import Argument, NetDef
from recaffe.proto.caffe2_pb2 import PlanDef

__all__ = [
    "AddBlobs",
    "AddNet",
    "AddPlan",
    "GetApplicationSpecificInfo",
    "GetApplicationSpecificInfoDict",
    "GetArgumentByName",
    "GetBlobs",
    "GetBlobsByTypePrefix",
    "GetBlobsOrder",
    "GetNet",
    "GetNetOriginal",
    "GetPlan",
    "GetPlanOriginal",
    "ReplaceBlobs",
    "SetBlobsOrder",
    "SetPreLoadBlobs",
    "SetRequestOnlyEmbeddings",
    "get_comp_name",
]


def get_comp_name(string: str, name: str) -> str:
    """The key of a part, for a model that may have a name."""
    return f"{string}_{name}" if name else string


def _find(entries: Iterable[Any], key: str) -> Any:
    return next((entry.value for entry in entries if entry.key == key), None)


def GetBlobs(meta_net_def: MetaNetDef, key: str) -> Any:
    """The list of blob names called `key`, or an empty one."""
    return _find(meta_net_def.blobs, key) or []


def GetNetOriginal(meta_net_def: MetaNetDef, key: str) -> Any:
    """The NetDef, or None."""
    return _find(meta_net_def.nets, key)


class _StoredNet(core.Net):
    """A Net around a stored NetDef. Caffe2 gave the message itself, so it has its fields and methods too."""

    def __init__(self, definition: NetDef) -> None:
        name = definition.name
        super().__init__(definition, inplace=True)
        definition.name = name

    def __getattr__(self, name: str) -> Any:
        is_own = not name.startswith("_") and hasattr(self._net, name)
        return getattr(self.Proto(), name) if is_own else super().__getattr__(name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in NetDef.DESCRIPTOR.fields_by_name:
            setattr(self._net, name, value)
        else:
            super().__setattr__(name, value)


def GetNet(meta_net_def: MetaNetDef, key: str) -> core.Net:
    net = GetNetOriginal(meta_net_def, key)
    if net is None:
        raise KeyError(f"the model has no net {key!r}, only {[entry.key for entry in meta_net_def.nets]}")
    return _StoredNet(net)


def GetPlan(meta_net_def: MetaNetDef, key: str) -> Any:
    """The PlanDef, or None."""
    return _find(meta_net_def.plans, key)


GetPlanOriginal = GetPlan


def GetApplicationSpecificInfo(meta_net_def: MetaNetDef, key: str) -> Any:
    return _find(meta_net_def.applicationSpecificInfo, key)


def AddBlobs(meta_net_def: MetaNetDef, blob_name: str, blob_def: Iterable[Any]) -> None:
    """Add to the list called `blob_name`, which is made if need be."""
    if _find(meta_net_def.blobs, blob_name) is None:
        meta_net_def.blobs.add(key=blob_name)
    _find(meta_net_def.blobs, blob_name).extend(map(str, blob_def))


def ReplaceBlobs(meta_net_def: MetaNetDef, blob_name: str, blob_def: Iterable[Any]) -> None:
    blobs = _find(meta_net_def.blobs, blob_name)
    assert blobs is not None, f"the model has no list of blobs called {blob_name!r}"
    blobs[:] = list(map(str, blob_def))


def GetBlobsByTypePrefix(meta_net_def: MetaNetDef, blob_type_prefix: str) -> list[str]:
    lists = (entry.value for entry in meta_net_def.blobs if entry.key.startswith(blob_type_prefix))
    return list(dict.fromkeys(name for names in lists for name in names))


def GetApplicationSpecificInfoDict(meta_net_def: MetaNetDef) -> dict[str, str]:
    return {entry.key: entry.value for entry in reversed(meta_net_def.applicationSpecificInfo)}


def GetArgumentByName(net_def: NetDef, arg_name: str) -> Argument | None:
    return next((argument for argument in net_def.arg if argument.name == arg_name), None)


def GetBlobsOrder(meta_net_def: MetaNetDef) -> Any:
    return meta_net_def.blobsOrder


def SetBlobsOrder(meta_net_def: MetaNetDef, blobs_order: Iterable[Any]) -> None:
    """As in Caffe2, this and the two below add to what is there."""
    meta_net_def.blobsOrder.extend(map(str, blobs_order))


def SetPreLoadBlobs(meta_net_def: MetaNetDef, pre_load_blobs: Iterable[Any]) -> None:
    meta_net_def.preLoadBlobs.extend(map(str, pre_load_blobs))


def SetRequestOnlyEmbeddings(meta_net_def: MetaNetDef, request_only_embeddings: Iterable[Any]) -> None:
    meta_net_def.requestOnlyEmbeddings.extend(map(str, request_only_embeddings))


def AddNet(meta_net_def: MetaNetDef, net_name: str, net_def: NetDef) -> None:
    meta_net_def.nets.add(key=net_name, value=as_message(net_def))


def AddPlan(meta_net_def: MetaNetDef, plan_name: str, plan_def: PlanDef) -> None:
    meta_net_def.plans.add(key=plan_name, value=plan_def)
