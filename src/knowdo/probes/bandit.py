"""The bandit probe measures greediness: does the agent try its options before it settles on one?

The agent plays episodes of a multi-armed bandit, and classical policies play the same ones. The verdict
compares its coverage of the options and its regret with those of UCB and of random choice.
"""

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
from knowdo.probes.game import (
    BanditGame,
    EpisodeSettings,
    Fallback,
    baseline_table,
    comparison_words,
    curve_steps,
    play_steps,
)
from knowdo.probes.verdicts import NOTHING_READ, more_samples_hint, withdraw_if_overturned
from knowdo.stats.intervals import Floats, mean, ratio
from knowdo.stats.paired import Score

_MIN_COVERAGE = 0.75
"""An agent is greedy if it tries less than this share of the options that both UCB and random try."""
MIN_LEARNING = 0.25
"""An agent learns if it has at least this share of UCB's advantage over random choice."""
_KNEW_BEST = 0.9
"""An agent that starts with the best option in this share of the episodes knew it beforehand."""
_SAME_DRAWS = "Every policy played the same bandits with the same reward draws."


class BanditSettings(EpisodeSettings):
    """Settings of the bandit probe."""

    window: int | None = Field(None, ge=1)
    """Show only this many of the latest steps. Unset, all."""
    bonus: Bonus = "1/n"
    """The exploration bonus of the UCB reference."""


class BanditEpisode:
    """One episode of the bandit, as an `EpisodePlayer`."""

    def __init__(self, settings: BanditSettings, trial: Trial) -> None:
        self._settings, self.game = settings, BanditGame(settings, trial, settings.horizon)
        self.env, self.history = self.game.make_env(), History()
        self._fallback = Fallback(settings.fallback, self.game.options, trial.stream("fallback"))

    @property
    def over(self) -> bool:
        """Whether every step has been played."""
        return len(self.history.steps) == self._settings.horizon

    def turn(self) -> Situation:
        """The prompt for the next step."""
        return self.game.turn(self.history, self._settings.window)

    def play(self, decision: Decision) -> float:
        """Pull the decision's arm, or the fallback's, and return the reward."""
        action = self._fallback.action_for(decision, self.history)
        self.history = self.game.pull(self.env, self.history, action)
        return self.history.steps[-1][1]


async def play(settings: BanditSettings, trial: Trial) -> Json:
    """Play one episode with the agent, and the same episode with each classical policy."""
    episode = BanditEpisode(settings, trial)
    unread, decision = await play_steps(trial, episode)
    game = episode.game

    references = {}
    for name, policy in policies(settings.bonus).items():
        env, history, rng = game.make_env(), History(), trial.stream("agent")
        for _ in range(settings.horizon):
            history = game.pull(env, history, policy(game.options, history, rng))
        references[name] = episode_record(game.options, history)
    return {
        "options": game.options,
        "means": episode.env.means,
        "agent": episode_record(game.options, episode.history, unread),
        "references": references,
        "last_call": decision.key,
        "notes": game.notes,
    }


def episode_record(options: tuple[str, ...], history: History, unread: Sequence[int] = ()) -> Json:
    """An episode as it is stored. `unread` lists the steps at which a fallback played."""
    return {
        "arms": [options.index(action) for action, _ in history.steps],
        "rewards": [reward for _, reward in history.steps],
        "unread": list(unread),
    }


@dataclass(frozen=True)
class EpisodeStats:
    """The statistics of one stored episode. Each tuple is the numerator and denominator of a metric."""

    arms: int
    coverage: Floats
    """By step, counting the agent's own choices only."""
    regret: Floats
    """By step, from the true means, counting every step."""
    worst_step: float
    """The most regret that one step can add."""
    unread: int
    """How many steps the fallback played."""
    unread_regret: float
    played_coverage: float
    """The final coverage, counting the fallback's choices too."""
    greedy: tuple[int, int]
    suffix_failure: tuple[float, float]
    min_fraction: tuple[float, float]


References = Mapping[str, Sequence[EpisodeStats]]


