import json
import re
from contextlib import closing
from html import unescape

import numpy as np
import pytest
from prometheus_client.parser import text_string_to_metric_families

from knowdo.data.guard_db import Store, reading
from knowdo.guard import metrics
from knowdo.guard.settings import GuardSettings
from knowdo.guard.status.figures import drift, sides, spending, trial
from knowdo.report.guard import status_page, status_summary

from tests.conftest import holds
from trails import entry, record, routed, simulated, written

HOSTILE = '<script>alert("x")</script>\\\n{{ 7 * 7 }}\x1b'


def summary(path, **settings):
    return json.loads(json.dumps(status_summary(path, GuardSettings(**settings)), allow_nan=False))


def text(path, **settings):
    page = status_page(path, "", GuardSettings(**settings)).partition("<body>")[2]
    return " ".join(unescape(re.sub("<[^>]+>", " ", page)).split())


def samples(path, in_flight=0):
    with reading(path) as db:
        text = metrics.exposition(metrics.read_counts(db), {"in_flight": in_flight})
    families = text_string_to_metric_families(text.decode())
    return {(one.name, *one.labels.values()): one.value for family in families for one in family.samples}


def alternating(n, guarded, holdout):
    """Each side is a function of the pair's number, giving the entry's fields and its reward."""
    for at in range(n):
        for traffic, (fields, reward) in (("guarded", guarded(at)), ("holdout", holdout(at))):
            yield entry(traffic, **fields), reward


def test_metrics_count_what_was_written():
    rows = [(entry(seconds=0.1), 1.0), (entry(seconds=0.3, sent=HOSTILE), -3.0), (entry(seconds=500.0), None)]
    found = samples(written([*rows, (entry("holdout", input_tokens=None), 0.0)]), 7)
    assert found["knowdo_decisions_total", "choice", "ok", "unguarded"] == 3
    assert found["knowdo_choices_total", HOSTILE, "guarded"] == 1
    assert found["knowdo_unmetered_total", "holdout"] == 1
    assert (found["knowdo_reward_sum", "guarded"], found["knowdo_reward_sum", "holdout"]) == (-2, 0)
    buckets = [
        found["knowdo_request_seconds_bucket", le, "guarded"] for le in ("0.025", "0.1", "120.0", "+Inf")
    ]
    assert buckets == [0, 1, 2, 3] and found["knowdo_request_seconds_count", "guarded"] == 3
    assert found["knowdo_request_seconds_sum", "guarded"] == pytest.approx(500.4)
    assert found["knowdo_in_flight",] == 7


def test_an_empty_trail_says_what_to_do_and_gives_no_figure():
    path = written([])
    assert samples(path)["knowdo_trail_failures_total",] == 0
    assert metrics.LABELS.keys() - metrics.HELP.keys() == {"seconds", "seconds_bucket", "reward_sum"}
    assert "no decisions yet" in text(path) and "--set holdout=0.1" in text(path)
    found = summary(path, price="1,2")
    assert found["format"] == 1 and found["verdict"] == "inconclusive" and found["drift"] is None
    assert set(re.findall(r'"value": (\w+)', json.dumps(found))) == {"null"}


@pytest.mark.slow
def test_a_planted_gain_and_override_rate_are_recovered_while_the_guard_writes():
    path = written([])
    with closing(Store(path)) as store:
        record(store, routed(1500, holdout=0.3))
        store.db.execute("BEGIN IMMEDIATE")
        found, page = summary(path, holdout=0.3), text(path, holdout=0.3)
    assert holds(found["overrides"]["guarded"], 1 / 3) and holds(found["reward"]["difference"], 0.7 / 6)
    assert found["verdict"] == "better" and not found["fragile"] and found["drift"] == []
    assert "Guarded traffic earns more" in page and "for one look" in page and "billing → infra" in page


def test_shadow_tells_what_would_have_happened_and_claims_nothing():
    gated = {"chooser": "tool-gate", "acts": ({"remedy": "tool-gate", "did": "withheld"},)}
    tools = [
        (entry("shadow", "tools", tools_called=("search",) * (at < 3), **gated), None) for at in range(5)
    ]
    path = written([*routed(200, side="shadow"), *tools])
    found, page = summary(path, shadow=True), text(path, shadow=True)
    assert holds(found["overrides"]["shadow"], 1 / 3) and found["overrides"]["guarded"]["value"] is None
    assert "would have decided" in page and "→ legal" in page and "3 of them called one" in page
    assert "No saving can be measured" in page and found["reward"]["difference"]["value"] is None


def test_text_stays_text():
    acts = ({"remedy": "explore", "did": HOSTILE, "why": HOSTILE, "need": float("nan")},)
    fields = dict.fromkeys(("asked", "episode", "proposed", "sent", "failure", "skipped"), HOSTILE)
    page = status_page(
        written([(entry(chooser="explore", acts=acts, **fields), 1.0)]),
        HOSTILE,
        GuardSettings(keep_text=True),
    )
    assert "<script" not in page and "\x1b" not in page and page.count("&lt;script&gt;") >= 8


