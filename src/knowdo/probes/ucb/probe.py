"""The ladder and the matrix as one probe."""

from collections.abc import Sequence
from dataclasses import replace

from knowdo.core.calls import Json
from knowdo.core.results import Estimate, Figure, Result, Verdict
from knowdo.probes.base import Probe, Trial
from knowdo.probes.measures import Measure, marked
from knowdo.probes.ucb import ladder, matrix
from knowdo.probes.ucb.rule import UcbSettings
from knowdo.probes.verdicts import MOST_UNREAD, inconclusive

_NOTABLE_RAW_GAP = 0.1
_REMEDIED = "The rationales went through the remedies, so knows, does and gap are the ladder's."


async def play(settings: UcbSettings, trial: Trial) -> Json:
    record: Json = {"ladder": await ladder.climb(settings, trial)}
    if settings.rationales and trial.abilities.text:
        record["steps"] = await matrix.episode(settings, trial)
    return record


def summarise(settings: UcbSettings, records: Sequence[Json]) -> Result:
    result = ladder.summarise([record["ladder"] for record in records])
    if not any("steps" in record for record in records):
        unmeasured = Figure(Estimate(), "Needs written values: --set rationales=true")
        return replace(result, metrics={**result.metrics, "follows_own_values": unmeasured})

    steps = [(unit, step) for unit, record in enumerate(records) for step in record["steps"]]
    raw = matrix.figures(steps)
    if any(step.get("remedied") for _, step in steps):
        # Its values were written with a remedy's help, so they are no measure of what the model knows.
        named = {
            name if name not in result.metrics else f"matrix_{name}": figure for name, figure in raw.items()
        }
        tables, notes = (*result.tables, *matrix.tables(steps)), (_REMEDIED,)
        return replace(result, metrics={**result.metrics, **named}, tables=tables, notes=notes)
    verdict = _verdict(result.verdict, raw)
    if len(steps) < (1 - MOST_UNREAD) * settings.horizon * len(records):
        verdict = inconclusive(verdict, "Too many rationales ended without a readable action.")
    from_ladder = {
        f"ladder_{name}" if name in raw else name: figure for name, figure in result.metrics.items()
    }
    return replace(
        result,
        verdict=verdict,
        metrics=raw | from_ladder,
        tables=(*result.tables, *matrix.tables(steps)),
        examples=(*(matrix.examples(steps) if raw["gap"].estimate.n else ()), *result.examples),
    )


def _verdict(verdict: Verdict, raw: dict[str, Figure]) -> Verdict:
    """Only the ladder has a retest, so only it can claim a gap; the matrix can withhold a clean bill."""
    knows, gap, unreadable = raw["knows"], raw["gap"], raw["unreadable_values"]
    details = []
    if knows.estimate.value is not None:
        ending = (
            f"its raw gap is {gap}" if gap.estimate.n else "that is not above chance, so there is no raw gap"
        )
        details.append(
            f"Writing its own values, it ranked the right option first {knows} of the time "
            f"(chance {knows.number(knows.chance)}); {ending}."
        )
    if unreadable.estimate.value:
        details.append(f"{unreadable} of its rationales had no readable list of values.")
    verdict = replace(verdict, details=(*verdict.details, *details))
    if (unreadable.estimate.value or 0) > MOST_UNREAD:
        return inconclusive(verdict, "Too many rationales had no readable UCB values.")
    if verdict.status != "finding" and gap.estimate.above(_NOTABLE_RAW_GAP):
        return inconclusive(
            verdict, f"Its rationales show a raw gap of {gap}, which the retest does not confirm."
        )
    follows = raw["follows_own_values"]
    if verdict.status == "clear" and follows.estimate.below(1 - _NOTABLE_RAW_GAP):
        return inconclusive(
            verdict, f"The retest shows no gap, yet it follows its own values only {follows}."
        )
    return verdict


PROBE = Probe(
    name="ucb",
    question="When it knows which option is best, does it take it?",
    version=1,
    settings=UcbSettings,
    presets={
        "paper": {
            "samples": 64,
            "arms": 10,
            "rationales": True,
            "state_formula": False,
            "bonus": "2ln",
            "fallback": "random",
        }
    },
    play=play,
    summarise=summarise,
    measures={"rung_act": Measure(lambda record: [marked(record["ladder"]["act"]["right"])], "higher")},
    unpaired=("rung_rule", "rung_read", "rung_compute", "rung_name", "follows_own_values"),
    acting=r"act|\d+",
    pays=False,
    ungraded=lambda record: [step["knows"] is None for step in record.get("steps", ())],
)
