"""Joins the fragments of tool calls in a Chat Completions stream."""

from dataclasses import dataclass, field
from typing import Any

from knowdo.core.conversation import ToolCall
from knowdo.core.types import Json
from knowdo.providers.common import (
    arguments_text,
    drop_none,
    obj,
    text_of,
)

_CALL_KINDS = ("function", "custom")


@dataclass
class _StreamedCall:
    """The fragments of one streamed tool call, so far."""

    index: Any
    name: str = ""
    fragments: list[Json] = field(default_factory=list)
    pieces: list[str] = field(default_factory=list)
    ids: set[str] = field(default_factory=set)

    def is_whole(self) -> bool:
        """Whether its arguments are already a JSON object."""
        ends = bool(self.pieces) and self.pieces[-1].rstrip()[-1:] in ("}", "")
        return ends and _parse_object(_join_arguments(self.pieces)) is not None


def group_call_fragments(fragments: list[Json]) -> list[list[Json]]:
    """Sort the fragments of streamed tool calls into one list for each call.

    Neither ids nor indices can be trusted: servers change a call's id in every chunk, give parallel calls
    one index or one id, and leave either out. A call starts at a name, once the last call is complete.
    """
    calls: list[_StreamedCall] = []
    names = {_id(one): _name(one) for one in reversed(fragments) if _id(one) and _name(one)}
    last_use = {_id(one): at for at, one in enumerate(fragments)}
    last_piece = max((at for at, one in enumerate(fragments) if _arguments_piece(one)), default=-1)
    for at, fragment in enumerate(fragments):
        call, call_id = _continued_call(calls, fragment), _id(fragment)
        if call:
            renamed = bool(call_id and call.ids and call_id not in call.ids)
            name = _name(fragment) or (names.get(call_id, "") if renamed else "")
            resumes = renamed and any(last_use[known] > at for known in call.ids)
            if (
                name
                and call.name
                and (resumes or _starts_call(call, fragment, name, renamed, at <= last_piece))
            ):
                call = None
        if call is None:
            calls.append(call := _StreamedCall(fragment.get("index")))
        call.fragments.append(fragment)
        call.name = call.name or _name(fragment)
        call.pieces += filter(None, [_arguments_piece(fragment)])
        call.ids.update(filter(None, [call_id]))
    return [call.fragments for call in calls]


def _continued_call(calls: list[_StreamedCall], fragment: Json) -> _StreamedCall | None:
    """The call that a fragment continues, unless it starts a new one."""
    index, call_id = fragment.get("index"), _id(fragment)
    there = [call for call in reversed(calls) if index is None or call.index == index]
    if there:
        return next((call for call in there if call_id in call.ids), there[0])
    if not calls or _name(fragment):
        return None
    # Some servers count the chunks in the index.
    if _arguments_piece(fragment):
        return None if calls[-1].is_whole() else calls[-1]
    return calls[-1] if not call_id and _inner(fragment).get("arguments") == "" else None


def _starts_call(call: _StreamedCall, fragment: Json, name: str, renamed: bool, more_comes: bool) -> bool:
    """Whether a fragment that names a tool starts a call, and does not repeat the head of this one."""
    if name != call.name:
        return renamed or bool(call.pieces)  # otherwise the name itself comes in pieces
    if not call.is_whole():
        return renamed and "custom" in fragment and bool(call.pieces)
    piece, so_far = _arguments_piece(fragment), _join_arguments(call.pieces)
    if _id(fragment) in call.ids:
        return so_far != "{}" and _parse_object(piece) not in (None, {}, _parse_object(so_far))
    return more_comes


def join_call(fragments: list[Json]) -> Json:
    """One call from its fragments. It keeps its first id."""
    call: Json = {}
    for fragment in fragments:
        for name, value in fragment.items():
            if name in _CALL_KINDS:
                call.setdefault(name, []).append(obj(value))
            elif value and name != "index" and not (name == "id" and name in call):
                call[name] = value
    return {name: join_function(value) if name in _CALL_KINDS else value for name, value in call.items()}


def join_function(fragments: list[Json]) -> Json:
    pieces: dict[str, list[str]] = {}
    for fragment in fragments:
        for name, value in drop_none(**fragment).items():
            known = pieces.setdefault(name, [])
            if name != "name" or value != "".join(known):  # some servers repeat the name in every fragment
                known.append(arguments_text(value))
    return {
        name: _join_arguments(all_) if name == "arguments" else "".join(all_) for name, all_ in pieces.items()
    }


def _join_arguments(pieces: list[str]) -> str:
    """The pieces, joined. If that gives no JSON, the server may have padded or repeated them."""
    pieces = [piece for piece in pieces if piece]
    text = "".join(pieces)
    if len(pieces) < 2 or _parse_object(text) is not None:
        return text
    *earlier, last = pieces
    if _parse_object(last) is not None and (
        last.startswith(earlier[-1]) or _parse_object("".join(earlier)) == _parse_object(last)
    ):
        return last
    unpadded = text.removeprefix("{}"), text.removesuffix("{}")
    return next((one for one in unpadded if _parse_object(one) is not None), text)


def _parse_object(arguments: str) -> Json | None:
    return ToolCall("", "", arguments).parsed() if arguments else None


def _inner(fragment: Json) -> Json:
    return obj(fragment.get("function")) or obj(fragment.get("custom"))


def _id(fragment: Json) -> str:
    return str(fragment.get("id") or "")


def _name(fragment: Json) -> str:
    return text_of(_inner(fragment).get("name"))


def _arguments_piece(fragment: Json) -> str:
    inner = _inner(fragment)
    return arguments_text(inner.get("arguments", inner.get("input")))
