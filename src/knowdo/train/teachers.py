"""Classical policies as teachers: which options each would pick, how it rates them, and why in words."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial

from knowdo.core.agent import Choice
from knowdo.core.errors import InputError
from knowdo.core.history import argmax_all
from knowdo.core.parsing import UCB_TAG
from knowdo.core.seeds import Rng
from knowdo.data.scenario import Scenario
from knowdo.envs import board, policies
from knowdo.envs.policies import Bonus
from knowdo.probes.bandit import BanditSettings
from knowdo.probes.base import ProbeSettings
from knowdo.probes.ucb.ladder import UcbSettings

_LINE_NAMES = ("top", "middle", "bottom", "left", "center", "right", "down", "up")
_UNTRIED_GAP = 0.2


@dataclass(frozen=True)
class TeacherLabel:
    """The options that a teacher holds best in one state, and its values for them all."""

    best: tuple[str, ...]
    values: Mapping[str, float]
    """The value of each option. It is empty if the teacher samples its choice, as Thompson sampling does."""

    def soft_labels(self, softness: float) -> dict[str, float]:
        """Return a softmax of the values, without options that get under a hundredth of the best's weight."""
        peak = max(self.values.values(), default=math.inf)
        if not softness or math.isinf(peak):
            return dict.fromkeys(self.best, 1 / len(self.best))
        raw = {option: math.exp((value - peak) / softness) for option, value in self.values.items()}
        kept = {option: weight for option, weight in raw.items() if weight >= 0.01}
        return {option: weight / sum(kept.values()) for option, weight in kept.items()}


Teacher = Callable[[Choice, Rng], TeacherLabel]


def _by_values(values: Callable[[Choice], Mapping[str, float]]) -> Teacher:
    return lambda choice, rng: TeacherLabel(argmax_all(rated := values(choice)), rated)


def _by_sampling(draw: Callable[[Choice, Rng], object]) -> Teacher:
    return lambda choice, rng: TeacherLabel((str(draw(choice, rng)),), {})


def make_teacher(name: str | None, world: str, settings: ProbeSettings, scenario: Scenario | None) -> Teacher:
    """Return the teacher with this name. With no name, it is the first of those that fit the world."""
    teachers: dict[str, Teacher]
    if world == "tictactoe":
        teachers = {
            "minimax": _by_values(lambda c: {o: board.move_value(c.board, int(o)) for o in c.options}),
            "mcts": _by_sampling(lambda c, rng: board.mcts(c.board, rng)),
        }
    elif isinstance(settings, UcbSettings):
        ucb = partial(_ucb_values, settings.bonus)
        teachers = {"ucb": _by_values(ucb), "greedy": _by_values(lambda c: _tried_first(ucb(c)))}
    else:
        bonus = settings.bonus if isinstance(settings, BanditSettings) else "1/n"
        teachers = {
            "ucb": _by_values(lambda c: policies.ucb_values(c.options, c.history, bonus)),
            "try-all": _by_values(lambda c: policies.averages(c.options, c.history, math.inf)),
            "greedy": _by_values(lambda c: policies.averages(c.options, c.history, 0.0)),
            "thompson": _by_sampling(
                lambda c, rng: policies.policies()["thompson"](c.options, c.history, rng)
            ),
        }
        linucb = {"linucb": _by_values(lambda c: policies.linucb_values(c.options, c.history, c.features))}
        teachers = linucb | teachers if world == "contextual" else teachers | linucb
    if isinstance(settings, BanditSettings):
        noise = scenario.noise if scenario else settings.noise if settings.rewards == "gaussian" else None
        assumed = 0.5 if noise is None else noise, settings.horizon
        bayes = {"bayes": _by_values(lambda c: policies.bayes_values(c.options, c.history, *assumed))}
        prior_is_true = not scenario and (settings.rewards, settings.means) == ("gaussian", "uniform")
        teachers = bayes | teachers if prior_is_true else teachers | bayes
    teachers["random"] = _by_values(lambda c: dict.fromkeys(c.options, 0.0))
    if name and name not in teachers:
        raise InputError(f"{name} cannot teach {world}. Set teacher to one of: {', '.join(teachers)}.")
    return teachers[name or next(iter(teachers))]


def _ucb_values(bonus: Bonus, choice: Choice) -> Mapping[str, float]:
    return policies.ucb_values(choice.options, choice.history, bonus)


def _tried_first(values: Mapping[str, float]) -> dict[str, float]:
    """Put each untried option just below the best tried one, so that a soft label may still try it."""
    best = max(filter(math.isfinite, values.values()), default=0.0)
    return {option: best - _UNTRIED_GAP if math.isinf(value) else value for option, value in values.items()}


def working(settings: ProbeSettings, choice: Choice, label: TeacherLabel) -> tuple[str, TeacherLabel] | None:
    """Return what a reply works out before it acts, and the label that follows. Bandits have `rationale`."""
    if choice.board:
        return _board_working(choice.board, label)
    if not isinstance(settings, UcbSettings):
        return None
    # A small model cannot write a value at once, but it can copy an average and then add to it.
    values, means = _ucb_values(settings.bonus, choice), choice.history.means()
    sums = {arm: f"{mean:.2f} + {values[arm] - mean:.2f} = {values[arm]:.2f}" for arm, mean in means.items()}
    listed = (f"{option}: {sums.get(option, 'inf')}" for option in values)
    # Nor can it name the best option at once, but it can copy the highest value and then find its name.
    best = max(means, key=values.__getitem__, default=None)
    highest = [f"Highest tried: {values[best]:.2f} for {best}"] if best else []
    return "\n".join([f"<{UCB_TAG}>", *listed, f"</{UCB_TAG}>", *highest]), label


def _board_working(position: str, label: TeacherLabel) -> tuple[str, TeacherLabel]:
    """List the lines of three, and conclude with a move that wins or blocks, if the teacher would make it.

    Each square comes after its verb, since a small model learns to copy forwards far sooner than backwards.
    """
    lines, forced = [], dict[str, list[str]](win=[], block=[])
    for name, squares in zip(_LINE_NAMES, board.LINES, strict=True):
        shown = [str(square) if position[square] == "." else position[square] for square in squares]
        square, *marks = sorted(shown)
        verb = {"XX": "win", "OO": "block"}.get("".join(marks)) if square.isdigit() else None
        lines.append(" ".join([name, *shown, *([verb, "at", square] if verb else [])]))
        if verb and square in label.best:
            forced[verb].append(square)
    for verb, moves in forced.items():
        if moves:
            return "\n".join([*lines, f"So {verb} at {moves[0]}"]), TeacherLabel((moves[0],), {})
    return "\n".join([*lines, "So look further"]), label


def rationale(choice: Choice, label: TeacherLabel, action: str) -> str:
    """Return the teacher's reasoning, in the words that a reply would give before its action."""
    means, lines = choice.history.means(), []
    for option in choice.options:
        seen = (
            f"tried {choice.history.counts[option]}, mean {means[option]:.3g}"
            if option in means
            else "untried"
        )
        value = label.values.get(option, math.inf)
        lines.append(f"{option}: {seen}" + (f", value {value:.3g}" if math.isfinite(value) else ""))
    if math.isinf(label.values.get(action, 0.0)):
        why = "An untried option comes first"
    else:
        why = "The highest value wins" if label.values else "The draw decides"
    return "\n".join([*lines, f"{why}, so I choose {action}."])
