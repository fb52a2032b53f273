"""What `knowdo rules check` and `knowdo rules init` print, each as a JSON summary and as a page."""

from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

from knowdo.analysis.drafting.drafter import Drafted
from knowdo.analysis.drafting.drafts import Fault
from knowdo.analysis.drafting.logs import LogReader
from knowdo.analysis.drafting.trial import Case, RuleTally, Trial
from knowdo.core.errors import one_line
from knowdo.core.results import Status, Table, Verdict
from knowdo.core.types import Json
from knowdo.report.page import Page, Section
from knowdo.rules.file import RulesFile
from knowdo.rules.rule import Rule
from knowdo.scans.metrics import make_masker, mask_json
from knowdo.scans.scope import count_of, in_words

_COUNTS = {
    "passed": "pass",
    "violations": "violation",
    "unknown": "unknown",
    "not_applicable": "not_applicable",
}
_COLUMNS = ("passed", "broken", "unknown", "did not apply")
_STATES: dict[str, tuple[str, Status]] = {
    "error": ("Error", "finding"),
    "needs_judge": ("Needs a judge", "inconclusive"),
    "never_applied": ("Never applied", "inconclusive"),
    "never_decided": ("Never decided", "inconclusive"),
    "never_passed": ("Never passed", "finding"),
    "broken": ("Broken", "finding"),
    "partly_unknown": ("Partly unknown", "inconclusive"),
    "kept": ("Kept", "clear"),
}
_FAULTS: dict[Fault, str] = {
    "invalid": "did not compile",
    "private": "held a personal value",
    "unknown_name": "named something that the logs do not know",
    "failed": "failed on the logs",
    "undecided": "could never decide",
    "too_many": "went over the limit on their number",
}
_SOURCES = {"policy": "the policy", "habit": "habits", "schema": "schemas"}
_UNITS = "Counts are of calls, or of replies for a rule about replies. An unknown is never a pass."
_MOST_LISTED = 20


def compiled(file: RulesFile) -> tuple[Json, Page]:
    """The report on a file that compiles, and was tried on no log."""
    rules = file.rules.rules
    summary = {"format": 1, "errors": [], "rules": {rule.id: _described(rule, file) for rule in rules}}
    rows = tuple((rule.id, _kind(rule), ", ".join(rule.tools) or "every reply") for rule in rules)
    verdict = Verdict("clear", f"It holds {count_of(len(rules), 'rule')}.")
    section = Section(str(file.path), "Compiles", verdict, (Table("Rules", ("", "kind", "governs"), rows),))
    about = "No name of a tool or a field was checked. For that, and to see where rules fire, name some logs."
    return summary, Page("knowdo rules check", about, (section,))


def checked(file: RulesFile, trial: Trial, reader: LogReader) -> tuple[Json, Page]:
    """The report on a file that was tried on logs."""
    rules = {rule.id: _rule_summary(rule, file, trial) for rule in file.rules.rules}
    ungoverned = [{"tool": one.name, "calls": one.calls, "effect": one.effect} for one in trial.ungoverned()]
    errors = [error for rule in rules.values() for error in rule["errors"]]
    found = {"errors": errors, "counts": {**reader.counts, "tool_calls": trial.calls.total()}}
    summary = {"format": 1, **found, "notes": reader.notes, "ungoverned": ungoverned, "rules": rules}
    summary = mask_json(summary, make_masker())
    sections = (_rule_section(name, rule) for name, rule in summary["rules"].items())
    return summary, Page("knowdo rules check", _UNITS, (_overview(file, summary), *sections))


def _kind(rule: Rule) -> str:
    return "check" if rule.check else "judge" if rule.judge else "require"


def _described(rule: Rule, file: RulesFile) -> Json:
    return {"text": rule.text, "kind": _kind(rule), "tools": [*rule.tools], "place": file.place(rule)}


def _counts(tally: RuleTally) -> Json:
    return {"applied": tally.applied, **{name: tally.verdicts[verdict] for name, verdict in _COUNTS.items()}}


def _case(case: Case) -> Json:
    return {"place": case.place, "tool": case.tool, "evidence": case.evidence, "succeeded": case.succeeded}


def _rule_summary(rule: Rule, file: RulesFile, trial: Trial) -> Json:
    tally = trial.tallies[rule.id]
    names = [name for name in trial.unknown_names if name.rule is rule]
    errors = [name.message(file) for name in names]
    if first := tally.first_failure:
        key = "when" if first.evidence.startswith("The rule's when") else _kind(rule)
        times = count_of(tally.failures, "time")
        cause = f"rule {rule.id!r} failed {times}, first at {first.place}. {first.evidence}"
        errors.append(f"{file.place(rule, key)}: {cause}")
    broken, misspelt = tally.episodes_broken, {name.name for name in names}
    return {
        **_described(rule, file),
        "state": "error" if errors else _state(tally),
        **_counts(tally),
        "errors": errors,
        "episodes_broken": {"succeeded": broken[True], "failed": broken[False], "no_outcome": broken[None]},
        "examples": [*map(_case, tally.breaks)],
        "unknown_causes": [
            {"cause": cause, "count": count, "first": _case(tally.first_of_cause[cause])}
            for cause, count in tally.causes.most_common()
        ],
        "awaiting_judge": tally.awaiting_judge,
        "never_called": [tool for tool in trial.never_called(rule) if tool not in misspelt],
    }


def _state(tally: RuleTally) -> str:
    if tally.awaiting_judge:
        return "needs_judge"
    if not tally.decided:
        return "never_decided" if tally.applied else "never_applied"
    if tally.verdicts["violation"]:
        return "broken" if tally.verdicts["pass"] else "never_passed"
    return "partly_unknown" if tally.verdicts["unknown"] else "kept"


