"""Telling whether a user's agent function is still the one that a run was started with."""

import ast
import dis
import hashlib
import inspect
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from types import CodeType
from typing import Any

_PLAIN = (str, bytes, int, float, type(None))
_DEPTH = 4
_READING = re.compile(
    r"open|load(?!s)\w*|read\w*|environ|getenv|argv|import_module|__import__|subprocess|connect"
)


def fingerprint(function: Callable[..., Any]) -> str:
    """A hash of the defining file, the code, and the plain values bound into the function."""
    return hashlib.sha256(ascii([*_parts(function, _DEPTH)]).encode()).hexdigest()[:12]


def is_whole(function: Callable[..., Any], named: bool) -> bool:
    """Whether the fingerprint covers all of it: its file reads nothing, and no object is bound into it.

    The objects of a function that is `named`, and not passed, were all made by its file.
    """
    source = _source(function.func if isinstance(function, partial) else function)
    if source is None or not (named or _is_plain(function, _DEPTH)):
        return False
    nodes = list(ast.walk(ast.parse(source)))
    writing = [node.func for node in nodes if isinstance(node, ast.Call) and _writes(node)]
    names = (getattr(node, "id", None) or getattr(node, "attr", "") for node in nodes if node not in writing)
    return not any(_READING.fullmatch(name) for name in names)


def _writes(call: ast.Call) -> bool:
    values = (*call.args, *(keyword.value for keyword in call.keywords))
    return any(isinstance(one, ast.Constant) and one.value in ("a", "w", "ab", "wb") for one in values)


def _is_plain(value: Any, depth: int) -> bool:
    if isinstance(value, partial):
        inside = [value.func, *value.args, *value.keywords.values()]
    elif inspect.isfunction(value):
        inside = _bound(value, with_globals=False)
    else:
        return isinstance(value, _PLAIN)
    return depth > 0 and all(_is_plain(one, depth - 1) for one in inside)


def _parts(value: Any, depth: int) -> Iterator[Any]:
    if isinstance(value, _PLAIN):
        yield value
    elif depth and callable(value):
        inside: list[Any] = []
        if isinstance(value, partial):
            inside = [value.func, *value.args, *(x for pair in value.keywords.items() for x in pair)]
        else:
            source = _source(value)
            yield source
            function = getattr(value, "__func__", value)
            if inspect.isfunction(function):
                yield function.__qualname__
                yield from () if source else code_parts(function.__code__)
                inside = _bound(function, with_globals=not source)
        for item in inside:
            yield from _parts(item, depth - 1)


def _source(value: Any) -> str | None:
    with suppress(OSError, TypeError):
        return inspect.getsource(inspect.getmodule(value))  # type: ignore[arg-type]
    return None


def code_parts(code: CodeType) -> Iterator[Any]:
    yield code.co_code, code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from code_parts(constant)
        else:
            yield sorted(map(repr, constant)) if isinstance(constant, frozenset) else constant


def _bound(function: Any, with_globals: bool) -> list[Any]:
    """Defaults and captured variables, but not those it assigns, which are state such as a counter."""
    assigned = {op.argval for op in dis.get_instructions(function) if op.opname.startswith("STORE_")}
    captured: dict[str, Any] = {}
    with suppress(ValueError):  # a captured variable that has no value yet
        found = inspect.getclosurevars(function)
        captured = {**(found.globals if with_globals else {}), **found.nonlocals}
    kept = [captured[name] for name in sorted(captured.keys() - assigned)]
    return [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values(), *kept]
