"""What a remedy's own call takes over from the client's request, so that a model thinks in both alike."""

from knowdo.core.calls import Json
from knowdo.wire.common import count, obj

_EFFORTS = ("reasoning_effort", "reasoning", "thinking", "think")
_SWITCHES = ("chat_template_kwargs", "enable_thinking")


def thinking_of(body: Json, limit: int | None, own_effort: bool) -> Json:
    """The fields with which a request sets how the model thinks. The guard's `own_effort` goes first."""
    found = {name: body[name] for name in _SWITCHES if body.get(name) is not None}
    if own_effort:
        return found
    found |= {name: body[name] for name in _EFFORTS if body.get(name) is not None}
    if effort := obj(body.get("output_config")).get("effort"):
        found["output_config"] = {"effort": effort}
    if limit and count(obj(found.get("thinking")).get("budget_tokens")) >= limit:
        del found["thinking"]  # Anthropic refuses a budget that leaves no room for an answer
    return found
