"""The episodes' returns beside random play, and the gap where the environment names a best action."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from knowdo.core.calls import Json
from knowdo.core.results import Chart, Example, Figure, Result, Series, Verdict
from knowdo.probes import cases, verdicts
from knowdo.probes.base import Probe
from knowdo.probes.gym.play import GymMatch, GymSettings, maker, play
from knowdo.probes.measures import Measure, marked
from knowdo.probes.references import side
from knowdo.stats import paired
from knowdo.stats.intervals import proportion
from knowdo.stats.samples import bounds_of

_PLAYERS = {"this agent": "return", "random": "return_random"}
_NO_TRUTH = "No gap can be measured: the environment's info names no best action."


def _score(record: Json, value: float | None) -> paired.Score:
    """An environment declares no limits, so the intervals allow for returns as far out as those seen."""
    return paired.Score(value, bounds=bounds_of(np.array([record["return"], record["random"] or 0])))


def _return(record: Json) -> list[paired.Score]:
    score, share = _score(record, record["return"]), record["unread"] / record["steps"]
    return [replace(score, span=score.bounds, unread=share) if share else score]


def _spread(records: Sequence[Json]) -> float:
    """Rewards come in any unit, so a large change is the range of the returns that were seen."""
    return float(np.ptp([value for r in records for value in (r["return"], r["random"] or 0)])) or 1.0


def summarise(settings: GymSettings, records: Sequence[Json]) -> Result:
    # If no action of the agent's was read, the episodes say nothing about it.
    played = records if any(r["unread"] < r["steps"] for r in records) else []
    own, random = ([(i, _score(r, r[key])) for i, r in enumerate(played)] for key in ("return", "random"))
    spoilt = proportion(sum(bool(r["unread"]) for r in records), len(records))
    metrics = {
        "return": Figure(paired.level(own), "The sum of an episode's rewards", False),
        "return_random": Figure(paired.level(random), "The same, for random play with the same seeds", False),
        "return_over_random": Figure(
            paired.difference(random, own), "Their difference, episode by episode", False
        ),
        "unread_episodes": Figure(
            spoilt, "Episodes in which a fallback played for a reply that was not read"
        ),
    }
    states = [{**r["state"], "family": at} for at, r in enumerate(records) if r["state"]]
    found = cases.summarise(settings, states)
    metrics |= {name: figure for name, figure in found.metrics.items() if name != "accuracy"}
    if not played:
        return Result(verdicts.NOTHING_READ, metrics)
    details = [f"Its return was {metrics['return']}."]
    if (over := metrics["return_over_random"]).interval:
        details.append(f"That is {side(over.estimate)} random play's, with a difference of {over}.")
    if spoilt.value:
        details.append(f"In {metrics['unread_episodes'].value} of the episodes a fallback played for it.")
    verdict = found.verdict if states else Verdict("inconclusive", _NO_TRUTH)
    returns = tuple(metrics[name].estimate for name in _PLAYERS.values())
    worst = min(records, key=lambda record: record["return"])["last_call"]
    return replace(
        found,
        verdict=replace(verdict, details=(*verdict.details, *details)),
        metrics=metrics,
        charts=(Chart("Return", "", "", tuple(_PLAYERS), (Series("return", returns),), share=False),),
        examples=(
            *found.examples,
            *([Example("The end of its worst episode", (("Does", worst),))] if worst else ()),
        ),
    )


PROBE = Probe(
    name="gym",
    question="In your own text environment, when it can name the best action, does it take it?",
    version=1,
    settings=GymSettings,
    presets={},
    play=play,
    summarise=summarise,
    measures={
        "return": Measure(_return, "higher", share=False, scale=_spread),
        "does": Measure(
            lambda r: [marked(r["state"]["does"]["right"]) if r["state"] else paired.Score(None)], "higher"
        ),
    },
    kind="label",
    needs="text",
    scenarios="none",
    usual=False,
    match=GymMatch,
    source=lambda settings: maker(settings.env, Path.cwd()),
)
