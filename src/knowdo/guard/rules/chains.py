"""The conversation that the rules see, also where the Responses API stores its earlier turns.

A provider's stored copy keeps a call that was stopped, and it refuses to go on until that call has a result.
So the next request in the chain is sent with one.
"""

import json
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import TypeVar

from knowdo.core.conversation import SYSTEM_ROLES, Message
from knowdo.core.model import ModelOutput
from knowdo.core.types import Json
from knowdo.guard.calls import UpstreamCall
from knowdo.guard.exchange import GuardError, HttpRequest
from knowdo.guard.request import GuardRequest, read_request
from knowdo.guard.setup import GuardConfig
from knowdo.guard.state.chain_store import START, ChainStore, Link
from knowdo.guard.state.store import STORE_ERRORS
from knowdo.providers.common import obj, objects, text_of
from knowdo.providers.dialects import responses
from knowdo.providers.dialects.base import IMPROPER
from knowdo.providers.dialects.responses_stream import ARGUMENT_FIELDS
from knowdo.remedies.rule_check import StoredHistory

K = TypeVar("K")
T = TypeVar("T")
_CONVERSATION = re.compile(r"/conversations(?:/([^/]+)/items(/[^/]+)?)?$")


class Chain:
    """One request's place in a chain of stored turns. Most requests carry their whole conversation."""

    def __init__(self, request: GuardRequest, store: ChainStore, setup: GuardConfig) -> None:
        self._store, self._enforces = store, setup.enforces
        self.request = request
        """The request to send, with any repairs."""
        body, is_responses = request.body, request.dialect is responses.DIALECT
        given = body.get("conversation") if is_responses else None
        self._conversation = text_of(obj(given).get("id") or given)
        previous = self._conversation or (text_of(body.get("previous_response_id")) if is_responses else "")
        self.is_stored = is_responses and (body.get("store") is not False or bool(self._conversation))
        self._link = (
            _read(store.link, previous, Link(), setup.enforces)
            if previous
            else Link(START, follows_change=False)
        )
        self._before, self._items = self._link.turn, _input_items(body) if is_responses else []
        self.is_lost = False
        """The request continues stored turns, of which some are not known."""
        if not (previous or any(map(_hides_history, self._items))):
            self.history = _own_history(request)
            return
        sent = self._resolve_references()
        unknown: tuple[list[Json], bool] = [], False
        earlier, is_whole = _read(store.items_up_to, self._before, unknown, setup.enforces)
        self.is_lost = bool(previous) and not is_whole
        known = responses.view({"instructions": body.get("instructions"), "input": [*earlier, *self._items]})
        self.history = StoredHistory(known.messages, not is_whole, self._link.asked if self._before else "")
        if (repaired := self._repaired(sent)) != body:
            http = replace(request.http, body=json.dumps(repaired).encode())
            self.request = read_request(http, request.dialect, setup)

    def begin(self) -> None:
        """Until a conversation's turn has ended, and if it never does, nothing is known of what it holds."""
        if self._conversation:
            _forget(self._conversation, self._store, self._enforces)

    def end(self, call: UpstreamCall, delivered: ModelOutput, note: str, asked: str, is_retry: bool) -> None:
        """Remember the turn. `call` gave the provider's copy, and `note` says why that was stopped."""
        written, body, link = call.reply, obj(delivered.raw), self._link
        if delivered.finish == "error":
            if self._conversation and call.response and (status := call.response.status) >= 400:
                link = replace(link, follows_change=link.follows_change or status >= 500)
                self._store.save_links({self._conversation: link}, self._conversation)
            return
        own_id, upstream_id = text_of(body.get("id")), text_of(obj(written.raw).get("id"))
        output = objects(body.get("output"))
        is_changed = own_id != upstream_id or output != obj(written.raw).get("output")
        for item in output:
            if isinstance(item.get("id"), str):
                self._store.add_item(item, is_changed)
        ids = [*filter(None, (own_id, self._conversation))]
        link = Link(
            self._store.add_turn(self._before, [*self._items, *output], ids),
            upstream_id if own_id != upstream_id else "",
            _repair(written, delivered, note) if is_changed else [],
            asked,
            is_changed,
            link.follows_change or is_changed or is_retry,
        )
        self._store.save_links(dict.fromkeys(ids, link), self._conversation)

    def _resolve_references(self) -> list[Json]:
        """Keep the items after the last one that hides earlier turns. Returns the input for the provider."""
        known: list[Json] = []
        sent = []
        for item in self._items:
            is_reference = responses.is_reference(item)
            found = (
                _read(self._store.item, text_of(item["id"]), None, self._enforces) if is_reference else None
            )
            # The provider has another version of a message that the guard wrote, or none.
            sent.append(found[0] if found and found[1] and found[0].get("type") == "message" else item)
            if found or not _hides_history(item):
                known.append(found[0] if found else item)
            else:
                known, self._before = [], None
        self._items = known
        return sent

    def _repaired(self, items: list[Json]) -> Json:
        body, link = self.request.body, self._link
        answered = [item.get("call_id") for item in items]
        repair = [item for item in link.repair if item.get("call_id", "") not in answered]
        if repair or items != _input_items(body):
            body = {**body, "input": [*repair, *items]}
        redirects = link.upstream_id and not self._conversation
        return {**body, "previous_response_id": link.upstream_id} if redirects else body


