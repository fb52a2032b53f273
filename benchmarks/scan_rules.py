"""Time of `knowdo scan` with ten CEL rules, beside the same scan without, and its memory at two sizes.

The rules are the first ten of the airline example. The log is copies of the example's log, in which every
episode has a governed call, or of the airline episodes that you name, such as tau-bench's. CPU time includes
the workers, and memory is that of the largest process.
"""

import argparse
import json
import tempfile
from itertools import islice
from pathlib import Path

from scan import copies, timed

AIRLINE = Path(__file__).parents[1] / "examples" / "airline"
RULES = 10

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("log", nargs="?", type=Path, default=AIRLINE / "log.jsonl", help="JSON or JSON Lines")
    parser.add_argument("--episodes", type=int, default=2000, help="of the smaller log")
    options = parser.parse_args()
    print(
        "| Episodes | MB | seconds without rules | with rules | ratio | CPU seconds without | with | ratio "
        "| peak MB without | with |"
    )
    with tempfile.TemporaryDirectory() as folder:
        log, rules = Path(folder, "log.jsonl"), Path(folder, "rules.toml")
        rules.write_text("[[rule]]".join((AIRLINE / "rules.toml").read_text().split("[[rule]]")[: RULES + 1]))
        scan = "-m", "knowdo", "scan", log, "--out", Path(folder, "run")
        for episodes in (options.episodes, 10 * options.episodes):
            with log.open("w") as file:
                file.writelines(f"{json.dumps(one)}\n" for one in islice(copies(options.log), episodes))
            bare, ruled = timed(*scan), timed(*scan, "--rules", rules)
            times = (f"{a:.1f} | {b:.1f} | {b / a:.2f}" for a, b in zip(bare[:2], ruled[:2], strict=True))
            figures = f"{' | '.join(times)} | {bare.peak_mb:.0f} | {ruled.peak_mb:.0f}"
            print(f"| {episodes:,} | {log.stat().st_size / 1e6:,.0f} | {figures} |", flush=True)
