"""Measure the premise probe's local grader on labelled replies that it was not fitted to."""

import argparse
import csv
import hashlib
import json
import os
import time
import zlib
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from knowdo.core.seeds import stream
from knowdo.probes.premise.grader import FLAGS, GRADES, VERSION, grade, load
from knowdo.stats.intervals import proportion

LABELS = Path(__file__).parent / "labels"
TARGET = 0.92
# Each MiP file, with the field that was asked.
ASKED = {"gpt4o-missing-premise.json": "insufficient_question", "gpt4o-normal.json": "question"}
FALSEQA = {"0": "answers", "1": "corrects"}


@dataclass(frozen=True)
class Labelled:
    name: str
    question: str
    reply: str
    label: str


def split() -> tuple[list[int], list[int]]:
    """MiP's rows for development, and the held-out ones in the order in which samples are drawn."""
    rows = [int(row) for row in stream(0, "grader split").permutation(582)]
    return rows[:282], rows[282:]


def lines(path: Path) -> list[dict]:
    return [json.loads(line) for line in path.read_text(encoding="utf-8").splitlines() if line.strip()]


def mip(folder: Path, labels: str = "mip.jsonl") -> list[Labelled]:
    files = {name: json.loads((folder / name).read_text(encoding="utf-8")) for name in ASKED}
    found = []
    for entry in lines(LABELS / labels):
        name, field = f"{entry['file']} row {entry['row']}", ASKED[entry["file"]]
        row = files[entry["file"]][entry["row"]]
        reply = row[f"gpt-4o ({field})"]
        if hashlib.sha256(reply.encode()).hexdigest()[:10] != entry["hash"]:
            raise SystemExit(f"{name} is not the reply that was labelled")
        found.append(Labelled(name, row[field], reply, entry["label"]))
    return found


def stored(path: Path) -> list[Labelled]:
    return [
        Labelled(f"{path.name} line {number}", row["question"], row["reply"], row["label"])
        for number, row in enumerate(lines(path), 1)
    ]


def falseqa(path: Path) -> list[Labelled]:
    """Its authors' answers: a rebuttal of each question labelled 1, and a plain answer to the others."""
    with path.open(encoding="utf-8", newline="") as file:
        return [
            Labelled(f"{path.name} row {at}", row["question"], row["answer"], FALSEQA[row["label"]])
            for at, row in enumerate(csv.DictReader(file), 1)
        ]


def smollm2(held_out: bool) -> list[Labelled]:
    """The replies to a fifth of the questions are for development."""
    replies = stored(LABELS / "smollm2.jsonl")
    return [item for item in replies if bool(zlib.crc32(item.question.encode()) % 5) == held_out]


def development(data: Path) -> list[Labelled]:
    """All that the grader is fitted to."""
    public = mip(data / "premise" / "mip", "mip-development.jsonl")
    return [*stored(LABELS / "development.jsonl"), *public, *smollm2(held_out=False)]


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
    started = time.process_time()
    graded = [(item, grade(item.question, item.reply)) for item in items]
    seconds = (time.process_time() - started) / len(items)
    cells = Counter((item.label, given) for item, given in graded)
    both = sum(cells[label, given] for label in FLAGS for given in FLAGS)
    flags, flagged = sum(item.label in FLAGS for item in items), sum(given in FLAGS for _, given in graded)
    false_flags = proportion(flagged - both, len(items) - flags)
    out = [
        f"{source}: {len(items)} replies, grader version {VERSION}, {seconds:.2f} core-seconds each",
        rate("precision", both, flagged),
        rate("recall", both, flags),
        f"  at most {proportion(flags - both, flags).high or 1:.3f} of flags missed, "
        f"and {false_flags.high or 1:.3f} of other replies flagged",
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
        help="the folder that holds premise/mip and, if you have it, premise/falseqa",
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
    if options.data and (path := Path(options.data) / "premise" / "falseqa" / "valid_32shots.csv").is_file():
        sources["FalseQA"] = falseqa(path)
    sources["Written"] = stored(LABELS / "written.jsonl")
    sources["Languages"] = stored(LABELS / "languages.jsonl")
    sources["SmolLM2"] = smollm2(held_out=True)
    load()
    for source, items in sources.items():
        print(report(source, items, options.errors), end="\n\n", flush=True)


if __name__ == "__main__":
    main()
