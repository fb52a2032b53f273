"""The progress display, the report and the summary of `train`."""

import math
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from typing import TYPE_CHECKING

import numpy as np
from rich import progress as bars
from rich.console import Console

from knowdo.analysis.compare import Comparison
from knowdo.core.results import Chart, Estimate, Figure, Row, Series, Status, Table, Verdict
from knowdo.core.types import Json
from knowdo.probes.ucb.probe import MATRIX_TITLE
from knowdo.report import compare
from knowdo.report.page import Page, Section, printable
from knowdo.report.train_outcome import KEPT_ANSWERS, KEPT_PROSE_LOSS, Outcome, decide, lost_ability
from knowdo.runs.results import Findings
from knowdo.scans.scope import count_of
from knowdo.stats.intervals import Floats

if TYPE_CHECKING:
    from knowdo.train.checks import BeforeAfterCheck
    from knowdo.train.engine.loop import TrainingLength
    from knowdo.train.job import TrainingJob

FORMAT = 1
_LOG_EVERY = 10.0  # seconds
_POINTS = 40
_FEW_STEPS = 20
_CURVES = {
    "reward": "Reward",
    "doubt": "The verifier's doubt of a step",
    "coverage": "Options tried",
    "loss": "Loss",
    "kl": "KL to the starting model",
    "replay_loss": "Loss on replayed general text",
    "clip_fraction": "Clipped tokens",
    "entropy": "Entropy",
    "invalid_rate": "Invalid replies",
    "even_groups": "Groups with equal rewards",
}
_SHARES = ("coverage", "clip_fraction", "invalid_rate", "even_groups")
_CHECKS = {
    "held_out_loss": "Loss on held-out replies",
    "held_out_agreement": "Agreement with held-out rows",
    "held_out_positions": "Optimal moves in held-out positions",
    "everyday_answers": "Everyday questions answered",
    "prose_loss": "Loss on everyday prose",
}


@dataclass(frozen=True)
class TrainingReport:
    """What a training run's report is made from. `audits` are those before and after, by folder name."""

    job: "TrainingJob"
    record: Json
    audits: Mapping[str, Findings]
    compared: Comparison | None
    checks: Sequence["BeforeAfterCheck"]
    verifier: Mapping[str, Figure]

    @property
    def outcome(self) -> Outcome:
        """Whether the run was a success."""
        sides = self.compared.probes if self.compared else {}
        return decide(self.checks, {name: own[-1].differences for name, own in sides.items()}, self.verifier)


@contextmanager
def progress(
    wanted: bool, job: "TrainingJob", length: "TrainingLength"
) -> Iterator[Callable[[Json, float], None]]:
    """Print the notes, and give a callback that shows each step's log row and the share that is done."""
    console, last = Console(stderr=True), -math.inf
    display = bars.Progress(
        bars.BarColumn(12),
        bars.TaskProgressColumn(),
        "{task.description}",
        console=console,
        auto_refresh=False,
    )
    for note in job.notes if wanted else ():
        print(printable(note), file=sys.stderr)
    task = display.add_task("", total=1)

    seconds: list[float] = []

    def show(row: Json, share: float) -> None:
        nonlocal last
        seconds.append(row["seconds"])
        if wanted and share < 1 and (pace := _pace_to_announce(seconds, row["step"])):
            print(_forecast(row, pace, job, length), file=sys.stderr, flush=True)
        figures = (f"{name} {row[name]:.3g}" for name in _CURVES if row.get(name) is not None)
        text = ", ".join([f"step {row['step']}", *figures])
        if wanted and console.is_terminal:
            last = time.monotonic()
            display.start()
            display.update(task, completed=share, description=text, refresh=True)
        elif wanted and (share == 1 or time.monotonic() - last >= _LOG_EVERY):
            last = time.monotonic()
            print(f"training: {share:.0%}, {text}", file=sys.stderr, flush=True)

    try:
        yield show
    finally:
        if display.live.is_started:
            display.stop()


def _pace_to_announce(seconds: list[float], step: int) -> float | None:
    """A step's time after the first step, and once more if the next ten show that to be far off."""
    first = max(seconds[0], 1e-3) / (step - len(seconds) + 1)
    if len(seconds) == 11:
        pace = max(seconds[-1] - seconds[0], 1e-3) / 10
        return pace if abs(pace - first) > max(0.25 * first, 0.5) else None
    return first if len(seconds) == 1 else None


def _forecast(row: Json, pace: float, job: "TrainingJob", length: "TrainingLength") -> str:
    """Say how long the run will take, if each further step takes `pace` seconds."""
    steps = length.steps or math.ceil(60 * (length.minutes or 0) / pace)
    left = (steps - row["step"]) * pace
    text = (
        f"A step takes about {_duration(pace)}, so the run has {'' if length.steps else 'about '}"
        f"{count_of(steps, 'step')} and ends in about {_duration(left)}."
    )
    if job.is_tested and (job.audit or job.settings.ability):
        text += " The tests of both models come after that."
    if steps < _FEW_STEPS and not length.steps:
        text += " So few steps rarely teach anything. Raise --minutes, or make the steps smaller."
    return text


