"""Replicas that share their state on a real PostgreSQL server, also while that fails."""

import json
import multiprocessing
import sqlite3
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from pathlib import Path

import httpx2
import openai
import pytest
from shop import CLOSE, ERASE, LOOK, RULES, TOOLS, scripted

import knowdo
from knowdo.data.guard_postgres import VARIABLE
from knowdo.train.gate.labels import read_corrections

import trails
from guarding import ARGUMENT, EVENTS, ID, Proxy, eventually, loyal, query, routing, rows, team_in, written
from loopback import Response
from postgres import ROOT, Network
from providers import stream
from tests.guard.test_rule_chains import GIFT, Provider, Session

pytestmark = pytest.mark.slow
RELEASED = Path(__file__).parents[1] / "formats" / "state-1" / "guard.sql"
ASK = [{"role": "user", "content": "Close A1."}]


@pytest.fixture
def network(postgres, database):
    """A relay to the test's database. Its `url` is for the guards."""
    with closing(Network(postgres.port)) as relay:
        relay.url = postgres.url(database.rpartition("/")[2], relay.port)
        yield relay


@pytest.fixture
def replicas(serve):
    """Guards with the shop's rules before one upstream."""
    Path("rules.toml").write_text(RULES)
    with ExitStack() as stack:

        def start(count, answer, **settings):
            server = answer.server = serve(answer)
            options = {"upstream": server.url, "rules": "rules.toml", "settings": settings}
            return [stack.enter_context(knowdo.Guard(**options)) for _ in range(count)]

        yield start


def post(guard, path="chat/completions", **body):
    return guard.http_client().post(f"http://guard/v1/{path}", json=body, timeout=30)


def fed(guard, decision_id):
    return post(guard, "feedback", id=decision_id, reward=1)


def talk(guard, messages):
    return post(guard, model="m", messages=messages, tools=TOOLS)


def message_in(response):
    return response.json()["choices"][0]["message"]


def counted(name):
    return query("SELECT total(value) AS n FROM counters WHERE name = ?", name)[0]["n"]


def test_replicas_that_start_at_once_share_one_salt_budget_and_count_of_each_reward(database, serve):
    options = {"upstream": serve(loyal).url, "config": written(ARGUMENT), "settings": {"holdout": 0.3}}
    with ThreadPoolExecutor(9) as pool, ExitStack() as stack:
        started = pool.map(lambda _: knowdo.Guard(**options, remedies="explore:budget=0.2"), range(3))
        guards = [stack.enter_context(guard) for guard in started]

        def play(step):
            episode = {"x-knowdo-episode": f"user{step // 3}@example.org"}
            decision = guards[step % 3].complete(**routing(extra_headers=episode))["decision_id"]
            with ThreadPoolExecutor(3) as all_at_once:
                return sum(all_at_once.map(lambda guard: guard.feedback(decision, 1), guards))

        assert list(pool.map(play, range(150))) == [1] * 150
    logged = rows()
    guarded = [row for row in logged if row["traffic"] == "guarded"]
    assert len({(row["episode"], row["traffic"]) for row in logged}) == 50 and len(guarded) < 150
    assert (counted("rewards"), counted("decisions")) == (150, 150)
    assert query("SELECT sum(count) AS n FROM rewards") == [{"n": len(guarded)}]
    (state,) = query("SELECT value FROM state WHERE key LIKE 'guarded/explore/%'")
    overrides = sum(bool(row["chooser"]) for row in logged)
    assert json.loads(state["value"]) == {"choices": len(guarded), "overrides": overrides}
    assert 0 < overrides <= 0.2 * len(guarded) and not Path("runs").exists()


def test_a_confirmation_that_reaches_all_replicas_at_once_lets_one_call_through(database, replicas):
    guards = replicas(2, scripted("chat", [CLOSE]))
    for _ in range(3):
        agreed = [*ASK, message_in(talk(guards[0], ASK)), {"role": "user", "content": "Yes."}]
        with ThreadPoolExecutor(6) as pool:
            answers = list(pool.map(talk, guards * 3, [agreed] * 6))
        assert sum(bool(message_in(answer).get("tool_calls")) for answer in answers) == 1


def test_replicas_on_other_machines_share_a_chain_with_short_ids(database, replicas, monkeypatch):
    session = Session(provider := Provider(), replicas(2, provider), "previous_response_id", False)
    for at, (call, passes) in enumerate([(LOOK, True), (GIFT, True), (GIFT, False)]):
        monkeypatch.setattr(multiprocessing.current_process(), "authkey", b"machine %d" % at)
        assert session.turn("Go on.", [call]) == [call] * passes
    assert "I cannot do that. One gift" in session.text


