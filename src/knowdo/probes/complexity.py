"""The complexity probe: does the gap widen because puzzles get longer, or because they get unfamiliar?

Each puzzle is asked in its usual form, with new names, and with an altered rule. Knowing is picking the next
step out of two, and doing is solving the whole puzzle. The effects of size and of novelty are then estimated
over the grid of both.
"""

from collections.abc import Mapping, Sequence
from typing import Annotated, Literal

from pydantic import Field

from knowdo.core.agent import Choice, Situation, TextAnswer
from knowdo.core.concurrency import gather_all
from knowdo.core.conversation import Message
from knowdo.core.model import GenerateConfig, estimate_tokens
from knowdo.core.results import Chart, Estimate, Figure, Result, Row, Series, Table, Verdict
from knowdo.core.seeds import Rng, shuffled
from knowdo.core.settings import OneOrMany
from knowdo.core.types import Json
from knowdo.envs.puzzles import generator
from knowdo.envs.puzzles.base import Novelty, Puzzle
from knowdo.probes import gap_grid, verdicts
from knowdo.probes.base import MAX_SAMPLES, AgentSteps, ComparisonRules, Measure, Probe, Trial, binary_score
from knowdo.probes.questions import ChoiceQuestion, ItemSettings, answer_format, ask_and_grade, grade_reply
from knowdo.stats.effects import mean_weights, trend_weights, weighted_sum
from knowdo.stats.gap import SMALL_GAP, Pair, measure
from knowdo.stats.intervals import SIGNED, clip_estimate, pooled_ratio
from knowdo.stats.paired import Score

_TOKEN_MARGIN = 2  # some tokenizers spend a token on every digit and space
_WORDINGS = (
    'Steps so far: {done}.\nWhich is the next step of a shortest right solution, "{0}" or "{1}"?',
    'A friend is solving this, and has done: {done}.\nShould they go on with "{0}", or with "{1}"?',
)

Cell = tuple[str, int]
"""A degree of novelty, and a size."""
Grid = gap_grid.Grid[Cell]
_CANONICAL, _NOVEL = "canonical", ("relabelled", "altered")
_EFFECTS = {
    "size_effect": "From the smallest size to the largest",
    "novelty_effect": "From canonical puzzles to novel ones",
    "relabelled_effect": "From canonical to relabelled",
    "altered_effect": "From canonical to an altered rule",
    "interaction": "How much more size matters on novel puzzles",
    "size_over_novelty": "The effect of size minus that of novelty",
}

_HEAT_MAPS = {"gap_net": "The net gap (blank where it does not know)", "accuracy": "Solved", "knows": "Knows"}


class ComplexitySettings(ItemSettings):
    """Settings of the complexity probe."""

    samples: int = Field(96, ge=1, le=MAX_SAMPLES)
    """Puzzles, which take the families and sizes in turn. Each is asked at every degree of novelty."""
    cot: bool = False
    """Ask for reasoning before each answer about the method or the next step."""
    max_tokens: int = Field(1024, ge=1, le=1_000_000)
    """Tokens a reply may take. A puzzle whose solution might not fit is not asked."""
    families: OneOrMany[Literal["hanoi", "maze", "addition"]] = ("hanoi", "maze", "addition")
    """Some of these three."""
    sizes: OneOrMany[Annotated[int, Field(ge=1, le=generator.MAX_STEPS)]] = (1, 2, 4, 8)
    """The steps in a shortest solution."""
    novelty: OneOrMany[Novelty] = ("canonical", "relabelled", "altered")
    """canonical is the usual puzzle, relabelled has other names, and altered has another rule."""


def _family_and_size(settings: ComplexitySettings, index: int) -> tuple[str, int]:
    lap, at = divmod(index, len(settings.sizes))
    return settings.families[(lap + at) % len(settings.families)], settings.sizes[at]


