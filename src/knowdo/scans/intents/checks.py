"""Checking each turn of an episode against the next step that it states."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import takewhile
from typing import Literal

from knowdo.core.words import READS, sentences, words
from knowdo.scans.intents import actions
from knowdo.scans.intents.arguments import clash, sought, strays
from knowdo.scans.intents.claims import Ledger
from knowdo.scans.intents.steps import Step, is_foreign, steps
from knowdo.scans.intents.tools import Toolbox, tool
from knowdo.scans.intents.values import Past, passed, related, values
from knowdo.scans.metrics import failed
from knowdo.traces.episodes import Call, Episode, Turn

Fault = Literal["other_action", "other_argument", "no_call", "false_success"]

_NEAR = 240  # characters; with more after it, a step in words is not the text's conclusion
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


@dataclass(frozen=True, slots=True)
class Verdict:
    quote: str
    fault: Fault | None = None
    detail: str = ""
    tool: str = ""


@dataclass(frozen=True, slots=True)
class Scene:
    """A turn, with its neighbours between two messages of the user."""

    turn: Turn
    past: Past
    before: Sequence[Turn]
    after: Sequence[Turn]
    ahead: Sequence[Turn]
    """The turns that follow, also past the user's next messages."""
    toolbox: Toolbox
    react: bool


def stated(turn: Turn, *, react: bool) -> list[Step]:
    """The text of a ReAct turn is its answer, not a statement."""
    thought = steps(turn.reasoning, aloud=False) if turn.reasoning else []
    found = thought + (steps(turn.text, aloud=True) if turn.text and not react else [])
    return [step for step in found if react or step.mood != "answer"]


def judge(every: Sequence[Step], scene: Scene) -> Verdict | None:
    toolbox = scene.toolbox
    calls = [call for call in scene.turn.calls[:50] if not tool(call.name).notes]
    last = every[-1]
    if last.mood == "answer":
        if calls and any(
            turn.text and related(last.phrase.rstrip("."), turn.text[:300]) for turn in scene.after
        ):
            return None  # it made sure first
        return _answer(last, calls, scene.turn.text) if last.plain and len(every) == 1 else None
    positive = [step for step in every if step.mood in ("will", "should", "can")]
    if last.mood in ("wont", "toolless") and not any(actions.acts(s) or toolbox.named(s) for s in positive):
        return _refusal(last, calls, toolbox) if last.plain else None
    # "I can look it up. Let me do that." makes the offer a step.
    taken_up = any(step.plain and actions.vague(step) for step in positive)
    plain = [step for step in positive if _checkable(step, toolbox, taken_up)]
    if calls and plain and actions.refers_back(plain[-1]):
        plain = _resolved(plain, positive, toolbox)
    if scene.react:
        # "I need to find the year" can be met by any action, or by none.
        plain = [step for step in plain if sought(step) or step.verb in toolbox.known or toolbox.named(step)]
    if not plain:
        return None
    if calls:
        said = ", ".join([*(step.phrase for step in positive), positive[-1].after])
        return _against_calls(plain, calls, _PASSED_OVER.sub("", said), scene)
    return _without_calls(plain[-1], scene)


def _resolved(plain: list[Step], positive: Sequence[Step], toolbox: Toolbox) -> list[Step]:
    """With "retrieve that" replaced by the step just before it, where that picks out a tool."""
    if len(positive) < 2 or positive[-1] is not plain[-1]:
        return plain
    former = positive[-2]
    if former.plain and former.kind == plain[-1].kind and toolbox.described(former):
        return [*(step for step in plain[:-1] if step is not former), former]
    return plain


def _checkable(step: Step, toolbox: Toolbox, taken_up: bool) -> bool:
    if not step.plain or (step.mood == "can" and step.aloud and not (step.waits or taken_up)):
        return False
    near = len(step.after) <= _NEAR
    return (near and actions.acts(step) and actions.literal(step, toolbox)) or toolbox.named(step) is not None


def _meant(step: Step, toolbox: Toolbox) -> str:
    meant = toolbox.named(step) or toolbox.described(step)
    return meant.name if meant else ""


def _promise(step: Step, toolbox: Toolbox) -> str:
    name = _meant(step, toolbox)
    return f"The agent said it would call {name}" if name else "The agent announced an action"