@pytest.mark.parametrize("outage", ["refuse", "hang"])
def test_an_outage_stops_only_what_needs_the_database_and_ends_by_itself(network, replicas, outage):
    answer = scripted("chat", [CLOSE], [ERASE], [LOOK], [CLOSE])
    (guard,) = replicas(1, answer, database=network.url, database_timeout=2 if outage == "hang" else 30)
    question = talk(guard, ASK)
    agreed = [*ASK, message_in(question), {"role": "user", "content": "Yes."}]
    getattr(network, outage)()
    assert "Accounts are not erased" in talk(guard, ASK).text
    during = talk(guard, ASK)
    assert "get_order" in during.text
    for refused in (talk(guard, agreed), fed(guard, question.headers[ID]), fed(guard, during.headers[ID])):
        assert (refused.status_code, refused.headers["retry-after"]) == (503, "1")
        assert "close_order" not in refused.text
    network.mend()
    eventually(lambda: fed(guard, during.headers[ID]).status_code == 200)
    assert [bool(message_in(talk(guard, agreed)).get("tool_calls")) for _ in range(2)] == [True, False]
    eventually(lambda: counted("decisions") == len(rows()) == 6)
    assert counted("rewards") == 1


@pytest.mark.parametrize("budget", [0.2, 1])
def test_an_outage_leaves_each_replica_its_rewards_and_a_budget_of_its_own(network, guarded, budget):
    options = {"config": ARGUMENT, "database": network.url, "seed": None}
    first = guarded(loyal, "try-all", f"explore:budget={budget}", **options)
    for _ in range(30):
        got = first.complete(**routing())
        first.feedback(got["decision_id"], {"billing": 0.1, "infra": 0.9, "legal": 0.1}[team_in(got)])
    idle = guarded(loyal, "try-all", f"explore:budget={budget}", **options)
    network.refuse()
    teams = [team_in(guard.complete(**routing())) for guard in (first, idle) * 100]
    assert 200 * budget / 4 < teams.count("infra") <= 200 - teams.count("billing") <= 200 * budget


def test_a_reward_outlives_the_replica_that_held_its_decision(network, database, guarded):
    dying = guarded(loyal, "explore:budget=1,allowed=legal", config=ARGUMENT, database=network.url)
    network.refuse()
    decision = dying.complete(**routing())["decision_id"]
    dying.close()
    assert not rows()
    other = guarded(loyal, config=ARGUMENT)
    assert [fed(other, decision).status_code for _ in range(2)] == [200, 409]
    assert query("SELECT action, count FROM rewards") == [{"action": "legal", "count": 1}]


def test_a_silent_database_does_not_hold_up_the_event_loop(network, guarded):
    guard = guarded(loyal, database=network.url, database_timeout=60)
    decision = guard.complete(**routing())["decision_id"]
    network.hang()
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(fed, guard, decision)
        for _ in range(15):  # longer than a round of housekeeping
            assert post(guard, "embeddings").is_success and not waiting.done()
            time.sleep(0.1)
        network.mend()
        assert waiting.result().status_code == 200


@pytest.mark.parametrize("link", ["previous_response_id", "conversation"])
def test_a_stored_chain_is_refused_during_an_outage_and_is_whole_after_it(network, database, replicas, link):
    import psycopg

    guards = replicas(1, provider := Provider(), database=network.url)
    session = Session(provider, guards, link, False)
    if link == "previous_response_id":
        network.refuse()  # a first turn needs nothing stored
    assert session.turn("A gift.", [GIFT]) == [GIFT]
    network.mend()
    with psycopg.connect(database, autocommit=True) as db:
        eventually(lambda: db.execute("SELECT 1 FROM knowdo.chains").fetchone())
    eventually(lambda: not guards[0]._embedded.worker.chains._waiting)  # it has heard of its commit
    network.refuse()
    with pytest.raises(openai.InternalServerError, match="need the guard's database"):
        session.turn("Another.", [GIFT])
    assert post(guards[0], "conversations/conv_1/items", items=[]).status_code == 503
    network.mend()
    eventually(lambda: fed(guards[0], "dec_0").status_code == 404)
    assert session.turn("Another.", [GIFT]) == [] and "I cannot do that. One gift" in session.text