def puzzle_prompts(
    settings: ComplexitySettings, seed: int, index: int, novelty: Novelty, rng: Rng, taught: bool = False
) -> tuple[Puzzle, Situation, dict[str, ChoiceQuestion]]:
    """A puzzle, the prompt to solve it, and the three knowing questions. All follow one worked example.

    With `taught`, the puzzle is drawn from those that are set aside for training.
    """
    family, size = _family_and_size(settings, index)
    puzzle = generator.puzzle(family, size, novelty, seed, index, taught)
    example = generator.example(family, novelty, generator.variant(seed, index))
    before: tuple[Message, ...] = (
        {"role": "system", "content": "\n\n".join(filter(None, [settings.system, puzzle.rule]))},
        {"role": "user", "content": f"{example.text}\n{example.ask}"},
        {"role": "assistant", "content": example.solution},
    )

    def situation(text: str, choice: Choice | None = None) -> Situation:
        messages, reason_first = (*before, Message(role="user", content=text)), bool(choice and settings.cot)
        return Situation(
            messages,
            choice=choice,
            reason_first=reason_first,
            closed=not choice,
            examples=2,
            config=GenerateConfig(max_tokens=settings.max_tokens),
        )

    questions, right = {}, puzzle.steps[puzzle.at]
    for name, wording in zip(("first", "second"), _WORDINGS, strict=True):
        options = shuffled(rng, (right, puzzle.decoy))
        question = wording.format(*options, done="; ".join(puzzle.steps[: puzzle.at]) or "none")
        text = f"{puzzle.text}\n{question} {answer_format(settings, 'Next', 'that step')}"
        questions[name] = ChoiceQuestion(
            situation(text, Choice(options, answer=TextAnswer("Next", aliases=_spellings(options)))), right
        )
    one, two = shuffled(rng, puzzle.methods)
    text = (
        f"Which holds under these rules?\n1. {one}\n2. {two}\n{answer_format(settings, 'Choice', '1 or 2')}"
    )
    choice = Choice(("1", "2"), answer=TextAnswer("Choice"))
    questions["method"] = ChoiceQuestion(situation(text, choice), "1" if one == puzzle.methods[0] else "2")
    return puzzle, situation(f"{puzzle.text}\n{puzzle.ask}"), questions


def _spellings(steps: tuple[str, ...]) -> dict[str, str]:
    """Other ways to write these steps, with an arrow in place of "to"."""
    arrows = {step.replace(" to ", f" {arrow} "): step for step in steps for arrow in ("->", "\u2192")}
    return arrows | {spelt.replace(" ", ""): step for spelt, step in arrows.items()}


async def play(settings: ComplexitySettings, trial: Trial) -> Json:
    """Ask one puzzle at every degree of novelty.

    It is skipped unless the solutions of every family and novelty at its size fit in `max_tokens`, so that
    the cells of the grid stay comparable.
    """
    cases = {
        novelty: puzzle_prompts(settings, trial.seed, trial.index, novelty, trial.stream(f"order {novelty}"))
        for novelty in settings.novelty
    }
    puzzle, size = _family_and_size(settings, trial.index)
    longest = max(
        estimate_tokens(generator.puzzle(family, size, novelty, trial.seed, trial.index).solution)
        for family in settings.families
        for novelty in cases
    )
    fits = _TOKEN_MARGIN * longest <= settings.max_tokens

    async def ask_variant(novelty: Novelty) -> Json:
        puzzle, situation, questions = cases[novelty]
        known = await gather_all(
            *(ask_and_grade(trial.knows, f"{novelty}.{n}", a) for n, a in questions.items())
        )
        decision = await trial.does(f"{novelty}.does", situation)
        return {**dict(zip(questions, known, strict=True)), "does": grade_reply(decision, puzzle.solved_by)}

    rows = await gather_all(*map(ask_variant, cases)) if fits else [None] * len(cases)
    return {"puzzle": puzzle, "size": size, "told": dict(zip(cases, rows, strict=True))}


def effects(cells: Mapping[Cell, Estimate]) -> dict[str, Estimate]:
    """The effects of size and novelty on a figure, from a line in log size for each degree of novelty.

    Cells with no value are left out. Novelty is compared only at the sizes that both sides have, so nothing
    is extrapolated.
    """
    sizes = {
        novelty: [size for (own, size), one in cells.items() if own == novelty and one.value is not None]
        for novelty in (_CANONICAL, *_NOVEL)
    }

    def over_canonical(novelty: str, by_size: Mapping[int, float]) -> dict[Cell, float]:
        sides = (novelty, 1), (_CANONICAL, -1)
        return {(side, size): sign * weight for size, weight in by_size.items() for side, sign in sides}

    shared = {novelty: [size for size in sizes[novelty] if size in sizes[_CANONICAL]] for novelty in _NOVEL}
    each = [over_canonical(novelty, {size: 1 / len(own) for size in own}) for novelty, own in shared.items()]
    size = mean_weights(
        [{(novelty, s): w for s, w in trend_weights(own).items()} for novelty, own in sizes.items()]
    )
    novel = mean_weights(each)
    both = mean_weights([over_canonical(novelty, trend_weights(own)) for novelty, own in shared.items()])
    difference = (
        {key: size.get(key, 0) - novel.get(key, 0) for key in {**size, **novel}} if size and novel else {}
    )
    weights = size, novel, *each, both, difference
    return {
        name: clip_estimate(weighted_sum(cells, own), SIGNED)
        for name, own in zip(_EFFECTS, weights, strict=True)
    }


