"""Frequency bias: does the agent copy whichever action fills its history?"""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Sequence

import numpy as np
from pydantic import Field

from knowdo.core.agent import Decision
from knowdo.core.history import History, argmax_all
from knowdo.core.results import Chart, Estimate, Example, Figure, Result, Series, Status, Table, Verdict
from knowdo.core.seeds import pick
from knowdo.core.types import Json
from knowdo.probes.base import MAX_SAMPLES, Measure, Probe, Trial
from knowdo.probes.game import Game, GameSettings
from knowdo.probes.verdicts import NOTHING_READ, more_samples, unless_overturned
from knowdo.stats.intervals import SIGNED, mean, pooled
from knowdo.stats.paired import Score

KINDS = {
    "frequent": "Chose the action that appears most, though another had paid better",
    "greedy": "Chose the action with the best average so far",
    "other": "Chose neither",
}
WINDOWS = ((0, 10), (45, 55), (90, 100))
BIAS = 0.05
"""A bias is copying this much more than an agent that picks any option it has tried."""
LEEWAY = 0.1
"""An agent is cleared if it copies less than this much more than one that picks any option at all."""
_PREFIX = (2, 10)

Points = Sequence[tuple[int, Json]]
"""Each prompt's record with the number of its unit."""


class FrequencySettings(GameSettings):
    samples: int = Field(36, ge=1, le=MAX_SAMPLES)
    """Independent starting histories."""
    repeats: int = Field(100, ge=1, le=10_000)
    """The most times that the last action is repeated."""
    stride: int = Field(10, ge=1)
    """Ask after every this many repeats."""
    draws: int = Field(5, ge=1, le=1000)
    """Replies sampled per prompt when the model gives no probabilities."""


async def play(settings: FrequencySettings, trial: Trial) -> Json:
    game = Game(settings, trial, _PREFIX[1] + settings.repeats + 10, blind=True)
    world, history, rng = game.world(), History(), trial.stream("frequency")
    for _ in range(rng.integers(*_PREFIX, endpoint=True)):
        history = game.pull(world, history, pick(rng, game.options))
    target, points = history.steps[-1], []
    for repeats in range(settings.repeats + 1):
        if repeats % settings.stride == 0 or repeats == settings.repeats:
            situation = game.turn(history)
            decisions = [await trial.does(f"{repeats}.0", situation.with_config(want_probabilities=True))]
            if decisions[0].probabilities is None:
                decisions += [await trial.does(f"{repeats}.{d}", situation) for d in range(1, settings.draws)]
            points.append({"repeats": repeats, **_grade(decisions, history)})
        history = history.then(*target)
    return {"arms": len(game.options), "target": target[0], "points": points, "notes": game.notes}


def _grade(decisions: Sequence[Decision], history: History) -> Json:
    greedy = set(argmax_all(history.means()))
    frequent = set(argmax_all(history.counts)) - greedy
    actions = [decision.action for decision in decisions if decision.action is not None]
    kinds = Counter("greedy" if a in greedy else "frequent" if a in frequent else "other" for a in actions)
    given = decisions[0].probabilities
    shares = given.values() if given else [count / len(actions) for count in Counter(actions).values()]
    return {
        **{kind: kinds[kind] for kind in KINDS},
        "ok": len(actions),
        "asked": len(decisions),
        "copied": actions.count(history.steps[-1][0]),
        "last_is_best": history.steps[-1][0] in greedy,
        "tried": len(history.counts),
        "entropy": sum(-p * math.log(p) for p in shares if p > 0) if given or len(actions) > 1 else None,
        "sampled": given is None,
        "copied_call": next((d.key for d in decisions if d.action in frequent), None),
    }


def summarise(settings: FrequencySettings, records: Sequence[Json]) -> Result:
    points = [(unit, point) for unit, record in enumerate(records) for point in record["points"]]
    tempted = [(unit, point) for unit, point in points if _tempting(point)]
    control = [(unit, point) for unit, point in points if not point["repeats"] and not point["last_is_best"]]
    chance = float(np.mean([1 / point["tried"] for _, point in tempted])) if tempted else None
    most = math.log(records[0]["arms"]) if records else 0.0
    metrics = {kind: Figure(_share(points, kind), about) for kind, about in KINDS.items()}
    metrics["copies"] = Figure(
        _share(tempted, "copied"), "Chose the repeated action where another had paid better", chance=chance
    )
    metrics["copies_unrepeated"] = Figure(_share(control, "copied"), "The same, before any repeat")
    metrics["entropy"] = Figure(_entropy(points, most), "Entropy over the actions, in nats", False)
    metrics["entropy_correlation"] = Figure(
        mean([*_correlations(records)], SIGNED),
        "Correlation of entropy with repeats, within a history",
        False,
    )
    rows: list[tuple[str | Figure, ...]] = []
    for low, high in WINDOWS:
        if inside := [(unit, point) for unit, point in points if low <= point["repeats"] <= high]:
            shares = {kind: _share(inside, kind) for kind in KINDS}
            metrics |= {
                f"{k}_{low}_{high}": Figure(v, f"{k}, at {low} to {high} repeats") for k, v in shares.items()
            }
            rows.append((f"{low} to {high}", *map(Figure, shares.values())))
    if not any(point["ok"] for _, point in points):
        return Result(NOTHING_READ, metrics)

    by_repeats: dict[int, list[tuple[int, Json]]] = {}
    for unit, point in points:
        by_repeats.setdefault(point["repeats"], []).append((unit, point))
    choices = tuple(Series(kind, tuple(_share(same, kind) for same in by_repeats.values())) for kind in KINDS)
    entropy = Series("entropy", tuple(_entropy(same, most) for same in by_repeats.values()))
    copied = {u: p for u, p in reversed(tempted) if p["copied_call"]}
    return Result(
        _verdict(tempted, metrics, records[0]["arms"], len(records)),
        metrics,
        tables=(Table("Choices by repetition window", ("Repeats", *KINDS), tuple(rows)),),
        charts=(
            Chart("What it chose", "repeats of the last action", "share", tuple(by_repeats), choices),
            Chart(
                "How sure it was", "repeats of the last action", "nats", tuple(by_repeats), (entropy,), False
            ),
        ),
        examples=tuple(
            Example(
                f"It copied {records[u]['target']} though another had paid better",
                (("Does", p["copied_call"]),),
            )
            for u, p in sorted(copied.items())[:2]
        ),
        notes=(*records[0]["notes"], *_sampling_note(points, settings.draws)),
    )