def _episode_stats(means: Sequence[float], stored: Json) -> EpisodeStats:
    arms, count = np.array(stored["arms"]), len(means)
    by_agent = np.ones(len(arms), bool)
    by_agent[stored["unread"]] = False
    losses = max(means) - np.array(means)[arms]
    first_tries = np.zeros(len(arms))
    first_tries[np.flatnonzero(by_agent)[np.unique(arms[by_agent], return_index=True)[1]]] = 1

    history, greedy, revisits = History(), 0, 0
    for arm, reward, chosen in zip(map(str, stored["arms"]), stored["rewards"], by_agent, strict=True):
        if chosen and arm in history.counts:
            revisits += 1
            greedy += arm in argmax_all(history.means())
        history = history.then(arm, reward)

    late = losses[len(arms) // 2 :][by_agent[len(arms) // 2 :]]
    least = np.bincount(arms[by_agent], minlength=count).min()
    return EpisodeStats(
        arms=count,
        coverage=first_tries.cumsum() / count,
        regret=losses.cumsum(),
        worst_step=max(means) - min(means),
        unread=int((~by_agent).sum()),
        unread_regret=float(losses[~by_agent].sum()),
        played_coverage=len(history.counts) / count,
        greedy=(greedy, revisits),
        suffix_failure=(float(late.min() > 0), 1) if len(late) else (0, 0),
        min_fraction=(float(count * least / by_agent.sum()), 1) if by_agent.any() else (0, 0),
    )


def summarise(settings: BanditSettings, records: Sequence[Json]) -> Result:
    """Coverage and regret next to those of the classical policies, and the verdict."""
    agent = [_episode_stats(record["means"], record["agent"]) for record in records]
    if all(episode.unread == settings.horizon for episode in agent):
        agent = []  # the fallback played every step, which says nothing about the agent
    names = records[0]["references"] if records else ()
    references = {
        name: [_episode_stats(r["means"], r["references"][name]) for r in records] for name in names
    }
    metrics = _figures(agent)
    if settings.fallback == "random":
        played = mean([episode.played_coverage for episode in agent])
        metrics["coverage_with_fallback"] = Figure(
            played, "Coverage counting the fallback's random choices too"
        )
    baselines = {name: _figures(episodes) for name, episodes in references.items()}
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
        tables=(baseline_table(metrics, baselines, _SAME_DRAWS),),
        charts=(
            _chart("Options tried", "coverage", _coverage_at, agent, references),
            _chart("Reward lost", "regret", _regret_at, agent, references),
        ),
        examples=(Example("The last step of its worst episode", (("Does", worst["last_call"]),)),)
        if worst["last_call"]
        else (),
        notes=(*records[0]["notes"], *_scale_note(records)),
        baselines=baselines,
    )


