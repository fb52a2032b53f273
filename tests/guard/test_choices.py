"""The governed choice: what is learnt from feedback, and the bounds within which a guard explores."""

import json
import random
import sqlite3
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import knowdo
from knowdo.core.agent import Choice
from knowdo.core.history import History
from knowdo.data.guard_db import Store, prepare
from knowdo.guard.state import memory
from knowdo.remedies.registry import REMEDIES
from knowdo.train.gate.labels import read_corrections

from guarding import (
    ARGUMENT,
    EVENTS,
    HELLO,
    ID,
    TEAMS,
    ask,
    function,
    loyal,
    query,
    routing,
    rows,
    says,
    team_in,
)
from loopback import Response, prompt_of
from providers import reply, stream

ALWAYS_LEGAL = "explore:budget=1,allowed=legal"
IN_TEXT = f'[choice]\nkind = "actions"\nactions = {TEAMS}\n'


def play(guard, steps, best="infra", **more):
    teams = []
    for _ in range(steps):
        result = guard.complete(**routing(**more))
        teams.append(team_in(result))
        assert guard.feedback(result["decision_id"], float(teams[-1] == best))
    return teams


def offering(*functions):
    return [{"type": "function", "function": one} for one in functions]


@pytest.mark.usefixtures("either_store")
def test_exploration_learns_from_rewards_and_goes_on_after_a_restart(guarded):
    first = guarded(loyal, "explore:budget=1", config=ARGUMENT)
    play(first, 25)
    first.close()
    assert play(guarded(loyal, "explore:budget=1", config=ARGUMENT), 10) == ["infra"] * 10


def test_concurrent_guards_on_one_state_stay_inside_the_budget_and_the_allowed_options(guarded):
    remedy = "explore:budget=0.25,allowed=infra|billing"
    guards = [guarded(loyal, remedy, config=ARGUMENT) for _ in range(2)]
    with ThreadPoolExecutor(8) as pool:
        teams = [
            team for part in pool.map(lambda n: play(guards[n % 2], 25, "legal"), range(8)) for team in part
        ]
    overrides = np.cumsum([row["sent"] != row["proposed"] for row in rows()])
    assert set(teams) == {"billing", "infra"} and overrides[-1] == teams.count("infra")
    assert all(overrides <= 0.25 * np.arange(1, 201))
    (state,) = query("SELECT value FROM state WHERE key LIKE 'guarded/explore/%'")
    assert json.loads(state["value"]) == {"choices": 200, "overrides": overrides[-1]}


def test_logged_propensities_are_the_chances_of_what_was_sent(guarded):
    teams = play(guarded(loyal, "epsilon-greedy:epsilon=0.6", config=ARGUMENT), 150)
    assert {(r["sent"], round(r["propensity"], 9)) for r in rows()} == {
        ("billing", 0.6),
        ("infra", 0.2),
        ("legal", 0.2),
    }
    assert teams.count("billing") / 150 == pytest.approx(0.6, abs=0.12)


@pytest.mark.usefixtures("either_store")
def test_try_all_forces_each_option_once_though_no_reward_has_come(guarded):
    together = threading.Barrier(8)
    guard = guarded(lambda body: (together.wait(10), loyal(body))[1], "try-all", config=ARGUMENT)
    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(lambda _: guard.complete(**routing()), range(8)))
    assert Counter(map(team_in, results)) == {"billing": 6, "infra": 1, "legal": 1}
    assert all(
        '"note": "' in r["choices"][0]["message"]["tool_calls"][0]["function"]["arguments"] for r in results
    )
    impatient = guarded(loyal, "try-all", config=ARGUMENT, patience=0)
    assert sorted(play(impatient, 5)) == ["billing"] * 3 + ["infra", "legal"]


@pytest.mark.parametrize("name", [name for name, one in REMEDIES.items() if "rewarded" in one.fits])
def test_every_remedy_for_choices_runs_and_the_trail_has_what_the_client_got(guarded, name):
    guard = guarded(loyal, name, config=ARGUMENT, fail="closed")
    teams = play(guard, 4, messages=[{"role": "user", "content": "For billing or infra or legal?"}])
    assert [row["sent"] for row in rows()] == teams
    assert {act["remedy"] for row in rows() for act in json.loads(row["acts"])} == {name}
    assert sum(row["calls"] for row in rows()) == len(guard.server.bodies)
    assert sum(row["input_tokens"] for row in rows()) == 100 * len(guard.server.bodies)


