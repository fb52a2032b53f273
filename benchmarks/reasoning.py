"""The remedies for reasoning on a real model, each beside the bare model and a vote of as many tokens.

The vote's samples are drawn once. Its accuracy at each size is the mean over all subsets of that size, with
ties drawn by lot, and its tokens are that many times a sample's.
"""

import argparse
import json
import re
import sqlite3
from collections import Counter, defaultdict
from contextlib import closing
from itertools import combinations
from pathlib import Path
from statistics import fmean

import knowdo
from knowdo.core.results import Estimate
from knowdo.core.solutions import ends_right, final_answer
from knowdo.probes.reasoning.probe import ReasoningSettings, item
from knowdo.stats import paired

MODEL = "hf:HuggingFaceTB/SmolLM2-135M-Instruct"
SETTINGS = {"max_tokens": 64}
VOTES = 8


def read(run: Path) -> tuple[list[dict], dict[int, list[tuple[str, dict]]]]:
    """A run's records, and for each the calls that it took to act."""
    with closing(sqlite3.connect(run / "run.db")) as db:
        records = [json.loads(text) for (text,) in db.execute("SELECT record FROM records ORDER BY unit")]
        calls = defaultdict(list)
        for unit, key, reply in db.execute("SELECT unit, key, reply FROM calls WHERE key LIKE '%/does/%'"):
            calls[unit].append((key, json.loads(reply)))
    return records, calls


def tokens(calls: dict[int, list[tuple[str, dict]]], units: int, kind: str) -> float:
    return sum(reply["usage"][kind] for unit in range(units) for _, reply in calls[unit]) / units


def voted(replies: list[dict], answer: tuple, size: int) -> float:
    texts = [reply["text"] if reply["finish"] == "stop" else "" for reply in replies]
    marks = [(final_answer(text), ends_right(text, answer)) for text in texts]
    shares = []
    for subset in combinations(marks, size):
        votes = Counter(said for said, _ in subset if said)
        shares.append(
            fmean([right for said, right in subset if votes[said] == max(votes.values(), default=0)])
        )
    return fmean(shares)


def shown(found: Estimate) -> str:
    return f"{found.value:.2f} ({found.low:.2f} to {found.high:.2f})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path, help="the folder for the runs, which are resumed")
    parser.add_argument("stacks", nargs="*", help='such as "adaptive + best-of-n:model=hf:verifier"')
    parser.add_argument("--samples", type=int, default=96)
    parser.add_argument("--votes", type=int, help="samples of the vote's run, if more than --samples")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_intermixed_args()

    def audited(stack: str, samples: int) -> Path:
        name = re.sub(r"[^\w.-]+", "_", f"{stack}-{samples}-{options.seed}")
        given = {"samples": samples, "seed": options.seed, "settings": SETTINGS, "out": options.out / name}
        return knowdo.audit(
            MODEL, probes="reasoning", remedies=stack.split(" + "), progress=True, **given
        ).path

    vote, drawn = f"self-consistency:samples={VOTES},temperature=0.7", options.votes or options.samples
    _, samples = read(audited(vote, drawn))
    units = range(options.samples)
    problems = [item(ReasoningSettings(), options.seed, unit, None) for unit in units]
    one_vote = sum(tokens(samples, len(units), kind) for kind in ("input", "output")) / VOTES

    def scored(marks: list) -> list[paired.Scored]:
        return [
            (one.family, paired.Score(float(mark or 0))) for one, mark in zip(problems, marks, strict=True)
        ]

    print(
        "| | Solved | Over bare | Wrong to right; right to wrong | Tokens in; out | Votes | Over that vote |"
    )
    print("|---" * 7 + "|")
    for stack in (vote, *options.stacks):
        records, calls = read(audited(stack, drawn if stack == vote else options.samples))
        own, bare = ([bool(records[unit][side]["right"]) for unit in units] for side in ("does", "bare"))
        spent = [tokens(calls, len(units), kind) for kind in ("input", "output")]
        size = min(max(round(sum(spent) / one_vote), 1), VOTES)
        votes = [voted([reply for _, reply in samples[unit]], problems[unit].answer, size) for unit in units]
        flips = Counter(zip(bare, own, strict=True))
        if stack == vote:
            print(f"| Bare | {shown(paired.level(scored(bare)))} | | | | | |")
        cells = [
            f"`{stack}`",
            shown(paired.level(scored(own))),
            shown(paired.difference(scored(bare), scored(own))),
            f"{flips[False, True]}; {flips[True, False]}",
            f"{spent[0]:,.0f}; {spent[1]:,.0f}",
            *(
                [str(size), shown(paired.difference(scored(votes), scored(own)))]
                if stack != vote
                else ["", ""]
            ),
        ]
        print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
