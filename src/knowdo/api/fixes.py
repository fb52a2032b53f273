"""Searching for a fix."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from knowdo.analysis.compare import Prices, prices
from knowdo.analysis.fix import search as tasks
from knowdo.analysis.fix.guard_config import guard_file
from knowdo.analysis.fix.halving import SearchContext, samples_of
from knowdo.analysis.fix.outcome import Search
from knowdo.analysis.fix.search import SearchTask, search
from knowdo.api.jobs import Arguments, Job, Remedies, make_job, read_arguments, resumable
from knowdo.api.results import Run, StrPath
from knowdo.core.concurrency import wait_for
from knowdo.core.errors import InputError, Stopped
from knowdo.data import permissions
from knowdo.data.files import expanded
from knowdo.models.registry import reads
from knowdo.models.secrets import redact
from knowdo.probes.registry import PROBES
from knowdo.report import files, ownership
from knowdo.report import fix as fixing
from knowdo.report.terminal import progress_display
from knowdo.runs import options as stacks
from knowdo.runs.cached_model import Budget
from knowdo.runs.folders import checked_for, fresh_folder
from knowdo.runs.plan import gradable


@permissions.scope()
def fix(
    model: str | Callable[..., Any] | None = None,
    *,
    probes: str | Sequence[str] | None = None,
    remedies: Remedies | None = None,
    scenario: StrPath | None = None,
    data: StrPath | Sequence[StrPath] | None = None,
    columns: Mapping[str, str] | None = None,
    judge: str | Callable[..., Any] | None = None,
    base_url: str | None = None,
    samples: int | None = None,
    seed: int | None = None,
    settings: Mapping[str, Any] | None = None,
    preset: str | None = None,
    config: StrPath | None = None,
    out: StrPath | None = None,
    max_calls: int | None = None,
    max_tokens_total: int | None = None,
    own: float = 0.0,
    prices: str | Sequence[str] | None = None,
    progress: bool = False,
) -> Run:
    """Search for remedies that help, and confirm the best. The arguments mirror `knowdo fix`.

    Raises InputError for bad input, and Stopped when the provider or the token budget ends it early.
    """
    arguments = read_arguments(
        model,
        judge,
        config,
        probes=probes,
        remedies=remedies,
        scenario=scenario,
        data=data,
        columns=columns,
        base_url=base_url,
        samples=samples,
        seed=seed,
        settings=settings,
        preset=preset,
        out=out,
        max_calls=max_calls,
        max_tokens_total=max_tokens_total,
    )
    found, folder = execute(prepare(arguments, own, prices), progress)
    return Run(folder, found.summary())


@dataclass(frozen=True)
class Work:
    job: Job
    tasks: Sequence[SearchTask]
    prices: Prices


def prepare(arguments: Arguments, own: float, priced: str | Sequence[str] | None) -> Work:
    """Plan a search for each probe."""
    options = arguments.options
    if only := next((name for name in ("sweep", "until", "ray") if getattr(options, name)), None):
        raise InputError(f"{arguments.config} has the key {only}, which only audit can use. Remove it.")
    named = [stacks.spec(remedy) for remedy in options.remedies]
    if not (options.probes or options.scenario or options.data):
        playable = [
            PROBES[name] for name in tasks.DEFAULT_PROBES if PROBES[name].needs in reads(options.model_named)
        ]
        usual = [probe.name for probe in playable if gradable(probe, options)]
        options = options.model_copy(update={"probes": usual or ["tictactoe"]})
    job = make_job(options, arguments.functions, stacked=False)
    models = {job.plan.agent.model, *(one.values["model"] for one in named if one.values.get("model"))}
    return Work(job, tasks.tasks(job.plan, options, named, own), prices(priced, models))


def dry_run(work: Work) -> dict[str, Any]:
    return wait_for(tasks.estimate(work.tasks, work.job.pool, work.job.options.max_calls))


def execute(work: Work, progress: bool) -> tuple[Search, Path]:
    options, plan, cast = work.job.options, work.job.plan, work.job.pool
    purses = wait_for(tasks.split_budget(work.tasks, cast, options.max_calls))
    folder = (
        checked_for("fix", expanded(options.out)) if options.out else fresh_folder(plan.agent.model, "fix-")
    )
    first = work.tasks[0]
    request = {
        "--probe": [task.probe for task in work.tasks],
        "--with": [
            {"name": one.name, **stacks.stored(one.layer()), **one.model_values} for one in first.named
        ],
        "--own": first.least_own,
        "--samples": [samples_of(task.confirm) for task in work.tasks],
        "--max-calls": options.max_calls,
    }

    async def searches(grounds: SearchContext) -> Search:
        targets = {
            task.probe: await search(task, purse, grounds)
            for task, purse in zip(work.tasks, purses, strict=True)
        }
        return Search(plan.agent.model, targets, work.prices)

    try:
        with progress_display(progress) as display:
            budget = Budget(options.max_calls, options.max_tokens_total)
            found = wait_for(cast.closing(searches(SearchContext(folder, cast, budget, display, request))))
    except (Stopped, KeyboardInterrupt) as error:
        raise resumable(error, folder) from None
    for target in found.targets.values():
        for path, findings in target.reports.items():
            files.write(findings, folder / path)
    files.write_page(fixing.page(found), found.summary(), folder)
    _write_guard(folder / "guard.toml", redact(guard_file(found, options, plan, folder)))
    return found, folder


def _write_guard(path: Path, text: str) -> None:
    if not ownership.is_free(path, lambda old: ownership.is_sealed(old) or old == text.encode()):
        raise InputError(f"{path} was edited, so it is kept. To have it written anew, move it and run again.")
    files.write_text(path, ownership.sealed(text))
