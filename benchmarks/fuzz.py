"""Damage valid logs of every format, and fail on any traceback or any case that takes too long."""

import argparse
import faulthandler
import gzip
import io
import json
import sys
import tempfile
import time
import traceback
from collections import Counter
from pathlib import Path
from random import Random

import openpyxl
import zstandard

from knowdo.core.errors import InputError

TESTS = Path(__file__).parents[1] / "tests"
sys.path.insert(0, str(TESTS))

import traces  # noqa: E402

SLOW = 5
HUNG = 60
COLUMNS = {"episode": "session_id,id", "reward": "metadata.score", "messages": "traj", "time": "timestamp"}


def scan(path: Path, rng: Random) -> None:
    """The one call to the product."""
    traces.read_paths(path, **(COLUMNS if rng.random() < 0.2 else {}))


def samples(rng: Random) -> dict[str, bytes]:
    found = {name: write([traces.EXAMPLE, traces.EXAMPLE[:3]], rng) for name, write in traces.WRITERS.items()}
    rows = [
        {
            "episode": n // 5,
            "timestamp": traces.START + n,
            "action": "ab"[n % 2],
            "reward": n % 3,
            "propensity": 0.5,
        }
        for n in range(20)
    ]
    grid = [list(rows[0]), *(list(row.values()) for row in rows)]
    book, data = openpyxl.Workbook(), io.BytesIO()
    for row in grid:
        book.active.append(row)
    book.save(data)
    text = "".join(",".join(map(str, row)) + "\n" for row in grid).replace(",b,", ',"b,\n""c""",')
    return found | {
        "ReAct": traces.REACT.encode() * 2,
        "csv": text.encode(),
        "tsv utf-16": text.replace(",", "\t").encode("utf-16"),
        "rows": traces.lines(rows),
        "columns": json.dumps({name: [row[name] for row in rows] for name in rows[0]}).encode(),
        "xlsx": data.getvalue(),
        "inspect zstd": (TESTS / "logs" / "halves.eval").read_bytes(),
    }


def case(data: bytes, rng: Random) -> bytes:
    data = traces.mutated(data, rng)
    if rng.random() < 0.1:
        data = rng.choice((gzip.compress, zstandard.compress))(data)
        return traces.mutated(data, rng) if rng.random() < 0.5 else data
    return data


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=10)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("files", nargs="*", type=Path, help="more samples to damage")
    options = parser.parse_args()
    rng = Random(options.seed)
    valid = samples(rng) | {path.name: path.read_bytes() for path in options.files}
    folder = Path(tempfile.mkdtemp(prefix="knowdo-fuzz-"))
    path = folder / "case"
    print(f"A case that hangs stays in {path}", flush=True)
    ends: Counter[str] = Counter()
    slowest, deadline = 0.0, time.monotonic() + 60 * options.minutes
    while time.monotonic() < deadline:
        name = rng.choice(list(valid))
        path.write_bytes(case(valid[name], rng))
        faulthandler.dump_traceback_later(HUNG, exit=True)
        start, end = time.monotonic(), "read"
        try:
            scan(path, rng)
        except InputError:
            end = "refused"
        except Exception:
            end = "failed"
            traceback.print_exc(limit=-3)
        seconds = time.monotonic() - start
        slowest = max(slowest, seconds)
        ends[end := "failed" if seconds > SLOW else end] += 1
        if end == "failed":
            print(f"{name}, {seconds:.1f} s: {path.rename(folder / str(ends.total()))}", flush=True)
    faulthandler.cancel_dump_traceback_later()
    path.unlink(missing_ok=True)
    if not ends["failed"]:
        folder.rmdir()
    print(
        f"{ends.total():,} cases from {len(valid)} samples: {dict(ends)}. The slowest took {slowest:.2f} s."
    )
    return bool(ends["failed"])


if __name__ == "__main__":
    sys.exit(main())
