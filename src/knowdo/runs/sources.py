"""Making sure that a run goes on only with the user's code that began it."""

from collections.abc import Iterator
from pathlib import Path

from knowdo.models.function import FunctionModel
from knowdo.models.sources import Sources
from knowdo.probes.registry import PROBES
from knowdo.runs.cast import AGENT, Cast
from knowdo.runs.plan import Plan
from knowdo.runs.resume import Mismatch
from knowdo.runs.store import Store

_SOURCES, _OUTDATED = "sources", "outdated"


def outdated(store: Store) -> str:
    """Why the run's replies are not those of the agent that was last audited into it, if so."""
    return str(store.get(_OUTDATED) or "")


class Witness:
    """Refuses to resume across a change in Python agents, judges, plugins and environments."""

    def __init__(self, plan: Plan, cast: Cast, store: Store, folder: Path) -> None:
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


def _models(plan: Plan, cast: Cast) -> Iterator[tuple[str, FunctionModel]]:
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
