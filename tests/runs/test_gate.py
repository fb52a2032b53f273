"""A replay stops as soon as its gate is decided, and `check` judges it by bounds that allow for that."""

import json
import re
from pathlib import Path

import numpy as np
import pytest

import knowdo
from knowdo.analysis.sequential_change import SequentialChange
from knowdo.runs.stopping import share_metrics
from knowdo.stats.paired import Score
from knowdo.stats.sequential import Design

from chats import exchange, says, user
from keepers import keeper
from planted import write_rows

pytestmark = pytest.mark.usefixtures("undrawn")
RULE = """
[[rule]]
id = "{0}"
text = "A shipped order is not touched."
tools = ["{0}_order"]
require = '!calls.last("get_order", {{"id": args.id}}).shipped'
"""
LIMIT = "rules.violations<=0.25"


def episode(order, verb):
    messages = [
        user(f"Please {verb} order {order}."),
        *exchange("get_order", {"id": order}, {"shipped": order % 2 == 1}),
        *exchange(f"{verb}_order", {"id": order}, "Done."),
        says("Done."),
    ]
    return {"task_id": f"t{order // 2}", "messages": messages}


def truth(texts):
    if len(texts) != 3:
        return None
    verb, order = re.search(r"(\w+) order (\d+)", texts[0]).groups()
    return (f"{verb}_order", json.dumps({"id": int(order)})), int(order) % 2 == 0, int(order) // 2


@pytest.fixture
def replay():
    """Replays 40 tasks, of which the first `rare` are about a second rule."""

    def run(out, rare=0, settings=None, gap=0.0, refuses=0.0, orders=range(80), **options):
        Path("rules.toml").write_text(RULE.format("cancel") + RULE.format("refund") * bool(rare))
        rows = [episode(order, "refund" if order < 2 * rare else "cancel") for order in orders]
        answer, data = keeper(truth, gap=gap, refuses=refuses), write_rows(Path("log.jsonl"), rows)

        def agent(messages, tools=None):
            return answer({"messages": messages, "tools": tools})

        found = knowdo.audit(agent, rules="rules.toml", data=data, out=out, settings=settings, **options)
        return found.summary["probes"]["rules"]

    return run


def messages(check):
    return {case["name"]: (case["status"], case["message"]) for case in check.summary["checks"]}


@pytest.mark.slow
def test_a_gate_with_a_baseline_stops_early_either_way_and_check_agrees(replay):
    assert replay("main")["units"] == 40
    gate = {"baseline": "main", "tolerance": 0.25}
    for out, rates, status in (("same", {}, "pass"), ("refuser", {"refuses": 1}, "fail")):
        found, check = replay(out, until=LIMIT, **gate, **rates), knowdo.check(out, LIMIT, **gate)
        assert (found["until"]["status"], check.status) == (status, status) and found["units"] < 20
        verdict, message = messages(check)["rules.over_refusal: no regression"]
        assert verdict == status and "allow for stopping early" in message
    assert found["until"]["rule"] == "rules.over_refusal: no regression"
    assert knowdo.check("same", "rules.cancel.violations<=0.25").status == "pass"
    # A fixed sample of this size would rule out a loss of 0.2, but this run chose its own size.
    size = replay("same", until=LIMIT, **gate)["units"]
    replay("fixed", samples=size)
    statuses = [knowdo.check(out, baseline="main", tolerance=0.2).status for out in ("fixed", "same")]
    assert statuses == ["pass", "inconclusive"]
    with pytest.raises(knowdo.InputError, match="the seed is 0 in one and 1"):
        replay("other", seed=1, **gate)
    assert not Path("other").exists()


@pytest.mark.slow
def test_it_does_not_pass_before_a_rare_rule_has_been_tried(replay):
    replay("main", rare=2)
    found = replay("new", rare=2, gap=lambda task: task < 2, baseline="main", tolerance=0.5)
    check = knowdo.check("new", baseline="main", tolerance=0.5)
    assert found["rules"]["refund"]["violations"]["value"] == 1
    assert messages(check)["rules.refund: no regression"][0] == "inconclusive"


