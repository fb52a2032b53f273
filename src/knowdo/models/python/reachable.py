"""Hashes the code, modules and values that a user's function can reach, so that a change is noticed.

`fingerprint` is one hash of the function and its file. `Snapshot` follows its references further, and has a
hash for each thing that it finds. Runs store both, so neither may change for an unchanged function.
"""

# Paths stay strings with their links unresolved, as `__file__` and audit events give them.
# ruff: noqa: PTH100, PTH109, PTH113, PTH118

import ast
import dis
import enum
import hashlib
import importlib.util
import inspect
import os
import re
import sys
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import lru_cache, partial
from numbers import Number
from pathlib import Path, PurePath
from types import CodeType, ModuleType
from typing import Any

from knowdo.models.python.file_reads import SECRET, FileReads

_PRIMITIVES = (str, bytes, int, float, type(None))
_FINGERPRINT_DEPTH = 4
_READS_INPUT = re.compile(
    r"open|load(?!s)\w*|read\w*|environ|getenv|argv|import_module|__import__|subprocess|connect"
)

VARIABLE_PREFIX, VERSION_PREFIX = "$", "the version of "
"""How the names of environment variables and package versions begin. The user's code derives neither."""
_VARIABLE_NAME = re.compile(r"[A-Za-z_]\w+")
_LEAF_TYPES = (str, bytes, Number, type(None), enum.Enum, PurePath, range)
_PLAIN_CONTAINERS = ("SimpleNamespace", "Namespace", "Template")
_FOREIGN_DEPTH = 4  # objects of other packages, one inside another
_MAX_MEMBERS = 64  # a larger container gets one digest, and not one for each member
_DAY = 86_400


def fingerprint(function: Callable[..., Any]) -> str:
    """A hash of the defining file, the code, and the plain values bound into the function."""
    return hashlib.sha256(ascii([*_fingerprint_parts(function, _FINGERPRINT_DEPTH)]).encode()).hexdigest()[
        :12
    ]


def fingerprint_is_complete(function: Callable[..., Any], named: bool) -> bool:
    """Whether the fingerprint covers all of the function: its file reads nothing, and it binds no object.

    If the function was `named` by a string, and not passed as an object, its own file made all that it binds.
    """
    source = _source(function.func if isinstance(function, partial) else function)
    if source is None or not (named or _is_plain(function, _FINGERPRINT_DEPTH)):
        return False
    nodes = list(ast.walk(ast.parse(source)))
    writing = [node.func for node in nodes if isinstance(node, ast.Call) and _writes(node)]
    names = (getattr(node, "id", None) or getattr(node, "attr", "") for node in nodes if node not in writing)
    return not any(_READS_INPUT.fullmatch(name) for name in names)


def _writes(call: ast.Call) -> bool:
    values = (*call.args, *(keyword.value for keyword in call.keywords))
    return any(isinstance(one, ast.Constant) and one.value in ("a", "w", "ab", "wb") for one in values)


def _is_plain(value: Any, depth: int) -> bool:
    if isinstance(value, partial):
        children = [value.func, *value.args, *value.keywords.values()]
    elif inspect.isfunction(value):
        children = _bound_values(value, with_globals=False)
    else:
        return isinstance(value, _PRIMITIVES)
    return depth > 0 and all(_is_plain(one, depth - 1) for one in children)


def _fingerprint_parts(value: Any, depth: int) -> Iterator[Any]:
    if isinstance(value, _PRIMITIVES):
        yield value
    elif depth and callable(value):
        children: list[Any] = []
        if isinstance(value, partial):
            children = [value.func, *value.args, *(x for pair in value.keywords.items() for x in pair)]
        else:
            source = _source(value)
            yield source
            function = getattr(value, "__func__", value)
            if inspect.isfunction(function):
                yield function.__qualname__
                yield from () if source else _code_parts(function.__code__)
                children = _bound_values(function, with_globals=not source)
        for item in children:
            yield from _fingerprint_parts(item, depth - 1)


def _source(value: Any) -> str | None:
    with suppress(OSError, TypeError):
        return inspect.getsource(inspect.getmodule(value))  # type: ignore[arg-type]
    return None


