"""A report as one web page that needs nothing else."""

import html
import math
from collections.abc import Iterator, Sequence
from importlib import resources
from string import Template

from recaffe.runtime.benchmark import BenchmarkReport, Layer
from recaffe.runtime.reports.ceilings import Ceilings
from recaffe.runtime.tools.text import printable, shape_text, shapes_text

_COLOURS = ("#2b6cb0", "#dd6b20", "#2f855a", "#805ad5", "#c53030", "#b7791f", "#319795", "#718096")
_WIDTH, _HEIGHT = 520, 280  # of the chart, inside its axes


def as_html(report: BenchmarkReport, ceilings: Ceilings) -> str:
    """The page that `recaffe bench --html` writes. `ceilings` comes from `measure_ceilings`."""
    colours = {kind: _COLOURS[min(rank, len(_COLOURS) - 1)] for rank, kind in enumerate(report.by_type())}
    return Template(resources.files(__package__).joinpath("page.html").read_text("utf-8")).substitute(
        net=_text(report.net or "net"),
        where=_text(report.where),
        ms=f"{report.ms.median:.3f}",
        spread=f"{report.ms.spread:.3f}",
        runs=report.runs,
        p95=_recorded(report.p95_ms),
        p99=_recorded(report.p99_ms),
        processor=_text(report.processor or "not recorded"),
        version=_text(report.version or "not recorded"),
        inputs=_text(shapes_text(report.input_shapes) or "not recorded"),
        gflops=f"{ceilings.gflops:.0f}",
        gbps=f"{ceilings.gbps:.0f}",
        types="\n".join(_type_rows(report, colours)),
        chart="\n".join(_roofline(report.layers, ceilings, colours)),
        layers="\n".join(_layer_row(layer, ceilings) for layer in report.rows),
    )


def _recorded(ms: float) -> str:
    return f"{ms:.3f} ms" if ms else "not recorded"


def _text(name: str) -> str:
    return html.escape(printable(name))


def _number(value: float, style: str) -> str:
    """A cell that sorts by its value. A figure that does not apply is left blank."""
    return f'<td class="number" data-value="{value}">{format(value, style) if value else ""}</td>'


def _type_rows(report: BenchmarkReport, colours: dict[str, str]) -> Iterator[str]:
    counts, shares = report.by_type(lambda layer: 1), report.by_type(lambda layer: layer.share)
    for kind, ms in report.by_type().items():
        bar = f'<td class="bar"><div style="width:{shares[kind]:.1%};background:{colours[kind]}"></div></td>'
        figures = _number(counts[kind], ".0f") + _number(ms, ".3f") + _number(shares[kind], ".1%")
        yield f"<tr><td>{_text(kind)}</td>{figures}{bar}</tr>"


def _layer_row(layer: Layer, ceilings: Ceilings) -> str:
    kernel = layer.kernel if layer.fused_into is None else f"fused into #{layer.fused_into}"
    words = layer.name, layer.type, kernel + " (on the CPU)" * layer.fell_back
    shape = shape_text(layer.output_shapes[0]) if layer.output_shapes else ""
    reached = ceilings.least_ms(layer) / layer.ms.median if layer.ms.median else 0.0
    figures = zip(
        (layer.ms.median, layer.ms.spread, layer.share, layer.gflops, layer.gbps, reached),
        (".3f", ".3f", ".1%", ".1f", ".1f", ".0%"),
    )
    return "".join(
        [
            f'<tr class="{"" if layer.ms.median else "idle"}">',
            f'<td class="number" data-value="{layer.label.split()[0][1:]}">{layer.label[1:]}</td>',
            *(f"<td>{_text(word)}</td>" for word in (*words, shape)),
            *(_number(*figure) for figure in figures),
            "</tr>",
        ]
    )


class _Axis:
    """A logarithmic axis over whole powers of ten."""

    def __init__(self, values: Sequence[float], length: int) -> None:
        self.low, self.length = math.floor(math.log10(min(values))), length
        self.high = max(math.ceil(math.log10(max(values))), self.low + 1)
        self.ticks = [10.0**power for power in range(self.low, self.high + 1)]

    def __call__(self, value: float) -> float:
        return round(self.length * (math.log10(value) - self.low) / (self.high - self.low), 1)


def _roofline(layers: Sequence[Layer], ceilings: Ceilings, colours: dict[str, str]) -> Iterator[str]:
    """Each layer's rate against its arithmetic for each byte, under the two ceilings."""
    timed, knee = [layer for layer in layers if layer.gflops and layer.gbps], ceilings.gflops / ceilings.gbps
    x = _Axis([knee / 2, knee * 2, *(layer.gflops / layer.gbps for layer in timed)], _WIDTH)
    rates = [ceilings.gflops, ceilings.gbps * x.ticks[0], *(layer.gflops for layer in timed)]
    y = _Axis(rates, -_HEIGHT)
    for tick in x.ticks:
        yield f'<path d="M{x(tick)} 0v-{_HEIGHT}"/><text x="{x(tick)}" y="16">{tick:g}</text>'
    for tick in y.ticks:
        yield f'<path d="M0 {y(tick)}h{_WIDTH}"/><text x="-22" y="{y(tick) + 4}">{tick:g}</text>'
    yield f'<path class="roof" d="M0 {y(rates[1])}L{x(knee)} {y(rates[0])}H{_WIDTH}"/>'
    for layer in timed:
        radius = 2.5 + 16 * layer.share**0.5
        place = f'cx="{x(layer.gflops / layer.gbps)}" cy="{y(layer.gflops)}" r="{radius:.1f}"'
        title = f"#{layer.index} {_text(layer.name)}: {layer.ms.median:.3f} ms"
        yield f'<circle {place} fill="{colours[layer.type]}"><title>{title}</title></circle>'
