"""Reading and writing the named parts of a MetaNetDef."""

from collections.abc import Iterable
from typing import Any

from caffe2.proto.metanet_pb2 import MetaNetDef
from caffe2.python import core
from recaffe.proto import NetDef
from recaffe.proto.caffe2_pb2 import PlanDef

__all__ = [
    "AddBlobs",
    "AddNet",
    "AddPlan",
    "GetApplicationSpecificInfo",
    "GetBlobs",
    "GetNet",
    "GetNetOriginal",
    "GetPlan",
    "GetPlanOriginal",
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


def GetNet(meta_net_def: MetaNetDef, key: str) -> core.Net:
    net = GetNetOriginal(meta_net_def, key)
    if net is None:
        raise KeyError(f"the model has no net {key!r}, only {[entry.key for entry in meta_net_def.nets]}")
    return core.Net(net)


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


def AddNet(meta_net_def: MetaNetDef, net_name: str, net_def: NetDef) -> None:
    meta_net_def.nets.add(key=net_name, value=net_def)


def AddPlan(meta_net_def: MetaNetDef, plan_name: str, plan_def: PlanDef) -> None:
    meta_net_def.plans.add(key=plan_name, value=plan_def)
