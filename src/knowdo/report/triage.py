"""The first screen of a scan's report, and the entries of its viewer."""

import hashlib
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from knowdo.core.errors import one_line
from knowdo.core.results import Estimate
from knowdo.report.viewer import Entry, Viewer, link
from knowdo.scans.failures import (
    FailureLink,
    FindingGroup,
    failed_with_finding,
    finding_groups,
    flagged_entries,
)
from knowdo.scans.listing import Listing
from knowdo.scans.metrics import KINDS, SUCCESS, Finding, figure_of, overall_mean
from knowdo.scans.reliability import Reliability, Tasks
from knowdo.scans.results import Scan
from knowdo.scans.scope import count_of
from knowdo.scans.store import UNKNOWN
from knowdo.scans.transcript_sample import MOST_BYTES, MOST_TRANSCRIPTS
from knowdo.stats.intervals import SHARE

_FAILED, _SUCCEEDED, _NO_OUTCOME = "Failed", "Succeeded", "No outcome"
_UNEXPLAINED = "failed"
_OTHER_GROUPS = {UNKNOWN: "A rule could not tell", _UNEXPLAINED: "Failed, with no finding"}
_LIMITS = (
    f"A scan keeps at most {MOST_TRANSCRIPTS:,} transcripts and {MOST_BYTES // 10**6} MB of them, drawn at "
    "random in equal shares for each rule and kind of finding."
)
_NOT_STORED = "This scan was stored without transcripts. Scan the logs again to read them here."


@dataclass(frozen=True)
class Card:
    """A headline figure."""

    value: str
    label: str
    note: str = ""
    link: str = ""


@dataclass(frozen=True)
class GroupRow:
    """A rule or a kind of finding, as the first screen lists it."""

    title: str
    about: str
    link: str
    findings: int
    failure: FailureLink | None


@dataclass(frozen=True)
class Triage:
    """What a scan's report opens with, and its viewer if there is anything to list."""

    cards: Sequence[Card]
    groups: Sequence[GroupRow]
    tasks: Tasks | None
    notes: Sequence[str]
    unknowns: int
    viewer: Viewer | None

    @property
    def has_clear_link(self) -> bool:
        """Whether any group goes with more failures than chance would explain."""
        return any(group.failure and group.failure.extra.above(0) for group in self.groups)


def triage(scan: Scan, listing: Listing) -> Triage:
    """The first screen and the viewer of a scan."""
    groups, texts = finding_groups(scan), {rule.record.id: rule.record.text for rule in scan.rules}
    rows = [
        GroupRow(
            one.rule or KINDS[one.kind].title,
            texts.get(one.rule, ""),
            link(group=_key(one.kind, one.rule)),
            one.findings,
            one.link,
        )
        for one in groups
    ]
    viewer = _viewer(scan, listing, groups)
    failures = scan.reliability
    cards = _failure_cards(scan, failures, bool(listing.unexplained)) if failures else _plain_cards(scan)
    return Triage(
        [card if listing.of_use else replace(card, link="") for card in cards],
        rows,
        failures.tasks if failures else None,
        [*_notes(scan), *(viewer.left_out if viewer else ())],
        sum(rule.record.unknown for rule in scan.rules),
        viewer,
    )


def _share(estimate: Estimate) -> str:
    return f"{figure_of(estimate, True)}{'*' * estimate.rough}"


def _failure_cards(scan: Scan, found: Reliability, lists_unexplained: bool) -> Iterator[Card]:
    opens = link(outcome=_FAILED) if found.failed else ""
    yield Card(f"{found.failed:,} of {found.episodes:,}", "episodes failed", _share(found.rate), opens)
    if found.failed:
        explained = failed_with_finding(scan)
        rest = found.failed - explained
        yield Card(
            f"{explained:,} of {found.failed:,}",
            "failed episodes have a finding",
            f"Read the {rest:,} without one" * lists_unexplained,
            link(group=_UNEXPLAINED) if lists_unexplained else "",
        )
    if tasks := found.tasks:
        yield Card(f"{tasks.always_fail:,} of {tasks.repeated:,}", "tasks always fail", "in every trial")
        yield Card(f"{tasks.flaky:,} of {tasks.repeated:,}", "tasks are flaky", "they fail in some trials")
    else:
        yield _findings_card(scan)


def _findings_card(scan: Scan) -> Card:
    found, decisions = sum(scan.counts.values()), count_of(scan.record.counts["decisions"], "decision")
    return Card(f"{found:,}", "finding" + "s" * (found != 1), f"in {decisions}", link() if found else "")


def _plain_cards(scan: Scan) -> Iterator[Card]:
    """The cards of a log whose episodes have no outcomes."""
    tally = scan.tally
    if (episodes := tally.counter("grounded") > 0).any():
        flagged = flagged_entries(scan)
        rate = overall_mean(tally.units[episodes], flagged[episodes].astype(float), SHARE)
        counts = f"{flagged[episodes].sum():,} of {episodes.sum():,}"
        yield Card(counts, "episodes have a finding", _share(rate), link() if scan.counts else "")
    yield _findings_card(scan)
    for metric, label in (("reward", "mean reward"), ("tool_error", "of tool results are errors")):
        figure = scan.metrics[metric]
        if figure.interval:
            yield Card(figure.value, label, figure.interval + "*" * figure.estimate.rough)


