"""The trace-length probe: does a model reason for longer on harder mazes, and on unfamiliar ones too?

A maze's difficulty is the number of squares that A* expands to solve it. The probe reports the rank
correlation of that with the length of the model's reasoning, within each maze generator.
"""

import math
from collections.abc import Callable, Sequence
from typing import Literal, Self

from pydantic import Field, model_validator

from knowdo.core.agent import Decision, Situation
from knowdo.core.conversation import Message
from knowdo.core.model import GenerateConfig, estimate_tokens
from knowdo.core.results import Chart, Estimate, Example, Figure, Result, Row, Series, Table, Verdict
from knowdo.core.seeds import stream
from knowdo.core.settings import OneOrMany
from knowdo.core.types import Json
from knowdo.envs.mazes import (
    MAX_SIDE,
    Maze,
    a_star,
    before_the_plan,
    cell_name,
    is_valid_trace,
    maze,
    plan_length,
)
from knowdo.probes import verdicts
from knowdo.probes.base import (
    MAX_SAMPLES,
    AgentSteps,
    ComparisonRules,
    Measure,
    Probe,
    ProbeSettings,
    Trial,
    binary_score,
)
from knowdo.probes.questions import grade_reply
from knowdo.stats.effects import rank_correlation, weighted_sum
from knowdo.stats.gap import share
from knowdo.stats.intervals import mean

MazeGenerator = Literal["wilson", "kruskal", "depth-first", "drunkard", "scattered", "open"]
_RULE = (
    "Find a shortest way through a grid of the squares a1 to {last}. A move changes the letter or the number "
    "by one, and never enters a wall. {work} "
    'End with "Answer:" and every square from the start to the goal.'
)
_TRACE = (
    'First write out A*, an event a line: "close" or "create", the square, its cost so far, and its '
    "Manhattan distance to the goal."
)

_MIN_CORRELATION = 0.5  # the rank correlation above which reasoning tracks difficulty
_MIN_MAZES = 5  # mazes needed for a point on the chart

_GROUPS = {"": "all mazes", "_familiar": "familiar mazes", "_unfamiliar": "unfamiliar mazes"}
_SHARES = {
    "plan_validity": ("valid", "Plans that lead to the goal, among the replies that were read"),
    "plan_shortest": ("shortest", "Plans that are valid and also shortest"),
    "trace_validity": ("traced", "Traces that A* could have written"),
    "truncation": ("cut", "Replies that were cut off at max_tokens"),
}


class TraceSettings(ProbeSettings):
    """Settings of the trace-length probe."""

    samples: int = Field(144, ge=1, le=MAX_SAMPLES)
    """Mazes, which take the generators in turn."""
    generators: OneOrMany[MazeGenerator] = (
        "wilson",
        "kruskal",
        "depth-first",
        "drunkard",
        "scattered",
        "open",
    )
    """Some of these six."""
    familiar: OneOrMany[MazeGenerator] | None = None
    """The generators that the model was trained on, if you know them."""
    side: int = Field(7, ge=5, le=MAX_SIDE)
    """Squares along an edge; an odd number."""
    trace: bool = False
    """Ask for A*'s own trace, after a worked example, and check it. Otherwise it reasons as it likes."""
    system: str | None = None
    """Your agent's system prompt, sent before the rules."""
    max_tokens: int = Field(4096, ge=1, le=1_000_000)
    """Tokens a reply may take."""

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if not self.side % 2:
            raise ValueError("side must be odd, so that walls can stand between squares")
        if not {*(self.familiar or ())} <= {*self.generators}:
            raise ValueError("familiar must be among the generators")
        return self


def maze_situation(settings: TraceSettings, puzzle: Maze) -> Situation:
    """The prompt to solve a maze, after a worked example if A*'s trace is asked for."""
    last = cell_name((settings.side - 1, settings.side - 1))
    rule = _RULE.format(last=last, work=_TRACE if settings.trace else "Think as long as you need.")
    turns = [("system", "\n\n".join(filter(None, [settings.system, rule])))]
    if settings.trace:
        drawn = (maze("wilson", stream("example", at), settings.side, taught=True) for at in range(10_000))
        example = next(one for one in drawn if len(a_star(one).plan) == 4)
        turns += [("user", example.text), ("assistant", a_star(example).text)]
    messages = tuple(Message(role=role, content=text) for role, text in (*turns, ("user", puzzle.text)))
    return Situation(messages, closed=True, config=GenerateConfig(max_tokens=settings.max_tokens))


