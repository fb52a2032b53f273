"""The tool-call syntaxes of open models in which the tool's name stands outside any JSON."""

import ast
import json
import re
import warnings
from collections.abc import Iterator
from typing import Any

from knowdo.core.calls import Json

Found = tuple[str, str]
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
_LONGEST = 20_000  # characters that are parsed as Python


def named_calls(text: str) -> list[Found]:
    """Those in the first syntax that the text uses."""
    return (
        [(name, _xml(body)) for name, body in _sections(_XML_CALL, text)]
        or [(name, _json_at(body)) for name, body in _sections(_BEFORE_JSON, text)]
        or [(name, _gemma(body)) for name, body in _sections(_GEMMA, text)]
    )


def glm_call(block: str) -> list[Found]:
    """What is inside GLM's `<tool_call>`: a name, and then keys and values."""
    if not (head := _GLM.match(block)):
        return []
    body = block[head.end() :]
    if body.startswith("{"):
        return [(head[1], _json_at(body))]
    pairs = [_GLM_PAIR.match(piece[:_LONGEST]) for piece in body.split("<arg_key>")[1:]]
    arguments = {pair[1]: _typed(pair[2]) for pair in pairs if pair}
    return [(head[1], _written(arguments) if all(pairs) else body)]


def python_calls(text: str) -> list[Found]:
    """If the text is nothing but calls in Python's syntax, in a list or one after another."""
    source = _SPECIAL.sub("", text).strip()
    if len(source) > _LONGEST or not source.rstrip("] \n,;").endswith(")"):
        return []
    try:
        with warnings.catch_warnings(action="ignore"):  # an unknown escape in a string
            lines = ast.parse(source).body
        values = [line.value if isinstance(line, ast.Expr) else None for line in lines]
        nodes = [n for v in values for n in (v.elts if isinstance(v, ast.List | ast.Tuple) else [v])]
        return [*map(_python_call, nodes)]
    except (SyntaxError, ValueError, TypeError, RecursionError, MemoryError):
        return []


def _python_call(node: ast.expr | None) -> Found:
    if not isinstance(node, ast.Call) or node.args:
        raise ValueError("not a call with keywords only")
    # Llama's built-in tools are written as name.call(...).
    name = ast.unparse(node.func).removeprefix("functions.").removesuffix(".call")
    return name, _written({str(keyword.arg): _literal(keyword.value) for keyword in node.keywords})


def _literal(node: ast.expr | None) -> Any:
    if isinstance(node, ast.Name):
        return _CONSTANTS.get(node.id, node.id)
    if isinstance(node, ast.List | ast.Tuple):
        return [*map(_literal, node.elts)]
    if isinstance(node, ast.Dict):
        return {_literal(key): _literal(value) for key, value in zip(node.keys, node.values, strict=True)}
    return ast.literal_eval(node or "")


def _sections(head: re.Pattern[str], text: str) -> Iterator[Found]:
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
        arguments[plain or quoted] = value if is_string == "true" else _typed(value)
    return _written(arguments)


def _gemma(body: str) -> str:
    """Its strings stand between two tokens, and its keys are bare."""
    pieces = _GEMMA_QUOTE.split(_GEMMA_END.split(body)[0])
    return _json_at(
        "".join(
            json.dumps(piece) if at % 2 else re.sub(r"([{,]\s*)([\w.-]+)\s*:", r'\1"\2":', piece)
            for at, piece in enumerate(pieces)
        )
    )


def _typed(value: str) -> Any:
    """These syntaxes write a string bare, and any other value as JSON."""
    try:
        found = json.loads({"True": "true", "False": "false"}.get(value, value), parse_constant=str)
    except (ValueError, RecursionError):
        return value
    return (
        value if isinstance(found, float) and value.strip() != repr(found) and "e" in value.lower() else found
    )


def _written(arguments: Json) -> str:
    return json.dumps(arguments, ensure_ascii=False)