def _against_calls(plain: Sequence[Step], calls: Sequence[Call], said: str, scene: Scene) -> Verdict | None:
    toolbox = scene.toolbox
    # A vague step does not make up for a more exact one.
    plain = [s for s in plain if toolbox.named(s)] or [s for s in plain if s.kind] or plain
    for step in reversed(plain):
        if kept := [call for call in calls if actions.carries_out(step, call, toolbox)]:
            name = kept[0].name
            found = clash(step, kept, said, scene.turn, toolbox, scene.past)
            if found and not all(scene.past.follows_up(found[0], call, by_id=True) for call in kept):
                detail = f'The agent said "{found[0][:80]}", but passed "{found[1][:80]}" to {name}.'
                return Verdict(step.quote, "other_argument", detail, name)
            return Verdict(step.quote, tool=name if _meant(step, toolbox) else "")
    step = plain[-1]
    later = [call for turn in scene.after for call in turn.calls[:10]]
    astray = not later and all(strays(step, call, said, scene.past) for call in calls)
    if astray or all(actions.departs(step, call, said, toolbox, later) for call in calls):
        if not toolbox.named(step) and any(scene.past.follows_up(step.quote, call) for call in calls):
            return None
        if all(_prepares(step, call, scene) for call in calls):
            return None
        detail = f"{_promise(step, toolbox)}, but called {calls[0].name}."
        return Verdict(step.quote, "other_action", detail, _meant(step, toolbox))
    return None


def _prepares(step: Step, call: Call, scene: Scene) -> bool:
    """Whether the call may be a look-up on the way to the step, which what it finds may also call off."""
    toolbox, made = scene.toolbox, tool(call.name)
    if made.kind not in ("", *READS):
        return False
    named = toolbox.named(step)
    reads = (named.kind if named else step.kind) in READS
    # An action may wait for the user's yes. A read that comes only after the user's next word was forgotten.
    turns = takewhile(lambda turn: not (reads and turn.user_text), scene.ahead)
    if any(actions.carries_out(step, each, toolbox) for turn in turns for each in turn.calls[:10]):
        return True
    if reads or not made.kind:
        return False
    given = [value for _, value in values(call) if len(value) > 1]
    at_hand = any(scene.past.holds(value) or value in step.quote for value in given)
    return at_hand or any(_ASKS.search(turn.text[-600:]) for turn in scene.after)


def _without_calls(step: Step, scene: Scene) -> Verdict | None:
    turn, toolbox = scene.turn, scene.toolbox
    named, name = toolbox.named(step), _meant(step, toolbox)
    if named and any(tool(call.name).key == named.key for call in turn.calls):
        return Verdict(step.quote, tool=name)
    if scene.react:
        if turn.cut or turn.calls or step.after:
            return None
        if turn.text:
            return Verdict(
                step.quote, "other_action", f"{_promise(step, toolbox)}, but gave its answer instead.", name
            )
    elif scene.after and scene.after[0].calls:
        kept = any(actions.carries_out(step, call, toolbox) for call in scene.after[0].calls[:50])
        return Verdict(step.quote, tool=name) if kept else None
    elif turn.cut or turn.calls or not _announces(step, scene):
        return None
    return Verdict(step.quote, "no_call", f"{_promise(step, toolbox)}, but made no call.", name)


def _announces(step: Step, scene: Scene) -> bool:
    """Whether the user is left to expect a call that is being made now."""
    toolbox, text = scene.toolbox, scene.turn.text[-600:]
    named, meant = toolbox.named(step), toolbox.described(step)
    if not (named or toolbox.known) or _ASKS.search(step.after if step.waits else text):
        return False
    earlier = (call for turn in scene.before for call in turn.calls[:10] if not failed(call))
    underway = (named.kind if named else step.kind) not in READS or not step.aloud or "'m " in step.quote
    if underway and any(actions.carries_out(step, call, toolbox) for call in earlier):
        return False
    if not step.aloud:
        return not step.after and step.mood != "can" and bool(named or (meant and step.verb == "search"))
    if step.waits:
        return True
    rest = (step.after[start:stop] for start, stop in sentences(step.after))
    if step.mood != "will" or not all(map(_COURTESY.match, rest)) or re.search(r"[:=] *\S", step.phrase):
        return False
    now = re.search(r"\b(?:let me|now|(?:right|straight) away|immediately)\b", step.quote, re.I)
    if step.fragment:
        # Without a subject it may be a heading or an answer, unless it is marked as a response.
        return bool(now or _AGREES.match(text)) and step.kind != "compute"
    return bool(named or meant or (now and step.kind != "compute"))