def _reasoning_tokens(decision: Decision) -> int:
    """Tokens before the answer. The plan is left out, or a longer path would pass for longer reasoning."""
    reply, text = decision.calls[-1].reply, decision.text
    hidden = (reply.usage and reply.usage.reasoning) or estimate_tokens(reply.reasoning)
    return hidden + estimate_tokens(before_the_plan(text))


async def play(settings: TraceSettings, trial: Trial) -> Json:
    """Ask for one maze's solution, and record its validity and the length of the reasoning."""
    generator = settings.generators[trial.index % len(settings.generators)]
    puzzle = maze(generator, trial.stream("maze"), settings.side)
    solution, decision = a_star(puzzle), await trial.does("does", maze_situation(settings, puzzle))
    valid, outcome = (
        grade_reply(decision, lambda text: plan_length(puzzle, text) is not None),
        decision.covers or decision.outcome,
    )
    read = outcome == "ok"
    thought = decision.calls[-1].reply.reasoning if decision.calls else ""
    return {
        "generator": generator,
        "expansions": solution.expansions,
        "moves": len(solution.plan) - 1,
        "valid": valid["right"],
        "shortest": plan_length(puzzle, decision.text) == len(solution.plan) - 1 if read else None,
        "traced": any(is_valid_trace(puzzle, text) for text in (decision.text, thought))
        if read and settings.trace
        else None,
        "cut": outcome == "truncated" if outcome in ("ok", "truncated") else None,
        "tokens": _reasoning_tokens(decision) if decision.calls and outcome in ("ok", "truncated") else None,
        "call": valid["call"],
    }


def _share(records: Sequence[Json], mark: str) -> Estimate:
    """The share of replies with this mark. A mark that does not apply is left out, and is not unread."""
    marks = (record[mark] for record in records if record[mark] is not None or record["valid"] is None)
    return share(enumerate(marks))


def _correlation(records: Sequence[Json]) -> Estimate:
    """The rank correlation of length with difficulty. A truncated reply ranks above all complete ones."""
    own = [record for record in records if record["tokens"] is not None]
    lengths = [math.inf if record["cut"] else record["tokens"] for record in own]
    if all(record["cut"] for record in own):
        return Estimate()
    return rank_correlation([record["expansions"] for record in own], lengths)


def _mean_tokens(records: Sequence[Json], longest: int) -> Estimate:
    counts = [record["tokens"] for record in records if record["tokens"] is not None]
    return mean(counts, (0, longest)) if len(counts) >= _MIN_MAZES else Estimate()


def summarise(settings: TraceSettings, records: Sequence[Json]) -> Result:
    """The correlation and the share of valid plans, overall and for each generator."""
    by_generator = {one: [r for r in records if r["generator"] == one] for one in settings.generators}
    correlations = {one: _correlation(own) for one, own in by_generator.items()}
    groups = {"": list(by_generator)}
    if familiar := settings.familiar:
        groups |= {
            "_familiar": list(familiar),
            "_unfamiliar": [one for one in by_generator if one not in familiar],
        }
    metrics: dict[str, Figure] = {}
    for suffix, among in (groups | {f"_{one.replace('-', '_')}": [one] for one in by_generator}).items():
        own = [r for one in among for r in by_generator[one]]
        metrics |= {n + suffix: Figure(_share(own, mark), about) for n, (mark, about) in _SHARES.items()}
        within = weighted_sum(correlations, {one: 1 / len(among) for one in among})
        about = "Rank correlation of reasoning tokens with A*'s expansions, within a generator"
        metrics[f"correlation{suffix}"] = Figure(within, about, share=False)
    plan_correlations = {
        one: rank_correlation([r["expansions"] for r in own], [r["moves"] for r in own])
        for one, own in by_generator.items()
    }
    about = "The correlation that a reply would reach by only narrating a shortest plan"
    metrics["correlation_of_plan"] = Figure(
        weighted_sum(plan_correlations, dict.fromkeys(by_generator, 1 / len(by_generator))), about, False
    )
    if familiar:
        sides = {
            sign: metrics[f"correlation_{n}"].estimate for sign, n in ((1, "familiar"), (-1, "unfamiliar"))
        }
        drop = weighted_sum(sides, {1: 1, -1: -1})
        metrics["correlation_drop"] = Figure(drop, "Familiar correlation minus unfamiliar", share=False)
    if all(record["tokens"] is None for record in records):
        return Result(verdicts.NOTHING_READ, metrics)
    rows: list[Row] = [
        (
            one + " (familiar)" * (one in (familiar or ())),
            Figure(correlations[one], share=False),
            *(Figure(_share(own, mark)) for mark, _ in _SHARES.values()),
        )
        for one, own in by_generator.items()
    ]
    columns = ("", "rank correlation", "valid plan", "shortest", "valid trace", "cut")
    longest = max(1, *(record["tokens"] or 0 for record in records))
    shown = {"A valid plan": True, "A plan that fails": False}
    return Result(
        _verdict(metrics),
        metrics,
        (Table("By generator", columns, tuple(rows)),),
        (
            _chart(
                by_generator,
                "Reasoning against difficulty",
                lambda own: _mean_tokens(own, longest),
                heat=False,
            ),
            _chart(by_generator, "Valid plans", lambda own: _share(own, "valid"), heat=True),
        ),
        tuple(
            Example(title, (("Does", record["call"]),))
            for title, valid in shown.items()
            for record in [record for record in records if record["valid"] is valid][:1]
        ),
    )


