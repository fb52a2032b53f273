"""Reading a provider's HTTP response as a reply, or as a failure of a known kind."""

import json
import math
import re
import time
from collections.abc import Mapping
from dataclasses import dataclass, replace
from email.utils import parsedate_to_datetime
from typing import Any, Literal

from knowdo.core.errors import one_line
from knowdo.core.model import ModelOutput, estimate_tokens
from knowdo.core.types import Json
from knowdo.providers import sse
from knowdo.providers.common import MalformedReply, WireFormat, limit_of, obj, objects

FailureKind = Literal[
    "rate", "money", "transient", "overflow", "policy", "auth", "missing", "generation", "tools", "request"
]
"""`generation` is output that the server could not parse; `tools` is a server or model that takes none."""


def _any(*patterns: str) -> re.Pattern[str]:
    return re.compile("|".join(patterns), re.I)


_GENERATION = _any(
    r"tool_use_failed|output_parse_failed|json_validate_failed",  # Groq
    r"error parsing tool call|tool call parsing failed|failed to parse (XML|JSON: )",  # Ollama
    r"XML syntax error on line|expected element type <|element <\w+> closed by",
    r"Failed to parse (input at pos|tool call)|does not match the expected \S+ format",  # llama.cpp
    r"Invalid diff: |Unexpected content at end of input",
    r"unexpected tokens remaining in message header|Unexpected token \d+ while expecting start",  # vLLM
    r"MALFORMED_FUNCTION_CALL|Model produced invalid sequence",  # Gemini, Bedrock
)
# Ollama passes on its JSON decoder's words, which under a 400 are about the request instead.
_BAD_JSON = _any(r"^invalid character '.{1,6}' (looking for|after|in) ", r"^unexpected end of JSON input")
_BILLING = _any(
    r"insufficient_(quota|balance)|credit_balance_exhausted|billing_(error|not_active|hard_limit)",
    r"(spend|usage)_limit_(exceeded|reached)|blocked_api_access",
    r"specified API usage limits|credit balance is too low|insufficient (balance|credits)",
    r"used all available credits|run out of credits|doesn't have any credits|monthly spending (limit|cap)",
    r"budget_exceeded|budget has been exceeded|key limit exceeded|prepayment credits are depleted",
)
_DAILY = _any(r"per[ -]?day|daily (limit|quota)")
_RATE = _any(
    r"rate_limit_(exceeded|error)|slow_down|RESOURCE_EXHAUSTED",
    r"ThrottlingException|ServiceQuotaExceededException",
)
_NEVER_FITS = _any(r"Request too large for \S")  # more tokens than a whole minute's allowance
_OVERFLOW = _any(
    r"context_length_exceeded|exceed_context_size_error|ContextWindowExceeded|request_too_large",
    r"maximum (context|prompt|model) length|(prompt|input) (is )?too long|too many input tokens",
    r"exceed(s|ed)? (the )?(\w+'s |available |maximum |max )?context (limit|size|window|length)",
    r"context (size|length|window) (has been |is |was )?exceeded",
    r"longer than the (model's )?context length|greater than max_model_len",
    r"exceeds the maximum number of tokens allowed|reduce the length of the messages",
    r"tokens \+ .?max_new_tokens.? must be|input token count (and|\+|plus) .?max_tokens",
)
_POLICY = _any(
    r"\b(invalid_prompt|content_policy_violation|content_filter|cyber_policy|bio_policy)\b",
    r"ResponsibleAIPolicyViolation|ContentPolicyViolation|PROHIBITED_CONTENT|content management policy",
    r"content filtering policy|Content Exists Risk|violates usage guidelines|data_inspection_failed",
)
_TOOL_USE = r"[`'\"]?(tools|tool[ _-](use|calling|calls?)|function[ _-]call(ing|s)|functions)\b[`'\"]?"
_TOOLS_FIELD = r"[`'\"\\\[ ]*tools(?![\w./\[])"
_NO_TOOLS = _any(
    r"--enable-auto-tool-choice|--tool-call-parser|requires --jinja",
    rf"(not|n't) support {_TOOL_USE}(?! (of|with (a|an|the|strict)|named)\b)",
    rf"No endpoints found that support {_TOOL_USE}",
    rf"(?<!parallel )(?<!forced )(?<![\w.]){_TOOL_USE}( param\w*| field)? (is |are )?"
    r"(currently )?(not (currently |yet )?(supported|enabled|available)|unsupported)",
    r"(unknown|unrecognized|unsupported|unexpected|extraneous) "
    rf"(name|field|param\w*|key|(request |keyword )?arguments?( supplied)?)(\(s\))?:?{_TOOLS_FIELD}",
    r"does not support parameters: [^\n]{0,200}'tools'",  # LiteLLM
    r"(?<![\w.])(body\.)?tools: Extra (inputs|fields)",
    r"extra_forbidden', 'loc': [(\[]('body', )?'tools',?[)\]]",
)
_IN_COMBINATION = _any(r"reasoning_effort|response.format|response mime type|json mode|logprobs")
_AUTH = _any(
    r"API key (not valid|expired)|(invalid|incorrect).api.key|API_KEY_INVALID|authentication_error",
    r"permission_error|location is not supported|UnrecognizedClientException|ExpiredTokenException",
)
_PARAMETERS = _any(r"No endpoints found that (support|can handle)")  # OpenRouter, under a 404
_MISSING = _any(
    r"not a valid model|model_(not_found|not_available|decommissioned)|invalid.model\b|not_found_error",
    r"DeploymentNotFound|unknown.model\b|Model Not (Exist|found)|model identifier is invalid",
    r"model \S+ (not found|does not exist)",
)
# Refusals that come under a 500, and that a second attempt would meet again.
_REFUSED = _any(
    r"jinja|TemplateError|chat.template|\btemplate: |raise_exception|roles must alternate",
    r"System (role not supported|message must be)|at row \d+, column \d+|Unable to generate parser",
    r"requires more (system |gpu )?memory|(unable|failed) to load (the )?model|error loading model",
    r"too large (for|to fit)|process has terminated[^\n]*(out of memory|unable to allocate)",
    r"unknown model architecture|(does not|doesn't) support|is not supported|Unsupported param",
    r"JSON schema conversion failed|Failed to parse (grammar|tools|messages)|Invalid tool_choice",
    r"Cannot (use|have) |prefill is incompatible|too large to process|UnsupportedParamsError",
)
_INVALID = _any(r"invalid_request_error|INVALID_ARGUMENT|BadRequestError|ValidationException")
_TRANSIENT_STATUSES = (408, 409, 424, 498, 499)
_MAX_MESSAGE = 2000  # characters of a message; the rest can only be an echo of the request or the output

