"""A model that Inspect AI reaches, with that library's providers, keys and retries."""

import json
import os
from typing import Any, Final, cast

from inspect_ai import model as theirs
from inspect_ai import tool

from knowdo.core.conversation import Message, ToolCall, assistant_message
from knowdo.core.errors import InputError, one_line
from knowdo.core.model import ModelOutput, Request, StopReason, Usage
from knowdo.core.parsing import split_reasoning
from knowdo.core.seeds import derive_seed
from knowdo.core.types import Json
from knowdo.models.endpoint import key_for, secrets_in, without_secrets
from knowdo.models.http import DEFAULT_MAX_TOKENS
from knowdo.models.secrets import hiding, redact
from knowdo.models.settings import InspectSettings
from knowdo.providers.common import joined, text_of

_FINISH: dict[str, StopReason] = {
    "max_tokens": "length",
    "model_length": "length",
    "content_filter": "refused",
}
_SELF_HOSTED = ("openai-api", "azureai", "bedrock", "vllm", "sglang", "ollama", "llama-cpp-python")
"""Providers whose key variable is one for a server of the user's own."""
_WHOLE: Final = "inspect"
"""In a turn that called tools, Inspect's own message, which may hold signatures."""


class InspectModel:
    def __init__(self, source: Any, base_url: str | None, settings: InspectSettings) -> None:
        """`source` is a name, or one of Inspect's models, whose own configuration then holds."""
        key = _key(source, base_url, settings) if isinstance(source, str) else None
        try:
            self._model = theirs.get_model(
                source, base_url=base_url, api_key=key, memoize=False, **settings.arguments
            )
        except Exception as error:
            raise InputError(f"Inspect cannot open {source}: {one_line(redact(str(error)))}") from None
        self._config = theirs.GenerateConfig(
            temperature=settings.temperature,
            max_tokens=self._model.config.max_tokens or DEFAULT_MAX_TOKENS,
            max_connections=settings.concurrency,
            max_retries=settings.retries,
        )
        url = self._model.api.base_url
        own = self._model.config.model_dump(mode="json", exclude_none=True, exclude={"extra_headers"})
        if "extra_body" in own:  # it may hold a key
            own["extra_body"] = f"{derive_seed(json.dumps(own['extra_body'], sort_keys=True)):x}"
        self.identity: Json = {**({"base-url": without_secrets(url)} if url else {}), **own}
        self._hide = hiding([self._model.api.api_key or "", *secrets_in(url or "")])

    def check(self, request: Request) -> None:
        """Only the provider knows its limits."""

    async def generate(self, request: Request) -> ModelOutput:
        try:
            return await asked(self._model, request, self._config)
        except Exception as error:
            said = one_line(self._hide(redact(f"{type(error).__name__}: {error}"))[-2000:])
            if getattr(error, "status_code", None) in (401, 403):
                raise InputError(f"The provider refused access ({said}). Check its key.") from None
            return ModelOutput(finish="error", detail=said)

    async def close(self) -> None:
        """A model that the user passed stays open for their use."""


def _key(source: str, base_url: str | None, settings: InspectSettings) -> str | None:
    """The key for Inspect, which would send a provider's own to any address. None leaves it to choose."""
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


async def asked(model: theirs.Model, request: Request, config: theirs.GenerateConfig) -> ModelOutput:
    own = theirs.GenerateConfig(temperature=request.config.temperature, max_tokens=request.config.max_tokens)
    output = await model.generate(
        [_message(one) for one in request.messages],
        [_tool(one["function"]) for one in request.tools],
        "any" if request.config.must_call else None,
        config.merge(own),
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
    whole = {_WHOLE: message.model_dump(mode="json", exclude={"id"})}
    return ModelOutput(
        text,
        joined(*thoughts, inline),
        calls,
        _FINISH.get(output.stop_reason, "stop"),
        _usage(usage) if usage else None,
        turn=cast(Message, {**assistant_message(text, calls), **whole}) if calls else None,
    )


def _usage(usage: theirs.ModelUsage) -> Usage:
    cached = usage.input_tokens_cache_read or 0
    read = usage.input_tokens + cached + (usage.input_tokens_cache_write or 0)
    return Usage(read, usage.output_tokens, cached, usage.reasoning_tokens or 0)


def _message(message: Message) -> theirs.ChatMessage:
    role, text = message["role"], text_of(message.get("content"))
    if _WHOLE in message:
        return theirs.ChatMessageAssistant.model_validate(message[_WHOLE])
    if role == "tool":
        return theirs.ChatMessageTool(content=text, tool_call_id=message["tool_call_id"])
    if role != "assistant":
        return (theirs.ChatMessageUser if role == "user" else theirs.ChatMessageSystem)(content=text)
    made = (ToolCall(one["id"], **one["function"]) for one in message.get("tool_calls") or ())
    calls = [tool.ToolCall(one.id, one.name, one.parsed() or {}) for one in made]
    return theirs.ChatMessageAssistant(content=text, tool_calls=calls or None)


def _tool(function: Json) -> tool.ToolInfo:
    parameters = tool.ToolParams.model_validate(function.get("parameters") or {})
    return tool.ToolInfo(
        name=function["name"], description=function.get("description", ""), parameters=parameters
    )
