"""Damage valid logs of every format, and fail on any traceback or any case that takes too long."""

import argparse
import faulthandler
import gzip
import io
import json
import shutil
import sys
import tempfile
import time
import traceback
import warnings
from collections import Counter
from pathlib import Path
from random import Random
from unittest import mock

import openpyxl
import zstandard

import knowdo
from knowdo.core.errors import InputError
from knowdo.report.charts import svg

TESTS = Path(__file__).parents[1] / "tests"
sys.path.insert(0, str(TESTS / "support"))

import traces  # noqa: E402

SLOW = 5
HUNG = 60
COLUMNS = {"episode": "session_id,id", "reward": "metadata.score", "messages": "traj", "time": "timestamp"}


def scan(path: Path, rng: Random) -> None:
    """Charts are left undrawn in most cases, since they would take most of the time."""
    with mock.patch("knowdo.report.html.svg", svg if rng.random() < 0.02 else lambda chart, name: ""):
        columns = COLUMNS if rng.random() < 0.1 else {}
        knowdo.scan(
            path, columns=columns, out=path.with_name("run"), export=path.with_name("run") / "all.csv"
        )


def samples(rng: Random) -> dict[str, bytes]:
    found = {name: write([traces.EXAMPLE, traces.EXAMPLE[:3]], rng) for name, write in traces.WRITERS.items()}
    rows = [
        {
            "episode": n // 20,
            "timestamp": f"2026-01-{1 + n // 2:02}T10:00:00",
            "action": "ab"[n % 2],
            "reward": n % 3,
            "propensity": 0.5,
            "context": "xyz"[n % 3],
            "options": "a|b|c",
            "rationale": ("I should try a.", "I will try an untried option.", "No idea.")[n % 3],
        }
        for n in range(40)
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
    warnings.simplefilter("error", RuntimeWarning)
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
    if not ends["failed"]:
        shutil.rmtree(folder)
    print(
        f"{ends.total():,} cases from {len(valid)} samples: {dict(ends)}. The slowest took {slowest:.2f} s."
    )
    return bool(ends["failed"]) or ends["refused"] > ends["read"]  # a refusal that sticks would test nothing


if __name__ == "__main__":
    sys.exit(main())
