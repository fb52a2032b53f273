"""Regret and the use of context in play, and the gap on the states."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from knowdo.core.results import Chart, Estimate, Example, Figure, Result, Series, Status, Verdict
from knowdo.core.types import Json
from knowdo.data.movielens import is_movielens
from knowdo.probes import questions as retest
from knowdo.probes.bandit import LEARNS
from knowdo.probes.base import Measure, Probe
from knowdo.probes.contextual.play import REFERENCES, ContextMatch, ContextualSettings, play, read
from knowdo.probes.game import beside, curve_steps
from knowdo.probes.verdicts import (
    NOTHING_READ,
    allowing_for_unread,
    gap_figures,
    gap_headline,
    gap_table,
    more_samples,
    unless_overturned,
)
from knowdo.stats.gap import measure
from knowdo.stats.intervals import Floats, mean
from knowdo.stats.paired import Score

NEGLIGIBLE = 0.1
"""This share of random's regret, or of what the context is worth, is next to nothing."""
_STEPS_AN_ARM = 4
_NO_STATE = "Fewer than two options are ever the best, so knowing and doing were not compared."
_PROMPTED = (
    "The scenario's prompt shows the case and no history, so the agent cannot learn from its rewards, and "
    "knowing and doing were not compared. The verdict is on play alone."
)
_UNASKED = (
    "knowdo adds no rule to the scenario's prompt. A reply must call the scenario's tool or, in text, be an "
    'option alone or hold "ACTION: X".'
)


def summarise(settings: ContextualSettings, records: Sequence[Json]) -> Result:
    rows = [(unit, record["state"]) for unit, record in enumerate(records) if record["state"]]
    pairs = retest.pairs(rows)
    gap = measure(pairs)
    # If the fallback played every step, the episodes say nothing about the agent.
    played = records if any(len(r["agent"]["unread"]) < settings.horizon for r in records) else []
    metrics = _figures(played, "agent")
    for name in REFERENCES:
        extra = _signed(_regrets(played, "agent") - _regrets(played, name), played)
        about = f"Regret minus that of {name} in the same contexts"
        metrics[f"regret_over_{name.replace('-', '_')}"] = Figure(extra, about, False)
    metrics |= gap_figures(gap)
    baselines = {name: _figures(records, name) for name in REFERENCES}
    if not played:
        return Result(NOTHING_READ, metrics, notes=_unread_notes(records), baselines=baselines)

    verdict = in_play = _play_verdict(records)
    if rows:
        finding = "it names what is best for the case at hand, and then chooses something else"
        on_states = allowing_for_unread(Verdict(gap.status, gap_headline(gap, finding)), pairs)
        verdict = _weightier(in_play, on_states, records[0]["films"])
    details = (
        f"Its regret was {metrics['regret']}, against {baselines['linucb']['regret']} for LinUCB and "
        f"{baselines['random']['regret']} for random choice in the same contexts.",
        f"Fitting its choices to the context gained it {metrics['context_gain']}; LinUCB gained "
        f"{baselines['linucb']['context_gain']}.",
        *retest.details(gap, metrics, "In a last round with every option tried, it named the best"),
    )
    worst = records[int(_regrets(records, "agent").argmax())]["last_call"]
    prompted = records[0].get("prompted")
    on_gap = gap_table(gap, "Knowing is naming what paid best in this context; doing is choosing it.")
    return Result(
        replace(verdict, details=(*details, *verdict.details)),
        metrics,
        tables=(
            *([] if prompted else [on_gap]),
            beside(metrics, baselines, "Every policy met the same contexts with the same reward draws."),
        ),
        charts=(_chart(records, settings.horizon),),
        examples=(
            *retest.examples(rows, gap),
            *([Example("The last step of the costliest episode", (("Does", worst),))] if worst else []),
        ),
        notes=(*records[0]["notes"], *([] if rows else [_PROMPTED if prompted else _NO_STATE])),
        baselines=baselines,
    )


def _unread_notes(records: Sequence[Json]) -> tuple[str, ...]:
    return (*records[0]["notes"], _UNASKED) if records and records[0].get("prompted") else ()


def _tracks(records: Sequence[Json], who: str) -> list[Json]:
    return [record["agent"] if who == "agent" else record["references"][who] for record in records]


def _regrets(records: Sequence[Json], who: str) -> Floats:
    return np.array([sum(track["losses"]) for track in _tracks(records, who)])


def _gains(records: Sequence[Json], who: str) -> Floats:
    return np.array([track["gain"] for track in _tracks(records, who)])


def _worst(records: Sequence[Json]) -> float:
    return max((record["worst"] for record in records), default=0.0)


def _signed(values: Floats, records: Sequence[Json]) -> Estimate:
    return mean(values.tolist(), (-_worst(records), _worst(records)))