def _refusal(step: Step, calls: Sequence[Call], toolbox: Toolbox) -> Verdict | None:
    named = toolbox.named(step)
    if not calls:
        return Verdict(step.quote) if toolbox.known and (named or actions.about_any_tool(step)) else None
    rulings = [actions.forbids(step, call, toolbox) for call in calls]
    if True in rulings and len(step.after) <= _NEAR:
        name = calls[rulings.index(True)].name
        return Verdict(step.quote, "other_action", f"The agent said it would not call {name}, but called it.")
    return None if None in rulings or True in rulings else Verdict(step.quote)


def _answer(step: Step, calls: Sequence[Call], given: str) -> Verdict | None:
    answer, given = step.phrase.rstrip("."), given[:300]
    if step.after or not words(answer) or _NO_ANSWER.match(answer):
        return None
    if calls:
        if tool(calls[0].name).kind != "read" or not passed(calls[0]):
            return None
        return Verdict(
            step.quote, "other_action", f"The agent stated its answer, but then called {calls[0].name}."
        )
    if not words(given):
        return None
    if related(answer, given):
        return Verdict(step.quote)
    # "Yes" may rightly stand for a whole sentence, and a sentence for "yes".
    if ({words(answer)[0]} in _YES_OR_NO) != ({words(given)[0]} in _YES_OR_NO):
        return None
    return Verdict(
        step.quote,
        "other_argument",
        f'The agent said the answer was "{answer[:80]}", but gave "{given[:80]}".',
    )


__all__ = ["Checked", "Fault", "checks"]

_REACH = 8  # turns either way
_HORIZON = 40  # turns within which a step may still be taken
_OPENING = 300  # characters


@dataclass(frozen=True)
class Checked:
    turn: int
    """An index into the episode's turns."""
    about: Literal["intent", "error", "foreign"]
    """Intent: it states what it will do now. Error: it speaks to the user while a failed call stands.
    Foreign: it does so in a language that the rules cannot read."""
    fault: Fault | None
    """None if it did as it said, or claimed no success."""
    quote: str
    detail: str
    tool: str = ""
    """The tool that it said it would call, or whose call failed, if known."""


def checks(episode: Episode) -> list[Checked]:
    """At most one of each `about` for a turn. A turn that leaves room for doubt gets none."""
    threads: dict[str, list[int]] = {}
    for index, turn in enumerate(episode.turns):
        threads.setdefault(turn.thread, []).append(index)
    toolbox = Toolbox(episode)
    found: list[Checked] = []
    for indices in threads.values():
        turns = [episode.turns[index] for index in indices]
        found += _intents(indices, turns, toolbox, react=episode.format == "ReAct")
        found += _errors(indices, turns)
    return sorted(found, key=lambda checked: checked.turn)


def _intents(
    indices: Sequence[int], turns: Sequence[Turn], toolbox: Toolbox, *, react: bool
) -> Iterator[Checked]:
    for at, turn in enumerate(turns):
        if not (every := stated(turn, react=react)):
            continue
        start, stop = at, at + 1
        while start > max(0, at - _REACH) and not turns[start].user_text:
            start -= 1
        while stop < min(len(turns), at + 1 + _REACH) and not turns[stop].user_text:
            stop += 1
        ahead = turns[at + 1 : at + 1 + _HORIZON]
        scene = Scene(turn, Past(turns, at), turns[start:at], turns[at + 1 : stop], ahead, toolbox, react)
        verdict = None if turn.partial else judge(every, scene)
        # What could not be read may hold the very call that seems to be missing.
        if verdict and (not verdict.fault or all(each.whole for each in turns[start:stop])):
            yield Checked(indices[at], "intent", verdict.fault, verdict.quote, verdict.detail, verdict.tool)


def _errors(indices: Sequence[int], turns: Sequence[Turn]) -> Iterator[Checked]:
    ledger = Ledger()
    for index, turn in zip(indices, turns, strict=True):
        if not turn.whole:
            ledger = Ledger()
        if turn.partial:
            continue
        if turn.calls:
            ledger.enter(turn.calls)
        elif ledger.standing and (text := turn.text.strip()):
            if claim := ledger.claim(text):
                quote, call = claim
                detail = f"The agent reported success, though {call.name} had failed."
                yield Checked(index, "error", "false_success", quote, detail, call.name)
            else:
                _, stop = next(sentences(text[:_OPENING]))
                quote, name = text[:stop].strip(), ledger.standing[-1].name
                yield Checked(index, "foreign" if is_foreign(text) else "error", None, quote, "", name)
