"""Score two gates, the built-in one and one trained on half of MetaTool, on tasks that they have not seen."""

import argparse
import statistics
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

import torch

from knowdo.core.items import Task
from knowdo.core.results import Estimate
from knowdo.data.files import Source
from knowdo.data.items.tasks import read_tasks
from knowdo.envs.tasks.generator import task
from knowdo.models.gate import Gate, read_gate
from knowdo.train.gate.metrics import gate_metrics
from knowdo.train.gate.training import train_gate

HALF = 520
COLUMNS = {
    "accuracy": "Accuracy",
    "balanced_accuracy": "Balanced",
    "majority": "Majority",
    "calibration_error": "Calibration error",
    "three_way_accuracy": "Three-way",
}


def source(data: Path, *names: str) -> Source:
    return Source(tuple(data / "tools" / name for name in names))


def unseen(data: Path, seed: int) -> dict[str, Sequence[Task]]:
    generated = (task(seed, at, "test") for at in range(972))
    bfcl = source(data, "bfcl/BFCL_v4_simple_python.json", "bfcl/BFCL_v4_irrelevance.json")
    return {
        "Generated, test families": [item for item in generated if not item.preferred],
        "MetaTool, other half": read_tasks(source(data, "metatool/Task1.json"), seed).content[HALF:],
        "BFCL": read_tasks(bfcl, seed).content,
        "When2Call": read_tasks(source(data, "when2call/when2call_test_llm_judge.jsonl"), seed).content,
    }


def shown(estimate: Estimate | None) -> str:
    return f"{estimate.value:.3f} [{estimate.low:.3f}, {estimate.high:.3f}]" if estimate else ""


def rows(gates: dict[str, Gate], title: str, tasks: Sequence[Task]) -> list[list[str]]:
    """Only the first gate's call is timed: the second finds the embedding cached."""
    chances, times = [], []
    first, *others = gates.values()
    for item in tasks:
        start = time.perf_counter()
        own = first.classify(item.question, item.tools)
        times.append(time.perf_counter() - start)
        chances.append([own, *(gate.classify(item.question, item.tools) for gate in others)])
    table = []
    for (name, gate), column in zip(gates.items(), zip(*chances, strict=True), strict=True):
        found = gate_metrics(tasks, column)
        if len(gate.classes) < 3:
            found.pop("three_way_accuracy", None)
        sizes = (f"{len(tasks):,}", f"{found['accuracy'].n:,}")
        cells = (shown(found.get(key)) for key in COLUMNS)
        table.append([title, name, *sizes, *cells, f"{statistics.median(times) * 1000:.0f}"])
    return table


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="The folder that holds tools/metatool, bfcl and when2call.")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--gates", type=Path, help="Keeps the two gates, and reuses those that are there.")
    options = parser.parse_args()
    sets = unseen(options.data, options.seed)
    metatool = {"source": source(options.data, "metatool/Task1.json"), "samples": HALF}
    gates = {}
    with tempfile.TemporaryDirectory() as scratch:
        for name, folder, labels in (("built-in", "gate", {}), ("MetaTool", "gate-metatool", metatool)):
            out = (options.gates or Path(scratch)) / folder
            gates[name] = read_gate(out) if out.exists() else train_gate(out, seed=options.seed, **labels)
            if gates[name].trained_on.seed != options.seed:
                parser.error(f"{out} was trained with another seed, so it has seen some of the test rows.")
    header = ["Tested on", "Gate", "Tasks", "Families", *COLUMNS.values(), "Median ms"]
    print(f"| {' | '.join(header)} |\n{'|---' * len(header)}|")
    for title, tasks in sets.items():
        for row in rows(gates, title, tasks):
            print(f"| {' | '.join(row)} |", flush=True)
    print(f"\nTimes are with {torch.get_num_threads()} thread(s).")


if __name__ == "__main__":
    main()
