"""Calls, results and tool definitions that a log holds as text, such as Hermes's `<tool_call>` blocks.

`providers.text_tools` knows each model's syntax. This adds what a log needs beyond that: markup that is only
quoted is passed over, and a call that does not parse is reported, never guessed at.
"""

import ast
import json
import re
import warnings
from functools import lru_cache
from typing import Any, NamedTuple

from knowdo.core.types import Json
from knowdo.providers.common import obj, objects
from knowdo.providers.text_tools import MARKER, calls_in
from knowdo.traces.values import as_json_text, as_list, as_name, first_value, parse_json

_MAX_LITERAL = 200_000  # characters that are parsed as Python
_MAX_BLOCKS = 200  # in one message, which bounds the time that junk can take

_TAGS = r"tool_call|toolcall|functioncall|tool_use|tool_code|use_tool|use_mcp_tool|execute_\w{1,20}"
_OPENER = re.compile(
    r"```tool_(?:code|call)\n(?P<fenced>.*?)```|(?P<code>```.*?```|`[^`\n]{1,2000}`)"
    r"""|<(?P<named>function(?==[\w.-])|invoke(?= name=["']))"""
    rf"|<(?:{_TAGS})>|<tool>(?=\s*[{{<])|{MARKER.pattern}",
    re.S,
)
_PLAIN_TAG = re.compile(r"<([\w:]+)>")
_BARE_CALL = re.compile(r'(?:\[\s*)?\{\s*"name"\s*:\s*"[\w.-]+"\s*,\s*"(?:arguments|parameters)"\s*:')
_PYTHON_CALLS = re.compile(r"\[[\w .-]{1,100}\([\w-]{1,100} ?=")
_IN_SENTENCE = re.compile(r"[\w,] \(?\Z")
_GOES_ON = re.compile(r"[.,;:)?!]| +[a-z(]")
_PROSE = re.compile(r"[.,;:)?!]| +(?:[a-z]+[ ,.]|</)")
_QUOTES = ('"', "'", "`", "\u201c", "\u2018")
_END_TOKEN = re.compile(r"<\|(?:endoftext|im_end|eot_id|eom_id)\|>|</s>")
_GLAIVE = re.compile(r"""\{"name": *"([^"]+)", *"arguments": *'(.*)'\s*\}""", re.S)

_ARGUMENTS = ("arguments", "parameters", "args", "input")
_CALL_KEYS = frozenset({"name", "id", "type", *_ARGUMENTS})
_RESULT_NAMES = ("content", "result", "results", "response", "output")
_RESULT_KEYS = frozenset({"name", "tool_call_id", "role", *_RESULT_NAMES})
_RESULT_TAG = re.compile(r"</?tool_response>")
_DEFINITION = re.compile(r"(?:^|<tools>)[ \t]*(?:\\n)?(?=[\[{])", re.M)
_LENIENT = json.JSONDecoder(strict=False)

_WORD_START = re.compile(r"(?<=[a-z])(?=[A-Z])")
_CALL_WORD = re.compile(r"(?<![a-z])(?:tool|call|function|executable)(?![a-z])")
_ACTION_WORD = re.compile(r"(?<![a-z])(?:action|invocation|invoke|command)(?![a-z])")

_ANY_QUOTE = r"""\\{0,7}["']"""  # JSON may be inside a string, or be Python's notation
_IS = rf"{_ANY_QUOTE}\s?:\s*"
_MENTION = re.compile(
    rf"""["'](?:
        (?:role|from|speaker|sender|author|source){_IS}{_ANY_QUOTE}(?:assistant|ai|model|gpt|agent){_ANY_QUOTE}
      | (?:type|kind|event|event_?type){_IS}{_ANY_QUOTE}
        (?:ai{_ANY_QUOTE}|assistant|(?:\w{{1,20}}[-_.])?(?:tool|function)[-_. ]?(?:use|call|invocation))
      | (?:tool_?(?:calls?|uses?)|function_?calls?|choices|candidates|generations){_IS}[\[\s"]*\{{
      | (?:arguments|tool_?(?:input|args)){_IS}(?:{_ANY_QUOTE})?\{{
      | (?:tool|tool_?name|completion|finish_?reason|stop_?reason){_IS}{_ANY_QUOTE}\w
    )
    | \btool_calls=\[(?:\{{|\w+\()  # as Python prints a response""",
    re.IGNORECASE | re.VERBOSE,
)


class WrittenCalls(NamedTuple):
    """The calls that a text holds."""

    text: str
    """What is left of the text."""
    calls: list[Json]
    """Each with a `name`, `arguments` that are an object, and perhaps an `id`."""
    unread: bool
    """It also holds a call that does not parse."""


