"""Loads a user's Python function, and calls it as a model: messages in, a reply out."""

import asyncio
import copy
import importlib
import importlib.util
import inspect
import json
import sys
import traceback
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

from knowdo.core.errors import InputError, one_line
from knowdo.core.model import ModelOutput, Request
from knowdo.core.types import Json
from knowdo.models.python.dependencies import Dependencies, forget_edited_modules, process_state
from knowdo.models.python.reachable import fingerprint
from knowdo.providers import chat

Function = Callable[..., Any]

_RUNS_TOOLS = "is a plain function, so knowdo cannot stub its tools. Any that it runs itself will really run."


class PythonModel:
    """A model that is the user's own code. A run is not resumed once its `sources` have changed."""

    sources: Dependencies
    identity: Json


class FunctionModel(PythonModel):
    """Calls `function(messages)`, or `function(messages, tools=tools)` when tools are on offer."""

    def __init__(self, function: Function, spec: str | None, threads: ThreadPoolExecutor) -> None:
        """`spec` is the name by which the function was loaded, if it was. It is called on `threads`."""
        self._function, self._threads, self._name = function, threads, spec or function_name(function)
        self.sources = Dependencies(self._name, function, named=spec is not None)
        self.identity = {"agent source": fingerprint(function)}

    @property
    def takes_tools(self) -> bool:
        """Whether the function has a `tools` parameter."""
        return self._signature_error(tools=[]) is None

    def check(self, request: Request) -> None:
        """Raise InputError if the function's signature does not fit the request."""
        if error := self._signature_error(**({"tools": []} if request.tools else {})):
            raise InputError(f"py:{self._name} must take (messages, tools=None): {error}.")

    def _signature_error(self, **keywords: list[Json]) -> TypeError | None:
        try:
            inspect.signature(self._function).bind([], **keywords)
        except TypeError as error:
            return error
        except ValueError:
            pass  # a built-in with no signature to check
        return None

    async def generate(self, request: Request) -> ModelOutput:
        """Call the function with a copy of the request. If it raises, the reply is an error."""
        if not self._name.startswith("knowdo."):
            say_once(self._name, _RUNS_TOOLS)
        tools = {"tools": copy.deepcopy(list(request.tools))} if request.tools else {}
        call = partial(self._function, copy.deepcopy(list(request.messages)), **tools)
        try:
            value = await asyncio.get_running_loop().run_in_executor(self._threads, self._call_recorded, call)
            if inspect.isawaitable(value):
                with self.sources.reads.recording():
                    value = await value
            return _to_output(value)
        except (Exception, SystemExit) as error:
            return ModelOutput(finish="error", detail=describe_error(error))

    def _call_recorded(self, call: Callable[[], Any]) -> Any:
        with self.sources.reads.recording():
            return _without_stop_iteration(call)

    async def close(self) -> None:
        """Stop the worker threads without waiting for calls in flight."""
        self._threads.shutdown(wait=False, cancel_futures=True)


def say_once(name: str, predicate: str) -> None:
    """Tell the user something about this agent on standard error, unless this process already has."""
    if predicate not in (said := process_state(name).said):
        said.add(predicate)
        print(f"Note: py:{name} {predicate}", file=sys.stderr, flush=True)


def function_name(function: Any) -> str:
    """Return the name of a function, or of another object's class, as `module:name`."""
    named = function if hasattr(function, "__qualname__") else type(function)
    return f"{named.__module__}:{named.__qualname__}"


def _without_stop_iteration(call: Callable[[], Any]) -> Any:
    try:
        return call()
    except StopIteration as error:  # a future cannot carry this one
        raise RuntimeError("StopIteration").with_traceback(error.__traceback__) from None


def _to_output(value: Any) -> ModelOutput:
    if hasattr(value, "model_dump"):
        value = value.model_dump()
    if isinstance(value, str):
        value = {"content": value}
    if not isinstance(value, dict) or not value.keys() & {"content", "tool_calls", "refusal", "choices"}:
        kind = type(value).__name__
        return ModelOutput(finish="error", detail=f"returned {kind}, not a string or an assistant message")
    body = json.loads(json.dumps(value, default=str))
    return chat.parse(body if "choices" in body else {"choices": [{"message": body}]})


def load_function(spec: str) -> Function:
    """Import and return the function named by `module:function` or `path/to/file.py:function`."""
    return function_in(load_module(spec), spec)


def load_module(spec: str) -> ModuleType:
    """Import the module that `module:name` or `path/to/file.py:name` names."""
    module, _, name = spec.rpartition(":")
    if not module or not name:
        raise InputError(f"Cannot read py:{spec}. Write py:module:function or py:path/to/file.py:function.")
    forget_edited_modules()
    try:
        with process_state(spec).reads.recording():
            return _import(module)
    except (Exception, SystemExit) as error:
        absent = isinstance(error, ModuleNotFoundError) and f"{module}.".startswith(f"{error.name}.")
        if absent:
            raise InputError(
                f"No module {module!r} in or under {Path.cwd()}. Check its name or path."
            ) from None
        raise InputError(f"Importing {module} failed: {describe_error(error)}.") from None


def object_in(module: ModuleType, spec: str) -> Any:
    """The module's object that has the name after the last colon, or None."""
    target: Any = module
    for part in spec.rpartition(":")[2].split("."):
        target = getattr(target, part, None)
    return target


def function_in(module: ModuleType, spec: str) -> Function:
    """The module's function that has the name after the last colon. Raises InputError if it has none."""
    if not callable(target := object_in(module, spec)):
        where, _, name = spec.rpartition(":")
        raise InputError(f"{where} has no function {name!r}. Check the name after the last colon.")
    return target  # type: ignore[no-any-return]


def _import(name: str) -> ModuleType:
    is_file = name.endswith(".py")
    path = Path(name).resolve()
    folder = str(path.parent if is_file else Path.cwd())
    if folder not in sys.path:
        sys.path.insert(0, folder)
    if not is_file:
        importlib.invalidate_caches()
        return importlib.import_module(name)
    spec = importlib.util.spec_from_file_location(f"knowdo_agent_{path.stem}", path)
    if not path.is_file() or not spec or not spec.loader:
        raise ModuleNotFoundError(name=name)
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def describe_error(error: BaseException) -> str:
    """The error in one line, with the file and line that raised it."""
    frames = traceback.extract_tb(error.__traceback__)
    frame = frames[-1] if frames and not isinstance(error, SyntaxError) else None
    place = f" ({Path(frame.filename).name}, line {frame.lineno})" if frame else ""
    return f"{type(error).__name__}: {one_line(error)}{place}"
