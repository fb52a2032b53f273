"""The conversation of an OpenAI Agents SDK run, also where the model is sent only a part of it.

OpenAI may hold the earlier turns, and a filter may take items out. What has passed through this process is
put back, and anything else that is missing makes the history partial.
"""

import inspect
import json
import threading
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from knowdo.core.types import Json
from knowdo.providers.dialects.responses import is_reference

MAX_BYTES = 64_000_000
_TRACKER = "server_conversation_tracker"


class History(NamedTuple):
    """A conversation as the Responses API's items. By default nothing is known of it."""

    items: Sequence[Json] = ()
    is_partial: bool = True
    owed: Sequence[Json] = ()
    """Results for the stopped calls of its last reply. A run that ends there has not sent them."""


class Stored(NamedTuple):
    """Where OpenAI holds the earlier turns of a run. If both are empty, it holds none."""

    response_id: str = ""
    conversation_id: str = ""


def stored_start() -> Stored | None:
    """What the run that is calling continues from, or None if that cannot be told.

    The SDK gives this to no hook, so it is taken from the runner's frame.
    """
    frame = inspect.currentframe()
    while frame and _TRACKER not in frame.f_code.co_varnames + frame.f_code.co_cellvars:
        frame = frame.f_back
    if frame is None or _TRACKER not in frame.f_locals:
        return None
    tracker = frame.f_locals[_TRACKER]
    return Stored(tracker.previous_response_id or "", tracker.conversation_id or "") if tracker else Stored()


class Histories:
    """What this process has seen of runs in progress, and of the latest stored responses."""

    def __init__(self) -> None:
        self._runs: WeakKeyDictionary[Any, History] = WeakKeyDictionary()
        self._stored: OrderedDict[str, str] = OrderedDict()
        self._bytes, self._lock = 0, threading.Lock()

    def before_call(self, run: Any, start: Stored | None, sent: list[Json]) -> History:
        """The conversation so far. Results that OpenAI awaits are added to `sent`, the model's input."""
        if start is None:
            return History([*sent])
        if start == Stored():
            known = self._runs.get(run) or History(run.turn_input, is_partial=False)
            if _call_ids(known.items) <= _call_ids(sent):
                return _checked([*sent], known.is_partial)
            seen = [*map(_identity, known.items)]
            new = [item for item in sent if _identity(item) not in seen]
            return _checked([*known.items, *new], known.is_partial)
        known = self._recall(start.conversation_id or start.response_id)
        answered = [item.get("call_id") for item in sent]
        sent[:0] = (result for result in known.owed if result["call_id"] not in answered)
        known = self._runs.get(run, known) if start.conversation_id else known
        return _checked([*known.items, *sent], known.is_partial)

    def after_call(
        self, run: Any, start: Stored | None, history: History, response: Any, results: Mapping[str, str]
    ) -> None:
        """Remember the reply. `results` has those of its calls that will not run, by their ids."""
        items = response.to_input_items()
        owed = [
            {"type": f"{item['type']}_output", "call_id": item["call_id"], "output": results[item["call_id"]]}
            for item in items
            if item.get("call_id") in results
        ]
        self._runs[run] = whole = History([*history.items, *items], history.is_partial, owed)
        if start and start.conversation_id:  # others may add to it before the next run
            self._keep(start.conversation_id, History(owed=owed))
        elif response.response_id:
            self._keep(response.response_id, whole)

    def _recall(self, key: str) -> History:
        return History(*json.loads(self._stored.get(key, "[]")))

    def _keep(self, key: str, history: History) -> None:
        text = json.dumps(history, default=str)
        with self._lock:
            self._bytes += len(text) - len(self._stored.pop(key, ""))
            self._stored[key] = text
            while self._bytes > MAX_BYTES:
                self._bytes -= len(self._stored.popitem(last=False)[1])


def _identity(item: Json) -> object:
    return (item.get("type"), item["call_id"]) if item.get("call_id") else item


def _call_ids(items: Sequence[Json]) -> set[Any]:
    return {item.get("call_id") for item in items if item.get("type", "").endswith("_call")} - {None}


def _checked(items: list[Json], is_partial: bool) -> History:
    """A summary, a reference or a result with no call shows that something is missing."""
    made = {None, *_call_ids(items)}
    has_gap = any(
        item.get("call_id") not in made or item.get("type") == "compaction" or is_reference(item)
        for item in items
    )
    return History(items, is_partial or has_gap)
