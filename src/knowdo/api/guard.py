"""The guard: in the caller's process as `knowdo.Guard`, or as a proxy with `knowdo serve`."""

import json
from collections.abc import Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import Any, Self

import httpx2

from knowdo.core.errors import InputError, KnowdoError, one_line
from knowdo.guard.embedded import EmbeddedGuard, Transport
from knowdo.guard.exchange import HttpResponse, as_json
from knowdo.guard.handler import ID_HEADER
from knowdo.guard.settings import GuardSettings
from knowdo.guard.setup import GuardOptions, configure
from knowdo.models.python.function import Function
from knowdo.models.registry import model_name
from knowdo.models.secrets import redact
from knowdo.providers.common import obj

Remedy = str | Mapping[str, Any]
_HTML_HEADERS = (
    ("content-type", "text/html; charset=utf-8"),
    ("content-security-policy", "default-src 'none'; style-src 'unsafe-inline'; img-src data:"),
    ("cache-control", "no-store"),
)


class Guard:
    """Runs rules and remedies on an agent's requests, with no port. Any thread or event loop may use it."""

    def __init__(
        self,
        model: str | Function | None = None,
        *,
        upstream: str | None = None,
        config: str | PathLike[str] | None = None,
        rules: str | PathLike[str] | None = None,
        remedies: Remedy | Sequence[Remedy] | None = None,
        settings: Mapping[str, Any] | None = None,
        out: str | PathLike[str] | None = None,
    ) -> None:
        config_path, rules_path, folder = (
            None if path is None else Path(path) for path in (config, rules, out)
        )
        if isinstance(model, str) and model.startswith(("http://", "https://")):
            raise InputError("The first argument is a model, not a URL. Write Guard(upstream=URL).")
        name = None if model is None else model_name(model)
        options = GuardOptions(name, upstream, config_path, remedies, settings or {}, folder, rules_path)
        self._setup = configure(options)
        self._embedded = EmbeddedGuard(self._setup, model if callable(model) else None)
        self._client = httpx2.Client(transport=Transport(self._embedded), base_url="http://guard/v1")

    @property
    def path(self) -> Path:
        """The folder of `guard.db`, which holds the state and the decision log unless PostgreSQL does."""
        return self._setup.folder

    def http_client(self) -> httpx2.Client:
        """A client whose requests go to the guard, for the `http_client` of the openai or anthropic SDK."""
        return httpx2.Client(transport=Transport(self._embedded))

    def async_http_client(self) -> httpx2.AsyncClient:
        """The same as `http_client`, for an SDK's async client."""
        return httpx2.AsyncClient(transport=Transport(self._embedded))

    def complete(self, *, extra_headers: Mapping[str, str] | None = None, **request: Any) -> dict[str, Any]:
        """Make one Chat Completions call, and return the reply's body with a `decision_id` added."""
        if request.get("stream"):
            raise InputError("complete does not stream. Give an SDK the guard's http_client() for that.")
        response = self._post("chat/completions", request, extra_headers)
        return {**_body(response), "decision_id": response.headers[ID_HEADER]}

    def feedback(
        self, decision_id: str, reward: float | None = None, *, needs_tool: bool | None = None
    ) -> bool:
        """Report how a decision turned out. Returns False if that decision already had this feedback."""
        response = self._post(
            "feedback", {"decision_id": decision_id, "reward": reward, "needs_tool": needs_tool}
        )
        return response.status_code != 409 and bool(_body(response))

    def status(self) -> dict[str, Any]:
        """The status that a proxy serves at /status.json."""
        from knowdo.report.guard import status_summary

        with self._embedded.worker.log_file() as path:
            return status_summary(path, self._setup.settings)

    def close(self) -> None:
        """Stop the guard. This is also done on leaving a `with` block."""
        self._embedded.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _post(
        self, path: str, body: Mapping[str, Any], headers: Mapping[str, str] | None = None
    ) -> httpx2.Response:
        try:
            text = json.dumps(body, default=_to_json)
        except (TypeError, ValueError, RecursionError) as error:
            raise InputError(f"The request is not JSON: {one_line(error)}.") from None
        return self._client.post(
            path, content=text, headers={"content-type": "application/json", **(headers or {})}, timeout=None
        )


def _to_json(value: Any) -> Any:
    """Convert an SDK's message or a numpy number, which `json` cannot write."""
    if hasattr(value, "model_dump"):
        return value.model_dump(mode="json", exclude_none=True)
    if hasattr(value, "tolist"):
        return value.tolist()
    raise TypeError(f"it holds a {type(value).__name__}")


def _body(response: httpx2.Response) -> dict[str, Any]:
    try:
        body = obj(response.json())
    except ValueError:
        body = {}
    if response.is_success and body and not body.get("error"):
        return body
    kind = InputError if response.status_code in (400, 401, 403, 404, 413, 422) else KnowdoError
    message = obj(body.get("error")).get("message") or response.text
    raise kind(f"HTTP {response.status_code}: {one_line(redact(str(message)))}")


def serve(options: GuardOptions, host: str, port: int, workers: int) -> bool:
    """Run the proxy and its status pages until it is stopped. Returns False if a worker could not start."""
    from knowdo.guard import server  # it needs the serve extra, which Guard does not

    pages = {"/": _status_page, "/status": _status_page, "/status.json": _status_json}
    return server.serve(options, host, port, workers, pages)


def _status_page(path: Path, about: str, settings: GuardSettings, remedies: Sequence[str]) -> HttpResponse:
    from knowdo.report.guard import status_page

    page = status_page(path, about, settings, remedies)
    return HttpResponse(200, _HTML_HEADERS, page.encode(errors="replace"))


def _status_json(path: Path, about: str, settings: GuardSettings, remedies: Sequence[str]) -> HttpResponse:
    from knowdo.report.guard import status_summary

    return as_json(200, status_summary(path, settings))