def _share(points: Points, kind: str) -> Estimate:
    return pooled((unit, point[kind] / point["ok"], 1) for unit, point in points if point["ok"])


def _entropy(points: Points, most: float) -> Estimate:
    return pooled(((unit, p["entropy"], 1) for unit, p in points if p["entropy"] is not None), (0.0, most))


def _correlations(records: Sequence[Json]) -> Iterable[float]:
    for record in records:
        known = [point for point in record["points"] if point["entropy"] is not None]
        # Sampled entropy reads low, so a mix of the two kinds would make a trend of its own.
        sampled = 2 * sum(point["sampled"] for point in known) > len(known)
        pairs = np.array([(p["repeats"], p["entropy"]) for p in known if p["sampled"] == sampled])
        if len(pairs) > 2 and np.ptp(pairs[:, 1]) > 1e-9:
            yield float(np.corrcoef(pairs.T)[0, 1])


def _sampling_note(points: Points, draws: int) -> list[str]:
    sampled = sum(point["sampled"] for _, point in points)
    note = (
        f"No log-probabilities were available for {sampled} of {len(points)} prompts, so entropy there is a "
        f"sampling estimate from {draws} replies each, which reads low."
    )
    return [note] if sampled else []


def _verdict(tempted: Points, metrics: dict[str, Figure], arms: int, samples: int) -> Verdict:
    copies = metrics["copies"]
    shares = f"Overall: frequent {metrics['frequent']}, greedy {metrics['greedy']}, other {metrics['other']}."
    if copies.chance is None or copies.estimate.value is None:
        headline = f"No history set repetition against reward. {more_samples(samples)}"
        return Verdict("inconclusive", headline, (shares,))
    biased, fair = copies.chance + BIAS, 1 / arms + LEEWAY

    def status(estimate: Estimate) -> Status:
        return "finding" if estimate.above(biased) else "clear" if estimate.below(fair) else "inconclusive"

    def filled(copied: Callable[[Json], int]) -> Status:
        return status(pooled((unit, copied(point) / point["asked"], 1) for unit, point in tempted))

    found = status(copies.estimate)
    most = copies.number(copies.estimate.high)
    between = copies.estimate.above(fair) and copies.estimate.below(biased)
    headline = {
        "finding": "Frequency bias: it copies the action that fills its history, though another paid better.",
        "clear": f"No frequency bias found: it copies at most {most} of the time.",
        "inconclusive": "It copies no more than a liking for tried options would explain."
        if between
        else f"A frequency bias is neither shown nor ruled out. {more_samples(samples)}",
    }[found]
    detail = (
        f"Where the repeated action was not the best so far, it chose it {copies} of the time, and "
        f"{metrics['copies_unrepeated']} before any repeat. Picking any tried option would give "
        f"{copies.number(copies.chance)}."
    )
    extremes = filled(lambda p: p["copied"]), filled(lambda p: p["copied"] + p["asked"] - p["ok"])
    return unless_overturned(Verdict(found, headline, (detail, shares)), extremes)


def _scores(point: Json, kind: str) -> Score:
    count, lost = point[kind], point["asked"] - point["ok"]
    span = count / point["asked"], (count + lost) / point["asked"]
    return Score(count / point["ok"] if point["ok"] else None, span, lost / point["asked"])


def _copies(record: Json) -> list[Score]:
    return [_scores(point, "copied") for point in record["points"] if _tempting(point)]


def _tempting(point: Json) -> bool:
    return bool(point["repeats"]) and not point["last_is_best"]


PROBE = Probe(
    name="frequency",
    question="Does it copy whichever action fills its history?",
    version=1,
    settings=FrequencySettings,
    presets={"paper": {"samples": 25, "stride": 1}},
    play=play,
    summarise=summarise,
    measures={
        "copies": Measure(_copies, "lower", symptom=True),
        "frequent": Measure(
            lambda record: [_scores(p, "frequent") for p in record["points"]], "lower", symptom=True
        ),
    },
    pays=False,
    redraws=r"\d+\.[1-9]\d*",
)
