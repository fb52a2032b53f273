"""Checking what a scan is asked, before any log is read."""

import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any

from knowdo.core.errors import InputError
from knowdo.core.settings import validated
from knowdo.core.token_limit import token_limit
from knowdo.files.paths import expanded
from knowdo.models.gate import read_gate
from knowdo.models.registry import KINDS, has_server, is_object, model_name, reads
from knowdo.report import export as exporting
from knowdo.runs.cast import JUDGE, WORKERS, Cast, Named
from knowdo.runs.cluster.pool import cast_for
from knowdo.runs.folders import checked_for
from knowdo.scans import scanner
from knowdo.scans.choices import roles
from knowdo.scans.logs.sources import is_export, sources

JUDGE_CALLS = 200
_MOST_CALLS = 100_000


@dataclass(frozen=True)
class Judge:
    named: Named
    cast: Cast
    calls: int
    tokens: int | None
    max_tokens: int | None
    """For each reply, thinking included."""


def question_of(given: Mapping[str, Any]) -> scanner.Question:
    logs = [one for log in given["logs"] for one in ([log] if isinstance(log, str | PathLike) else log)]
    if not logs or not all(map(os.fspath, logs)):
        raise InputError("Name a log to scan: a file, a folder, or - for standard input.")
    paths = tuple(str(expanded(log)) for log in logs)
    sources(paths, lambda _: None)  # so that a private log is known before anything is written
    return scanner.Question(
        paths,
        roles.checked(given["columns"] or {}),
        _names(given["by"]),
        _names(given["options"]),
        read_gate(expanded(given["gate"])) if given["gate"] else None,
    )


def _names(given: str | Sequence[str] | None) -> tuple[str, ...]:
    names = given.split(",") if isinstance(given, str) else given or ()
    return tuple(name for one in names if (name := str(one).strip()))


def judge_of(given: Mapping[str, Any]) -> Judge | None:
    flags = {"base_url": "--base-url", "settings": "--set", "max_calls": "--max-calls"}
    flags["max_tokens_total"] = "--max-tokens-total"
    if not given["judge"]:
        if used := next((flag for name, flag in flags.items() if given[name] not in (None, {})), None):
            raise InputError(f"{used} is for the judge, and there is none. Add --judge MODEL.")
        return None
    name = model_name(given["judge"])
    kind = KINDS[name.partition(":")[0]]
    if "text" not in reads(name):
        raise InputError(f"{name} reads no text, so it cannot judge. Name a language model.")
    if given["base_url"] and not has_server(kind):
        raise InputError(
            f"--base-url is for openai:, responses:, anthropic: and inspect: models, not for {name}."
        )
    calls, tokens = (
        JUDGE_CALLS if given["max_calls"] is None else given["max_calls"],
        given["max_tokens_total"],
    )
    if not 0 < calls <= _MOST_CALLS or (tokens is not None and tokens < 1):
        raise InputError(f"--max-calls takes 1 to {_MOST_CALLS:,}, and --max-tokens-total 1 or more.")
    values = {key.removeprefix("judge."): value for key, value in (given["settings"] or {}).items()}
    cast = cast_for(given["ray"], values, {JUDGE: given["judge"]} if is_object(given["judge"]) else {})
    values.pop(WORKERS, None)
    url = values.pop("base_url", given["base_url"])
    limit = token_limit(values.pop("max_tokens", None), "Setting of the judge")
    named = Named(name, validated(kind, values, "Setting of the judge"), url)
    cast.subject(JUDGE, named)  # a model that cannot be found is refused before the logs are read
    return Judge(named, cast, calls, tokens, limit)


def out_folder(folder: Path, logs: Sequence[str]) -> Path:
    """A run's folder is never read as logs, so one that holds logs must not become one."""
    with suppress(OSError):
        if (
            any(_holds(log, folder) for log in logs)
            and not (folder / "run.db").exists()
            and any(folder.iterdir())
        ):
            raise InputError(f"{folder} holds logs to be scanned. Use another --out.")
    return checked_for("scan", folder)


def export_target(target: Path, logs: Sequence[str]) -> Path:
    """An export must replace nothing but an earlier export that is unedited."""
    findings, items = exporting.paths(target)
    for path in (findings, items):
        with suppress(OSError):  # a file that cannot be looked at is reported when it is written
            if not path.is_file() or not path.stat().st_size:
                continue
            if not is_export(path):
                if log := next((log for log in logs if _holds(log, path)), None):
                    raise InputError(f"--export would replace {path}, which is among the logs in {log}.")
                raise InputError(f"--export would replace {path}, which is no export of a scan.")
            if not exporting.is_unedited(path):
                raise InputError(
                    f"--export would replace {path}, which was edited, or moved, or written by an earlier "
                    "release. Remove it, or name another file."
                )
    return target


def _holds(log: str, path: Path) -> bool:
    return Path(os.path.realpath(path)).is_relative_to(os.path.realpath(log))
