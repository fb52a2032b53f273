"""Deciding whether a stored run may be resumed or grown."""

import json
from collections.abc import Iterator
from copy import deepcopy
from pathlib import Path
from typing import Any

from knowdo.core.errors import InputError, one_line
from knowdo.core.types import Json
from knowdo.models.python.function import FunctionModel
from knowdo.models.python.sources import Sources
from knowdo.models.secrets import redact
from knowdo.probes.registry import PROBES
from knowdo.runs.cached_model import stored_room
from knowdo.runs.model_pool import AGENT, JUDGE, ModelPool
from knowdo.runs.plan import Plan
from knowdo.runs.store import Store

_UNNAMED = ("probes", "model_settings", "settings")


class Mismatch(InputError):
    """The folder holds another experiment."""


def claim(store: Store, name: str, wanted: Json, folder: Path) -> None:
    """Record `wanted` in a run that has no results yet; in any other, insist that it is unchanged."""
    if store.is_empty():
        store.put(name, wanted)
    else:
        require_same(store.get(name), as_stored(wanted), folder)


def as_stored(value: Json) -> Json:
    """The value as it is read back from a run."""
    stored: Json = json.loads(redact(json.dumps(value)))
    return stored


def require_same(stored: Json | None, wanted: Json, folder: Path) -> None:
    for path, old, new in _differences(stored, wanted, ()):
        field = ".".join(path[1:] if len(path) > 1 and path[0] in _UNNAMED else path)
        raise Mismatch(
            f"Cannot resume {folder}: {field} was {shown(old)} and is now {shown(new)}. "
            "Restore it, or use another --out."
        )


def _differences(old: Any, new: Any, path: tuple[str, ...]) -> Iterator[tuple[tuple[str, ...], Any, Any]]:
    if not (isinstance(old, dict) and isinstance(new, dict)):
        if old != new:
            yield path, old, new
    elif path == ("probes",) and old.keys() != new.keys():
        yield path, list(old), list(new)
    else:
        for key in {**old, **new}:
            yield from _differences(old.get(key), new.get(key), (*path, key))


def shown(value: Any) -> str:
    return "unset" if value is None else one_line(json.dumps(value, ensure_ascii=False), 80)


_LIMITS = {"max_tokens": AGENT, "judge_tokens": JUDGE}


def check_growth(store: Store, plan: Plan, cast: ModelPool, folder: Path) -> list[str]:
    """Insist that the plan is the stored one, or a larger one. Returns the probes to grade again.

    Those are the probes with more room, or with a newer grader. They are played again from their stored
    calls, so only the replies that were cut are paid for.
    """
    if store.is_empty():
        return []
    # What each limit comes to where it is unset. A function takes none.
    unset = {
        limit: stored_room(store, role).get("tokens") or cast.subject(role, named).default_max_tokens
        for limit, role in _LIMITS.items()
        if (named := plan.roles.get(role))
    }
    wanted, grown, regraded = as_stored(plan.stored()), deepcopy(store.get("plan") or {}), []
    for name, new in wanted["probes"].items():
        probe, old = PROBES[name], grown.setdefault("probes", {}).setdefault(name, new)
        if old is new and name in (wanted["data"] or {}):
            grown["data"] = {**(grown.get("data") or {}), name: wanted["data"][name]}
        # A setting that is newer than the run had its default there.
        old |= as_stored(probe.settings.model_construct().model_dump()) | old
        changes = {k: new[k] for k in _LIMITS if _is_more(old.get(k), new.get(k), unset.get(k))}
        if (probe.prompts_since or new["version"]) <= old["version"] < new["version"]:
            changes["version"] = new["version"]
        regraded += [name] if changes else []
        old |= changes | {"samples": max(old["samples"], new["samples"])}
    require_same(grown, wanted, folder)
    return regraded


def _is_more(old: int | None, new: int | None, unset: int | None) -> bool:
    before, after = old or unset, new or unset
    return old != new and (before is None or after is None or after >= before)


_SOURCES, _OUTDATED = "sources", "outdated"


def outdated(store: Store) -> str:
    """Why the run's replies are not those of the agent that was last audited into it, if so."""
    return str(store.get(_OUTDATED) or "")


class Witness:
    """Refuses to resume across a change in Python agents, judges, plugins and environments."""

    def __init__(self, plan: Plan, cast: ModelPool, store: Store, folder: Path) -> None:
        self._store, self._folder = store, folder
        self._models = dict(_models(plan, cast))
        self._all = {role: model.sources for role, model in self._models.items()} | dict(_others(plan))
        self._earlier = {} if store.is_empty() else store.get(_SOURCES) or {}
        self._saved: object = None
        if not store.is_empty():
            self._insist()

    def _insist(self) -> None:
        if model := self._models.get(AGENT):
            if (then := self._store.get("identity")) and then != model.identity:
                self._refuse(
                    f"agent source was {then.get('agent source')} and is now {model.identity['agent source']}"
                )
            if AGENT not in self._earlier and not model.sources.is_one_file:
                self._refuse(
                    "it has no record of the agent's other files and objects, which may have changed",
                    "Use another --out.",
                )
        for owner, sources in self._all.items():
            if owner in self._earlier and (changed := sources.change_since(self._earlier[owner])):
                self._refuse(f"{changed} has changed, and the {owner} depends on it")

    def _refuse(self, why: str, mend: str = "Restore it, or use another --out.") -> None:
        self._store.put(_OUTDATED, f"The last audit into this run was refused: {why}. {mend}")
        raise Mismatch(f"Cannot resume {self._folder}: {why}. {mend}")

    def begin(self) -> None:
        if outdated(self._store):
            self._store.put(_OUTDATED, None)
        self.save()

    def save(self, at_rest: bool = False) -> None:
        """After each call, so that a killed run has a record of every file behind its replies."""
        every = (one.reads for one in self._all.values())
        sizes = [[*map(len, (one.files, one.written, one.opened, one.rewritten))] for one in every]
        if sizes != self._saved:
            records = {
                owner: one.record(self._earlier.get(owner), at_rest) for owner, one in self._all.items()
            }
            self._earlier |= {owner: record for owner, record in records.items() if any(record.values())}
            if self._earlier:
                self._store.put(_SOURCES, self._earlier)
            self._saved = sizes

    def end(self, alone: bool = False) -> None:
        """Unless the run is `alone`, others of the same command will rewrite the agent's files."""
        for sources in self._all.values():
            sources.settle()
        self._saved = None
        self.save(at_rest=alone)


def _models(plan: Plan, cast: ModelPool) -> Iterator[tuple[str, FunctionModel]]:
    for role, named in plan.roles.items():
        if named.model.startswith("py:") and not named.free:
            opener = cast.subject(role, named).open
            if opener and isinstance(model := opener(), FunctionModel):
                yield role, model


def _others(plan: Plan) -> Iterator[tuple[str, Sources]]:
    for layer in plan.layers:
        if layer.remedy.source:
            yield (owner := f"remedy {layer.remedy.name}"), Sources(owner, layer.remedy.source)
    for name, settings in plan.probes.items():
        if source := PROBES[name].source:
            yield (owner := f"probe {name}"), Sources(owner, source(settings))
