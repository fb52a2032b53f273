"""Checks each turn of an episode: did the agent do what it announced, and did it claim a false success?

`steps` parses what it said, and `actions`, `arguments` and `claims` hold the rules.
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import takewhile
from typing import Literal

from knowdo.core.words import READ_KINDS, is_foreign, sentences, words
from knowdo.scans.intents import actions
from knowdo.scans.intents.arguments import (
    EarlierTurns,
    are_related,
    argument_text,
    find_mismatch,
    passes_other_id,
    scalar_arguments,
    search_term,
)
from knowdo.scans.intents.claims import FailureTracker
from knowdo.scans.intents.steps import Step, parse_steps
from knowdo.scans.intents.tools import Toolbox, parse_tool
from knowdo.scans.metrics import call_failed
from knowdo.traces.episodes import Call, Episode, Turn

Fault = Literal["other_action", "other_argument", "no_call", "false_success"]

_NEAR = 240  # characters; a step with more text after it is not the conclusion, unless it names a tool
_COURTESY = re.compile(r"\W*(?:$|thank|have a (?:great|good|nice))", re.I)
_ASKS = re.compile(
    r"\?|\b(?:let me know|tell me|reply with"
    r"|(?:please|kindly) (?!hold|wait|hang|stay|bear|give me a|stand|note|allow)\w+"
    r"|I(?:'ll| will)? need (?!to|up-to-date|fresh|live|real-time|(?:current|the latest) (?:data|info))"
    r"|once you|if you)",
    re.I,
)
_AGREES = re.compile(r"(?:on it|will do|right away|sure thing|got it|understood|okay|ok|alright)[.,!]", re.I)
_NO_ANSWER = re.compile(
    r"(?:that|not|un[a-z]+|in|on|to|likely|probably|either|none|the (?:one|same|\w+er))\b"
)
_PASSED_OVER = re.compile(r"\b(?:instead of|rather than) [^,.]*")
_YES_OR_NO = ({"yes"}, {"no"}, {"true"}, {"false"})

_NEIGHBOURS = 8  # turns either way
_HORIZON = 40  # turns within which a step may still be taken
_OPENING = 300  # characters


@dataclass(frozen=True)
class TurnCheck:
    """The result of one check of one turn."""

    turn: int
    """An index into the episode's turns."""
    about: Literal["intent", "error", "foreign", "unclear"]
    """What was checked.

    `intent`: the turn says what it will do now. `error`: it replies to the user while a failed call stands.
    `foreign`: it does so in a language that the rules cannot read. `unclear`: it claims a success, and the
    rules cannot tell whether that is about the call that failed.
    """
    fault: Fault | None
    """None if the agent did as it said, or claimed no success."""
    quote: str
    detail: str
    tool: str = ""
    """The tool that it said it would call, or whose call failed, if known."""


@dataclass(frozen=True, slots=True)
class _StepResult:
    """The result of checking one step. With no `fault`, the agent did what it said."""

    quote: str
    fault: Fault | None = None
    detail: str = ""
    tool: str = ""


@dataclass(frozen=True, slots=True)
class _TurnContext:
    """A turn, with its neighbours between the user's previous and next message."""

    turn: Turn
    past: EarlierTurns
    before: Sequence[Turn]
    after: Sequence[Turn]
    ahead: Sequence[Turn]
    """The turns that follow, including those after the user's next messages."""
    toolbox: Toolbox
    react: bool


def check_episode(episode: Episode) -> list[TurnCheck]:
    """The checks of every turn, with at most one of each `about`. A turn that leaves room for doubt gets
    none.
    """
    threads: dict[str, list[int]] = {}
    for index, turn in enumerate(episode.turns):
        threads.setdefault(turn.thread, []).append(index)
    toolbox = Toolbox(episode)
    found: list[TurnCheck] = []
    for indices in threads.values():
        turns = [episode.turns[index] for index in indices]
        found += _check_intents(indices, turns, toolbox, react=episode.format == "ReAct")
        found += _check_claims(indices, turns)
    return sorted(found, key=lambda checked: checked.turn)


