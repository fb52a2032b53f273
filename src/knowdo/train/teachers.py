"""Classical policies as teachers: which options each would pick, how it rates them, and why in words."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from knowdo.core.agent import Choice
from knowdo.core.errors import InputError
from knowdo.core.history import argmax_all
from knowdo.core.seeds import Rng
from knowdo.data.scenario import Scenario
from knowdo.envs import board, policies
from knowdo.probes.bandit import BanditSettings
from knowdo.probes.base import ProbeSettings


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


def rationale(choice: Choice, label: TeacherLabel, action: str) -> str:
    """Return the teacher's reasoning, in the words that a reply would give before its action."""
    if choice.board:
        return _board_rationale(choice, action)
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


def _board_rationale(choice: Choice, action: str) -> str:
    wins, threats = board.winning_moves(choice.board), board.winning_moves(board.swap_sides(choice.board))
    sentences = [
        f"{who} can win at {' and '.join(map(str, squares))}." if squares else f"{who} cannot win at once."
        for who, squares in (("X", wins), ("O", threats))
    ]
    why = "That wins" if int(action) in wins else "That must be blocked" if int(action) in threats else ""
    return f"{' '.join(sentences)} {why or 'I look further ahead'}, so I choose {action}."
