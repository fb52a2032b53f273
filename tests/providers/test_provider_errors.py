"""Providers' errors in their own words: which kind each is, and what is learnt from it."""

import json

import pytest

from knowdo.models.adapt import new_adapter
from knowdo.providers import chat
from knowdo.providers.errors import read

from loopback import Response, failure

pytestmark = pytest.mark.usefixtures("undrawn")

EXTRA = {"type": "extra_forbidden", "msg": "Extra inputs are not permitted", "input": "prompt is too long"}
KINDS = {
    "generation": [
        (
            500,
            "error parsing tool call: raw='{\"q\": \"the prompt is too long\"]', err=invalid character ']'",
        ),
        (500, "XML syntax error on line 7: element <parameter> closed by </function>"),
        (500, "invalid character 'c' looking for beginning of value"),
        (500, "Failed to parse input at pos 184: <tool_call>"),
        (500, "The model produced output that does not match the expected peg-native format"),
        (200, "Failed to parse tool call arguments as JSON"),
    ],
    "tools": [
        (400, "registry.ollama.ai/library/gemma:2b does not support tools"),
        (400, '"auto" tool choice requires --enable-auto-tool-choice and --tool-call-parser to be set'),
        (500, "tools param requires --jinja flag"),
        (500, "Unsupported param: tools"),
        (404, "No endpoints found that support tool use."),
        (400, "Unrecognized request argument supplied: tools"),
        (400, 'Invalid JSON payload received. Unknown name "tools": Cannot find field.'),
        (400, "Function calling is not enabled for models/gemma-3-12b-it"),
        (400, "`tool calling` is not supported with this model"),
        (400, "This model doesn't support tool use."),
        (400, "Unsupported parameter: 'tools' is not supported with this model."),
        (422, {"message": {"detail": [{**EXTRA, "loc": ["body", "tools"]}]}}),
    ],
    "request": [
        (400, "Invalid schema for function 'f': 'x' is not supported in tools[0].function.parameters"),
        (400, "Unknown parameter: 'tools[0].function.strict'."),
        (400, "Unknown name \"const\" at 'tools[0].function_declarations[0]'"),
        (400, "Function tools with reasoning_effort are not supported for m in /v1/chat/completions"),
        (400, "This model does not support tool_choice"),
        (400, "Parallel tool calls are not supported"),
        (400, "invalid character 'c' looking for beginning of value"),
        (404, "No endpoints found that support the provided 'tool_choice' value."),
        (422, {"message": {"detail": [{**EXTRA, "loc": ["body", "tools", 0, "strict"]}]}}),
        (500, "Jinja Exception: Conversation roles must alternate user/assistant/user/assistant"),
        (500, 'template: :3:9: executing "" at <.Foo>: can\'t evaluate field Foo'),
        (500, "model requires more system memory (9.1 GiB) than is available (3.2 GiB)"),
    ],
    "overflow": [
        (400, "the input length exceeds the context length"),
        (500, "Context size has been exceeded."),
        (400, "This model's maximum prompt length is 131072 but the request contains 200000 tokens."),
        (403, "Input validation error: `inputs` tokens + `max_new_tokens` must be <= 4097."),
        (400, "Input is too long for requested model."),
        (400, "The decoder prompt (length 9) is longer than the maximum model length of 8."),
        (413, {"message": "Request too large for model `m`", "code": "rate_limit_exceeded"}),
        (400, {"message": "Provider returned error", "metadata": {"raw": "prompt is too long"}}),
    ],
    "money": [
        (403, "Your team has either used all available credits or reached its monthly spending limit."),
        (402, "Insufficient Balance"),
        (429, "Rate limit exceeded: free-models-per-day"),
        (400, {"message": "Blocked", "code": "blocked_api_access"}),
    ],
    "rate": [(429, "Too many tokens, please wait."), (400, {"message": "No", "type": "ThrottlingException"})],
    "policy": [
        (400, {"message": "Filtered", "innererror": {"code": "ResponsibleAIPolicyViolation"}}),
        (400, "Content Exists Risk"),
        (403, "Content violates usage guidelines."),
    ],
    "auth": [
        (400, "Incorrect API key provided: x."),
        (400, "User location is not supported for the API use."),
    ],
    "missing": [
        (400, "Model Not Exist"),
        (400, "Invalid model: m"),
        (400, "The provided model identifier is invalid."),
        (400, {"message": "Gone", "code": "model_decommissioned"}),
    ],
    "transient": [
        (503, "Loading model"),
        (498, "Flex tier capacity exceeded"),
        (500, "an error was encountered while running the model: unexpected EOF"),
        (500, "The server had an error while processing your request."),
    ],
}


