"""How often compare and fix claim a gain from remedies that do nothing, and find a planted one."""

import argparse
import random
import tempfile
from pathlib import Path
from unittest import mock

import knowdo
from knowdo.stats.intervals import proportion

REMEDIES = ["summary", "ucb-hints", "legal-actions"]
COLOURS = ["blue", "green", "red"]
OPTIONS = {"probes": "bandit", "samples": 16, "settings": {"arms": 3, "horizon": 8, "noise": 0.1}}


def agent(seed: int, heeds: float):
    """Chooses at random, except that on a share `heeds` of its turns it follows any UCB hints."""
    rng = random.Random(seed)

    def act(messages, tools=None):
        lines = messages[0]["content"].partition("best choice now:\n")[2].splitlines()[: len(COLOURS)]
        if lines and rng.random() < heeds:
            return f"ACTION: {max(lines, key=lambda line: float(line.split(': ')[1])).split(':')[0]}"
        return f"ACTION: {rng.choice(COLOURS)}"

    return act


def claims(seed: int, heeds: float, options: dict) -> tuple[bool, bool]:
    model = agent(seed, heeds)
    with tempfile.TemporaryDirectory() as folder:
        runs = [
            knowdo.audit(model, remedies=remedy, seed=2 * seed, out=Path(folder, str(remedy)), **options)
            for remedy in (None, *REMEDIES)
        ]
        sides = knowdo.compare(runs, out=Path(folder, "compare")).summary["probes"]["bandit"]["runs"]
        fixed = knowdo.fix(model, remedies=REMEDIES, seed=2 * seed, out=Path(folder, "fix"), **options)
    compared = any(found["status"] == "better" for side in sides for found in side["differences"].values())
    return compared, fixed.summary["status"] == "confirmed"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--simulations", type=int, default=200)
    count = parser.parse_args().simulations
    longer = {**OPTIONS, "samples": 32, "settings": {**OPTIONS["settings"], "horizon": 24}}
    print("| Remedies | Simulations | `compare` claims a gain | `fix` confirms one |\n|---|---|---|---|")
    for name, heeds, runs, options in (
        ("do nothing", 0, count, OPTIONS),
        ("one helps", 1, count // 10, longer),
    ):
        with mock.patch("knowdo.report.html._render", return_value=""):  # drawing would take most of the time
            found = [claims(seed, heeds, options) for seed in range(runs)]
        rates = [proportion(sum(column), runs) for column in zip(*found, strict=True)]
        print(
            f"| {name} | {runs} | "
            + " | ".join(f"{r.value:.3f} ({r.low:.3f} to {r.high:.3f})" for r in rates)
            + " |"
        )


if __name__ == "__main__":
    main()
