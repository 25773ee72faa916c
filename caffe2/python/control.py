"""Loops and branches made of a plan's steps.

A condition is a blob of one bool, or a net whose last external output does. A net runs at each test.
"""

import functools
from collections.abc import Sequence
from typing import Any

from caffe2.python import core

__all__ = [
    "BoolNet",
    "CombineConditions",
    "Do",
    "DoParallel",
    "DoUntil",
    "DoWhile",
    "For",
    "GetConditionBlobFromNet",
    "If",
    "IfNot",
    "MergeConditionNets",
    "NotNet",
    "Switch",
    "SwitchNot",
    "Until",
    "While",
]


def _listed(items: Any) -> list[Any]:
    return list(items) if isinstance(items, list | tuple) else [items]


def _arguments(given: Sequence[Any]) -> list[Any]:
    """They may come one by one, or as one list."""
    return list(given[0] if len(given) == 1 and isinstance(given[0], list) else given)


def GetConditionBlobFromNet(condition_net: core.Net) -> core.BlobReference:
    assert condition_net.external_outputs, (
        f"net {condition_net.Name()!r} declares no output to be its condition"
    )
    return condition_net.external_outputs[-1]


def _blob(condition: Any) -> Any:
    return GetConditionBlobFromNet(condition) if isinstance(condition, core.Net) else condition


def BoolNet(*blobs_with_bool_value: Any) -> core.Net:
    """A net that sets blobs, given as pairs (blob, value)."""
    net = core.Net("bool_net")
    for blob, value in _arguments(blobs_with_bool_value):
        net.AddExternalOutput(net.Const(bool(value), blob))
    return net


def NotNet(condition_blob_or_net: Any) -> tuple[core.Net, core.BlobReference]:
    """A net that negates the condition's blob, and its output."""
    net = core.Net("not_net")
    net.AddExternalOutput(net.Not(_blob(condition_blob_or_net)))
    return net, GetConditionBlobFromNet(net)


def _related(net: core.Net, condition_nets: list[core.Net], relation: str) -> core.Net:
    first, *others = map(_blob, condition_nets)
    start = net.Copy(first)
    net.AddExternalOutput(functools.reduce(lambda a, b: getattr(net, relation)([a, b]), others, start))
    return net


def CombineConditions(name: str, condition_nets: Any, relation: str) -> Any:
    """A net that joins the nets' conditions with "And" or "Or". It does not run them."""
    return _related(core.Net(name), _listed(condition_nets), relation) if condition_nets else None


def MergeConditionNets(name: str, condition_nets: Any, relation: str) -> Any:
    """The same, with the nets' own operators."""
    if not isinstance(condition_nets, list) or len(condition_nets) <= 1:
        return (_listed(condition_nets) or [None])[0]
    merged = core.Net(name)
    for net in condition_nets:
        merged.AppendNet(net)
        for key, values in net._attributes.items():
            merged._attributes[key] += values
    return _related(merged, condition_nets, relation)


def Do(name: str, *nets_or_steps: Any) -> core.ExecutionStep:
    """Run each once, in order."""
    return core.scoped_execution_step(f"{name}/Do", _arguments(nets_or_steps))


def DoParallel(name: str, *nets_or_steps: Any) -> core.ExecutionStep:
    """Run each once, all at the same time."""
    steps = list(map(core.to_execution_step, _arguments(nets_or_steps)))
    return core.scoped_execution_step(f"{name}/DoParallel", steps, concurrent_substeps=True)


def For(name: str, nets_or_steps: Any, iter_num: int) -> core.ExecutionStep:
    return core.scoped_execution_step(f"{name}/For", _listed(nets_or_steps), num_iter=iter_num)


def _guarded(
    name: str, condition: Any, stop_on: bool, before: Any = (), after: Any = (), once: bool = False
) -> core.ExecutionStep:
    """Repeat `before`, a test and `after`, until the condition is `stop_on`."""
    test = core.Net(f"{name}/test")
    stop = (test.Copy if stop_on else test.Not)(_blob(condition))
    parts = [*_listed(before), *[condition] * isinstance(condition, core.Net), test, *_listed(after)]
    loop = core.scoped_execution_step(name, parts, should_stop_blob=stop, only_once=once or None)
    return Do(name, BoolNet((stop, False)), loop)


def While(name: str, condition_blob_or_net: Any, nets_or_steps: Any) -> core.ExecutionStep:
    return _guarded(f"{name}/While", condition_blob_or_net, False, after=nets_or_steps)


def Until(name: str, condition_blob_or_net: Any, nets_or_steps: Any) -> core.ExecutionStep:
    return _guarded(f"{name}/Until", condition_blob_or_net, True, after=nets_or_steps)


def DoWhile(name: str, condition_blob_or_net: Any, nets_or_steps: Any) -> core.ExecutionStep:
    return _guarded(f"{name}/DoWhile", condition_blob_or_net, False, before=nets_or_steps)


def DoUntil(name: str, condition_blob_or_net: Any, nets_or_steps: Any) -> core.ExecutionStep:
    return _guarded(f"{name}/DoUntil", condition_blob_or_net, True, before=nets_or_steps)


def _branch(name: str, condition: Any, skip_on: bool, first: Any, second: Any = None) -> core.ExecutionStep:
    step = _guarded(name, condition, skip_on, after=first, once=True)
    if second is None:
        return step
    skipped = core.BlobReference(step.Substeps()[-1].Proto().should_stop_blob)
    return Do(name, step, _guarded(f"{name}/Else", skipped, False, after=second, once=True))


def If(
    name: str, condition_blob_or_net: Any, true_nets_or_steps: Any, false_nets_or_steps: Any = None
) -> core.ExecutionStep:
    return _branch(f"{name}/If", condition_blob_or_net, False, true_nets_or_steps, false_nets_or_steps)


def IfNot(
    name: str, condition_blob_or_net: Any, true_nets_or_steps: Any, false_nets_or_steps: Any = None
) -> core.ExecutionStep:
    return _branch(f"{name}/IfNot", condition_blob_or_net, True, true_nets_or_steps, false_nets_or_steps)


def Switch(name: str, *conditions: Any) -> core.ExecutionStep:
    """An `If` for each pair (condition, nets or steps). More than one may run."""
    return Do(name, [If(name, *pair) for pair in _arguments(conditions)])


def SwitchNot(name: str, *conditions: Any) -> core.ExecutionStep:
    return Do(name, [IfNot(name, *pair) for pair in _arguments(conditions)])
