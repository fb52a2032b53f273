"""Says what is wrong with a CEL expression, in words for someone who knows Python or SQL and not CEL."""

import re
from collections.abc import Collection
from difflib import get_close_matches

from knowdo.core.errors import one_line
from knowdo.rules import cel_source

_FUNCTIONS = "size has sum timestamp duration int double string matches contains startsWith endsWith"
_METHODS = "last all exists exists_one filter map lowerAscii upperAscii split join trim replace indexOf"
_FROM_PYTHON = {"len": "size", "True": "true", "False": "false", "None": "null", "str": "string"} | {
    "float": "double",
    "any": "exists",
    "abs": "math.abs",
    "min": "math.least",
    "max": "math.greatest",
}
_SYNTAX_HINTS = {
    r"[\u2018\u2019\u201c\u201d]": 'Use straight quotes (")',
    r"[^\x00-\x7f]": 'Outside strings, use only ASCII. A field with other letters is read as args["name"]',
    r"(?i)\bnot\s+in\b": "Write !(x in list)",
    r"(?i)(?<![\w.])(?:and|or|not)\b": "Write && for and, || for or, and ! for not",
    r"(?<![=!<>])=(?!=)|===": "Write == to compare",
    r"\$|\d,\d{3}\b": "Write a number with no currency sign and no commas",
    r"#": "A comment starts with //",
}
_ITEMS = {"calls": ("a call", ("tool", "args", "result", "ok")), "messages": ("a message", ("role", "text"))}
_ROLES = ("system", "developer", "user", "assistant", "tool", "function")


class CompileError(Exception):
    """An expression is not valid. `line` counts from 1 within the expression."""

    def __init__(self, cause: str, line: int = 1) -> None:
        super().__init__(cause)
        self.line = line


def without_status(message: str) -> str:
    """A message of the binding, without its status code."""
    return re.sub(r"^[A-Z_]+: | \[[A-Z_]+\]$", "", message)


def compile_error(message: str, source: str, variables: Collection[str]) -> CompileError:
    """The binding's complaint about a source, with a hint if the mistake is a common one."""
    found = re.search(r"<input>:(-?\d+):-?\d+: (.*)", message)
    line, cause = max(1, int(found[1])) if found else 1, without_status(found[2] if found else message)
    if unknown := re.match(r"undeclared reference to '(.*?)'", cause):
        known = [*variables, *_FUNCTIONS.split(), *_METHODS.split()]
        name = unknown[1] if unknown[1] in known else unknown[1].split(".")[0]
        nearest = _FROM_PYTHON.get(name) or "".join(get_close_matches(name, set(known) - {name}, 1))
        hint = f"Did you mean {nearest!r}?" if nearest else f"The variables are {', '.join(variables)}"
        cause = f"{name!r} is not a variable or a function. {hint}"
    elif cause.startswith("Syntax error"):
        code = cel_source.without_strings(source)
        hints = (f". {hint}" for pattern, hint in _SYNTAX_HINTS.items() if re.search(pattern, code))
        cause = one_line(cause, 150) + next(hints, "")
    return CompileError(one_line(cause), line)


def check_item_fields(source: str) -> None:
    """Raise CompileError for a field or a role that no call or message has. CEL takes them for plain maps."""
    for variable, (noun, fields) in _ITEMS.items():
        for name, line, texts in cel_source.item_fields(source, variable):
            if name not in fields:
                raise CompileError(f"{noun} has no {one_line(name, 40)!r}. It has {', '.join(fields)}", line)
            if name == "role" and (role := next((text for text in texts if text not in _ROLES), "")):
                roles = ", ".join(_ROLES[:-1])
                raise CompileError(f"there is no role {one_line(role, 40)!r}. The roles are {roles}", line)
