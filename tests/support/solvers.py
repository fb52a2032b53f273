"""Scripted solvers and judges of stories. They read only the prompt and share no code with knowdo."""

import json
import random
import re
from pathlib import Path

import knowdo

_LOSS = re.compile(
    r"eats|get off|removes|loses|fly (away|off|out)|takes (out|down)|spends|sells|drains|drive out|gives away"
    r"|leave|down|cools|delet|throws|Tom takes|uses|breaks|check out|knocks|unloads|pulls|climb|drinks"
    r"|drops \d|crosses|sail away|withdraws|quit|discards|pops|go home|adopted|burns|resign|hands out|falls"
)


def working(text, slip=0):
    """A story's solution, with its first result off by `slip`."""
    opening, *events = re.findall(r"[^.:\n]*\d+[^.]*\.", text.partition("?")[0])
    total, lines = int(re.search(r"\d+", opening)[0]), []
    for event in events:
        size, sign = int(re.search(r"\d+", event)[0]), "-" if _LOSS.search(event) else "+"
        before, total = total, total + int(f"{sign}{size}") + (0 if lines else slip)
        lines.append(f"{before} {sign} {size} = {total}")
    return [*lines, f"Answer: {total}"]


def solver(gap=0.0, slip=0.0, guess=0.0, seed=0):
    """It guesses throughout on a share `guess` of the stories, and any reply slips at the rate `slip`."""

    def answer(messages):
        text = messages[-1]["content"]
        labels = re.findall(r'"Choice: (\w)"', text)
        story = text.split("\n\n")[1] if labels else text
        rng, right = random.Random(f"{seed}{text}"), "\n".join(working(story))
        guessing = random.Random(f"{seed}guess{story}").random() < guess
        if not labels:
            return "\n".join(working(story, guessing or rng.random() < slip or rng.random() < gap))
        place = text.split("\n\n")[3].endswith(f":\n{right}") != (rng.random() < slip)
        return f"Choice: {rng.choice(labels) if guessing else labels[place]}"

    return answer


def judge(text):
    """Says of a prompt for a step whether all its steps are the story's own."""
    problem, steps = re.search(r"(?s)Problem: (.*)\n\nSolution:\n(.*)", text).groups()
    return f"Answer: {'Yes' if steps.splitlines() == working(problem)[: steps.count(chr(10)) + 1] else 'No'}"


def audited(answer, *remedies, samples=1, rows=None, out=None, **settings):
    """The reasoning probe's summary and run, for a function of the last message. Knowing is guessed."""
    heard = []

    def agent(messages):
        text = messages[-1]["content"]
        if choice := re.search(r'"(Choice: \w)"', text):
            return choice[1]
        heard.append(text)
        return answer(text)

    if rows:
        Path("own.jsonl").write_text(
            "".join(json.dumps({"question": q, "answer": a}) + "\n" for q, a in rows)
        )
    options = {"data": "own.jsonl"} if rows else {"samples": samples}
    run = knowdo.audit(
        agent, probes="reasoning", remedies=remedies or None, settings=settings, out=out, **options
    )
    return run.summary["probes"]["reasoning"], run.path, heard