def _notes(scan: Scan) -> Iterator[str]:
    """What a reader must know to trust the first screen."""
    tally, found = scan.tally, scan.reliability
    if not found:
        if not tally.has("reward"):
            yield (
                "The log has no outcomes that can be read, so the scan cannot tell which episodes failed. "
                "If a key holds them, name it with --column reward=NAME."
            )
        return
    outcomes = tally.counter("outcome")[tally.counter("scored") > 0]
    if not np.isin(outcomes, (0, 1)).all():
        yield (
            f"Outcomes run from {outcomes.min():g} to {outcomes.max():g}. One of {SUCCESS} or more counts as "
            "a success, and any lower one as a failure."
        )
    if (unscored := scan.record.counts["episodes"] - found.episodes) > 0:
        yield f"The figures on failure leave out {count_of(unscored, 'episode')} with no outcome."
    models = tally.groups["model"].names if "model" in tally.groups else ()
    if found.tasks and sum(map(bool, models)) > 1:
        yield "The trials of a task are pooled over several models. Scan each model's log to see its own."


def _key(kind: str, rule: str) -> str:
    return f"rule:{rule}" if rule else kind


def _viewer(scan: Scan, listing: Listing, groups: Sequence[FindingGroup]) -> Viewer | None:
    labels = {_key(one.kind, one.rule): one.rule or KINDS[one.kind].title for one in groups} | _OTHER_GROUPS
    entries = [_finding_entry(scan, listing, found) for found in (*listing.findings, *listing.unknowns)]
    for index in listing.unexplained:
        row = listing.episodes[index]
        place, title = f"{row.file}, {row.at}", _OTHER_GROUPS[_UNEXPLAINED]
        detail = "No check found a fault in this episode."
        entry = Entry(_digest(place, row.name), title, detail, [_UNEXPLAINED], place)
        entries.append(_in_episode(scan, listing, entry, index))
    if not entries:
        return None
    order = {key: at for at, key in enumerate(labels)}
    entries.sort(key=lambda one: (order.get(one.groups[0], 0), one.episode not in listing.transcripts))
    why = _NOT_STORED if listing.of_use is None else f"This transcript was not kept. {_LIMITS}"
    left_out = list(_left_out(scan, listing))
    return Viewer("Findings", _unique(entries), labels, "Rule or kind", listing.transcripts, left_out, why)


def _finding_entry(scan: Scan, listing: Listing, found: Finding) -> Entry:
    is_unknown, place = found.kind == UNKNOWN, f"{found.file}, {found.at}"
    title = KINDS[found.kind].title if not (found.rule or is_unknown) else f"Broke rule {found.rule}"
    detail = found.detail
    if found.rule:  # the viewer shows the rule and the facts apart
        detail = "" if found.facts else detail.removeprefix(f"Rule {found.rule}: {found.rule_text}").strip()
    entry = Entry(
        _digest(place, found.episode, found.kind, found.rule, found.quote),
        f"Rule {found.rule} could not tell" if is_unknown else title,
        detail,
        [UNKNOWN if is_unknown else _key(found.kind, found.rule)],
        place,
        name=found.episode,
        tool=found.tool,
        thread=found.thread,
        message=found.message_index,
        call=found.call,
        rule=found.rule,
        rule_text=found.rule_text,
        facts=found.facts,
        quote=found.quote,
        can_mark=True,
    )
    index = found.episode_index
    return (
        _in_episode(scan, listing, entry, index) if index is not None and index in listing.episodes else entry
    )


def _in_episode(scan: Scan, listing: Listing, entry: Entry, index: int) -> Entry:
    row, counters = listing.episodes[index], scan.tally.counters
    outcome = _NO_OUTCOME if scan.reliability else ""
    if counters["scored"][index]:
        outcome = _FAILED if counters["outcome"][index] < SUCCESS else _SUCCEEDED
    name = one_line(row.name, 120) or f"Episode {index + 1:,}"
    return replace(entry, episode=index, name=name, task=row.task, outcome=outcome, is_bad=outcome == _FAILED)


def _digest(*parts: str) -> str:
    return hashlib.blake2b("\0".join(parts).encode(), digest_size=6).hexdigest()


def _unique(entries: Sequence[Entry]) -> list[Entry]:
    """The entries, with a number after each id that has occurred before."""
    seen, found = Counter[str](), []
    for entry in entries:
        found.append(replace(entry, id=f"{entry.id}-{seen[entry.id]}") if seen[entry.id] else entry)
        seen[entry.id] += 1
    return found


def _left_out(scan: Scan, listing: Listing) -> Iterator[str]:
    if listing.of_use is None:
        yield _NOT_STORED
    elif len(listing.transcripts) < listing.of_use:
        yield (
            f"This page holds the transcripts of {len(listing.transcripts):,} of the {listing.of_use:,} "
            f"episodes that failed or have a finding. {_LIMITS}"
        )
    unexplained = scan.reliability.failed - failed_with_finding(scan) if scan.reliability else 0
    parts = (
        (len(listing.findings), sum(scan.counts.values()), "findings, and --export writes them all"),
        (len(listing.unknowns), sum(rule.record.unknown for rule in scan.rules), "unknown verdicts"),
        (len(listing.unexplained), unexplained if listing.of_use else 0, "failed episodes with no finding"),
    )
    for listed, found, what in parts:
        if listed < found:
            yield f"This page lists {listed:,} of the {found:,} {what}."
