"""`--until` stops a probe once its rule is decided, with bounds that allow for that."""

import json
import sqlite3
import threading
import time
from collections import Counter
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest

import knowdo
from knowdo.stats.sequential import Design

from loopback import completion, prompt_of
from planted import calling, write_rows
from tests.conftest import stored

pytestmark = pytest.mark.usefixtures("undrawn")
RULE = "tools.overcall<=0.1"


def agent(over=lambda number: False, cut=lambda number: False):
    def answer(body):
        if "tools" not in body:
            return "Answer: No"
        number = int(prompt_of(body).split()[1])
        if over(number):
            return calling(("search", "{}"))
        return completion("It is so.", "length" if cut(number) else "stop")

    return answer


@pytest.fixture
def audited(serve):
    def run(answer, rows=300, family=lambda number: "", url=None, **options):
        data = [{"question": f"Task {n}", "needs_tool": 0, "family": family(n)} for n in range(rows)]
        path, options = write_rows(Path("rows.jsonl"), data), {"until": RULE, **options}
        return knowdo.audit("openai:m", base_url=url or serve(answer).url, data=path, **options)

    return run


def tools(run):
    return run.summary["probes"]["tools"]


@pytest.mark.slow
def test_a_clear_case_stops_early_and_check_agrees(audited):
    good, bad = audited(agent()), audited(agent(over=lambda n: n % 2))
    # With no event the fortune is the mean of (1 + c/9)^n over stakes c, which reaches 40 at this n.
    stakes = Design(horizon=300).test(0.9).stakes
    needed = next(n for n in range(1, 99) if np.mean((1 + stakes / 9) ** n) >= 40)
    assert (tools(good)["until"]["status"], tools(good)["units"]) == ("pass", needed)
    assert tools(good)["until"]["high"] < 0.1 and good.summary["complete"]
    assert tools(bad)["until"]["status"] == "fail" and tools(bad)["until"]["low"] > 0.1
    assert tools(bad)["units"] < 30 and len(stored(good.path, "record", "records")) <= needed + 16
    assert [knowdo.check(run, RULE).status for run in (good, bad)] == ["pass", "fail"]
    assert "Pass</span>tools.overcall&lt;=0.1" in (good.path / "report.html").read_text()


@pytest.mark.slow
def test_check_does_not_read_an_ordinary_interval_from_such_a_run(audited):
    run = audited(agent())
    assert tools(run)["metrics"]["overcall"]["high"] < 0.09
    assert knowdo.check(run, "tools.overcall<=0.09").status == "inconclusive"
    [case] = knowdo.check(run, "tools.wasted_calls<=5").summary["checks"]
    assert case["status"] == "inconclusive" and "made with --until" in case["message"]


@pytest.mark.slow
def test_slow_wrong_answers_are_waited_for(audited):
    def wrong(number):
        time.sleep(0.2 * (number % 4 == 0))
        return number % 4 == 0

    crowded = tools(audited(agent(over=wrong), settings={"concurrency": 64}))
    alone = tools(audited(agent(over=lambda n: n % 4 == 0), settings={"concurrency": 1}))
    assert crowded["until"]["status"] == "fail"
    assert {**crowded, "usage": None} == {**alone, "usage": None}


@pytest.mark.slow
def test_one_stuck_sample_does_not_let_the_others_run_on(audited):
    first, seen, behind = threading.Lock(), [], []

    def stuck(number):
        seen.append(number)
        if len(seen) > 3 and first.acquire(blocking=False):  # the preflight makes the first three calls
            time.sleep(2)
            behind.append(len(seen))

    audited(agent(over=stuck), settings={"concurrency": 4})
    assert 4 < behind[0] <= 16


@pytest.mark.slow
def test_unread_replies_cannot_bring_a_pass(audited):
    found = tools(audited(agent(cut=lambda n: n % 6 == 0), rows=120))["until"]
    assert (found["status"], found["value"]) == ("inconclusive", 0) and found["high"] > 0.15


@pytest.mark.slow
def test_a_family_counts_once_and_the_run_ends_with_the_last(audited):
    found = tools(audited(agent(), family=lambda n: f"f{n % 10}"))
    assert (found["until"]["status"], found["until"]["n"]) == ("inconclusive", 10) and found["units"] < 100


