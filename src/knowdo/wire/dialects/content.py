"""Reading and changing the text in a message's content: a string, or a list of parts."""

from typing import Any

from knowdo.core.calls import Json
from knowdo.core.thoughts import split_reasoning
from knowdo.wire.common import is_thought, joined, obj, text_of

_ABOUT_THE_TEXT = ("annotations", "citations", "logprobs")


def is_text(part: Any) -> bool:
    typed = obj(part).get("type") in ("text", "input_text", "output_text")
    return typed and isinstance(part.get("text"), str) and not is_thought(part)


def flattened(content: Any) -> str | list[Any]:
    if not isinstance(content, list):
        return text_of(content)
    return joined(*(part["text"] for part in content)) if all(map(is_text, content)) else content


def retexted(part: Json, text: str) -> Json:
    return {**part, **{name: [] for name in _ABOUT_THE_TEXT if part.get(name)}, "text": text}


def extended(parts: list[Any], text: str, blank: Json) -> list[Any]:
    """With a further part modelled on `blank`, ahead of any calls. Anthropic refuses an empty one."""
    at = next((at for at, part in enumerate(parts) if obj(part).get("type") == "tool_use"), len(parts))
    return [*parts[:at], {**blank, "text": text}, *parts[at:]] if text.strip() else parts


def replaced(parts: list[Any], text: str, blank: Json) -> list[Any]:
    """The text parts become one, where the first was. It takes any cache marker from the others."""
    first = next((at for at, part in enumerate(parts) if is_text(part)), None)
    if first is None:
        return extended(parts, text, blank)
    merged = {name: value for part in filter(is_text, parts) for name, value in part.items()}
    others = [part for part in parts if not is_text(part)]
    return [*others[:first], retexted(merged, text), *others[first:]] if text.strip() else others


def after_thinking(old: str, text: str) -> str:
    """`text` in place of the answer in `old`, after any inline thinking."""
    thought, answer = split_reasoning(old)
    if not thought:
        return text
    before, _, after = old.rstrip().rpartition(answer) if answer else (old, "", "")
    if split_reasoning(new := before + text + after) == (thought, text.strip()):
        return new
    return f"<think>{thought}</think>\n\n{text}"
