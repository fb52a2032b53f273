"""Scans of decision tables."""

import gzip
import json
from datetime import datetime, timedelta
from pathlib import Path

import numpy as np
import openpyxl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import knowdo
from knowdo.stats.intervals import clustered_ratio, independent_difference, proportion
from knowdo.stats.offpolicy import evaluate

import choosers
from choosers import played, table
from tests.conftest import holds, value

pytestmark = pytest.mark.usefixtures("undrawn")


def scanned(*logs, **options):
    return knowdo.scan(*logs, out="run", **options).summary["probes"]["scan"]


def kinds(found):
    return {one["kind"]: one["count"] for one in found["findings"]}


def said(found):
    return " ".join(found["verdict"]["details"])


def rows_of(*runs):
    """Each run is an action, how often, and its rewards in turn."""
    return [{"action": a, "reward": paid[n % len(paid)]} for a, count, paid in runs for n in range(count)]


def test_a_greedy_agent_is_found_in_every_episode():
    found = scanned(table(played(choosers.greedy)))
    assert found["counts"] == {"episodes": 20, "decisions": 1000, "tool_calls": 0, "skipped": 0}
    assert (
        value(found, "coverage") == 0.2 and value(found, "locked") == 1 and kinds(found)["never_tried"] == 20
    )
    assert value(found, "greedy_fraction") == pytest.approx(48 / 49)
    assert "cannot tell what an untried option" in found["findings"][0]["examples"][0]["detail"]


@pytest.mark.parametrize("agent", [choosers.ucb, choosers.thompson, choosers.at_random])
@pytest.mark.parametrize("binary", [False, True])
def test_an_agent_that_explores_gets_no_finding(agent, binary):
    assert scanned(table(played(agent, binary=binary)))["verdict"]["status"] == "clear"


@pytest.mark.parametrize(
    ("runs", "expected"),
    [
        ([("b", 1, [0]), ("a", 200, [0, 1, 0])], {"dropped": 1}),
        ([("b", 60, [0]), ("a", 200, [0, 1, 0])], {}),
        ([("b", 40, [1, 1, 1, 0]), ("a", 200, [0, 1, 0, 0])], {"worse_favourite": 1}),
        ([("b", 1, [0]), ("a", 200, [1])], {}),
        ([("b", 2, [""]), ("a", 200, [""])], {"dropped": 1}),
    ],
)
def test_an_option_is_dropped_too_early_only_if_its_trials_leave_it_open(runs, expected):
    found = scanned(table(rows_of(*runs)))
    assert kinds(found) == expected and value(found, "coverage") is None


def test_lock_in_is_given_no_cost_by_the_rewards_that_define_it():
    found = scanned(table(played(choosers.greedy, 40, binary=True)))
    assert "dropped" in kinds(found) and not any(one["lost"] for one in found["findings"])


def test_a_router_that_always_wins_is_not_locked_in():
    assert not kinds(scanned(table([{"context": n % 4, "action": n % 4, "reward": 1} for n in range(200)])))


def test_rows_without_an_episode_are_not_pooled_into_one():
    rows = [
        row | {"episode": "" if n % 10 == 0 else row["episode"]}
        for n, row in enumerate(played(choosers.ucb, 4))
    ]
    assert scanned(table(rows))["counts"] == {"episodes": 4, "decisions": 180, "tool_calls": 0, "skipped": 20}


def test_options_that_never_occur_must_be_named():
    log = table(rows_of(("a", 100, [0, 1])))
    blind = scanned(log)
    assert blind["verdict"]["status"] == "inconclusive" and "Only one option occurs" in said(blind)
    told = scanned(log, options="A,b,c,d")
    assert value(told, "coverage") == 0.25 and "3 of 4 options: b, c, d" in str(told["findings"])


