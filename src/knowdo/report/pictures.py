"""Saves a report's charts as files. The page stores each chart's data, so any report can be drawn again."""

import json
import re
from collections.abc import Iterator
from html import unescape
from pathlib import Path

from pydantic import TypeAdapter

from knowdo.core.errors import InputError
from knowdo.core.results import Chart
from knowdo.core.types import Json
from knowdo.data import permissions
from knowdo.report.charts import picture
from knowdo.report.ownership import is_free
from knowdo.report.page import Plot
from knowdo.scans.store import encode_estimate

FORMAT = 1
_FIGURE = re.compile(r'<figure (?:class="wide" )?data-chart="([^"]*)"')


def encode_chart(chart: Chart | Plot, section: str) -> str:
    """The chart as the JSON that `report.html` stores beside its picture. These keys must not change."""
    encoded: Json = {"title": chart.title, "x_label": chart.x_label, "y_label": chart.y_label}
    if isinstance(chart, Plot):
        encoded["points"] = [
            {
                "name": one.name,
                "cost": one.cost,
                "benefit": encode_estimate(one.benefit),
                "stressed": one.stressed,
            }
            for one in chart.points
        ]
    else:
        series = [
            {"name": one.name, "points": [*map(encode_estimate, one.points)], "reference": one.reference}
            for one in chart.series
        ]
        encoded |= {"x": chart.x, "series": series, "share": chart.share, "heat": chart.heat}
    kind = "plot" if isinstance(chart, Plot) else "chart"
    return json.dumps({"format": FORMAT, "section": section, kind: encoded}, separators=(",", ":"))


def _charts(report: Path) -> Iterator[tuple[str, Chart | Plot]]:
    try:
        page = report.read_text(encoding="utf-8")
        found = [json.loads(unescape(text)) for text in _FIGURE.findall(page)]
        if len(found) < page.count("<figure") or any(one["format"] > FORMAT for one in found):
            raise InputError(f"{report} is from another release. Run the command that made it again.")
        for one in found:
            reader: TypeAdapter[Chart | Plot] = TypeAdapter(Plot if "plot" in one else Chart)
            yield one["section"], reader.validate_python(one.get("plot") or one["chart"])
    except (OSError, ValueError, KeyError, TypeError):
        raise InputError(f"Cannot read the charts of {report}. Run the command that made it again.") from None


@permissions.scope()
def save(report: Path, folder: Path) -> list[Path]:
    """Write each chart of a report into the folder as SVG and PNG, and return the paths."""
    permissions.inherit(report)
    drawn: dict[Path, bytes] = {}
    for number, (section, chart) in enumerate(_charts(report), 1):
        name = re.sub(r"[^a-z0-9]+", "-", f"{number} {section} {chart.title}".lower())[:80].strip("-")
        drawn |= {folder / f"{name}.{suffix}": picture(chart, suffix) for suffix in ("svg", "png")}
    if taken := next((path for path, content in drawn.items() if not is_free(path, content.__eq__)), None):
        raise InputError(f"{taken} holds another picture. Remove it, or name another folder.")
    for path, content in drawn.items():
        try:
            folder.mkdir(parents=True, exist_ok=True)
            permissions.prepare(path)
            path.write_bytes(content)
        except OSError as error:
            raise InputError(f"Cannot write {path}: {error.strerror}. Name another folder.") from None
    return list(drawn)
