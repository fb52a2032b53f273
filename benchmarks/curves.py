"""Draw figures from the logs of several training runs, one panel for each figure and one line for each run.

python benchmarks/curves.py curves.png loss,entropy RUN...
"""

import argparse
import json
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

POINTS = 25


def curve(run: Path, name: str) -> tuple[list[float], list[float]]:
    """Steps and values, each the mean of some neighbouring steps. `excess_loss` is `loss` less its floor."""
    rows = [json.loads(line) for line in (run / "log.jsonl").read_text().splitlines()]
    rows = [
        row | {"excess_loss": row["loss"] - row["least_loss"]} if "least_loss" in row else row for row in rows
    ]
    known = np.array([(row["step"], row[name]) for row in rows if row.get(name) is not None])
    parts = np.array_split(known, min(len(known), POINTS)) if len(known) else []
    return [part[:, 0].mean() for part in parts], [part[:, 1].mean() for part in parts]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("picture", type=Path)
    parser.add_argument("names", type=lambda text: text.split(","))
    parser.add_argument("runs", type=Path, nargs="+")
    given = parser.parse_args()
    figure = Figure(figsize=(max(6, 3.3 * len(given.names)), 2.9), layout="constrained")
    for axes, name in zip(
        figure.subplots(ncols=len(given.names), squeeze=False)[0], given.names, strict=True
    ):
        for run in given.runs:
            axes.plot(*curve(run, name), label=run.name)
        axes.set(xlabel="step", title=name.replace("_", " "))
        axes.spines[["top", "right"]].set_visible(False)
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=5, frameon=False)
    figure.savefig(given.picture, dpi=90)


if __name__ == "__main__":
    main()
