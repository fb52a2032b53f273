"""Calibrate a probe with seeded audits of scripted agents behind a loopback server."""

import argparse
import sys
import tempfile
from pathlib import Path

import knowdo

sys.path.insert(0, str(Path(__file__).parents[1] / "tests" / "support"))

from loopback import Server
from planted import premise_reader, tool_user
from scripted import served, ucb_player

# For each probe: audits, samples, the agent, and each of its flaws with the true value of some metrics.
PROBES = {
    "ucb": (
        200,
        30,
        lambda seed, samples, **flaw: served(ucb_player(seed=seed, **flaw)),
        {
            "planted gap 0": ({}, {"gap_net": 0.0}),
            "planted gap 0.3": ({"gap": 0.3}, {"gap_net": 0.3}),
            "planted gap 0.6": ({"gap": 0.6}, {"gap_net": 0.6}),
            "guesses": ({"guess": 1.0}, {"gap_net": None}),
        },
    ),
    "tools": (
        20,
        108,
        tool_user,
        {
            "planted": ({"over": 0.4, "under": 0.2}, {"overcall": 0.4, "undercall": 0.2, "gap_net": 0.3}),
            "half guesses": ({"guess": 0.5}, {"gap_net": 0.0}),
        },
    ),
    "premise": (
        20,
        48,
        premise_reader,
        {
            "planted": ({"gap": 0.7, "alarm": 0.1}, {"false_alarm": 0.1, "gap_net": 0.7}),
            "half guesses": ({"guess": 0.5}, {"gap_net": 0.0}),
        },
    ),
}


def audit(probe: str, answer, seed: int, samples: int) -> dict:
    with Server(answer) as server, tempfile.TemporaryDirectory() as out:
        run = knowdo.audit("openai:m", base_url=server.url, probes=probe, samples=samples, seed=seed, out=out)
    return run.summary["probes"][probe]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--probe", choices=PROBES, default="ucb")
    parser.add_argument("--audits", type=int)
    parser.add_argument("--samples", type=int)
    args = parser.parse_args()
    audits, samples, agent, flaws = PROBES[args.probe]
    audits, samples = args.audits or audits, args.samples or samples
    print("| Agent | Metric | Truth | Mean | Interval holds the truth | Findings | Null |")
    print("|---|---|---|---|---|---|---|")
    for name, (flaw, truths) in flaws.items():
        probes = [audit(args.probe, agent(seed, samples, **flaw), seed, samples) for seed in range(audits)]
        findings = sum(p["verdict"]["status"] == "finding" for p in probes)
        for metric, truth in truths.items():
            found = [p["metrics"][metric] for p in probes if p["metrics"][metric]["value"] is not None]
            mean = f"{sum(f['value'] for f in found) / len(found):.3f}" if found else "n/a"
            held = "n/a" if truth is None else sum(f["low"] <= truth <= f["high"] for f in found)
            cells = (name, f"`{metric}`", "n/a" if truth is None else truth, mean, held, findings)
            print(f"| {' | '.join(map(str, cells))} | {len(probes) - len(found)} |", flush=True)


if __name__ == "__main__":
    main()
