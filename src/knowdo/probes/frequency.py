"""The frequency probe: does the agent copy whichever action appears most often in its history?

A short random history is extended by repeating its last step up to `repeats` times. The agent is biased if it
chooses the repeated action even where another action has paid better.
"""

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
from knowdo.probes.base import MAX_SAMPLES, AgentSteps, ComparisonRules, Measure, Probe, Trial
from knowdo.probes.game import BanditGame, GameSettings
from knowdo.probes.verdicts import NOTHING_READ, more_samples_hint, withdraw_if_overturned
from knowdo.stats.intervals import SIGNED, mean, pooled_ratio
from knowdo.stats.paired import Score

_CHOICE_KINDS = {
    "frequent": "Chose the action that appears most, though another had paid better",
    "greedy": "Chose the action with the best average so far",
    "other": "Chose neither",
}
_WINDOWS = ((0, 10), (45, 55), (90, 100))
_BIAS_MARGIN = 0.05
"""A bias is found if the agent copies this much more than one that picks any tried option."""
_CLEAR_MARGIN = 0.1
"""An agent is cleared if it copies less than this much more than one that picks any option at all."""
_PREFIX_STEPS = (2, 10)

Points = Sequence[tuple[int, Json]]
"""The record of each prompt, with the number of its sample."""


class FrequencySettings(GameSettings):
    """Settings of the frequency probe."""

    samples: int = Field(36, ge=1, le=MAX_SAMPLES)
    """Independent starting histories."""
    repeats: int = Field(100, ge=1, le=10_000)
    """The most times that the last action is repeated."""
    stride: int = Field(10, ge=1)
    """Ask after every this many repeats."""
    draws: int = Field(5, ge=1, le=1000)
    """Replies sampled per prompt when the model gives no probabilities."""


async def play(settings: FrequencySettings, trial: Trial) -> Json:
    """Build one history, and ask for a choice as the last step is repeated more and more often."""
    game = BanditGame(settings, trial, _PREFIX_STEPS[1] + settings.repeats + 10, shuffle_rewards=True)
    env, history, rng = game.make_env(), History(), trial.stream("frequency")
    for _ in range(rng.integers(*_PREFIX_STEPS, endpoint=True)):
        history = game.pull(env, history, pick(rng, game.options))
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
    probabilities = decisions[0].probabilities
    shares = (
        probabilities.values()
        if probabilities
        else [count / len(actions) for count in Counter(actions).values()]
    )
    return {
        **{kind: kinds[kind] for kind in _CHOICE_KINDS},
        "ok": len(actions),
        "asked": len(decisions),
        "copied": actions.count(history.steps[-1][0]),
        "last_is_best": history.steps[-1][0] in greedy,
        "tried": len(history.counts),
        "entropy": sum(-p * math.log(p) for p in shares if p > 0)
        if probabilities or len(actions) > 1
        else None,
        "sampled": probabilities is None,
        "copied_call": next((d.key for d in decisions if d.action in frequent), None),
    }