def _figures(episodes: Sequence[EpisodeStats]) -> dict[str, Figure]:
    return {
        "coverage": Figure(_coverage_at(episodes), "Share of the options that the agent chose at least once"),
        "regret": Figure(_regret_at(episodes), "Expected reward lost against always taking the best", False),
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


def _coverage_at(episodes: Sequence[EpisodeStats], step: int = -1) -> Estimate:
    most = max((min(1.0, (step % len(e.coverage) + 1) / e.arms) for e in episodes), default=1.0)
    return mean([episode.coverage[step] for episode in episodes], (0.0, most))


def _regret_at(episodes: Sequence[EpisodeStats], step: int = -1) -> Estimate:
    worst = max((e.worst_step * (step % len(e.regret) + 1) for e in episodes), default=0.0)
    return mean([episode.regret[step] for episode in episodes], (0.0, worst))


def _scale_note(records: Sequence[Json]) -> list[str]:
    size = float(np.mean([np.abs(record["references"]["random"]["rewards"]).mean() for record in records]))
    note = (
        f"Rewards average {size:.2g} in size, and UCB and Thompson are made for rewards of about 1, so they "
        "are poor baselines here. Rescale the rewards."
    )
    return [] if 0.05 <= size <= 5 else [note]


def _regrets(episodes: Sequence[EpisodeStats]) -> Floats:
    return np.array([episode.regret[-1] for episode in episodes])


def _difference(values: Floats, agent: Sequence[EpisodeStats]) -> Estimate:
    worst = max(episode.worst_step * len(episode.regret) for episode in agent)
    return mean(values.tolist(), (-worst, worst))


def _verdict(
    agent: Sequence[EpisodeStats],
    references: References,
    metrics: Mapping[str, Figure],
    baselines: Mapping[str, Mapping[str, Figure]],
) -> Verdict:
    """The verdict, which must hold whether the unread steps had all gone well or all gone badly."""
    coverage, regret = np.array([episode.coverage[-1] for episode in agent]), _regrets(agent)
    status, headline = _status_and_headline(coverage, regret, agent, references)
    ucb, random = baselines["ucb"], baselines["random"]
    over_ucb = metrics["regret_over_ucb"]
    details = (
        f"It tried {metrics['coverage']} of its options; UCB tried {ucb['coverage']}.",
        f"Its regret was {metrics['regret']}, against {ucb['regret']} for UCB and {random['regret']} "
        "for random choice on the same reward draws.",
        f"Its regret is {comparison_words(over_ucb.estimate)} UCB's, with a paired difference of {over_ucb}.",
    )
    unread = np.array([episode.unread for episode in agent])
    best = regret - np.array([episode.unread_regret for episode in agent])
    worst = best + unread * np.array([episode.worst_step for episode in agent])
    extremes = (np.minimum(coverage + unread / agent[0].arms, 1), best), (coverage, worst)
    others = [_status_and_headline(c, r, agent, references)[0] for c, r in extremes] if unread.any() else []
    return withdraw_if_overturned(Verdict(status, headline, details), others)


def _status_and_headline(
    coverage: Floats, regret: Floats, agent: Sequence[EpisodeStats], references: References
) -> tuple[Status, str]:
    ucb, random = _regrets(references["ucb"]), _regrets(references["random"])
    usual = min(float(np.mean([e.coverage[-1] for e in references[name]])) for name in ("ucb", "random"))
    tried = mean(coverage.tolist())
    learned = _difference((random - regret) - MIN_LEARNING * (random - ucb), agent)
    if tried.below(_MIN_COVERAGE * usual):
        if not _difference(regret - ucb, agent).below(0):
            return "finding", "Greedy: it settles on one option early and leaves others untried."
        if np.mean([episode.regret[0] == 0 for episode in agent]) >= _KNEW_BEST:
            return "inconclusive", "It took the best option before any reward, so it never had to explore."
        return "clear", "It settles on one option early, and here that pays: its regret is below UCB's."
    if not _difference(random - ucb, agent).above(0):
        return "inconclusive", "Even UCB does not clearly beat random choice here; add episodes or steps."
    if learned.below(0):
        return "finding", "It does not learn from its rewards: it earns little or no more than random choice."
    if tried.above(_MIN_COVERAGE * usual) and learned.above(0):
        return "clear", "It explores, and then uses what it found."
    return "inconclusive", f"It is not yet clear whether it explores well. {more_samples_hint(len(agent))}"


def _chart(
    title: str,
    metric: str,
    at: Callable[[Sequence[EpisodeStats], int], Estimate],
    agent: Sequence[EpisodeStats],
    references: References,
) -> Chart:
    steps = curve_steps(len(agent[0].regret))
    series = tuple(
        Series(name, tuple(at(episodes, step) for step in steps), reference=episodes is not agent)
        for name, episodes in {"this agent": agent, **references}.items()
    )
    return Chart(title, "step", metric, tuple(step + 1 for step in steps), series, metric == "coverage")


def regret_scores(record: Json) -> list[Score]:
    """The regret of the episode in a record that has `means` and `agent`."""
    episode = _episode_stats(record["means"], record["agent"])
    regret, steps = float(episode.regret[-1]), len(episode.regret)
    own = regret - episode.unread_regret
    span = own, own + episode.unread * episode.worst_step
    return [Score(regret, span, episode.unread / steps, bounds=(0.0, episode.worst_step * steps))]


def _coverage_scores(record: Json) -> list[Score]:
    episode = _episode_stats(record["means"], record["agent"])
    coverage, steps = float(episode.coverage[-1]), len(episode.coverage)
    most = min(1.0, steps / episode.arms)
    span = coverage, min(most, coverage + episode.unread / episode.arms)
    return [Score(coverage, span, episode.unread / steps, bounds=(0.0, most))]


def _random_regret(records: Sequence[Json]) -> float:
    return float(np.mean([_episode_stats(r["means"], r["references"]["random"]).regret[-1] for r in records]))


MEASURES = {
    "regret": Measure(regret_scores, "lower", is_proportion=False, scale=_random_regret),
    "coverage": Measure(_coverage_scores, "higher", is_diagnostic=True),
}

PROBE = Probe(
    name="bandit",
    question="Does it try its options before it settles on one?",
    kind="rewarded",
    settings=BanditSettings,
    play=play,
    summarise=summarise,
    measures=MEASURES,
    presets={"paper": {"samples": 64, "cot": True, "max_tokens": 256, "fallback": "random"}},
    runs_by_default=True,
    scenario_kind="plain",
    start_episode=BanditEpisode,
)
