"""What can be told from the text of a CEL expression: the names that it uses, and the facts that it reads.

The CEL binding does not expose its syntax tree, so these work on tokens. They evaluate nothing.
"""

import re
from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import takewhile
from typing import Literal, NamedTuple

_TOKEN = re.compile(
    r"""//[^\n]*
    |[bB]?[rR](?:\"\"\".*?\"\"\"|'''.*?'''|"[^"\n]*"|'[^'\n]*')
    |[bB]?(?:\"\"\"(?:\\.|[^\\])*?\"\"\"|'''(?:\\.|[^\\])*?'''|"(?:\\.|[^"\\\n])*"|'(?:\\.|[^'\\\n])*')
    |\w+|\S""",
    re.VERBOSE | re.DOTALL,
)
_PASTED = re.compile(
    r"""(?P<quoted>\u201c[^"\u201d\n]*\u201d|\u2018[^"\u2019\n]*\u2019)"""
    rf"|(?P<space>[^\S\x00-\x7f]|[\u200b\ufeff])|{_TOKEN.pattern}",
    _TOKEN.flags,
)
_SIGNS = {"\u2264": "<=", "\u2265": ">=", "\u2260": "!=", "\u2212": "-"}
_NOT_VARIABLES = {"true", "false", "null", "in", "cel"}
_BINDERS = {"bind", "all", "exists", "exists_one", "existsOne", "map", "filter", "sortBy"}
_SUMMARIES = {"size", "sum"}
Tokens = Sequence[re.Match[str]]


def _tokens(source: str) -> Tokens:
    return [token for token in _TOKEN.finditer(source) if not token[0].startswith("//")]


def _text(tokens: Tokens, index: int) -> str:
    return tokens[index][0] if 0 <= index < len(tokens) else ""


@lru_cache(maxsize=4096)
def variables(source: str) -> frozenset[str]:
    """The names that are not fields or methods. `calls.last(...)` is not a use of `calls`."""
    tokens = _tokens(source)
    return frozenset(
        token[0]
        for at, token in enumerate(tokens)
        if token[0].isidentifier() and _text(tokens, at - 1) != "." and not _is_look_up(tokens, at)
    )


class Reference(NamedTuple):
    """A name from outside CEL that an expression relies on."""

    kind: Literal["tool", "argument", "field", "value"]
    name: str
    line: int
    """Within the expression, from 1."""
    looked_up: tuple[str, ...] = ()
    """The tools of the `calls.last` whose argument it is, or whose result holds it, if that can be told.

    For a tool that `tool` is compared with, they are all the tools of that comparison."""
    root: str = ""
    """For a field, the variable with which its path starts. For a value, its field."""


def references(source: str) -> Iterator[Reference]:
    """The tools, arguments, fields and compared texts that are written out in an expression."""
    tokens = _tokens(source)

    def line(at: int) -> int:
        return source.count("\n", 0, tokens[at].start()) + 1

    each_call = {_text(tokens, at + 4) for at, token in enumerate(tokens) if token[0] == "calls"}
    for at, token in enumerate(tokens):
        is_of_call = _text(tokens, at - 2) in each_call and _text(tokens, at - 3) != "."
        is_tool = token[0] == "tool" and (_text(tokens, at - 1) != "." or is_of_call)
        options = dict(_compared_with(tokens, at))
        if is_tool:
            yield from (Reference("tool", name, line(i), (*options.values(),)) for i, name in options.items())
        elif _text(tokens, at - 1) == ".":
            yield from (Reference("value", name, line(i), root=token[0]) for i, name in options.items())
        is_in_args = [_text(tokens, at + 1), _text(tokens, at + 2)] == ["in", "args"]
        if is_in_args and _text(tokens, at + 3) not in (".", "[") and _text(tokens, at - 1) != "+":
            yield from (Reference("argument", name, line(at)) for _, name in _names(tokens, at))
        if (
            not (token[0].isidentifier() or token[0] == ")")
            or token[0] == "in"
            or _text(tokens, at - 1) == "."
        ):
            continue
        last, tools = at, tuple[str, ...]()
        if _is_look_up(tokens, at):
            last, named = _closer(tokens, at + 3), _names(tokens, at + 4)
            tools = tuple(name for _, name in named)
            yield from (Reference("tool", name, line(i)) for i, name in named)
            for i in range(at + 4, last) if tools else ():
                if _text(tokens, i - 1) == "{":
                    keys = _keys(tokens, i - 1)
                    yield from (Reference("argument", name, line(k), tools) for k, name in keys)
                    break
        for depth, (i, name) in enumerate(_selections(tokens, last)):
            is_argument = token[0] == "args" and not depth
            if name:
                yield Reference("argument" if is_argument else "field", name, line(i), tools, token[0])


def context_paths(source: str) -> list[tuple[str, ...]]:
    """The paths that are read from `context`, as far as they are written out. `has` makes one optional."""
    tokens = _tokens(source)
    found = [
        (tuple(takewhile(bool, (name for _, name in _selections(tokens, at)))), _text(tokens, at - 2))
        for at, token in enumerate(tokens)
        if token[0] == "context" and _text(tokens, at - 1) != "."
    ]
    return [path for path, _ in found if (path, "has") not in found]


def item_fields(source: str, variable: str) -> Iterator[tuple[str, int, list[str]]]:
    """The fields that a macro reads from the items of a variable, with their lines and compared texts."""
    tokens = _tokens(source)
    declared = [at for at in range(len(tokens)) if _is_declared(tokens, at)]
    for at in declared if all(tokens[at][0] != variable for at in declared) else ():
        item, end = tokens[at][0], _closer(tokens, at - 1)
        is_hidden = any(at < other < end and tokens[other][0] == item for other in declared)
        if _text(tokens, at - 4) != variable or _text(tokens, at - 5) == "." or is_hidden:
            continue
        for use in (i for i in range(at + 1, end) if tokens[i][0] == item and tokens[i - 1][0] != "."):
            if name := next(_selections(tokens, use), (0, ""))[1]:
                texts = [text for _, text in _compared_with(tokens, use + 2)]
                yield name, source.count("\n", 0, tokens[use].start()) + 1, texts


