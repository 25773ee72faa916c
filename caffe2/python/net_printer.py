"""Nets, steps and tasks as text that reads like a program, and a check of the blobs that they use."""

from collections.abc import Iterable, Iterator
from os.path import commonprefix
from typing import Any

from caffe2.python import core
from caffe2.python._handles import as_message
from caffe2.python.task import Task, TaskGroup
from recaffe.proto import NetDef, OperatorDef, argument_value
from recaffe.proto.arguments import sub_nets

__all__ = ["analyze", "debug_net", "to_string"]

_LONGEST_STRING = 64


def to_string(obj: Any, factor_prefixes: bool = False, c2_syntax: bool = True) -> str:
    """An operator, net, step, plan, task or group of tasks.

    Without `c2_syntax` an operator reads `y = FC(x, w, b)`, and `factor_prefixes` writes `a/[w, b]`.
    """
    return "\n".join(_Printer(factor_prefixes, c2_syntax).lines(obj))


def _block(head: str | None, lines: Iterable[str]) -> list[str]:
    return [f"with {head}:", *(f"    {line}" for line in list(lines) or ["pass"])] if head else list(lines)


def _literal(value: Any) -> str:
    if isinstance(value, bytes):
        text = value.decode(errors="backslashreplace")
        extra = len(text) - _LONGEST_STRING
        return repr(text[:_LONGEST_STRING]) + f"...<+len={extra}>" * (extra > 0)
    if isinstance(value, Iterable):
        return f"[{', '.join(map(_literal, value))}]"
    return str(value) if not hasattr(value, "DESCRIPTOR") else f"<{type(value).__name__}>"


def _repetition(step: Any) -> str | None:
    if step.should_stop_blob:
        return "run_once()" if step.only_once else "loop()"
    return f"loop({step.num_iter})" if step.HasField("num_iter") and step.num_iter != 1 else None


class _Printer:
    def __init__(self, factor_prefixes: bool, c2_syntax: bool) -> None:
        self.factor_prefixes, self.c2_syntax = factor_prefixes, c2_syntax

    def lines(self, obj: Any) -> Iterable[str]:
        match obj:
            case OperatorDef():
                return self._operator(obj, None)
            case NetDef() | core.Net():
                net = as_message(obj)
                head = f"{net.name} = core.Net({net.name!r})" if self.c2_syntax else f"# net: {net.name}"
                return [head, *(line for op in net.op for line in self._operator(op, net.name))]
            case core.ExecutionStep():
                return self._step(obj)
            case core.Plan():
                return _block(f"Plan({obj})", self._each(obj.Steps()))
            case Task():
                outputs = ", ".join(f"Output[{', '.join(map(str, each.names))}]" for each in obj.outputs())
                head = f"Task(node={obj.node}, name={obj.name}, outputs={outputs})"
                return _block(head, self._step(obj.get_step()))
            case TaskGroup():
                return _block("TaskGroup()", self._each(obj.tasks_by_node().tasks()))
        raise TypeError(f"cannot print a {type(obj).__name__}")

    def _each(self, things: Iterable[Any]) -> list[str]:
        return [line for thing in things for line in self.lines(thing)]

    def _names(self, names: Any) -> str:
        prefix = ""
        if self.factor_prefixes and len(names) > 1:
            prefix = commonprefix(list(names))  # noqa: RUF071  (these are no paths)
        listed = ", ".join(name.removeprefix(prefix) for name in names)
        return f"{prefix}[{listed}]" if prefix else listed

    def _operator(self, op: OperatorDef, net_name: str | None) -> Iterator[str]:
        settings = [f"{each.name}={_literal(argument_value(each))}" for each in op.arg if not sub_nets(each)]
        if (device := op.device_option).device_type or device.node_name:
            settings.append(
                f"device_option=DeviceOption({device.device_type}, {device.device_id}, {device.node_name!r})"
            )
        if self.c2_syntax and net_name is not None:
            yield f"{net_name}.{op.type}({', '.join([str(list(op.input)), str(list(op.output)), *settings])})"
        else:
            call = f"{op.type}({', '.join(filter(None, [self._names(op.input), *settings]))})"
            yield f"{self._names(op.output)} = {call}" if op.output else call
        for argument in filter(sub_nets, op.arg):
            yield from _block(f"arg: {argument.name}", self._each(sub_nets(argument)))

    def _step(self, step: core.ExecutionStep) -> list[str]:
        proto, lines = step.Proto(), list[str]()
        is_parallel = proto.concurrent_substeps and len(step.Substeps()) > 1
        if proto.report_net:
            lines += _block(
                f"report_net({proto.report_interval})", self.lines(step.get_net(proto.report_net))
            )
        lines += self._each(map(step.get_net, proto.network))
        for part in step.Substeps():
            interval, head = part.Proto().run_every_ms, f"step({part})" if is_parallel else None
            lines += _block(
                f"reporter({part}, interval_ms={interval})" if interval else head, self._step(part)
            )
        lines = _block("parallel()" if is_parallel else None, lines)
        lines += [f"yield stop_if({proto.should_stop_blob})"] * bool(proto.should_stop_blob)
        copies = proto.num_concurrent_instances
        return _block(
            f"parallel(num_instances={copies})" if copies > 1 else None, _block(_repetition(proto), lines)
        )


def analyze(obj: Any) -> None:
    """Raise AssertionError if a blob is read before it is written, or if parallel steps both create one."""
    _defined_after(obj, set())


def _defined_after(obj: Any, before: set[str]) -> set[str]:
    match obj:
        case OperatorDef() | NetDef() | core.Net():
            defined = set(before)
            for op in [obj] if isinstance(obj, OperatorDef) else as_message(obj).op:
                for name in op.input:
                    assert name in defined, f"Blob undefined: {name}"
                defined.update(op.output)
            return defined
        case core.ExecutionStep():
            return _defined_after_step(obj, before)
        case core.Plan():
            return _in_turn(obj.Steps(), before)
        case Task():
            return _defined_after(obj.get_step(), before)
        case TaskGroup():  # each node has a workspace of its own
            return before.union(*(_defined_after(task, before) for task in obj.tasks_by_node().tasks()))
    raise TypeError(f"cannot analyze a {type(obj).__name__}")


def _in_turn(parts: Iterable[Any], defined: set[str]) -> set[str]:
    for part in parts:
        defined = _defined_after(part, defined)
    return defined


def _defined_after_step(step: core.ExecutionStep, before: set[str]) -> set[str]:
    proto = step.Proto()
    parts = [*map(step.get_net, proto.network), *(x for x in step.Substeps() if not x.Proto().run_every_ms)]
    if proto.concurrent_substeps:
        defined = set(before)
        for made in (_defined_after(part, before) - before for part in parts):
            assert defined.isdisjoint(made), (
                f"Blobs created by multiple parallel steps: {sorted(defined & made)}"
            )
            defined |= made
    else:
        defined = _in_turn(parts, before)
    reporters = [x for x in step.Substeps() if x.Proto().run_every_ms]
    _in_turn(reporters + [step.get_net(name) for name in filter(None, [proto.report_net])], defined)
    assert not proto.should_stop_blob or proto.should_stop_blob in defined, (
        f"Blob undefined: {proto.should_stop_blob}"
    )
    return before if proto.create_workspace or proto.num_concurrent_instances > 1 else defined


def debug_net(net: core.Net) -> core.Net:
    """A copy that prints each operator before it runs."""
    copy = net.Clone(f"{net.Name()}_debug", op_id_mask=[])
    for op in net.Proto().op:
        copy.LogInfo(to_string(op))
        copy.extend_ops([op])
    return copy