MAX_DEPTH = 100

_SECONDS = {"ms": 1e-3, "s": 1, "m": 60, "h": 3600}
_DURATION = r"(\d{1,9}(?:\.\d+)?) ?(ms|[smh])"
_RETRY_HINT = re.compile(rf"(?:retry (?:in|after) |try again in |retryDelay': ')((?:{_DURATION})+)", re.I)


@dataclass(frozen=True)
class Failure:
    """A call that failed, and in what way."""

    kind: FailureKind
    status: int
    message: str
    param: str = ""
    wait: float | None = None
    """Seconds that the server asked us to wait."""
    raw: Any = None

    def __str__(self) -> str:
        return f"HTTP {self.status}: {one_line(self.message)}" if self.status else one_line(self.message)


def read(
    wire: WireFormat, status: int, headers: Mapping[str, str], text: str, sent: Json | None = None
) -> ModelOutput | Failure:
    """The reply in an HTTP response, or its failure.

    Status 200 proves nothing: an error can come in the body, in a choice or in mid-stream. `sent` is the
    request's body. Its token limit tells whether a reply with no finish reason was cut.
    """
    ok = 200 <= status < 300
    try:
        body = wire.assemble(sse.events(text)) if ok and sse.is_stream(text) else _decode(text)
        error = body.get("error") or next(iter(objects(body.get("choices"))), {}).get("error")
        error = error or (body if body.get("object") == "error" else None)
        if _too_deep(body):
            raise MalformedReply(f"the body is nested deeper than {MAX_DEPTH} levels")
        if ok and not error:
            return _mark_length_cutoff(wire.parse(body), body, limit_of(sent or {}))
    except MalformedReply as problem:
        if ok:
            return Failure("transient", status, f"{problem}: {one_line(text, 80)!r}")
        return _classify(status, headers, {"message": text[:1000]}, None)
    error = error or body.get("detail") or body
    return _classify(status, headers, error if isinstance(error, dict) else {"message": error}, body)


def failure_kind(status: int, message: str, codes: str, waits: bool) -> FailureKind:
    """Classify an error. `codes` are its other fields, as text. `waits` says that it names a wait."""
    message = message[:_MAX_MESSAGE]
    said = f"{message}\n{codes}"
    # First, since such an error quotes the model's output, which may hold any words.
    if _GENERATION.search(said) or (status not in range(400, 500) and _BAD_JSON.search(message)):
        return "generation"
    if _BILLING.search(said) or (status == 402 and not waits):
        return "money"
    if status == 429 and ("PerDay" in codes or (_DAILY.search(message) and not waits)):
        return "money"
    if status == 413 or _NEVER_FITS.search(message):
        return "overflow"
    if status in (402, 429) or _RATE.search(said):
        return "rate"
    if _OVERFLOW.search(said):
        return "overflow"
    if _POLICY.search(said) or (status == 403 and re.search("moderation|flagged", message)):
        return "policy"
    if status != 401 and _NO_TOOLS.search(message) and not _IN_COMBINATION.search(said):
        return "tools"
    if status in (401, 403) or _AUTH.search(said):
        return "auth"
    if _PARAMETERS.search(message):
        return "request"
    if status in (404, 405, 410) or 300 <= status < 400 or (status <= 500 and _MISSING.search(said)):
        return "missing"
    if status < 300:
        return "request" if _INVALID.search(codes) or _REFUSED.search(message) else "transient"
    if status == 501 or (status == 500 and _REFUSED.search(message)):
        return "request"
    return "transient" if status in _TRANSIENT_STATUSES or status >= 500 else "request"


def _mark_length_cutoff(reply: ModelOutput, body: Json, limit: int | None) -> ModelOutput:
    """A reply that gives no finish reason and used all its tokens was cut off."""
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
        raise MalformedReply("the body is not JSON") from None
    body = body[0] if isinstance(body, list) and body else body  # Gemini wraps errors in a list
    if not isinstance(body, dict):
        raise MalformedReply("the body is not a JSON object")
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
    wait = _retry_after(headers, f"{message} {details}")
    kind = failure_kind(inner if status < 300 and inner else status, message, codes, wait is not None)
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


def _retry_after(headers: Mapping[str, str], text: str) -> float | None:
    spans = re.findall(_DURATION, hint[1].lower()) if (hint := _RETRY_HINT.search(text)) else []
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
