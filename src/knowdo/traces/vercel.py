"""The `ai.*` attributes of the Vercel AI SDK's spans. From version 7 it can write GenAI attributes itself."""

from knowdo.core.types import Json
from knowdo.providers.common import drop_none, obj
from knowdo.traces.spans import Span
from knowdo.traces.values import as_list, as_name, decode_json, first_value, is_truncated_json

_MARKS = frozenset({"ai.operationId", "ai.prompt.messages", "ai.prompt", "ai.toolCall.name", "ai.model.id"})
_METADATA = ("ai.telemetry.metadata.", "ai.settings.context.", "ai.settings.runtimeContext.")


def is_vercel(span: Span) -> bool:
    """Whether the AI SDK wrote the span's content, in attributes of its own."""
    return not _MARKS.isdisjoint(span.attributes) and "gen_ai.input.messages" not in span.attributes


def from_vercel(span: Span) -> Span:
    """A span of the AI SDK with the attributes of the GenAI conventions."""
    own = span.attributes
    operation = (as_name(first_value(own, "ai.operationId", "operation.name")) or span.name).partition(" ")[0]
    attributes = {name: value for name, value in own.items() if not name.startswith("ai.")}
    attributes["metadata"] = {
        name.removeprefix(prefix): value
        for name, value in own.items()
        if name.startswith(_METADATA)
        for prefix in _METADATA
        if name.startswith(prefix)
    }
    attributes["gen_ai.agent.name"] = own.get("ai.telemetry.functionId")
    if "ai.toolCall.name" in own:
        result = first_value(own, "ai.toolCall.result", "ai.toolCall.output")
        attributes |= {
            "gen_ai.operation.name": "execute_tool",
            "gen_ai.tool.name": own["ai.toolCall.name"],
            "gen_ai.tool.call.id": own.get("ai.toolCall.id"),
            "gen_ai.tool.call.arguments": first_value(own, "ai.toolCall.args", "ai.toolCall.input"),
            "gen_ai.tool.call.result": text if isinstance(text := decode_json(result), str) else result,
        }
    elif operation.startswith(("ai.embed", "ai.rerank")):
        attributes["gen_ai.operation.name"] = "embedding" if "embed" in operation else "reranker"
    else:
        # The span of a whole `generateText` repeats the last reply of the calls under it.
        is_call = "ai.prompt.messages" in own or operation.endswith((".doGenerate", ".doStream"))
        attributes["gen_ai.operation.name"] = "chat" if is_call else "invoke_agent"
        attributes["gen_ai.input.messages"] = first_value(own, "ai.prompt.messages", "ai.prompt")
        attributes["gen_ai.output.messages"] = _reply(own)
        attributes["gen_ai.tool.definitions"] = own.get("ai.prompt.tools")
        attributes["gen_ai.request.model"] = first_value(own, "gen_ai.request.model", "ai.model.id")
    return span._replace(attributes=attributes, format="Vercel AI SDK", written=own)


def _reply(own: Json) -> Json | str | None:
    """The reply as a message, or the JSON of its calls if that was cut short. Version 3 says `result`."""
    fields = {
        name: own.get(f"ai.response.{name}", own.get(f"ai.result.{name}"))
        for name in ("text", "object", "toolCalls", "reasoning", "finishReason")
    }
    if is_truncated_json(calls := fields["toolCalls"]):
        return as_name(calls)
    text = fields["text"] if fields["object"] is None else fields["object"]
    if text is None and calls is None:
        return None
    reason = fields["finishReason"] or own.get("ai.finishReason")
    return {"role": "assistant", "content": text} | drop_none(
        tool_calls=[obj(decode_json(call)) for call in as_list(decode_json(calls))] or None,
        reasoning_content=fields["reasoning"],
        finish_reason=as_name(reason).replace("-", "_") or None,
    )