def state_failed() -> GuardError:
    """The error for a request that the rules cannot check without the database."""
    why = "The rules need the guard's database for this request, and it cannot be used now. Try again."
    return GuardError(503, "state_failed", why, (("retry-after", "1"),))


def _read(read: Callable[[K], T], key: K, unknown: T, enforces: bool) -> T:
    """To go on without the earlier turns would lose them for the rest of the chain, so that is refused."""
    try:
        return read(key)
    except STORE_ERRORS:
        if enforces:
            raise state_failed() from None
        return unknown


def _forget(conversation: str, store: ChainStore, enforces: bool) -> None:
    """If this is not stored, the conversation's old turns would later pass for all of it."""
    if not store.save_links({conversation: Link()}, conversation) and enforces:
        raise state_failed()


def stored_link(stored_id: str, store: ChainStore) -> Link:
    """The link of a response or a conversation, for a request that is refused without it."""
    return _read(store.link, stored_id, Link(), enforces=True)


def begin_edit(http: HttpRequest, store: ChainStore, enforces: bool) -> Link | None:
    """If a request creates a conversation or edits its items, its link, which is unknown until `end_edit`."""
    if http.method not in ("POST", "DELETE") or not (found := _CONVERSATION.search(http.path)):
        return None
    if not found[1]:
        return Link(START, is_changed=False, follows_change=False)
    link = _read(store.link, found[1], Link(), enforces)
    _forget(found[1], store, enforces)
    return link


def end_edit(http: HttpRequest, link: Link, reply: bytes | None, store: ChainStore) -> None:
    """Note what became of the conversation. Without a `reply`, the provider refused the request."""
    found = _CONVERSATION.search(http.path)
    assert found
    if reply is None:
        if found[1]:
            store.save_links({found[1]: link}, found[1])
        return
    items, created = None, ""
    with suppress(ValueError, RecursionError):
        items, created = (
            objects(obj(json.loads(http.body or "{}")).get("items")),
            text_of(obj(json.loads(reply)).get("id")),
        )
    is_known = items is not None and http.method == "POST" and not any(map(_hides_history, items))
    turn = store.add_turn(link.turn, items or [], [found[1] or created]) if is_known else None
    store.save_links({found[1] or created: replace(link, turn=turn, asked="")}, found[1] or created)


def _input_items(body: Json) -> list[Json]:
    given = body.get("input")
    return [{"role": "user", "content": given}] if isinstance(given, str) else objects(given)


def _hides_history(item: Json) -> bool:
    return responses.is_reference(item) or item.get("type") == "compaction"


def _own_history(request: GuardRequest) -> StoredHistory:
    """The request's messages. Text beside Anthropic's tool results is the user's, as it is in a scan."""
    messages: Sequence[Message] = [
        {"role": "user", "content": one["content"]}
        if one.get("tool_call_id") == "" and request.dialect.kind == "anthropic"
        else one
        for one in request.view.messages
    ]
    first = next((one for one in messages if one["role"] not in SYSTEM_ROLES), None)
    is_compacted = any(part.get("type") == "compaction" for part in objects(first and first["content"]))
    return StoredHistory(messages, is_compacted or request.view.unsafe_reason == IMPROPER)


def _repair(written: ModelOutput, delivered: ModelOutput, note: str) -> list[Json]:
    kept = {call.id for call in delivered.tool_calls}
    results = [
        {
            "type": f"{item['type']}_output",
            "call_id": item.get("call_id"),
            "output": f"This call was not run. {note}",
        }
        for item in objects(obj(written.raw).get("output"))
        if text_of(item.get("type")) in ARGUMENT_FIELDS and item.get("call_id") not in kept
    ]
    if results or written.tool_calls or delivered.text.endswith(written.text):
        return results
    return [{"role": "developer", "content": f"Your last reply was not shown to the user. {note}"}]