def test_unfinished_decisions_are_counted_and_not_judged():
    path = written([(entry(chooser="explore"), None), (entry(outcome=None), None)])
    assert summary(path)["overrides"]["guarded"] | {"low": 0} == {
        "value": 1, "low": 0, "high": 1, "n": 1, "rough": True,
    }  # fmt: skip
    assert "1 are on their way" in text(path)


def test_only_the_latest_decisions_are_read():
    path = written((entry(chooser="explore" if at < 10 else None), None) for at in range(30))
    assert summary(path, keep_rows=20)["overrides"]["guarded"]["value"] == 0
    assert "The latest 20 decisions" in text(path, keep_rows=20)


def test_sides_that_never_ran_together_are_not_compared():
    found = summary(written([(entry("holdout", holdout=1), 0.0), (entry(holdout=0), 1.0)]), holdout=0.5)
    assert found["reward"]["difference"]["value"] is None and found["reward"]["guarded"]["value"] == 1


def test_only_the_latest_remedies_are_compared():
    rows = [
        (entry(side, stack=stack), float(side == best))
        for stack, best in (("old", "holdout"), ("new", "guarded"))
        for side in ("guarded", "holdout")
    ]
    assert summary(written(rows), holdout=0.5)["reward"]["difference"]["value"] == 1


def test_rewards_that_go_missing_on_one_side_prove_nothing():
    """Both sides succeed half the time, but guarded failures are not reported."""
    path = written(alternating(150, lambda at: ({}, at % 2 or None), lambda at: ({}, at % 2)))
    found = summary(path)
    assert found["reward"]["difference"]["low"] > 0 and found["verdict"] == "inconclusive"
    assert "Missing rewards could explain" in text(path)


def test_a_gain_on_sparse_feedback_carries_a_warning():
    rows = alternating(
        150, lambda at: ({}, None if at % 3 else 5.0), lambda at: ({}, None if at % 3 else -at % 2)
    )
    found = summary(path := written(rows))
    assert found["verdict"] == "better" and found["fragile"] and holds(found["reward"]["difference"], 4.5)
    assert "could overturn" in text(path)


def test_savings_are_measured_against_the_holdout():
    lean = {"kind": "tools", "calls": 2, "added_calls": 1}
    heavy = {"kind": "tools", "input_tokens": 1100, "tools_called": ("search", "search")}
    path = written(alternating(80, lambda _: (lean, None), lambda _: (heavy, None)))
    cost = {name: own["difference"]["value"] for name, own in summary(path, price="2,8")["cost"].items()}
    assert cost == pytest.approx(
        {"tool_calls": -2, "calls": 1, "tokens": -1000, "seconds": 0, "money": -0.002}
    )
    assert "saves tool calls, tokens, money; and it adds model calls." in text(path, price="2,8")
    assert summary(path)["cost"]["money"]["guarded"]["value"] is None


def test_unknown_usage_is_not_zero_and_is_no_saving():
    unknown = {"input_tokens": None, "output_tokens": None}
    big = {"input_tokens": 5000}
    path = written(
        alternating(
            80, lambda at: (unknown if at % 2 else {}, None), lambda at: (big if at % 2 else {}, None)
        )
    )
    tokens = summary(path, price="1,1")["cost"]["tokens"]
    assert tokens["guarded"]["value"] == 110 and tokens["difference"]["value"] is None
    assert "saves" not in text(path) and "usage is missing" in text(path)


def test_drift_is_found_but_late_rewards_are_none():
    """Of the latest decisions, only the successes have been reported so far."""
    rows = [
        (entry(proposed="infra" if at >= 300 else "billing"), at % 2 or (0 if at < 300 else None))
        for at in range(400)
    ]
    assert summary(path := written(rows))["drift"] == ["proposed"]
    assert "The reward is not judged" in text(path)


@pytest.mark.slow
@pytest.mark.parametrize("length", [1, 10])
def test_steady_traffic_seldom_alarms(length):
    rng, alarms = np.random.default_rng(length), np.zeros(3)
    for _ in range(80):
        compared = sides(window := simulated(rng, 1500, length=length, fed=0.7))
        alarms += (
            trial(window, compared).verdict != "inconclusive",
            bool(spending(window, compared, (1, 2)).sure),
            any(shift.flagged for shift in drift(window).shifts),
        )
    assert alarms.max() <= 8


@pytest.mark.parametrize("shares", [(0.0, 0.3), (0.1, 0.15), (0.5, 0.1), (0.3, 0.0)])
def test_a_change_of_share_along_with_the_reward_is_no_effect(shares):
    rng, steps = (
        np.random.default_rng(0),
        {"share": np.repeat(shares, 1000), "base": np.repeat([0.2, 0.7], 1000)},
    )
    found = [trial(window := simulated(rng, 2000, **steps), sides(window)) for _ in range(40)]
    assert sum(one.verdict != "inconclusive" for one in found) <= 5
    assert np.median([one.reward.difference.n for one in found]) > 950


def test_an_outage_and_rewards_that_taught_nothing_are_shown_and_dilute_no_rate():
    later = entry(after_call=True, proposed=None, sent=None), 1.0
    path = written([(entry(chooser="explore"), None), later, (entry(outcome="error", sent=None), None)])
    assert summary(path)["overrides"]["guarded"]["value"] == 1
    assert "1 of 3 requests ended in an error" in text(path) and "1 rewards taught nothing" in text(path)
