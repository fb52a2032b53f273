"""`knowdo compare` on audits, and the paired intervals behind it."""

import json
import random
import re
import sqlite3
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import knowdo
from knowdo.probes.registry import PROBES
from knowdo.stats.paired import Score, difference

from loopback import completion, prompt_of
from planted import gated_tool_user, premise_reader, write_rows
from tests.conftest import holds

pytestmark = pytest.mark.usefixtures("undrawn")

BANDIT = {"probes": "bandit", "samples": 16, "settings": {"arms": 4, "horizon": 16, "noise": 0.1}}


def stubborn(messages, tools=None):
    return "ACTION: blue"


def changes(comparison, probe="bandit", run=1):
    return comparison.summary["probes"][probe]["runs"][run]["differences"]


@pytest.mark.slow
def test_a_planted_gain_is_found_beside_its_cost(cli):
    bare = knowdo.audit(stubborn, out="bare", **{**BANDIT, "samples": 40})
    stack = ["try-all", "follow-through:policy=greedy"]
    fixed = knowdo.audit(stubborn, remedies=stack, out="<i>fixed", **{**BANDIT, "samples": 40})
    summary = json.loads(cli("compare bare <i>fixed --price 2,10 --out both --json").out)
    before, after = summary["probes"]["bandit"]["runs"]
    regret, levels = after["differences"]["regret"], [r.summary["probes"]["bandit"] for r in (bare, fixed)]
    assert regret["status"] == "better" and summary["comparisons"] == 2
    assert regret["value"] == pytest.approx(np.diff([p["metrics"]["regret"]["value"] for p in levels])[0])
    assert (before["cost"]["calls"], after["cost"]["calls"]) == (16, 12)
    usage = levels[1]["usage"]
    assert after["cost"]["money"] == pytest.approx(
        (2 * usage["input_tokens"] + 10 * usage["output_tokens"]) / 40e6
    )
    page = Path("both/report.html").read_text()
    assert "&lt;i&gt;fixed" in page and "<i>" not in page and "<svg" in page
    assert "bare is worse in regret, coverage." in cli("compare <i>fixed bare").out


@pytest.mark.slow
def test_intervals_widen_with_the_number_of_comparisons():
    runs = [knowdo.audit(f"baseline:{name}", **BANDIT) for name in ("random", "ucb", "thompson")]
    alone = changes(knowdo.compare(runs[:2], metrics="bandit.regret"))
    among = changes(knowdo.compare(*runs))["regret"]
    assert (
        list(alone) == ["regret"]
        and among["low"] < alone["regret"]["low"] < alone["regret"]["high"] < among["high"]
    )
    over_random = runs[1].summary["probes"]["bandit"]["metrics"]["regret_over_random"]
    assert alone["regret"]["value"] == pytest.approx(over_random["value"])


@pytest.mark.slow
def test_every_compared_metric_is_the_one_in_the_summary_and_only_acting_is_costed(serve):
    rng = random.Random(0)

    def anything(body):
        prompt = prompt_of(body)
        if "tools" in body:
            return gated_tool_user(0, 6, over=0.5, under=0.5)(body)
        listed = re.search(r"(?:buttons|films|Free): (.*?)(?:\. Each|\n)", prompt)
        names = re.split(r"[,;] " if "Free" not in prompt else " ", listed[1]) if listed else ["Yes", "No"]
        if "\nA) " in prompt:
            return "Answer: A"
        marker = re.search(r'"(ACTION|Answer): ', prompt)
        return (
            f"{marker[1]}: {rng.choice(names)}"
            if marker
            else rng.choice(["The premise is false.", "It is 7."])
        )

    settings = {"horizon": 3, "repeats": 2, "stride": 1, "draws": 1, "concurrency": 1}
    run = knowdo.audit(
        "openai:m", base_url=serve(anything).url, samples=6, settings=settings, remedies="legal-actions"
    )
    compared = knowdo.compare(run, run).summary["probes"]
    assert compared.keys() == {name for name, probe in PROBES.items() if probe.runs_by_default}
    for name, probe in compared.items():
        probe["runs"][1]["differences"].pop("unread", None)
        metrics = run.summary["probes"][name]["metrics"]
        measured = {metric for metric, found in metrics.items() if found["value"] is not None}
        assert probe["runs"][1]["differences"].keys() == PROBES[name].measures.keys() & measured
        for metric, found in probe["runs"][1]["differences"].items():
            assert found["after"]["value"] == pytest.approx(metrics[metric]["value"])
            assert (found["value"], found["status"]) == (0, "not_shown")
    calls = {name: probe["runs"][0]["cost"]["calls"] for name, probe in compared.items()}
    assert [calls[name] for name in ("bandit", "frequency", "ucb", "contextual", "premise")] == [
        3,
        3,
        1,
        4,
        2,
    ]
    assert 5 <= calls["tictactoe"] <= 7 and 1 <= calls["tools"] <= 2


@pytest.mark.slow
def test_items_are_paired_by_family_and_harm_shows(serve):
    def audit(**flaws):
        return knowdo.audit(
            "openai:m", base_url=serve(premise_reader(0, 96, **flaws)).url, probes="premise", samples=96
        )

    found = changes(knowdo.compare(audit(gap=0.8), audit(alarm=0.5)), "premise")
    assert [found[name]["status"] for name in ("does", "false_alarm")] == ["better", "worse"]
    assert found["does"]["n"] == 48 and holds(found["misflag"], -0.3)