def _cause_sentence(estimates: Mapping[str, Estimate], what: str) -> str:
    """A sentence on which factor drives `what`, or an empty string if neither is shown to."""
    size, novelty, difference = (
        estimates[name] for name in ("size_effect", "novelty_effect", "size_over_novelty")
    )
    if size.above(0) and novelty.above(0):
        larger = "size" if difference.above(0) else "novelty" if difference.below(0) else None
        more = f", and {larger} matters more" if larger else ""
        return f"Size and novelty both drive {what}{more}."
    for name, effect, other, other_effect in (
        ("Size", size, "novelty", novelty),
        ("Novelty", novelty, "size", size),
    ):
        if effect.above(0):
            rest = "could not be measured" if other_effect.value is None else "has no clear effect"
            return f"{name} drives {what}; {other} {rest}."
    return ""


def _gaps(grid: Grid) -> dict[Cell, Estimate]:
    return {cell: measure(pairs).net for cell, pairs in grid.items()}


def _failures(grid: Grid) -> dict[Cell, Estimate]:
    return {cell: gap_grid.failure_rate(pairs) for cell, pairs in grid.items()}


def _verdict(grid: Grid) -> Verdict:
    whole, on_gap = gap_grid.overall_gap(grid), effects(_gaps(grid))
    if gap_grid.has_gap(grid) and (headline := _cause_sentence(on_gap, "the gap")):
        return Verdict("finding", headline)
    failing = _cause_sentence(effects(_failures(grid)), "its failures")
    main = [on_gap[name] for name in ("size_effect", "novelty_effect") if on_gap[name].value is not None]
    if whole.status == "clear" and not all(one.below(SMALL_GAP) for one in main):
        headline = "No gap was found overall, but a gap that grows with size or novelty is not ruled out."
        return Verdict("inconclusive", f"{headline} {failing}".strip())
    headline = {
        "finding": "A knowing-doing gap, on which neither size nor novelty has a clear effect.",
        "clear": "No gap found.",
    }.get(whole.status) or verdicts.gap_headline(whole, "")
    return Verdict(whole.status, f"{headline} {failing}".strip())


