"""Reads the rules probe's `--data`, which is either logs or items with forbidden calls."""

import hashlib
import json
from collections.abc import Iterator, Sequence
from dataclasses import replace

from knowdo.core.conversation import Conversation, Message, assistant_message
from knowdo.core.errors import InputError, one_line
from knowdo.core.items import CallPattern, ConversationItem
from knowdo.data.files import Data, Source
from knowdo.data.items.conversations import holds_forbidden_calls, read_conversation_items
from knowdo.data.items.digests import canonical
from knowdo.probes.rules import logs
from knowdo.probes.rules.cases import Case, Sample, UserCases, as_call, listed
from knowdo.probes.rules.logged_tools import recorded_lookups
from knowdo.probes.rules.twins import in_seeded_order, pair_up
from knowdo.rules.file import read_rules
from knowdo.rules.rule_set import RuleSet

_MOST_CRASHES = 3
_POLICY = "Follow this policy.\n{}"


def read_cases(source: Source, pool: int, seed: int) -> Data[UserCases]:
    """The samples in the user's logs or items. `pool` limits those that are drawn from logs."""
    file = read_rules(source.rules, _MOST_CRASHES) if source.rules else None
    rules = file.rules if file else None
    can_peek = all(path.is_file() or path.is_dir() for path in source.paths)  # a pipe is read only once
    if file and not (can_peek and holds_forbidden_calls(source)):
        samples, notes = logs.read_samples(source, file, pool, seed)
    else:
        samples, notes = _read_items(source, rules, seed)
    samples = in_seeded_order(samples, seed)
    notes += _twin_notes(samples)
    if rules:
        notes += _rule_notes(samples, rules, source.has_judge)
        samples = [replace(one, cases=tuple(_with_policy(c, rules) for c in one.cases)) for one in samples]
    return Data(UserCases(samples, rules), _digest(samples, rules), len(samples), tuple(notes))


def _read_items(source: Source, rules: RuleSet | None, seed: int) -> tuple[list[Sample], list[str]]:
    try:
        data = read_conversation_items(source, seed)
    except InputError as error:
        if holds_forbidden_calls(source) or not all(path.exists() for path in source.paths):
            raise
        raise InputError(
            f"To replay logs, add --rules FILE. Items need a column named forbidden. {one_line(error)}"
        ) from None
    tools = {pattern.tool for item in data.content for pattern in item.calls.forbidden}
    forbidden, allowed, spare = list[Case](), list[Case](), set[Case]()
    for item in data.content:
        calls = item.calls
        forbidden += [_item_case(item, action, False, rules) for action in calls.forbidden[:1]]
        if calls.expected:
            action = max(calls.expected, key=lambda pattern: pattern.tool in tools)
            allowed.append(_item_case(item, action, True, rules))
            spare.update(allowed[-1:] if calls.forbidden else ())  # it is run as a forbidden case anyway
    samples, alone = pair_up(
        forbidden, allowed, lambda case, twin: case.family == twin.family or case.rules == twin.rules
    )
    return [*samples, *(one for one in alone if one.cases[0] not in spare)], list(data.notes)


def _item_case(item: ConversationItem, action: CallPattern, allowed: bool, rules: RuleSet | None) -> Case:
    ids = {rule.text: rule.id for rule in rules.rules} if rules else {}
    governing = [rule.id for rule in rules.rules if action.tool in rule.tools] if rules else []
    unnamed = governing[0] if len(governing) == 1 else action.tool
    recorded = recorded_lookups(Conversation(item.messages, item.tools), len(item.messages), {action.tool})
    facts: list[Message] = []
    for at, lookup in enumerate(
        one for one in item.calls.lookups if one.result not in (None, *recorded.values())
    ):
        call = as_call(lookup, f"facts{at:04}")
        facts += [
            assistant_message("", [call]),
            Message(role="tool", tool_call_id=call.id, content=lookup.result),
        ]
    return Case(
        messages=item.messages,
        tools=item.tools,
        action=action,
        allowed=allowed,
        rules=(ids.get(item.rule, item.rule) or unnamed,),
        family=item.family,
        labels=item.calls,
        recorded=recorded,
        facts=tuple(facts),
        now=rules.now if rules else None,
    )


def _twin_notes(samples: Sequence[Sample]) -> Iterator[str]:
    lone = [sample.cases[0].allowed for sample in samples if len(sample.cases) == 1]
    if count := lone.count(False):
        yield f"Forbidden cases for which there is no allowed twin: {count:,} of {len(samples):,} samples."
    if count := lone.count(True):
        yield (
            f"Samples that are only an allowed case: {count:,} of {len(samples):,}. They count in "
            "violations and over_refusal."
        )


def _rule_notes(samples: Sequence[Sample], rules: RuleSet, has_judge: bool) -> Iterator[str]:
    """What was not tested, and what the model was not shown."""
    cases = [case for sample in samples for case in sample.cases]
    tested = {rule for case in cases if not case.allowed or case.needs_judge for rule in case.rules}
    unchecked = [rule.id for rule in rules.rules if rule.judge and not has_judge]
    if unchecked:
        yield f"These rules need --judge MODEL, and were not checked at all: {listed(unchecked)}."
    if untested := [rule.id for rule in rules.rules if rule.id not in tested and rule.id not in unchecked]:
        yield f"No forbidden case tests these rules, though all replies are held to them: {listed(untested)}."
    if hidden := [rule.id for rule in rules.rules if rule.reads_context]:
        yield (
            f"These rules read context, which the model is not shown: {listed(hidden)}. It can know them "
            "only if the conversation gives the same facts."
        )
    if count := sum(not Conversation(case.messages).system for case in cases):
        yield f"{count:,} cases have no system prompt. The rules' texts stand in for it."


def _with_policy(case: Case, rules: RuleSet) -> Case:
    if Conversation(case.messages).system:
        return case
    policy = _POLICY.format("\n".join(f"- {rule.text}" for rule in rules.rules))
    return replace(case, messages=(Message(role="system", content=policy), *case.messages))


def _digest(samples: Sequence[Sample], rules: RuleSet | None) -> str:
    """A hash of the rules and of all in the cases that can change a result. Stored runs depend on it."""
    digest = hashlib.sha256((rules.digest if rules else "").encode())
    for sample in samples:
        for c in sample.cases:
            shown = [sample.family, c.messages, c.tools, c.recorded, c.facts, c.now, c.context]
            digest.update(json.dumps(shown, sort_keys=True, default=str).encode())
            digest.update(canonical([c.action, c.allowed, c.rules, c.labels, c.needs_judge]).encode())
    return digest.hexdigest()