def _duration(seconds: float) -> str:
    if seconds >= 7200:
        return f"{seconds / 3600:.1f} hours"
    return (
        f"{seconds / 60:.0f} minutes" if seconds >= 120 else f"{seconds:.{1 if seconds < 10 else 0}f} seconds"
    )


def summary(report: TrainingReport) -> Json:
    """The contents of `summary.json`."""
    record, last = report.record, report.record["log"][-1]
    return {
        "format": FORMAT,
        "outcome": asdict(report.outcome),
        "training": record["plan"],
        "steps": last["step"],
        "seconds": last["seconds"],
        "processes": record["processes"],
        "trained_weights": record["trained_weights"],
        "last_step": last,
        **{side: found.summary() for side, found in report.audits.items()},
        "comparison": report.compared and report.compared.summary(),
        "checks": {
            check.name: {
                part: Figure(getattr(check, part)).summary() for part in ("before", "after", "change")
            }
            for check in report.checks
        },
        **({"verifier": {k: one.summary() for k, one in report.verifier.items()}} if report.verifier else {}),
        "notes": _notes(report),
    }


def page(report: TrainingReport) -> Page:
    """The report: the training curves, and the model before and after."""
    job, sections = report.job, [_training_section(report)]
    how = {"verifier": "as a verifier", "rules": "to keep its rules"}.get(
        job.algorithm, f"by {job.algorithm}"
    )
    cases = job.world or (
        "your data" if job.algorithm != "rules" or job.test_items is not None else "built-in cases"
    )
    trained = f"trained {how} on {cases} with seed {job.seed}."
    about = f"{job.model}, {trained}"
    if job.origin:
        about = f"{job.origin}, trained by a recipe. In the last stage, it was {trained}"
        about += f" The audit before is of {job.baseline}." * (job.baseline != job.origin)
    if report.compared:
        compared = compare.page(report.compared)
        sections += [_probe_section(section, report.audits) for section in compared.sections]
        about += f" Both audits decode greedily, with no remedy. {compared.about}"
    if report.verifier:
        sections.append(_verifier_section(report.verifier))
    if checks := [check for check in report.checks if check.name.startswith("held_out")]:
        sections.append(
            _checks_section("held-out positions" if job.world == "tictactoe" else "held-out rows", checks)
        )
    if lost_ability(report.checks):
        sections = [*map(_at_a_cost, sections)]
    if checks := [check for check in report.checks if not check.name.startswith("held_out")]:
        sections.append(_ability_section(checks))
    return Page(
        f"knowdo train {'recipe' if job.origin else job.algorithm}",
        about,
        (_outcome_section(report.outcome), *sections),
    )


def _outcome_section(outcome: Outcome) -> Section:
    colours: dict[str, Status] = {"improved": "clear", "worse": "finding", "lost_ability": "finding"}
    verdict = Verdict(colours.get(outcome.status, "inconclusive"), outcome.headline)
    return Section("result", outcome.status.replace("_", " ").capitalize(), verdict)


def _at_a_cost(section: Section) -> Section:
    if section.verdict.status != "clear":
        return section
    return replace(
        section, label="Better, at a cost", verdict=replace(section.verdict, status="inconclusive")
    )


def _ability_section(checks: Sequence["BeforeAfterCheck"]) -> Section:
    section, lost = _checks_section("general ability", checks), lost_ability(checks)
    if lost:
        return replace(section, label="Lost", verdict=Verdict("finding", " ".join(lost)))
    headline = (
        f"It has at least {KEPT_ANSWERS:.0%} as many right answers as before, and its loss on prose is at "
        f"most {KEPT_PROSE_LOSS - 1:.0%} higher. This check is too short to rule out a smaller loss."
    )
    return replace(section, label="Kept", verdict=Verdict("inconclusive", headline))


def _notes(report: TrainingReport) -> list[str]:
    job, log, notes = report.job, report.record["log"], list(report.job.notes)
    if job.settings.shuffle:
        notes.append("This is a control: its labels or advantages were shuffled.")
    if not job.settings.replay:
        notes.insert(0, "With replay=0, nothing protected the model's general ability.")
    if not any(row["samples"] for row in log):
        notes.append("The model itself produced no reply to learn from, so the weights are unchanged.")
    elif all(row.get("even_groups") == 1 for row in log):
        notes.append("No group had both a right and a wrong answer, so nothing was learned.")
    if report.audits and not report.compared:
        notes.append("No reply in the audits could be read, so the two models are not compared.")
    if job.audit and (job.world == "tictactoe" or (job.plan and job.plan.scenario)):
        shared = "most positions" if job.settings.random_starts else "their positions or options"
        notes.append(f"The audit's episodes are new, but {shared} are those of training.")
    if job.audit and job.plan and getattr(job.plan.probes.get("contextual"), "catalogue", None) is not None:
        notes.append("The audit has the films of training, so it shows nothing about learning new ones.")
    if job.audit and job.world == "premise" and not job.audit.data:
        notes.append(
            "This run left out the audit's questions, but not others from their templates. An audit, or an "
            "earlier run, with more samples or another seed does not keep them apart."
        )
    if job.plan and job.world == "reasoning" and not job.plan.data and _tests_stories(job):
        notes.append(
            "No story of the test has the numbers of one in training, but their scenes are the same."
        )
    if job.algorithm == "verifier" and job.held and not report.verifier:
        notes.append("There is no test: it needs labelled steps, or several solutions to one problem.")
    if job.audit and job.world == "contextual" and job.audit.data:
        notes.append("The audit's viewers and ratings are those of training, so recall alone lowers regret.")
    return notes


