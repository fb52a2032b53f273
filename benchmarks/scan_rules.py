"""CPU time of `knowdo scan` with ten CEL rules, beside the same scan without, and its memory at two sizes.

The rules are the first ten of the airline example. The log is copies of the example's log, in which every
episode has a governed call, or of the airline episodes that you name, such as tau-bench's.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from itertools import cycle, islice
from pathlib import Path

AIRLINE = Path(__file__).parents[1] / "examples" / "airline"
RULES = 10


def scan(log: Path, *options: object) -> tuple[float, float]:
    """CPU seconds, with those of the rules' worker, and the peak resident megabytes of the larger process."""
    command = [sys.executable, "-m", "knowdo", "scan", log, "--out", log.with_name("run"), *options]
    child = subprocess.Popen([*map(str, command)], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    _, status, usage = os.wait4(child.pid, 0)
    if status:
        sys.exit(f"{command} failed")
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024 / 1e6


def lines_of(source: Path) -> list[str]:
    text = source.read_text()
    return text.splitlines() if source.suffix == ".jsonl" else [*map(json.dumps, json.loads(text))]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("log", nargs="?", type=Path, default=AIRLINE / "log.jsonl", help="JSON or JSON Lines")
    parser.add_argument("--episodes", type=int, default=2000, help="of the smaller log")
    options = parser.parse_args()
    lines = lines_of(options.log)
    print("| Episodes | MB | CPU seconds without rules | with rules | ratio | peak MB without | with |")
    with tempfile.TemporaryDirectory() as folder:
        log, rules = Path(folder, "log.jsonl"), Path(folder, "rules.toml")
        rules.write_text("[[rule]]".join((AIRLINE / "rules.toml").read_text().split("[[rule]]")[: RULES + 1]))
        for episodes in (options.episodes, 10 * options.episodes):
            with log.open("w") as file:
                file.writelines(f"{line}\n" for line in islice(cycle(lines), episodes))
            (bare, bare_peak), (seconds, peak) = scan(log), scan(log, "--rules", rules)
            figures = f"{bare:.1f} | {seconds:.1f} | {seconds / bare:.2f} | {bare_peak:.0f} | {peak:.0f}"
            print(f"| {episodes:,} | {log.stat().st_size / 1e6:,.0f} | {figures} |", flush=True)
