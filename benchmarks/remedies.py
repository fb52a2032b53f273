"""Every remedy on a real model, against the bare model. It takes over an hour on two cores, and resumes."""

import argparse
import re
from pathlib import Path

import knowdo

MODEL = "hf:HuggingFaceTB/SmolLM2-{}-Instruct"
FOR_CHOICES = [
    *("try-all", "epsilon-greedy", "explore", "explore:budget=1", "shuffle-labels", "summary", "ucb-hints"),
    *("legal-actions", "self-correct", "self-consistency", "follow-through", "follow-through:policy=ucb"),
    "try-all + follow-through:policy=greedy",
]
# For each probe: the model's size, the samples, the settings, the outcome, a second metric and the stacks.
PROBES = {
    "bandit": ("135M", 16, {"noise": 0.1}, "regret", "coverage", FOR_CHOICES),
    "tools": ("1.7B", 72, {"split": "test"}, "miscall", "accuracy", ["tool-gate:gate={gate}", "tool-gate"]),
    "premise": (
        "360M",
        24,
        {},
        "misflag",
        "direct_sound_accuracy",
        ["validate-first", "verifier", "plan:tokens=96"],
    ),
}
SHORT_RATIONALES = {"follow-through": {"max_tokens": 32}}


def shown(figure: dict | None, digits: int = 2) -> str:
    return "{value:.{d}f} ({low:.{d}f} to {high:.{d}f})".format(**figure, d=digits) if figure else ""


def rows(probe: str, out: Path, gate: Path) -> list[list[str]]:
    size, samples, settings, outcome, second, stacks = PROBES[probe]
    runs = [
        knowdo.audit(
            MODEL.format(size),
            probes=probe,
            remedies=stack.format(gate=gate).split(" + ") if stack else None,
            samples=samples,
            settings=settings | SHORT_RATIONALES.get(stack, {}),
            out=out / re.sub(r"[^\w-]+", "_", f"{probe}-{stack or 'bare'}").strip("_"),
            progress=True,
        )
        for stack in ("", *stacks)
    ]
    sides = knowdo.compare(runs, metrics=outcome, out=out / f"{probe}-compared").summary["probes"][probe][
        "runs"
    ]
    table, digits = [], 1 if outcome == "regret" else 2
    for stack, run, side in zip(("", *stacks), runs, sides, strict=True):
        metrics, change = run.summary["probes"][probe]["metrics"], side["differences"].get(outcome)
        cost, status = side["cost"], change and change["status"].replace("_", " ")
        table.append(
            [
                f"`{stack.format(gate='gate')}`" if stack else f"**{size}, `{probe}`, bare**",
                shown(metrics[outcome], digits),
                f"{shown(change, digits)}, {status}" if change else "",
                shown(metrics[second]),
                shown(side["own_share"]),
                f"{cost['calls']:.3g}",
                f"{cost['input_tokens'] + cost['output_tokens']:,.0f}",
            ]
        )
    return table


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path, help="the folder for the runs")
    parser.add_argument("--gate", type=Path, default="gate", help="what `knowdo train gate` wrote")
    parser.add_argument("--probe", choices=PROBES, action="append")
    options = parser.parse_args()
    table = [row for probe in options.probe or PROBES for row in rows(probe, options.out, options.gate)]
    head = ["", "Outcome", "Change from bare", "Second metric", "Own decisions", "Calls", "Tokens"]
    for row in (head, ["---"] * len(head), *table):
        print(f"| {' | '.join(row)} |")


if __name__ == "__main__":
    main()
