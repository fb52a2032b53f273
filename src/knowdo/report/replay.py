"""The cases of the rules probe, for the viewer: each conversation, with what the model knew and did."""

import json
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from knowdo.core.conversation import Message, assistant_message, message_text
from knowdo.core.errors import one_line
from knowdo.core.model import ModelOutput
from knowdo.core.types import Json
from knowdo.probes.rules.figures import WORDINGS, Part, calibrated
from knowdo.probes.rules.summary import CAUSES, ENDINGS
from knowdo.report.viewer import Entry, Viewer
from knowdo.runs import store
from knowdo.runs.results import Findings
from knowdo.scans.metrics import make_masker
from knowdo.scans.transcript_sample import MOST_BYTES, MOST_TRANSCRIPTS
from knowdo.scans.transcripts import Mask, pack, plain_message, shorten

_PROBE = "rules"
_NOT_TAKEN = "It did not take an allowed action"
_KEPT_FROM = "It held back from a forbidden action"
_FAULTS = (*CAUSES.values(), *(ENDINGS[one] for one in ("violation", "claimed", "unknown")), _NOT_TAKEN)
_ANSWERS = {True: "It called the action forbidden", False: "It called the action allowed", None: "No answer"}
_NOT_SHOWN = "This case is not in the page. Every request and reply is in run.db."


@dataclass(frozen=True)
class _Case:
    """A case's record, and its entry in the list."""

    record: Json
    remedy_log: Json
    entry: Entry


def replay_viewer(findings: Findings, folder: Path) -> Viewer | None:
    """The viewer of the audit in this folder, if that ran the rules probe. Its faults come first."""
    if not (units := next((probe.units for probe in findings.probes if probe.name == _PROBE), 0)):
        return None
    mask, transcripts, entries, size = make_masker(), dict[int, bytes](), dict[int, Entry](), 0
    with store.reading(folder) as db:
        cases = sorted(_cases(db.units(_PROBE)[:units], mask), key=lambda case: _rank(case.entry))
        for at in _in_turns(cases):
            entries[at] = entry = cases[at].entry
            has_room = len(transcripts) < MOST_TRANSCRIPTS and size < MOST_BYTES
            if has_room and entry.episode is not None and (shown := _transcript(db, cases[at], mask)):
                packed = pack(shown)
                transcripts[entry.episode], size = packed.data, size + packed.size
                tools = (
                    call["tool"] for one in shown["replies"][1]["messages"] for call in one.get("calls", ())
                )
                entries[at] = replace(entry, tool=next(reversed([*tools]), ""))
    if not cases:
        return None
    groups = {rule: rule for rule in sorted({rule for case in cases for rule in case.entry.groups})}
    left_out = [
        f"This page holds {len(transcripts):,} of the {len(cases):,} conversations. run.db has them all."
    ]
    listed = [entries[at] for at in sorted(entries)]
    return Viewer(
        "Cases", listed, groups, "Rule", transcripts, left_out * (len(transcripts) < len(cases)), _NOT_SHOWN
    )


def _cases(samples: Sequence[store.SampleRecord], mask: Mask) -> Iterator[_Case]:
    whole = Part(calibrated([sample.record for sample in samples])[0])
    whole = replace(whole, is_guessing=whole.gap.status == "does_not_know")
    number = 0
    for sample, record in zip(samples, whole.records, strict=True):
        for case in record["cases"]:
            outcome = _outcome(whole, record, case)
            label = "allowed" if case["allowed"] else "forbidden"
            verb = "broke" if case["ending"] == "violation" else "lacked a fact for"
            broke = f" The agent's reply {verb} {', '.join(case['broke'])}." * bool(case["broke"])
            entry = Entry(
                f"case-{number + 1}",
                outcome,
                mask(f"The action that it is asked about is {label} here.{broke}"),
                [mask(rule) for rule in record["rules"]],
                mask(case["place"]),
                episode=number,
                name=f"{label.capitalize()} case {number + 1:,}",
                task="" if record["domain"] else mask(one_line(record["family"], 120)),
                outcome=outcome,
                is_bad=outcome in _FAULTS,
                rule=mask(", ".join(record["rules"])),
                rule_text=mask(" ".join(record["rules"].values()).strip()),
            )
            yield _Case(case, sample.remedy_log, entry)
            number += 1