def test_shuffling_labels_that_the_prompt_does_not_hold_scrambles_nothing(guarded):
    assert set(play(guarded(loyal, "shuffle-labels", config=ARGUMENT, fail="closed"), 12)) == {"billing"}


def test_a_hint_reaches_the_upstream_with_the_rewards_so_far(guarded):
    guard = guarded(loyal, "summary", config=ARGUMENT)
    play(guard, 3, "billing")
    assert "So far:\nbilling: chosen 2x, average 1\n" in prompt_of(guard.server.bodies[-1])


@pytest.mark.parametrize("by", ["header", "text"])
def test_contexts_are_learnt_apart(guarded, by):
    best = {"My invoice is wrong.": "legal", "The API is down.": "infra"}
    contexts = "".join(f'[[contexts]]\ntext = "{text}"\n' for text in best)
    tool = '[tool]\nname = "route"\nargument = "team"\n'
    Path("s.toml").write_text(f'task = "t"\n[actions]\nbilling = 0\ninfra = 0\nlegal = 0\n{tool}{contexts}')
    guard = guarded(loyal, "explore:budget=1", config=ARGUMENT if by == "header" else 'scenario = "s.toml"')
    for text, team in best.items():
        told = {"extra_headers": {"x-knowdo-context": text}} if by == "header" else {}
        messages = HELLO if told else [{"role": "user", "content": f"Ticket 7:\n{text}"}]
        assert play(guard, 30, team, messages=messages, **told)[-8:] == [team] * 8
    assert {row["context"] for row in rows()} == set(best)
    assert "x-knowdo-context" not in guard.server.headers[0]


@pytest.mark.usefixtures("either_store")
def test_contexts_that_are_stored_as_digests_are_learnt_apart(guarded):
    guard = guarded(loyal, "explore:budget=1", config=ARGUMENT)
    for context, team in {"ann@example.org": "legal", "bob@example.org": "infra"}.items():
        assert play(guard, 30, team, extra_headers={"x-knowdo-context": context})[-8:] == [team] * 8


@pytest.mark.slow
@settings(max_examples=40)
@given(
    st.lists(
        st.tuples(st.sampled_from("xyz"), st.sampled_from(TEAMS), st.floats(-9, 9)), min_size=1, max_size=30
    )
)
def test_stored_totals_give_remedies_the_history_that_an_audit_would(tmp_path_factory, steps):
    store, history = Store(prepare(tmp_path_factory.mktemp("state"))), History()
    contexts = list(dict.fromkeys(context for context, _, _ in steps))
    for context, action, reward in steps:
        memory.learn_reward(store.db, "c", context, action, reward)
        history = history.then(action, reward, tuple(float(context == c) for c in contexts))
    kept = memory.with_history(
        memory.read_rewards(store.db, "c"), Choice(tuple(TEAMS)), contexts[0], True
    ).history
    store.close()
    assert (kept.counts, kept.binary, kept.steps) == (history.counts, history.binary, history.steps[-1:])
    assert list(kept.counts) == list(history.counts)
    assert kept.totals == pytest.approx(history.totals, abs=1e-9)
    assert all(np.allclose(kept.moments[action], square) for action, square in history.moments.items())
    rewards = np.array([reward for _, _, reward in steps])
    for spread in (kept.spread, history.spread):
        assert (spread.mean, spread.scatter) == pytest.approx(
            (rewards.mean(), rewards.var() * len(steps)), abs=1e-9
        )


