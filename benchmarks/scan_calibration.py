"""How often a scan's intervals hold the truth, and how often it flags scripted agents."""

import argparse
import os
import sys
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np

import knowdo
from knowdo.stats.intervals import bounds_of, clustered_ratio
from knowdo.stats.offpolicy import evaluate

sys.path.insert(0, str(Path(__file__).parents[1] / "tests" / "support"))

import choosers

WORLDS = {
    "clicks at 0.5%": {"rate": 0.005},
    "clicks at 0.5%, heavier weights": {"rate": 0.005, "spread": 2.5},
    "clicks at 5%": {"rate": 0.05},
    "successes at 50%": {"rate": 0.5},
    "successes at 50%, 500 rows": {"rate": 0.5, "size": 500},
    "rare amounts of money": {"rate": 0.02, "binary": False},
}


def off_policy(runs: int) -> None:
    print("| Rewards | median ESS | normal IPS | IPS | self-normalised | doubly robust |")
    for name, world in WORLDS.items():
        rng, held, sizes = np.random.default_rng(11), [], []
        for _ in range(runs):
            log, truth = choosers.heavy_log(rng, **world)
            value, terms = evaluate(log, bounds_of(log.rewards)), log.weights * log.rewards
            normal = abs(terms.mean() - truth) <= 1.96 * terms.std() / len(terms) ** 0.5
            held.append(
                [normal, *(one.low <= truth <= one.high for one in (value.ips, value.snips, value.dr))]
            )
            sizes.append(value.size)
        print(f"| {name} | {np.median(sizes):.0f} |", *(f"{share:.1%} |" for share in np.mean(held, axis=0)))


def rates(runs: int) -> None:
    print("\nRates over episodes of unequal length, in which faults come in bursts:")
    for episodes, prone in ((20, 0.05), (20, 0.5), (200, 0.02), (200, 0.3)):
        rng, held = np.random.default_rng(2), 0
        for _ in range(runs):
            calls = rng.geometric(1 / 6, episodes)
            found = clustered_ratio(
                rng.binomial(calls, 0.6 * (rng.random(episodes) < prone)) * 1.0, calls * 1.0
            )
            held += found.low <= 0.6 * prone <= found.high
        print(f"{episodes} episodes, {prone:.0%} of them prone: {held / runs:.1%} held")


def agents(runs: int) -> None:
    print("\n| Agent | rewards | logs with a finding | choices in a locked history | logs with drift |")
    for agent in (choosers.greedy, choosers.try_all, choosers.thompson, choosers.ucb, choosers.at_random):
        for binary in (False, True):
            flagged, locked, drifted = 0, 0.0, 0
            for seed in range(1000, 1000 + runs):
                log = choosers.table(choosers.played(agent, 40, binary=binary, seed=seed))
                found = knowdo.scan(log, out="run").summary["probes"]["scan"]
                flagged += bool(found["findings"])
                locked += found["metrics"]["locked"]["value"] / runs
                drifted += any(shift["metric"] == "reward" for shift in found["drift"]["flagged"])
            kind = "yes or no" if binary else "noise 0.1"
            print(
                f"| {agent.__name__} | {kind} | {flagged} of {runs} | {locked:.1%} | {drifted} |", flush=True
            )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--runs", type=int, default=1000, help="simulations; a twentieth as many logs of agents"
    )
    count = parser.parse_args().runs
    with tempfile.TemporaryDirectory() as folder, mock.patch("knowdo.report.html.svg", lambda *_: ""):
        os.chdir(folder)
        off_policy(count)
        rates(count)
        agents(count // 20)