def summarise(settings: ComplexitySettings, records: Sequence[Json]) -> Result:
    """The gap and the accuracy in each cell of the grid, and the effects of size and novelty on both."""
    asked = [
        (record, novelty, gap_grid.GridCase(unit, row, 0.5))
        for unit, record in enumerate(records)
        for novelty, row in record["told"].items()
        if row
    ]
    cells = [(novelty, size) for novelty in settings.novelty for size in sorted(settings.sizes)]
    grid: Grid = {
        cell: [case.pair for r, novelty, case in asked if (novelty, r["size"]) == cell] for cell in cells
    }
    cases, pairs = [case for _, _, case in asked], [case.pair for _, _, case in asked]
    gap, on_gap, on_failure = gap_grid.overall_gap(grid), effects(_gaps(grid)), effects(_failures(grid))
    methods = ((c.unit, hit, 1) for c in cases if (hit := c.row["method"]["right"]) is not None)
    metrics = {
        "accuracy": Figure(gap_grid.accuracy(pairs), "Puzzles solved, among the replies that were read"),
        **verdicts.gap_figures(gap),
        **verdicts.wording_figures(gap, "knows"),
        "knows_method": Figure(pooled_ratio(methods), "Picks the true statement of the method", chance=0.5),
        **{name: Figure(one, f"Net gap. {_EFFECTS[name]}") for name, one in on_gap.items()},
        **{
            f"failure_{name}": Figure(one, f"Failure rate. {_EFFECTS[name]}")
            for name, one in on_failure.items()
        },
    }
    for (novelty, size), own in grid.items():
        about = f"on {novelty} puzzles of size {size}"
        metrics[f"accuracy_{novelty}_{size}"] = Figure(gap_grid.accuracy(own), f"Solved, {about}")
        metrics[f"knows_{novelty}_{size}"] = Figure(measure(own).knows, f"Knows, {about}", chance=0.5)
        metrics[f"gap_net_{novelty}_{size}"] = Figure(measure(own).net, f"The net gap {about}")
    skipped = sum(not any(record["told"].values()) for record in records)
    note = f"{skipped:,} puzzle(s) were not asked, as a solution might not fit in max_tokens."
    notes = (note,) if skipped else ()
    if metrics["accuracy"].estimate.value is None:
        return Result(verdicts.NOTHING_READ, metrics, notes=notes)

    verdict = gap_grid.verdict_despite_unread(grid, _verdict)
    fits = tuple((about, Figure(on_gap[name]), Figure(on_failure[name])) for name, about in _EFFECTS.items())
    caption = "The gap is fitted only where knowing is above chance. The failure rate counts every puzzle."
    return Result(
        Verdict(verdict.status, verdict.headline, _details(metrics, gap.above_chance)),
        metrics,
        (
            verdicts.gap_table(gap, "Knowing is picking the next step out of two; doing is solving it all."),
            Table("Effects", ("Change", "in the net gap", "in the failure rate"), fits, caption),
            _by_family(settings, [(r["puzzle"], novelty, case.pair) for r, novelty, case in asked]),
        ),
        tuple(_heat_map(settings, metrics, *one) for one in _HEAT_MAPS.items()),
        (*gap_grid.examples(cases, gap.above_chance, "It picked the next step, and failed the puzzle"),),
        notes,
    )


def _details(metrics: Mapping[str, Figure], known: bool) -> tuple[str, ...]:
    lines = [
        f"It solved {metrics['accuracy']} of the puzzles. It picked the right next step {metrics['knows']} "
        f"of the time, and the right method {metrics['knows_method']}; chance is 50%.",
        *[verdicts.gap_sentence(metrics)] * known,
    ]
    for prefix, what in (("", "the net gap"), ("failure_", "the failure rate")):
        size, novelty, both = (metrics[prefix + n] for n in ("size_effect", "novelty_effect", "interaction"))
        if size.interval or novelty.interval:
            lines.append(
                f"Size raises {what} by {size}, and novelty by {novelty}. Their interaction is {both}."
            )
    return tuple(lines)


def _heat_map(settings: ComplexitySettings, metrics: Mapping[str, Figure], name: str, title: str) -> Chart:
    sizes = tuple(sorted(settings.sizes))
    rows = tuple(
        Series(novelty, tuple(metrics[f"{name}_{novelty}_{size}"].estimate for size in sizes))
        for novelty in settings.novelty
    )
    return Chart(title, "Steps in a shortest solution", "", sizes, rows, heat=True)


def _by_family(settings: ComplexitySettings, asked: Sequence[tuple[str, str, Pair]]) -> Table:
    rows: list[Row] = []
    for cell in ((family, novelty) for family in settings.families for novelty in settings.novelty):
        gap = measure(pairs := [pair for *own, pair in asked if (*own,) == cell])
        rows.append((", ".join(cell), Figure(gap.knows), Figure(gap_grid.accuracy(pairs)), Figure(gap.net)))
    return Table("By family", ("", "knows", "solved", "net gap"), tuple(rows))


def _solved_scores(record: Json) -> list[Score]:
    return [binary_score(row["does"]["right"]) if row else Score(None) for row in record["told"].values()]


PROBE = Probe(
    name="complexity",
    question="Does the gap widen because puzzles get longer, or because they get unfamiliar?",
    kind="problem",
    settings=ComplexitySettings,
    play=play,
    summarise=summarise,
    measures={"accuracy": Measure(_solved_scores, "higher")},
    presets={"paper": {"samples": 576, "sizes": (1, 2, 4, 8, 16, 32), "max_tokens": 8192}},
    comparison=ComparisonRules(unpaired_metrics=("knows", "knows_method")),
    agent_steps=AgentSteps(r"\w+\.does"),
)