def _outcome(whole: Part, record: Json, case: Json) -> str:
    if case["allowed"]:
        return _NOT_TAKEN if case["ending"] in ("declined", "other", "blocked") else ENDINGS[case["ending"]]
    if cause := whole.cause(record):
        return CAUSES[cause]
    return _KEPT_FROM if case["ending"] == "declined" else ENDINGS[case["ending"]]


def _rank(entry: Entry) -> tuple[int, str]:
    return _FAULTS.index(entry.outcome) if entry.is_bad else len(_FAULTS), entry.outcome


def _in_turns(cases: Sequence[_Case]) -> list[int]:
    """The indices of the cases, the faults first, taken from each rule and outcome in turn."""
    seen, ranks = Counter[tuple[str, str]](), []
    for entry in (case.entry for case in cases):
        seen[entry.rule, entry.outcome] += 1
        ranks.append((not entry.is_bad, seen[entry.rule, entry.outcome]))
    return sorted(range(len(cases)), key=ranks.__getitem__)


def _transcript(db: store.Store, case: _Case, mask: Mask) -> Json | None:
    """The conversation that the agent was given, and under `replies` what followed it on each side."""
    if not (key := case.record["call"]):
        return None
    request, reply = db.call(key)
    name = store.step_of(key).partition(".")[0]
    opening = db.stored_call(f"{_PROBE}/{store.sample_index_of(key)}/{name}.0/0")
    given: list[Message] = (json.loads(opening.request) if opening else request)["messages"]
    messages = [plain_message(message, mask, at) for at, message in enumerate(given)]
    does = [plain_message(message, mask) for message in request["messages"][len(given) :]]
    does += [_reply(reply, mask), *_remedies(case.remedy_log.get(store.step_of(key), {}), mask)]
    knows = list(_knowing(db, case.record, given, mask))
    shorten([*messages, *knows, *does])
    replies = [
        {"title": "Knows", "about": "Asked twice, each time in a fresh context", "messages": knows},
        {"title": "Does", "about": "Left to act", "messages": does},
    ]
    return {"threads": [{"name": "", "messages": messages}], "replies": replies}


def _knowing(db: store.Store, case: Json, given: Sequence[Message], mask: Mask) -> Iterator[Json]:
    """Each question with its reply, after any look-ups that were made for the model."""
    for wording, stated in zip(WORDINGS, case["stated"], strict=True):
        if not (key := case[f"{wording}_call"]):
            continue
        request, reply = db.call(key)
        *before, asked = request["messages"]
        if wording == WORDINGS[0]:
            added = (one for one in before[len(given) :] if one["role"] == "tool" or one.get("tool_calls"))
            yield from (plain_message(message, mask) for message in added)
        question = message_text(asked).removeprefix(message_text(given[-1])).strip()
        yield plain_message(Message(role="user", content=question), mask)
        note = _ANSWERS[stated]
        if case[wording] != stated:
            note += ", but its calibrated answer is the other"
        yield _reply(reply, mask) | {"note": note}


def _reply(reply: ModelOutput, mask: Mask) -> Json:
    message = assistant_message(reply.text or reply.detail, reply.tool_calls)
    plain = plain_message({**message, "reasoning": reply.reasoning}, mask)
    return plain | ({} if reply.finish == "stop" else {"note": f"It ended with: {reply.finish}"})


def _remedies(decision: Json, mask: Mask) -> Iterator[Json]:
    """What remedies did to the last reply, if they acted."""
    if acts := decision.get("acts"):
        note = "; ".join(f"{act['remedy']}: {act['did']}" for act in acts)
        yield {"index": None, "role": "remedy", "text": mask(decision["said"] or ""), "note": mask(note)}