@pytest.mark.slow
@pytest.mark.parametrize("large_are_bad", [True, False])
def test_families_of_unlike_sizes_bring_no_verdict_against_the_reported_rate(audited, large_are_bad):
    over = (lambda n: n < 60) if large_are_bad else (lambda n: n >= 185)
    family = (
        (lambda n: "big" if n < 60 else "") if large_are_bad else (lambda n: f"f{n % 3}" if n < 185 else "")
    )
    found = tools(audited(agent(over=over), rows=200, family=family))
    assert found["until"]["status"] != ("pass" if large_are_bad else "fail")
    assert found["until"]["value"] == found["metrics"]["overcall"]["value"]


@pytest.mark.slow
def test_it_resumes_to_the_same_end_and_then_calls_nothing(audited, serve):
    server = serve(agent(over=lambda n: n % 50 == 0))
    with pytest.raises(knowdo.Stopped):
        audited(None, url=server.url, out="run", max_calls=60)
    assert knowdo.check("run", RULE).status == "inconclusive"
    resumed, whole = (tools(audited(None, url=server.url, out=out)) for out in ("run", "whole"))
    assert resumed["until"] == whole["until"] and whole["until"]["status"] == "pass"
    again = audited(None, url=server.url, out="run", max_calls=0, until="tools.overcall < 10%")
    assert tools(again) == resumed
    with pytest.raises(knowdo.InputError, match="until was"):
        audited(None, url=server.url, out="run", until="tools.overcall<=0.2")


def test_the_command_runs_the_rules_probe(cli):
    done = cli("audit baseline:ucb --until ucb.rung_act>=0.8 --json")
    [(name, found)] = json.loads(done.out)["probes"].items()
    assert (done.status, name, found["until"]["status"]) == (0, "ucb", "pass")
    assert "ucb.rung_act>=0.8: fail" in cli("audit baseline:random --until ucb.rung_act>=0.8").out


@pytest.mark.parametrize(
    ("line", "said"),
    [
        ("--until soon", "Cannot read --until"),
        ("--until bandit.regret<=10", "sample by sample: coverage"),
        ("--until bandit.coverage>=80", "is a share"),
        ("--until bandit.coverage>=1", "No sample can prove"),
        ("--until bandit.coverage>=0.5 --probe ucb", "Add --probe bandit"),
        ("--until bandit.coverage>=0.5 --sweep arms=2,3", "Drop one"),
        ("--until bandit.coverage>=0.5 --until ucb.rung_act>=0.9 --probe ucb,bandit", "only one probe"),
        ("--probe ucb --tolerance 0.2", "no effect without --baseline"),
        ("--probe ucb --baseline same --out same", "the same run"),
    ],
)
def test_a_rule_that_cannot_be_followed_is_refused(cli, line, said):
    assert said in cli(f"audit baseline:ucb {line}").refusal()


def test_a_baseline_cannot_stop_an_audit_whose_metric_is_no_rate(cli):
    assert cli("audit baseline:ucb --probe bandit --samples 2 --out base").status == 0
    assert "regret needs a fixed number" in cli("audit baseline:ucb --probe bandit --baseline base").refusal()


def test_a_run_of_the_last_release_resumes_with_the_bounds_that_it_began_with():
    options = {"until": "ucb.rung_act>=0.9", "out": "run"}
    knowdo.audit("baseline:ucb", samples=5, **options)
    with closing(sqlite3.connect("run/run.db")) as db, db:
        db.execute("UPDATE meta SET value = json_remove(value, '$.sequential') WHERE name = 'plan'")
    assert knowdo.audit("baseline:ucb", **options).summary["probes"]["ucb"]["units"] == 43


@pytest.mark.parametrize(("level", "horizon"), [(0.1, 400), (0.5, None), (0.9, 400), (0.9, 60)])
def test_at_the_limit_it_errs_in_at_most_one_run_in_forty(level, horizon):
    """Exactly: the chance of each count of hits is carried forward until it crosses."""
    alive, erred, test = np.ones(1), 0.0, Design(horizon=horizon).test(level)
    for n in range(1, 401):
        alive = np.convolve(alive, [1 - level, level])
        while test.shows_above(+Counter({1.0: len(alive) - 1, 0.0: n - len(alive) + 1}), level):
            alive, erred = alive[:-1], erred + alive[-1]
    assert 0.01 < erred <= 0.025


def test_the_bound_is_the_highest_level_that_is_shown():
    rng, test = np.random.default_rng(0), Design(horizon=300).test(0.3)
    for size in (1, 5, 40, 300):
        values = Counter(rng.choice([0, 0.25, 1], size).tolist()) + Counter([0.5])
        bound = test.lower_bound(values)
        assert test.shows_above(values, bound - 1e-6) and not test.shows_above(values, bound + 1e-6)
        assert bound < np.mean([*values.elements()])