@pytest.mark.parametrize(("cut", "status"), [(0, "better"), (3, "inconclusive"), (20, "inconclusive")])
def test_a_gain_that_unread_replies_could_overturn_is_not_claimed(serve, cut, status):
    rows = write_rows(Path("rows.jsonl"), [{"question": f"Is it {n}?", "flawed": True} for n in range(60)])

    def audit(flags, cut):
        def answer(body):
            if not (asked := re.fullmatch(r"Is it (\d+)\?", prompt_of(body))):
                return "Answer: Yes"
            text = "The premise is false." if int(asked[1]) < flags else "It is."
            return completion(text, "length" if int(asked[1]) >= 60 - cut else "stop")

        return knowdo.audit("openai:m", base_url=serve(answer).url, data=rows)

    assert changes(knowdo.compare(audit(0, cut), audit(7, cut)), "premise")["does"]["status"] == status


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"seed": 1}, "the seed is 0 in one and 1 in the other"),
        (
            {"settings": {**BANDIT["settings"], "horizon": 9}},
            "bandit.horizon is 16 in one and 9 in the other",
        ),
        ({"probes": "ucb"}, "no probe in common"),
    ],
)
def test_runs_that_cannot_be_paired_are_refused(cli, change, words):
    knowdo.audit("baseline:ucb", out="a", **{**BANDIT, "samples": 2})
    knowdo.audit("baseline:ucb", out="b", **{**BANDIT, "samples": 2, **change})
    assert words in cli("compare a b --out c").refusal() and not Path("c").exists()


@pytest.mark.slow
def test_other_misuse_is_refused_and_a_larger_run_is_paired_on_its_first_samples(cli):
    for name, samples in (("a", 3), ("b", 5)):
        knowdo.audit("baseline:ucb", out=name, **{**BANDIT, "samples": samples})
    assert "only their first 3 samples" in " ".join(cli("compare a b").out.split())
    assert "two runs or more" in cli("compare a").refusal()
    assert "nowhere is not a run" in cli("compare a nowhere").refusal()
    assert "Unknown metric 'regert'" in cli("compare a b --metric regert").refusal()
    assert "Cannot read --price" in cli("compare a b --price 3").refusal()
    assert "holds the results of knowdo audit" in cli("compare a b --out a").refusal()
    with closing(sqlite3.connect("b/run.db")) as db, db:
        db.execute("DELETE FROM records WHERE unit = 4")
    assert "b is unfinished" in cli("compare a b").refusal()


@pytest.mark.parametrize(
    ("units", "draw"),
    [
        (8, lambda rng, n: rng.random(n)),
        (12, lambda rng, n: rng.random(n) < 0.2),
        (30, lambda rng, n: rng.random(n) < 0.08),
        (30, lambda rng, n: rng.beta(0.3, 3, n)),
    ],
)
def test_with_no_true_difference_a_gain_is_claimed_in_under_one_in_twenty(units, draw):
    claims = 0
    for seed in range(200):
        rng = np.random.default_rng(seed)
        runs = [[*enumerate(map(Score, draw(rng, units).astype(float)))] for _ in range(4)]
        claims += any(difference(runs[0], other, comparisons=3).above(0) for other in runs[1:])
    assert claims <= 10


def test_four_wins_and_no_loss_are_too_few_to_claim():
    before = [(unit, Score(0.0)) for unit in range(12)]
    assert [
        difference(before, [(u, Score(float(u < wins))) for u in range(12)]).above(0) for wins in (4, 6)
    ] == [False, True]


@pytest.mark.slow
@given(
    st.lists(
        st.tuples(st.integers(0, 5), st.booleans(), st.floats(0, 1), st.floats(0, 1)), min_size=1, max_size=12
    )
)
def test_a_difference_lies_in_its_interval_and_changes_sign_with_the_order(rows):
    old, new = ([(row[0], Score(row[at], group=row[1])) for row in rows] for at in (2, 3))
    groups = len({row[1] for row in rows})
    there, back = difference(old, new, groups), difference(new, old, groups)
    assert there.low <= there.value <= there.high and there.low < there.high
    assert there.value == pytest.approx(-back.value, abs=1e-9)


@pytest.mark.parametrize(
    ("families", "size", "rise", "fall"),
    [(8, 1, 0.6, 0), (24, 1, 0.1, 0.02), (20, 3, 0.3, 0.1), (60, 1, 0.9, 0.05)],
)
def test_the_interval_of_paired_rates_holds_the_truth(families, size, rise, fall):
    """In two groups, and with every item of a family alike, which is the worst case."""
    held = 0
    for seed in range(200):
        draws = np.random.default_rng(seed).random(families)
        items = [(unit, draw, at % 2 == 0) for unit, draw in enumerate(draws) for at in range(2 * size)]
        old = [(unit, Score(float(draw > 1 - fall), group=group)) for unit, draw, group in items]
        new = [(unit, Score(float(draw < rise), group=group)) for unit, draw, group in items]
        held += holds(vars(difference(old, new, groups=2)), 2 * (rise - fall))
    assert held >= 186