def without_strings(source: str) -> str:
    """The source with its comments left out and its strings emptied."""
    return _TOKEN.sub(
        lambda t: "" if t[0].startswith("//") else '""' if t[0][1:].endswith(("'", '"')) else t[0], source
    )


def straightened(source: str) -> str:
    """The source with plain quotes, spaces and signs where a word processor changed them outside strings."""

    def mended(found: re.Match[str]) -> str:
        if found["quoted"]:
            return f'"{found[0][1:-1]}"'
        return " " if found["space"] else _SIGNS.get(found[0], found[0])

    return source if source.isascii() else _PASTED.sub(mended, source)


def _is_declared(tokens: Tokens, at: int) -> bool:
    return _text(tokens, at - 1) == "(" and _text(tokens, at - 2) in _BINDERS


def _compared_with(tokens: Tokens, at: int) -> list[tuple[int, str]]:
    """The strings that follow a token after `==`, `!=` or `in`."""
    if _text(tokens, at + 1) == "in":
        return _names(tokens, at + 2)
    return _names(tokens, at + 3) if _text(tokens, at + 1) + _text(tokens, at + 2) in ("==", "!=") else []


def _plain_string(tokens: Tokens, at: int) -> str:
    """The value of a string literal that has no escapes. It is empty for any other token."""
    found = re.fullmatch(r"""(["'])([^"'\\]*)\1""", _text(tokens, at))
    return found[2] if found else ""


def _names(tokens: Tokens, start: int) -> list[tuple[int, str]]:
    """The string that starts here, or those of the list that does, each with its index."""
    end = _closer(tokens, start) if _text(tokens, start) == "[" else start
    whole = (at for at in range(start, end + 1) if _text(tokens, at + 1) not in ("+", "."))
    return [(at, name) for at in whole if (name := _plain_string(tokens, at))]


def _keys(tokens: Tokens, opener: int) -> Iterator[tuple[int, str]]:
    """The keys of a map literal, without those of the maps inside it."""
    at, end = opener + 1, _closer(tokens, opener)
    while at < end:
        if _text(tokens, at - 1) in "{," and _text(tokens, at + 1) == ":" and _plain_string(tokens, at):
            yield at, _plain_string(tokens, at)
        at = _closer(tokens, at) + 1


def _selections(tokens: Tokens, last: int) -> Iterator[tuple[int, str]]:
    """The fields that are selected after a token, up to the first method. A computed one has no name."""
    while True:
        if _text(tokens, last + 1) == "[":
            end = _closer(tokens, last + 1)
            yield last + 1, _plain_string(tokens, last + 2) if end == last + 3 else ""
            last = end
        elif _text(tokens, last + 1) == "." and _text(tokens, last + 2).isidentifier():
            if _text(tokens, last + 3) == "(":
                return
            yield (last := last + 2), tokens[last][0]
        else:
            return


def record_facts(source: str, function: str) -> tuple[str, list[str]]:
    """The source with each fact wrapped as `function(INDEX, fact)`, and the text of each fact."""
    parts, facts, done = [], list[str](), 0
    for start, end in _fact_spans(_tokens(source)):
        parts += [source[done:start], f"{function}({len(facts)}, {source[start:end]})"]
        facts.append(" ".join(source[start:end].split()))
        done = end
    return "".join([*parts, source[done:]]), facts


def _fact_spans(tokens: Tokens) -> Iterator[tuple[int, int]]:
    """The spans of paths such as `args.flights[0].date`, of look-ups, and of `has`, `size` and `sum`."""
    at = 0
    while at < len(tokens):
        name, is_called = tokens[at][0], _text(tokens, at + 1) == "("
        declared = _is_declared(tokens, at)
        if not name.isidentifier() or name in _NOT_VARIABLES or _text(tokens, at - 1) == "." or declared:
            last = None
        elif is_called:
            last = _closer(tokens, at + 1) if name == "has" or name in _SUMMARIES else None
        elif name in ("math", "sets", "strings", "lists") and _text(tokens, at + 3) == "(":
            last = None
        else:
            last = _path_end(tokens, _closer(tokens, at + 3) if _is_look_up(tokens, at) else at)
        if last is not None:
            yield tokens[at].start(), tokens[last].end()
        at = (at if last is None else last) + 1


def _path_end(tokens: Tokens, last: int) -> int:
    while True:
        if _text(tokens, last + 1) == "[":
            last = _closer(tokens, last + 1)
        elif _text(tokens, last + 1) != "." or not _text(tokens, last + 2).isidentifier():
            return last
        elif _text(tokens, last + 3) != "(":
            last += 2
        elif _text(tokens, last + 2) in ("filter", "map"):  # the result says more than each item that is read
            last = _closer(tokens, last + 3)
        else:
            return last + 4 if _text(tokens, last + 2) == "size" else last


def _is_look_up(tokens: Tokens, at: int) -> bool:
    return [_text(tokens, at + step) for step in range(4)] == ["calls", ".", "last", "("]


def _closer(tokens: Tokens, opener: int) -> int:
    depth = 0
    for at in range(opener, len(tokens)):
        depth += (tokens[at][0] in ("(", "[", "{")) - (tokens[at][0] in (")", "]", "}"))
        if depth <= 0:
            return at
    return len(tokens) - 1
