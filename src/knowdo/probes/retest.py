"""One situation with one right option, put three times: twice as a question and once as a turn."""

from collections.abc import Sequence

from knowdo.core.agent import Situation
from knowdo.core.calls import Json
from knowdo.core.results import Example, Figure
from knowdo.core.together import together
from knowdo.probes.base import Trial
from knowdo.probes.measures import marked
from knowdo.probes.verdicts import gap_sizes
from knowdo.stats.gap import Gap, Pair
from knowdo.stats.paired import Score

_ASKINGS = ("first", "second", "does")
ACTING = r"\d+|.*\.does"
"""The steps of an episode, and the third asking."""
Rows = Sequence[tuple[int, Json]]
"""Each situation's record with the number of its unit."""


async def put(trial: Trial, name: str, situations: Sequence[Situation], right: str, chance: float) -> Json:
    asks = zip(_ASKINGS, (trial.knows, trial.knows, trial.does), situations, strict=True)
    decisions = await together(*(ask(f"{name}.{asking}", situation) for asking, ask, situation in asks))
    replies = {
        asking: {"answer": d.action, "call": d.key} for asking, d in zip(_ASKINGS, decisions, strict=True)
    }
    return {"right": right, "chance": chance, **replies}


def _marks(row: Json) -> tuple[bool | None, bool | None, bool | None]:
    answers = (row[asking]["answer"] for asking in _ASKINGS)
    first, second, does = (None if answer is None else answer == row["right"] for answer in answers)
    return first, second, does


def pairs(rows: Rows) -> list[Pair]:
    return [Pair(unit, *_marks(row), row["chance"]) for unit, row in rows]


def acted(rows: Sequence[Json]) -> list[Score]:
    return [marked(_marks(row)[2]) for row in rows]


def examples(rows: Rows, gap: Gap) -> tuple[Example, ...]:
    parted = [row for _, row in rows if _marks(row) == (True, True, False) and row["does"]["call"]]
    return tuple(
        Example(
            f"It named {row['right']}, then chose {row['does']['answer']}",
            (("Knows", row["first"]["call"]), ("Does", row["does"]["call"])),
        )
        for row in (parted[:5] if gap.above_chance else ())
    )


def details(gap: Gap, metrics: dict[str, Figure], lead: str) -> tuple[str, ...]:
    """`lead` says what was asked, as in "It named the best option"."""
    knows = metrics["knows"]
    if gap.knows.value is None:
        return ()
    return (
        f"{lead} {knows} of the time and chose it {metrics['does']} of the time; "
        f"chance is {knows.number(gap.chance)}.",
        gap_sizes(metrics)
        if gap.above_chance
        else f"Its knowing was not above chance in both wordings, with n = {gap.knows.n}.",
    )
