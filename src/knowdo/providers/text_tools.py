"""Tool calls in plain text, for models that have no field for them.

`offer` describes the tools in the system prompt. `calls_in` reads the calls in a reply, in the syntax that
was asked for or in that of any common open model.
"""

import ast
import json
import re
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

from knowdo.core.conversation import Message, ToolCall, ToolSpec
from knowdo.core.types import Json
from knowdo.providers.common import arguments_text, obj, objects, text_of

_RawCall = tuple[str, str]
"""A tool's name, and the arguments as JSON, or as written if they cannot be read."""

_NAME = r"([\w.-]{1,100})"
_BAR, _GAP = "[|\uff5c]", "[_\u2581]"  # DeepSeek writes these with wide characters
_DSML = rf"(?:{_BAR}DSML{_BAR})?"
_DEEPSEEK_CALL = rf"<{_BAR}tool{_GAP}call{_GAP}begin{_BAR}>"
_DEEPSEEK_SEP = rf"<{_BAR}tool{_GAP}sep{_BAR}>"
MARKER = re.compile(
    r"(?<![`\"'])(?:<\|(?:python_tag|python_start|tool_call|tool_call_start|START_ACTION|tools_prefix)\|>"
    r"|<(?:tool_calls|TOOLCALL|(?:seed|minimax):tool_call|longcat_tool_call|start_function_call)>"
    rf"|<{_DSML}function_calls?>|<\|tool_call>|\[TOOL_CALLS\]|{_DEEPSEEK_CALL}"
    rf"|<{_BAR}tool{_GAP}calls{_GAP}(?:section_)?begin{_BAR}>|to=functions\.(?=[^\n]{{1,200}}<\|message\|>))"
)
"""Opens a call, or a list of them."""

_BEFORE_JSON = re.compile(
    rf"\[TOOL_CALLS\] ?{_NAME}(?:\[CALL_ID\]\w*)?(?:\[ARGS\])?"  # Mistral
    rf"|{_DEEPSEEK_CALL}\s*function{_DEEPSEEK_SEP}{_NAME}\s*(?:```\w*)?"  # DeepSeek V3 and R1
    rf"|{_DEEPSEEK_CALL}\s*{_NAME}{_DEEPSEEK_SEP}"  # DeepSeek V3.1
    rf"|<\|tool_call_begin\|>\s*(?:functions\.)?{_NAME}(?::\d+)?\s*<\|tool_call_argument_begin\|>"  # Kimi
    rf"|to=(?:functions\.)?{_NAME}[^\n{{]{{0,100}}?<\|message\|>"  # harmony
    rf"|to=functions\.{_NAME}\s+(?:json|code)?\s*(?=\{{)"
    rf"|(?:\A|(?<=\]|\}})){_NAME}\[ARGS\]"  # Mistral, with its first token stripped
)
_XML_CALL = re.compile(rf"""<function={_NAME}>?|<{_DSML}invoke name=["']{_NAME}["']>""")
_XML_END = re.compile(rf"</function>|</{_DSML}invoke>|</tool_call>")
_XML_KEY = re.compile(
    rf"""<parameter={_NAME}>|<{_DSML}parameter name=["']{_NAME}["'](?: string="(true|false)")?>"""
)
_XML_VALUE_END = re.compile(rf"</{_DSML}parameter>")
_GLM = re.compile(rf"\s*{_NAME}\s*(?=<arg_key>|\{{)")
_GLM_PAIR = re.compile(r"\s*(.*?)\s*</arg_key>\s*<arg_value>(.*?)</arg_value>", re.S)
_GEMMA = re.compile(rf"(?:<\|tool_call>|<start_function_call>|\A)\s*call:{_NAME}(?=\{{)")
_GEMMA_END = re.compile(r"<tool_call\|>|<end_function_call>")
_GEMMA_QUOTE = re.compile(r'<\|"\|>|<escape>')
_SPECIAL = re.compile(rf"<{_BAR}[\w\u2581]+{_BAR}>|</\w+>|```")
_CONSTANTS = {"true": True, "false": False, "null": None}
_MAX_PYTHON = 20_000  # characters that are parsed as Python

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
_NAME_FIELD = re.compile(r"""["']name["']\s*:\s*["']([^"'\n]{1,100})["']""")
_ARGUMENTS = ("arguments", "parameters", "args")
_MAX_VALUES = 64  # JSON values tried in one block, which bounds the time that junk can take


def offer(
    messages: Sequence[Message], tools: Sequence[ToolSpec], must_call: bool = False
) -> tuple[Message, ...]:
    """The conversation with the tools in its system message, and each tool turn written as text."""
    system = [text_of(m["content"]) for m in messages if m["role"] == "system"]
    rule = _RULE + (_MUST_CALL if must_call else _MAY_CALL)
    opening: Message = {
        "role": "system",
        "content": "\n\n".join([*system, f"{_OFFER}\n{describe_tools(tools)}", rule]),
    }
    return (opening, *calls_as_text([m for m in messages if m["role"] != "system"]))