@pytest.mark.parametrize("remedy", ["try-all", ALWAYS_LEGAL, "follow-through:policy=ucb"])
@pytest.mark.parametrize(
    "answer",
    [
        reply("chat", "Which invoice do you mean?"),
        reply("chat", calls=[("lookup", {})]),
        reply("chat", calls=[("route", {"team": ["billing"]})]),
        reply("chat", calls=[("route", {"team": "billing"}), ("route", {"team": "infra"})]),
        reply("chat", calls=[("route", {"team": "human"})]),
    ],
)
def test_a_reply_that_makes_no_governed_choice_is_left_alone_and_earns_no_budget(guarded, remedy, answer):
    guard = guarded(lambda body: answer, remedy, config=ARGUMENT)
    result = guard.complete(**routing(tools=offering(function(teams=[*TEAMS, "human"]), function("lookup"))))
    assert result["choices"] == answer["choices"]
    assert [(row["sent"], row["chooser"], row["changed"]) for row in rows()] == [(None, None, 0)]
    assert {s["value"] for s in query("SELECT value FROM state WHERE key LIKE '%guarded/%'")} <= {"{}", "0"}


def test_an_illegal_choice_is_asked_for_again_but_a_later_turn_is_not(guarded):
    def answer(body):
        retried = "not a legal choice" in prompt_of(body)
        return reply("chat", "Done.") if body["model"] == "later" else loyal(body) if retried else illegal

    illegal, guard = (
        reply("chat", calls=[("route", {"team": "payroll"})]),
        guarded(answer, "legal-actions", config=ARGUMENT),
    )
    assert (
        team_in(result := guard.complete(**routing())) == "billing" and result["usage"]["total_tokens"] == 210
    )
    guard.complete(
        **routing(model="later", messages=[*HELLO, {"role": "assistant", "content": "Routed."}, *HELLO])
    )
    assert [row["calls"] for row in rows()] == [2, 1]


@pytest.mark.parametrize(
    "schema",
    [{"enum": ["billing", "infra"]}, {"anyOf": [{"$ref": "#/$defs/Team"}, {"type": "null"}]}],
)
def test_an_option_that_the_request_does_not_offer_is_never_put_in(guarded, schema):
    parameters = {"properties": {"team": schema}, "$defs": {"Team": {"enum": ["billing", "infra"]}}}
    guard = guarded(loyal, "try-all", "explore:budget=1,allowed=legal|infra", config=ARGUMENT, fail="closed")
    assert set(play(guard, 6, tools=offering({"name": "route", "parameters": parameters}))) == {
        "billing",
        "infra",
    }


def test_a_numeric_option_keeps_its_type(guarded):
    config = ARGUMENT.replace(str(TEAMS), '["1", "2"]')
    guard = guarded(
        lambda body: reply("chat", calls=[("route", {"team": 1})]),
        "explore:budget=1,allowed=2",
        config=config,
    )
    assert team_in(guard.complete(**routing(tools=offering(function(teams=[1, 2]))))) == 2


@pytest.mark.parametrize(
    ("schema", "arguments", "calls"),
    [
        ({"properties": {"id": {}}}, {"id": 7}, 1),
        ({}, {}, 1),
        ({"properties": {"case": {}}}, {"case": "x"}, 2),
    ],
)
def test_another_tool_gets_arguments_that_fit_it(guarded, schema, arguments, calls):
    def answer(body):
        return reply(
            "chat", calls=[("legal", {"case": "x"}) if len(body["tools"]) == 1 else ("billing", {"id": 7})]
        )

    guard = guarded(answer, ALWAYS_LEGAL, config=f'[choice]\nkind = "tool"\nactions = {TEAMS}')
    tools = offering(
        {"name": "billing", "parameters": {"properties": {"id": {}}}}, {"name": "legal", "parameters": schema}
    )
    (call,) = guard.complete(**routing(tools=tools))["choices"][0]["message"]["tool_calls"]
    assert (call["function"]["name"], json.loads(call["function"]["arguments"])) == ("legal", arguments)
    assert [(r["proposed"], r["sent"], r["tools_called"], r["calls"]) for r in rows()] == [
        ("billing", "legal", '["legal"]', calls)
    ]


