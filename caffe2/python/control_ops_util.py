"""Adding If and While to a net. A body shares the blobs in `lexical_scope`; its other blobs are its own."""

from collections.abc import Iterable
from typing import Any

from caffe2.python._nets import Net
from caffe2.python._references import BlobReference, CreateOperator
from recaffe.proto import NetDef, TensorProto

__all__ = ["add_if_op", "add_while_op", "get_external_blob_names"]


def get_external_blob_names(net: Net, lexical_scope: Iterable[Any]) -> tuple[set[str], set[str]]:
    """The blobs of the enclosing net that `net` reads, and those that it writes."""
    visible, reads, writes = set(map(str, lexical_scope)), set[str](), set[str]()
    for op in net.Proto().op:
        reads.update(name for name in op.input if name not in writes)
        writes.update(op.output)
    assert reads <= visible, (
        f"net {net.Name()!r} reads {', '.join(sorted(reads - visible))}, which it neither writes nor is given"
    )
    return reads, writes & visible


def add_if_op(
    if_net: Net, cond_blob: Any, lexical_scope: Iterable[Any], then_net: Net, else_net: Net | None = None
) -> None:
    """Have `if_net` run `then_net` where `cond_blob` is true, and otherwise `else_net`."""
    visible = set(map(str, lexical_scope))
    bodies = {"then_net": _scoped(if_net, "if_then", then_net, *get_external_blob_names(then_net, visible))}
    if else_net is not None:
        bodies["else_net"] = _scoped(if_net, "if_else", else_net, *get_external_blob_names(else_net, visible))
    _add(if_net, "If", cond_blob, bodies)


def add_while_op(
    while_net: Net,
    cond_blob: Any,
    lexical_scope: Iterable[Any],
    loop_body_net: Net,
    condition_body_net: Net | None = None,
) -> None:
    """Have `while_net` run `loop_body_net` while `cond_blob`, which `condition_body_net` writes, is true."""
    visible, condition = set(map(str, lexical_scope)), str(cond_blob)
    reads, writes = get_external_blob_names(loop_body_net, visible)
    # Caffe2 lets a loop's body write only the blobs that it is also given.
    bodies = {
        "loop_net": _scoped(
            while_net, "loop_body", loop_body_net, reads | writes, writes, copy_external_blobs=True
        )
    }
    if condition_body_net is not None:
        reads, writes = get_external_blob_names(condition_body_net, visible | {condition})
        assert condition in writes, f"net {condition_body_net.Name()!r} does not write {condition}"
        if condition not in visible:
            while_net.ConstantFill([], cond_blob, dtype=TensorProto.BOOL, value=False)
        bodies["cond_net"] = _scoped(while_net, "loop_cond", condition_body_net, reads, writes)
    _add(while_net, "While", cond_blob, bodies)


def _scoped(owner: Net, role: str, body: Net, reads: set[str], writes: set[str], **arguments: Any) -> NetDef:
    """A net of one Do, which runs `body` in a scope that `owner` creates."""
    scope = str(owner.CreateScope([], owner.NextScopedBlob(f"{owner.Name()}/workspace_{role}")))
    inputs, outputs = [*sorted(reads), scope], [*sorted(writes), scope]
    shared = sorted(reads | writes)
    outer = [*inputs[:-1], *outputs[:-1]]
    do = CreateOperator(
        "Do",
        map(BlobReference, inputs),
        map(BlobReference, outputs),
        net=body.Proto(),
        inner_blobs=shared,
        outer_blobs_idx=[outer.index(name) for name in shared],
        **arguments,
    )
    return NetDef(name=f"do_{body.Name()}", op=[do], external_input=inputs, external_output=outputs)


def _add(owner: Net, kind: str, condition: Any, bodies: dict[str, NetDef]) -> None:
    reads = dict.fromkeys(BlobReference(name) for body in bodies.values() for name in body.external_input)
    writes = dict.fromkeys(BlobReference(name) for body in bodies.values() for name in body.external_output)
    getattr(owner, kind)([condition, *reads], list(writes), **bodies)
    owner.AddExternalOutput(*writes)
