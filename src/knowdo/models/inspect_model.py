"""A model that is called through Inspect AI, with that library's providers, keys and retries."""

import json
import os
from typing import Any, Final, cast

from inspect_ai import model as inspect_api
from inspect_ai import tool

from knowdo.core.conversation import Message, ToolCall, assistant_message
from knowdo.core.errors import InputError, one_line
from knowdo.core.model import ModelOutput, Request, StopReason, Usage
from knowdo.core.seeds import derive_seed
from knowdo.core.thinking import split_reasoning
from knowdo.core.types import Json
from knowdo.models.endpoint import key_for, secrets_in, without_secrets
from knowdo.models.http import DEFAULT_MAX_TOKENS
from knowdo.models.secrets import redact, redactor_for
from knowdo.models.settings import InspectSettings
from knowdo.providers.common import join_lines, text_of

_STOP_REASONS: dict[str, StopReason] = {
    "max_tokens": "length",
    "model_length": "length",
    "content_filter": "refused",
}
_SELF_HOSTED = ("openai-api", "azureai", "bedrock", "vllm", "sglang", "ollama", "llama-cpp-python")
"""Providers whose key variable is one for a server of the user's own."""
_NATIVE_KEY: Final = "inspect"
"""The key under which a turn that called tools keeps Inspect's own message, which may hold signatures."""


class InspectModel:
    """Adapts one of Inspect's models to knowdo's `Model` protocol."""

    def __init__(self, source: Any, base_url: str | None, settings: InspectSettings) -> None:
        """`source` is a model's name, or an Inspect model object, whose own configuration then applies."""
        key = _api_key(source, base_url, settings) if isinstance(source, str) else None
        try:
            self._model = inspect_api.get_model(
                source, base_url=base_url, api_key=key, memoize=False, **settings.arguments
            )
        except Exception as error:
            raise InputError(f"Inspect cannot open {source}: {one_line(redact(str(error)))}") from None
        self._config = inspect_api.GenerateConfig(
            temperature=settings.temperature,
            max_tokens=self._model.config.max_tokens or DEFAULT_MAX_TOKENS,
            max_connections=settings.concurrency,
            max_retries=settings.retries,
        )
        url = self._model.api.base_url
        config = self._model.config.model_dump(mode="json", exclude_none=True, exclude={"extra_headers"})
        if "extra_body" in config:  # it may hold a key
            config["extra_body"] = f"{derive_seed(json.dumps(config['extra_body'], sort_keys=True)):x}"
        self.identity: Json = {**({"base-url": without_secrets(url)} if url else {}), **config}
        self._hide = redactor_for([self._model.api.api_key or "", *secrets_in(url or "")])

    def check(self, request: Request) -> None:
        """Only the provider knows its limits."""

    async def generate(self, request: Request) -> ModelOutput:
        """Return the model's reply. Refused access ends the run, and any other failure only this call."""
        try:
            return await generate_with_inspect(self._model, request, self._config)
        except Exception as error:
            detail = one_line(self._hide(redact(f"{type(error).__name__}: {error}"))[-2000:])
            if getattr(error, "status_code", None) in (401, 403):
                raise InputError(f"The provider refused access ({detail}). Check its key.") from None
            return ModelOutput(finish="error", detail=detail)

    async def close(self) -> None:
        """A model that the user passed stays open for their use."""


def _api_key(source: str, base_url: str | None, settings: InspectSettings) -> str | None:
    """The key to give Inspect, which would send a provider's key to any address. None lets it choose."""
    provider, _, rest = source.partition("/")
    url = base_url or os.environ.get(f"{provider.upper()}_BASE_URL")
    has_own_key = provider in _SELF_HOSTED or rest.startswith(("azure/", "bedrock/", "vertex/"))
    if not settings.key_variable and (has_own_key or not url):
        return None
    if provider == "anthropic" and os.environ.get("ANTHROPIC_AUTH_TOKEN"):
        raise InputError(
            "Inspect would send ANTHROPIC_AUTH_TOKEN to this server. Unset it, or use anthropic:NAME."
        )
    return key_for(url or "", settings.key_variable)[1] or "none"


async def generate_with_inspect(
    model: inspect_api.Model, request: Request, config: inspect_api.GenerateConfig
) -> ModelOutput:
    """Send one request to an Inspect model, and convert its output."""
    overrides = inspect_api.GenerateConfig(
        temperature=request.config.temperature, max_tokens=request.config.max_tokens
    )
    output = await model.generate(
        [_to_inspect_message(one) for one in request.messages],
        [_to_inspect_tool(one["function"]) for one in request.tools],
        "any" if request.config.must_call else None,
        config.merge(overrides),
    )
    if output.error or output.empty:
        return ModelOutput(finish="error", detail=one_line(output.error or "the reply has no choice"))
    message, usage = output.message, output.usage
    parts = () if isinstance(message.content, str) else message.content
    thoughts = (one.reasoning for one in parts if one.type == "reasoning" and not one.redacted)
    inline, text = split_reasoning(message.text)
    calls = tuple(
        ToolCall(call.id, call.function, call.parse_error or json.dumps(call.arguments))
        for call in message.tool_calls or ()
    )
    native = {_NATIVE_KEY: message.model_dump(mode="json", exclude={"id"})}
    return ModelOutput(
        text,
        join_lines(*thoughts, inline),
        calls,
        _STOP_REASONS.get(output.stop_reason, "stop"),
        _usage(usage) if usage else None,
        turn=cast(Message, {**assistant_message(text, calls), **native}) if calls else None,
    )


def _usage(usage: inspect_api.ModelUsage) -> Usage:
    cached = usage.input_tokens_cache_read or 0
    input_tokens = usage.input_tokens + cached + (usage.input_tokens_cache_write or 0)
    return Usage(input_tokens, usage.output_tokens, cached, usage.reasoning_tokens or 0)


def _to_inspect_message(message: Message) -> inspect_api.ChatMessage:
    role, text = message["role"], text_of(message.get("content"))
    if _NATIVE_KEY in message:
        return inspect_api.ChatMessageAssistant.model_validate(message[_NATIVE_KEY])
    if role == "tool":
        return inspect_api.ChatMessageTool(content=text, tool_call_id=message["tool_call_id"])
    if role != "assistant":
        return (inspect_api.ChatMessageUser if role == "user" else inspect_api.ChatMessageSystem)(
            content=text
        )
    parsed = (ToolCall(one["id"], **one["function"]) for one in message.get("tool_calls") or ())
    calls = [tool.ToolCall(one.id, one.name, one.parsed() or {}) for one in parsed]
    return inspect_api.ChatMessageAssistant(content=text, tool_calls=calls or None)


def _to_inspect_tool(function: Json) -> tool.ToolInfo:
    parameters = tool.ToolParams.model_validate(function.get("parameters") or {})
    return tool.ToolInfo(
        name=function["name"], description=function.get("description", ""), parameters=parameters
    )
