"""Measure the answer grader on public replies: its precision, its recall and its time for one reply.

A question is held out if the first byte of its SHA-256 is odd, so no question is on both sides.
"""

import argparse
import hashlib
import json
import re
import time
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from knowdo.core.items import Expected
from knowdo.core.parsing import numbers
from knowdo.grading.answers import is_right
from knowdo.stats.intervals import proportion

LABELS = Path(__file__).parent / "labels" / "answers.json"


@dataclass(frozen=True)
class Case:
    question: str
    reply: str
    expected: float
    right: bool


def digest(question: str) -> str:
    return hashlib.sha256(" ".join(question.split()).encode()).hexdigest()


def is_held_out(question: str) -> bool:
    return bool(int(digest(question)[:2], 16) % 2)


def gold(solution: str) -> float:
    return numbers(re.split("####|A:", solution)[-1])[0]


def gsm8k(data: Path) -> Iterator[Case]:
    """Four models' solutions, with the outcome labels of the data's authors."""
    for line in (data / "maths/gsm8k/example_model_solutions.jsonl").read_text(encoding="utf-8").splitlines():
        row = json.loads(line)
        for one in row.values():
            if isinstance(one, dict):
                yield Case(row["question"], one["solution"], gold(row["ground_truth"]), one["is_correct"])


def unmarked(case: Case) -> Case:
    """Without the closing "A: 26" and the calculator's notes. The label stays."""
    return replace(case, reply=re.sub(r"\nA:[^\n]*\s*\Z|<<[^<>]*>>", "", case.reply))


def gpt4o(data: Path) -> Iterator[Case]:
    wrong = json.loads(LABELS.read_text(encoding="utf-8"))["wrong"]
    for row in json.loads((data / "premise/mip/gpt4o-normal.json").read_text(encoding="utf-8")):
        question = row["question"]
        yield Case(
            question, row["gpt-4o (question)"], gold(row["answer"]), digest(question)[:10] not in wrong
        )


def decoys(case: Case) -> Iterator[Case]:
    """A right reply against its answer, and against the last other number that it mentions."""
    others = [number for number in numbers(case.reply) if abs(number) != abs(case.expected)]
    if case.right and others:
        yield from (case, replace(case, expected=others[-1], right=False))


def rate(hits: int, count: int) -> str:
    found = proportion(hits, count)
    return f"{found.value:.3f} ({found.low:.3f} to {found.high:.3f})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder that holds maths/gsm8k and premise/mip")
    parser.add_argument("--development", action="store_true", help="use the other half, and print its errors")
    options = parser.parse_args()
    solutions, free = (
        [case for case in read(options.data) if is_held_out(case.question) != options.development]
        for read in (gsm8k, gpt4o)
    )
    sets = {
        "GSM8K's model solutions": solutions,
        "The same without the closing `A: 26`": [*map(unmarked, solutions)],
        "GPT-4o's free replies": free,
        "Its right replies, each also against a decoy": [one for case in free for one in decoys(case)],
    }
    print("| Replies | n | Right | Precision | Recall | ms a reply |\n|---|---|---|---|---|---|")
    for name, cases in sets.items():
        began = time.process_time()
        passed = [is_right(case.reply, case.question, [Expected(case.expected)]) for case in cases]
        spent = 1000 * (time.process_time() - began) / len(cases)
        marks = [*zip(cases, passed, strict=True)]
        both, right = sum(case.right and mark for case, mark in marks), sum(case.right for case in cases)
        figures = rate(both, sum(passed)), rate(both, right), f"{spent:.2g}"
        print(f"| {name} | {len(cases):,} | {right:,} | {' | '.join(figures)} |")
        for case, mark in marks if options.development else ():
            if mark != case.right:
                print(f"  {digest(case.question)[:10]} {case.right} {case.expected:g} {case.reply[-170:]!r}")


if __name__ == "__main__":
    main()