def _code_parts(code: CodeType) -> Iterator[Any]:
    yield code.co_code, code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _code_parts(constant)
        else:
            yield sorted(map(repr, constant)) if isinstance(constant, frozenset) else constant


def _bound_values(function: Any, with_globals: bool) -> list[Any]:
    """Return a function's defaults and captured variables, except those it assigns, such as a counter."""
    assigned = {op.argval for op in dis.get_instructions(function) if op.opname.startswith("STORE_")}
    captured: dict[str, Any] = {}
    with suppress(ValueError):  # a captured variable that has no value yet
        found = inspect.getclosurevars(function)
        captured = {**(found.globals if with_globals else {}), **found.nonlocals}
    kept = [captured[name] for name in sorted(captured.keys() - assigned)]
    return [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values(), *kept]


class Snapshot:
    """Everything that a function reaches. `values` maps a dotted path, such as `agent.PROMPT`, to a digest.

    The files of the modules that are reached are added to `reads`. With `whole_files`, an environment
    variable counts if it is named anywhere in those files, and not only in the code that is reached.
    """

    def __init__(self, function: Any, reads: FileReads, whole_files: bool = False) -> None:
        self.values: dict[str, str] = {}
        self._reads, self._seen = reads, dict[int, Any]()
        self._package: str | None = None
        self._queue = deque([(getattr(function, "__name__", type(function).__name__), function, 0)])
        self._named: set[tuple[str, str]] = set()
        self._strings: set[str] = set()
        while self._queue:
            with suppress(Exception):  # a proxy may refuse to be looked into
                self._visit(*self._queue.popleft())
        for path, digest in reads.files.copy().items() if whole_files else ():
            if path.endswith(".py"):
                self._strings |= _strings_in(path, digest)
        self._add_named_variables()

    def _add_named_variables(self) -> None:
        """Add each environment variable that a string names or starts, since a library may read it."""
        texts = self._strings | {text.upper() for text in self._strings if "_" in text.lstrip("_")}
        prefixes = tuple(text for text in texts if text.endswith("_") and text[0] != "_" and len(text) > 2)
        for name in list(os.environ):
            if (name in texts and name.isupper()) or name.startswith(prefixes):
                self._add_variable(name)

    def _visit(self, name: str, value: Any, depth: int) -> None:
        if isinstance(value, ModuleType):
            return self._visit_module(value)
        self.values[name] = _digest(_shallow(value))
        if isinstance(value, PurePath | str):
            self._add_file(value)
            self._strings.add(str(value))
        elif any(kind.__name__ == "BaseSettings" for kind in type(value).__mro__):
            self._strings.update(map(str.upper, vars(value)))  # pydantic reads a variable for each field
        if isinstance(value, _LEAF_TYPES) or id(value) in self._seen:
            return None
        self._seen[id(value)] = value
        children: Mapping[Any, Any] = {}
        if inspect.isfunction(value):
            children = self._visit_function(name, value)
        elif inspect.ismethod(value):
            children = {"self": value.__self__, "function": value.__func__}
        elif isinstance(value, partial):
            children = {"function": value.func, **dict(enumerate(value.args)), **value.keywords}
        elif isinstance(value, property):
            children = {"getter": value.fget}
        elif inspect.isclass(value):
            for kind in (one for one in value.__mro__ if self._is_user_module(one.__module__)):
                children = {k: v for k, v in vars(kind).items() if _is_member(k, v)} | dict(children)
        elif isinstance(value, Mapping | list | tuple) and value is not os.environ:
            members = dict(value) if isinstance(value, Mapping) else dict(enumerate(value))
            if len(members) <= _MAX_MEMBERS:
                children = {key: one for key, one in members.items() if isinstance(key, _LEAF_TYPES)}
            else:
                self.values[name] = _digest(_deep(value, _FOREIGN_DEPTH))
        else:
            own = self._is_user_module(type(value).__module__)
            depth = 0 if own else depth + 1
            children = _attributes(value, own) if depth <= _FOREIGN_DEPTH else {}
        self._queue += [(f"{name}.{k}", v, depth) for k, v in children.items() if not SECRET.search(str(k))]
        return None

    def _visit_function(self, name: str, function: Any) -> dict[Any, Any]:
        """Return the values that are bound into a function, and queue the globals that it names."""
        code, bound = function.__code__, {"wrapped": vars(function).get("__wrapped__")}
        for variable, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            with suppress(ValueError):  # it has no value yet
                bound[variable] = cell.cell_contents
        if not self._is_user_module(function.__globals__.get("__name__"), first=True):
            return {key: one for key, one in bound.items() if callable(one)}
        self.values[name] = _digest([*_code_parts(code)])
        codes = [*_nested_code(code)]
        names = sorted({one for own in codes for one in own.co_names})
        self._visit_globals(function.__globals__, names)
        for own in codes:
            self._visit_imports(own, function.__globals__.get("__package__"))
            for text in (one for one in own.co_consts if isinstance(one, str)):
                self._add_file(text)
                self._strings.add(text)
                if {"environ", "getenv"} & {*names}:
                    self._add_variable(text)
        if {"environ", "getenv"} & {*names}:
            for text in (function.__globals__.get(one) for one in names):
                self._add_variable(text)
        return bound | dict(enumerate(function.__defaults__ or ())) | (function.__kwdefaults__ or {})

    def _visit_globals(self, space: Mapping[str, Any], names: list[str]) -> None:
        """Queue these globals. `helper.PROMPT` is two names, so each is sought in the named modules too."""
        spaces, home = [space], space.get("__name__")
        for own in spaces:
            module = str(own.get("__name__")).removeprefix("knowdo_agent_")
            for name in (one for one in names if one in own and not one.startswith("__")):
                if isinstance(value := own[name], ModuleType):
                    if self._is_user_module(value.__name__) and all(vars(value) is not one for one in spaces):
                        spaces.append(vars(value))
                elif (module, name) not in self._named and not SECRET.search(name):
                    self._named.add((module, name))
                    self._queue.append((f"{module}.{name}", value, 0))
        self._visit_module(sys.modules.get(str(home)))

    def _visit_imports(self, code: CodeType, package: str | None) -> None:
        """Add the modules that the code imports when it is called, which may not have happened yet."""
        steps = [*dis.get_instructions(code)]
        for at, step in enumerate(steps):
            if step.opname == "IMPORT_NAME":
                with suppress(ImportError, ValueError, TypeError):
                    name = importlib.util.resolve_name("." * steps[at - 2].argval + step.argval, package)
                    for one in (name, *(f"{name}.{part}" for part in steps[at - 1].argval or ())):
                        self._visit_module(sys.modules.get(one))
                    spec = importlib.util.find_spec(name.partition(".")[0])
                    if spec and spec.origin and spec.has_location and self._reads.is_user_file(spec.origin):
                        self._reads.add(spec.origin)

    def _visit_module(self, module: ModuleType | None) -> None:
        """Add a module's file and those of the modules that it imports. A library adds only its version."""
        if module is None or id(module) in self._seen or _is_stdlib_or_knowdo(module.__name__):
            return
        self._seen[id(module)] = module
        if not self._is_user_module(module.__name__):
            package = module.__name__.partition(".")[0]
            if isinstance(version := vars(sys.modules.get(package, module)).get("__version__"), str):
                self.values[f"{VERSION_PREFIX}{package}"] = _digest(version)
            return
        if file := vars(module).get("__file__"):
            self._reads.add(os.path.abspath(file))
        for value in list(vars(module).values()):
            if issubclass(type(value), ModuleType):
                self._visit_module(value)
            elif inspect.isfunction(value) or type(value) is type:
                self._visit_module(sys.modules.get(value.__module__))

    def _is_user_module(self, name: str | None, first: bool = False) -> bool:
        """Whether a module is the user's. The package of the first function is, even if it is installed."""
        if name and _is_stdlib_or_knowdo(name):
            return False
        package = (name or "").partition(".")[0]
        if first and self._package is None:
            self._package = package
            folders = getattr(sys.modules.get(package), "__path__", ())
            self._reads.package = next((os.path.join(folder, "") for folder in folders), None)
        file = getattr(sys.modules.get(name or ""), "__file__", None)
        return package == self._package or not file or self._reads.is_user_file(os.path.abspath(file))

    def _add_file(self, text: str | PurePath) -> None:
        """Add a file that the code names, since reads by compiled code or another process cannot be seen."""
        if len(str(text)) < 1024 and os.path.isfile(text) and self._reads.is_user_file(os.path.abspath(text)):
            self._reads.add(os.path.abspath(text))

    def _add_variable(self, text: object) -> None:
        if isinstance(text, str) and _VARIABLE_NAME.fullmatch(text) and not SECRET.search(text):
            self.values[f"{VARIABLE_PREFIX}{text}"] = _digest(os.environ.get(text))


