"""Draws charts as SVG or PNG with matplotlib."""

import io
import math
import textwrap
from collections.abc import Callable
from itertools import cycle
from typing import Any

import matplotlib
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle
from matplotlib.ticker import LogLocator, MaxNLocator, PercentFormatter

from knowdo.core import results
from knowdo.core.errors import one_line
from knowdo.core.results import Chart, Series
from knowdo.report.page import Plot, printable

_MOST_BARS = 6  # points; with more, intervals would hide the points, and the table has them anyway
# The colours are safe for colour-blind readers, and reference lines also differ in their dashes.
_MAIN = ("#c8410b", "#0069a8", "#6b7280", "#00875f", "#b07a00", "#a8508a")
_REFERENCE = (
    ("#6b7280", ":"),
    ("#b07a00", "--"),
    ("#00875f", "-."),
    ("#0069a8", "--"),
    ("#a8508a", (0, (4, 1, 1, 1, 1, 1))),
)


def svg(chart: Chart | Plot, name: str) -> str:
    """An SVG element to embed in a page. `name` keeps its element ids apart from those of other charts."""
    text = _render(chart, name, "svg", titled=False).decode()
    return text[text.index("<svg") :]


def picture(chart: Chart | Plot, suffix: str) -> bytes:
    """The contents of a standalone "svg" or "png" file, with the chart's title in it."""
    return _render(chart, "", suffix, titled=True)


def _layout(chart: Chart | Plot) -> tuple[Callable[[Any, Any], None], tuple[float, float], dict[str, Any]]:
    """The function that draws this sort of chart, its size in inches, and its legend's options."""
    if isinstance(chart, Plot):
        size = 8.6, max(3.6, 0.5 + 0.21 * len(chart.points))
        return _draw_scatter, size, {"loc": "outside right upper", "handlelength": 0}
    if chart.heat:
        return _draw_heat_map, (5.2, 0.9 + 0.6 * len(chart.series)), {}
    return _draw_series, (5.2, 3.5), {"loc": "outside lower center", "ncols": 3}


def _render(chart: Chart | Plot, name: str, suffix: str, titled: bool) -> bytes:
    draw, (width, height), legend = _layout(chart)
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
        figure = Figure(figsize=(width, height + 0.3 * titled), layout="constrained")
        axes = figure.subplots()
        draw(axes, chart)
        axes.set(xlabel=chart.x_label, ylabel=chart.y_label)
        if legend:
            axes.grid(axis="y", color="#e5e7eb")
            axes.set_axisbelow(True)
            figure.legend(frameon=False, **legend)
        if titled:
            figure.suptitle(textwrap.fill(printable(chart.title), 64), fontsize=10.5)
        out, omitted = io.BytesIO(), ("Creator", "Date", "Format", "Type") if suffix == "svg" else ()
        figure.savefig(out, format=suffix, dpi=160, metadata=dict.fromkeys(omitted))
    return out.getvalue()


def _draw_series(axes: Any, chart: Chart) -> None:
    categorical = isinstance(chart.x[0], str)
    main, reference = cycle(_MAIN), cycle(_REFERENCE)
    main_names = [series.name for series in chart.series if not series.reference]
    for series in chart.series:
        colour, dashes = next(reference) if series.reference else (next(main), "-")
        if categorical or len(chart.x) == 1:
            # Side by side, or their intervals would hide each other.
            shift = (
                0 if series.reference else 0.14 * (main_names.index(series.name) - (len(main_names) - 1) / 2)
            )
            _draw_points(
                axes, [i + shift for i in range(len(chart.x))] if categorical else chart.x, series, colour
            )
        else:
            _draw_curve(axes, chart.x, series, colour, dashes)
    if categorical:
        axes.set_xticks(range(len(chart.x)), [textwrap.fill(str(label), 10) for label in chart.x])
        axes.set_xlim(-0.5, len(chart.x) - 0.5)
    else:
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    lowest = min(0, *(point.low or 0 for series in chart.series for point in series.points))
    if chart.share:
        axes.set_ylim(lowest - 0.02, 1.02)
        axes.yaxis.set_major_formatter(PercentFormatter(1))
    else:
        axes.set_ylim(bottom=lowest)


