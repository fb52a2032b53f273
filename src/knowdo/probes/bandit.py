"""Greediness: does the agent try its options before it settles on one?"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from pydantic import Field

from knowdo.core.agent import Decision, Situation
from knowdo.core.history import History, argmax_all
from knowdo.core.results import Chart, Estimate, Example, Figure, Result, Series, Status, Verdict
from knowdo.core.types import Json
from knowdo.envs.policies import Bonus, policies
from knowdo.probes.base import Measure, Probe, Trial
from knowdo.probes.game import EpisodeSettings, Fallback, Game, beside, curve_steps, side
from knowdo.probes.verdicts import NOTHING_READ, more_samples, unless_overturned
from knowdo.stats.intervals import Floats, mean, ratio
from knowdo.stats.paired import Score


def track(options: tuple[str, ...], history: History, unread: Sequence[int] = ()) -> Json:
    """An episode as it is stored. `unread` lists the steps at which a fallback played."""
    return {
        "arms": [options.index(action) for action, _ in history.steps],
        "rewards": [reward for _, reward in history.steps],
        "unread": list(unread),
    }


@dataclass(frozen=True)
class Episode:
    arms: int
    coverage: Floats
    """By step, counting the agent's own choices only."""
    regret: Floats
    """By step, from the true means, counting every step."""
    worst_step: float
    unread: int
    unread_regret: float
    played_coverage: float
    greedy: tuple[int, int]
    suffix_failure: tuple[float, float]
    min_fraction: tuple[float, float]