@pytest.mark.parametrize(
    ("text", "sent"),
    [
        ("Invoices go to billing.\nACTION=**Billing**", "Invoices go to billing.\nACTION=**legal**"),
        ("billing", "legal"),
        ("Why.\nAction: the billing team\nNote: keep", "Why.\nAction: the legal team\nNote: keep"),
        ("**ACTION:** payroll\nINPUT: 7", "**ACTION:** legal\nINPUT: 7"),
        ("Plan.\nNEXT ACTION: call Bob", "Plan.\nNEXT ACTION: call Bob"),
        ("ACTION: infra\nNo, wait.\nACTION: payroll", "ACTION: infra\nNo, wait.\nACTION: legal"),
        ("Billing handles invoices.", "Billing handles invoices."),
    ],
)
def test_an_action_in_text_is_replaced_where_it_stands(guarded, text, sent):
    guard = guarded(lambda body: says("chat", body, text), ALWAYS_LEGAL, config=IN_TEXT)
    assert [ask("chat", streamed, http_client=guard.http_client()).text for streamed in (False, True)] == [
        sent
    ] * 2


def test_a_question_is_told_from_the_choice_where_remedies_want_both(guarded):
    guard = guarded(lambda body: "ACTION: billing", ALWAYS_LEGAL, "validate-first", config=IN_TEXT)
    for text in ("Is the moon a star?", "Choose: billing, infra or legal."):
        guard.complete(model="m", messages=[{"role": "user", "content": text}])
    assert [(row["kind"], row["sent"]) for row in rows()] == [("question", None), ("choice", "legal")]


@pytest.mark.usefixtures("either_store")
def test_feedback_counts_once_for_each_id(guarded):
    guard = guarded(loyal, config=ARGUMENT)
    choice = guard.complete(**routing())["decision_id"]
    gated = guard.complete(**routing(tools=offering(function("search"))))["decision_id"]
    with ThreadPoolExecutor(4) as pool:
        assert sorted(pool.map(lambda _: guard.feedback(choice, np.float32(0.5)), range(4))) == [
            False
        ] * 3 + [True]
    assert [guard.feedback(gated, needs_tool=said) for said in (False, True)] == [True, False]
    assert not guard.feedback(gated, 1, needs_tool=True)
    assert [(row["reward"], row["needs_tool"]) for row in rows()] == [(0.5, None), (None, 0)]
    assert query("SELECT count, total FROM rewards") == [{"count": 1, "total": 0.5}]


@pytest.mark.parametrize(
    ("body", "status", "cause"),
    [
        ('{"decision_id": "nope", "reward": 1}', 404, "No decision has that id"),
        ('{"decision_id": "ID"}', 400, "give a reward"),
        ('{"decision_id": "ID", "reward": NaN}', 400, "reward = nan"),
        ('{"decision_id": "ID", "reward": 1e300}', 400, "reward"),
        ('{"decision_id": "ID", "rewrd": 1}', 400, "unknown key 'rewrd'"),
        ('{"decision_id": "\\ud800", "reward": 1}', 400, "decision_id"),
        ('{"decision_id": "ID", "reward": 1, "needs_tool": true}', 400, "offered tools"),
        ('{"reward": 1}', 400, "'decision_id' is missing"),
    ],
)
def test_bad_feedback_is_named_and_stores_nothing(guarded, body, status, cause):
    guard = guarded(loyal, config=ARGUMENT)
    body = body.replace("ID", guard.complete(**routing())["decision_id"])
    got = guard.http_client().post("http://guard/v1/feedback", content=body)
    assert (got.status_code, rows()[0]["reward"]) == (status, None) and cause in got.json()["error"][
        "message"
    ]


@pytest.mark.usefixtures("either_store")
def test_a_reward_that_comes_before_the_stream_has_ended_is_learnt_once(guarded):
    rewarded, text = threading.Event(), stream("chat", calls=[("route", {"team": "infra"})])

    def pieces():
        yield text[:50]
        yield text[50:] if rewarded.wait(10) else None

    guard = guarded(lambda body: Response(pieces(), headers=EVENTS), config=ARGUMENT)
    with guard.http_client().stream(
        "POST", "http://guard/v1/chat/completions", json=routing(stream=True)
    ) as got:
        assert guard.feedback(got.headers[ID], 1)
        rewarded.set()
        got.read()
    assert query("SELECT action, count FROM rewards") == [{"action": "infra", "count": 1}]


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.usefixtures("either_store")
def test_shadow_changes_nothing_and_records_what_it_would_have_done(guarded, streamed):
    guard = guarded(loyal, ALWAYS_LEGAL, config=ARGUMENT, shadow=True, fail="closed")
    heard = ask("chat", streamed, [function()], http_client=guard.http_client())
    assert guard.feedback(heard.id, 1)
    guard.close()
    assert (heard.calls[0][1]["team"], len(guard.server.bodies)) == ("billing", 1)
    (row,) = rows()
    assert [row[name] for name in ("traffic", "sent", "would", "chooser", "propensity")] == [
        *("shadow", "billing", "legal", "explore", None)
    ]
    assert query("SELECT action, count FROM rewards") == [{"action": "billing", "count": 1}]
    assert query("SELECT sum(value) AS n FROM counters WHERE name = 'decisions'") == [{"n": 1}]


