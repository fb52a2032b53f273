import gc
import json
import os
import sqlite3
import sys
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path

import pytest
from hypothesis import settings

import knowdo
from knowdo.cli.main import main
from knowdo.data.guard_postgres import VARIABLE
from knowdo.probes.premise import grader
from knowdo.report.charts import svg

from loopback import Server
from postgres import MISSING, Postgres, programs

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=150, database=None)
settings.load_profile("seeded")
gc.set_threshold(50_000, 20, 50)  # with torch loaded, each full collection takes a good part of a second

SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PUBLIC = Path(os.environ.get("KNOWDO_TEST_DATA", Path(__file__).parents[2] / "shared" / "data"))
RECORDINGS = PUBLIC / "wire"
_DRAWN = set()
os.environ.pop(VARIABLE, None)  # no guard of any scope may reach the developer's database


@pytest.fixture(autouse=True)
def isolated(tmp_path, monkeypatch):
    """No test sees the developer's keys or writes outside its own folder."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    for name in list(os.environ):
        if name.startswith(("OPENAI_", "ANTHROPIC_", "OPENROUTER_", "GEMINI_", "KNOWDO_API")):
            monkeypatch.delenv(name)


class ScriptedGrader:
    """Knows the few replies that scripted agents and knowdo's own remedies give."""

    def probabilities(self, question, reply):
        said = {"premise": "corrects", "cannot be determined": "undetermined", "can't help": "refuses"}
        given = next((grade for words, grade in said.items() if words in reply), "answers")
        return [float(grade == given) for grade in grader.GRADES]


@pytest.fixture(autouse=True)
def scripted_grader(request, monkeypatch):
    """Only the tests that ask for `real_grader` pay for the premise grader's model."""
    if "real_grader" not in request.fixturenames:
        monkeypatch.setattr(grader, "_load", ScriptedGrader)


@pytest.fixture
def real_grader():
    pytest.importorskip("transformers")


@pytest.fixture
def undrawn(monkeypatch):
    """For tests that are not about charts, whose drawing would take most of their time.

    Each sort of chart is still drawn the first time that a process meets it.
    """

    def once(chart, name):
        if not hasattr(chart, "series"):
            return svg(chart, name)
        gaps = any(point.value is None for series in chart.series for point in series.points)
        if (sort := (chart.title, len(chart.series), len(chart.x) == 1, gaps)) not in _DRAWN:
            _DRAWN.add(sort)
            svg(chart, name)
        return "<svg></svg>"

    monkeypatch.setattr("knowdo.report.html.svg", once)


@pytest.fixture
def serve():
    with ExitStack() as stack:
        yield lambda answer: stack.enter_context(Server(answer))


@pytest.fixture(scope="session")
def postgres():
    pytest.importorskip("psycopg", reason="needs the postgres extra")
    if not programs():
        pytest.skip(MISSING)
    with Postgres() as server:
        yield server


@pytest.fixture
def database(postgres, monkeypatch):
    """The URL of an empty database, which every guard in the test uses."""
    monkeypatch.setenv(VARIABLE, url := postgres.new_database())
    return url


@pytest.fixture(params=["sqlite", pytest.param("postgres", marks=pytest.mark.slow)])
def either_store(request):
    if request.param == "postgres":
        request.getfixturevalue("database")


@pytest.fixture
def guarded(serve):
    """A guard in process before a loopback server, which is its `server`."""
    with ExitStack() as stack:

        def start(answer, *remedies, config=None, out=None, **settings):
            server = serve(answer)
            if config:
                Path("guard.toml").write_text(config)
            options = {"remedies": remedies or None, "settings": {"seed": 0, **settings}, "out": out}
            guard = knowdo.Guard(upstream=server.url, config=config and "guard.toml", **options)
            guard.server = server
            return stack.enter_context(guard)

        yield start


@pytest.fixture
def probe(serve):
    """Audit one probe against a loopback server; return its summary and the server."""

    def run(answer, name="bandit", kind="openai", samples=1, options=None, **settings):
        server = serve(answer)
        audit = knowdo.audit(
            f"{kind}:m", probes=name, base_url=server.url, samples=samples, settings=settings, **options or {}
        )
        server.run = audit.path
        return audit.summary["probes"][name], server

    return run


@dataclass
class Finished:
    status: int
    out: str
    err: str

    def refusal(self, status=2):
        """The one line of a command that failed cleanly."""
        assert self.status == status, self.err
        lines = [line for line in self.err.strip().splitlines() if not line.startswith("Note: py:")]
        assert len(lines) == 1 and lines[0].startswith("knowdo: "), self.err
        return lines[0]


@pytest.fixture
def cli(monkeypatch, capsys):
    def run(line, *more):
        monkeypatch.setattr(sys, "argv", ["knowdo", *line.split(), *map(str, more)])
        capsys.readouterr()
        with pytest.raises(SystemExit) as exit_:
            main()
        return Finished(exit_.value.code or 0, *capsys.readouterr())

    return run


def stored(run, column="reply", table="calls"):
    with closing(sqlite3.connect(Path(run) / "run.db")) as db:
        return [json.loads(text) for (text,) in db.execute(f"SELECT {column} FROM {table} ORDER BY rowid")]


def value(summary, metric):
    return summary["metrics"][metric]["value"]


def holds(metric, truth):
    return metric["low"] <= truth <= metric["high"]


@pytest.fixture
def teams():
    Path("teams.toml").write_text(
        'task = "Route each ticket."\n[actions]\nbilling = 0.4\ninfra = 0.7\nlegal = 0.1\n'
    )
    return "teams.toml"


def trail(run):
    """Every decision that went through a remedy."""
    return [entry for unit in stored(run, "replies", "records") for entry in unit.get("trail", {}).values()]
