"""Timing a net, whole and layer by layer."""

import statistics
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np

from recaffe.operators.machine import processor_name
from recaffe.operators.spec import Shape
from recaffe.proto import WorkspaceError
from recaffe.runtime.compile.steps import Mode, Step
from recaffe.runtime.graph.ir import Graph, Node, Origin
from recaffe.runtime.net import Net
from recaffe.runtime.version import VERSION

FORMAT_VERSION = 1


@dataclass(frozen=True)
class Timing:
    """Milliseconds for one run. `spread` is the distance between the quartiles."""

    mean: float = 0.0
    median: float = 0.0
    spread: float = 0.0

    @classmethod
    def of(cls, seconds: Sequence[float]) -> "Timing":
        """The figures for runs that took these times."""
        times = [1e3 * value for value in seconds]
        low, _, high = statistics.quantiles(times, method="inclusive") if len(times) > 1 else (0, 0, 0)
        return cls(statistics.fmean(times), statistics.median(times), high - low)


@dataclass
class Layer:
    """One operator of the net. The time and work of operators that ran as one go to the leading one."""

    index: int
    name: str
    type: str
    kernel: str = "removed"  # for an operator whose work was done while compiling, or is not needed
    fused_into: int | None = None
    device: str = "cpu"
    fell_back: bool = False  # it was meant for a GPU, but ran on the CPU with copies there and back
    ms: Timing = Timing()
    share: float = 0.0
    input_shapes: list[Shape] = field(default_factory=list)
    output_shapes: list[Shape] = field(default_factory=list)
    flops: int = 0  # nominal: those of the direct method
    bytes_read: int = 0
    bytes_written: int = 0
    parameter_bytes: int = 0  # the part of bytes_read that is weights
    within: str = ""  # for one of a body, the operator and the argument that hold it, such as "#1 step_net"

    @property
    def label(self) -> str:
        return f"{self.within} #{self.index}".lstrip()

    @property
    def gflops(self) -> float:
        """Nominal GFLOP/s."""
        return self.flops / self.ms.median / 1e6 if self.ms.median else 0.0

    @property
    def gbps(self) -> float:
        """GB/s, counting each input and output once."""
        return (self.bytes_read + self.bytes_written) / self.ms.median / 1e6 if self.ms.median else 0.0


