"""Deciding whether a stored run may be resumed or extended.

A run is resumed only if its plan, its models and the user's code behind them are unchanged. It may grow by
more samples, more probes or a higher token limit.
"""

import json
from collections.abc import Iterator
from copy import deepcopy
from dataclasses import replace
from pathlib import Path
from typing import Any

from knowdo.core.errors import InputError, one_line
from knowdo.core.types import Json
from knowdo.models.python.dependencies import Dependencies
from knowdo.models.python.function import PythonModel
from knowdo.models.secrets import redact
from knowdo.probes.registry import PROBES
from knowdo.runs.cached_model import stored_token_limit
from knowdo.runs.model_pool import AGENT, JUDGE, ModelPool
from knowdo.runs.plan import Plan
from knowdo.runs.stopping import Until
from knowdo.runs.store import Store

_IMPLIED_SECTIONS = ("probes", "model_settings", "settings")  # left out of a field's name in messages
_LIMIT_ROLES = {"max_tokens": AGENT, "judge_tokens": JUDGE}
_SOURCES, _OUTDATED = "sources", "outdated"


class ResumeMismatch(InputError):
    """The folder holds a run with other settings, models or code."""


def store_or_match(store: Store, name: str, wanted: Json, folder: Path) -> None:
    """Store `wanted` under `name` if the run is empty. Otherwise require that it is what is stored."""
    if store.is_empty():
        store.put(name, wanted)
    else:
        require_same(store.get(name), as_stored(wanted), folder)


def as_stored(value: Json) -> Json:
    """The value as it would be read back from a run: plain JSON, with secrets redacted."""
    stored: Json = json.loads(redact(json.dumps(value)))
    return stored


def require_same(stored: Json | None, wanted: Json, folder: Path) -> None:
    """Refuse to resume if the two differ, and name the first field that does."""
    for path, old, new in _differences(stored, wanted, ()):
        field = ".".join(path[1:] if len(path) > 1 and path[0] in _IMPLIED_SECTIONS else path)
        raise ResumeMismatch(
            f"Cannot resume {folder}: {field} was {format_setting(old)} and is now {format_setting(new)}. "
            "Restore it, or use another --out."
        )


def _differences(old: Any, new: Any, path: tuple[str, ...]) -> Iterator[tuple[tuple[str, ...], Any, Any]]:
    if not (isinstance(old, dict) and isinstance(new, dict)):
        if old != new:
            yield path, old, new
    elif path == ("probes",) and old.keys() != new.keys():
        yield path, list(old), list(new)
    else:
        # A key that only one side has usually follows from a value that differs, so it is named last.
        for key in sorted({**old, **new}, key=lambda key: (key in old) != (key in new)):
            yield from _differences(old.get(key), new.get(key), (*path, key))


def format_setting(value: Any) -> str:
    """A setting's value, formatted for a message."""
    return "unset" if value is None else one_line(json.dumps(value, ensure_ascii=False), 80)


def with_kept_settings(plan: Plan, store: Store) -> Plan:
    """The plan with the stored run's values for those settings that a run keeps, unless the user set them."""
    stored_plan = {} if store.is_empty() else store.get("plan") or {}
    stored, probes = stored_plan.get("probes", {}), dict(plan.probes)
    if plan.until and (before := Until.of(stored_plan, plan.until.probe)):
        plan = replace(plan, until=replace(plan.until, design=before.design))  # results must not choose it
    for name in probes.keys() & stored.keys():
        kept = PROBES[name].resume.kept_settings
        unset = kept.keys() - probes[name].model_fields_set
        probes[name] = probes[name].model_copy(
            update={key: stored[name].get(key, kept[key]) for key in unset}
        )
    return replace(plan, probes=probes)


