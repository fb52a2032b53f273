"""Tracing a model's answers to a corpus, and rebuilding the report."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from knowdo.api.jobs import resumable
from knowdo.api.results import folder_of
from knowdo.core.errors import InputError, unknown_name
from knowdo.core.extras import require
from knowdo.core.settings import validated
from knowdo.data.files import Source, expanded
from knowdo.data.items.corpus import CORPUS_ROLES, QUERY_ROLES, read_queries
from knowdo.data.items.sheets import Notes
from knowdo.models.registry import model_name
from knowdo.report import files, influence
from knowdo.report.terminal import progress_display
from knowdo.runs.folders import checked_for, fresh_folder
from knowdo.runs.store import INFLUENCE
from knowdo.train.influence.patterns import Influence, patterns
from knowdo.train.influence.store import InfluenceSettings, opened


def execute(
    model: str,
    corpus: Sequence[Path],
    queries: Path,
    columns: Mapping[str, str],
    settings: Mapping[str, Any],
    seed: int,
    out: Path | None,
) -> tuple[Influence, Path]:
    if not model_name(model).startswith("hf:"):
        raise InputError(f"Influence needs a model's weights, as hf:NAME_OR_FOLDER, and not {model}.")
    chosen, notes = validated(InfluenceSettings, settings, "Setting of influence"), Notes()
    if stray := sorted(columns.keys() - {*CORPUS_ROLES, *QUERY_ROLES}):
        raise unknown_name("role", stray[0], (*CORPUS_ROLES, *QUERY_ROLES))
    own, theirs = (
        {r: name for r, name in columns.items() if r in roles} for roles in (QUERY_ROLES, CORPUS_ROLES)
    )
    asked = read_queries(Source((expanded(queries),), own), notes)
    require("local", "Influence")
    from knowdo.train.influence.tracing import InfluenceJob, trace

    folder = checked_for("influence", expanded(out)) if out else fresh_folder(model, "influence-")
    try:
        with progress_display(True) as display:
            trace(
                InfluenceJob(model, Source(tuple(map(expanded, corpus)), theirs), asked, chosen, seed, notes),
                folder,
                display,
            )
    except KeyboardInterrupt as error:
        raise resumable(error, folder) from None
    finally:
        if not out and not any(folder.iterdir()):
            folder.rmdir()
    return _written(folder)


def rebuild(run: Path) -> tuple[Influence, Path] | None:
    """None if the folder holds no influence scores."""
    return _written(folder) if ((folder := folder_of(run)) / INFLUENCE).is_file() else None


def _written(folder: Path) -> tuple[Influence, Path]:
    with opened(folder) as store:
        if not store.done:
            raise InputError(f"{folder} has no scores yet. Run its command again.")
        found = patterns(store)
    files.write_page(influence.page(found), found.summary(), folder)
    return found, folder
