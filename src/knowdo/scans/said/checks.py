"""Every turn of an episode whose words can be checked against its deeds."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

from knowdo.core.words import sentences
from knowdo.scans.records import Episode, Turn
from knowdo.scans.said.claims import Ledger
from knowdo.scans.said.intents import Fault, Scene, judge, stated
from knowdo.scans.said.language import is_foreign
from knowdo.scans.said.past import Past
from knowdo.scans.said.tools import Toolbox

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
        while start > max(0, at - _REACH) and not turns[start].heard:
            start -= 1
        while stop < min(len(turns), at + 1 + _REACH) and not turns[stop].heard:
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
                detail = f"It reported success, though {call.name} had failed."
                yield Checked(index, "error", "false_success", quote, detail, call.name)
            else:
                _, stop = next(sentences(text[:_OPENING]))
                quote, name = text[:stop].strip(), ledger.standing[-1].name
                yield Checked(index, "foreign" if is_foreign(text) else "error", None, quote, "", name)