def check_resumable(store: Store, plan: Plan, pool: ModelPool, folder: Path) -> list[str]:
    """Require that the plan is the stored one or a larger one, and return the probes to grade again.

    Those are the probes with a higher token limit or a newer grader. They are run again from their stored
    calls, so only the replies that were cut are paid for.
    """
    if store.is_empty():
        return []
    # The value of each limit where the user left it unset. A Python function has none.
    default = {
        limit: stored_token_limit(store, role).get("tokens") or pool.subject(role, spec).default_max_tokens
        for limit, role in _LIMIT_ROLES.items()
        if (spec := plan.roles.get(role))
    }
    wanted = as_stored(with_kept_settings(plan, store).stored())
    grown, regraded = deepcopy(store.get("plan") or {}), []
    for name, new in wanted["probes"].items():
        probe, old = PROBES[name], grown.setdefault("probes", {}).setdefault(name, new)
        if old is new and name in (wanted["data"] or {}):
            grown["data"] = {**(grown.get("data") or {}), name: wanted["data"][name]}
        # A setting that was added after the run was made had its default value in that run.
        old |= (
            as_stored(probe.settings.model_construct().model_dump()) | dict(probe.resume.kept_settings) | old
        )
        changes = {k: new[k] for k in _LIMIT_ROLES if _is_raised(old.get(k), new.get(k), default.get(k))}
        if (probe.resume.prompts_since or new["version"]) <= old["version"] < new["version"]:
            changes["version"] = new["version"]
        regraded += [name] if changes else []
        old |= changes | {"samples": max(old["samples"], new["samples"])}
    require_same(grown, wanted, folder)
    return regraded


def _is_raised(old: int | None, new: int | None, default: int | None) -> bool:
    before, after = old or default, new or default
    return old != new and (before is None or after is None or after >= before)


def why_outdated(store: Store) -> str:
    """If the last audit into this run was refused because the user's code changed, the reason."""
    return str(store.get(_OUTDATED) or "")


class SourceTracker:
    """Records the files behind Python agents, judges and plugins, and refuses to resume if they change."""

    def __init__(self, plan: Plan, pool: ModelPool, store: Store, folder: Path) -> None:
        self._store, self._folder = store, folder
        self._models = dict(_function_models(plan, pool))
        self._sources = {role: model.sources for role, model in self._models.items()} | dict(
            _plugin_sources(plan)
        )
        self._recorded = {} if store.is_empty() else store.get(_SOURCES) or {}
        self._saved_sizes: object = None
        if not store.is_empty():
            self._check_unchanged()

    def _check_unchanged(self) -> None:
        if model := self._models.get(AGENT):
            if (stored := self._store.get("identity")) and stored != model.identity:
                old, new = stored.get("agent source"), model.identity["agent source"]
                self._refuse(f"agent source was {old} and is now {new}")
            if AGENT not in self._recorded and not model.sources.is_one_file:
                self._refuse(
                    "it has no record of the agent's other files and objects, which may have changed",
                    "Use another --out.",
                )
        for owner, sources in self._sources.items():
            if owner in self._recorded and (changed := sources.change_since(self._recorded[owner])):
                self._refuse(f"{changed} has changed, and the {owner} depends on it")

    def _refuse(self, reason: str, advice: str = "Restore it, or use another --out.") -> None:
        self._store.put(_OUTDATED, f"The last audit into this run was refused: {reason}. {advice}")
        raise ResumeMismatch(f"Cannot resume {self._folder}: {reason}. {advice}")

    def begin(self) -> None:
        """Mark the run as up to date, and record the files that are known so far."""
        if why_outdated(self._store):
            self._store.put(_OUTDATED, None)
        self.save()

    def save(self, at_rest: bool = False) -> None:
        """Record newly used files. This follows every call, so a killed run has a complete record too."""
        every = (one.reads for one in self._sources.values())
        sizes = [[*map(len, (one.files, one.written, one.opened, one.rewritten))] for one in every]
        if sizes != self._saved_sizes:
            records = {
                owner: one.record(self._recorded.get(owner), at_rest) for owner, one in self._sources.items()
            }
            self._recorded |= {owner: record for owner, record in records.items() if any(record.values())}
            if self._recorded:
                self._store.put(_SOURCES, self._recorded)
            self._saved_sizes = sizes

    def end(self, is_only_run: bool = False) -> None:
        """Record the final state. Unless `is_only_run`, later runs may still rewrite the agent's files."""
        for sources in self._sources.values():
            sources.settle()
        self._saved_sizes = None
        self.save(at_rest=is_only_run)


def _function_models(plan: Plan, pool: ModelPool) -> Iterator[tuple[str, PythonModel]]:
    for role, spec in plan.roles.items():
        if spec.model.startswith("py:") and not spec.free:
            opener = pool.subject(role, spec).open
            if opener and isinstance(model := opener(), PythonModel):
                yield role, model


def _plugin_sources(plan: Plan) -> Iterator[tuple[str, Dependencies]]:
    for layer in plan.layers:
        if layer.remedy.user_code:
            yield (owner := f"remedy {layer.remedy.name}"), Dependencies(owner, layer.remedy.user_code)
    for name, settings in plan.probes.items():
        if user_code := PROBES[name].resume.user_code:
            yield (owner := f"probe {name}"), Dependencies(owner, user_code(settings))
