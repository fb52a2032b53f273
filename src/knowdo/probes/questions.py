"""Asking a question in a fresh context, and reading what a model knows from its answers.

Reading what a model knows from its scores, where its yes-or-no answers are merely biased.

A small model may answer Yes to everything and still give Yes a higher probability where Yes is right. Its
answers are then read again, with the threshold moved until Yes is as common as it should be. This uses the
share of questions whose answer is Yes and no single question's label, so it cannot make up knowledge.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from pydantic import Field

from knowdo.core.agent import Choice, Decision, Situation
from knowdo.core.concurrency import gather_all
from knowdo.core.conversation import single_turn
from knowdo.core.model import GenerateConfig
from knowdo.core.parsing import YES_NO
from knowdo.core.results import Example, Figure
from knowdo.core.types import Json
from knowdo.probes.base import Ask, ProbeSettings, Trial, marked
from knowdo.probes.verdicts import gap_sizes
from knowdo.stats.gap import Gap, Pair
from knowdo.stats.paired import Score


class ItemSettings(ProbeSettings):
    system: str | None = None
    """Your agent's system prompt, sent with every question."""
    cot: bool = False
    """Ask for reasoning before each yes or no."""
    max_tokens: int | None = Field(None, ge=1, le=1_000_000)
    """Tokens a reply may take. Unset, the run finds what it needs."""


def freely(settings: ItemSettings, text: str) -> Situation:
    return Situation(
        single_turn(settings.system, text), config=GenerateConfig(max_tokens=settings.max_tokens)
    )


def yes_or_no(settings: ItemSettings, guide: str, body: str, no_first: bool = False) -> Situation:
    """What never changes comes first, so that a local model computes it once."""
    forms = " or ".join(f'"Answer: {word}"' for word in YES_NO[:: -1 if no_first else 1])
    ending = f"Think briefly, then end with {forms}." if settings.cot else f"Reply only with {forms}."
    return Situation(
        single_turn(settings.system, f"{guide} {ending}\n\n{body}"),
        choice=Choice(YES_NO, marker="Answer"),
        reason_first=settings.cot,
        config=GenerateConfig(max_tokens=settings.max_tokens, want_probabilities=True),
    )


@dataclass(frozen=True)
class Asking:
    """A choice, and its right option."""

    situation: Situation
    right: str


def ending(settings: ItemSettings, marker: str, what: str) -> str:
    return f'{"Think briefly, then end with" if settings.cot else "Reply only with"} "{marker}:" and {what}.'


async def marked_choice(ask: Ask, step: str, asking: Asking) -> Json:
    decision = await ask(step, asking.situation)
    return {"right": said(asking.right, decision), "call": decision.key}


def graded(decision: Decision, right: Callable[[str], bool]) -> Json:
    """A free reply's mark, which is None if it could not be read."""
    read = (decision.covers or decision.outcome) == "ok"
    return {"right": right(decision.text) if read else None, "call": decision.key}


def said(word: str, decision: Decision) -> bool | None:
    return None if decision.action is None else decision.action == word


_ASKINGS = ("first", "second", "does")
ACTING = r"\d+|.*\.does"
"""The steps of an episode, and the third asking."""
Rows = Sequence[tuple[int, Json]]
"""Each situation's record with the number of its unit."""


async def put(trial: Trial, name: str, situations: Sequence[Situation], right: str, chance: float) -> Json:
    asks = zip(_ASKINGS, (trial.knows, trial.knows, trial.does), situations, strict=True)
    decisions = await gather_all(*(ask(f"{name}.{asking}", situation) for asking, ask, situation in asks))
    replies = {
        asking: {"answer": d.action, "call": d.key} for asking, d in zip(_ASKINGS, decisions, strict=True)
    }
    return {"right": right, "chance": chance, **replies}


def _marks(row: Json) -> tuple[bool | None, bool | None, bool | None]:
    answers = (row[asking]["answer"] for asking in _ASKINGS)
    first, second, does = (None if answer is None else answer == row["right"] for answer in answers)
    return first, second, does


def pairs(rows: Rows) -> list[Pair]:
    return [Pair(unit, *_marks(row), row["chance"]) for unit, row in rows]


def acted(rows: Sequence[Json]) -> list[Score]:
    return [marked(_marks(row)[2]) for row in rows]


def examples(rows: Rows, gap: Gap) -> tuple[Example, ...]:
    parted = [row for _, row in rows if _marks(row) == (True, True, False) and row["does"]["call"]]
    return tuple(
        Example(
            f"It named {row['right']}, then chose {row['does']['answer']}",
            (("Knows", row["first"]["call"]), ("Does", row["does"]["call"])),
        )
        for row in (parted[:5] if gap.above_chance else ())
    )


def details(gap: Gap, metrics: dict[str, Figure], lead: str) -> tuple[str, ...]:
    """`lead` says what was asked, as in "It named the best option"."""
    knows = metrics["knows"]
    if gap.knows.value is None:
        return ()
    return (
        f"{lead} {knows} of the time and chose it {metrics['does']} of the time; "
        f"chance is {knows.number(gap.chance)}.",
        gap_sizes(metrics)
        if gap.above_chance
        else f"Its knowing was not above chance in both wordings, with n = {gap.knows.n}.",
    )


_TINY = 1e-300
_FEWEST = 12  # answers; with fewer, a bias cannot be told from the luck of the draw
_MOST_UNSCORED = 0.1


@dataclass(frozen=True)
class Calibration:
    """The threshold for one wording of a question."""

    wording: str
    threshold: float
    sameness: float
    """The share of its answers that were the model's usual one."""

    def read(self, stated: bool | None, score: float | None) -> bool | None:
        """The calibrated answer. One with no score stays as it was stated."""
        return stated if stated is None or score is None else score > self.threshold

    @property
    def sentence(self) -> str:
        """What the report says about it."""
        return (
            f"In the {self.wording} wording it gave the same answer {self.sameness:.0%} of the time, so its "
            "knowing was measured by scored, calibrated answers, which can differ from those that it stated."
        )


def log_odds(word: str, decision: Decision) -> float | None:
    """How much likelier the model found this answer than the other; None if it gave no probabilities."""
    if not decision.probabilities:
        return None
    others = sum(share for answer, share in decision.probabilities.items() if answer != word)
    return math.log(max(decision.probabilities.get(word, 0.0), _TINY)) - math.log(max(others, _TINY))


def calibrate(wording: str, answers: Sequence[tuple[bool | None, float | None, bool]]) -> Calibration | None:
    """A calibration from rows of (stated answer, its log-odds, right answer), or None if none is called for.

    One is called for where the model gives an answer less than half as often as that answer is right,
    and its scores can mend that.
    """
    read = [(stated, score, right) for stated, score, right in answers if stated is not None]
    scores = sorted((score for _, score, _ in read if score is not None), reverse=True)
    if len(read) < _FEWEST or len(scores) < (1 - _MOST_UNSCORED) * len(read):
        return None
    wanted = sum(right for *_, right in read) / len(read)
    given = sum(stated for stated, *_ in read) / len(read)
    if not _is_biased(given, wanted):
        return None
    threshold = scores[min(round(wanted * len(scores)), len(scores) - 1)]
    if _is_biased(sum(score > threshold for score in scores) / len(scores), wanted):
        return None  # most of its scores are equal
    return Calibration(wording, threshold, max(given, 1 - given))


def _is_biased(given: float, wanted: float) -> bool:
    return given < wanted / 2 or 1 - given < (1 - wanted) / 2