def _draw_heat_map(axes: Any, chart: Chart) -> None:
    """A heat map with each cell's figure in it.

    It is drawn as rectangles, since the page may load no image.
    """
    for row, series in enumerate(chart.series):
        for column, point in enumerate(series.points):
            level, figure = max(point.value or 0, 0), results.Figure(point)
            fill = "#f3f4f6" if point.value is None else matplotlib.colormaps["Oranges"](0.05 + 0.85 * level)
            axes.add_patch(Rectangle((column - 0.5, row - 0.5), 1, 1, facecolor=fill, edgecolor="white"))
            style = {"ha": "center", "va": "center", "color": "white" if level > 0.6 else "#1f2430"}
            axes.text(column, row - 0.13, figure.value if figure.interval else "", weight="bold", **style)
            axes.text(column, row + 0.2, figure.interval.replace("% to", " to"), fontsize=7, **style)
    axes.set(xlim=(-0.5, len(chart.x) - 0.5), ylim=(len(chart.series) - 0.5, -0.5))
    axes.set_xticks(range(len(chart.x)), list(map(str, chart.x)))
    axes.set_yticks(range(len(chart.series)), [series.name for series in chart.series])
    axes.tick_params(length=0)
    axes.spines[:].set_visible(False)


def _draw_scatter(axes: Any, plot: Plot) -> None:
    """A scatter plot. Names would overlap, so points are numbered, and those close together share a label."""
    costs, gains = zip(*((point.cost, point.benefit.value or 0) for point in plot.points), strict=True)
    logarithmic = min(costs) > 0 and max(costs) > 3 * min(costs)
    across = [math.log(cost) if logarithmic else cost for cost in costs]
    width, height = (max(values) - min(values) or 1 for values in (across, gains))
    spots: list[list[int]] = []
    for at, point in enumerate(plot.points):
        colour, gain = _MAIN[0 if point.stressed else 1 if at else 2], point.benefit
        if gain.low is not None and (point.stressed or len(plot.points) <= _MOST_BARS):
            axes.vlines(point.cost, gain.low, gain.high, color=colour, linewidth=1.5, alpha=0.4)
        label = f"  {at}  {one_line(printable(point.name), 52)}"
        axes.plot(point.cost, gain.value, "o", color=colour, zorder=3 + point.stressed, label=label)
        for spot in spots:
            if (
                abs(across[spot[0]] - across[at]) < width / 25
                and abs(gains[spot[0]] - gains[at]) < height / 16
            ):
                spot.append(at)
                break
        else:
            spots.append([at])
    for spot in spots:
        place, numbers = (costs[spot[0]], gains[spot[0]]), ",".join(map(str, spot))
        offset, side = ((4, 4), "left") if len(spot) == 1 else ((-5, -9), "right")
        axes.annotate(numbers, place, xytext=offset, textcoords="offset points", ha=side, fontsize=8.5)
    axes.axhline(0, color=_MAIN[2], linewidth=0.8)
    if logarithmic:
        axes.set_xscale("log")
        axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
        axes.xaxis.set_minor_formatter("")
    axes.margins(x=0.1)
    axes.xaxis.set_major_formatter("{x:,.0f}" if max(costs) >= 10 else "{x:g}")


def _columns(series: Series) -> list[list[float]]:
    rows = [(point.value, point.low, point.high) for point in series.points]
    return [[math.nan if cell is None else cell for cell in column] for column in zip(*rows, strict=True)]


def _draw_curve(axes: Any, x: Any, series: Series, colour: str, dashes: Any) -> None:
    values, lows, highs = _columns(series)
    width, layer = (1.3, 2) if series.reference else (2.4, 3)
    axes.plot(x, values, color=colour, linestyle=dashes, linewidth=width, zorder=layer, label=series.name)
    if not series.reference:  # five more bands would hide the one that matters
        axes.fill_between(x, lows, highs, color=colour, alpha=0.15, linewidth=0)


def _draw_points(axes: Any, x: Any, series: Series, colour: str) -> None:
    values, lows, highs = _columns(series)
    marker, size = ("_", 26) if series.reference else ("o", 7)
    axes.vlines(x, lows, highs, color=colour, linewidth=2, alpha=0.5)
    axes.plot(x, values, marker, color=colour, markersize=size, markeredgewidth=1.6, label=series.name)