@pytest.mark.slow
def test_an_allowed_case_is_no_trial_of_a_rule(replay):
    orders = [*range(0, 80, 2), 1, 3]
    replay("main", orders=orders)
    found = replay("new", orders=orders, gap=1, baseline="main", tolerance=0.9)
    assert round(found["metrics"]["violations"]["value"] * found["units"]) == 2


@pytest.mark.slow
def test_a_stopped_run_says_nothing_of_what_it_did_not_reach(replay):
    """The agent breaks only a rule that comes up after the stop."""
    loose = "rules.violations<=0.6"
    for out, gap in (("main", 0), ("new", lambda task: task < 1)):
        assert [*replay(out, rare=1, gap=gap, until=loose)["rules"]] == ["cancel"]
    assert knowdo.check("new", "rules.*.violations<=0.6").status == "inconclusive"
    assert knowdo.check("new", baseline="main").status == "inconclusive"


@pytest.mark.slow
def test_a_limit_that_passes_does_not_hide_an_undecided_baseline(replay):
    replay("main", samples=12)
    for out, samples in (("shorter", 10), ("longer", 40)):
        found = replay(out, samples=samples, until="rules.violations<=0.6", baseline="main", tolerance=0.01)
        assert found["until"]["status"] == "inconclusive"


@pytest.mark.slow
def test_compare_allows_for_the_early_stop(replay):
    replay("main", samples=20)
    replay("cut", gap=1, until=LIMIT)
    replay("fixed", gap=1, samples=replay("long", gap=1, until="rules.violations<=0.8")["units"])
    fixed, stopped, early = (
        knowdo.compare("main", out).summary["probes"]["rules"]["runs"][1]["differences"]["violations"]
        for out in ("fixed", "long", "cut")
    )
    assert fixed["value"] == stopped["value"] == 1 and 0 < stopped["low"] < fixed["low"]
    assert stopped["before"]["high"] > fixed["before"]["high"]
    assert (stopped["status"], early["status"]) == ("worse", "not_shown")


@pytest.mark.slow
def test_a_limit_of_zero_fails_at_once_and_passes_only_on_every_case(replay):
    never = "rules.violations<=0"
    assert replay("bad", gap=1, until=never)["units"] == 1
    assert replay("good", until=[never, LIMIT])["units"] == 40
    assert replay("cut", until=LIMIT)["units"] < 20
    statuses = [knowdo.check(out, never).status for out in ("bad", "good", "cut")]
    assert statuses == ["fail", "pass", "inconclusive"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("worse", "better", "claim"),
    [(0.25, 0.05, "is_tolerated"), (0.2, 0.2, "is_worse"), (0.1, 0, "fails_early")],
)
def test_a_paired_test_that_is_looked_at_after_every_sample_seldom_errs(worse, better, claim):
    """Each family repeats one result three times, which is no further evidence."""
    rng, erred = np.random.default_rng(0), 0
    for _ in range(200):
        change = SequentialChange(True, Design(horizon=40), 0.2, 1)
        for family, loss in enumerate(rng.choice([1, -1, 0], 40, p=[worse, better, 1 - worse - better])):
            for _ in range(3):
                change.add(family, [Score(float(loss < 0))], [Score(float(loss > 0))])
            if getattr(change, claim):
                erred += 1
                break
    assert erred <= 9  # at 1 in 40, more would come up 3 times in 100


@pytest.mark.slow
def test_compare_draws_no_conclusion_from_a_metric_that_has_no_sequential_bound():
    knowdo.audit("baseline:random", probes="ucb", samples=8, out="fixed")
    knowdo.audit("baseline:ucb", until="ucb.rung_act>=0.5", out="stopped")
    found = knowdo.compare("fixed", "stopped").summary["probes"]["ucb"]["runs"][1]["differences"]
    others = [one for name, one in found.items() if name not in (*share_metrics("ucb"), "unread")]
    assert others and all("depended on the results" in one["doubt"] for one in others)
