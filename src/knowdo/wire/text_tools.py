"""Tool calling in plain text, for models that have no field for it."""

import json
import re
from collections.abc import Iterator, Sequence
from typing import Any

from knowdo.core.calls import Json, ToolCall
from knowdo.wire.call_syntax import MARKER, Found, glm_call, named_calls, python_calls
from knowdo.wire.common import arguments_text, obj, objects, text_of

START, _END = "<tool_call>", "</tool_call>"
_NOTHING = r"""<tool_call>[\s\[{"']*(?:name["':\s]*)?(?:(?:none|null)\b[^<]{0,40}|[\s\]}]*)</tool_call>"""
UNTIL = rf"(?is)(?!{_NOTHING})<tool_call>.*?</tool_call>"
"""Matches a reply that holds a whole call."""
_NO_CALL = re.compile(_NOTHING, re.I)
_OFFER = "You have these tools:"
_RULE = (
    "To call a tool, reply with only its name and arguments, in this form:\n"
    '<tool_call>[{"name": ..., "arguments": {...}}]</tool_call>\n'
)
_MAY_CALL, _MUST_CALL = "If you need no tool, answer directly.", "This request needs a tool, so call one."
_GO_ON = "Now answer my request in plain words, unless you need another tool."
_BLOCK = re.compile(r"<tool_call>(.*?)(?:</tool_call>|(?=<tool_call>)|\Z)", re.S | re.I)
_RESULT = re.compile(
    r"<tool_response>|\[TOOL_RESULTS\]|<\|observation\|>|<.tool.outputs?.begin.>|^Result of [\w.-]+:",
    re.I | re.M,
)
_FENCE = re.compile(r"```\w*")
_EMPTY = re.compile(r"\s*\[\s*\]")
_OPENS = re.compile(r"[\[{]")
_NAME = re.compile(r"""["']name["']\s*:\s*["']([^"'\n]{1,100})["']""")
_ARGUMENTS = ("arguments", "parameters", "args")
_MOST_VALUES = 64  # JSON values tried in one block, which bounds the time that junk can take


def offer(messages: Sequence[Json], tools: Sequence[Json], must_call: bool = False) -> tuple[Json, ...]:
    """The conversation with the tools in its system message, and each tool turn written as text."""
    system = [text_of(m["content"]) for m in messages if m["role"] == "system"]
    rule = _RULE + (_MUST_CALL if must_call else _MAY_CALL)
    opening = {"role": "system", "content": "\n\n".join([*system, f"{_OFFER}\n{listing(tools)}", rule])}
    return (opening, *in_words([m for m in messages if m["role"] != "system"]))


def in_words(messages: Sequence[Json]) -> tuple[Json, ...]:
    """The conversation with each call and result written as text."""
    turns: list[Json] = []
    names: dict[str, str] = {}
    after_result = False
    for message in messages:
        if message["role"] == "tool":
            result = f"Result of {names[message['tool_call_id']]}: {message['content']}\n"
            earlier = turns.pop()["content"].removesuffix(_GO_ON) if after_result else ""
            turns.append({"role": "user", "content": earlier + result + _GO_ON})
        else:
            names = {call["id"]: call["function"]["name"] for call in objects(message.get("tool_calls"))}
            turns.append({"role": message["role"], "content": _written(message)})
        after_result = message["role"] == "tool"
    return tuple(turns)


def start_of(name: str) -> str:
    """A call to this tool, up to its arguments."""
    return f'{START}[{{"name": {json.dumps(name, ensure_ascii=False)}, "arguments":'


def listing(tools: Sequence[Json]) -> str:
    """One line for each tool."""
    lines = []
    for function in (tool["function"] for tool in tools):
        signature = f"({_parameters(obj(function.get('parameters')))})"
        description = " ".join(str(function.get("description") or "").split())
        lines.append(f"- {function['name']}{signature}{': ' if description else ''}{description}")
    return "\n".join(lines)


def _parameters(schema: Json) -> str:
    required, parts = schema.get("required") or (), []
    for name, value in obj(schema.get("properties")).items():
        rest = {k: v for k, v in obj(value).items() if k not in ("type", "description")}
        description = obj(value).get("description")
        about = [
            str(obj(value).get("type") or "any"),
            json.dumps(rest, ensure_ascii=False) if rest else "",
            f"[{description}]" if description else "",
        ]
        parts.append(f"{name}{'' if name in required else '?'}: {' '.join(filter(None, about))}")
    return ", ".join(parts)