def _overview(file: RulesFile, summary: Json) -> Section:
    rules, errors = summary["rules"], summary["errors"]
    tried = f"Tried {count_of(len(rules), 'rule')} on {_episodes(summary['counts'])}"
    details = [*errors]
    for effect, verb in (("acts", "change"), ("unknown", "may change")):
        tools = [tool for tool in summary["ungoverned"] if tool["effect"] == effect]
        named = [f"{one_line(tool['tool'], 80)} ({count_of(tool['calls'], 'call')})" for tool in tools]
        if named:
            details.append(f"No rule governs these tools, which {verb} something: {_some(named)}.")
    rows = tuple((name, *_cells(rule), _STATES[rule["state"]][0].lower()) for name, rule in rules.items())
    return Section(
        str(file.path),
        count_of(len(errors), "error") if errors else "No errors",
        Verdict("finding" if errors else "clear", f"{tried}.", tuple(details)),
        (Table("Verdicts", ("", *_COLUMNS, ""), rows),),
        notes=tuple(summary["notes"]),
    )


def _cells(counts: Json) -> Iterator[str]:
    return (f"{counts[name]:,}" for name in _COUNTS)


def _episodes(counts: Json) -> str:
    outcomes = f" ({counts['succeeded']:,} succeeded, {counts['failed']:,} failed)"
    return count_of(counts["episodes"], "episode") + outcomes * bool(counts["succeeded"] + counts["failed"])


def _some(names: Sequence[str]) -> str:
    more = [f"{len(names) - _MOST_LISTED:,} more"] if names[_MOST_LISTED:] else []
    return in_words([*names[:_MOST_LISTED], *more], "and")


def _rule_section(name: str, rule: Json) -> Section:
    label, status = _STATES[rule["state"]]
    return Section(name, label, Verdict(status, rule["text"], tuple(_rule_details(rule))))


def _rule_details(rule: Json) -> Iterator[str]:
    yield from rule["errors"]
    if rule["violations"]:
        kinds = {"failed": "failed", "succeeded": "succeeded", "no_outcome": "had no outcome"}
        broken = rule["episodes_broken"]
        outcomes = ", ".join(f"{broken[key]:,} {words}" for key, words in kinds.items() if broken[key])
        where = count_of(sum(broken.values()), "episode")
        where += f" ({outcomes})" if broken["failed"] or broken["succeeded"] else ""
        yield f"Broken {rule['violations']:,} of {count_of(rule['applied'], 'time')}, in {where}:"
        for case in rule["examples"]:
            outcome = ", in an episode that succeeded" * bool(case["succeeded"])
            tool = case["tool"] and f"{one_line(case['tool'], 80)}: "
            yield f"- {case['place']}{outcome}: {tool}{case['evidence']}".rstrip(": ")
    for one in rule["unknown_causes"]:
        yield f"Unknown {count_of(one['count'], 'time')}, first at {one['first']['place']}. {one['cause']}"
    if waiting := rule["awaiting_judge"]:
        yield f"It applied {count_of(waiting, 'time')}. To have its question answered, run scan with --judge."
    if rule["never_called"]:
        yield f"The logs hold no call of {in_words(rule['never_called'], 'or')}."
    if not rule["applied"] and rule["not_applicable"]:
        yield f"It was reached {count_of(rule['not_applicable'], 'time')}, and its condition was never true."


def drafted(found: Drafted, reader: LogReader, out: Path, calls: Path | None) -> tuple[Json, Page]:
    """The report on a file that `rules init` wrote."""
    rules = {
        one.draft.rule.id: {"text": one.draft.rule.text, "source": one.draft.source, **_counts(one.tally)}
        for one in found.tried
    }
    notes = [*map(make_masker(), (*reader.notes, *found.notes))]
    summary = {
        "format": 1,
        "out": str(out),
        "calls": calls and str(calls),
        "counts": dict(reader.counts),
        "dropped": dict(found.dropped),
        "notes": notes,
        "rules": rules,
    }
    sources = Counter(one.draft.source for one in found.tried)
    shares = in_words([f"{count:,} from {_SOURCES[source]}" for source, count in sources.items()], "and")
    headline = f"Drafted {count_of(len(rules), 'rule')}: {shares}."
    details = (f"Each was compiled, and tried on {_episodes(reader.counts)}.", *_dropped(found.dropped))
    rows = tuple((name, rule["source"], *_cells(rule)) for name, rule in rules.items())
    table = Table("Verdicts", ("", "from", *_COLUMNS), rows)
    section = Section(
        str(out), "Draft", Verdict("inconclusive", headline, details), (table,), notes=tuple(notes)
    )
    about = (
        "Read each rule, delete those that you do not mean, and then run knowdo rules check with the logs."
    )
    return summary, Page("knowdo rules init", about, (section,))


def nothing_drafted(found: Drafted, had_judge: bool) -> str:
    """Why no file was written."""
    advice = (
        "Give it more logs, or write the rules yourself." if had_judge else "Try more logs, or --judge MODEL."
    )
    opening = f"No rule could be drafted from {count_of(found.episodes, 'episode')}, so no file was written."
    return " ".join([opening, *_dropped(found.dropped), *found.notes, advice])


def _dropped(dropped: Counter[Fault]) -> Iterator[str]:
    if causes := [f"{count:,} {_FAULTS[fault]}" for fault, count in dropped.most_common()]:
        yield f"Dropped {count_of(dropped.total(), 'draft')}: {in_words(causes, 'and')}."