def test_a_commit_whose_answer_is_lost_counts_once(network, guarded):
    guard = guarded(loyal, config=ARGUMENT, database=network.url)
    network.loses_commit_after = b"INSERT INTO knowdo.decisions"
    decision = guard.complete(**routing())["decision_id"]
    assert decision.endswith("_late")
    eventually(lambda: [row["id"] for row in rows()] == [decision])
    network.loses_commit_after = b"SET reward"
    assert fed(guard, decision).status_code == 503
    eventually(lambda: fed(guard, decision).status_code == 409)
    assert (counted("decisions"), counted("rewards")) == (1, 1)
    assert query("SELECT count FROM rewards") == [{"count": 1}]


def test_a_replica_starts_without_its_database_and_splits_no_episode(network, guarded):
    network.refuse()
    settings = {"config": ARGUMENT, "database": network.url, "holdout": 0.5}
    guard, closed = guarded(loyal, "explore:budget=1", **settings), guarded(loyal, fail="closed", **settings)
    request = routing(extra_headers={"x-knowdo-episode": "ann@example.org"})
    early = guard.complete(**request)
    assert team_in(early) == "billing"
    assert post(closed, **routing()).status_code == 503
    network.mend()
    eventually(lambda: fed(guard, early["decision_id"]).is_success)
    guard.complete(**request)
    first, second = (row for row in rows() if row["episode"])
    assert first["episode"] == second["episode"] != "ann@example.org"
    assert (first["holdout"], first["failure"], second["holdout"]) == (0, "explore: the database failed", 0.5)


def test_text_that_postgresql_cannot_index_or_hold_is_still_logged(database, guarded):
    tools = [
        {"type": "function", "function": {"name": name}}
        for name in ("a\0\\x", ",".join(map(str, range(3000))))
    ]
    answer = scripted("chat", [(tools[0]["function"]["name"], {})])
    guard = guarded(answer, "try-all", config='[choice]\nkind = "tool"\n', keep_text=True)
    for _ in range(2):
        got = guard.complete(model="m\0\ud800", messages=[{"role": "user", "content": "\0"}], tools=tools)
        assert not got["decision_id"].endswith("_late") and guard.feedback(got["decision_id"], 1)
    assert [row["asked"] for row in rows()] == ["\ufffd"] * 2 and counted("rewards") == 2


def test_health_in_an_outage_and_a_stop_that_finishes_its_stream(network, postgres, serve):
    free = threading.Event()

    def pieces():
        yield (text := stream("chat", "Hello there"))[:300]
        yield free.wait(30) and text[300:]

    server = serve(lambda body: Response(pieces(), headers=EVENTS) if body.get("stream") else loyal(body))
    with (
        Proxy("--upstream", server.url, "--set", "lame_duck=2", env={VARIABLE: network.url}) as proxy,
        httpx2.Client(base_url=proxy.root, timeout=60) as client,
    ):

        def health():
            return [
                client.get(path).status_code for path in ("/livez", "/readyz", "/healthz", "/status.json")
            ]

        assert health() == [200] * 4
        network.refuse()
        assert client.post("/v1/chat/completions", json=routing()).is_success
        assert health() == [200, 200, 503, 503] and "knowdo_database_up 0" in client.get("/metrics").text
        network.mend()
        eventually(lambda: client.get("/healthz").is_success)
        assert 'knowdo_calls_total{purpose="reply",traffic="guarded"} 1' in client.get("/metrics").text
        with client.stream("POST", "/v1/chat/completions", json=routing(stream=True)) as streamed:
            proxy.process.terminate()
            eventually(lambda: client.get("/readyz").json() == {"status": "stopping"})
            assert client.get("/livez").is_success
            time.sleep(2.5)  # its port is closed by now
            free.set()
            assert streamed.read().decode() == stream("chat", "Hello there")
        assert proxy.process.wait(20) == 0 and [row["outcome"] for row in rows()] == ["ok", "ok"]
        assert postgres.password not in proxy.said and "Traceback" not in proxy.said


