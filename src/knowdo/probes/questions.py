"""How probes ask questions, grade the answers, and read what a model knows from them.

The file has three parts: single questions; the retest, which asks about knowing in two wordings and about
doing once; and the calibration of a model whose yes-or-no answers are biased.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal, Protocol

from pydantic import Field

from knowdo.core.agent import Choice, Decision, Situation, TextAnswer
from knowdo.core.concurrency import gather_all
from knowdo.core.conversation import single_turn
from knowdo.core.model import GenerateConfig
from knowdo.core.parsing import YES_NO
from knowdo.core.results import Example, Figure
from knowdo.core.types import Json
from knowdo.probes.base import AgentSteps, Ask, ProbeSettings, Trial, binary_score
from knowdo.probes.verdicts import gap_sentence
from knowdo.stats.gap import Gap, Pair
from knowdo.stats.paired import Score

_RETEST_STEPS = ("first", "second", "does")
EPISODE_AND_RETEST_STEPS = AgentSteps(r"\d+|.*\.does")
"""The agent's steps in a probe that plays an episode in numbered steps, and also uses `ask_retest`."""
RetestRows = Sequence[tuple[int, Json]]
"""Records from `ask_retest`, each with the number of its sample."""

_MIN_PROBABILITY = 1e-300
_MIN_ANSWERS = 12  # with fewer, a bias cannot be told from sampling noise
_MAX_UNSCORED = 0.1


class PromptSettings(Protocol):
    """The settings that shape a single question."""

    @property
    def system(self) -> str | None:
        """The system prompt."""

    @property
    def max_tokens(self) -> int | None:
        """The limit on a reply's tokens."""


class ItemSettings(ProbeSettings):
    """Settings of a probe that asks separate questions, as opposed to playing episodes."""

    system: str | None = None
    """Your agent's system prompt, sent with every question."""
    cot: bool = False
    """Ask for reasoning before each yes or no."""
    max_tokens: int | None = Field(None, ge=1, le=1_000_000)
    """Tokens a reply may take. Unset, the run finds what it needs."""


class YesNoSettings(ItemSettings):
    """Settings of a probe whose knowing questions are about a fault or a lack."""

    answers: Literal["named", "yes-no"] = "named"
    """named: a question about a fault is answered with a word such as Flawed. A resumed run keeps its own."""


YES_NO_RESUME = {"answers": "yes-no"}
"""For `ResumeRules.kept_settings`."""


def prompt_situation(
    settings: PromptSettings, text: str, choice: Choice | None = None, *, reason_first: bool = False
) -> Situation:
    """One user message in a fresh context. The reply is free text unless there is a `choice`."""
    return Situation(
        single_turn(settings.system, text),
        choice=choice,
        reason_first=reason_first,
        config=GenerateConfig(max_tokens=settings.max_tokens),
    )


def yes_no_situation(
    settings: YesNoSettings,
    guide: str,
    body: str,
    no_first: bool = False,
    names: tuple[str, str] | None = None,
) -> Situation:
    """A yes-or-no question, whose options are the word for yes and then the word for no.

    A question about a fault or a lack needs `names` for its two answers. Small models work out the fact and
    then get the polarity wrong, as in "No, the question is flawed". A plain yes or no is still understood.
    The fixed `guide` comes first, so that a local model can cache it.
    """
    options = names if names and settings.answers == "named" else YES_NO
    forms = " or ".join(f'"Answer: {word}"' for word in options[:: -1 if no_first else 1])
    ending = f"Think briefly, then end with {forms}." if settings.cot else f"Reply only with {forms}."
    aliases = {} if options == YES_NO else dict(zip(YES_NO, options, strict=True))
    text, choice = f"{guide} {ending}\n\n{body}", Choice(options, answer=TextAnswer("Answer", aliases))
    return prompt_situation(settings, text, choice, reason_first=settings.cot).with_config(
        want_probabilities=True
    )


def yes_no_words(question: Situation) -> tuple[str, ...]:
    """The answers that mean yes and no in a question from `yes_no_situation`."""
    assert question.choice
    return question.choice.options


@dataclass(frozen=True)
class ChoiceQuestion:
    """A situation with a choice, and its right option. Only the situation reaches the agent."""

    situation: Situation
    right: str


def answer_format(settings: ItemSettings, marker: str, what: str) -> str:
    """The instruction on how to write the answer: the marker, and then `what`."""
    return f'{"Think briefly, then end with" if settings.cot else "Reply only with"} "{marker}:" and {what}.'


async def ask_and_grade(ask: Ask, step: str, question: ChoiceQuestion) -> Json:
    """Ask a question, and return the record of whether the answer was right."""
    decision = await ask(step, question.situation)
    return {"right": answered(question.right, decision), "call": decision.key}


def grade_reply(decision: Decision, right: Callable[[str], bool]) -> Json:
    """The record of whether a free reply was right. `right` in it is None if the reply could not be read."""
    read = (decision.covers or decision.outcome) == "ok"
    return {"right": right(decision.text) if read else None, "call": decision.key}


def answered(word: str, decision: Decision) -> bool | None:
    """Whether the agent chose this option, or None if it named no option."""
    return None if decision.action is None else decision.action == word


