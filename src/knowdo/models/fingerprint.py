"""Telling whether a user's agent function is still the one that a run was started with."""

import dis
import hashlib
import inspect
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from types import CodeType
from typing import Any

_PLAIN = (str, bytes, int, float, type(None))
_DEPTH = 4


def fingerprint(function: Callable[..., Any]) -> str:
    """A hash of the defining file, the code, and the plain values bound into the function."""
    return hashlib.sha256(ascii([*_parts(function, _DEPTH)]).encode()).hexdigest()[:12]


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
                yield from () if source else _code(function.__code__)
                inside = _bound(function, with_globals=not source)
        for item in inside:
            yield from _parts(item, depth - 1)


def _source(value: Any) -> str | None:
    with suppress(OSError, TypeError):
        return inspect.getsource(inspect.getmodule(value))  # type: ignore[arg-type]
    return None


def _code(code: CodeType) -> Iterator[Any]:
    yield code.co_code, code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _code(constant)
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
