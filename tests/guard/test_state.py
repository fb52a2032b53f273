"""What a guard stores: no private text, every reward that it acknowledges, and not all of them for ever."""

import resource
import sqlite3
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from urllib.parse import quote

import httpx2
import pytest

from knowdo.core.errors import InputError
from knowdo.guard.settings import GuardSettings
from knowdo.remedies.base import Done
from knowdo.remedies.registry import REMEDIES
from knowdo.report.guard import status_page

from guarding import ARGUMENT, ID, Proxy, eventually, loyal, query, routing, rows, team_in, written
from loopback import prompt_of
from providers import reply

PRIVATE = "ann@example.org"
PRIVATELY = [{"role": "user", "content": f"I am {PRIVATE}."}]


def echo(body):
    calls = [("route", {"team": "billing", "note": PRIVATE}), (PRIVATE, {})]
    return reply("chat", prompt_of(body), calls)


def on_disk():
    return b"".join(path.read_bytes() for path in Path("runs/guard").iterdir()).decode(errors="replace")


@pytest.mark.slow
def test_by_default_no_text_is_kept_or_shown_and_no_file_is_open_to_others(serve):
    flags = ("--config", written(ARGUMENT), "--with", "explore:budget=1,allowed=legal")
    with Proxy("--upstream", serve(echo).url, *flags) as proxy, httpx2.Client(base_url=proxy.root) as client:
        for episode in (PRIVATE, PRIVATE, "chat-7"):
            headers = {"x-knowdo-episode": episode}
            assert (
                PRIVATE
                in client.post("/v1/chat/completions", json=routing(messages=PRIVATELY), headers=headers).text
            )
        shown = "".join(client.get(path, timeout=60).text for path in ("/status", "/status.json", "/metrics"))
        assert "overrode" in shown and PRIVATE not in shown + proxy.said + on_disk()
        assert {path.stat().st_mode & 0o077 for path in Path("runs").rglob("*")} == {0}
    first, second, third = (row["episode"] for row in rows())
    assert first == second != third == "chat-7"


def test_numbers_and_addresses_in_headers_are_stored_as_digests(guarded):
    guard = guarded(loyal, "explore:budget=1", config=ARGUMENT)
    private = ["4111111111111111", "555-867-5309", "tel:5558675309", PRIVATE]
    plain = {"123e4567-e89b-12d3-a456-426614174000": "tier 2", "chat-7": "Späte Lieferung"}
    for episode, context in (*((one, one) for one in private), *plain.items()):
        headers = {"x-knowdo-episode": episode, "x-knowdo-context": quote(context)}
        guard.complete(**routing(extra_headers=headers))
    stored = {row["episode"]: row["context"] for row in rows()}
    assert len({*stored.values()}) == 6 and plain.items() <= stored.items()
    assert not [one for one in private if one in on_disk()]


@pytest.mark.parametrize("raises", [False, True])
def test_a_plugins_facts_and_errors_are_kept_without_their_text(guarded, monkeypatch, caplog, raises):
    async def act(settings, turn):
        if raises:
            raise InputError(f"Cannot read {turn.situation.messages}")
        facts = {
            "heard": PRIVATE,
            "counts": {PRIVATE: 1},
            "class": PRIVATE,
            "confidence": 1,
            "votes": {"infra": 2},
        }
        return Done("listened", await turn.agent(turn.situation), facts)

    monkeypatch.setitem(REMEDIES, "summary", replace(REMEDIES["summary"], act=act))
    guarded(loyal, "summary", config=ARGUMENT).complete(**routing(messages=PRIVATELY))
    assert PRIVATE not in on_disk() + caplog.text
    assert rows()[0]["failure"] == "summary: InputError" if raises else '{"infra": 2}' in rows()[0]["acts"]


def test_text_from_before_stays_but_is_no_longer_shown_or_open_to_others(guarded):
    guard = guarded(loyal, "explore:budget=1,allowed=legal", config=ARGUMENT, keep_text=True)
    guard.complete(**routing(messages=PRIVATELY))
    guard.close()
    (path := guard.path / "guard.db").chmod(0o644)
    guarded(loyal)
    assert [PRIVATE in status_page(path, "", GuardSettings(keep_text=keep)) for keep in (True, False)] == [
        True,
        False,
    ]
    assert PRIVATE in rows()[0]["asked"] and path.stat().st_mode & 0o777 == 0o600


