"""`knowdo.audit`."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from knowdo.api import sweeps
from knowdo.api.jobs import Remedies, execute, make_job, read_arguments
from knowdo.api.results import Run, StrPath
from knowdo.data import permissions


@permissions.scope()
def audit(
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
    sweep: str | Mapping[str, Sequence[Any]] | None = None,
    until: str | None = None,
    ray: str | None = None,
    preset: str | None = None,
    config: StrPath | None = None,
    out: StrPath | None = None,
    max_calls: int | None = None,
    max_tokens_total: int | None = None,
    progress: bool = False,
) -> Run:
    """Audit a model, or resume the audit in `out`. The arguments mirror `knowdo audit`.

    Raises InputError for bad input, and Stopped when a budget or the provider ends the run early.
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
        sweep=sweep,
        until=until,
        ray=ray,
    )
    if arguments.options.sweep:
        swept = sweeps.execute(sweeps.prepare(arguments), progress)
        if swept.stop:
            raise swept.stop
        return Run(swept.folder, swept.sweep.summary())
    outcome = execute(make_job(arguments.options, arguments.functions), progress)
    if outcome.stop:
        raise outcome.stop
    return Run(outcome.folder, outcome.findings.summary())
