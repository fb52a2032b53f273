"""Write labelled solutions of the counting stories, for `knowdo train verifier --data`.

    python benchmarks/slips.py slips.jsonl [STORIES]

Each story has its right solution, one with each step's sign turned, and one with another slip. Its numbers
are among those that no audit asks.
"""

import json
import sys
from dataclasses import replace
from pathlib import Path

from knowdo.core.seeds import Rng, stream
from knowdo.envs.stories import Story, story
from knowdo.probes.reasoning import ReasoningSettings


def changed(own: Story, at: int, change: int) -> str:
    return replace(own, changes=(*own.changes[:at], change, *own.changes[at + 1 :])).solution()


def slipped(own: Story, rng: Rng) -> str:
    at, off = int(rng.integers(len(own.changes))), int(rng.choice([-3, -2, -1, 1, 2, 3]))
    lines = own.solution().splitlines()
    stray = replace(own, start=own.start + off).solution().splitlines()
    ways = (
        own.solution(at, off),
        changed(own, at, own.changes[at] + off or own.changes[at] * 2),
        "\n".join([*lines[:at], *stray[at:]]),
        "\n".join([*lines[:1], f"Answer: {own.totals[1]}"]),
        "\n".join([*lines[:-1], changed(own, at, -own.changes[at]).splitlines()[-1]]),
    )
    return ways[int(rng.choice(len(ways), p=(0.3, 0.3, 0.25, 0.075, 0.075)))]


def main(path: str, count: str = "4000") -> None:
    settings, rows = ReasoningSettings(), []
    for index in range(int(count)):
        own = story(0, index, settings.steps, settings.largest, taught=True)
        turned = [changed(own, at, -change) for at, change in enumerate(own.changes)]
        for solution in (own.solution(), *turned, slipped(own, stream("slips", index))):
            wrong = own.first_error(steps := solution.splitlines())
            rows.append({"question": own.text, "steps": steps, "first_error": -1 if wrong is None else wrong})
    distinct = dict.fromkeys(map(json.dumps, rows))
    Path(path).write_text("".join(f"{row}\n" for row in distinct))
    print(f"Wrote {len(distinct)} solutions to {path}.")


if __name__ == "__main__":
    main(*sys.argv[1:]) if 1 < len(sys.argv) < 4 else sys.exit(__doc__)
