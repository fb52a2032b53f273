"""A scan shares its work among the machine's cores, and its results never depend on that."""

import gc
import subprocess
import sys
import time
from contextlib import closing
from itertools import count
from pathlib import Path
from random import Random
from types import SimpleNamespace

import pytest

import knowdo
from knowdo.core.errors import Stopped
from knowdo.scans import episodes, workers

from traces import EXAMPLE, WRITERS

pytestmark = pytest.mark.usefixtures("undrawn")
EXAMPLES = Path(__file__).parents[2] / "examples"
LOG, RULES = EXAMPLES / "airline" / "log.jsonl", EXAMPLES / "airline" / "rules.toml"
SCRIPT = """
import operator, os, threading, time
from knowdo.scans import workers

def work():
    items = iter(lambda: time.sleep(0.02) or os.getpid, None)
    print(any(pid != os.getpid() for _, pid in workers.Workers(operator.call).map(items)))

workers.START_AFTER, workers.spare_cores = 0, lambda: 1
print("top")
threading.Thread(target=work).start()
"""


@pytest.fixture
def started(monkeypatch):
    """The workers that start. Every episode is a batch, and the work waits until a new worker is ready."""
    found = []

    class Awaited(workers._Worker):
        def __init__(self, function):
            super().__init__(function)
            found.append(self)
            while not (self.is_ready or self.has_results):
                time.sleep(0.01)

    monkeypatch.setattr(workers, "_Worker", Awaited)
    monkeypatch.setattr(workers, "spare_cores", lambda: 2)
    monkeypatch.setattr(workers, "START_AFTER", 0)
    monkeypatch.setattr(workers, "_BATCH_SECONDS", 0)
    yield found
    assert all(one._process.returncode is not None for one in found)


def results(*logs, name, **options):
    run = knowdo.scan(*logs, out=name, export=f"{name}.jsonl", **options)
    return run.summary["probes"], Path(f"{name}.jsonl").read_text(), Path(f"{name}.items.jsonl").read_text()


def alone(monkeypatch, *logs, **options):
    monkeypatch.setattr(workers, "spare_cores", lambda: 0)
    return results(*logs, name="alone", **options)


@pytest.mark.slow
def test_workers_give_the_same_results_for_every_format(started, monkeypatch):
    Path("logs").mkdir()
    for at, write in enumerate(WRITERS.values()):
        data = write([EXAMPLE], Random(at))
        Path("logs", f"{at:02}").write_bytes(data if isinstance(data, bytes) else data.encode())
    Path("logs", "01.csv").write_text("action,reward\n" + "a,1\nb,0\n" * 5)
    Path("logs", "02.jsonl").write_text(LOG.read_text() + '{"messages": [\n' + LOG.read_text())
    logs = "logs", EXAMPLES / "support.jsonl"
    shared = results(*logs, name="shared", rules=RULES)
    assert started
    assert all(one._answered and one._process.returncode == 0 for one in started[:1])
    assert shared[0]["scan"]["rules"]["cancel-eligible"]["violations"] == 2
    assert shared == alone(monkeypatch, *logs, rules=RULES)


@pytest.mark.slow
def test_the_work_of_a_worker_that_dies_is_done_again(started, monkeypatch):
    send = workers._Worker.send

    def send_and_kill(worker, batch):
        send(worker, batch)
        worker._process.kill()

    monkeypatch.setattr(workers._Worker, "send", send_and_kill)
    shared = results(LOG, EXAMPLES / "support.jsonl", name="shared")
    assert started[0].queued
    assert shared == alone(monkeypatch, LOG, EXAMPLES / "support.jsonl")


@pytest.mark.slow
def test_ctrl_c_ends_the_workers(started, monkeypatch):
    def interrupt(*_):
        if started[0]._sent:
            raise KeyboardInterrupt

    monkeypatch.setattr(episodes.EpisodeCounter, "add", interrupt)
    with pytest.raises(Stopped):
        knowdo.scan(LOG, out="run")
    assert started[0]._process.returncode is not None


def test_an_error_in_a_worker_is_raised_here(started):
    with closing(workers.Workers(int)) as pool, pytest.raises(ValueError, match="three"):
        list(pool.map(["1", "2", "three", "4"]))
    assert started[0]._sent


def test_work_goes_on_if_no_process_can_start(started, monkeypatch):
    monkeypatch.setattr(sys, "executable", str(Path("absent").resolve()))
    with closing(workers.Workers(abs)) as pool:
        assert list(pool.map([-1, -2, -3])) == [(-1, 1), (-2, 2), (-3, 3)]
    assert not started


def test_a_short_scan_starts_no_worker_and_leaves_the_collector_as_it_was(started, monkeypatch):
    monkeypatch.setattr(workers, "START_AFTER", 60)
    before = gc.get_threshold()
    assert knowdo.scan(LOG, out="run").summary["probes"]["scan"]["counts"]["episodes"]
    assert not started
    assert gc.get_threshold() == before


def test_few_large_items_are_read_ahead(started, monkeypatch):
    """Each item takes a second to read."""
    monkeypatch.setattr(workers, "time", SimpleNamespace(monotonic=count().__next__))
    read = []
    with closing(workers.Workers(abs)) as pool:
        for item, result in pool.map(read.append(item) or item for item in range(50)):
            assert result == item > len(read) - 4
    assert started[0]._answered


def test_a_script_needs_no_main_guard_and_may_use_a_thread_that_outlives_it():
    Path("script.py").write_text(SCRIPT)
    done = subprocess.run([sys.executable, "script.py"], capture_output=True, text=True, timeout=60)
    assert (done.stdout, done.stderr) == ("top\nTrue\n", "")