def literal(text: str) -> Any:
    """The object or list that a text holds as JSON or as a Python literal, or else None."""
    # Some data sets have the two characters \n in place of the line breaks around a value.
    text = text.strip().removeprefix("\\n").removesuffix("\\n").strip()
    if not text.startswith(("{", "[")):
        return None
    try:
        return parse_json(text)
    except ValueError:
        pass
    for parse in (_LENIENT.decode, ast.literal_eval) if len(text) <= _MAX_LITERAL else ():
        try:
            with warnings.catch_warnings(action="ignore"):  # an unknown escape in a string
                return parse_json(json.dumps(parse(text)))
        except (SyntaxError, ValueError, TypeError, RecursionError, MemoryError):
            continue
    return None


def written_calls(text: str) -> WrittenCalls | None:
    """The calls in the text of a reply, or None if it has none."""
    if _BARE_CALL.match(text):
        entries = literal(text)
        if all(entry.keys() <= _CALL_KEYS for entry in objects(entries) or [obj(entries)]):
            found = calls_of(text)
            return WrittenCalls("" if found else text, found or [], found is None)
    if text.endswith(")]") and _PYTHON_CALLS.match(text):
        found = calls_of(text)
        return WrittenCalls("" if found else text, found or [], found is None)
    if text.startswith("{") and '"tool' in text and (whole := _object_calls(text)):
        return whole
    if "<" not in text and "[TOOL_CALLS]" not in text and "```tool_" not in text:
        return None
    kept, calls, unread = list[str](), list[Json](), False
    read = at = blocks = 0
    while opener := _OPENER.search(text, at):
        at = opener.end()
        if opener["code"]:
            continue
        if (blocks := blocks + 1) > _MAX_BLOCKS:
            unread = True
            break
        body, end, closed = (opener["fenced"], at, True) if opener["fenced"] is not None else _block(opener)
        if _is_mention(opener, body, end, closed):
            continue
        at = end
        if (found := _executed(opener[0], body) if closed else None) is None and (
            found := calls_of(body)
        ) is None:
            unread = True
        else:
            kept.append(text[read : opener.start()])
            calls, read = calls + found, end
    if not (read or unread):
        return None
    rest = _END_TOKEN.sub("", "\n".join(part.strip() for part in (*kept, text[read:]) if part.strip()))
    return WrittenCalls(rest.strip(), calls, unread)


def _object_calls(text: str) -> WrittenCalls | None:
    """The calls of a reply that is one object, which names a `tool` or lists `tool_calls`."""
    fields = obj(literal(text))
    listed = [fields] if first_value(fields, "tool", "tool_name") else fields.get("tool_calls")
    if not is_call_list(listed):
        return None
    calls = [_call(obj(entry)) for entry in as_list(listed)]
    said = as_name(first_value(fields, "thought", "reasoning", "content"))
    return WrittenCalls(said, calls, False) if all(calls) else WrittenCalls(text, [], True)


def _executed(tag: str, body: str) -> list[Json] | None:
    """The call of a CodeAct block, whose tag is the tool and whose body is what it runs."""
    argument = {"<execute_bash>": "command", "<execute_ipython>": "code", "<execute_browse>": "code"}.get(tag)
    return [{"name": tag[1:-1], "arguments": {argument: body.strip()}}] if argument else None


def _block(opener: re.Match[str]) -> tuple[str, int, bool]:
    """What the opening mark encloses, where that ends, and whether a closing tag ends it."""
    text, tag = opener.string, _PLAIN_TAG.fullmatch(opener[0])
    if not tag and not opener["named"]:
        return text[opener.start() :], len(text), False  # A model's special tokens.
    start = after = opener.end() if tag else opener.start()
    if (inside := text[start : start + 20].lstrip()).startswith("{"):  # A string in it may hold the tag.
        try:
            after = _LENIENT.raw_decode(text, text.index(inside, start))[1]
        except (ValueError, RecursionError):
            after = start
    closer = f"</{tag[1] if tag else opener['named']}>"
    close, again = text.find(closer, after), text.find(opener[0], after) if tag else -1
    if close < 0 or 0 <= again < close:
        end = len(text) if again < 0 else again
        return text[start:end], end, False
    return text[start : close if tag else close + len(closer)], close + len(closer), True


def _is_mention(opener: re.Match[str], body: str, end: int, closed: bool) -> bool:
    """Whether the markup is quoted, or is a part of a sentence."""
    text = opener.string
    before = text[max(0, opener.start() - 500) : opener.start()].rpartition("\n")[2]
    if before.endswith(_QUOTES) or before.lstrip().startswith(">"):
        return True
    in_sentence, goes_on = bool(_IN_SENTENCE.search(before[-3:])), closed and bool(_GOES_ON.match(text, end))
    if _PROSE.match(text, opener.end()) or not body.strip():
        return in_sentence or goes_on or (not closed and bool(body.strip()))
    return goes_on and bool(before.strip())


