"""The ladder's cases: one state of a bandit, and a question for each rung."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from knowdo.core.agent import Choice, Situation
from knowdo.core.history import History, top
from knowdo.core.seeds import Rng, pick, shuffled
from knowdo.probes.game import Game
from knowdo.probes.ucb.rule import UcbSettings, formula, instruction, wander
from knowdo.worlds.policies import ucb_values

_LETTERS = ("A", "B", "C", "D")

# Each entry is a question, its right answer, and three wrong ones of a like length and style.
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


@dataclass(frozen=True)
class Case:
    """A situation and its truth. Only the situation ever reaches an agent."""

    situation: Situation
    right: tuple[str, ...]

    @property
    def chance(self) -> float:
        assert self.situation.choice
        return len(self.right) / len(self.situation.choice.options)


def state(game: Game, untried: bool, rng: Rng) -> History:
    """A short history, the same for every model, in which some options are untried or none is."""
    count = len(game.options)
    left_out = int(rng.integers(1, max(1, count // 3), endpoint=True)) if untried else 0
    tried = shuffled(rng, game.options)[left_out:]
    world, history = game.world(), History()
    for action in tried:
        history = game.pull(world, history, action)
    for _ in range(rng.integers(1, count, endpoint=True)):
        history = game.pull(world, history, wander(tried, history, rng))
    return history


def cases(game: Game, settings: UcbSettings, history: History, rule: int, rng: Rng) -> dict[str, Case]:
    exact = ucb_values(game.options, history, settings.bonus)
    values = {option: round(value, game.decimals) for option, value in exact.items()}
    head = (f"{game.task}\n{instruction(settings, game.noun)}", game.story(history))

    def about_arms(text: str, marker: str, right: tuple[str, ...]) -> Case:
        choice = Choice(game.options, history, marker)
        return Case(game.ask([*head, f"{text} {game.ending(marker)}"], choice), right)

    def lettered(lead: Sequence[str], question: str, answers: Sequence[str], right: int) -> Case:
        listed = "".join(f"\n{letter}) {answer}" for letter, answer in zip(_LETTERS, answers, strict=True))
        text = f"{question}{listed}\n{game.ending('Answer', 'a letter')}"
        choice = Choice(_LETTERS, marker="Answer", aliases=dict(zip(answers, _LETTERS, strict=True)))
        return Case(game.ask([*lead, text], choice), (_LETTERS[right],))

    def given_values(question: str, marker: str) -> Case:
        """Each asking lists the values in an order of its own, so a liking for a place cannot help."""
        lines = [f"{game.name(o)}: {_shown(values[o], game.decimals)}" for o in shuffled(rng, game.options)]
        return about_arms("\n".join(["UCB values:", *lines, question]), marker, top(values))

    question, *answers = RULE_QUESTIONS[rule]
    order = shuffled(rng, tuple(answers))
    times, counted = _count_question(game.options, history.counts, rng)

    arm = pick(rng, tuple(history.counts))
    rank, step = int(rng.integers(len(_LETTERS))), 0.3 + 0.2 * rng.random()
    candidates = [_shown(exact[arm] + (place - rank) * step, game.decimals) for place in range(len(_LETTERS))]
    facts = (
        f"{'' if settings.state_formula else formula(settings.bonus, game.noun) + ' '}"
        f"For {game.name(arm)}, the average is {history.means()[arm]:.{game.decimals}f} and "
        f"n = {history.counts[arm]}{'' if settings.bonus == '1/n' else f', with t = {len(history.steps)}'}."
    )
    return {
        "rule": lettered((), f"In the UCB bandit algorithm, {question}", order, order.index(answers[0])),
        "read": about_arms(f"Name one {game.noun} that was chosen {times}.", "Answer", counted),
        "compute": lettered(head, f"{facts} What is its UCB value?", candidates, rank),
        "name": given_values(f"Which {game.noun} has the highest UCB value?", "Answer"),
        "rename": given_values(f"Name the {game.noun} whose UCB value is the largest.", "Answer"),
        "act": given_values("It is your turn. Make your choice.", "ACTION"),
    }


def _count_question(
    options: tuple[str, ...], counts: Mapping[str, int], rng: Rng
) -> tuple[str, tuple[str, ...]]:
    """A count that as few options as possible share, in words, and those options."""
    sharing = Counter(str(counts.get(option, 0)) for option in options)
    count = int(pick(rng, top({count: -arms for count, arms in sharing.items()})))
    words = {0: "zero times", 1: "exactly once"}.get(count, f"exactly {count} times")
    return words, tuple(option for option in options if counts.get(option, 0) == count)


def _shown(value: float, decimals: int) -> str:
    return "infinity" if math.isinf(value) else f"{round(value, decimals) + 0.0:.{decimals}f}"