@dataclass(frozen=True)
class BenchmarkReport:
    """What `Workspace.benchmark` measured. Layers have no times unless `per_layer` is set.

    `p95_ms` and `p99_ms` are percentiles of the whole net's times. `input_shapes` is of its data.
    """

    net: str
    device: str
    threads: int
    runs: int
    per_layer: bool
    ms: Timing
    layers: list[Layer]
    inner: list[Layer] = field(default_factory=list)  # of the bodies that ran, summed over all their steps
    processor: str = ""
    version: str = ""  # of recaffe
    input_shapes: dict[str, Shape] = field(default_factory=dict)
    p95_ms: float = 0.0
    p99_ms: float = 0.0

    @property
    def rows(self) -> list[Layer]:
        """Each layer, and after it those of its bodies, whose time is a part of its own."""
        return [
            row
            for x in self.layers
            for row in (x, *(y for y in self.inner if y.within.startswith(f"{x.label} ")))
        ]

    @property
    def where(self) -> str:
        """The device, with the thread count if that is the CPU."""
        if self.device != "cpu":
            return self.device
        return f"{self.device}, {self.threads} thread{'s' * (self.threads > 1)}"

    def by_type(self, measure: Callable[[Layer], float] = lambda layer: layer.ms.median) -> dict[str, float]:
        """A total for each operator type, largest first: by default of the median milliseconds."""
        totals: dict[str, float] = defaultdict(float)
        for layer in self.layers:
            totals[layer.type] += measure(layer)
        return dict(sorted(totals.items(), key=lambda item: -item[1]))

    def to_json(self) -> dict[str, Any]:
        """Its fields and derived figures, as `recaffe bench --json` prints them."""
        sides = {
            name: [asdict(layer) | {"gflops": layer.gflops, "gbps": layer.gbps} for layer in layers]
            for name, layers in (("layers", self.layers), ("inner", self.inner))
        }
        return {"format": FORMAT_VERSION, **asdict(self), **sides, "ms_by_type": self.by_type()}

    def caffe2_times(self) -> list[float]:
        """The mean milliseconds of the net, and then of each operator."""
        return [self.ms.mean, *(layer.ms.mean for layer in self.layers)]

    def caffe2_text(self) -> str:
        """The lines that Caffe2 printed, which scripts parse, and after them what was fused."""
        lines = ["Starting benchmark.", "Running warmup runs.", "Main runs."]
        rate = 1e3 / self.ms.mean
        lines.append(
            f"Main run finished. Milliseconds per iter: {self.ms.mean:g}. Iters per second: {rate:g}"
        )
        if self.per_layer:
            lines += map(_operator_line, self.layers)
            lines += self._table("Time", "ms", lambda layer: layer.ms.mean)
            lines += self._table("FLOP", "GFLOP", lambda layer: layer.flops / 1e9)
            lines += self._table("Feature Memory Read", "MB", lambda layer: layer.bytes_read / 1e6)
            lines += self._table("Feature Memory Written", "MB", lambda layer: layer.bytes_written / 1e6)
            lines += self._table("Parameter Memory", "MB", lambda layer: layer.parameter_bytes / 1e6)
            lines += self._fusions()
            lines += [f"In {x.within}: {_operator_line(x).removeprefix('Operator ')}" for x in self.inner]
        lines += [f"Ran on the CPU: #{layer.index} {layer.type}" for layer in self.layers if layer.fell_back]
        return "\n".join([*lines, f"Device: {self.where}"])

    def _table(self, title: str, unit: str, measure: Callable[[Layer], float]) -> list[str]:
        totals, counts = self.by_type(measure), self.by_type(lambda layer: 1)
        whole = sum(totals.values())
        rows = [
            f"{total:15g} {unit}. {100 * total / (whole or 1):10g}%. {kind} ({counts[kind]:.0f} ops)"
            for kind, total in totals.items()
        ]
        return [f"{title} per operator type:", *rows, f"{whole:15g} {unit} in Total"]

    def _fusions(self) -> list[str]:
        parts = defaultdict(list)
        for layer in self.layers:
            if layer.fused_into is not None:
                parts[layer.fused_into].append(f"#{layer.index} {layer.type}")
        return [
            f"Fused into #{index} {self.layers[index].type}: {', '.join(parts[index])}"
            for index in sorted(parts)
        ]


def _operator_line(layer: Layer) -> str:
    line = f"Operator #{layer.index} ({layer.name}, {layer.type}) {layer.ms.mean:g} ms/iter"
    if layer.flops:
        line += f" ({layer.flops / 1e9:f} GFLOP, {layer.gflops:f} GFLOPS)"
    return line + "".join(
        f" ({size / 1e6:f} MB)" for size in (layer.bytes_written, layer.parameter_bytes) if size
    )


def benchmark(net: Net, warmup_runs: int, main_runs: int, per_layer: bool) -> BenchmarkReport:
    if warmup_runs < 0 or main_runs < 1:
        raise WorkspaceError(
            f"a benchmark needs warmup_runs >= 0 and main_runs >= 1, got {warmup_runs} and {main_runs}"
        )
    net.forget_reads()
    shapes = net.data_shapes()
    steps: Counter[Step] = Counter()  # in a loop, one may run many times
    net.run(lambda step, seconds: steps.update([step]), keep=warmup_runs > 0)  # which compiles
    for _ in range(warmup_runs - 1):
        net.run()
    seconds = [_timed(net.run) for _ in range(main_runs)]
    layers = _describe(net, steps)
    if per_layer:
        _time_layers(net, layers, main_runs)
    threads = 1
    if any(step.mode == Mode.COMPILED for step in steps):
        from recaffe.operators.cpu import thread_count

        threads = thread_count()
    outer, inner = (
        [layer for layer in layers.values() if bool(layer.within) == side] for side in (False, True)
    )
    device = " and ".join(dict.fromkeys(layer.device for layer in outer if layer.output_shapes)) or "cpu"
    p95, p99 = np.percentile(seconds, [95, 99]) * 1e3
    figures = net.name, device, threads, main_runs, per_layer, Timing.of(seconds), outer, inner
    return BenchmarkReport(*figures, processor_name(), VERSION, shapes, float(p95), float(p99))