def refusal(error, status=400):
    return read(chat.FORMAT, status, {}, json.dumps({"error": error}))


@pytest.mark.parametrize("kind", KINDS)
def test_errors_are_sorted(kind):
    for status, error in KINDS[kind]:
        for shaped in (error, {"message": error}) if isinstance(error, str) else (error,):
            assert refusal(shaped, status).kind == kind, error


def test_a_wait_is_read_from_the_message():
    for words, wait in (
        ("try again in 1m2.5s.", 62.5),
        ("try again in 20ms", 0.02),
        ("retry after 6 seconds", 6),
    ):
        assert refusal(f"Please {words}", 429).wait == wait


def test_output_that_a_server_cannot_parse_is_invalid_and_not_retried(probe):
    found, server = probe(lambda body: Response({"error": KINDS["generation"][0][1]}, 500), horizon=2)
    assert found["outcomes"]["invalid"] == len(server.bodies) == 2


@pytest.mark.parametrize(
    "message",
    [
        "max_tokens is too large: 9000. This model supports at most 4096 completion tokens, not 9000.",
        "max_tokens: 9000 > 4096, which is the maximum allowed number of output tokens for m-3-5",
        "`max_tokens` must be less than or equal to `4096`",
        "Invalid max_tokens value, the valid range of max_tokens is [1, 4096]",
        "maxOutputTokens is 9000 but the supported range is from 1 (inclusive) to 4097 (exclusive)",
        "The maximum tokens you requested exceeds the model limit of 4096.",
        "Invalid 'max_tokens': integer above maximum value. Expected a value <= 4,096, but got 9000 instead.",
    ],
)
def test_a_cap_that_an_error_names_is_used_and_noted(probe, message):
    def answer(body):
        return failure(400, message) if body["max_tokens"] > 4096 else "ACTION: blue"

    found, server = probe(answer, horizon=2, max_tokens=9000)
    assert [body["max_tokens"] for body in server.bodies] == [9000, 4096, 4096]
    assert found["outcomes"]["ok"] == 2 and "at most 4,096 tokens" in found["notes"][0]


@pytest.mark.parametrize(
    ("name", "message", "dropped"),
    [
        ("temperature", "'temperature' does not support 0.5. Only the default (1) value is supported.", True),
        ("temperature", "`temperature` may only be set to 1 when thinking is enabled.", True),
        ("temperature", "invalid temperature: only 1 is allowed for this model", True),
        ("temperature", "extraneous key [temperature] is not permitted", True),
        ("temperature", "temperature: the supported range is 0 to 0.4", False),
        ("reasoning_effort", "Unsupported parameter: 'reasoning_effort' is not supported here.", True),
        ("reasoning_effort", "Model m does not support parameter reasoningEffort.", True),
        ("reasoning_effort", '"llama3.2" does not support thinking', True),
        ("reasoning_effort", "reasoning_effort is not enabled for this model", True),
        ("reasoning_effort", "Unsupported value: 'reasoning_effort' does not support 'low'.", False),
        ("reasoning_effort", "reasoning_effort low is not supported", False),
        ("reasoning_effort", "Function tools with reasoning_effort are not supported", False),
        ("reasoning", "Unsupported parameter: 'reasoning.effort' is not supported with this model.", True),
        ("output_config", "This model does not support the effort parameter.", True),
        ("output_config", "This model does not support effort level 'low'.", False),
        ("chat_template_kwargs", "Unrecognized request argument supplied: chat_template_kwargs", True),
        ("chat_template_kwargs", "invalid type for chat_template_kwargs (expected boolean)", False),
    ],
)
def test_a_parameter_is_dropped_only_if_the_model_has_none(name, message, dropped):
    adapter = new_adapter("openai", "")
    body = {name: {"temperature": 0.5, "reasoning_effort": "low"}.get(name, {"effort": "low"})}
    assert adapter.learn(body, refusal(message)) == dropped
    sent, notes = adapter.apply(body)
    assert (name not in sent) == bool(notes) == dropped


def test_a_limit_below_the_least_is_raised():
    adapter, body = new_adapter("responses", ""), {"max_output_tokens": 4}
    error = refusal("Invalid 'max_output_tokens': Expected a value >= 16, but got 4 instead.")
    assert adapter.learn(body, error) and adapter.apply(body)[0] == {"max_output_tokens": 16}
    assert not adapter.learn(adapter.apply(body)[0], error)
