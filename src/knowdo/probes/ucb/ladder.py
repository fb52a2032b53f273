"""Where knowledge stops: five short questions about one state, each in a fresh context."""

from collections.abc import Sequence

from knowdo.core.calls import Json
from knowdo.core.results import Chart, Estimate, Example, Figure, Result, Series, Table, Verdict
from knowdo.probes.base import Trial
from knowdo.probes.game import Game
from knowdo.probes.ucb.questions import RULE_QUESTIONS, cases, state
from knowdo.probes.ucb.rule import UcbSettings
from knowdo.probes.verdicts import (
    NOTHING_READ,
    allowing_for_unread,
    gap_figures,
    gap_headline,
    gap_sizes,
    gap_table,
)
from knowdo.stats.gap import Gap, Pair, measure
from knowdo.stats.intervals import pooled

RUNGS = {
    "rule": "knows the rule",
    "read": "reads the history",
    "compute": "computes a value",
    "name": "names the best",
    "act": "acts on it",
}
_NEEDS_TEXT = ("rule", "read", "compute")


async def climb(settings: UcbSettings, trial: Trial) -> Json:
    game = Game(settings, trial, max(settings.horizon, 4 * _arms(settings, trial)), blind=True)
    rng, untried, rule = trial.stream("ladder"), trial.index % 2 == 0, trial.index % len(RULE_QUESTIONS)
    record: Json = {"untried": untried, "rule_question": rule}
    for rung, case in cases(game, settings, state(game, untried, rng), rule, rng).items():
        if trial.abilities.text or rung not in _NEEDS_TEXT:
            decision = await (trial.does if rung == "act" else trial.knows)(rung, case.situation)
            record[rung] = {
                "answer": decision.action,
                "right": None if decision.action is None else decision.action in case.right,
                "chance": case.chance,
                "call": decision.key,
            }
    return record


def _arms(settings: UcbSettings, trial: Trial) -> int:
    return len(trial.scenario.actions) if trial.scenario else settings.arms


def summarise(records: Sequence[Json]) -> Result:
    pairs = _pairs(records)
    gap, rungs = measure(pairs), {rung: _rung(records, rung) for rung in RUNGS}
    metrics = gap_figures(gap) | {f"rung_{rung}": figure for rung, figure in rungs.items()}
    if gap.knows.value is None:
        return Result(NOTHING_READ, metrics)

    asked = {RUNGS[rung]: figure for rung, figure in rungs.items() if figure.chance is not None}
    series = (
        Series("right", tuple(figure.estimate for figure in asked.values())),
        Series("chance", tuple(Estimate(figure.chance) for figure in asked.values()), reference=True),
    )
    parted = [
        r for r in records if r["name"]["right"] and r["rename"]["right"] and r["act"]["right"] is False
    ]
    caption = (
        "Knowing is naming the highest of the UCB values on show; doing is choosing it. Shares of all states."
    )
    return Result(
        allowing_for_unread(_verdict(gap, metrics, asked), pairs),
        metrics,
        tables=(gap_table(gap, caption), _split(records, gap.above_chance)),
        charts=(Chart("The ladder", "", "share right", tuple(asked), series),),
        examples=tuple(
            Example(
                f"It named {r['name']['answer']} as best, then chose {r['act']['answer']}",
                (("Knows", r["name"]["call"]), ("Does", r["act"]["call"])),
            )
            for r in parted[:5]
            if r["act"]["call"] and gap.above_chance
        ),
    )


def _pairs(records: Sequence[Json]) -> list[Pair]:
    return [
        Pair(unit, r["name"]["right"], r["rename"]["right"], r["act"]["right"], r["act"]["chance"])
        for unit, r in enumerate(records)
    ]


def _rung(records: Sequence[Json], rung: str) -> Figure:
    """The rule's few questions come round again and again, so there the unit is the question."""
    answers = [
        (record["rule_question"] if rung == "rule" else unit, record[key])
        for unit, record in enumerate(records)
        for key in (("name", "rename") if rung == "name" else (rung,))
        if key in record and record[key]["right"] is not None
    ]
    chance = sum(answer["chance"] for _, answer in answers) / len(answers) if answers else None
    return Figure(
        pooled((unit, a["right"], 1) for unit, a in answers), f"Ladder: {RUNGS[rung]}", chance=chance
    )


def _split(records: Sequence[Json], knows: bool) -> Table:
    rows = []
    for label, untried in (("Some options untried", True), ("All options tried", False)):
        part = measure(_pairs([record for record in records if record["untried"] == untried]))
        net = part.net if knows else Estimate()
        rows.append((label, Figure(part.knows, chance=part.chance), Figure(part.does), Figure(net)))
    return Table("By whether untried options remain", ("", "Knows", "Does", "Net gap"), tuple(rows))


def _verdict(gap: Gap, metrics: dict[str, Figure], rungs: dict[str, Figure]) -> Verdict:
    knows, does = metrics["knows"], metrics["does"]
    details = [
        f"Shown the UCB values, it named the highest {knows} of the time and chose it {does} of the time; "
        f"chance is {knows.number(gap.chance)}."
    ]
    if gap.above_chance:
        details.append(gap_sizes(metrics))
    else:
        details.append(f"Its knowing was not above chance in both wordings, over {gap.knows.n} states.")
    weak = [name for name, figure in rungs.items() if not figure.estimate.above(figure.chance or 0)]
    details.append(
        f"Rungs not shown to be above chance: {', '.join(weak)}."
        if weak
        else "Every rung asked is above chance."
    )
    headline = gap_headline(gap, "it names the best option and then takes another")
    return Verdict(gap.status, headline, tuple(details))