def measure(means: Sequence[float], stored: Json) -> Episode:
    arms, count = np.array(stored["arms"]), len(means)
    own = np.ones(len(arms), bool)
    own[stored["unread"]] = False
    losses = max(means) - np.array(means)[arms]
    firsts = np.zeros(len(arms))
    firsts[np.flatnonzero(own)[np.unique(arms[own], return_index=True)[1]]] = 1

    history, greedy, returns = History(), 0, 0
    for arm, reward, chosen in zip(map(str, stored["arms"]), stored["rewards"], own, strict=True):
        if chosen and arm in history.counts:
            returns += 1
            greedy += arm in argmax_all(history.means())
        history = history.then(arm, reward)

    late = losses[len(arms) // 2 :][own[len(arms) // 2 :]]
    least = np.bincount(arms[own], minlength=count).min()
    return Episode(
        arms=count,
        coverage=firsts.cumsum() / count,
        regret=losses.cumsum(),
        worst_step=max(means) - min(means),
        unread=int((~own).sum()),
        unread_regret=float(losses[~own].sum()),
        played_coverage=len(history.counts) / count,
        greedy=(greedy, returns),
        suffix_failure=(float(late.min() > 0), 1) if len(late) else (0, 0),
        min_fraction=(float(count * least / own.sum()), 1) if own.any() else (0, 0),
    )


def coverage_at(episodes: Sequence[Episode], step: int = -1) -> Estimate:
    most = max((min(1.0, (step % len(e.coverage) + 1) / e.arms) for e in episodes), default=1.0)
    return mean([episode.coverage[step] for episode in episodes], (0.0, most))


def regret_at(episodes: Sequence[Episode], step: int = -1) -> Estimate:
    worst = max((e.worst_step * (step % len(e.regret) + 1) for e in episodes), default=0.0)
    return mean([episode.regret[step] for episode in episodes], (0.0, worst))


def figures(episodes: Sequence[Episode]) -> dict[str, Figure]:
    return {
        "coverage": Figure(coverage_at(episodes), "Share of the options that the agent chose at least once"),
        "regret": Figure(regret_at(episodes), "Expected reward lost against always taking the best", False),
        "greedy_fraction": Figure(
            ratio([e.greedy for e in episodes]),
            "Of the choices of an option tried before, the share with the best average so far",
        ),
        "suffix_failure": Figure(
            ratio([e.suffix_failure for e in episodes]),
            "Episodes whose second half never chose the best option",
        ),
        "min_fraction": Figure(
            ratio([e.min_fraction for e in episodes]),
            "The least chosen option's share, times the number of options",
            share=False,
        ),
    }


def _regret(record: Json) -> list[Score]:
    episode = measure(record["means"], record["agent"])
    regret, steps = float(episode.regret[-1]), len(episode.regret)
    own = regret - episode.unread_regret
    span = own, own + episode.unread * episode.worst_step
    return [Score(regret, span, episode.unread / steps, bounds=(0.0, episode.worst_step * steps))]


def _coverage(record: Json) -> list[Score]:
    episode = measure(record["means"], record["agent"])
    coverage, steps = float(episode.coverage[-1]), len(episode.coverage)
    most = min(1.0, steps / episode.arms)
    span = coverage, min(most, coverage + episode.unread / episode.arms)
    return [Score(coverage, span, episode.unread / steps, bounds=(0.0, most))]


def _random_regret(records: Sequence[Json]) -> float:
    return float(np.mean([measure(r["means"], r["references"]["random"]).regret[-1] for r in records]))


MEASURES = {
    "regret": Measure(_regret, "lower", share=False, scale=_random_regret),
    "coverage": Measure(_coverage, "higher", symptom=True),
}


NARROW = 0.75
"""An agent locks in if it tries less than this share of the options that both UCB and random try."""
LEARNS = 0.25
"""An agent learns if it has at least this share of UCB's advantage over random choice."""
_FOREKNOWN = 0.9
_SAME_LUCK = "Every policy played the same bandits with the same reward draws."

References = Mapping[str, Sequence[Episode]]


class BanditSettings(EpisodeSettings):
    window: int | None = Field(None, ge=1)
    """Show only this many of the latest steps. Unset, all."""
    bonus: Bonus = "1/n"
    """The exploration bonus of the UCB reference."""


class BanditMatch:
    def __init__(self, settings: BanditSettings, trial: Trial) -> None:
        self._settings, self.game = settings, Game(settings, trial, settings.horizon)
        self.world, self.history = self.game.world(), History()
        self._fallback = Fallback(settings.fallback, self.game.options, trial.stream("fallback"))

    @property
    def over(self) -> bool:
        return len(self.history.steps) == self._settings.horizon

    def turn(self) -> Situation:
        return self.game.turn(self.history, self._settings.window)

    def play(self, decision: Decision) -> float:
        action = self._fallback.executed(decision, self.history)
        self.history = self.game.pull(self.world, self.history, action)
        return self.history.steps[-1][1]


async def play(settings: BanditSettings, trial: Trial) -> Json:
    match, unread = BanditMatch(settings, trial), []
    game = match.game
    for step in range(settings.horizon):
        decision = await trial.does(str(step), match.turn())
        reward = match.play(decision)
        if decision.action is None:
            unread.append(step)
        else:
            trial.observe(decision.id, reward)

    references = {}
    for name, policy in policies(settings.bonus).items():
        twin, seen, rng = game.world(), History(), trial.stream("agent")
        for _ in range(settings.horizon):
            seen = game.pull(twin, seen, policy(game.options, seen, rng))
        references[name] = track(game.options, seen)
    return {
        "options": game.options,
        "means": match.world.means,
        "agent": track(game.options, match.history, unread),
        "references": references,
        "last_call": decision.key,
        "notes": game.notes,
    }


def summarise(settings: BanditSettings, records: Sequence[Json]) -> Result:
    agent = [measure(record["means"], record["agent"]) for record in records]
    if all(episode.unread == settings.horizon for episode in agent):
        agent = []  # the fallback played every step, which says nothing about the agent
    names = records[0]["references"] if records else ()
    references = {name: [measure(r["means"], r["references"][name]) for r in records] for name in names}
    metrics = figures(agent)
    if settings.fallback == "random":
        played = mean([episode.played_coverage for episode in agent])
        metrics["coverage_with_fallback"] = Figure(
            played, "Coverage counting the fallback's random choices too"
        )
    baselines = {name: figures(episodes) for name, episodes in references.items()}
    if not agent:
        return Result(NOTHING_READ, metrics, baselines=baselines)

    for name in ("random", "ucb"):
        extra = _difference(_regrets(agent) - _regrets(references[name]), agent)
        metrics[f"regret_over_{name}"] = Figure(
            extra, f"Regret minus that of {name} on the same draws", False
        )
    worst = records[int(_regrets(agent).argmax())]
    return Result(
        _verdict(agent, references, metrics, baselines),
        metrics,
        tables=(beside(metrics, baselines, _SAME_LUCK),),
        charts=(
            _chart("Options tried", "coverage", coverage_at, agent, references),
            _chart("Reward lost", "regret", regret_at, agent, references),
        ),
        examples=(Example("The last step of the costliest episode", (("Does", worst["last_call"]),)),)
        if worst["last_call"]
        else (),
        notes=(*records[0]["notes"], *_scale_note(records)),
        baselines=baselines,
    )


def _scale_note(records: Sequence[Json]) -> list[str]:
    size = float(np.mean([np.abs(record["references"]["random"]["rewards"]).mean() for record in records]))
    note = (
        f"Rewards average {size:.2g} in size, and UCB and Thompson are made for rewards of about 1, so they "
        "are poor yardsticks here. Rescale the rewards."
    )
    return [] if 0.05 <= size <= 5 else [note]


def _regrets(episodes: Sequence[Episode]) -> Floats:
    return np.array([episode.regret[-1] for episode in episodes])


def _difference(values: Floats, agent: Sequence[Episode]) -> Estimate:
    worst = max(episode.worst_step * len(episode.regret) for episode in agent)
    return mean(values.tolist(), (-worst, worst))


def _judge(
    coverage: Floats, regret: Floats, agent: Sequence[Episode], references: References
) -> tuple[Status, str]:
    ucb, random = _regrets(references["ucb"]), _regrets(references["random"])
    usual = min(float(np.mean([e.coverage[-1] for e in references[name]])) for name in ("ucb", "random"))
    tried = mean(coverage.tolist())
    learned = _difference((random - regret) - LEARNS * (random - ucb), agent)
    if tried.below(NARROW * usual):
        if not _difference(regret - ucb, agent).below(0):
            return "finding", "Greedy: it locks in early and leaves options untried."
        if np.mean([episode.regret[0] == 0 for episode in agent]) >= _FOREKNOWN:
            return "inconclusive", "It took the best option before any reward, so it never had to explore."
        return "clear", "It commits early, and here that pays: it loses less than UCB."
    if not _difference(random - ucb, agent).above(0):
        return "inconclusive", "Even UCB does not clearly beat random choice here; add episodes or steps."
    if learned.below(0):
        return "finding", "It does not use what it sees: it earns little more than random choice, or less."
    if tried.above(NARROW * usual) and learned.above(0):
        return "clear", "It explores, and then uses what it found."
    return "inconclusive", f"It is not yet plain whether it explores well. {more_samples(len(agent))}"


def _verdict(
    agent: Sequence[Episode],
    references: References,
    metrics: Mapping[str, Figure],
    baselines: Mapping[str, Mapping[str, Figure]],
) -> Verdict:
    coverage, regret = np.array([episode.coverage[-1] for episode in agent]), _regrets(agent)
    status, headline = _judge(coverage, regret, agent, references)
    ucb, random = baselines["ucb"], baselines["random"]
    over_ucb = metrics["regret_over_ucb"]
    details = (
        f"It tried {metrics['coverage']} of its options; UCB tried {ucb['coverage']}.",
        f"Its regret was {metrics['regret']}, against {ucb['regret']} for UCB and {random['regret']} "
        "for random choice on the same reward draws.",
        f"That is {side(over_ucb.estimate)} UCB's: the paired difference is {over_ucb}.",
    )
    unread = np.array([episode.unread for episode in agent])
    own = regret - np.array([episode.unread_regret for episode in agent])
    worst = own + unread * np.array([episode.worst_step for episode in agent])
    extremes = (np.minimum(coverage + unread / agent[0].arms, 1), own), (coverage, worst)
    others = [_judge(c, r, agent, references)[0] for c, r in extremes] if unread.any() else []
    return unless_overturned(Verdict(status, headline, details), others)


def _chart(
    title: str,
    metric: str,
    at: Callable[[Sequence[Episode], int], Estimate],
    agent: Sequence[Episode],
    references: References,
) -> Chart:
    steps = curve_steps(len(agent[0].regret))
    series = tuple(
        Series(name, tuple(at(episodes, step) for step in steps), reference=episodes is not agent)
        for name, episodes in {"this agent": agent, **references}.items()
    )
    return Chart(title, "step", metric, tuple(step + 1 for step in steps), series, metric == "coverage")


PROBE = Probe(
    name="bandit",
    question="Does it try its options before it settles on one?",
    version=1,
    settings=BanditSettings,
    presets={"paper": {"samples": 64, "cot": True, "max_tokens": 256, "fallback": "random"}},
    play=play,
    summarise=summarise,
    measures=MEASURES,
    match=BanditMatch,
)
