"""Scripted agents that fail by one cause alone, under the complexity and length probes at their defaults.

python benchmarks/widening.py [SEEDS]
"""

import math
import sys
from collections import Counter
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests" / "support"))

from puzzlers import puzzler, reader
from simulate import simulate_bodies

FAILS = {
    "size alone": lambda size, novel, tokens: 0.6 * math.log2(size) / 3,
    "novelty alone": lambda size, novel, tokens: 0.5 * novel,
    "length alone": lambda size, novel, tokens: 0.6 * (tokens > 800),
    "0.4 everywhere": lambda size, novel, tokens: 0.4,
}
IGNORANT = (
    {"ignorant": lambda size, novel: 0.1 * math.log2(size) + 0.2 * novel},
    {"forgets": lambda tokens: 0.5 * (tokens > 800)},
)


def main(seeds: str = "20") -> None:
    agents = {name: ({"fails": fails},) * 2 for name, fails in FAILS.items()} | {"ignorance": IGNORANT}
    for name, flaws in agents.items():
        for probe, make, samples, flaw in zip(
            ("complexity", "length"), (puzzler, reader), (96, 36), flaws, strict=True
        ):
            said = Counter()
            for seed in range(int(seeds)):
                agent = make(seed=seed, **flaw)
                result = simulate_bodies(
                    lambda body, agent=agent: agent(body["messages"]), probe, seed, samples
                )
                said[result.verdict.headline.partition(".")[0]] += 1
            print(f"{name}, {probe}: {dict(said)}", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:2])