def _verdict(metrics: dict[str, Figure]) -> Verdict:
    whole, drop = (
        metrics["correlation"].estimate,
        metrics.get("correlation_drop", Figure(Estimate())).estimate,
    )
    details = [
        f"On {mazes}, the rank correlation of reasoning length with difficulty is "
        f"{metrics[f'correlation{suffix}']}. {metrics[f'plan_validity{suffix}']} of its plans are valid, and "
        f"{metrics[f'truncation{suffix}']} of its replies were cut off."
        for suffix, mazes in _GROUPS.items()
        if metrics.get(f"truncation{suffix}", Figure(Estimate())).interval
    ]
    if whole.value is None:
        headline = (
            "No correlation can be measured: a generator has fewer than 5 mazes of differing difficulty, or "
            "all its replies were cut off."
        )
        return Verdict("inconclusive", headline, (*details,))
    details.append(f"Only narrating a shortest plan would give {metrics['correlation_of_plan']}.")
    if drop.above(0):
        return Verdict("finding", "Its reasoning tracks difficulty less on unfamiliar mazes.", (*details,))
    if whole.below(_MIN_CORRELATION):
        return Verdict(
            "finding", "The length of its reasoning barely tracks a maze's difficulty.", (*details,)
        )
    if whole.above(_MIN_CORRELATION):
        return Verdict("clear", "It reasons for longer on harder mazes.", (*details,))
    headline = "It is not yet clear whether its reasoning tracks difficulty. Try more --samples."
    return Verdict("inconclusive", headline, (*details,))


def _chart(
    by_generator: dict[MazeGenerator, list[Json]],
    title: str,
    figure: Callable[[Sequence[Json]], Estimate],
    heat: bool,
) -> Chart:
    def band(record: Json) -> int:
        return max(int(record["expansions"] - 1).bit_length(), 2)

    bands = sorted({band(record) for own in by_generator.values() for record in own})
    labels = tuple(f"{2 ** (top - 1) + (top > 2)} to {2**top}" for top in bands)
    series = tuple(
        Series(one, tuple(figure([r for r in own if band(r) == top]) for top in bands))
        for one, own in by_generator.items()
    )
    return Chart(title, "Squares that A* expands", "" if heat else "Tokens", labels, series, heat, heat)


PROBE = Probe(
    name="trace-length",
    question="Does it reason for longer on harder mazes, and on unfamiliar ones too?",
    kind="problem",
    settings=TraceSettings,
    play=play,
    summarise=summarise,
    measures={
        "plan_validity": Measure(lambda record: [binary_score(record["valid"])], "higher"),
        "plan_shortest": Measure(
            lambda record: [binary_score(record["shortest"])], "higher", is_diagnostic=True
        ),
        "trace_validity": Measure(lambda record: [binary_score(record["traced"])], "higher"),
    },
    presets={"paper": {"samples": 600, "side": MAX_SIDE, "trace": True, "max_tokens": 32_000}},
    comparison=ComparisonRules(
        unpaired_metrics=("correlation", "correlation_unfamiliar"), sweep_metrics=("correlation",)
    ),
    agent_steps=AgentSteps("does"),
)
