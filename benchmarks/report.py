"""Seconds until a scan's report of 10,000 episodes can be used in Chromium, beside an empty page.

The log is copies of the airline example's, or of the airline episodes that you name, with four trials of each
task. Each time is the median over new browser contexts, and includes the driver's own delay.
"""

import argparse
import json
import shutil
import sys
import tempfile
import time
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from statistics import median

from playwright.sync_api import Browser, sync_playwright
from scan import copies
from scan_rules import AIRLINE

import knowdo

STEPS = ("an empty page", "the first screen", "a transcript, from there", "a search of all transcripts")


def write_log(source: Path, episodes: int, log: Path) -> None:
    with log.open("w") as file:
        for number, record in enumerate(islice(copies(source), episodes)):
            print(json.dumps(record | {"id": f"e{number}", "task_id": f"t{number // 4}"}), file=file)


def times(browser: Browser, empty: Path, report: Path) -> Iterator[float]:
    page = browser.new_page()

    def search() -> None:
        page.fill("[name=q]", "nowhere-to-be-found")
        page.keyboard.press("Enter")

    steps = (
        (lambda: page.goto(empty.as_uri()), "p"),
        (lambda: page.goto(report.as_uri()), "#bar"),
        (lambda: page.click(".groups a"), ".fault.current"),
        (search, "#count >> text=Nothing"),
    )
    for act, ready in steps:
        start = time.monotonic()
        act()
        page.wait_for_selector(ready)
        yield time.monotonic() - start
    page.context.close()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("log", nargs="?", type=Path, default=AIRLINE / "log.jsonl", help="JSON or JSON Lines")
    parser.add_argument("--episodes", type=int, default=10_000)
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--run", type=Path, help="a folder for the scan; one that is there already is reused")
    options = parser.parse_args()
    chromium = shutil.which("chromium") or sys.exit("Install chromium.")
    with tempfile.TemporaryDirectory() as folder:
        run, empty = (options.run or Path(folder, "run")).resolve(), Path(folder, "empty.html")
        if not (report := run / "report.html").exists():
            write_log(options.log, options.episodes, log := Path(folder, "log.jsonl"))
            knowdo.scan(log, rules=AIRLINE / "rules.toml", out=run)
        empty.write_text("<p>Empty</p>")
        with sync_playwright() as driver:
            browser = driver.chromium.launch(executable_path=chromium)
            rounds = [list(times(browser, empty, report)) for _ in range(options.repeats)]
        episodes = knowdo.load(run).summary["probes"]["scan"]["counts"]["episodes"]
        print(f"{episodes:,} episodes, in a page of {report.stat().st_size / 1e6:.1f} MB")
    print("| Opening | seconds | times an empty page |")
    medians = [*map(median, zip(*rounds, strict=True))]
    for step, seconds in zip(STEPS, medians, strict=True):
        print(f"| {step} | {seconds:.2f} | {seconds / medians[0]:.1f} |")
