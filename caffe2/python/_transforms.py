"""Caffe2's net transforms. Scripts reach them through `workspace`; `recaffe.runtime.optimize` does more."""

from typing import Any

from caffe2.python._handles import as_message
from recaffe.proto import NetDef, RecaffeError, load_net
from recaffe.runtime import Workspace


def ApplyTransform(transform_key: str, net: Any) -> NetDef:
    """The only one is ConvToNNPack, which names that engine on each CPU Conv, for a phone to use."""
    if transform_key != "ConvToNNPack":
        raise RecaffeError(f"there is no transform {transform_key!r}; see recaffe.runtime.optimize")
    changed = NetDef()
    changed.CopyFrom(load_net(as_message(net)))
    for op in changed.op:
        if op.type == "Conv" and not op.device_option.device_type:
            op.engine = "NNPACK"
    return changed


def ApplyTransformIfFaster(
    transform_key: str,
    net: Any,
    init_net: Any,
    *,
    warmup_runs: int = 5,
    main_runs: int = 10,
    improvement_threshold: float = 1.01,
) -> NetDef:
    """The transformed net if it is that many times as fast, and otherwise the net as it was."""

    def milliseconds(candidate: NetDef) -> float:
        workspace = Workspace()
        workspace.run_net_once(as_message(init_net))
        workspace.create_net(candidate)
        return workspace.benchmark(candidate.name, warmup_runs, main_runs, per_layer=False).ms.mean

    old, new = load_net(as_message(net)), ApplyTransform(transform_key, net)
    return new if milliseconds(old) > improvement_threshold * milliseconds(new) else old
