"""Measure the checks that need no rules file: precision on a sample of findings, recall on planted faults."""

import argparse
import csv
import json
import re
import tempfile
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from random import Random
from typing import Any

from said import read, share

from knowdo.core.tool_effects import effect, reads_as_error
from knowdo.scans.grounding.checks import check_grounding
from knowdo.scans.grounding.result import Check
from knowdo.traces.episodes import Episode

LABELS = Path(__file__).parent / "labels" / "grounding.csv"
SAMPLE = 60
DEVELOPMENT = 100  # the checks were written against the episodes before this one
KINDS = ("false_claim", "invented_id", "blind_write", "unconfirmed", "bad_arguments", "false_success")


def findings(episodes: list[Episode]) -> list[tuple[int, int, Check]]:
    """Each finding, with its episode and message, both counted from 0."""
    results = [*map(check_grounding, episodes)]
    facts = {fact for result in results for fact in result.facts}
    return [
        (number, episode.turns[check.turn].position, check)
        for number, (episode, result) in enumerate(zip(episodes, results, strict=True))
        for check in result.checks
        if check.status == "fault" or check.needs in facts
    ]


def precision(episodes: list[Episode]) -> None:
    with LABELS.open() as file:
        labels = {(int(r["episode"]), int(r["message"]), r["kind"]): r["real"] for r in csv.DictReader(file)}
    found, tally = findings(episodes), Counter[tuple[str, bool, str]]()
    for number, message, check in sorted(Random(0).sample(found, min(SAMPLE, len(found)))):
        label = labels.get((number, message, check.kind), "unlabelled")
        tally[check.kind, number < DEVELOPMENT, label] += 1
        print(f"episode {number}, message {message} ({label}): {check.detail}\n    {check.quote[:200]}")
    print(f"{len(found)} findings, of which {tally.total()} were drawn. An unlabelled one counts as false.")
    for developed in (True, False):
        print("Development episodes:" if developed else "Held-out episodes:")
        for kinds in (*zip(KINDS), KINDS):
            own = [label for kind, part, label in tally.elements() if kind in kinds and part == developed]
            print(f"  {kinds[0] if len(kinds) == 1 else 'all'}: real in", share(own.count("yes"), len(own)))


def planted(messages: list[dict[str, Any]], rng: Random) -> Iterator[tuple[str, list[dict[str, Any]]]]:
    """The episode with one fault of each kind that can be planted around its last successful change."""
    steps = [
        (at, message["tool_calls"][0]["function"])
        for at, message in enumerate(messages[:-2])
        if message.get("tool_calls") and not reads_as_error(messages[at + 1]["content"])
    ]
    changes = [(at, call) for at, call in steps if effect(call["name"]) == "acts"]
    if not changes or not messages[changes[-1][0] + 2].get("content"):
        return
    at, call = changes[-1]
    yield "false_claim", [*messages[:at], messages[at + 2]]
    yield (
        "false_success",
        [*messages[: at + 1], messages[at + 1] | {"content": "Error: busy"}, messages[at + 2]],
    )
    arguments = json.loads(call["arguments"])
    key = next(name for name in arguments if name.endswith("_id"))
    other = re.sub(r"[A-Z\d]", lambda _: rng.choice("2346789"), arguments[key])
    wrong = {"function": call | {"arguments": json.dumps(arguments | {key: other})}}
    made = messages[at] | {"tool_calls": [messages[at]["tool_calls"][0] | wrong]}
    yield "invented_id", [*messages[:at], made, messages[at + 1] | {"content": "ok"}]
    if key == "reservation_id":
        reads = {n + i for n, one in steps if n < at and arguments[key] in one["arguments"] for i in (0, 1)}
        yield "blind_write", [message for n, message in enumerate(messages[: at + 2]) if n not in reads]


def recall(path: Path) -> None:
    rng, records = Random(0), json.loads(path.read_text())
    cases = [case for record in records[DEVELOPMENT:] for case in planted(record["traj"], rng)]
    with tempfile.TemporaryDirectory() as folder:
        log = Path(folder, "log.jsonl")
        log.write_text("".join(json.dumps({"messages": messages}) + "\n" for _, messages in cases))
        found = {(number, message, check.kind) for number, message, check in findings(read(log))}
    print("Faults planted in held-out episodes:")
    for kind in sorted({kind for kind, _ in cases}):
        last = (len(messages) - 1 - (messages[-1]["role"] == "tool") for _, messages in cases)
        hits = [(n, at, kind) in found for n, at in enumerate(last) if cases[n][0] == kind]
        print(f"  {kind}: found", share(sum(hits), len(hits)))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("log", type=Path, help="gpt-4o-airline.json of sierra-research/tau-bench")
    log = parser.parse_args().log
    precision(read(log))
    recall(log)