def _written(message: Json) -> str:
    calls = [ToolCall("", **call["function"]) for call in objects(message.get("tool_calls"))]
    if not calls:
        return text_of(message.get("content"))
    asked = [{"name": call.name, "arguments": call.parsed() or {}} for call in calls]
    return f"{START}{json.dumps(asked, ensure_ascii=False)}{_END}"


def calls_in(text: str, names: Sequence[str], prefix: str = "call") -> tuple[ToolCall, ...] | None:
    """The calls that a reply makes; None if it opens a call in which no tool can be made out.

    A call with broken arguments, or with no tags around it, is still the decision to call. Whatever
    follows a result that the model wrote for itself is left unread.
    """
    if (opened := _BLOCK.search(text) or MARKER.search(text)) and (
        result := _RESULT.search(text, opened.start())
    ):
        text = text[: result.start()]
    if blocks := _BLOCK.findall(text := _NO_CALL.sub("", text)):
        found = [call for block in blocks for call in _tagged(block, names)]
        if not found:
            return None
    elif marker := MARKER.search(text):
        marked = text[marker.start() :]
        found = named_calls(marked) or [call for one in MARKER.split(marked) for call in _tagged(one, names)]
        if not found and not _EMPTY.match(text, marker.end()):
            return None
    else:
        found = _untagged(_FENCE.sub("", text), names)
    return tuple(ToolCall(f"{prefix}_{index}", *call) for index, call in enumerate(found))


def _untagged(text: str, names: Sequence[str]) -> list[Found]:
    whole = [call for call in _from_json(text) if call[0] in names]
    foreign = [call for call in named_calls(text) if call[0] in names]
    begun = _NAME.findall(text)[:1] if text.lstrip().startswith(("{", "[")) else []
    return whole or foreign or [(name, text) for name in begun if name in names] or _bare(text, names)


def _tagged(block: str, names: Sequence[str]) -> list[Found]:
    if not block.lstrip().startswith(("{", "[{")) and (
        own := glm_call(block) or python_calls(block) or named_calls(block)
    ):
        return own
    whole = [*_from_json(block)]
    named = [name for name in _NAME.findall(block) if name in names and name not in dict(whole)]
    found = whole + [(name, block.strip()) for name in named]
    if not found and re.fullmatch(r"[\w.-]+", block.strip()):
        return [(block.strip(), "")]
    begun = _NAME.findall(block) or re.findall(r"\A\s*([\w.-]+)\(", block)
    return found or _bare(block, names) or [(name, block.strip()) for name in begun[:1]]


def _from_json(text: str) -> Iterator[Found]:
    decoder, at = json.JSONDecoder(), 0
    for _ in range(_MOST_VALUES):
        if not (opening := _OPENS.search(text, at)):
            return
        value: Any
        try:
            value, at = decoder.raw_decode(text, opening.start())
        except (ValueError, RecursionError):
            at = opening.end()
            continue
        for entry in objects(value if isinstance(value, list) else [value]):
            call = obj(entry.get("function")) or entry
            name = call.get("name") or call.get("tool_name") or call.get("function")
            if isinstance(name, str) and (key := next((key for key in _ARGUMENTS if key in call), None)):
                yield name, arguments_text(call[key])


def _bare(text: str, names: Sequence[str]) -> list[Found]:
    """Nothing but `tool(...)` lines, after at most a sentence. Amid prose or code, one is an example."""
    lines = [line for line in text.splitlines() if line.strip()]
    lines = lines[1:] if lines and lines[0].rstrip().endswith(".") else lines
    if (calls := python_calls("\n".join(lines))) and all(name in names for name, _ in calls):
        return calls
    found = [re.fullmatch(r"[-\s`\[]*([\w.-]+)[(\[](.*)[)\]][`,\s]*", line) for line in lines]
    if not all(match and match[1] in names for match in found):
        return []
    return [(match[1], _keywords(match[2].removesuffix(")"))) for match in found if match]


def _keywords(arguments: str) -> str:
    pairs = re.findall(r"""\b(\w+)\s*[=:]\s*(?:"([^"]*)"|'([^']*)'|([^,]+))""", arguments[:2000])
    return json.dumps({name: "".join(values).strip() for name, *values in pairs}) if pairs else arguments