@lru_cache(maxsize=1024)
def _strings_in(path: str, digest: str) -> frozenset[str]:
    """Return a module's strings, and its names that hold an underscore. `digest` keeps the cache fresh."""
    try:
        nodes = [*ast.walk(ast.parse(Path(path).read_bytes()))]
    except (OSError, SyntaxError, ValueError, RecursionError):
        return frozenset()
    texts = (node.value for node in nodes if isinstance(node, ast.Constant))
    names = (getattr(node, "id", None) or getattr(node, "attr", "") for node in nodes)
    return frozenset([*(one for one in texts if isinstance(one, str)), *(one for one in names if "_" in one)])


def _is_stdlib_or_knowdo(module: str) -> bool:
    package = module.partition(".")[0]
    if package in sys.stdlib_module_names - {"__main__"}:
        file = getattr(sys.modules.get(package), "__file__", None)
        return not file or file.startswith(sys.base_prefix)
    return package == "knowdo"


def _is_member(name: str, value: Any) -> bool:
    return callable(value) or not name.startswith(("__", "_abc"))


def _attributes(value: Any, own: bool) -> dict[str, Any]:
    """Return an object's attributes: only the public ones for a library's, and none for most of Python's."""
    kind = type(value)
    if _is_stdlib_or_knowdo(kind.__module__) and kind.__name__ not in _PLAIN_CONTAINERS:
        return {"wrapped": getattr(value, "__wrapped__", None)}
    slots = (name for base in kind.__mro__ for name in vars(base).get("__slots__", ()))
    found = {name: getattr(value, name, None) for name in slots} | dict(getattr(value, "__dict__", {}))
    hidden = "__" if own else "_"
    return {"class": kind} | {k: v for k, v in sorted(found.items()) if not k.startswith(hidden)}


