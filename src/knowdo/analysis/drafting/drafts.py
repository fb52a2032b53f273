"""Drafts of rules: making them, trying them on the logs, and writing those that stand as a rules file."""

import re
import textwrap
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from datetime import datetime
from itertools import count
from typing import Literal, NamedTuple

import tomli_w

from knowdo.analysis.drafting.fields import private_parts
from knowdo.analysis.drafting.trial import RuleTally, Trial
from knowdo.core.errors import one_line
from knowdo.rules.cel import Environment
from knowdo.rules.cel_errors import CompileError
from knowdo.rules.file import FORMAT
from knowdo.rules.rule import Rule
from knowdo.rules.rule_set import RuleSet
from knowdo.scans.faults import GIVE_UP_AFTER
from knowdo.scans.scope import count_of, in_words
from knowdo.traces.episodes import Episode

Source = Literal["policy", "habit", "schema"]
Fault = Literal["invalid", "private", "unknown_name", "failed", "undecided", "too_many"]
_LONGEST = 8000  # characters in all of a draft's keys
_WIDTH = 110


class Pattern(NamedTuple):
    """What calls of one tool are to be like. Tools with the same pattern share a rule."""

    name: str
    clause: str
    """It completes the sentence "When calling TOOL, ..."."""
    require: str
    when: str = ""


@dataclass(frozen=True)
class Draft:
    """A rule that has not been approved."""

    rule: Rule
    source: Source
    grounds: tuple[str, ...]
    """Sentences on why it was drafted."""


@dataclass(frozen=True)
class Tried:
    """A draft that compiles, and what it said of the logs."""

    draft: Draft
    tally: RuleTally


class Rejection(NamedTuple):
    """A draft that was dropped."""

    id: str
    fault: Fault
    detail: str
    """What is wrong, in words for whoever wrote the draft."""


def merged(source: Source, found: Iterable[tuple[str, Pattern, str]]) -> Iterator[Draft]:
    """A draft for each distinct pattern, given each as a tool, a pattern and the grounds for it."""
    groups: dict[Pattern, dict[str, str]] = {}
    for tool, pattern, grounds in found:
        groups.setdefault(pattern, {})[tool] = grounds
    for pattern, tools in groups.items():
        name = pattern.name if len(tools) > 1 else f"{next(iter(tools))}-{pattern.name}"
        text = f"When calling {in_words([*tools], 'or')}, {pattern.clause}."
        rule = Rule(as_id(name), " ".join(text.split()), tuple(tools), pattern.when, pattern.require)
        rule = replace(rule, from_schema=source == "schema")
        yield Draft(rule, source, tuple(dict.fromkeys(tools.values())))


def as_id(name: str) -> str:
    """A valid id that is made from any text, with room for a number at its end."""
    return re.sub(r"[\W_]+", "-", name.lower()).strip("-")[:60].strip("-") or "rule"


def with_free_id(rule: Rule, taken: Container[str]) -> Rule:
    """The rule, with a number after its id if that is taken."""
    ids = (f"{rule.id[:60]}-{number}" if number > 1 else rule.id for number in count(1))
    return replace(rule, id=next(one for one in ids if one not in taken))


def all_text(rule: Rule) -> str:
    """Everything that a file holds of a rule."""
    return " ".join([rule.id, rule.text, *rule.tools, rule.when, rule.require, rule.judge])


def screen(
    drafts: Sequence[Draft], episodes: Iterable[Episode], now: datetime | None = None, public: str = ""
) -> tuple[list[Tried], list[Rejection]]:
    """Compile the drafts, whose ids must differ, and try them on the logs.

    What `public` holds is the user's own text, which a draft may quote even if it looks private.
    """
    environment = Environment()
    faults = {draft.rule.id: _fault_in_text(draft.rule, environment, public) for draft in drafts}
    tried = []
    if sound := [draft for draft in drafts if not faults[draft.rule.id]]:
        with closing(RuleSet([draft.rule for draft in sound], now, GIVE_UP_AFTER)) as rules:
            trial = Trial(rules, episodes)
        for draft in sound:
            tally = trial.tallies[draft.rule.id]
            faults[draft.rule.id] = _fault_on_logs(tally, trial)
            tried += [] if faults[draft.rule.id] else [Tried(draft, tally)]
    return tried, [fault for fault in faults.values() if fault]


