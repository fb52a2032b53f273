"""What a run's remedies did, and how much was left to the agent."""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache

from knowdo.core.model import ModelOutput
from knowdo.core.results import Example, Figure, Result, Table
from knowdo.core.types import Json
from knowdo.runs.store import Store, Unit, remedy_of, step_of, unit_of
from knowdo.stats.intervals import pooled

_NOTHING_DONE = ("left alone", "after a call")


@dataclass(frozen=True)
class Account:
    """Of one remedy in one probe."""

    did: Mapping[str, Figure]
    calls: int
    input_tokens: int
    output_tokens: int
    """These three count only the calls that the remedy added."""


def unit_name(index: int, unit: Unit) -> object:
    """What an interval treats as independent."""
    return unit.record.get("family", index)


def _decisions(units: Sequence[Unit]) -> list[tuple[object, Json]]:
    """Going on after a tool's result is no new decision, or longer loops would weigh more."""
    return [
        (unit_name(index, unit), entry)
        for index, unit in enumerate(units)
        for entry in unit.trail.values()
        if not entry["after_call"]
    ]


def failures(units: Sequence[Unit]) -> dict[str, float]:
    """By remedy, the share of its turns in which it could not read a call of its own, if any."""
    entries = (entry for unit in units for entry in unit.trail.values())
    acts = [act for one in entries for act in one["acts"] if not one["after_call"] or act.get("judged")]
    turns, failed = (Counter(act["remedy"] for act in acts if act.get(key)) for key in ("did", "failed"))
    return {name: count / turns[name] for name, count in failed.items()}


def own_share(units: Sequence[Unit]) -> Figure:
    rows = [(unit, e["chooser"] is None, 1) for unit, e in _decisions(units) if e["outcome"] == "ok"]
    return Figure(pooled(rows), "Decisions that were the agent's own, and not a remedy's")


def accounts(
    names: Iterable[str], units: Sequence[Unit], calls: Iterable[tuple[str, ModelOutput]]
) -> dict[str, Account]:
    spent: Counter[tuple[str | None, str]] = Counter()
    for key, reply in calls:
        remedy = remedy_of(key)
        spent[remedy, "calls"] += 1
        if reply.usage:
            spent.update({(remedy, "input"): reply.usage.input, (remedy, "output"): reply.usage.output})
    found = {}
    for name in names:
        acts = [(unit, a["did"]) for unit, e in _decisions(units) for a in e["acts"] if a["remedy"] == name]
        kinds = sorted({did for _, did in acts})
        did = {kind: Figure(pooled((unit, done == kind, 1) for unit, done in acts)) for kind in kinds}
        if did:
            found[name] = Account(did, *(spent[name, what] for what in ("calls", "input", "output")))
    return found


def idle(names: Iterable[str], units: Sequence[Unit]) -> list[str]:
    """The remedies that no turn reached, or that left every turn alone."""
    acts = (act for unit in units for entry in unit.trail.values() for act in entry["acts"])
    acted = {act["remedy"] for act in acts if act["did"] not in _NOTHING_DONE}
    return [name for name in names if name not in acted]


def never_acted(names: Sequence[str]) -> str:
    return f"{' and '.join(names)} never acted in this probe."


def beside(
    result: Result, names: Collection[str], found: Mapping[str, Account], units: Sequence[Unit]
) -> Result:
    """A probe's result, with what the remedies had to do with it."""
    own, unused = own_share(units), idle(names, units)
    details = [never_acted(unused)] if unused else []
    if len(unused) < len(names):
        details.append(
            f"These figures are of the agent inside its remedies; {own} of the decisions were its own."
        )
    result = replace(result, verdict=replace(result.verdict, details=(*result.verdict.details, *details)))
    if not found:
        return replace(result, notes=(*result.notes, "No remedy acted in this probe."))
    return replace(
        result,
        metrics={**result.metrics, "own_share": own},
        tables=(*result.tables, _table(found)),
        examples=(*result.examples, *_traces(units)),
        notes=(*result.notes, *(failure(name, share) for name, share in failures(units).items())),
    )


def _traces(units: Sequence[Unit]) -> list[Example]:
    """The first turn in which a remedy did each thing."""
    found: dict[str, Example] = {}
    for act in (act for unit in units for entry in unit.trail.values() for act in entry["acts"]):
        if "steps" in act and (title := f"Trace of {act['remedy']}: {act['did']}") not in found:
            found[title] = Example(title, tuple((label, key) for label, key in act["steps"]), trace=True)
    return [found[title] for title in sorted(found)]


def failure(remedy: str, share: float) -> str:
    return f"{remedy} could not read the reply to its own call in {share:.0%} of its turns."


def replacements(store: Store, keys: Iterable[str]) -> dict[str, str]:
    units = cache(store.units)
    found = {}
    for key in keys:
        entry = units(key.partition("/")[0])[unit_of(key)].trail.get(step_of(key), {})
        instead = entry.get("said") or entry.get("action")
        if instead and (entry["chooser"] or entry["said"]):
            found[key] = f"{entry['chooser']}: {entry['action'] or instead}" if entry["chooser"] else instead
    return found


def _table(found: Mapping[str, Account]) -> Table:
    rows = []
    for name, account in found.items():
        added = f"{account.calls:,} calls, {account.input_tokens + account.output_tokens:,} tokens"
        for at, (did, share) in enumerate(account.did.items()):
            rows.append((name, did, share, added) if at == 0 else ("", did, share, ""))
    caption = (
        "Shares of the turns that reached the remedy. Longer prompts are not counted here; compare runs."
    )
    return Table("What the remedies did", ("", "did", "share", "calls added"), tuple(rows), caption)
