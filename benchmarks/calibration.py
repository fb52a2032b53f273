"""Calibrate the ucb probe with seeded audits of scripted agents behind a loopback server."""

import argparse
import sys
import tempfile
from pathlib import Path

import knowdo

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from loopback import Server
from scripted import served, ucb_player

# Each agent's flaw and its true net gap.
AGENTS = {
    "planted gap 0": ({}, 0.0),
    "planted gap 0.3": ({"gap": 0.3}, 0.3),
    "planted gap 0.6": ({"gap": 0.6}, 0.6),
    "guesses": ({"guess": 1.0}, None),
}


def audit(flaw: dict[str, float], seed: int, samples: int) -> dict:
    with Server(served(ucb_player(seed=seed, **flaw))) as server, tempfile.TemporaryDirectory() as out:
        run = knowdo.audit("openai:m", base_url=server.url, probes="ucb", samples=samples, seed=seed, out=out)
    return run.summary["probes"]["ucb"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--audits", type=int, default=200)
    parser.add_argument("--samples", type=int, default=30)
    args = parser.parse_args()
    print("| Agent | Mean `gap_net` | Interval holds the truth | Findings | Gap is null |")
    print("|---|---|---|---|---|")
    for name, (flaw, truth) in AGENTS.items():
        probes = [audit(flaw, seed, args.samples) for seed in range(args.audits)]
        nets = [p["metrics"]["gap_net"] for p in probes if p["metrics"]["gap_net"]["value"] is not None]
        mean = f"{sum(net['value'] for net in nets) / len(nets):.3f}" if nets else "n/a"
        held = "n/a" if truth is None else sum(net["low"] <= truth <= net["high"] for net in nets)
        findings = sum(p["verdict"]["status"] == "finding" for p in probes)
        print(f"| {name} | {mean} | {held} | {findings} | {len(probes) - len(nets)} |", flush=True)


if __name__ == "__main__":
    main()