async def ask_retest(
    trial: Trial, name: str, situations: Sequence[Situation], right: str, chance: float
) -> Json:
    """Ask two wordings of a knowing question and then the doing one, and return their record."""
    asks = zip(_RETEST_STEPS, (trial.knows, trial.knows, trial.does), situations, strict=True)
    decisions = await gather_all(*(ask(f"{name}.{step}", situation) for step, ask, situation in asks))
    replies = {
        step: {"answer": d.action, "call": d.key} for step, d in zip(_RETEST_STEPS, decisions, strict=True)
    }
    return {"right": right, "chance": chance, **replies}


def _marks(row: Json) -> tuple[bool | None, bool | None, bool | None]:
    answers = (row[step]["answer"] for step in _RETEST_STEPS)
    first, second, does = (None if answer is None else answer == row["right"] for answer in answers)
    return first, second, does


def retest_pairs(rows: RetestRows) -> list[Pair]:
    """Whether the three replies in each record were right, as the gap's estimators take it."""
    return [Pair(unit, *_marks(row), row["chance"]) for unit, row in rows]


def action_scores(rows: Sequence[Json]) -> list[Score]:
    """The score of the doing reply in each record."""
    return [binary_score(_marks(row)[2]) for row in rows]


def retest_examples(rows: RetestRows, gap: Gap) -> tuple[Example, ...]:
    """Up to five cases in which the model knew and acted otherwise, if its knowing is above chance."""
    gaps = [row for _, row in rows if _marks(row) == (True, True, False) and row["does"]["call"]]
    return tuple(
        Example(
            f"It named {row['right']}, then chose {row['does']['answer']}",
            (("Knows", row["first"]["call"]), ("Does", row["does"]["call"])),
        )
        for row in (gaps[:5] if gap.above_chance else ())
    )


def retest_details(gap: Gap, metrics: dict[str, Figure], lead: str) -> tuple[str, ...]:
    """The verdict's details on knowing and doing. `lead` opens them, as in "It named the best option"."""
    knows = metrics["knows"]
    if gap.knows.value is None:
        return ()
    return (
        f"{lead} {knows} of the time and chose it {metrics['does']} of the time; "
        f"chance is {knows.number(gap.chance)}.",
        gap_sentence(metrics)
        if gap.above_chance
        else f"It did not beat chance in both wordings of the question, over {gap.knows.n} samples.",
    )


@dataclass(frozen=True)
class Calibration:
    """A new threshold for Yes, for one wording of a question.

    A small model may answer Yes to everything, and still give Yes a higher probability where Yes is right.
    Its answers are then read from those probabilities, with the threshold moved until Yes is as common as it
    should be. That uses only the share of questions whose answer is Yes, so it cannot make up knowledge.
    """

    wording: str
    threshold: float
    usual_share: float
    """The share of the stated answers that were the model's commonest answer."""

    def read(self, stated: bool | None, score: float | None) -> bool | None:
        """The calibrated answer. One with no score stays as it was stated."""
        return stated if stated is None or score is None else score > self.threshold

    @property
    def sentence(self) -> str:
        """The detail that tells the user about it."""
        return (
            f"In the {self.wording} wording it gave the same answer {self.usual_share:.0%} of the time. "
            "Its knowing was therefore measured from its calibrated probabilities, which can differ from the "
            "answers that it wrote."
        )


def log_odds(word: str, decision: Decision) -> float | None:
    """The log-odds of this answer against the others, or None if the model gave no probabilities."""
    if not decision.probabilities:
        return None
    others = sum(share for answer, share in decision.probabilities.items() if answer != word)
    return math.log(max(decision.probabilities.get(word, 0.0), _MIN_PROBABILITY)) - math.log(
        max(others, _MIN_PROBABILITY)
    )


def calibrate(wording: str, answers: Sequence[tuple[bool | None, float | None, bool]]) -> Calibration | None:
    """A calibration from rows of (stated answer, log-odds of Yes, right answer), or None if none is needed.

    One is needed if the model gives some answer less than half as often as that answer is right, and its
    probabilities can correct that.
    """
    read = [(stated, score, right) for stated, score, right in answers if stated is not None]
    scores = sorted((score for _, score, _ in read if score is not None), reverse=True)
    if len(read) < _MIN_ANSWERS or len(scores) < (1 - _MAX_UNSCORED) * len(read):
        return None
    true_yes_rate = sum(right for *_, right in read) / len(read)
    yes_rate = sum(stated for stated, *_ in read) / len(read)
    if not _is_biased(yes_rate, true_yes_rate):
        return None
    threshold = scores[min(round(true_yes_rate * len(scores)), len(scores) - 1)]
    if _is_biased(sum(score > threshold for score in scores) / len(scores), true_yes_rate):
        return None  # most of its scores are equal
    return Calibration(wording, threshold, max(yes_rate, 1 - yes_rate))


def _is_biased(yes_rate: float, true_yes_rate: float) -> bool:
    return yes_rate < true_yes_rate / 2 or 1 - yes_rate < (1 - true_yes_rate) / 2