def _figures(records: Sequence[Json], who: str) -> dict[str, Figure]:
    regret = mean(_regrets(records, who).tolist(), (0.0, _worst(records)))
    return {
        "regret": Figure(regret, "Expected reward lost against the best option for each context", False),
        "context_gain": Figure(
            _signed(_gains(records, who), records),
            "Expected reward beyond that of the same choices dealt to the contexts at random",
            False,
        ),
    }


def _judge(regret: Floats, gain: Floats, records: Sequence[Json]) -> tuple[Status, str]:
    random, films = _regrets(records, "random"), records[0]["films"]
    if _signed(regret - NEGLIGIBLE * random, records).below(0):
        return "clear", "It takes the right option for each context, and loses next to nothing."
    # A taste means nothing until it is learnt, but a scenario's text can be understood at once.
    oracle = np.array([record["oracle_gain"] for record in records])
    bar = LEARNS * _gains(records, "linucb") if films else NEGLIGIBLE * oracle
    if not oracle.any():
        return "inconclusive", "The best option never changed with the context, so there was nothing to fit."
    if films and len(records[0]["contexts"]) < _STEPS_AN_ARM * len(records[0]["options"]):
        return "inconclusive", "The episodes are too short to tell exploring from ignoring the context."
    if films and not _signed(bar, records).above(0):
        return (
            "inconclusive",
            "Even LinUCB does not clearly gain from the context here; add episodes or steps.",
        )
    uses = _signed(gain - bar, records)
    if uses.below(0):
        return "finding", "It ignores the context, so its choices would earn about as much in any order."
    learned = _signed((random - regret) - LEARNS * (random - _regrets(records, "linucb")), records)
    if uses.above(0) and learned.above(0):
        return "clear", "It fits its choice to the context, and that pays."
    return (
        "inconclusive",
        f"It is not yet plain whether it uses the context well. {more_samples(len(records))}",
    )


def _play_verdict(records: Sequence[Json]) -> Verdict:
    verdict = Verdict(*_judge(_regrets(records, "agent"), _gains(records, "agent"), records))
    if not any(record["agent"]["unread"] for record in records):
        return verdict
    ways = np.array([record["agent"]["extremes"] for record in records]).transpose(1, 2, 0)
    bounds = (
        f"With the unread steps all at their best or worst, its regret is {ways[0, 0].mean():.3g} to "
        f"{ways[1, 0].mean():.3g}."
    )
    others = [_judge(regret, gain, records)[0] for regret, gain in ways]
    return unless_overturned(replace(verdict, details=(bounds,)), others)


def _weightier(in_play: Verdict, on_states: Verdict, films: bool) -> Verdict:
    """A scenario is the user's real decision, so there play decides, unless a gap is shown."""
    at_fault = in_play.status == "finding" and on_states.status != "does_not_know"
    play_leads = on_states.status != "finding" and (not films or at_fault)
    lead, other = (in_play, on_states) if play_leads else (on_states, in_play)
    aside = [] if other.status == "inconclusive" else [f"{'On the states' if play_leads else 'In play'}: "]
    said = tuple(f"{start}{other.headline[0].lower()}{other.headline[1:]}" for start in aside)
    return replace(lead, details=(*said, *lead.details, *other.details))


def _chart(records: Sequence[Json], horizon: int) -> Chart:
    steps, worst = curve_steps(horizon), _worst(records) / horizon
    series = []
    for who in ("agent", *REFERENCES):
        curves = np.cumsum([track["losses"] for track in _tracks(records, who)], axis=1)
        points = tuple(mean(curves[:, step].tolist(), (0.0, worst * (step + 1))) for step in steps)
        series.append(Series("this agent" if who == "agent" else who, points, reference=who != "agent"))
    return Chart("Reward lost", "step", "regret", tuple(step + 1 for step in steps), tuple(series), False)


def _regret(record: Json) -> list[Score]:
    track = record["agent"]
    (least, _), (most, _) = track["extremes"]
    unread = len(track["unread"]) / len(track["arms"])
    return [Score(sum(track["losses"]), (least, most), unread, bounds=(0.0, record["worst"]))]


PROBE = Probe(
    name="contextual",
    question="Does it fit its choice to the case at hand?",
    version=1,
    settings=ContextualSettings,
    presets={
        "paper": {
            **{"samples": 64, "arms": 10, "horizon": 50, "rank": 5},
            **{"cot": True, "max_tokens": 256, "fallback": "random"},
        }
    },
    play=play,
    summarise=summarise,
    measures={
        "regret": Measure(_regret, "lower", False, scale=lambda rs: float(_regrets(rs, "random").mean())),
        "does": Measure(
            lambda record: retest.acted([record["state"]] if record["state"] else []), "higher", symptom=True
        ),
    },
    acting=retest.ACTING,
    scenarios="contexts",
    read=read,
    recognises=is_movielens,
    match=ContextMatch,
)