def calls_as_text(messages: Sequence[Message]) -> tuple[Message, ...]:
    """The conversation with each call and result written as text."""
    turns: list[Message] = []
    names: dict[str, str] = {}
    after_result = False
    for message in messages:
        if message["role"] == "tool":
            result = f"Result of {names[message['tool_call_id']]}: {message['content']}\n"
            earlier = turns.pop()["content"].removesuffix(_GO_ON) if after_result else ""
            turns.append({"role": "user", "content": earlier + result + _GO_ON})
        else:
            names = {call["id"]: call["function"]["name"] for call in objects(message.get("tool_calls"))}
            turns.append({"role": message["role"], "content": _message_as_text(message)})
        after_result = message["role"] == "tool"
    return tuple(turns)


def reply_as_text(message: Message) -> str:
    """A reply as a model would write it: its words, which a history leaves out, and then its calls."""
    said = text_of(message.get("content")) if message.get("tool_calls") else ""
    return "\n".join(filter(None, [said, _message_as_text(message)]))


def _message_as_text(message: Message) -> str:
    calls = [ToolCall("", **call["function"]) for call in objects(message.get("tool_calls"))]
    if not calls:
        return text_of(message.get("content"))
    asked = [{"name": call.name, "arguments": call.parsed() or {}} for call in calls]
    return f"{START}{json.dumps(asked, ensure_ascii=False)}{_END}"


def call_prefix(name: str) -> str:
    """The text of a call to this tool, up to its arguments."""
    return f'{START}[{{"name": {json.dumps(name, ensure_ascii=False)}, "arguments":'


def describe_tools(tools: Sequence[ToolSpec]) -> str:
    """The tools as text, one line each."""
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
        found = [call for block in blocks for call in _tagged_calls(block, names)]
        if not found:
            return None
    elif marker := MARKER.search(text):
        marked = text[marker.start() :]
        found = _named_calls(marked) or [
            call for one in MARKER.split(marked) for call in _tagged_calls(one, names)
        ]
        if not found and not _EMPTY.match(text, marker.end()):
            return None
    else:
        found = _untagged_calls(_FENCE.sub("", text), names)
    return tuple(ToolCall(f"{prefix}_{index}", *call) for index, call in enumerate(found))


def _untagged_calls(text: str, names: Sequence[str]) -> list[_RawCall]:
    whole = [call for call in _from_json(text) if call[0] in names]
    foreign = [call for call in _named_calls(text) if call[0] in names]
    begun = _NAME_FIELD.findall(text)[:1] if text.lstrip().startswith(("{", "[")) else []
    return whole or foreign or [(name, text) for name in begun if name in names] or _bare_calls(text, names)


def _tagged_calls(block: str, names: Sequence[str]) -> list[_RawCall]:
    if not block.lstrip().startswith(("{", "[{")) and (
        own := _glm_call(block) or _python_calls(block) or _named_calls(block)
    ):
        return own
    whole = [*_from_json(block)]
    named = [name for name in _NAME_FIELD.findall(block) if name in names and name not in dict(whole)]
    found = whole + [(name, block.strip()) for name in named]
    if not found and re.fullmatch(r"[\w.-]+", block.strip()):
        return [(block.strip(), "")]
    begun = _NAME_FIELD.findall(block) or re.findall(r"\A\s*([\w.-]+)\(", block)
    return found or _bare_calls(block, names) or [(name, block.strip()) for name in begun[:1]]


def _from_json(text: str) -> Iterator[_RawCall]:
    decoder, at = json.JSONDecoder(), 0
    for _ in range(_MAX_VALUES):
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


def _bare_calls(text: str, names: Sequence[str]) -> list[_RawCall]:
    """The calls of a text that is only `tool(...)` lines after at most a sentence.

    Amid prose or code, such a line is only an example.
    """
    lines = [line for line in text.splitlines() if line.strip()]
    lines = lines[1:] if lines and lines[0].rstrip().endswith(".") else lines
    if (calls := _python_calls("\n".join(lines))) and all(name in names for name, _ in calls):
        return calls
    found = [re.fullmatch(r"[-\s`\[]*([\w.-]+)[(\[](.*)[)\]][`,\s]*", line) for line in lines]
    if not all(match and match[1] in names for match in found):
        return []
    return [(match[1], _keywords(match[2].removesuffix(")"))) for match in found if match]


def _keywords(arguments: str) -> str:
    pairs = re.findall(r"""\b(\w+)\s*[=:]\s*(?:"([^"]*)"|'([^']*)'|([^,]+))""", arguments[:2000])
    return json.dumps({name: "".join(values).strip() for name, *values in pairs}) if pairs else arguments