@pytest.mark.slow
@pytest.mark.skipif(not hasattr(resource, "prlimit"), reason="the disk is filled by a limit on file sizes")
def test_feedback_on_a_full_disk_invites_a_retry_and_then_counts_once(serve):
    flags = ("--upstream", serve(loyal).url, "--config", written(ARGUMENT))
    with Proxy(*flags) as proxy, httpx2.Client(base_url=proxy.root) as client:

        def decide():
            return client.post("/v1/chat/completions", json=routing()).headers[ID]

        def fed(*ids):
            return [client.post("/v1/feedback", json={"id": one, "reward": 1}).status_code for one in ids]

        stored, limits = decide(), resource.prlimit(proxy.process.pid, resource.RLIMIT_FSIZE)
        resource.prlimit(proxy.process.pid, resource.RLIMIT_FSIZE, (1, limits[1]))
        unstored = decide()
        assert fed(stored, unstored) == [503, 503] and client.get("/healthz").status_code == 503
        resource.prlimit(proxy.process.pid, resource.RLIMIT_FSIZE, limits)
        assert fed(stored, unstored, stored, unstored, "dec_0") == [200, 200, 409, 409, 404]
    assert query("SELECT count FROM rewards") == [{"count": 2}]
    assert query("SELECT value FROM counters WHERE name = 'decisions'") == [{"value": 2}]


@pytest.mark.slow
def test_another_worker_takes_the_reward_of_a_decision_that_is_not_yet_stored(guarded, monkeypatch, cli):
    monkeypatch.setattr("knowdo.data.guard_db._BUSY_MS", 20)
    one, other = guarded(loyal, config=ARGUMENT), guarded(loyal, config=ARGUMENT)

    def fed(decision):
        got = other.http_client().post("http://guard/v1/feedback", json={"id": decision, "reward": 1})
        return got.status_code

    with monkeypatch.context() as slow:
        slow.setattr("knowdo.guard.state.decision_log.DecisionLog.catch_up", lambda self: False)
        with closing(sqlite3.connect(one.path / "guard.db")) as db:
            db.execute("BEGIN IMMEDIATE")
            short, long = (
                one.complete(**routing(extra_headers={"x-knowdo-context": quote(name)}))["decision_id"]
                for name in ("silver", " ".join(["überlänge"] * 10))
            )
        forged = short[:30] + "01"[short[30] == "0"] + short[31:]
        assert [*map(fed, (short, short, long, forged))] == [200, 409, 503, 503]
        respelt = short[:-6] + chr(ord(short[-6]) + 1) + "_late"  # at this length, base64 ignores that bit
        assert fed(respelt) == 503
        assert other.status()["unguarded"] == 1 and cli("scan runs/guard").status == 0
    eventually(lambda: [row["outcome"] for row in rows()] == ["ok", "ok"])
    assert [fed(short), fed(long), one.feedback(short, 1)] == [409, 200, False]
    assert query("SELECT context, action, count FROM rewards ORDER BY place")[0] == {
        "context": "silver",
        "action": "billing",
        "count": 1,
    }
    guarded(loyal, config=ARGUMENT, keep_rows=1)
    eventually(lambda: len(rows()) == 1)
    assert fed(short) == 404


def play(guard, steps, pays):
    teams = []
    for _ in range(steps):
        teams.append(team_in(result := guard.complete(**routing())))
        guard.feedback(result["decision_id"], pays[teams[-1]])
    return teams


@pytest.mark.parametrize("remedy", ["explore:budget=0.5", "follow-through:policy=ucb"])
def test_an_option_that_stops_working_is_given_up_however_long_it_worked(guarded, remedy):
    guard = guarded(loyal, remedy, config=ARGUMENT)
    with closing(sqlite3.connect(guard.path / "guard.db")) as db, db:
        db.execute("DELETE FROM rewards")
        for at, (team, mean) in enumerate({"billing": 0.5, "infra": 1, "legal": 0}.items()):
            totals = (team, 10**6, mean * 10**6, mean, at)
            db.execute("INSERT INTO rewards VALUES ('route.team', '', ?, ?, ?, ?, 0, 0, ?)", totals)
    teams = play(guard, 120, {"billing": 0.5, "infra": 0, "legal": 0})
    assert teams[:20].count("infra") >= 4 and "infra" not in teams[-30:]


@pytest.mark.slow
def test_an_option_that_starts_working_is_found_again(guarded):
    guard = guarded(loyal, "explore:budget=1", config=ARGUMENT, keep_rewards=20)
    play(guard, 40, {"billing": 0.5, "infra": 0.4, "legal": 0.4})
    assert play(guard, 120, {"billing": 0.5, "infra": 0.4, "legal": 1})[-20:].count("legal") >= 16
    assert query("SELECT sum(count) AS n FROM rewards")[0]["n"] < 23
