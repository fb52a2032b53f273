"""Reading an HTTP response as either a reply or a failure of a known class."""

import json
import math
import re
import time
from collections.abc import Mapping
from dataclasses import dataclass, replace
from email.utils import parsedate_to_datetime
from typing import Any

from knowdo.core.calls import Json, Reply, estimate_tokens
from knowdo.core.errors import one_line
from knowdo.wire import sse
from knowdo.wire.common import Format, Malformed, limit_of, obj, objects
from knowdo.wire.error_kinds import Kind as Kind
from knowdo.wire.error_kinds import kind_of

MAX_DEPTH = 100

_SECONDS = {"ms": 1e-3, "s": 1, "m": 60, "h": 3600}
_SPAN = r"(\d{1,9}(?:\.\d+)?) ?(ms|[smh])"
_HINT = re.compile(rf"(?:retry (?:in|after) |try again in |retryDelay': ')((?:{_SPAN})+)", re.I)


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


def read(
    wire: Format, status: int, headers: Mapping[str, str], text: str, sent: Json | None = None
) -> Reply | Failure:
    """Status 200 proves nothing: an error can come in the body, in a choice or in mid-stream.

    `sent` is the request's body. Its token limit tells whether a reply with no finish reason was cut.
    """
    ok = 200 <= status < 300
    try:
        body = wire.assemble(sse.events(text)) if ok and sse.is_stream(text) else _decode(text)
        error = body.get("error") or next(iter(objects(body.get("choices"))), {}).get("error")
        error = error or (body if body.get("object") == "error" else None)
        if _too_deep(body):
            raise Malformed(f"the body is nested deeper than {MAX_DEPTH} levels")
        if ok and not error:
            return _ended(wire.parse(body), body, limit_of(sent or {}))
    except Malformed as problem:
        if ok:
            return Failure("transient", status, f"{problem}: {one_line(text, 80)!r}")
        return _classify(status, headers, {"message": text[:1000]}, None)
    error = error or body.get("detail") or body
    return _classify(status, headers, error if isinstance(error, dict) else {"message": error}, body)


def _ended(reply: Reply, body: Json, limit: int | None) -> Reply:
    choice = next(iter(objects(body.get("choices"))), {})
    stated = choice.get("finish_reason") or any(map(body.get, ("stop_reason", "status", "done_reason")))
    if stated or not limit or reply.finish != "stop":
        return reply
    written = "".join([reply.reasoning, reply.text, *(call.arguments for call in reply.tool_calls)])
    used = reply.usage.output if reply.usage else estimate_tokens(written)
    return replace(reply, finish="length") if used >= limit else reply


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
    message, details, param = _message(error), error.get("details"), str(error.get("param") or "")
    holders = (error, obj(raw), obj(error.get("innererror")), obj(error.get("metadata")))
    fields = ("code", "type", "status", "__type", "error_type")
    names = [str(holder[field]) for holder in holders for field in fields if holder.get(field)]
    inner = next((int(name) for name in names if re.fullmatch("[45][0-9][0-9]", name)), None)
    codes = " ".join([*names, param, headers.get("x-amzn-errortype", ""), str(details or "")])
    wait = _wait(headers, f"{message} {details}")
    kind = kind_of(inner if status < 300 and inner else status, message, codes, wait is not None)
    return Failure(kind, status, message, param, wait, raw)


def _message(error: Json) -> str:
    message = error.get("message") or error
    # A validation error quotes the request too, whose words must not be taken for the server's.
    problems = objects(obj(message).get("detail") or message)
    if problems and all(isinstance(one.get("loc"), list) and "msg" in one for one in problems):
        return "; ".join(f"{'.'.join(map(str, one['loc']))}: {one['msg']}" for one in problems)
    # OpenRouter says only "Provider returned error", and keeps the provider's words apart.
    behind = obj(error.get("metadata")).get("raw")
    return f"{message}: {behind}" if behind else str(message)


def _wait(headers: Mapping[str, str], text: str) -> float | None:
    spans = re.findall(_SPAN, hint[1].lower()) if (hint := _HINT.search(text)) else []
    hinted = str(sum(float(number) * _SECONDS[unit] for number, unit in spans)) if spans else ""
    after = headers.get("retry-after", "")
    for value, scale in (
        (headers.get("retry-after-ms", ""), 1e-3),
        (after, 1),
        (hinted, 1),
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
