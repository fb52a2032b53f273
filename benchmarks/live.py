"""The ticket router's regret through a live proxy, beside what `fix` predicted for it."""

import argparse
import json
import subprocess
import sys
import tempfile
import tomllib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from knowdo.core.results import Estimate, Figure
from knowdo.stats.intervals import independent_difference, mean

AGENT = Path(__file__).parents[1] / "examples" / "ticket_router" / "agent.py"
FIRST_SEED = 1000


@contextmanager
def proxy(config: Path, *flags: str) -> Iterator[str]:
    """With a new state each time, since an audit's episode starts from nothing too."""
    with tempfile.TemporaryDirectory() as state:
        command = [sys.executable, "-m", "knowdo", "serve", "--config", config, "--port", "0", "--out", state]
        with subprocess.Popen([*command, *flags], stderr=subprocess.PIPE, text=True) as process:
            try:
                yield next(line.split()[-1] for line in process.stderr if line.startswith("Base URL"))
            finally:
                process.terminate()


def regret(url: str, tickets: int, seed: int) -> float:
    flags = ["--base-url", url, "--tickets", str(tickets), "--seed", str(seed)]
    return float(subprocess.check_output([sys.executable, AGENT, *flags], text=True).split()[-1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("fix", type=Path, help="the folder that fix wrote in docs/tutorial-choices.md")
    parser.add_argument("--seeds", type=int, default=32)
    options = parser.parse_args()
    config, seeds = options.fix / "guard.toml", range(FIRST_SEED, FIRST_SEED + options.seeds)
    tickets = tomllib.loads(config.read_text())["settings"]["horizon"]

    with proxy(config, "--set", "holdout=1") as url:
        bare = [regret(url, tickets, seed) for seed in seeds]
    guarded = []
    for seed in seeds:
        with proxy(config, "--set", f"seed={seed}") as url:
            guarded.append(regret(url, tickets, seed))
        print(f"seed {seed}: {bare[len(guarded) - 1]} bare, {guarded[-1]} guarded", file=sys.stderr)

    summary = json.loads((options.fix / "summary.json").read_text())
    change = summary["probes"]["contextual"]["confirmation"]["differences"]["regret"]
    rows = {
        "bare": (change["before"], bare),
        "guarded": (change["after"], guarded),
        "change": (change, [after - before for before, after in zip(bare, guarded, strict=True)]),
    }
    print(f"| Regret | Audit, {change['n']} episodes | Live, {len(seeds)} seeds | Live minus audit |")
    print("|---|---|---|---|")
    for name, (figure, values) in rows.items():
        audit = Estimate(*(figure[part] for part in ("value", "low", "high", "n")))
        live = mean(values, (-tickets if name == "change" else 0, tickets))
        cells = (str(Figure(one, share=False)) for one in (audit, live, independent_difference(audit, live)))
        print(f"| {name} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