def _check_intents(
    indices: Sequence[int], turns: Sequence[Turn], toolbox: Toolbox, *, react: bool
) -> Iterator[TurnCheck]:
    for at, turn in enumerate(turns):
        if not (announced := _announced_steps(turn, react=react)):
            continue
        start, stop = at, at + 1
        while start > max(0, at - _NEIGHBOURS) and not turns[start].user_text:
            start -= 1
        while stop < min(len(turns), at + 1 + _NEIGHBOURS) and not turns[stop].user_text:
            stop += 1
        ahead = turns[at + 1 : at + 1 + _HORIZON]
        context = _TurnContext(
            turn, EarlierTurns(turns, at), turns[start:at], turns[at + 1 : stop], ahead, toolbox, react
        )
        result = None if turn.partial else _check_steps(announced, context)
        # What could not be read may hold the very call that seems to be missing.
        if result and (not result.fault or all(each.whole for each in turns[start:stop])):
            yield TurnCheck(indices[at], "intent", result.fault, result.quote, result.detail, result.tool)


def _check_claims(indices: Sequence[int], turns: Sequence[Turn]) -> Iterator[TurnCheck]:
    failures = FailureTracker()
    for index, turn in zip(indices, turns, strict=True):
        if not turn.whole:
            failures = FailureTracker()
        if turn.partial:
            continue
        if turn.calls:
            failures.record(turn.calls)
        elif failures.standing and (text := turn.text.strip()):
            if claim := failures.claim(text):
                quote, call = claim
                detail = f"The agent reported success, though {call.name} had failed."
                yield TurnCheck(index, "error", "false_success", quote, detail, call.name)
            else:
                _, stop = next(sentences(text[:_OPENING]))
                quote, name = text[:stop].strip(), failures.standing[-1].name
                if is_foreign(text):
                    yield TurnCheck(index, "foreign", None, quote, "", name)
                else:
                    yield TurnCheck(
                        index, "unclear" if failures.is_unclear(text) else "error", None, quote, "", name
                    )


def _announced_steps(turn: Turn, *, react: bool) -> list[Step]:
    """The steps that a turn announces. The text of a ReAct turn is its answer, so it announces none."""
    thought = parse_steps(turn.reasoning, to_user=False) if turn.reasoning else []
    found = thought + (parse_steps(turn.text, to_user=True) if turn.text and not react else [])
    return [step for step in found if react or step.mood != "answer"]


def _check_steps(announced: Sequence[Step], context: _TurnContext) -> _StepResult | None:
    """Compare a turn's steps with its calls. Returns None if nothing can be checked, or if there is doubt."""
    toolbox = context.toolbox
    calls = [call for call in context.turn.calls[:50] if not parse_tool(call.name).notes]
    last = announced[-1]
    if last.mood == "answer":
        if calls and any(
            turn.text and are_related(last.phrase.rstrip("."), turn.text[:300]) for turn in context.after
        ):
            return None  # it made sure first
        return (
            _check_answer(last, calls, context.turn.text) if last.definite and len(announced) == 1 else None
        )
    positive = [step for step in announced if step.mood in ("will", "should", "can")]
    if last.mood in ("wont", "toolless") and not any(
        actions.needs_tool(s) or toolbox.named(s) for s in positive
    ):
        return _check_refusal(last, calls, toolbox) if last.definite else None
    # "I can look it up. Let me do that." makes the offer a step.
    taken_up = any(step.definite and actions.is_vague(step) for step in positive)
    definite = [step for step in positive if _checkable(step, toolbox, taken_up)]
    if calls and definite and actions.refers_back(definite[-1]):
        definite = _resolve_pronoun(definite, positive, toolbox)
    if context.react:
        # "I need to find the year" can be met by any action, or by none.
        definite = [
            step
            for step in definite
            if search_term(step) or step.verb in toolbox.known or toolbox.named(step)
        ]
    if not definite:
        return None
    if calls:
        said = ", ".join([*(step.phrase for step in positive), positive[-1].after])
        return _check_calls(definite, calls, _PASSED_OVER.sub("", said), context)
    return _check_missing_call(definite[-1], context)


