"""A user's own agent: a function from messages to a reply."""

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
from knowdo.models.python.reachable import fingerprint
from knowdo.models.python.sources import Sources, refresh, remembered
from knowdo.providers import chat

Function = Callable[..., Any]


class FunctionModel:
    """Calls `function(messages)`, or `function(messages, tools=tools)` when tools are on offer.

    The module is imported on the thread that later calls it, so with one worker the objects that it
    makes at import, such as an SQLite connection, stay usable.
    """

    def __init__(self, source: str | Function, workers: int) -> None:
        self._threads = ThreadPoolExecutor(workers, "knowdo-agent")
        self._function = self._threads.submit(load, source).result() if isinstance(source, str) else source
        self._name = source if isinstance(source, str) else function_name(source)
        self.sources = Sources(self._name, self._function, named=isinstance(source, str))
        self.identity: Json = {"agent source": fingerprint(self._function)}

    @property
    def takes_tools(self) -> bool:
        return self._misfit(tools=[]) is None

    def check(self, request: Request) -> None:
        if error := self._misfit(**({"tools": []} if request.tools else {})):
            raise InputError(f"py:{self._name} must take (messages, tools=None): {error}.")

    def _misfit(self, **more: list[Json]) -> TypeError | None:
        try:
            inspect.signature(self._function).bind([], **more)
        except TypeError as error:
            return error
        except ValueError:
            pass  # a built-in with no signature to check
        return None

    async def generate(self, request: Request) -> ModelOutput:
        tools = {"tools": copy.deepcopy(list(request.tools))} if request.tools else {}
        call = partial(self._function, copy.deepcopy(list(request.messages)), **tools)
        try:
            value = await asyncio.get_running_loop().run_in_executor(self._threads, self._watched, call)
            if inspect.isawaitable(value):
                with self.sources.reads.watching():
                    value = await value
            return _reply(value)
        except (Exception, SystemExit) as error:
            return ModelOutput(finish="error", detail=_describe(error))

    def _watched(self, call: Callable[[], Any]) -> Any:
        with self.sources.reads.watching():
            return _guarded(call)

    async def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)


def function_name(function: Function) -> str:
    named = function if hasattr(function, "__qualname__") else type(function)
    return f"{named.__module__}:{named.__qualname__}"


def _guarded(call: Callable[[], Any]) -> Any:
    try:
        return call()
    except StopIteration as error:  # a future cannot carry this one
        raise RuntimeError("StopIteration").with_traceback(error.__traceback__) from None


def _reply(value: Any) -> ModelOutput:
    if hasattr(value, "model_dump"):
        value = value.model_dump()
    if isinstance(value, str):
        value = {"content": value}
    if not isinstance(value, dict) or not value.keys() & {"content", "tool_calls", "refusal", "choices"}:
        kind = type(value).__name__
        return ModelOutput(finish="error", detail=f"returned {kind}, not a string or an assistant message")
    body = json.loads(json.dumps(value, default=str))
    return chat.parse(body if "choices" in body else {"choices": [{"message": body}]})


def load(spec: str) -> Function:
    where, _, name = spec.rpartition(":")
    if not where or not name:
        raise InputError(f"Cannot read py:{spec}. Write py:module:function or py:path/to/file.py:function.")
    refresh()
    try:
        with remembered(spec).reads.watching():
            found: Any = _import(where)
    except (Exception, SystemExit) as error:
        absent = isinstance(error, ModuleNotFoundError) and f"{where}.".startswith(f"{error.name}.")
        if absent:
            raise InputError(
                f"No module {where!r} in or under {Path.cwd()}. Check its name or path."
            ) from None
        raise InputError(f"Importing {where} failed: {_describe(error)}.") from None
    for part in name.split("."):
        found = getattr(found, part, None)
    if not callable(found):
        raise InputError(f"{where} has no function {name!r}. Check the name after the last colon.")
    return found  # type: ignore[no-any-return]


def _import(where: str) -> ModuleType:
    is_file = where.endswith(".py")
    path = Path(where).resolve()
    folder = str(path.parent if is_file else Path.cwd())
    if folder not in sys.path:
        sys.path.insert(0, folder)
    if not is_file:
        importlib.invalidate_caches()
        return importlib.import_module(where)
    spec = importlib.util.spec_from_file_location(f"knowdo_agent_{path.stem}", path)
    if not path.is_file() or not spec or not spec.loader:
        raise ModuleNotFoundError(name=where)
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _describe(error: BaseException) -> str:
    frames = traceback.extract_tb(error.__traceback__)
    frame = frames[-1] if frames and not isinstance(error, SyntaxError) else None
    place = f" ({Path(frame.filename).name}, line {frame.lineno})" if frame else ""
    return f"{type(error).__name__}: {one_line(error)}{place}"
