"""What the remedies of a run did, what they cost, and how many decisions were left to the agent."""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache

from knowdo.core.model import ModelOutput
from knowdo.core.results import Example, Figure, Result, Table
from knowdo.core.types import Json
from knowdo.runs.store import SampleRecord, Store, remedy_of, sample_index_of, step_of
from knowdo.stats.intervals import pooled_ratio

_NO_ACTION = ("left alone", "after a call")


@dataclass(frozen=True)
class RemedyStats:
    """What one remedy did in one probe. Calls and tokens count only the calls that it added."""

    did: Mapping[str, Figure]
    """For each thing that the remedy did, the share of its turns in which it did that."""
    calls: int
    input_tokens: int
    output_tokens: int


def family_or_index(index: int, sample: SampleRecord) -> object:
    """The sample's family, or else its index. Intervals treat different ones as independent."""
    return sample.record.get("family", index)


def _decisions(samples: Sequence[SampleRecord]) -> list[tuple[object, Json]]:
    """Each decision with its family. Turns after a tool result are skipped, or long loops weigh more."""
    return [
        (family_or_index(index, sample), entry)
        for index, sample in enumerate(samples)
        for entry in sample.remedy_log.values()
        if not entry["after_call"]
    ]


def failure_shares(samples: Sequence[SampleRecord]) -> dict[str, float]:
    """For each remedy that had any, the share of its turns in which its own call gave an unreadable reply."""
    entries = (entry for sample in samples for entry in sample.remedy_log.values())
    acts = [act for one in entries for act in one["acts"] if not one["after_call"] or act.get("judged")]
    turns, failed = (Counter(act["remedy"] for act in acts if act.get(key)) for key in ("did", "failed"))
    return {name: count / turns[name] for name, count in failed.items()}


def own_share(samples: Sequence[SampleRecord]) -> Figure:
    """The share of valid decisions that the agent made rather than a remedy."""
    rows = [
        (family, entry["chooser"] is None, 1)
        for family, entry in _decisions(samples)
        if entry["outcome"] == "ok"
    ]
    return Figure(pooled_ratio(rows), "Decisions that were the agent's own, and not a remedy's")


def remedy_stats(
    names: Iterable[str], samples: Sequence[SampleRecord], calls: Iterable[tuple[str, ModelOutput]]
) -> dict[str, RemedyStats]:
    """The statistics of each named remedy that some decision reached. `calls` are (key, reply) pairs."""
    added: Counter[tuple[str | None, str]] = Counter()
    for key, reply in calls:
        remedy = remedy_of(key)
        added[remedy, "calls"] += 1
        if reply.usage:
            added.update({(remedy, "input"): reply.usage.input, (remedy, "output"): reply.usage.output})
    stats = {}
    for name in names:
        acts = [
            (family, act["did"])
            for family, entry in _decisions(samples)
            for act in entry["acts"]
            if act["remedy"] == name
        ]
        kinds = sorted({did for _, did in acts})
        did = {
            kind: Figure(pooled_ratio((family, done == kind, 1) for family, done in acts)) for kind in kinds
        }
        if did:
            stats[name] = RemedyStats(did, *(added[name, what] for what in ("calls", "input", "output")))
    return stats


def idle_remedies(names: Iterable[str], samples: Sequence[SampleRecord]) -> list[str]:
    """The remedies that no turn reached, or that changed no turn."""
    acts = (act for sample in samples for entry in sample.remedy_log.values() for act in entry["acts"])
    acted = {act["remedy"] for act in acts if act["did"] not in _NO_ACTION}
    return [name for name in names if name not in acted]


def never_acted_note(names: Sequence[str]) -> str:
    """The sentence that says that these remedies did nothing."""
    return f"{' and '.join(names)} never acted in this probe."


def with_remedy_stats(
    result: Result, names: Collection[str], stats: Mapping[str, RemedyStats], samples: Sequence[SampleRecord]
) -> Result:
    """A probe's result, with a table, notes and examples of what the remedies did."""
    own, unused = own_share(samples), idle_remedies(names, samples)
    details = [never_acted_note(unused)] if unused else []
    if len(unused) < len(names):
        details.append(
            f"These figures are for the agent with its remedies; {own} of the decisions were its own."
        )
    result = replace(result, verdict=replace(result.verdict, details=(*result.verdict.details, *details)))
    if not stats:
        return replace(result, notes=(*result.notes, "No remedy acted in this probe."))
    return replace(
        result,
        metrics={**result.metrics, "own_share": own},
        tables=(*result.tables, _table(stats)),
        examples=(*result.examples, *_example_traces(samples)),
        notes=(
            *result.notes,
            *(failure_note(name, share) for name, share in failure_shares(samples).items()),
        ),
    )


def _example_traces(samples: Sequence[SampleRecord]) -> list[Example]:
    """For each thing that a remedy did, the first turn in which it did that."""
    examples: dict[str, Example] = {}
    for act in (act for sample in samples for entry in sample.remedy_log.values() for act in entry["acts"]):
        if "steps" in act and (title := f"Trace of {act['remedy']}: {act['did']}") not in examples:
            examples[title] = Example(title, tuple((label, key) for label, key in act["steps"]), trace=True)
    return [examples[title] for title in sorted(examples)]


def failure_note(remedy: str, share: float) -> str:
    """The sentence that reports a remedy's share of unreadable replies."""
    return f"{remedy} could not read the reply to its own call in {share:.0%} of its turns."


def replaced_replies(store: Store, keys: Iterable[str]) -> dict[str, str]:
    """For each of these calls whose reply a remedy replaced, what it was replaced with."""
    samples = cache(store.units)
    replaced = {}
    for key in keys:
        entry = samples(key.partition("/")[0])[sample_index_of(key)].remedy_log.get(step_of(key), {})
        replacement = entry.get("said") or entry.get("action")
        if replacement and (entry["chooser"] or entry["said"]):
            replaced[key] = (
                f"{entry['chooser']}: {entry['action'] or replacement}" if entry["chooser"] else replacement
            )
    return replaced


def _table(stats: Mapping[str, RemedyStats]) -> Table:
    rows = []
    for name, remedy in stats.items():
        added = f"{remedy.calls:,} calls, {remedy.input_tokens + remedy.output_tokens:,} tokens"
        for at, (did, share) in enumerate(remedy.did.items()):
            rows.append((name, did, share, added) if at == 0 else ("", did, share, ""))
    caption = (
        "Shares are of the turns that reached the remedy. The cost of longer prompts is not included; "
        "to see it, use knowdo compare."
    )
    return Table("What the remedies did", ("", "did", "share", "calls added"), tuple(rows), caption)
