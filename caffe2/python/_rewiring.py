"""Rerouting a net's blobs, and cutting out a part. Scripts reach these through `core`."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from caffe2.python._references import BlobReference
from caffe2.python._ssa import get_op_ids_in_path, get_ssa
from caffe2.python._sub_nets import rename_within
from recaffe.proto import NetDef, OperatorDef

Remapper = Callable[[OperatorDef, str, Mapping[str, str]], None]


def control_op_remap(op: OperatorDef, prefix: str, blob_remap: Mapping[str, str]) -> None:
    """What `Net.Clone` does inside an operator for which `remap_funcs` has nothing."""
    rename_within(op, blob_remap)


recurrent_network_op_remap = control_op_remap


def reroute(net: NetDef, name: str, producer: OperatorDef, readers: Iterable[OperatorDef] | None) -> None:
    writers = (k for k, op in enumerate(net.op) if not {name, *producer.input}.isdisjoint(op.output))
    start, allowed = max(writers, default=-1) + 1, None if readers is None else list(readers)
    later = [op.input for op in net.op[start:] if allowed is None or op in allowed]
    for blobs in (*later, net.external_output):
        blobs[:] = [producer.output[0] if blob == name else blob for blob in blobs]
    net.op.insert(start, producer)


def cut_out(
    net: Any, name: str, inputs: Any, outputs: Iterable[Any], remappers: Mapping[str, Remapper] | None
) -> tuple[Any, list[BlobReference]]:
    pairs = (
        inputs.items()
        if isinstance(inputs, Mapping)
        else (x if isinstance(x, tuple) else (x, x) for x in inputs)
    )
    given, wanted = {str(old): str(new) for old, new in pairs}, list(map(str, outputs))
    for output in wanted:
        assert net.BlobIsDefined(output), f"net {net.Name()!r} does not define the blob {output}"
    ssa, versions = get_ssa(net, dict.fromkeys(given, 0))
    chosen = get_op_ids_in_path(ssa, versions, given, wanted)
    earlier = sorted(set(chosen).intersection(get_op_ids_in_path(ssa, versions, [], given)))
    assert not earlier, f"the outputs need the operators {earlier}, which also lead to the inputs"
    reads = [blob for k in chosen for blob, version in ssa[k][0] if not version]
    outer = given | {
        blob: blob for blob in [*reads, *(y for y in wanted if not versions[y])] if blob not in given
    }
    names = {blob: f"{name}/{blob}" if name else blob for blob in versions} | outer
    part = net.Clone(name, names, chosen, remappers)
    part.Proto().external_input[:] = dict.fromkeys(outer.values())
    part.Proto().external_output[:] = [names[blob] for blob in wanted]
    return part, part.external_outputs
