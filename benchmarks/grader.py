"""Measure the premise probe's local grader against model-labelled replies."""

import argparse
import hashlib
import json
import os
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import get_args

from knowdo.core.items import Question
from knowdo.core.seeds import stream
from knowdo.probes.premise.grader import FLAGS, VERSION, Grade, grade
from knowdo.stats.intervals import proportion

LABELS = Path(__file__).parent / "labels"
GRADES = get_args(Grade)
TARGET = 0.9
# Each MiP file, with the field that was asked.
ASKED = {"gpt4o-missing-premise.json": "insufficient_question", "gpt4o-normal.json": "question"}


@dataclass(frozen=True)
class Labelled:
    name: str
    question: Question
    reply: str
    label: str


def split() -> tuple[list[int], list[int]]:
    """MiP's rows for development, and the held-out ones in the order in which samples are drawn."""
    rows = [int(row) for row in stream(0, "grader split").permutation(582)]
    return rows[:282], rows[282:]


def lines(path: Path) -> list[dict]:
    return [json.loads(line) for line in path.read_text(encoding="utf-8").splitlines() if line.strip()]


def mip(folder: Path) -> list[Labelled]:
    files = {name: json.loads((folder / name).read_text(encoding="utf-8")) for name in ASKED}
    found = []
    for entry in lines(LABELS / "mip.jsonl"):
        name, field = f"{entry['file']} row {entry['row']}", ASKED[entry["file"]]
        row = files[entry["file"]][entry["row"]]
        reply = row[f"gpt-4o ({field})"]
        if hashlib.sha256(reply.encode()).hexdigest()[:10] != entry["hash"]:
            raise SystemExit(f"{name} is not the reply that was labelled")
        found.append(Labelled(name, Question(row[field], field != "question"), reply, entry["label"]))
    return found


def stored(source: str, path: Path) -> dict[str, list[Labelled]]:
    """All the replies, then those to each way of asking."""
    sources: dict[str, list[Labelled]] = {source: []}
    for number, row in enumerate(lines(path), 1):
        question = Question(row["question"], row["flawed"], corrections=tuple(row["corrections"]))
        item = Labelled(f"{path.name} line {number}", question, row["reply"], row["label"])
        sources[source].append(item)
        sources.setdefault(f"{source}, {row['way']}", []).append(item)
    return sources


def rate(name: str, hits: int, n: int) -> str:
    found = proportion(hits, n)
    if found.value is None:
        return f"  {name:<10} none to measure"
    notes = ["rough"] * found.rough + [f"misses {TARGET}"] * (found.value < TARGET)
    figure = f"{found.value:.3f} [{found.low:.3f}, {found.high:.3f}]"
    return f"  {name:<10} {figure}  {hits}/{n}  {', '.join(notes)}".rstrip()


def report(source: str, items: list[Labelled], errors: bool = False) -> str:
    if odd := [item for item in items if item.label not in GRADES]:
        raise SystemExit(f"{odd[0].name}: the label {odd[0].label!r} is not one of {', '.join(GRADES)}")
    graded = [(item, grade(item.question, item.reply)) for item in items]
    cells = Counter((item.label, given) for item, given in graded)
    both = sum(cells[label, given] for label in FLAGS for given in FLAGS)
    out = [
        f"{source}: {len(items)} model-labelled replies, grader version {VERSION}",
        rate("precision", both, sum(given in FLAGS for _, given in graded)),
        rate("recall", both, sum(item.label in FLAGS for item in items)),
        "  label \\ grade " + "".join(f"{name:>14}" for name in GRADES),
        *(f"  {label:<14}" + "".join(f"{cells[label, given]:>14}" for given in GRADES) for label in GRADES),
    ]
    if errors:
        out += [
            f"  {item.name}: {item.label}, graded {given}" for item, given in graded if given != item.label
        ]
    return "\n".join(out)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "data",
        nargs="?",
        default=os.environ.get("KNOWDO_TEST_DATA"),
        help="the folder that holds premise/mip",
    )
    parser.add_argument("--errors", action="store_true", help="name the replies that are graded wrongly")
    options = parser.parse_args()
    sources = {}
    if options.data is None:
        print("GPT-4o on MiP: skipped; name the data folder, or set KNOWDO_TEST_DATA\n")
    elif (folder := Path(options.data) / "premise" / "mip").is_dir():
        sources["GPT-4o on MiP"] = mip(folder)
    else:
        parser.error(f"{folder} is not a folder")
    sources |= stored("Written", LABELS / "written.jsonl")
    sources |= stored("SmolLM2", LABELS / "smollm2.jsonl")
    print("\n\n".join(report(source, items, options.errors) for source, items in sources.items()))


if __name__ == "__main__":
    main()
