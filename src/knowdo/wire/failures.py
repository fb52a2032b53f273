"""Reading an HTTP response as either a reply or a failure of a known class."""

import json
import math
import re
import time
from collections.abc import Mapping
from dataclasses import dataclass
from email.utils import parsedate_to_datetime
from typing import Any, Literal

from knowdo.core.calls import Json, Reply
from knowdo.core.errors import one_line
from knowdo.wire import sse
from knowdo.wire.common import Format, Malformed, obj, objects

Kind = Literal[
    "rate", "money", "transient", "overflow", "policy", "auth", "missing", "generation", "tools", "request"
]

MAX_DEPTH = 100

_MONEY = {
    "insufficient_quota",
    "credit_balance_exhausted",
    "organization_spend_limit_exceeded",
    "project_spend_limit_exceeded",
    "organization_usage_limit_exceeded",
    "enforced_spend_limit_reached",
    "contract_spend_limit_reached",
    "billing_error",
}
_POLICY = {"invalid_prompt", "content_policy_violation", "content_filter", "cyber_policy", "bio_policy"}
_RATE = {"rate_limit_exceeded", "slow_down", "RESOURCE_EXHAUSTED", "rate_limit_error"}
_OVERFLOW = re.compile(
    "context_length_exceeded|exceed_context_size_error|maximum context length|(prompt|input) is too long"
    "|exceed context limit|exceeds the available context size|exceeds the maximum number of tokens allowed"
    "|exceeds the context window",
    re.I,
)


@dataclass(frozen=True)
class Failure:
    kind: Kind
    status: int
    message: str
    param: str = ""
    wait: float | None = None
    """Seconds that the server asked us to wait."""
    raw: Any = None

    def __str__(self) -> str:
        return f"HTTP {self.status}: {one_line(self.message)}" if self.status else one_line(self.message)


def read(wire: Format, status: int, headers: Mapping[str, str], text: str) -> Reply | Failure:
    """Status 200 proves nothing: an error can come in the body, in a choice or in mid-stream."""
    ok = 200 <= status < 300
    try:
        body = wire.assemble(sse.events(text)) if ok and sse.is_stream(text) else _decode(text)
        error = body.get("error") or next(iter(objects(body.get("choices"))), {}).get("error")
        if _too_deep(body):
            raise Malformed(f"the body is nested deeper than {MAX_DEPTH} levels")
        if ok and not error:
            return wire.parse(body)
    except Malformed as problem:
        if ok:
            return Failure("transient", status, f"{problem}: {one_line(text, 80)!r}")
        return _classify(status, headers, {"message": text[:1000]}, None)
    error = error or body.get("detail") or body
    return _classify(status, headers, error if isinstance(error, dict) else {"message": error}, body)


def _decode(text: str) -> Json:
    try:
        body = json.loads(text.removeprefix("\ufeff"))
    except (ValueError, RecursionError):
        raise Malformed("the body is not JSON") from None
    body = body[0] if isinstance(body, list) and body else body  # Gemini wraps errors in a list
    if not isinstance(body, dict):
        raise Malformed("the body is not a JSON object")
    return body


def _too_deep(body: Json) -> bool:
    level: list[Any] = [body]
    for _ in range(MAX_DEPTH):
        inside = (child for v in level for child in (v.values() if isinstance(v, dict) else v))
        if not (level := [child for child in inside if isinstance(child, dict | list)]):
            return False
    return True


def _classify(status: int, headers: Mapping[str, str], error: Json, raw: Any) -> Failure:
    message = str(error.get("message") or error)
    details = error.get("details")
    names = {str(error.get(field)) for field in ("code", "type", "status")} | {
        str(obj(details).get("error_code"))
    }
    inner = next((int(name) for name in names if re.fullmatch("[45][0-9][0-9]", name)), None)
    code = inner if status < 300 and inner else status
    wait = _wait(headers, f"{message} {details}")
    kind: Kind
    if (
        names & _MONEY
        or (code == 402 and wait is None)
        or re.search("specified API usage limits|credit balance is too low", message)
        or (code == 429 and "PerDay" in str(details))
    ):
        kind = "money"
    elif code in (402, 429) or names & _RATE:
        kind = "rate"
    elif _OVERFLOW.search(f"{message} {names}"):
        kind = "overflow"
    elif names & _POLICY or (code == 403 and re.search("moderation|flagged", message)):
        kind = "policy"
    elif names & {"tool_use_failed", "output_parse_failed"}:
        kind = "generation"
    elif code in (401, 403) or re.search("API key not valid|invalid.api.key", f"{message} {names}", re.I):
        kind = "auth"
    elif (
        code in (404, 405)
        or 300 <= code < 400
        or re.search("not a valid model|model_not_found", f"{message} {names}")
    ):
        kind = "missing"
    elif code in (408, 409) or code >= 500 or (code < 300 and "invalid_request_error" not in names):
        kind = "transient"
    else:
        kind = "request"
    return Failure(kind, status, message, str(error.get("param") or ""), wait, raw)


def _wait(headers: Mapping[str, str], text: str) -> float | None:
    hinted = re.search(r"(?:retry in |retryDelay': ')(\d+(?:\.\d+)?)s", text)
    after = headers.get("retry-after", "")
    for value, scale in (
        (headers.get("retry-after-ms", ""), 1e-3),
        (after, 1),
        (hinted[1] if hinted else "", 1),
    ):
        try:
            seconds = float(value) * scale
        except ValueError:
            try:
                seconds = parsedate_to_datetime(value).timestamp() - time.time()
            except (ValueError, OverflowError):
                continue
        if math.isfinite(seconds):
            return max(seconds, 0.0)
    return None
