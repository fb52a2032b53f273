"""What kind of failure an error is, by its status, its codes and the words that providers use."""

import re
from typing import Literal

Kind = Literal[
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
_MONEY = _any(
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
_PASSING = (408, 409, 424, 498, 499)
_READ = 2000  # characters of a message; the rest can only be an echo of the request or the output


def kind_of(status: int, message: str, codes: str, waits: bool) -> Kind:
    """`codes` are the error's other fields, as text. `waits` says that the server named a wait."""
    message = message[:_READ]
    said = f"{message}\n{codes}"
    # First, since such an error quotes the model's output, which may hold any words.
    if _GENERATION.search(said) or (status not in range(400, 500) and _BAD_JSON.search(message)):
        return "generation"
    if _MONEY.search(said) or (status == 402 and not waits):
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
    return "transient" if status in _PASSING or status >= 500 else "request"