def _fault_in_text(rule: Rule, environment: Environment, public: str) -> Rejection | None:
    text = all_text(rule)
    if len(text) > _LONGEST or not re.sub(r"[\n\t]", "", text).isprintable():
        return Rejection(rule.id, "invalid", f"It must be under {_LONGEST:,} characters, all printable.")
    if any(part not in public for part in private_parts(text)):
        return Rejection(rule.id, "private", "It holds a key, an e-mail address or a long number.")
    for key, source in (("when", rule.when), ("require", rule.require)):
        try:
            if source:
                environment.compile(source)
        except CompileError as error:
            return Rejection(rule.id, "invalid", f"Its {key} does not compile: {error}")
    return None


def _fault_on_logs(tally: RuleTally, trial: Trial) -> Rejection | None:
    rule = tally.rule
    if causes := [name.cause for name in trial.unknown_names if name.rule is rule]:
        return Rejection(rule.id, "unknown_name", " ".join(f"The {cause}" for cause in causes))
    if tally.first_failure:
        return Rejection(rule.id, "failed", tally.first_failure.evidence)
    if tally.applied and not tally.decided and not tally.awaiting_judge:
        return Rejection(rule.id, "undecided", f"It was unknown every time. {' '.join(tally.causes)}")
    return None


def rules_text(tried: Sequence[Tried], heading: Sequence[str], now: datetime | None) -> str:
    """The rules file. Each rule has a comment with its grounds and its results on the logs."""
    parts = [_comment(heading), f"format = {FORMAT}\n"]
    if now:
        advice = "The policy's own time, since the logs have none. Remove it before you guard a live agent."
        parts[-1] += f"{_comment([advice])}now = {now.isoformat()}\n"
    for one in tried:
        rule = one.draft.rule
        values: Mapping[str, str | Sequence[str]] = {
            "id": rule.id,
            "text": rule.text,
            "tools": rule.tools,
            "when": rule.when,
            "require": rule.require,
            "judge": rule.judge,
        }
        lines = "".join(f"{key} = {_toml(value)}\n" for key, value in values.items() if value)
        lines += "from_schema = true\n" * rule.from_schema
        parts.append(f"{_comment([*one.draft.grounds, _results(one.tally)])}[[rule]]\n{lines}")
    return "\n".join(parts)


def _results(tally: RuleTally) -> str:
    counts, kind = tally.verdicts, "call" if tally.rule.is_about_calls else "reply"
    if not tally.applied:
        return f"It never applied in the logs, so no {kind} there shows whether it is right."
    if tally.rule.judge:
        return f"It applied {count_of(tally.applied, 'time')} in the logs. It needs --judge."
    successes = tally.episodes_broken[True]
    return (
        f"On the logs: {counts['pass']:,} passed, {counts['violation']:,} broken, "
        f"{counts['unknown']:,} unknown."
        + (f" It is broken in {count_of(successes, 'successful episode')}." if successes else "")
        + ("" if counts["pass"] else " It never passed.")
        + (" The guard would stop the unknown ones too." if counts["unknown"] else "")
    )


def _comment(sentences: Iterable[str]) -> str:
    printable = ("".join(filter(str.isprintable, one_line(one, _LONGEST))) for one in sentences)
    lines = (line for one in printable for line in textwrap.wrap(one, _WIDTH - 2, break_on_hyphens=False))
    return "".join(f"# {line}\n" for line in lines)


def _toml(value: str | Sequence[str]) -> str:
    """A value in TOML. CEL goes in a literal string where it can, so that its quotes need no escapes."""
    if not isinstance(value, str):
        return f"[{', '.join(map(_toml, value))}]"
    if "'''" not in value and re.sub(r"[\n\t]", "", value).isprintable():
        if "\n" in value or ("'" in value and '"' in value):
            return f"'''\n{value}\n'''"
        if '"' in value:
            return f"'{value}'"
    return tomli_w.dumps({"v": value}).removeprefix("v = ").rstrip("\n")