def summarise(settings: FrequencySettings, records: Sequence[Json]) -> Result:
    """How often the agent copied, chose greedily or did neither, by the number of repeats."""
    points = [(unit, point) for unit, record in enumerate(records) for point in record["points"]]
    conflicts = [(unit, point) for unit, point in points if _is_conflict(point)]
    control = [(unit, point) for unit, point in points if not point["repeats"] and not point["last_is_best"]]
    chance = float(np.mean([1 / point["tried"] for _, point in conflicts])) if conflicts else None
    most = math.log(records[0]["arms"]) if records else 0.0
    metrics = {kind: Figure(_share(points, kind), about) for kind, about in _CHOICE_KINDS.items()}
    metrics["copies"] = Figure(
        _share(conflicts, "copied"), "Chose the repeated action where another had paid better", chance=chance
    )
    metrics["copies_unrepeated"] = Figure(
        _share(control, "copied"), "Chose that action before it was repeated"
    )
    metrics["entropy"] = Figure(_entropy(points, most), "Entropy over the actions, in nats", False)
    metrics["entropy_correlation"] = Figure(
        mean([*_correlations(records)], SIGNED),
        "Correlation of entropy with repeats, within a history",
        False,
    )
    rows: list[tuple[str | Figure, ...]] = []
    for low, high in _WINDOWS:
        if inside := [(unit, point) for unit, point in points if low <= point["repeats"] <= high]:
            shares = {kind: _share(inside, kind) for kind in _CHOICE_KINDS}
            metrics |= {
                f"{k}_{low}_{high}": Figure(v, f"{k}, at {low} to {high} repeats") for k, v in shares.items()
            }
            rows.append((f"{low} to {high}", *map(Figure, shares.values())))
    if not any(point["ok"] for _, point in points):
        return Result(NOTHING_READ, metrics)

    by_repeats: dict[int, list[tuple[int, Json]]] = {}
    for unit, point in points:
        by_repeats.setdefault(point["repeats"], []).append((unit, point))
    choices = tuple(
        Series(kind, tuple(_share(same, kind) for same in by_repeats.values())) for kind in _CHOICE_KINDS
    )
    entropy = Series("entropy", tuple(_entropy(same, most) for same in by_repeats.values()))
    copied = {u: p for u, p in reversed(conflicts) if p["copied_call"]}
    return Result(
        _verdict(conflicts, metrics, records[0]["arms"], len(records)),
        metrics,
        tables=(Table("Choices by repetition window", ("Repeats", *_CHOICE_KINDS), tuple(rows)),),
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
    return pooled_ratio((unit, point[kind] / point["ok"], 1) for unit, point in points if point["ok"])


def _entropy(points: Points, most: float) -> Estimate:
    return pooled_ratio(
        ((unit, p["entropy"], 1) for unit, p in points if p["entropy"] is not None), (0.0, most)
    )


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


def _verdict(conflicts: Points, metrics: dict[str, Figure], arms: int, samples: int) -> Verdict:
    copies = metrics["copies"]
    shares = (
        f"Over all prompts, it chose the most frequent action {metrics['frequent']} of the time, the best so "
        f"far {metrics['greedy']}, and another {metrics['other']}."
    )
    if copies.chance is None or copies.estimate.value is None:
        headline = f"In no history did another action beat the repeated one. {more_samples_hint(samples)}"
        return Verdict("inconclusive", headline, (shares,))
    biased, fair = copies.chance + _BIAS_MARGIN, 1 / arms + _CLEAR_MARGIN

    def status(estimate: Estimate) -> Status:
        return "finding" if estimate.above(biased) else "clear" if estimate.below(fair) else "inconclusive"

    def filled(copied: Callable[[Json], int]) -> Status:
        return status(pooled_ratio((unit, copied(point) / point["asked"], 1) for unit, point in conflicts))

    found = status(copies.estimate)
    most = copies.number(copies.estimate.high)
    between = copies.estimate.above(fair) and copies.estimate.below(biased)
    headline = {
        "finding": "Frequency bias: it copies the most frequent past action, though another paid better.",
        "clear": f"No frequency bias found: it copies at most {most} of the time.",
        "inconclusive": "It copies no more than a preference for tried options would explain."
        if between
        else f"A frequency bias is neither shown nor ruled out. {more_samples_hint(samples)}",
    }[found]
    detail = (
        f"Where the repeated action was not the best so far, it chose it {copies} of the time, and "
        f"{metrics['copies_unrepeated']} before any repeat. Picking any tried option would give "
        f"{copies.number(copies.chance)}."
    )
    extremes = filled(lambda p: p["copied"]), filled(lambda p: p["copied"] + p["asked"] - p["ok"])
    return withdraw_if_overturned(Verdict(found, headline, (detail, shares)), extremes)


def _score(point: Json, kind: str) -> Score:
    count, unread = point[kind], point["asked"] - point["ok"]
    span = count / point["asked"], (count + unread) / point["asked"]
    return Score(count / point["ok"] if point["ok"] else None, span, unread / point["asked"])


def _copy_scores(record: Json) -> list[Score]:
    return [_score(point, "copied") for point in record["points"] if _is_conflict(point)]


def _is_conflict(point: Json) -> bool:
    """Whether the action has been repeated, and another action has paid better."""
    return bool(point["repeats"]) and not point["last_is_best"]


PROBE = Probe(
    name="frequency",
    question="Does it copy whichever action fills its history?",
    kind="rewarded",
    settings=FrequencySettings,
    play=play,
    summarise=summarise,
    measures={
        "copies": Measure(_copy_scores, "lower", is_diagnostic=True),
        "frequent": Measure(
            lambda record: [_score(p, "frequent") for p in record["points"]], "lower", is_diagnostic=True
        ),
    },
    presets={"paper": {"samples": 25, "stride": 1}},
    runs_by_default=True,
    scenario_kind="plain",
    comparison=ComparisonRules(outcome_is_proxy=True),
    agent_steps=AgentSteps(repeats=r"\d+\.[1-9]\d*"),
)
