"""`knowdo fix`: searching for remedies that help, and writing the report and `guard.toml`."""

import tomllib
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from knowdo.analysis.compare import Prices, parse_prices
from knowdo.analysis.fix.guard_config import BUILTIN_COPY, guard_file, needs_builtin_rules, serve_command
from knowdo.analysis.fix.halving import SearchContext, samples_of
from knowdo.analysis.fix.outcome import FixResult
from knowdo.analysis.fix.search import search
from knowdo.analysis.fix.tasks import DEFAULT_PROBES, SearchTask, estimate, plan_tasks, split_budget
from knowdo.api.audit import Arguments, AuditJob, Remedies, make_job, read_arguments
from knowdo.api.results import CommandResult, Run, StrPath, output_folder, with_resume_hint
from knowdo.core.concurrency import wait_for
from knowdo.core.errors import InputError, Stopped
from knowdo.core.types import Json
from knowdo.data import permissions
from knowdo.models.registry import ModelArgument, model_inputs
from knowdo.models.secrets import redact
from knowdo.probes.registry import PROBES
from knowdo.report import files, ownership
from knowdo.report import fix as fix_report
from knowdo.report.page import Page
from knowdo.report.terminal import progress_display
from knowdo.rules.builtin import BUILTIN_RULES
from knowdo.runs.cached_model import Budget
from knowdo.runs.options import encode_layer, parse_remedy
from knowdo.runs.probe_selection import can_grade


@permissions.scope()
def fix(
    model: ModelArgument = None,
    *,
    probes: str | Sequence[str] | None = None,
    remedies: Remedies | None = None,
    scenario: StrPath | None = None,
    data: StrPath | Sequence[StrPath] | None = None,
    rules: StrPath | None = None,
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
        rules=rules,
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
    return run_fix(plan_fix(arguments, own, prices), progress).run


@dataclass(frozen=True)
class FixJob:
    """A fix that is ready to run: the audit of the bare agent, and a search for each of its probes."""

    audit: AuditJob
    tasks: Sequence[SearchTask]
    prices: Prices


def plan_fix(arguments: Arguments, own: float, price_texts: str | Sequence[str] | None) -> FixJob:
    """Plan a search for each probe. `own` is the least share of decisions that must stay the model's."""
    options = arguments.options
    if key := next((name for name in ("sweep", "until", "baseline", "ray") if getattr(options, name)), None):
        raise InputError(f"{arguments.config} has the key {key}, which only audit can use. Remove it.")
    remedies = [parse_remedy(remedy) for remedy in options.remedies]
    if not (options.probes or options.scenario or options.data or options.rules):
        inputs = model_inputs(options.model_named)
        defaults = [
            n for n in DEFAULT_PROBES if PROBES[n].required_input in inputs and can_grade(PROBES[n], options)
        ]
        options = options.model_copy(update={"probes": defaults or ["tictactoe"]})
    audit = make_job(options, arguments.functions, apply_remedies=False)
    models = {audit.plan.agent.model, *(one.values["model"] for one in remedies if one.values.get("model"))}
    return FixJob(audit, plan_tasks(audit.plan, options, remedies, own), parse_prices(price_texts, models))


def estimate_fix(job: FixJob) -> Json:
    """The calls that the fix would take, estimated without calling a model."""
    return wait_for(estimate(job.tasks, job.audit.pool, job.audit.options.max_calls))


def run_fix(job: FixJob, progress: bool) -> CommandResult[Page]:
    """Run or resume the searches, and write the reports and `guard.toml`."""
    options, plan, pool = job.audit.options, job.audit.plan, job.audit.pool
    task_budgets = wait_for(split_budget(job.tasks, pool, options.max_calls))
    folder = output_folder("fix", options.out, plan.agent.model, "fix-")
    first = job.tasks[0]
    request = {  # stored with the search, which is resumed only if these are unchanged
        "--probe": [task.probe for task in job.tasks],
        "--with": [
            {"name": one.name, **encode_layer(one.layer()), **one.model_values} for one in first.named
        ],
        "--own": first.least_own,
        "--samples": [samples_of(task.confirm) for task in job.tasks],
        "--max-calls": options.max_calls,
    }

    async def search_all(context: SearchContext) -> FixResult:
        targets = {
            task.probe: await search(task, task_budget, context)
            for task, task_budget in zip(job.tasks, task_budgets, strict=True)
        }
        return FixResult(plan.agent.model, targets, job.prices)

    try:
        with progress_display(progress) as display:
            budget = Budget(options.max_calls, options.max_tokens_total)
            found = wait_for(pool.closing(search_all(SearchContext(folder, pool, budget, display, request))))
    except (Stopped, KeyboardInterrupt) as error:
        raise with_resume_hint(error, folder) from None
    for target in found.targets.values():
        for path, findings in target.reports.items():
            files.write(findings, folder / path)
    page, summary = fix_report.page(found), found.summary()
    files.write_page(page, summary, folder)
    if needs_builtin_rules(found, plan) and ownership.is_free(folder / BUILTIN_COPY, ownership.is_sealed):
        files.write_text(folder / BUILTIN_COPY, ownership.sealed(BUILTIN_RULES.read_text(encoding="utf-8")))
    _write_guard(folder / "guard.toml", redact(guard_file(found, options, plan, folder)))
    return CommandResult(Run(folder, summary), page)


def command_to_serve(job: FixJob, run: Run) -> str:
    """The command that serves the result of a fix for rules, or "" if there is nothing to serve."""
    found = run.summary["probes"].get("rules")
    has_work = found and (run.summary["remedies"] or found["enforces"])
    return serve_command(job.audit.plan, run.path / "guard.toml") if has_work else ""


def _write_guard(path: Path, text: str) -> None:
    if ownership.is_free(path, ownership.is_sealed):
        files.write_text(path, ownership.sealed(text))
    elif not ownership.is_free(path, lambda old: _is_same_but_for_seed(old, text)):
        raise InputError(f"{path} was edited, so it is kept. To get a new one, move it and run again.")


def _is_same_but_for_seed(old: bytes, new: str) -> bool:
    """Whether a file has the new one's values but no `seed`, as the first release wrote it."""
    values = {key: value for key, value in tomllib.loads(new).items() if key != "seed"}
    with suppress(ValueError, RecursionError):
        return tomllib.loads(old.decode()) == values
    return False