def _timed(function: Callable[[], object]) -> float:
    began = time.perf_counter()
    function()
    return time.perf_counter() - began


def _enclosing(origin: Origin | None) -> Iterator[Origin]:
    """An operator, and those whose bodies it is in."""
    while origin:
        yield origin
        origin = origin.parent


def _nodes(graph: Graph) -> Iterator[Node]:
    for node in graph.nodes:
        yield node
        for body in node.bodies.values():
            yield from _nodes(body)


def _describe(net: Net, steps: Counter[Step]) -> dict[str, Layer]:
    """By label."""
    nodes = {node.origin.label: node for node in _nodes(net.graph)}
    layers, ran = {label: _layer(node.origin) for label, node in nodes.items()}, {""}
    for step, count in steps.items():
        origin, op = step.work.origin, step.work.computations[0].op
        layer, node = layers[origin.label], nodes[origin.label]
        ran.update(each.within for each in _enclosing(origin))
        surrounds_a_loop = node.bodies and op is not node.op and op.type_name != "Scan"
        if step.work.is_helper or surrounds_a_loop:
            continue
        for other in (each for part in step.work.computations for each in (part.origin, *part.absorbed)):
            if other.within == layer.within and not nodes[other.label].bodies:
                layers[other.label].kernel, layers[other.label].fused_into = "fused", layer.index
        _add_step(layer, step, count, bool(node.bodies))
    for label, node in nodes.items():
        for origin in _enclosing(node.origin.parent):
            layers[origin.label].flops += 0 if node.bodies else layers[label].flops
    return {label: layer for label, layer in layers.items() if layer.within in ran}


def _add_step(layer: Layer, step: Step, count: int, has_bodies: bool) -> None:
    """A layer has several steps if it is decomposed, or a large batch goes through it a part at a time."""
    work = step.work
    inputs, outputs = work.specs(work.reads), work.specs(work.writes)
    layer.kernel, layer.fused_into, layer.device = step.kernel, None, step.gpu.name if step.gpu else "cpu"
    layer.fell_back = work.origin.gpu is not step.gpu and not has_bodies
    if work.part == 0:
        layer.input_shapes, layer.output_shapes = [x.shape for x in inputs], [y.shape for y in outputs]
        layer.bytes_read = layer.bytes_written = layer.parameter_bytes = 0
    else:
        for shapes, side, fixed in (
            (layer.input_shapes, inputs, work.is_weight),
            (layer.output_shapes, outputs, ()),
        ):
            for index, spec in enumerate(side):
                if not any(fixed[index : index + 1]):
                    shapes[index] = (shapes[index][0] + spec.shape[0], *spec.shape[1:])
    if step.launches or step.mode == Mode.NUMPY:  # a view computes and moves nothing
        layer.flops += 0 if has_bodies else count * work.flops
        layer.bytes_read += count * sum(spec.nbytes for spec in inputs) - layer.parameter_bytes
        layer.bytes_written += count * sum(buffer.spec.nbytes for buffer in step.outputs)
        layer.parameter_bytes = sum(
            spec.nbytes for spec, is_weight in zip(inputs, work.is_weight) if is_weight
        )


def _layer(origin: Origin) -> Layer:
    return Layer(
        origin.index,
        origin.layer or "NO_OUTPUT",
        origin.type,
        within=origin.within,
    )


def _time_layers(net: Net, layers: Mapping[str, Layer], runs: int) -> None:
    seconds: dict[str, list[float]] = defaultdict(lambda: [0.0] * runs)
    for run in range(runs):
        totals: dict[Origin, float] = defaultdict(float)

        def record(step: Step, elapsed: float, totals: dict[Origin, float] = totals) -> None:
            totals[step.work.origin] += elapsed

        net.run(record)
        for origin, elapsed in totals.items():
            for each in _enclosing(origin):
                seconds[each.label][run] += elapsed
    for label in seconds.keys() & layers.keys():
        layers[label].ms = Timing.of(seconds[label])
    total = sum(layer.ms.median for layer in layers.values() if not layer.within)
    for layer in layers.values():
        layer.share = layer.ms.median / total if total else 0.0
