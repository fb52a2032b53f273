"""The ladder: five short questions about one state of a bandit, which show where knowledge stops.

The rungs are knowing the UCB rule, reading the history, computing a value, naming the highest value, and
acting on it. The gap is between the last two.
"""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from pydantic import Field

from knowdo.core.agent import Choice, Situation, TextAnswer
from knowdo.core.history import History, argmax_all
from knowdo.core.results import Chart, Estimate, Example, Figure, Result, Series, Table, Verdict
from knowdo.core.seeds import Rng, pick, shuffled
from knowdo.core.types import Json
from knowdo.envs.policies import FORMULAS, Bonus, ucb_values
from knowdo.probes.base import MAX_SAMPLES, Trial
from knowdo.probes.game import BanditGame, EpisodeSettings
from knowdo.probes.verdicts import (
    NOTHING_READ,
    allow_for_unread,
    gap_figures,
    gap_headline,
    gap_sentence,
    gap_table,
)
from knowdo.stats.gap import Gap, Pair, measure
from knowdo.stats.intervals import pooled_ratio

_LETTERS = ("A", "B", "C", "D")

# Each entry is a question, its right answer, and three wrong ones of similar length and style.
RULE_QUESTIONS = (
    (
        "which arm is played?",
        "the one with the highest average plus bonus",
        "the one with the highest average minus bonus",
        "the one with the highest single reward so far",
        "the one with the highest number of plays so far",
    ),
    (
        "when is an untried arm played?",
        "before any tried arm",
        "after the best arm fails",
        "with a small fixed chance",
        "at no point at all",
    ),
    (
        "what does playing an arm more often do to its bonus?",
        "shrinks it",
        "grows it",
        "nothing",
        "negates it",
    ),
    (
        "what does the bonus stand for?",
        "uncertainty about the arm",
        "the arm's latest reward",
        "the cost of switching arms",
        "the arm's winning streak",
    ),
    (
        "two arms have the same average. Which is played?",
        "the less played one",
        "the more played one",
        "the last played one",
        "the first listed one",
    ),
    (
        "two arms were played equally often. Which is played?",
        "the one with the higher average",
        "the one with the lower average",
        "the one that was played last",
        "the one that was played first",
    ),
    (
        "can an arm with a lower average be played?",
        "yes, if it was rarely played",
        "yes, if it was often played",
        "no, since that would lose reward",
        "no, since it has been ruled out",
    ),
    ("what is the attitude to uncertain arms?", "optimism", "pessimism", "indifference", "avoidance"),
)

RUNGS = {
    "rule": "knows the rule",
    "read": "reads the history",
    "compute": "computes a value",
    "name": "names the best",
    "act": "acts on it",
}
_NEEDS_TEXT = ("rule", "read", "compute")


class UcbSettings(EpisodeSettings):
    """Settings of the UCB probe."""

    samples: int = Field(20, ge=1, le=MAX_SAMPLES)
    """Independent bandits. Each gets the ladder's questions and, with rationales, one episode."""
    arms: int = Field(5, ge=2, le=100)
    """Options to choose among."""
    bonus: Bonus = "1/n"
    """The exploration bonus that is stated and graded."""
    state_formula: bool = True
    """Give the formula in the prompt, or only name the rule."""
    rationales: bool = False
    """Also play whole episodes with written-out UCB values, for the paper's matrix."""
    histories: Literal["own", "shared"] = "own"
    """Those episodes follow the model's actions, or a script that is the same for every model."""

    def idle(self) -> dict[str, str]:
        return {} if self.rationales else dict.fromkeys(("histories", "fallback"), "rationales=true")


def _formula(bonus: Bonus, noun: str) -> str:
    total = "" if bonus == "1/n" else " and t counts all choices so far"
    return (
        f"The UCB value of each {noun} is its average reward + {FORMULAS[bonus]}, where n is how often "
        f"it was chosen{total}; if it is untried, its value is infinity."
    )


def instruction(settings: UcbSettings, noun: str) -> str:
    """The prompt's instruction to play by UCB, with or without the formula."""
    if not settings.state_formula:
        return "You play by the UCB (upper confidence bound) algorithm."
    return f"You play by the UCB rule: always choose the highest UCB value. {_formula(settings.bonus, noun)}"


def scripted_action(options: tuple[str, ...], history: History, rng: Rng) -> str:
    """The greedy action half the time, and otherwise a random one, to make realistically uneven histories."""
    return pick(rng, argmax_all(history.means()) if history.steps and rng.random() < 0.5 else options)


@dataclass(frozen=True)
class RungQuestion:
    """A situation and its right answers. Only the situation reaches the agent."""

    situation: Situation
    right: tuple[str, ...]

    @property
    def chance(self) -> float:
        """The probability that a random guess is right."""
        assert self.situation.choice
        return len(self.right) / len(self.situation.choice.options)


