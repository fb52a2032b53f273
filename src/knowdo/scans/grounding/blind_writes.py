"""Finds a call that changes a record which the agent never read, although it has a tool to read it."""

import re
from collections.abc import Iterator

from knowdo.core.words import stems, words
from knowdo.scans.grounding.history import History, MadeCall, Tool
from knowdo.scans.grounding.result import Check, Fact
from knowdo.scans.grounding.values import Identifier, has_word, identifiers
from knowdo.scans.items import format_call
from knowdo.traces.values import as_json_text

_OTHER_CHANGES = frozenset({"refund", "return", "approve", "reject", "deactivate", "resolve", "reopen"})
_DETAILS = stems("details info information data record status by id all one")
"""The words that a tool which reads a record may have in its name, beside the record's."""
_PASTED = 600  # characters; a longer message from the user may hold the record itself


def readable_records(history: History) -> set[Fact]:
    """For each tool that changes a record, the kinds of record in its name that another tool can read."""
    read = {noun for tool in history.tools.values() if (noun := _record_read(tool))}
    changing = (tool for tool in history.tools.values() if _changes(tool))
    return {(tool.name.name, noun) for tool in changing for noun in tool.name.things & read}


def check_blind_writes(history: History, readable: set[Fact]) -> Iterator[Check]:
    """One check for each call that changes a record by its identifier. `readable` is `readable_records`."""
    known: set[str] = set()
    for made in history.calls:
        if made.tool.effect == "reads":
            if made.call.result and not made.failed:
                known.update(v for v in _top_level(made) if isinstance(v, str) and len(v) < _PASTED)
        elif not made.failed and _changes(made.tool) and (targets := _targets(made)):
            unread = (one for one in targets if one.text not in known and f"#{one.text}" not in known)
            checks = (check for one in unread if (check := _judge(history, made, one, readable)))
            yield next(checks, Check("blind_write", made.turn, "pass"))
            known.update(one.text for one in targets)


def _top_level(made: MadeCall) -> list[object]:
    return [*made.call.arguments.values()] if isinstance(made.call.arguments, dict) else []


def _changes(tool: Tool) -> bool:
    if tool.effect != "acts" or tool.name.general or tool.name.notes:
        return False
    return tool.name.kind in ("change", "remove") or not _OTHER_CHANGES.isdisjoint(words(tool.name.name))


def _record_read(tool: Tool) -> str:
    """The one kind of record that a tool reads, such as "order" for `get_order_details`, or ""."""
    if tool.effect != "reads":
        return ""
    nouns = stems(re.split(r"__|[./:]", tool.name.name)[-1]) & tool.name.things - _DETAILS
    return min(nouns) if len(nouns) == 1 else ""


def _targets(made: MadeCall) -> list[Identifier]:
    """The identifiers of the records that the tool's name says it changes."""
    things = made.tool.name.things
    found = [one for one in identifiers(made.call.arguments, things) if not (one.nested or "@" in one.text)]
    found = [one for one in found if not one.key.lower().startswith("new")]
    if len(things) == 1:
        found = [one if one.noun else one._replace(noun=min(things)) for one in found]
    named = [one for one in found if one.noun in things]
    # Of `order_id` and `item_ids`, the record is the one that the tool's name has first.
    order = [stem for word in words(made.tool.name.name) for stem in stems(word)]
    first = min((one.noun for one in named), key=order.index, default="")
    return [one for one in named if one.noun == first]


def _judge(history: History, made: MadeCall, target: Identifier, readable: set[Fact]) -> Check | None:
    """The check of a record whose id no earlier read was given, or None if it was read all the same."""
    if not history.can_reread(made.turn):
        return Check("blind_write", made.turn, "unclear")
    earlier = [one for one in history.calls_between(0, made.turn + 1) if one is not made and not one.failed]
    if any(_may_have_read(one, made, target) for one in earlier if not one.tool.name.notes):
        return None
    given = [history.system_text(made.turn)]
    given += [one.user_text for one in history.turns[: made.turn + 1] if _may_hold_record(one.user_text)]
    if any(has_word(text, target.text) for text in given):
        return None
    has_media = history.unlisted_text(made.turn)[1]
    if has_media or not (history.is_whole(made.turn) and history.has_results(made.turn)):
        return Check("blind_write", made.turn, "history")
    fact = made.tool.name.name, target.noun
    if not history.mentions(target.text, made.turn) or (fact not in readable and history.episode.tools):
        return Check("blind_write", made.turn, "unclear")
    detail = f'The agent called {made.call.name} on "{target.text}" without having read that record.'
    if fact in readable:
        readers = [name for name, tool in history.tools.items() if _record_read(tool) == target.noun]
        only = readers[0] if len(readers) == 1 else ""
        return Check(
            "blind_write", made.turn, "fault", detail, format_call(made.call), tool=only, call=made.call
        )
    return Check("blind_write", made.turn, "unclear", detail, format_call(made.call), fact, call=made.call)


def _may_hold_record(text: str) -> bool:
    return len(text) > _PASTED or "{" in text or text.count("\n") > 2


def _may_have_read(earlier: MadeCall, write: MadeCall, target: Identifier) -> bool:
    """Whether another call may have shown the record. A bare list of ids does not show it."""
    if earlier.turn == write.turn and earlier.tool.effect != "reads":
        return False
    if earlier.tool.effect != "acts" and has_word(as_json_text(earlier.call.arguments), target.text):
        return True
    if has_word(earlier.result, target.text):
        listed = re.compile(rf"""(?<=[\[,])\s*(["']?)#?{re.escape(target.text)}\1\s*(?=[\],])""", re.I)
        is_object = earlier.result.lstrip().startswith(("{", '["', "['"))
        return not is_object or has_word(listed.sub("", earlier.result), target.text)
    if has_word(as_json_text(earlier.call.arguments), target.text):
        return True  # the agent made the record, or has changed it before
    # The record may have been found by another key, such as an email address.
    others = any(one.noun in (target.noun, "") for one in identifiers(earlier.call.arguments, [target.noun]))
    return earlier.tool.effect == "reads" and target.noun in earlier.tool.name.things and not others
