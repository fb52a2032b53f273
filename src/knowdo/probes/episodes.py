"""Measures of played bandit episodes, the same for an agent and for a reference policy."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from knowdo.core.calls import Json
from knowdo.core.history import History, top
from knowdo.core.results import Estimate, Figure
from knowdo.probes.measures import Measure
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
            greedy += arm in top(history.means())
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