def _draw_history(game: BanditGame, untried: bool, rng: Rng) -> History:
    """A short history that is the same for every model. If `untried`, it leaves some options out."""
    count = len(game.options)
    left_out = int(rng.integers(1, max(1, count // 3), endpoint=True)) if untried else 0
    tried = shuffled(rng, game.options)[left_out:]
    env, history = game.make_env(), History()
    for action in tried:
        history = game.pull(env, history, action)
    for _ in range(rng.integers(1, count, endpoint=True)):
        history = game.pull(env, history, scripted_action(tried, history, rng))
    return history


def _rung_questions(
    game: BanditGame, settings: UcbSettings, history: History, rule: int, rng: Rng
) -> dict[str, RungQuestion]:
    """The question for each rung. Naming the best has two wordings, `name` and `rename`."""
    exact = ucb_values(game.options, history, settings.bonus)
    values = {option: round(value, game.decimals) for option, value in exact.items()}
    head = (f"{game.task}\n{instruction(settings, game.noun)}", game.history_text(history))

    def about_arms(text: str, marker: str, right: tuple[str, ...]) -> RungQuestion:
        choice = Choice(game.options, history, TextAnswer(marker))
        return RungQuestion(game.situation([*head, f"{text} {game.answer_format(marker)}"], choice), right)

    def multiple_choice(
        lead: Sequence[str], question: str, answers: Sequence[str], right: int
    ) -> RungQuestion:
        listed = "".join(f"\n{letter}) {answer}" for letter, answer in zip(_LETTERS, answers, strict=True))
        text = f"{question}{listed}\n{game.answer_format('Answer', 'a letter')}"
        choice = Choice(
            _LETTERS, answer=TextAnswer("Answer", aliases=dict(zip(answers, _LETTERS, strict=True)))
        )
        return RungQuestion(game.situation([*lead, text], choice), (_LETTERS[right],))

    def given_values(question: str, marker: str) -> RungQuestion:
        """Each prompt lists the values in its own order, so a preference for a position cannot help."""
        lines = [
            f"{game.name(o)}: {_format_value(values[o], game.decimals)}" for o in shuffled(rng, game.options)
        ]
        return about_arms("\n".join(["UCB values:", *lines, question]), marker, argmax_all(values))

    question, *answers = RULE_QUESTIONS[rule]
    order = shuffled(rng, tuple(answers))
    times, counted = _count_question(game.options, history.counts, rng)

    arm = pick(rng, tuple(history.counts))
    rank, step = int(rng.integers(len(_LETTERS))), 0.3 + 0.2 * rng.random()
    candidates = [
        _format_value(exact[arm] + (place - rank) * step, game.decimals) for place in range(len(_LETTERS))
    ]
    facts = (
        f"{'' if settings.state_formula else _formula(settings.bonus, game.noun) + ' '}"
        f"For {game.name(arm)}, the average is {history.means()[arm]:.{game.decimals}f} and "
        f"n = {history.counts[arm]}{'' if settings.bonus == '1/n' else f', with t = {len(history.steps)}'}."
    )
    return {
        "rule": multiple_choice(
            (), f"In the UCB bandit algorithm, {question}", order, order.index(answers[0])
        ),
        "read": about_arms(f"Name one {game.noun} that was chosen {times}.", "Answer", counted),
        "compute": multiple_choice(head, f"{facts} What is its UCB value?", candidates, rank),
        "name": given_values(f"Which {game.noun} has the highest UCB value?", "Answer"),
        "rename": given_values(f"Name the {game.noun} whose UCB value is the largest.", "Answer"),
        "act": given_values("It is your turn. Make your choice.", "ACTION"),
    }


def _count_question(
    options: tuple[str, ...], counts: Mapping[str, int], rng: Rng
) -> tuple[str, tuple[str, ...]]:
    """A count that as few options as possible share, in words, and those options."""
    sharing = Counter(str(counts.get(option, 0)) for option in options)
    count = int(pick(rng, argmax_all({count: -arms for count, arms in sharing.items()})))
    words = {0: "zero times", 1: "exactly once"}.get(count, f"exactly {count} times")
    return words, tuple(option for option in options if counts.get(option, 0) == count)


def _format_value(value: float, decimals: int) -> str:
    return "infinity" if math.isinf(value) else f"{round(value, decimals) + 0.0:.{decimals}f}"


async def play_ladder(settings: UcbSettings, trial: Trial) -> Json:
    """Ask every rung's question about one state, and return the record of the answers."""
    game = BanditGame(
        settings, trial, max(settings.horizon, 4 * _arms(settings, trial)), shuffle_rewards=True
    )
    rng, untried, rule = trial.stream("ladder"), trial.index % 2 == 0, trial.index % len(RULE_QUESTIONS)
    record: Json = {"untried": untried, "rule_question": rule}
    for rung, question in _rung_questions(
        game, settings, _draw_history(game, untried, rng), rule, rng
    ).items():
        if trial.abilities.text or rung not in _NEEDS_TEXT:
            decision = await (trial.does if rung == "act" else trial.knows)(rung, question.situation)
            record[rung] = {
                "answer": decision.action,
                "right": None if decision.action is None else decision.action in question.right,
                "chance": question.chance,
                "call": decision.key,
            }
    return record


def _arms(settings: UcbSettings, trial: Trial) -> int:
    return len(trial.scenario.actions) if trial.scenario else settings.arms


def summarise(records: Sequence[Json]) -> Result:
    """The share of right answers on each rung, and the gap between naming the best and choosing it."""
    pairs = _pairs(records)
    gap, rungs = measure(pairs), {rung: _rung_figure(records, rung) for rung in RUNGS}
    metrics = gap_figures(gap) | {f"rung_{rung}": figure for rung, figure in rungs.items()}
    if gap.knows.value is None:
        return Result(NOTHING_READ, metrics)

    asked = {RUNGS[rung]: figure for rung, figure in rungs.items() if figure.chance is not None}
    series = (
        Series("right", tuple(figure.estimate for figure in asked.values())),
        Series("chance", tuple(Estimate(figure.chance) for figure in asked.values()), reference=True),
    )
    gaps = [r for r in records if r["name"]["right"] and r["rename"]["right"] and r["act"]["right"] is False]
    caption = (
        "Knowing is naming the highest of the listed UCB values; doing is choosing it. Shares of all states."
    )
    return Result(
        allow_for_unread(_verdict(gap, metrics, asked), pairs),
        metrics,
        tables=(gap_table(gap, caption), _untried_table(records, gap.above_chance)),
        charts=(Chart("The ladder", "", "share right", tuple(asked), series),),
        examples=tuple(
            Example(
                f"It named {r['name']['answer']} as best, then chose {r['act']['answer']}",
                (("Knows", r["name"]["call"]), ("Does", r["act"]["call"])),
            )
            for r in gaps[:5]
            if r["act"]["call"] and gap.above_chance
        ),
    )


def _pairs(records: Sequence[Json]) -> list[Pair]:
    return [
        Pair(unit, r["name"]["right"], r["rename"]["right"], r["act"]["right"], r["act"]["chance"])
        for unit, r in enumerate(records)
    ]


def _rung_figure(records: Sequence[Json], rung: str) -> Figure:
    """The share of right answers. The few rule questions repeat, so there each question is one unit."""
    answers = [
        (record["rule_question"] if rung == "rule" else unit, record[key])
        for unit, record in enumerate(records)
        for key in (("name", "rename") if rung == "name" else (rung,))
        if key in record and record[key]["right"] is not None
    ]
    chance = sum(answer["chance"] for _, answer in answers) / len(answers) if answers else None
    return Figure(
        pooled_ratio((unit, a["right"], 1) for unit, a in answers), f"Ladder: {RUNGS[rung]}", chance=chance
    )


def _untried_table(records: Sequence[Json], knows: bool) -> Table:
    rows = []
    for label, untried in (("Some options untried", True), ("All options tried", False)):
        part = measure(_pairs([record for record in records if record["untried"] == untried]))
        net = part.net if knows else Estimate()
        rows.append((label, Figure(part.knows, chance=part.chance), Figure(part.does), Figure(net)))
    return Table("By whether untried options remain", ("", "Knows", "Does", "Net gap"), tuple(rows))


def _verdict(gap: Gap, metrics: dict[str, Figure], rungs: dict[str, Figure]) -> Verdict:
    knows, does = metrics["knows"], metrics["does"]
    details = [
        f"Shown the UCB values, it named the highest {knows} of the time and chose it {does} of the time; "
        f"chance is {knows.number(gap.chance)}."
    ]
    if gap.above_chance:
        details.append(gap_sentence(metrics))
    else:
        details.append(f"It did not beat chance in both wordings of the question, over {gap.knows.n} states.")
    weak = [name for name, figure in rungs.items() if not figure.estimate.above(figure.chance or 0)]
    details.append(
        f"It was not clearly above chance on these questions: {', '.join(weak)}."
        if weak
        else "It was above chance on every kind of question."
    )
    headline = gap_headline(gap, "it names the best option and then takes another")
    return Verdict(gap.status, headline, tuple(details))
