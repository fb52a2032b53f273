"""Checks the turns of a logged episode against rules, with no more trust than the log deserves.

A guard sees every message, the time and the application's context. A log may lack any of them, and then the
verdict must be unknown: neither a pass, nor a violation that the missing part might excuse.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from datetime import UTC, datetime
from itertools import groupby
from typing import NamedTuple

from knowdo.core.conversation import SYSTEM_ROLES, Conversation, Message, ToolCall, assistant_message
from knowdo.core.types import Json
from knowdo.rules.cel_source import variables
from knowdo.rules.history import RawCall
from knowdo.rules.names import NameChecker
from knowdo.rules.rule import Missing, RuleCheck
from knowdo.rules.rule_set import RuleSet
from knowdo.traces.episodes import Episode, Turn
from knowdo.traces.facts import facts_of
from knowdo.traces.values import as_json_text

_EARLIEST = 1e8  # seconds since 1970; a smaller time is the number of a step
_PART_OF_TURN = "The log holds only a part of this turn."
_NAMES_ONLY = "A guard's log keeps neither the arguments of a call nor the messages before it."
_PART_OF_HISTORY = "The log holds only a part of the conversation before it."


class CheckedTurn(NamedTuple):
    """A rule's check of one of an episode's turns."""

    turn: int
    check: RuleCheck
    """Its `position` is that of the reply in `checked_conversation`."""


class _Conditions(NamedTuple):
    """What a turn is checked under. Neighbouring turns that share it are checked together."""

    start: int | None
    """The first message that is known to lead up to the turn unbroken. None if no message is missing."""
    now: datetime | None
    context: Json | None


def check_rules(rules: RuleSet, episode: Episode) -> list[CheckedTurn]:
    """Every check that the rules make of the episode. Only threads that have something to check are built."""
    governed = {
        at
        for at, turn in enumerate(episode.turns)
        if rules.governs_every_reply or any(call.name in rules.governed for call in turn.calls)
    }
    found: list[CheckedTurn] = []
    for thread in dict.fromkeys(episode.turns[at].thread for at in sorted(governed)):
        conversation, turn_at = checked_conversation(episode, thread)
        messages = conversation.messages
        wanted = (pair for pair in _starts(episode, messages, turn_at) if turn_at[pair[0]] in governed)
        planned = [
            (
                position,
                _conditions(rules, episode, episode.turns[turn_at[position]], messages[position], start),
            )
            for position, start in wanted
        ]
        for (start, now, context), group in groupby(planned, key=lambda pair: pair[1]):
            first = start or 0
            positions = [position - first for position, _ in group]
            known, is_partial = messages[first : first + positions[-1] + 1], start is not None
            for check in rules.check(known, set(positions), now=now, context=context, is_partial=is_partial):
                check = replace(check, position=check.position + first) if first else check
                at = turn_at[check.position]
                found.append(CheckedTurn(at, _as_far_as_logged(check, episode, at, is_partial)))
    return found


def learn_names(names: NameChecker, episode: Episode, checked: Sequence[CheckedTurn]) -> None:
    """Show an episode to a checker of names. A guard's log has no arguments or results to show."""
    if not episode.lone:
        made = (call for turn in episode.turns for call in turn.calls)
        calls = (RawCall(0, one.name, as_json_text(one.arguments), one.result, one.error) for one in made)
        names.add(episode.tools, calls, (one.check for one in checked))


def checked_conversation(episode: Episode, thread: str) -> tuple[Conversation, dict[int, int]]:
    """A thread as rules see it, and the index of the turn at each position that has one.

    It is the thread in `Episode.conversations`, plus the calls that only tool spans record, as they do for an
    agent that asks for tools in its text.
    """
    conversation = episode.conversations[thread]
    logged = enumerate(episode.message_indices())
    turn_of = {index: at for at, index in logged if episode.turns[at].thread == thread}
    messages, turn_at = list[Message](), {}
    for index, message in enumerate(conversation.messages):
        if (at := turn_of.get(index)) is not None:
            turn_at[len(messages)] = at
            if episode.turns[at].calls and not message.get("tool_calls"):
                messages += _with_calls(episode.turns[at])
                continue
        messages.append(message)
    return replace(conversation, messages=tuple(messages)), turn_at


def _with_calls(turn: Turn) -> Iterator[Message]:
    made = {f"span_{at}": call for at, call in enumerate(turn.calls)}
    yield assistant_message(
        turn.text, [ToolCall(n, c.name, as_json_text(c.arguments)) for n, c in made.items()]
    )
    for name, call in made.items():
        if call.result is not None or call.error:
            yield Message(role="tool", tool_call_id=name, content=call.result or "", is_error=call.error)


def _starts(
    episode: Episode, messages: Sequence[Message], turn_at: dict[int, int]
) -> Iterator[tuple[int, int | None]]:
    """Each turn's position and `_Conditions.start`. A part that is missing may outdate what came before."""
    roles = [message["role"] for message in messages]
    opens_with_result = next((role for role in roles if role not in SYSTEM_ROLES), "") == "tool"
    start = 0 if opens_with_result or {"user", *SYSTEM_ROLES}.isdisjoint(roles) else None
    after_partial = False
    for position, at in turn_at.items():
        turn = episode.turns[at]
        start = position if turn.gap or after_partial else start
        after_partial = turn.partial
        yield position, start


def _conditions(
    rules: RuleSet, episode: Episode, turn: Turn, reply: Message, start: int | None
) -> _Conditions:
    now = None
    if not rules.now and any(
        r.check or "now" in variables(r.when) | variables(r.require) for r in rules.rules
    ):
        now = decision_time(episode, turn, reply)
    return _Conditions(start, now, turn.rule_context or episode.rule_context)


def decision_time(episode: Episode, turn: Turn, reply: Message) -> datetime | None:
    """When the reply was written, as closely as the log tells."""
    times = facts_of(reply.get("log_fields") or {}, {}).time, turn.time, episode.time
    return next((datetime.fromtimestamp(time, UTC) for time in times if time and time >= _EARLIEST), None)


def _as_far_as_logged(check: RuleCheck, episode: Episode, at: int, is_partial: bool) -> RuleCheck:
    """The check, or an unknown that blames the log and not the agent."""
    lacks, missing = check.missing or Missing("field"), Missing("history")
    if episode.lone or episode.turns[at].partial:
        reason = _NAMES_ONLY if episode.lone else _PART_OF_TURN
    elif is_partial and lacks.kind in ("call", "history"):
        reason = _PART_OF_HISTORY
    elif lacks.kind == "call" and _lacks_result(episode.turns[:at], lacks.name):
        reason, missing = f"The log lacks the result of {lacks.name}.", Missing("result", lacks.name)
    else:
        return check
    return RuleCheck(check.rule, check.position, check.call, "unknown", reason, missing=missing)


def _lacks_result(turns: Sequence[Turn], tool: str) -> bool:
    return any(
        call.name == tool and call.result is None and not call.error for t in turns for call in t.calls
    )
