"""Reading the gradients of control flow as Caffe2 saved them.

There every Do keeps all its blobs for a gradient that may come. Here it is told which to keep, if any.
"""

from collections.abc import Iterator

from recaffe.proto import NetDef, OperatorDef, argument_value, make_argument


def _each_do(net: NetDef) -> Iterator[tuple[OperatorDef, dict[str, object]]]:
    waiting = [net]
    while waiting:
        for op in waiting.pop().op:
            if op.type in ("If", "While", "Do"):
                waiting += [argument.n for argument in op.arg if argument.HasField("n")]
            if op.type == "Do" and op.input:
                yield op, {argument.name: argument_value(argument) for argument in op.arg}


def _is_unmarked_gradient(arguments: dict[str, object]) -> bool:
    return "saved_fwd_blobs" in arguments and "scope_action" not in arguments


def with_scope_actions(net: NetDef) -> NetDef:
    """The net, or a copy in which each gradient Do pops its scope, and its forward Do pushes."""
    if not any(_is_unmarked_gradient(arguments) for _, arguments in _each_do(net)):
        return net
    marked = NetDef()
    marked.CopyFrom(net)
    every = [(op, arguments) for op, arguments in _each_do(marked) if "scope_action" not in arguments]
    forward = {op.input[-1]: (op, given) for op, given in every if not _is_unmarked_gradient(given)}
    for op, arguments in every:
        if _is_unmarked_gradient(arguments) and op.input[-1] in forward:
            partner, given = forward[op.input[-1]]
            saved = next(argument for argument in op.arg if argument.name == "saved_fwd_blobs")
            if given.get("copy_external_blobs"):
                shared = (argument.strings for argument in partner.arg if argument.name == "inner_blobs")
                saved.strings.extend(next(shared, []))
            op.arg.append(make_argument("scope_action", "pop"))
            partner.arg.extend([saved, make_argument("scope_action", "push")])
    return marked