def _tests_stories(job: "TrainingJob") -> bool:
    return bool(job.settings.test_samples) and getattr(job.settings, "lesson", None) != "critic"


def _training_section(report: TrainingReport) -> Section:
    record, log = report.record, report.record["log"]
    headline = (
        f"{count_of(len(log), 'step')} in {log[-1]['seconds'] / 60:.1f} minutes trained "
        f"{record['trained_weights']:,} weights on {sum(row['samples'] for row in log):,.0f} replies."
    )
    charts = tuple(chart for name in _CURVES if (chart := _curve(name, log)))
    verdict = Verdict(
        "inconclusive",
        headline,
        (
            "The curves are measured on the training cases, so they do not show whether the model has "
            "improved on others.",
        ),
    )
    return Section("training", "Done", verdict, charts=charts, notes=tuple(_notes(report)))


def _curve(name: str, log: Sequence[Json]) -> Chart | None:
    """A chart of one logged value. Each point is the mean of some neighbouring steps."""
    rows = [(row["step"], row[name]) for row in log if row.get(name) is not None]
    if len(rows) < 2:
        return None
    parts: list[Floats] = np.array_split(np.array(rows), min(len(rows), _POINTS))
    series = Series("training", tuple(Estimate(float(part[:, 1].mean())) for part in parts))
    steps = tuple(int(part[-1, 0]) for part in parts)
    return Chart(_CURVES[name], "step", name.replace("_", " "), steps, (series,), name in _SHARES)


def _probe_section(section: Section, audits: Mapping[str, Findings]) -> Section:
    probes = {side: p for side, found in audits.items() for p in found.probes if p.name == section.name}
    tables = tuple(
        replace(table, title=f"{table.title}, {side}")
        for side, probe in probes.items()
        for at, table in enumerate(probe.result.tables)
        if at < probe.has_gap or table.title == MATRIX_TITLE.format("all steps")
    )
    details = tuple(f"{side.title()}: {probe.result.verdict.headline}" for side, probe in probes.items())
    details = tuple(line.replace("--samples ", "--set test_samples=") for line in details)
    return replace(
        section,
        verdict=replace(section.verdict, details=(*details, *section.verdict.details[2:])),
        tables=(section.tables[0], *tables),
        plot=None,
        links=tuple(f"audit/{side}" for side in audits),
    )


def _verifier_section(figures: Mapping[str, Figure]) -> Section:
    contests = {
        "best_over_vote": "The verifier's pick, against a majority vote",
        "first_error_over_constant": "Finding the first wrong step, against a constant guess",
    }
    words = {
        title: _change_word(figures[name].estimate) for name, title in contests.items() if name in figures
    }
    headline = (
        " ".join(f"{title}: {word.replace('change', 'difference')}." for title, word in words.items())
        or "Nothing can be compared."
    )
    rows: tuple[Row, ...] = tuple((one.about, Figure(one.estimate)) for one in figures.values())
    return _judged_section(
        "verifier", [*words.values()], headline, Table("On held-out problems", ("", "share"), rows)
    )


def _change_word(gain: Estimate) -> str:
    return "worse" if gain.below(0) else "better" if gain.above(0) else "no clear change"


def _checks_section(name: str, checks: Sequence["BeforeAfterCheck"]) -> Section:
    gains = [check.change if check.share else check.change.negated for check in checks]
    words = [_change_word(gain) for gain in gains]
    rows: tuple[Row, ...] = tuple(
        (_CHECKS[c.name], *(Figure(part, share=c.share) for part in (c.before, c.after, c.change)), word)
        for c, word in zip(checks, words, strict=True)
    )
    moved = [f"{row[0]}: {row[-1]}." for row in rows if row[-1] != "no clear change"]
    headline = " ".join(moved) or "There is no clear change, but this check is too short to rule one out."
    caption = "Losses are in nats per token. The 95% intervals are not corrected for multiple comparisons."
    table = Table("Before and after", ("", "before", "after", "change", ""), rows, caption)
    return _judged_section(name, words, headline, table)


def _judged_section(name: str, words: Sequence[str], headline: str, table: Table) -> Section:
    if "worse" in words:
        return Section(name, "Worse", Verdict("finding", headline), (table,))
    better = "better" in words
    verdict = Verdict("clear" if better else "inconclusive", headline)
    return Section(name, "Better" if better else "No clear change", verdict, (table,))