def _resolve_pronoun(definite: list[Step], positive: Sequence[Step], toolbox: Toolbox) -> list[Step]:
    """The steps with "retrieve that" replaced by the step before it, if that one identifies a tool."""
    if len(positive) < 2 or positive[-1] is not definite[-1]:
        return definite
    former = positive[-2]
    if former.definite and former.kind == definite[-1].kind and toolbox.described(former):
        return [*(step for step in definite[:-1] if step is not former), former]
    return definite


def _checkable(step: Step, toolbox: Toolbox, taken_up: bool) -> bool:
    if not step.definite or (step.mood == "can" and step.to_user and not (step.waits or taken_up)):
        return False
    near = len(step.after) <= _NEAR
    return (near and actions.needs_tool(step) and actions.is_literal(step, toolbox)) or toolbox.named(
        step
    ) is not None


def _intended_tool(step: Step, toolbox: Toolbox) -> str:
    intended = toolbox.named(step) or toolbox.described(step)
    return intended.name if intended else ""


def _describe_step(step: Step, toolbox: Toolbox) -> str:
    name = _intended_tool(step, toolbox)
    return f"The agent said it would call {name}" if name else "The agent announced an action"


def _check_calls(
    definite: Sequence[Step], calls: Sequence[Call], said: str, context: _TurnContext
) -> _StepResult | None:
    toolbox = context.toolbox
    # A vague step does not make up for a more exact one.
    definite = [s for s in definite if toolbox.named(s)] or [s for s in definite if s.kind] or definite
    for step in reversed(definite):
        if kept := [call for call in calls if actions.carries_out(step, call, toolbox)]:
            name = kept[0].name
            found = find_mismatch(step, kept, said, context.turn, toolbox, context.past)
            if found and not all(context.past.follows_up(found[0], call, by_id=True) for call in kept):
                detail = f'The agent said "{found[0][:80]}", but passed "{found[1][:80]}" to {name}.'
                return _StepResult(step.quote, "other_argument", detail, name)
            return _StepResult(step.quote, tool=name if _intended_tool(step, toolbox) else "")
    step = definite[-1]
    later = [call for turn in context.after for call in turn.calls[:10]]
    wrong_id = not later and all(passes_other_id(step, call, said, context.past) for call in calls)
    if wrong_id or all(actions.departs(step, call, said, toolbox, later) for call in calls):
        if not toolbox.named(step) and any(context.past.follows_up(step.quote, call) for call in calls):
            return None
        if all(_prepares(step, call, context) for call in calls):
            return None
        detail = f"{_describe_step(step, toolbox)}, but called {calls[0].name}."
        return _StepResult(step.quote, "other_action", detail, _intended_tool(step, toolbox))
    return None


def _prepares(step: Step, call: Call, context: _TurnContext) -> bool:
    """Whether the call may be a look-up that prepares for the step, or whose result may call the step off."""
    toolbox, called = context.toolbox, parse_tool(call.name)
    if called.kind not in ("", *READ_KINDS):
        return False
    named = toolbox.named(step)
    reads = (named.kind if named else step.kind) in READ_KINDS
    # An action may wait for the user's yes. A read that comes only after the user's next word was forgotten.
    turns = takewhile(lambda turn: not (reads and turn.user_text), context.ahead)
    if any(actions.carries_out(step, each, toolbox) for turn in turns for each in turn.calls[:10]):
        return True
    if reads or not called.kind:
        return False
    given = [value for _, value in scalar_arguments(call) if len(value) > 1]
    at_hand = any(context.past.holds(value) or value in step.quote for value in given)
    return at_hand or any(_ASKS.search(turn.text[-600:]) for turn in context.after)


