"""Time and peak memory of `knowdo scan` at two sizes, beside a plain parse of the same file.

The peer parses each line with orjson, or each row with `csv`, on one core, and keeps nothing. CPU time
includes the scan's workers, and memory is that of its largest process.
"""

import argparse
import csv
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from datetime import datetime, timedelta
from itertools import cycle
from pathlib import Path
from random import Random
from typing import NamedTuple

PEERS = {
    ".csv": "import csv, sys\nfor _ in csv.DictReader(open(sys.argv[1])): pass",
    ".jsonl": "import orjson, sys\nfor line in open(sys.argv[1], 'rb', 1 << 20): orjson.loads(line)",
}
TEAMS = ["billing", "infra", "legal", "sales", "support", "security", "data", "mobile"]


def decisions(count: int, reasons: bool) -> Iterator[dict]:
    rng, start = Random(0), datetime(2026, 1, 1)
    for n in range(count):
        team = rng.choice(TEAMS[: 2 + n // 50 % 7])
        row = {
            "episode": n // 50,
            "time": (start + timedelta(seconds=n)).isoformat(),
            "context": rng.choice(("email", "chat", "phone")),
            "action": team,
            "reward": int(rng.random() < 0.3 + 0.05 * TEAMS.index(team)),
            "propensity": round(1 / (2 + n // 50 % 7), 6),
        }
        said = team if rng.random() < 0.95 else rng.choice(TEAMS)
        yield row | (
            {"rationale": f"Ticket {n} is like earlier ones. I should try {said}."} if reasons else {}
        )


def conversation(rng: Random, number: int) -> list[dict]:
    messages = [{"role": "system", "content": "Help the customer, and follow the policy. " * 40}]
    for step in range(6):
        order = f"A{number}-{rng.randrange(6)}"
        call = {"id": f"c{step}", "function": {"name": "get_order", "arguments": json.dumps({"id": order})}}
        record = {"id": order, "items": [{"sku": n, "name": "a part of some kind"} for n in range(12)]}
        messages += [
            {"role": "user", "content": f"Where is my order {order}?"},
            {"role": "assistant", "content": f"Let me look up order {order}.", "tool_calls": [call]},
            {
                "role": "tool",
                "tool_call_id": f"c{step}",
                "content": json.dumps(record) if step else "Error: busy",
            },
            {
                "role": "assistant",
                "content": "It left our store yesterday, and should be with you on Monday.",
            },
        ]
    return messages


def chats() -> Iterator[dict]:
    rng = Random(0)
    for n in range(10**9):
        yield {"timestamp": 1_767_225_600 + n, "reward": n % 2, "messages": conversation(rng, n)}


def spans() -> Iterator[dict]:
    """Each model call repeats its history, and the calls of 500 traces are interleaved."""
    rng = Random(0)
    for first in range(0, 10**9, 500):
        batch = []
        for n in range(first, first + 500):
            messages = conversation(rng, n)
            for at in range(2, len(messages), 2):
                sides = {"input": messages[:at], "output": messages[at : at + 1]}
                attributes = [
                    {"key": f"gen_ai.{side}.messages", "value": {"stringValue": json.dumps(own)}}
                    for side, own in sides.items()
                ]
                start = str((1_767_225_600 + 30 * n + at) * 10**9)
                span = {"traceId": f"{n + 1:032x}", "spanId": f"{n * 32 + at:016x}", "name": "chat"}
                batch.append(span | {"startTimeUnixNano": start, "attributes": attributes})
        rng.shuffle(batch)
        yield from ({"resourceSpans": [{"scopeSpans": [{"spans": [span]}]}]} for span in batch)


def write(path: Path, records: Iterator[dict], most_bytes: float = float("inf")) -> Path:
    with path.open("w", newline="") as file:
        sheet, size = csv.writer(file), 0
        for record in records:
            if path.suffix == ".csv":
                size += (0 if size else sheet.writerow(record)) + sheet.writerow(record.values())
            elif (size := size + file.write(json.dumps(record) + "\n")) >= most_bytes:
                break
    return path


def copies(source: Path) -> Iterator[dict]:
    """The records of a log in JSON or JSON Lines, over and over."""
    text = source.read_text()
    return cycle(map(json.loads, text.splitlines()) if source.suffix == ".jsonl" else json.loads(text))


class Cost(NamedTuple):
    seconds: float
    cpu_seconds: float
    peak_mb: float


def timed(*command: object) -> Cost:
    start = time.monotonic()
    child = subprocess.Popen(
        [sys.executable, *map(str, command)], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    )
    _, status, usage = os.wait4(child.pid, 0)
    if status:
        sys.exit(f"{command} failed")
    return Cost(time.monotonic() - start, usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024 / 1e6)


CASES = {
    "csv": lambda at, rows, size: write(at / "log.csv", decisions(rows, False)),
    "jsonl": lambda at, rows, size: write(at / "log.jsonl", decisions(rows, False)),
    "rationales": lambda at, rows, size: write(at / "log.csv", decisions(rows, True)),
    "chats": lambda at, rows, size: write(at / "log.jsonl", chats(), size),
    "spans": lambda at, rows, size: write(at / "log.jsonl", spans(), size),
}


def make_log(case: str, folder: Path, rows: int, size: float) -> Path:
    if case in CASES:
        return CASES[case](folder, rows, size)
    return write(folder / "log.jsonl", copies(Path(case)), size)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "cases", nargs="*", default=list(CASES), help=f"{', '.join(CASES)}, or a log of episodes to copy"
    )
    parser.add_argument("--mb", type=float, default=1000, help="the size of a log of traces")
    parser.add_argument("--rows", type=int, default=1_000_000, help="the size of a table")
    options = parser.parse_args()
    print(
        "| Log | MB | decisions | seconds | CPU seconds | seconds of the peer | times the peer | peak MB "
        "| seconds at a tenth of the size | peak MB at a tenth |"
    )
    for case in options.cases:
        costs = []
        for part in (10, 1):
            with tempfile.TemporaryDirectory() as folder:
                log = make_log(case, Path(folder), options.rows // part, options.mb * 1e6 / part)
                costs.append(timed("-m", "knowdo", "scan", log, "--out", run := Path(folder, "run")))
                peer, size = timed("-c", PEERS[log.suffix], log).seconds, log.stat().st_size
                counts = json.loads((run / "summary.json").read_text())["probes"]["scan"]["counts"]
        tenth, whole = costs
        print(
            f"| {Path(case).name} | {size / 1e6:,.0f} | {counts['decisions']:,} | {whole.seconds:.1f} "
            f"| {whole.cpu_seconds:.1f} | {peer:.2f} | {whole.seconds / peer:.1f} | {whole.peak_mb:.0f} "
            f"| {tenth.seconds:.1f} | {tenth.peak_mb:.0f} |",
            flush=True,
        )
