"""`knowdo serve`: the proxy, with the pages that need the reports."""

from pathlib import Path

from knowdo.guard import server
from knowdo.guard.exchange import HttpResponse, as_json
from knowdo.guard.setup import GuardOptions, Setup

_HTML = (
    ("content-type", "text/html; charset=utf-8"),
    ("content-security-policy", "default-src 'none'; style-src 'unsafe-inline'; img-src data:"),
    ("cache-control", "no-store"),
)


def serve(asked: GuardOptions, host: str, port: int, workers: int) -> bool:
    pages = {"/": _page, "/status": _page, "/status.json": _summary}
    return server.serve(asked, host, port, workers, pages)


def _page(path: Path, setup: Setup) -> HttpResponse:
    from knowdo.report.guard import status_page

    page = status_page(path, setup.about, setup.settings, [layer.remedy.name for layer in setup.layers])
    return HttpResponse(200, _HTML, page.encode(errors="replace"))


def _summary(path: Path, setup: Setup) -> HttpResponse:
    from knowdo.report.guard import status_summary

    return as_json(200, status_summary(path, setup.settings))