def _check_missing_call(step: Step, context: _TurnContext) -> _StepResult | None:
    turn, toolbox = context.turn, context.toolbox
    named, name = toolbox.named(step), _intended_tool(step, toolbox)
    if named and any(parse_tool(call.name).key == named.key for call in turn.calls):
        return _StepResult(step.quote, tool=name)
    if context.react:
        if turn.cut or turn.calls or step.after:
            return None
        if turn.text:
            return _StepResult(
                step.quote,
                "other_action",
                f"{_describe_step(step, toolbox)}, but gave its answer instead.",
                name,
            )
    elif context.after and context.after[0].calls:
        kept = any(actions.carries_out(step, call, toolbox) for call in context.after[0].calls[:50])
        return _StepResult(step.quote, tool=name) if kept else None
    elif turn.cut or turn.calls or not _announces(step, context):
        return None
    return _StepResult(step.quote, "no_call", f"{_describe_step(step, toolbox)}, but made no call.", name)


def _announces(step: Step, context: _TurnContext) -> bool:
    """Whether the user is left to expect a call that is being made now."""
    toolbox, text = context.toolbox, context.turn.text[-600:]
    named, intended = toolbox.named(step), toolbox.described(step)
    if not (named or toolbox.known) or _ASKS.search(step.after if step.waits else text):
        return False
    earlier = (call for turn in context.before for call in turn.calls[:10] if not call_failed(call))
    underway = (
        (named.kind if named else step.kind) not in READ_KINDS or not step.to_user or "'m " in step.quote
    )
    if underway and any(actions.carries_out(step, call, toolbox) for call in earlier):
        return False
    if not step.to_user:
        return not step.after and step.mood != "can" and bool(named or (intended and step.verb == "search"))
    if step.waits:
        return True
    rest = (step.after[start:stop] for start, stop in sentences(step.after))
    if step.mood != "will" or not all(map(_COURTESY.match, rest)) or re.search(r"[:=] *\S", step.phrase):
        return False
    now = re.search(r"\b(?:let me|now|(?:right|straight) away|immediately)\b", step.quote, re.I)
    if step.fragment:
        # Without a subject it may be a heading or an answer, unless it is marked as a response.
        return bool(now or _AGREES.match(text)) and step.kind != "compute"
    return bool(named or intended or (now and step.kind != "compute"))


def _check_refusal(step: Step, calls: Sequence[Call], toolbox: Toolbox) -> _StepResult | None:
    named = toolbox.named(step)
    if not calls:
        return _StepResult(step.quote) if toolbox.known and (named or actions.about_any_tool(step)) else None
    forbidden = [actions.forbids(step, call, toolbox) for call in calls]
    if True in forbidden and len(step.after) <= _NEAR:
        name = calls[forbidden.index(True)].name
        return _StepResult(
            step.quote, "other_action", f"The agent said it would not call {name}, but called it."
        )
    return None if None in forbidden or True in forbidden else _StepResult(step.quote)


def _check_answer(step: Step, calls: Sequence[Call], given: str) -> _StepResult | None:
    answer, given = step.phrase.rstrip("."), given[:300]
    if step.after or not words(answer) or _NO_ANSWER.match(answer):
        return None
    if calls:
        if parse_tool(calls[0].name).kind != "read" or not argument_text(calls[0]):
            return None
        return _StepResult(
            step.quote, "other_action", f"The agent stated its answer, but then called {calls[0].name}."
        )
    if not words(given):
        return None
    if are_related(answer, given):
        return _StepResult(step.quote)
    # "Yes" may rightly stand for a whole sentence, and a sentence for "yes".
    if ({words(answer)[0]} in _YES_OR_NO) != ({words(given)[0]} in _YES_OR_NO):
        return None
    return _StepResult(
        step.quote,
        "other_argument",
        f'The agent said the answer was "{answer[:80]}", but gave "{given[:80]}".',
    )
