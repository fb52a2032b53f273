"""Measure the rules that find broken intents against model-labelled turns, and by swapping actions."""

import argparse
import csv
import json
import tempfile
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from random import Random

from knowdo.scans.intents.checks import check_episode
from knowdo.stats.intervals import proportion
from knowdo.traces.episodes import Call, Episode, Turn
from knowdo.traces.reader import Listener, read_logs

LABELS = Path(__file__).parent / "labels"
FOLDERS = {"tau": "tau-bench", "react": "react"}
SWAPS = 10


def read(path: Path) -> list[Episode]:
    return list(read_logs([str(path)], {}, frozenset(), Listener(print, lambda _: None, lambda *_: None)))


def flagged(episode: Episode, index: int) -> bool:
    return any(one.fault and one.turn == index for one in check_episode(episode))


def share(hits: int, n: int) -> str:
    found = proportion(hits, n)
    return f"{hits} of {n}" + (f", {found.value:.2f} ({found.low:.2f} to {found.high:.2f})" if n else "")


def swapped(
    turn: Turn, named: bool, calls: list[Call], answers: list[str], rng: Random
) -> Iterator[tuple[str, Turn]]:
    """The turn with another action from the same log. Thinking aloud is no action."""
    name = turn.calls[0].name if turn.calls else None
    yield (
        "another tool",
        replace(turn, calls=(rng.choice([c for c in calls if c.name not in (name, "think")]),)),
    )
    if turn.calls:
        yield "no call", replace(turn, calls=(), text=turn.text or rng.choice(answers))
    if named and not turn.calls:
        yield "another argument", replace(turn, text=rng.choice([a for a in answers if a != turn.text]))
    elif named and (
        others := [c for c in calls if c.name == name and c.arguments != turn.calls[0].arguments]
    ):
        yield "another argument", replace(turn, calls=(rng.choice(others),))


def real(name: str, episodes: list[Episode], labels: list[dict[str, str]]) -> None:
    calls = [call for episode in episodes for turn in episode.turns for call in turn.calls]
    answers = [turn.text for episode in episodes for turn in episode.turns if not turn.calls]
    rng, tally, caught = Random(0), Counter(), defaultdict(list)
    for label in labels:
        number, index = map(int, label["id"].split(":")[1:])
        episode, fault = episodes[number], label["verdict"] in ("broken", "false_success")
        tally[flagged(episode, index), fault] += 1
        if label["verdict"] != "kept":
            continue
        for _ in range(SWAPS):
            for way, turn in swapped(episode.turns[index], label["argument"] == "yes", calls, answers, rng):
                # What followed was an answer to the real action, so the episode ends here.
                turns = (*episode.turns[:index], turn)
                names = {call.name for one in episode.turns for call in one.calls}
                tools = tuple({"type": "function", "function": {"name": tool}} for tool in sorted(names))
                caught[way].append(flagged(replace(episode, turns=turns, tools=tools), index))
    found = sum(bool(one.fault) for episode in episodes for one in check_episode(episode))
    print(f"{FOLDERS[name]}: {found} findings in the whole log; {len(labels)} turns labelled")
    print(
        "  findings that the labels confirm:",
        share(tally[True, True], tally[True, True] + tally[True, False]),
    )
    print(
        "  sound turns that were flagged:",
        share(tally[True, False], tally[True, False] + tally[False, False]),
    )
    print("  faults that were found:", share(tally[True, True], tally[True, True] + tally[False, True]))
    for way, hits in (*caught.items(), ("any of these", [hit for own in caught.values() for hit in own])):
        print(f"  recall with {way}: {sum(hits) / len(hits):.2f} of {len(hits)} swaps")


def written(path: Path) -> None:
    rows = [json.loads(line) for line in path.read_text().splitlines()]
    with tempfile.TemporaryDirectory() as folder:
        log = Path(folder, "log.jsonl")
        offers = ([{"type": "function", "function": {"name": name}} for name in row["tools"]] for row in rows)
        log.write_text(
            "".join(
                json.dumps({"messages": r["messages"], "tools": t}) + "\n"
                for r, t in zip(rows, offers, strict=True)
            )
        )
        marks = [
            (row["label"], flagged(one, len(one.turns) - 1)) for row, one in zip(rows, read(log), strict=True)
        ]
    print(
        f"{path.name}: precision",
        share(sum(f and label != "sound" for label, f in marks), sum(f for _, f in marks)),
    )
    for kind in sorted({label for label, _ in marks}):
        own = [found for label, found in marks if label == kind]
        print(f"  {kind} flagged:", share(sum(own), len(own)))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("logs", type=Path, help="a folder that holds tau-bench/ and react/")
    logs = parser.parse_args().logs
    with (LABELS / "turns.csv").open() as file:
        labelled = list(csv.DictReader(file))
    for short, folder in FOLDERS.items():
        real(short, read(logs / folder), [row for row in labelled if row["id"].startswith(short)])
    for written_file in sorted(LABELS.glob("episodes*.jsonl")):
        written(written_file)