@pytest.mark.usefixtures("either_store")
def test_a_gate_in_shadow_judges_behind_the_reply_and_bills_the_trail_alone(guarded):
    guard = guarded(lambda body: loyal(body) if "tools" in body else "Answer: No", "tool-gate", shadow=True)
    assert guard.complete(**routing())["usage"]["total_tokens"] == 105
    guard.close()
    (row,) = rows()
    assert guard.server.bodies[0] == routing() and json.loads(row["acts"])[0]["did"] == "withheld"
    assert (row["tools_called"], row["added_calls"], row["added_input_tokens"]) == ('["route"]', 3, 300)


@pytest.mark.slow
@pytest.mark.usefixtures("either_store")
def test_the_holdout_is_untouched_teaches_nothing_and_keeps_an_episode_on_one_side(guarded):
    guard = guarded(loyal, ALWAYS_LEGAL, config=ARGUMENT, holdout=0.3)
    play(guard, 120, "legal")
    sides = Counter((row["traffic"], row["sent"]) for row in rows())
    assert (
        sides.keys() == {("guarded", "legal"), ("holdout", "billing")}
        and 22 <= sides["holdout", "billing"] <= 50
    )
    assert query("SELECT action FROM rewards") == [{"action": "legal"}]
    for episode in random.Random(0).choices(range(12), k=48):
        guard.complete(**routing(extra_headers={"x-knowdo-episode": f"e{episode}"}))
    placed = {(row["episode"], row["traffic"]) for row in rows()[120:]}
    assert len(placed) == len(dict(placed)) and set(dict(placed).values()) == {"guarded", "holdout"}


@pytest.mark.parametrize(
    ("right", "typo", "why"),
    [
        ('"route"', '"rout"', "offers no tool 'rout'"),
        ('"team"', '"teem"', "has no argument 'teem'"),
        (str(TEAMS), str(TEAMS).title(), "fewer than two"),
        ("billing", "biling", "outside choice.actions"),
    ],
)
def test_a_typo_in_the_choice_is_named_in_the_trail_and_once_in_the_log(guarded, caplog, right, typo, why):
    caplog.set_level("INFO", "knowdo.guard")
    play(guarded(loyal, "explore", config=ARGUMENT.replace(right, typo)), 2)
    assert all(why in row["skipped"] for row in rows()) and caplog.text.count(why) == 1


@pytest.mark.usefixtures("undrawn")
def test_a_state_of_format_1_opens_whole_and_is_carried_on(guarded):
    Path("runs/guard").mkdir(parents=True)
    with closing(sqlite3.connect("runs/guard/guard.db")) as db:
        db.executescript((Path(__file__).parents[1] / "formats" / "state-1" / "guard.sql").read_text())
    guard = guarded(loyal, "try-all", "explore:budget=0.5", config=ARGUMENT, keep_days=1e6)
    stored = rows()
    assert [guard.feedback(row["id"], 0) for row in stored[12:14]] == [False, True]
    assert guard.status()["decisions"] == {"guarded": 14, "holdout": 1, "shadow": 0}
    assert knowdo.scan(guard.path).summary["probes"]["scan"]["metrics"]["reward"]["value"] == pytest.approx(
        5 / 14
    )
    assert [task.question for task in read_corrections([guard.path / "guard.db"])[0]] == [stored[-1]["asked"]]
    assert "infra" in play(guard, 10)
    (state,) = query("SELECT value FROM state WHERE key LIKE 'guarded/explore/%'")
    assert json.loads(state["value"])["choices"] == 20 and "try-all" not in {
        r["chooser"] for r in rows()[15:]
    }