def calls_of(text: str) -> list[Json] | None:
    """The calls of a text that is known to hold nothing else, or None if any of them does not parse."""
    text = _END_TOKEN.sub("", text).strip() if text.rstrip().endswith(">") else text.strip()
    value = literal(text)
    if value is None and (quoted := _GLAIVE.fullmatch(text)):
        value = {"name": quoted[1], "arguments": quoted[2]}
    if value is None and text.startswith("{"):
        value = [literal(line) for line in text.split("\n", _MAX_BLOCKS) if line.strip()]
    if value is None:
        value = _in_model_syntax(text)
    calls = [_call(obj(entry)) for entry in (value if isinstance(value, list) else [value])]
    return calls if all(calls) else None


def _in_model_syntax(text: str) -> list[Json] | None:
    found = calls_in(text if MARKER.match(text) else f"<tool_call>{text}</tool_call>", ()) if text else None
    return None if found is None else [{"name": call.name, "arguments": call.arguments} for call in found]


def _call(entry: Json) -> Json:
    """The call that an object describes, or an empty object if it lacks a name or readable arguments."""
    inner = obj(entry.get("function")) or entry
    name = first_value(inner, "name", "tool_name", "tool", "function")
    arguments = first_value(inner, *_ARGUMENTS)
    if arguments is None:
        arguments = {} if inner.keys() <= _CALL_KEYS else None
    elif isinstance(arguments, str):
        arguments = literal(arguments)
    if not isinstance(name, str) or not isinstance(arguments, dict):
        return {}
    return {"id": as_name(entry.get("id")), "name": name, "arguments": arguments}


def written_results(text: str) -> tuple[list[Json], str]:
    """The results in `<tool_response>` blocks, as `result_of` gives them, and the text after the last."""
    inside, closer, rest = text.rpartition("</tool_response>")
    if not closer or "<tool_response>" in rest:
        inside, rest = text, ""
    blocks = [_RESULT_TAG.sub("", block).strip() for block in inside.split("</tool_response>")]
    return [result_of(literal(block), block) for block in blocks], rest.strip()


def result_of(value: Any, text: Any) -> Json:
    """A result's `content`, which is `text`, unless `value` wraps one with its tool's name or call's id."""
    wrapper = obj(value)
    key = next((name for name in _RESULT_NAMES if name in wrapper), None)
    if key and wrapper.keys() <= _RESULT_KEYS and first_value(wrapper, "name", "tool_call_id"):
        return {**wrapper, "content": wrapper[key]}
    return {"content": text}


@lru_cache(maxsize=16)  # Episodes in a row usually share a system prompt.
def written_tools(prompt: str) -> list[Json]:
    """The tool definitions that a system prompt lists, as JSON or as Python literals."""
    tools: list[Json] = []
    at = 0
    for _ in range(_MAX_BLOCKS):
        if not (start := _DEFINITION.search(prompt, at)):
            break
        try:
            at = _LENIENT.raw_decode(prompt, start.end())[1]
        except (ValueError, RecursionError):
            at = start.end() + len(prompt[start.end() :].partition("\n")[0].partition("</tools>")[0])
        value = literal(prompt[start.end() : at])
        for entry in objects(value) or [obj(value)]:
            inner = obj(entry.get("function")) or entry
            tools += [entry] * (inner.keys() >= {"name", "description", "parameters"})
    return tools


def looks_like_call(value: Any, depth: int = 3) -> bool:
    """Whether a value of no known kind, or one inside it, has the type or the keys of a call."""
    if isinstance(value, list):
        return depth > 0 and any(looks_like_call(item, depth - 1) for item in value[:_MAX_BLOCKS])
    item = obj(value)
    kind = _words(as_name(first_value(item, "type", "role", "from", "kind", "part_kind")))
    if _CALL_WORD.search(kind) or _ACTION_WORD.search(kind):
        return True
    if "name" in item and not item.keys().isdisjoint(_ARGUMENTS):
        return True
    return any(
        inner and (_CALL_WORD.search(_words(name)) or (depth > 0 and looks_like_call(inner, depth - 1)))
        for name, inner in item.items()
        if isinstance(inner, dict | list)
    )


def is_call_list(value: Any) -> bool:
    """Whether it is a list that begins with a tool's name and its arguments. A definition is no call."""
    first = obj(value[0]) if value and isinstance(value, list) else {}
    named = first_value(first, "name", "tool", "tool_name", "toolName", "function_name", "function")
    given = not first.keys().isdisjoint(
        ("arguments", "args", "input", "tool_input", "tool_args", "tool_kwargs")
    )
    return (bool(named) and given) or "arguments" in obj(named)


def mentions_call(value: Any) -> bool:
    """Whether JSON, or a piece of JSON text that may be broken, has the keys of a call or a model's reply."""
    return bool(_MENTION.search(as_json_text(value)))


def _words(name: str) -> str:
    return _WORD_START.sub("_", name[:100]).lower()
