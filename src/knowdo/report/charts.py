"""Chart descriptions drawn as inline SVG."""

import io
import math
import textwrap
from itertools import cycle
from typing import Any

import matplotlib
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from knowdo.core.results import Chart, Series

# Colour-blind safe; references also differ by dash.
_MAIN = ("#c8410b", "#0069a8", "#6b7280")
_REFERENCE = (
    ("#6b7280", ":"),
    ("#b07a00", "--"),
    ("#00875f", "-."),
    ("#0069a8", "--"),
    ("#a8508a", (0, (4, 1, 1, 1, 1, 1))),
)


def svg(chart: Chart, name: str) -> str:
    """`name` keeps this chart's element ids apart from the others on the page."""
    style: Any = {
        "svg.fonttype": "none",
        "svg.hashsalt": name,
        "font.size": 9.5,
        "font.family": "sans-serif",
        "text.parse_math": False,
        "axes.spines.top": False,
        "axes.spines.right": False,
    }
    with matplotlib.rc_context(style):
        figure = Figure(figsize=(5.2, 3.5), layout="constrained")
        axes = figure.subplots()
        named = isinstance(chart.x[0], str)
        main, reference = cycle(_MAIN), cycle(_REFERENCE)
        own = [series.name for series in chart.series if not series.reference]
        for series in chart.series:
            colour, dashes = next(reference) if series.reference else (next(main), "-")
            if named or len(chart.x) == 1:
                # Side by side, or their intervals would hide each other.
                shift = 0 if series.reference else 0.14 * (own.index(series.name) - (len(own) - 1) / 2)
                _points(axes, [i + shift for i in range(len(chart.x))] if named else chart.x, series, colour)
            else:
                _curve(axes, chart.x, series, colour, dashes)
        if named:
            axes.set_xticks(range(len(chart.x)), [textwrap.fill(str(label), 10) for label in chart.x])
            axes.set_xlim(-0.5, len(chart.x) - 0.5)
        else:
            axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        if chart.share:
            axes.set_ylim(-0.02, 1.02)
            axes.yaxis.set_major_formatter(PercentFormatter(1))
        else:
            axes.set_ylim(bottom=0)
        axes.set(xlabel=chart.x_label, ylabel=chart.y_label)
        axes.grid(axis="y", color="#e5e7eb")
        axes.set_axisbelow(True)
        figure.legend(loc="outside lower center", ncols=3, frameon=False)
        out = io.StringIO()
        figure.savefig(out, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
    text = out.getvalue()
    return text[text.index("<svg") :]


def _columns(series: Series) -> list[list[float]]:
    rows = [(point.value, point.low, point.high) for point in series.points]
    return [[math.nan if cell is None else cell for cell in column] for column in zip(*rows, strict=True)]


def _curve(axes: Any, x: Any, series: Series, colour: str, dashes: Any) -> None:
    values, lows, highs = _columns(series)
    width, layer = (1.3, 2) if series.reference else (2.4, 3)
    axes.plot(x, values, color=colour, linestyle=dashes, linewidth=width, zorder=layer, label=series.name)
    if not series.reference:  # five more bands would hide the one that matters
        axes.fill_between(x, lows, highs, color=colour, alpha=0.15, linewidth=0)


def _points(axes: Any, x: Any, series: Series, colour: str) -> None:
    values, lows, highs = _columns(series)
    marker, size = ("_", 26) if series.reference else ("o", 7)
    axes.vlines(x, lows, highs, color=colour, linewidth=2, alpha=0.5)
    axes.plot(x, values, marker, color=colour, markersize=size, markeredgewidth=1.6, label=series.name)
