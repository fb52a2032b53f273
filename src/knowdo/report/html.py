"""Renders `report.html`: one file that needs no network and runs no script."""

from functools import cache

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from knowdo.core.results import Figure
from knowdo.report.charts import svg
from knowdo.report.page import LABELS, Page, basis, printable
from knowdo.report.pictures import encode_chart
from knowdo.runs.results import Findings

_LONGEST_TEXT = 20_000


def _clip(text: object) -> str:
    whole = str(text)
    if len(whole) <= _LONGEST_TEXT:
        return whole
    half, cut = _LONGEST_TEXT // 2, len(whole) - _LONGEST_TEXT
    return f"{whole[:half]}\n[{cut:,} characters left out; run.db has them]\n{whole[-half:]}"


def render(findings: Findings) -> str:
    """The HTML report of an audit."""
    return _render("report.html.jinja", run=findings, labels=LABELS)


def render_page(page: Page) -> str:
    """The HTML report of any other command."""
    return _render("page.html.jinja", page=page)


def _render(template: str, **values: object) -> str:
    return printable(_environment().get_template(template).render(values))


@cache
def _environment() -> Environment:
    environment = Environment(
        loader=PackageLoader("knowdo.report", "."),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(clip=_clip, basis=basis, svg=lambda chart, name: Markup(svg(chart, name)))
    environment.filters["described"] = encode_chart
    environment.tests["figure"] = lambda cell: isinstance(cell, Figure)
    return environment
