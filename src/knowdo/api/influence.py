"""`knowdo influence`: tracing a model's answers to its training documents, and writing the report."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from knowdo.api.results import CommandResult, Run, output_folder, with_resume_hint
from knowdo.core.errors import InputError, unknown_name
from knowdo.core.extras import require
from knowdo.core.settings import validated
from knowdo.data.files import Source, expand_user
from knowdo.data.items.corpus import CORPUS_ROLES, QUERY_ROLES, read_queries
from knowdo.data.items.sheets import Notes
from knowdo.models.registry import model_name
from knowdo.report import files, influence
from knowdo.report.page import Page
from knowdo.report.terminal import progress_display
from knowdo.runs.store import INFLUENCE
from knowdo.train.influence.patterns import classify_queries
from knowdo.train.influence.store import InfluenceSettings, open_scores


def run_influence(
    model: str,
    corpus: Sequence[Path],
    queries: Path,
    columns: Mapping[str, str],
    settings: Mapping[str, Any],
    seed: int,
    out: Path | None,
) -> CommandResult[Page]:
    """Score each document's influence on each query, or resume that work in `out`, and write the report."""
    if not model_name(model).startswith("hf:"):
        raise InputError(f"Influence needs a model's weights, as hf:NAME_OR_FOLDER, and not {model}.")
    checked, notes = validated(InfluenceSettings, settings, "Setting of influence"), Notes()
    if unknown := sorted(columns.keys() - {*CORPUS_ROLES, *QUERY_ROLES}):
        raise unknown_name("role", unknown[0], (*CORPUS_ROLES, *QUERY_ROLES))
    query_columns, corpus_columns = (
        {r: name for r, name in columns.items() if r in roles} for roles in (QUERY_ROLES, CORPUS_ROLES)
    )
    questions = read_queries(Source((expand_user(queries),), query_columns), notes)
    require("local", "Influence")
    from knowdo.train.influence.tracing import InfluenceJob, trace_influence

    folder = output_folder("influence", out, model, "influence-")
    try:
        with progress_display(True) as display:
            source = Source(tuple(map(expand_user, corpus)), corpus_columns)
            trace_influence(InfluenceJob(model, source, questions, checked, seed, notes), folder, display)
    except KeyboardInterrupt as error:
        raise with_resume_hint(error, folder) from None
    finally:
        if not out and not any(folder.iterdir()):
            folder.rmdir()
    return _write_report(folder)


def rebuild_influence(folder: Path) -> CommandResult[Page] | None:
    """Write the summary and report again. Returns None if the folder holds no influence scores."""
    return _write_report(folder) if (folder / INFLUENCE).is_file() else None


def _write_report(folder: Path) -> CommandResult[Page]:
    with open_scores(folder) as store:
        if not store.done:
            raise InputError(f"{folder} has no scores yet. Run its command again.")
        found = classify_queries(store)
    summary = found.summary()
    files.write_page(influence.page(found), summary, folder)
    return CommandResult(Run(folder, summary), influence.page(found, quoted=3))  # the terminal shows fewer