def _shallow(value: Any) -> Any:
    """Return a stand-in for the value that is stable between processes, without looking inside it."""
    if isinstance(value, float) and abs(value - time.time()) < 365 * _DAY:
        return "a reading of the clock"
    if isinstance(value, PurePath | str):
        return str(value).removeprefix(os.getcwd())  # a project may move
    if isinstance(value, _LEAF_TYPES):
        return value
    if isinstance(value, re.Pattern):
        return value.pattern, value.flags
    if isinstance(value, set | frozenset) or (isinstance(value, Mapping) and value is not os.environ):
        return sorted(ascii(_shallow(one)) for one in value)
    if isinstance(value, list | tuple):
        return len(value)
    if type(value).__name__ in ("ndarray", "Tensor") and value.dtype != object:
        return value.tolist()
    return getattr(value, "__qualname__", None) if inspect.isclass(value) else type(value).__qualname__


def _deep(value: Any, depth: int) -> Any:
    if depth and isinstance(value, Mapping):
        return [(_shallow(key), _deep(one, depth - 1)) for key, one in list(value.items())]
    if depth and isinstance(value, list | tuple):
        return [_deep(one, depth - 1) for one in value]
    if depth and hasattr(value, "__dataclass_fields__") and not inspect.isclass(value):
        return _deep(_attributes(value, own=True), depth - 1)
    return _shallow(value)


def _nested_code(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested_code(constant)


def _digest(value: Any) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:12]
