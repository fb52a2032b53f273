"""A running guard's status, as a page and as JSON. It has no charts, since matplotlib is not thread-safe."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from datetime import UTC, datetime
from itertools import islice
from pathlib import Path

from knowdo.analysis.compare import parse_prices
from knowdo.core.errors import one_line
from knowdo.core.results import Estimate, Figure, Row, Table, Verdict, round_noise
from knowdo.core.types import Json
from knowdo.guard.settings import GuardSettings
from knowdo.guard.status.figures import Contrast, Example, Overrides, Period, Shift, Status, read_status
from knowdo.report.guard_rules import rules_section, rules_summary
from knowdo.report.html import render_page
from knowdo.report.page import Evidence, Page, Quote, Section

FORMAT = 1
_MOST_ROWS, _MOST_COLUMNS = 12, 8
_SIDES = ("", "guarded", "hold-out", "difference")
_COSTS = {"tool_calls": "tool calls", "calls": "model calls", "seconds": "time"}
_SHIFTS = {
    "proposed": "The agent proposed {}",
    "overrides": "Overridden",
    "class": "The gate's class was {}",
    "reward": "Mean reward",
}


def status_page(path: Path, about: str, settings: GuardSettings, remedies: Sequence[str] = ()) -> str:
    """The HTML status page, from the decision log at `path`."""
    return render_page(status_report(path, about, settings, remedies))


def status_report(path: Path, about: str, settings: GuardSettings, remedies: Sequence[str] = ()) -> Page:
    """The status as a report, from the decision log at `path`."""
    found = _status(path, settings)
    shown = [name for name, overrides in found.overrides.items() if overrides.ended]
    modes = sorted(shown, reverse=settings.shadow) or ["shadow" if settings.shadow else "guarded"]
    sections = (
        *([rules_section(found.rules)] if found.rules else []),
        *_coverage_section(found, remedies),
        *(
            _overrides_section(found.overrides[mode], mode == "shadow", found.reach.guarded > 0)
            for mode in modes
        ),
        _reward_section(found, settings),
        _cost_section(found, settings),
        _drift_section(found),
    )
    return Page("knowdo guard", f"{about} {_describe_period(found)}".strip(), sections)


def status_summary(path: Path, settings: GuardSettings) -> Json:
    """The status as JSON, from the decision log at `path`."""
    found = _status(path, settings)
    trial, drift = found.trial, found.drift
    return {
        "format": FORMAT,
        "decisions": dict(found.decisions),
        "unguarded": sum(found.reach.unguarded.values()),
        "unguarded_reasons": dict(found.reach.unguarded),
        "overrides": {name: Figure(own.rate).summary() for name, own in found.overrides.items()},
        "remedy_failures": sum(sum(own.failures.values()) for own in found.overrides.values()),
        "verdict": trial.verdict,
        "fragile": trial.fragile,
        "reward": _contrast_summary(trial.reward),
        "feedback": _contrast_summary(trial.feedback),
        "cost": {name: _contrast_summary(own) for name, own in found.spending.costs.items()},
        "drift": drift and list(dict.fromkeys(shift.measure for shift in drift.shifts if shift.flagged)),
        "rules": found.rules and rules_summary(found.rules),
    }


def _status(path: Path, settings: GuardSettings) -> Status:
    return read_status(path, settings, parse_prices(settings.price, ()).get(""))


def _contrast_summary(contrast: Contrast) -> Json:
    found = {part: Figure(getattr(contrast, part)).summary() for part in ("guarded", "holdout", "difference")}
    found["difference"]["rough"] = contrast.difference.value is not None and contrast.rough
    return found


def _describe_period(found: Status) -> str:
    if not found.period:
        return "The guard's log holds no decisions yet. Ranges are 95% intervals."
    sorts = {**found.decisions, "unguarded": found.period.decisions - sum(found.decisions.values())}
    counts = ", ".join(f"{n:,} {name.replace('holdout', 'hold-out')}" for name, n in sorts.items() if n)
    which = "The latest" if found.period.decisions >= found.most else "All"
    open_ = f" {found.unfinished:,} are on their way or were lost in a crash." * bool(found.unfinished)
    return (
        f"{which} {found.period.decisions:,} decisions in the guard's log, {_format_period(found.period)}: "
        f"{counts}.{open_} "
        f"The page reads at most the latest {found.most:,}. Ranges are 95% intervals over n episodes, and a "
        "request that names no episode counts as one."
    )


def _coverage_section(found: Status, remedies: Sequence[str]) -> Iterator[Section]:
    reach, missed = found.reach, sum(found.reach.unguarded.values())
    idle = [name for name in remedies if name not in reach.ran] if found.period else []
    if not (missed or idle):
        return
    details = [f"{name} has run on none of these requests." for name in idle]
    headline = (
        f"A remedy acted in {reach.guarded:,} of {reach.guarded + missed:,} requests outside the hold-out."
    )
    if not reach.guarded + missed:
        headline = details.pop(0)
    is_problem = bool(idle) or not reach.guarded
    verdict = Verdict("finding" if is_problem else "does_not_know", headline, tuple(details))
    tables = (_reasons_table("Not guarded", reach.unguarded),) * bool(missed)
    yield Section("Coverage", "Partial" if reach.guarded else "None", verdict, tables)


def _overrides_section(overrides: Overrides, shadow: bool, acted: bool) -> Section:
    name, did = ("In shadow", "would have decided") if shadow else ("Overrides", "decided")
    if not overrides.ended:
        advice = "Point a client's base URL at the guard, send a request, and reload this page."
        return Section(name, "Waiting", Verdict("inconclusive", "No decision has ended here yet.", (advice,)))
    headline = (
        f"A remedy {did} in the agent's place in {overrides.count:,} of {overrides.decisions:,}: "
        f"{_rate(overrides.rate)}."
    )
    details = [
        f"The request or reply {'would have been' if shadow else 'was'} changed in "
        f"{_rate(overrides.changed)}."
    ]
    details += ["Clients got the agent's own replies."] * shadow
    if not overrides.decisions:
        headline, details = f"None of {overrides.ended:,} requests came to a decision.", []
    if overrides.errors:
        details.append(
            f"{overrides.errors:,} of {overrides.ended:,} requests ended in an error, and are not counted "
            "here."
        )
    if overrides.wasted_rewards:
        details.append(
            f"{overrides.wasted_rewards:,} rewards taught nothing, since their reply made no choice. Send "
            "the id "
            "of the response that made it."
        )
    if failed := sum(overrides.failures.values()):
        details.append(f"A remedy failed in {failed:,}.")
    if shadow and (skipped := sum(overrides.skipped.values())):
        details.append(f"Remedies left {skipped:,} alone; the reasons are below.")
    tables = (
        _remedies_table(overrides, shadow),
        _moves_table(overrides, "would have got" if shadow else "got"),
        _reasons_table("Remedy failures", overrides.failures),
        _reasons_table("Skipped", overrides.skipped if shadow else {}),
    )
    quotes, failing = (
        tuple(map(_quote, overrides.examples)),
        failed or overrides.errors > overrides.ended / 10,
    )
    return Section(
        name,
        "Failures" if failing else "Shadow" if shadow else "Guarding" if acted else "Idle",
        Verdict("finding" if failing else "does_not_know", headline, tuple(details)),
        tuple(table for table in tables if table.rows),
        evidence=(Evidence(f"The latest requests that a remedy {did}", quotes),) if quotes else (),
    )


def _remedies_table(overrides: Overrides, shadow: bool) -> Table:
    rows: list[Row] = []
    for remedy in dict.fromkeys((*overrides.by_remedy, *(remedy for remedy, _ in overrides.acts))):
        acts = (f"{one_line(did, 60)} {n:,}" for (name, did), n in overrides.acts.items() if name == remedy)
        count, rate = overrides.by_remedy.get(remedy, (0, None))
        rows.append((remedy, f"{count:,}", _rate(rate) if rate else "", "; ".join(islice(acts, _MOST_ROWS))))
    did = "what it would have done" if shadow else "what it did"
    return Table("By remedy", ("", "overrides", "of all decisions", did), tuple(rows))


def _moves_table(overrides: Overrides, got: str) -> Table:
    proposed = list(dict.fromkeys(before for before, _ in overrides.moves))[:_MOST_COLUMNS]
    played = list(dict.fromkeys(after for _, after in overrides.moves))[:_MOST_COLUMNS]
    proposed, played = (sorted(names, key=lambda name: (name is None, name)) for names in (proposed, played))
    counts = [[overrides.moves.get((before, after), 0) for after in played] for before in proposed]
    rest = sum(overrides.moves.values()) - sum(map(sum, counts))
    return Table(
        f"What the agent proposed, and what the client {got}",
        ("proposed", *(f"→ {_option(name)}" for name in played)),
        tuple((_option(name), *(f"{n:,}" for n in row)) for name, row in zip(proposed, counts, strict=True)),
        f"{rest:,} more choices were of rarer options." * bool(rest),
    )


def _option(name: str | None) -> str:
    return "(none)" if name is None else one_line(name, 40)


def _reasons_table(title: str, counts: Mapping[str, int]) -> Table:
    rows = tuple((f"{n:,}", one_line(why, 200)) for why, n in islice(counts.items(), _MOST_ROWS))
    rest = sum(islice(counts.values(), _MOST_ROWS, None))
    return Table(title, ("decisions", "why"), rows, f"{rest:,} more had other reasons." * bool(rest))


def _quote(one: Example) -> Quote:
    move = f"{_option(one.proposed)} → {_option(one.played)}. " if one.played else ""
    why = "; ".join(map(_describe_action, one.acts)) or one.chooser
    episode = f", episode {one_line(one.episode, 80)}" if one.episode else ""
    return Quote(one.id, f"{_format_time(one.time)} UTC{episode}", move + why, one_line(one.asked or "", 400))


def _describe_action(act: Json) -> str:
    facts = ", ".join(
        f"{name} {f'{fact:.2g}' if isinstance(fact, float) else one_line(fact, 80)}"
        for name, fact in act.items()
        if name not in ("remedy", "did") and fact not in (None, [], "")
    )
    return f"{act['remedy']}: {act['did']}" + f" ({one_line(facts, 300)})" * bool(facts)


def _reward_section(found: Status, settings: GuardSettings) -> Section:
    name, trial = "Guarded against the hold-out", found.trial
    rows = _row("Mean reward", trial.reward, trial.share), _row("Have a reward", trial.feedback, True)
    caption = "The second row counts episodes, of the kinds that get rewards. A difference in % is in points."
    tables = (Table("Reward", _SIDES, rows, caption),) if trial.feedback.guarded.n else ()
    if not found.compared:
        verdict = Verdict(
            "inconclusive", "Nothing shows yet whether the guard helps.", (_why_no_comparison(settings),)
        )
        return Section(name, "No comparison", verdict, tables)
    notes = (
        f"It covers {found.compared.decisions:,} decisions {_format_period(found.compared)}: those made "
        "under the "
        "latest "
        "remedies and hold-out share for which there is both guarded and hold-out traffic.",
        "The interval is for one look. If you reload until it shows a difference, a false alarm is far more "
        "likely than 1 in 20, so decide beforehand when to read it.",
    )
    gap = Figure(trial.reward.difference, share=trial.share, fine=True)
    verdict = Verdict(
        "inconclusive", f"There is no clear difference in reward: {gap}.", tuple(_warnings(found))
    )
    if trial.reward.difference.value is None:
        advice = "Send each reward to the guard with its decision's id."
        verdict = Verdict("inconclusive", "The comparison needs rewards on both sides.", (advice,))
    elif trial.verdict != "inconclusive":
        among = "Among decisions with a reward, guarded" if trial.fragile else "Guarded"
        better = trial.verdict == "better"
        headline = f"{among} traffic earns {'more' if better else 'less'}: a difference of {gap}."
        verdict = Verdict("clear" if better else "finding", headline, verdict.details)
    elif trial.reward.sign:
        verdict = replace(verdict, headline=f"Missing rewards could explain the difference of {gap}.")
    return Section(name, trial.verdict.capitalize(), verdict, tables, notes=notes)


def _why_no_comparison(settings: GuardSettings) -> str:
    if settings.shadow:
        return "In shadow nothing is changed, so no reward or saving can be credited to the guard."
    if not settings.holdout:
        return (
            "Leave a random share of the traffic unguarded for comparison, for example with --set "
            "holdout=0.1."
        )
    return "There has not yet been a period with both guarded and hold-out requests."


def _warnings(found: Status) -> Iterator[str]:
    feedback = found.trial.feedback
    if feedback.sign:
        yield (
            f"Warning: {_rate(feedback.guarded).value} of guarded episodes have a reward, and "
            f"{_rate(feedback.holdout).value} of the hold-out, so the two may not be alike."
        )
    if found.trial.fragile:
        yield "Warning: the rewards that are missing could overturn the difference, if they went against it."
    if found.trial.reward.rough:
        yield "One side has under 30 episodes with a reward, so the interval is rough."


def _cost_section(found: Status, settings: GuardSettings) -> Section:
    spent, details = found.spending, tuple(_withheld(found))
    rows = [
        _row("Money for 1,000", _per_thousand(own))
        if name == "money"
        else _row("Seconds" if name == "seconds" else _cost_name(name).capitalize(), own)
        for name, own in spent.costs.items()
        if name != "money" or settings.price
    ]
    rows += [(f"Of the {name}, added by remedies", _amount(own), "", "") for name, own in spent.added.items()]
    rows += [_row("Usage not reported", spent.unmetered, True)]
    rows += [_row("Requests in an episode", spent.length)] * bool(spent.length.guarded.n)
    caption = (
        "Tokens and money are of the episodes whose usage was reported. What a tool itself costs is not "
        "seen. Without x-knowdo-episode, the request that brings its result counts as another episode. "
    ) + (
        "One price is used for all models."
        if settings.price
        else "To see the cost in money, give --set price=IN,OUT."
    )
    tables = (Table("Cost of one episode", _SIDES, tuple(rows), caption),) * bool(
        spent.costs["calls"].guarded.n
    )
    if not found.compared:
        verdict = Verdict("inconclusive", "No saving can be measured without a hold-out.", details)
        return Section("Savings and cost", "No comparison", verdict, tables)
    if not spent.comparable:
        details += ("Tokens and money are not compared: usage is missing too often, or more on one side.",)
    ways = (
        f"{word} {', '.join(names)}"
        for word, sign in (("saves", -1), ("adds", 1))
        if (names := [_cost_name(name) for name, own in spent.sure.items() if own == sign])
    )
    verdict = Verdict("does_not_know", f"For each episode, the guard {'; and it '.join(ways)}.", details)
    if not spent.sure:
        verdict = Verdict(
            "inconclusive", "There is no clear saving or added cost compared with the hold-out.", details
        )
    return Section("Savings and cost", "Measured" if spent.sure else "Inconclusive", verdict, tables)


def _withheld(found: Status) -> Iterator[str]:
    guarded, shadow = found.overrides["guarded"], found.overrides["shadow"]
    if guarded.withheld:
        yield (
            f"Tools were withheld from {guarded.withheld:,} requests, {_rate(guarded.withheld_rate)} of "
            "those that offered any. Not all of those would have called one."
        )
    if shadow.withheld:
        yield (
            f"In shadow, tools would have been withheld from {shadow.withheld:,} requests, "
            f"{_rate(shadow.withheld_rate)} of those that offered any. {shadow.called_anyway:,} of them "
            "called one."
        )


def _cost_name(name: str) -> str:
    return _COSTS.get(name, name)


def _per_thousand(contrast: Contrast) -> Contrast:
    def scaled(estimate: Estimate) -> Estimate:
        value, low, high = (
            part and round_noise(1000 * part) for part in (estimate.value, estimate.low, estimate.high)
        )
        return Estimate(value, low, high, estimate.n)

    return Contrast(scaled(contrast.guarded), scaled(contrast.holdout), scaled(contrast.difference))


def _drift_section(found: Status) -> Section:
    if not (drift := found.drift):
        return Section("Drift", "Waiting", Verdict("inconclusive", "There are too few decisions to tell."))
    flagged = [shift for shift in drift.shifts if shift.flagged]
    details = [
        f"{_shift_title(one)}: {_earlier_and_recent(one)[0].value} earlier, "
        f"{_earlier_and_recent(one)[1].value} now."
        for one in flagged
    ]
    if drift.lagging:
        details.append(
            "The reward is not judged, because the share of decisions with a reward has changed. That "
            "happens when rewards come late."
        )
    table = Table(
        "The latest quarter against the rest",
        ("", "earlier", f"since {_format_time(drift.since)} UTC", ""),
        tuple(
            (_shift_title(one), *_earlier_and_recent(one), "changed" * one.flagged) for one in drift.shifts
        ),
        f"Of {drift.traffic} traffic. A change is flagged at 95% over all the rows together, for one look. "
        "A remedy that is still learning changes these too.",
    )
    if flagged:
        verdict = Verdict("finding", "Recent decisions differ from earlier ones.", tuple(details))
    else:
        verdict = Verdict("clear", "There is no clear change.", tuple(details))
    return Section("Drift", "Drift" if flagged else "Steady", verdict, (table,))


def _shift_title(shift: Shift) -> str:
    return _SHIFTS[shift.measure].format(one_line(shift.name, 60))


def _earlier_and_recent(shift: Shift) -> list[Figure]:
    return [Figure(estimate, share=shift.share, fine=True) for estimate in (shift.earlier, shift.recent)]


def _row(title: str, contrast: Contrast, share: bool = False) -> Row:
    parts = contrast.guarded, contrast.holdout, contrast.difference
    return title, *map(_rate if share else _amount, parts)


def _rate(estimate: Estimate) -> Figure:
    return Figure(estimate, fine=True)


def _amount(estimate: Estimate) -> Figure:
    return Figure(estimate, share=False)


def _format_time(time: float) -> str:
    return f"{datetime.fromtimestamp(time, UTC):%Y-%m-%d %H:%M:%S}"


def _format_period(period: Period) -> str:
    return f"from {_format_time(period.start)} to {_format_time(period.end)} UTC"
