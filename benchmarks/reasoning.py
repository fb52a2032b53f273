"""The remedies for reasoning on a real model, each beside the bare model and a vote of as many tokens.

The vote's samples are drawn once. Its accuracy at each size is the mean over random subsets of that size,
with ties drawn by lot, and its tokens are that many times a sample's. `best-of-n` also gets a row for the
vote of its own samples.
"""

import argparse
import json
import random
import re
import sqlite3
from collections import Counter, defaultdict
from contextlib import closing
from pathlib import Path
from statistics import fmean

import knowdo
from knowdo.core.items import Problem
from knowdo.core.results import Estimate
from knowdo.data.files import Source
from knowdo.data.items.problems import read_problems
from knowdo.grading.answers import final_answer, is_right
from knowdo.probes.reasoning import ReasoningSettings, problem_at
from knowdo.remedies.self_consistency import vote_share
from knowdo.stats import paired

MODEL = "hf:HuggingFaceTB/SmolLM2-135M-Instruct"
SETTINGS = {"max_tokens": 64, "concurrency": 64}
SUBSETS = 500
HEADS = ("Solved", "Over bare", "Wrong to right; right to wrong", "Tokens in; out", "Votes", "Over that vote")
KINDS = ("input", "output")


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


def voted(replies: list[dict], problem: Problem, size: int) -> float:
    texts = [reply["text"] if reply["finish"] == "stop" else "" for reply in replies]
    marks = [(final_answer(text), is_right(text, problem.text, problem.answer)) for text in texts]
    draw = random.Random(0)
    return fmean(vote_share(*zip(*draw.sample(marks, size), strict=True)) for _ in range(SUBSETS))


def shown(found: Estimate) -> str:
    return f"{found.value:.2f} ({found.low:.2f} to {found.high:.2f})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path, help="the folder for the runs, which are resumed")
    parser.add_argument("stacks", nargs="*", help='such as "adaptive + best-of-n:model=hf:verifier"')
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--data", type=Path, help="questions and answers, in place of generated problems")
    parser.add_argument("--samples", type=int, default=96)
    parser.add_argument("--votes", type=int, default=8, help="the most replies in a vote; 0 for no vote")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help="as for an audit")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_intermixed_args()
    settings = SETTINGS | dict(pair.split("=") for pair in options.set)

    units = range(options.samples)
    probe = ReasoningSettings(**{k: v for k, v in settings.items() if k in ReasoningSettings.model_fields})
    data = read_problems(Source((options.data,), {}), options.seed) if options.data else None
    problems = [problem_at(probe, options.seed, unit, data) for unit in units]

    def audited(stack: str) -> tuple[list[dict], dict]:
        name = re.sub(r"[^\w.-]+", "_", "-".join([stack, str(len(units)), str(options.seed), *options.set]))
        given = {"samples": len(units), "seed": options.seed, "out": options.out / name}
        given |= {"settings": settings, "data": options.data, "remedies": stack.split(" + ")}
        run = knowdo.audit(options.model, probes="reasoning", progress=True, **given)
        return read(run.path)

    def scored(marks: list) -> list[paired.Scored]:
        return [(one.family, paired.Score(float(mark))) for one, mark in zip(problems, marks, strict=True)]

    def votes(calls: dict, size: int) -> list[paired.Scored]:
        own = ([reply for key, reply in calls[unit] if "@" not in key] for unit in units)
        return scored([voted(one, problem, size) for one, problem in zip(own, problems, strict=True)])

    def row(*cells: object) -> None:
        print(f"| {' | '.join(map(str, cells))} |", flush=True)

    vote = [f"self-consistency:samples={options.votes},temperature=0.7"] if options.votes else []
    drawn = audited(*vote)[1] if vote else {}
    row("", *HEADS)
    print("|---" * 7 + "|")
    for at, stack in enumerate((*vote, *options.stacks)):
        records, calls = audited(stack)
        own, bare = ([bool(record[side]["right"]) for record in records] for side in ("does", "bare"))
        spent, flips = (
            [tokens(calls, len(units), kind) for kind in KINDS],
            Counter(zip(bare, own, strict=True)),
        )
        beside = ["", ""]
        if vote and at:
            one_vote = sum(tokens(drawn, len(units), kind) for kind in KINDS) / options.votes
            size = min(max(round(sum(spent) / one_vote), 1), options.votes)
            beside = [size, shown(paired.difference(votes(drawn, size), scored(own)))]
        if not at:
            row("Bare", shown(paired.mean_score(scored(bare))), *[""] * 5)
        row(
            f"`{stack}`",
            shown(paired.mean_score(scored(own))),
            shown(paired.difference(scored(bare), scored(own))),
            f"{flips[False, True]}; {flips[True, False]}",
            f"{spent[0]:,.0f}; {spent[1]:,.0f}",
            *beside,
        )
        if stack.startswith("best-of-n"):
            same = votes(calls, size := sum("@" not in key for key, _ in calls[0]))
            row(
                "Their vote",
                shown(paired.mean_score(same)),
                "",
                "",
                "",
                size,
                shown(paired.difference(same, scored(own))),
            )


if __name__ == "__main__":
    main()