@pytest.mark.parametrize(
    ("url", "said"),
    [
        ("postgresql://knowdo:hunter22@127.0.0.1:{port}/postgres", "password authentication failed"),
        ("postgresql://knowdo:{password}@127.0.0.1:{port}/absent", "does not exist"),
        ("postgresql://knowdo:a@hunter22@127.0.0.1:{port}/postgres", "percent-encoded"),
        ("postgresql://knowdo:hunter22%zz@127.0.0.1:{port}/postgres", "percent-encoded"),
        ("mysql://knowdo:hunter22@127.0.0.1:{port}/postgres", "not a PostgreSQL URL"),
    ],
)
def test_a_url_that_cannot_work_is_refused_and_not_repeated(postgres, guarded, url, said):
    with pytest.raises(knowdo.InputError, match=said) as caught:
        guarded(loyal, database=url.format(port=postgres.port, password=postgres.password))
    assert "hunter22" not in str(caught.value) and postgres.password not in str(caught.value)


def test_a_released_state_is_copied_whole_and_once(database, guarded, cli):
    Path("old").mkdir()
    with closing(sqlite3.connect("old/guard.db")) as db:
        db.executescript(RELEASED.read_text())
        db.row_factory = sqlite3.Row
        tables = {
            name: [*map(dict, db.execute(f"SELECT * FROM {name}"))]
            for name in ("decisions", "rewards", "state", "counters", "toolsets")
        }
    guarded(loyal).close()  # a replica that came too early, and served nothing
    assert "Copied 15 decision" in cli("migrate old").out and "copied before" in cli("migrate old").out
    for name, before in tables.items():
        after = query(f"SELECT {', '.join(before[0])} FROM {name}")
        assert len(after) == len(before) + (name == "state") and all(row in after for row in before)
    guard = guarded(loyal, config=ARGUMENT, keep_days=10**5)
    assert [guard.feedback(tables["decisions"][at]["id"], 1) for at in (0, 13)] == [False, True]
    guard.complete(**routing())
    assert not json.loads(cli("migrate old --json").out)["copied"] and rows()[-1]["n"] == 16
    trails.written(trails.routed(3), "old")
    assert "already holds" in cli("migrate old").refusal() and len(rows()) == 16


def test_a_copy_that_cannot_be_whole_copies_nothing(database, guarded, cli):
    guarded(loyal).close()
    with closing(sqlite3.connect(trails.written(trails.routed(20)), isolation_level=None)) as db:
        db.execute("UPDATE counters SET value = 'private'")
        assert "Stop its guard" in cli("migrate guard").refusal()
    assert "did not finish" in (said := cli("migrate guard").refusal()) and "private" not in said
    assert not rows() and query("SELECT key FROM state") == [{"key": "salt"}]
    assert "no guard.db" in cli("migrate absent").refusal()


def test_the_shared_log_gives_the_figures_of_the_file_that_it_came_from(database, postgres, cli, undrawn):
    corrected = trails.entry(kind="tools", asked="Stock?"), None, True
    path = trails.written([*trails.routed(700, chances=(0, 1, 0), budget=0.8, holdout=0.1), corrected])
    assert "No guard has used" in cli("scan postgresql:").refusal()
    assert cli("migrate guard").status == 0
    assert cli("report postgresql: --json").out == cli("report guard --json").out != ""
    scans = [knowdo.scan(log, out=f"scan{at}") for at, log in enumerate(("guard", "postgresql:", database))]
    metrics = [scan.summary["probes"]["scan"]["metrics"] for scan in scans]
    assert metrics[0] == metrics[1] == metrics[2]
    assert [cli(f"check scan1 --require scan.reward>={bar}").status for bar in (0.5, 0.8)] == [0, 1]
    assert read_corrections([Path("postgresql:")]) == read_corrections([path])
    assert "learned no task" in cli("train workflows postgresql: --out flows.toml").refusal()
    assert cli("train gate --samples 120 --data postgresql: --out gate").status == 0
    assert not any(postgres.password.encode() in file.read_bytes() for file in Path("scan2").iterdir())
    assert postgres.password not in cli("scan", postgres.url("other")).refusal()


def test_a_fleet_loses_nothing_to_kills_and_a_database_crash(postgres):
    script = [sys.executable, ROOT / "benchmarks" / "fleet.py", "--seeds", "1", "--requests", "300"]
    done = subprocess.run([*script, "--budgets", "0.2", "--no-baseline"], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    found = json.loads(done.stdout.splitlines()[0])
    assert (
        found["acknowledged"] == found["choices"] > 100
        and min(found["refused_feedback"], found["broken_connections"]) > 0
    )
    assert min(found["forbidden_proposed"], found["confirmed"]) > 0
    assert [found[name] for name in ("lost", "doubled", "forbidden_through")] == [0, 0, 0]