def test_lock_in_is_found_within_a_context_and_only_among_what_was_on_offer():
    rows = [
        {"context": "eu" if n % 2 else "us", "action": "a" if n % 2 else "ab"[n // 2 % 2]} for n in range(200)
    ]
    (example,) = scanned(table(rows))["findings"][0]["examples"]
    assert example["detail"].startswith("In context eu") and example["place"] == "line 3"
    assert not kinds(
        scanned(table([row | {"options": "a" if row["context"] == "eu" else "a|b"} for row in rows]))
    )


@pytest.mark.slow
@settings(max_examples=25)
@given(
    st.lists(st.tuples(st.sampled_from("abc"), st.sampled_from([0, 0.5, 1, None])), min_size=1, max_size=30)
)
def test_greedy_and_frequent_choices_are_counted_as_defined(steps):
    informed, torn = [], []
    for at, (action, _) in enumerate(steps):
        counts = {a: [r for b, r in steps[:at] if b == a] for a in {a for a, _ in steps[:at]}}
        means = {a: np.mean(paid) for a, own in counts.items() if (paid := [r for r in own if r is not None])}
        best = {a for a in means if means[a] >= max(means.values()) - 1e-9}
        most = {a for a in counts if len(counts[a]) == max(map(len, counts.values()))}
        informed += [action in best] if means else []
        torn += [(action in most, action in best)] if most & means.keys() and not most & best else []
    found = scanned(table([{"action": action, "reward": reward} for action, reward in steps]))
    expected = [
        np.mean(marks) if marks else None for marks in (informed, *([t[i] for t in torn] for i in (0, 1)))
    ]
    assert [value(found, name) for name in ("greedy_fraction", "frequent", "greedy")] == pytest.approx(
        expected
    )


def test_a_rationale_is_held_against_its_choice():
    steps = [
        ("red", "I will try an untried option."),
        ("red", "I should try an untried option."),
        ("blue", "Red paid little. I should try blue."),
        ("red", "Blue looks good, so I'll go with blue."),
        ("red", "I should not try blue."),
        ("red", "I should try an untried option."),
        ("red", ""),
    ]
    found = scanned(table([{"action": action, "rationale": text} for action, text in steps]))
    assert found["denominators"]["said_did"] == 4 and value(found, "said_did") == 0.5
    assert [one["place"] for one in found["findings"][0]["examples"]] == ["line 3", "line 5"]


def skewed(chances, size=6000, means=(0.2, 0.5, 0.8)):
    rng = np.random.default_rng(0)
    actions = rng.choice(3, size, p=chances)
    return [
        {"action": "abc"[a], "reward": int(rng.random() < means[a]), "propensity": chances[a]}
        for a in actions
    ]


def test_other_policies_are_estimated_from_propensities():
    found = scanned(table(skewed((0.8, 0.15, 0.05))))
    for way in ("ips", "snips", "dr"):
        assert holds(found["metrics"][f"random_{way}"], 0.5) and holds(found["metrics"][f"best_{way}"], 0.8)
    assert (
        holds(found["metrics"]["random_gain"], 0.5 - 0.275)
        and found["findings"][0]["kind"] == "better_policy"
    )
    assert found["policies"]["random"]["effective_size"] == pytest.approx(
        6000 * 9 / (1.25 + 20 / 3 + 20), rel=0.1
    )


@pytest.mark.parametrize(("propensity", "words"), [(1, "never makes most"), (0.01, "do not fit")])
def test_propensities_that_cannot_carry_an_estimate_give_none(propensity, words):
    found = scanned(table([row | {"propensity": propensity} for row in skewed((0.4, 0.3, 0.3), 600)]))
    assert value(found, "random_snips") is None and words in said(found)


def test_rewards_that_go_missing_for_one_option_give_no_estimate():
    rows = skewed((0.4, 0.3, 0.3), 900)
    lost = rows[0]["action"]
    found = scanned(
        table(
            [row | {"reward": ""} if row["action"] == lost and at % 3 else row for at, row in enumerate(rows)]
        )
    )
    assert value(found, "random_snips") is None and "more often for some options" in str(found)


@pytest.mark.slow
def test_the_random_policy_follows_each_rows_own_offer():
    rng, rows = np.random.default_rng(0), []
    for _ in range(3000):
        offer = ["best", *(f"o{n}" for n in rng.choice(60, 3, replace=False))]
        action = rng.choice(offer)
        rows.append(
            {
                "action": action,
                "reward": int(action == "best"),
                "propensity": 0.25,
                "options": "|".join(offer),
            }
        )
    found = scanned(table(rows))
    assert (
        value(found, "random_snips") == pytest.approx(value(found, "reward"))
        and value(found, "best_snips") == 1
    )


def test_choices_that_are_never_made_widen_every_estimate():
    rng = np.random.default_rng(0)
    rows = [{"context": n % 2, "reward": int(rng.random() < 0.8), "propensity": 0.5} for n in range(4000)]
    found = scanned(table([row | {"action": rng.integers(2) + row["context"]} for row in rows]))
    assert all(holds(found["metrics"][f"random_{way}"], 0.8) for way in ("ips", "snips", "dr"))


def test_one_history_is_one_unit_however_long():
    found = scanned(table(rows_of(("a", 2000, [0, 1]))), options="a,b")
    assert (found["metrics"]["locked"]["n"], found["metrics"]["reward"]["n"]) == (1, 200)


def test_a_rare_rate_over_many_units_is_clopper_pearsons():
    rows = [{"episode": n, "action": "ab"[n % 2], "reward": int(n == 7)} for n in range(3000)]
    assert scanned(table(rows))["metrics"]["reward"]["high"] == pytest.approx(proportion(1, 3000).high)


def test_an_outlier_does_not_stretch_the_tolerance():
    knowdo.scan(table(rows_of(("a", 3000, [19, 21]), ("a", 1, [1000]))), out="old")
    knowdo.scan(table(rows_of(("a", 3000, [0, 2]))), out="new")
    assert knowdo.check("new", baseline="old").status == "fail"


@pytest.mark.parametrize("rate", [0.005, 0.5])
def test_off_policy_intervals_hold_under_heavy_weights(rate):
    rng, held = np.random.default_rng(0), []
    for _ in range(600):
        log, truth = choosers.heavy_log(rng, rate, size=5000)
        found = evaluate(log, (0, 1))
        held.append([one.low <= truth <= one.high for one in (found.ips, found.snips, found.dr)])
    assert np.mean(held, axis=0).min() >= 0.92


def test_clustered_rates_and_their_differences_hold():
    rng = np.random.default_rng(0)

    def rate(prone):
        calls = rng.geometric(1 / 6, 40)
        return clustered_ratio(rng.binomial(calls, 0.6 * (rng.random(40) < prone)) * 1.0, calls * 1.0)

    pairs = [(rate(0.1), rate(0.4)) for _ in range(400)]
    assert np.mean([one.low <= 0.06 <= one.high for one, _ in pairs]) >= 0.93
    assert np.mean([(one := independent_difference(*pair)).low <= 0.18 <= one.high for pair in pairs]) >= 0.93


CLEAN = [
    row | {"time": datetime(2026, 3, 9) + timedelta(hours=n), "propensity": 0.125}
    for n, row in enumerate(played(choosers.greedy, 12, 12, 8))
]


def text(separator=",", encoding="utf-8", head="", rows=CLEAN, **forms):
    lines = [rows[0], *([forms.get(name, str)(cell) for name, cell in row.items()] for row in rows)]
    return (head + "".join(separator.join(line) + "\r\n" for line in lines)).encode(encoding)


def workbook():
    book = openpyxl.Workbook()
    book.active.append(["Notes on the log"])
    sheet = book.create_sheet()
    for row in (list(CLEAN[0]), *(list(row.values()) for row in CLEAN)):
        sheet.append(row)
    book.save("book.xlsx")
    return Path("book.xlsx").read_bytes()


def comma(number):
    return str(number).replace(".", ",")


SAVED = {
    "german": lambda: text(";", "utf-8-sig", reward=comma, propensity=comma, time="{:%d.%m.%Y %H:%M}".format),
    "american": lambda: text("\t", "utf-16", propensity="{:.1%}".format, time="{:%m/%d/%Y %I:%M %p}".format),
    "titled": lambda: text(
        head="Routing log\n\n", action=lambda name: f" {name.upper()} ", episode="{}.0".format
    ),
    "named months": lambda: text(time="{:%d %b %Y %H:%M}".format),
    "milliseconds": lambda: text(time=lambda t: str((t - datetime(1970, 1, 1)) // timedelta(milliseconds=1))),
    "date and time": lambda: text(
        rows=[r | {"date": r["time"].date(), "time": r["time"].time()} for r in CLEAN[::-1]]
    ),
    "newest first": lambda: text(rows=CLEAN[::-1]),
    "gzip": lambda: gzip.compress(text()),
    "xlsx": workbook,
    "json": lambda: json.dumps({"rows": CLEAN}, default=str).encode(),
    "json lines": lambda: "\n".join(json.dumps(row, default=str) for row in CLEAN).encode(),
}


@pytest.mark.parametrize("way", SAVED)
def test_a_table_saved_another_way_gives_the_same_result(way):
    Path("clean").write_bytes(text())
    Path("other").write_bytes(SAVED[way]())
    clean, other = scanned("clean"), scanned("other")
    assert (other["counts"], kinds(other)) == (clean["counts"], kinds(clean))
    assert {m: value(other, m) for m in clean["metrics"]} == pytest.approx(
        {m: value(clean, m) for m in clean["metrics"]}
    )


def test_several_columns_make_an_episode_key(cli):
    rows = [{"Day": r["episode"] // 4, "Bot": r["episode"] % 4, "Team": r["action"]} for r in CLEAN]
    for names in ("--column episode=day,bot", "--column episode=Day --column episode=Bot"):
        found = json.loads(cli(f"scan {table(rows)} --json --column action=team {names}").out)["probes"][
            "scan"
        ]
        assert found["counts"]["episodes"] == 12 and "within each episode" in said(found)


def test_bad_rows_are_skipped_and_located_and_blank_values_are_not_noughts():
    Path("log").write_text("action,reward,propensity\na,1,1\nb,lots,1\n,1,1\na,,\nb,yes,0\nb,1,.5\na,1,1\n")
    found = scanned("log")
    assert found["counts"]["decisions"] == 4 and value(found, "reward") == 1
    assert [line.split(" is ")[0] for line in found["skipped"]] == [
        "log, line 3: reward",
        "log, line 4: the action",
        "log, line 6: propensity",
    ]


@pytest.mark.parametrize(
    ("content", "more", "words"),
    [
        ("action,reward\n", "", "log"),
        ("team,reward\na,1\n", "", "--column action=NAME"),
        ("action,paid\na,1\n", "--column reward=payd", "no column 'payd'"),
        ("arm,choice\na,b\n", "", "could be 'choice' or 'arm'"),
        ("action,reward\na,good\nb,bad\n", "", "line 2: reward is 'good'"),
        ("action,time\na,01/02/2026\nb,03/02/2026\n", "", "day or the month first"),
        ("action;reward\na;1.234\n", "", "could be 1234 or 1.234"),
    ],
)
def test_a_table_that_cannot_be_read_gets_its_cause(cli, content, more, words):
    Path("log").write_text(content)
    assert words in cli(f"scan log {more}").refusal()