def _named_calls(text: str) -> list[_RawCall]:
    """The calls in the first of the models' own syntaxes that the text uses."""
    return (
        [(name, _xml(body)) for name, body in _sections(_XML_CALL, text)]
        or [(name, _json_at(body)) for name, body in _sections(_BEFORE_JSON, text)]
        or [(name, _gemma(body)) for name, body in _sections(_GEMMA, text)]
    )


def _glm_call(block: str) -> list[_RawCall]:
    """The call inside GLM's `<tool_call>`: a name, and then keys and values."""
    if not (head := _GLM.match(block)):
        return []
    body = block[head.end() :]
    if body.startswith("{"):
        return [(head[1], _json_at(body))]
    pairs = [_GLM_PAIR.match(piece[:_MAX_PYTHON]) for piece in body.split("<arg_key>")[1:]]
    arguments = {pair[1]: _parse_value(pair[2]) for pair in pairs if pair}
    return [(head[1], _as_json(arguments) if all(pairs) else body)]


def _python_calls(text: str) -> list[_RawCall]:
    """The calls of a text that holds nothing but calls in Python's syntax, in a list or in a row."""
    source = _SPECIAL.sub("", text).strip()
    if len(source) > _MAX_PYTHON or not source.rstrip("] \n,;").endswith(")"):
        return []
    try:
        with warnings.catch_warnings(action="ignore"):  # an unknown escape in a string
            lines = ast.parse(source).body
        values = [line.value if isinstance(line, ast.Expr) else None for line in lines]
        nodes = [n for v in values for n in (v.elts if isinstance(v, ast.List | ast.Tuple) else [v])]
        return [*map(_python_call, nodes)]
    except (SyntaxError, ValueError, TypeError, RecursionError, MemoryError):
        return []


def _python_call(node: ast.expr | None) -> _RawCall:
    if not isinstance(node, ast.Call) or node.args:
        raise ValueError("not a call with keywords only")
    # Llama's built-in tools are written as name.call(...).
    name = ast.unparse(node.func).removeprefix("functions.").removesuffix(".call")
    return name, _as_json({str(keyword.arg): _literal(keyword.value) for keyword in node.keywords})


def _literal(node: ast.expr | None) -> Any:
    if isinstance(node, ast.Name):
        return _CONSTANTS.get(node.id, node.id)
    if isinstance(node, ast.List | ast.Tuple):
        return [*map(_literal, node.elts)]
    if isinstance(node, ast.Dict):
        return {_literal(key): _literal(value) for key, value in zip(node.keys, node.values, strict=True)}
    return ast.literal_eval(node or "")


def _sections(head: re.Pattern[str], text: str) -> Iterator[_RawCall]:
    """The name in each head, and the text from there to the next head."""
    heads = [*head.finditer(text)]
    ends = [*(one.start() for one in heads[1:]), len(text)]
    for one, end in zip(heads, ends, strict=False):
        yield next(filter(None, one.groups())), text[one.end() : end]


def _json_at(body: str) -> str:
    body = body.strip()
    if not body.startswith("{"):
        return ""
    try:
        return body[: json.JSONDecoder().raw_decode(body)[1]]
    except (ValueError, RecursionError):
        return _SPECIAL.split(body)[0].strip()


def _xml(body: str) -> str:
    """Qwen3-Coder, Seed, MiniMax and DeepSeek V3.2 write parameters as elements; Llama writes JSON."""
    if body.lstrip().startswith("{"):
        return _json_at(body)
    inside, *after = _XML_END.split(body, maxsplit=1)
    rest = _XML_KEY.split(inside)[1:]
    if rest and not after and not _XML_VALUE_END.search(rest[-1]):
        return inside.strip()  # cut within a value
    arguments = {}
    for plain, quoted, is_string, written in zip(*(rest[at::4] for at in range(4)), strict=True):
        value = _XML_VALUE_END.split(written)[0].removeprefix("\n").removesuffix("\n")
        arguments[plain or quoted] = value if is_string == "true" else _parse_value(value)
    return _as_json(arguments)


def _gemma(body: str) -> str:
    """Gemma's arguments as JSON. It writes strings between two tokens, and keys without quotes."""
    pieces = _GEMMA_QUOTE.split(_GEMMA_END.split(body)[0])
    return _json_at(
        "".join(
            json.dumps(piece) if at % 2 else re.sub(r"([{,]\s*)([\w.-]+)\s*:", r'\1"\2":', piece)
            for at, piece in enumerate(pieces)
        )
    )


def _parse_value(value: str) -> Any:
    """These syntaxes write a string bare, and any other value as JSON."""
    try:
        found = json.loads({"True": "true", "False": "false"}.get(value, value), parse_constant=str)
    except (ValueError, RecursionError):
        return value
    return (
        value if isinstance(found, float) and value.strip() != repr(found) and "e" in value.lower() else found
    )


def _as_json(arguments: Json) -> str:
    return json.dumps(arguments, ensure_ascii=False)
