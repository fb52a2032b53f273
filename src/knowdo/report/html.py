"""Renders `report.html`: one file that needs no network. Its only script is that of the viewer."""

import hashlib
from base64 import b64encode
from functools import cache, partial
from importlib.resources import files

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from knowdo.core.results import Figure
from knowdo.report.charts import svg
from knowdo.report.page import LABELS, Page, basis, printable
from knowdo.report.pictures import encode_chart
from knowdo.report.triage import Triage
from knowdo.report.viewer import Viewer, link
from knowdo.runs.results import Findings
from knowdo.scans.metrics import figure_of

_LONGEST_TEXT = 20_000
_SCRIPTS = ("text.js", "marks.js", "transcript.js", "viewer.js")


def _clip(text: object) -> str:
    whole = str(text)
    if len(whole) <= _LONGEST_TEXT:
        return whole
    half, cut = _LONGEST_TEXT // 2, len(whole) - _LONGEST_TEXT
    return f"{whole[:half]}\n[{cut:,} characters left out; run.db has them]\n{whole[-half:]}"


def render(findings: Findings, viewer: Viewer | None = None) -> str:
    """The HTML report of an audit."""
    return _render("report.html.jinja", viewer, run=findings, labels=LABELS)


def render_scan(page: Page, triage: Triage) -> str:
    """The HTML report of a scan."""
    return _render("triage.html.jinja", triage.viewer, page=page, triage=triage)


def render_page(page: Page) -> str:
    """The HTML report of any other command."""
    return _render("page.html.jinja", None, page=page)


def _render(template: str, viewer: Viewer | None, **values: object) -> str:
    return printable(_environment().get_template(template).render(values, viewer=viewer))


@cache
def _static(*names: str) -> Markup:
    folder = files("knowdo.report") / "static"
    return Markup("\n".join((folder / name).read_text(encoding="utf-8") for name in names))


def _base64(data: bytes) -> Markup:
    return Markup(b64encode(data).decode())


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
    environment.filters.update(described=encode_chart, base64=_base64, number="{:,}".format)
    environment.filters["share"] = partial(figure_of, share=True)
    environment.tests["figure"] = lambda cell: isinstance(cell, Figure)
    script = _static(*_SCRIPTS)
    digest = _base64(hashlib.sha256(script.encode()).digest())
    environment.globals.update(static=_static, link=link, script=script, script_digest=digest)
    return environment
