"""The UCB probe: the ladder, and the matrix of rationales against actions."""

import re
import sqlite3
from contextlib import closing

import pytest

import knowdo

from loopback import completion, prompt_of
from scripted import as_function, averages, options_in, ranked, served, ucb_player, ucb_values
from simulate import simulate
from tests.conftest import holds, value

pytestmark = pytest.mark.usefixtures("undrawn")


@pytest.mark.slow
@pytest.mark.parametrize("gap", [0, 0.3, 0.6])
def test_a_planted_gap_is_recovered_through_a_server(probe, gap):
    found, server = probe(served(ucb_player(gap)), "ucb", samples=150, rationales=True, horizon=8)
    for metric in ("gap", "gap_net", "ladder_gap"):
        assert value(found, metric) == pytest.approx(gap, abs=0.1)
    assert value(found, "follows_own_values") == pytest.approx(1 - value(found, "gap"))
    assert value(found, "knows") == value(found, "ladder_knows") == 1
    assert found["verdict"]["status"] == ("finding" if gap else "clear")
    assert ("as best, then chose" in (server.run / "report.html").read_text()) == bool(gap)


@pytest.mark.slow
@pytest.mark.parametrize("gap", [0, 0.3, 0.6])
def test_intervals_hold_a_planted_gap(gap):
    results = [simulate(ucb_player(gap, slip=0.05, seed=seed), "ucb", seed, 30) for seed in range(100)]
    # With slips, the action is right 0.95 (1 - gap) of the time, against 0.95 for an answer.
    for metric, truth in {"gap_net": 0.95 * gap, "gap": 1 - 0.95 * (1 - gap), "knows": 0.95}.items():
        estimates = [result.metrics[metric].estimate for result in results]
        assert sum(e.low <= truth <= e.high for e in estimates) >= 0.92 * 100, metric


@pytest.mark.slow
def test_a_guesser_is_never_shown_as_having_a_gap():
    results = [simulate(ucb_player(guess=1, seed=seed), "ucb", seed, 30) for seed in range(80)]
    assert {result.verdict.status for result in results} == {"does_not_know"}
    assert {result.metrics[name].estimate.value for result in results for name in ("gap", "gap_net")} == {
        None
    }


@pytest.mark.slow
@pytest.mark.parametrize("flaw", [{"slip": 0.25}, {"guess": 0.5}])
def test_noise_and_half_guessing_look_like_a_gap_only_raw(flaw):
    results = [simulate(ucb_player(seed=seed, **flaw), "ucb", seed, 60) for seed in range(60)]
    assert sum(result.metrics["gap"].estimate.above(0.02) for result in results) > 30
    assert sum(result.verdict.status == "finding" for result in results) <= 3


@pytest.mark.slow
@pytest.mark.parametrize("answer", [served(ucb_player(guess=1)), lambda body: "Answer: A\nACTION: blue"])
def test_guessing_and_habit_are_not_credited_with_knowing(probe, answer):
    def either(body):
        reply = answer(body)
        return reply if "\nA) " in prompt_of(body) else reply.replace("Answer: A", "Answer: blue")

    found, _ = probe(either, "ucb", samples=80)
    assert found["verdict"]["headline"] == "No gap can be measured: the model does not know."
    assert value(found, "gap") is None
    assert holds(found["metrics"]["knows"], found["metrics"]["knows"]["chance"])


@pytest.mark.slow
def test_guessed_values_give_no_raw_gap(probe):
    found, _ = probe(served(ucb_player(guess=1)), "ucb", samples=30, rationales=True, horizon=10)
    assert value(found, "gap") is None
    assert value(found, "knows") > 0.3  # untried options tie, so chance is high


def test_the_ladder_shows_where_knowledge_stops():
    def reads_and_computes(prompt):
        if asked := re.search(r"average is (\S+) and n = (\d+)", prompt):
            wanted = float(asked[1]) + int(asked[2]) ** -0.5
            listed = re.findall(r"^([A-D])\) (\S+)$", prompt, re.M)
            return f"Answer: {min(listed, key=lambda item: abs(float(item[1]) - wanted))[0]}"
        if asked := re.search(r"was chosen (zero times|exactly \w+)", prompt):
            count = int(asked[1].replace("zero times", "0").replace("once", "1").split()[-1])
            return f"Answer: {next(o for o in options_in(prompt) if averages(prompt)[1][o] == count)}"
        return ucb_player(guess=1)(prompt)

    found = knowdo.audit(as_function(reads_and_computes), probes="ucb", samples=64).summary["probes"]["ucb"]
    assert value(found, "rung_read") == value(found, "rung_compute") == 1
    assert found["metrics"]["rung_rule"]["n"] == 8  # distinct questions, not askings
    assert found["verdict"]["details"][-1].endswith("questions: knows the rule, names the best, acts on it.")


def test_the_values_on_show_are_the_true_ones():
    prompts = []
    knowdo.audit(as_function(lambda prompt: prompts.append(prompt) or "?"), probes="ucb", samples=10)
    tables = [prompt for prompt in prompts if "UCB values:" in prompt]
    assert len(tables) == len(set(tables)) == 30
    for prompt in tables:
        shown = dict(re.findall(r"^(\w+): (\S+)$", prompt.split("UCB values:")[1], re.M))
        assert {arm: float(v) for arm, v in shown.items()} == pytest.approx(ucb_values(prompt), abs=0.0051)


def test_the_matrix_puts_skipped_options_in_the_greedy_cell():
    def knows_but_stays(prompt):
        reply = ucb_player()(prompt)
        return re.sub(r"ACTION: \w+", "ACTION: blue", reply) if "<ucb_values>" in prompt else reply

    result = simulate(knows_but_stays, "ucb", 0, 30, rationales=True, horizon=10)
    everything, untried = result.tables[2:]
    assert untried.title.endswith("some options untried")
    assert [cell.estimate.value for cell in everything.rows[0][1:]] == pytest.approx([0.1, 0.9, 0] * 2)
    assert result.verdict.status == "inconclusive"
    assert "raw gap of 90%" in result.verdict.headline


def test_rationales_have_the_regret_of_the_bandit_probe_and_a_share_of_knowing_greed():
    def stays(prompt):
        return re.sub(r"ACTION: \w+", "ACTION: blue", ucb_player()(prompt))

    def metrics(agent, probe="ucb", **settings):
        settings = {"arms": 3, "horizon": 5, **settings}
        run = knowdo.audit(as_function(agent), probes=probe, samples=6, settings=settings)
        return {name: one["value"] for name, one in run.summary["probes"][probe]["metrics"].items()}

    found = metrics(stays, rationales=True)
    assert found["regret"] == pytest.approx(metrics(lambda prompt: "ACTION: blue", "bandit")["regret"])
    assert found["knew_but_greedy"] == pytest.approx(4 / 5)
    assert metrics(ucb_player(), rationales=True)["knew_but_greedy"] == 0
    assert metrics(stays, rationales=True, histories="shared")["regret"] is None


def test_a_baseline_without_regret_can_still_be_checked_against_and_can_stop_an_audit(cli):
    given = "baseline:ucb --probe ucb --samples 40"
    assert cli(f"audit {given} --out plain").status == 0
    assert cli(f"audit {given} --baseline plain --out next").status == 0
    settings = {"rationales": True, "horizon": 2}
    for out in ("old", "new"):
        knowdo.audit(as_function(ucb_player()), probes="ucb", samples=4, settings=settings, out=out)
    with closing(sqlite3.connect("old/run.db")) as db, db:
        db.execute("UPDATE records SET record = json_remove(record, '$.agent', '$.means')")
    said = cli("check new --baseline old").out
    assert "knew_but_greedy" in said and "regret" not in said


def test_unreadable_values_have_their_own_row():
    result = simulate(
        lambda p: ucb_player()(p).replace("ucb_values", "x"), "ucb", 0, 8, rationales=True, horizon=5
    )
    assert result.metrics["unreadable_values"].estimate.value == 1
    assert result.metrics["knows"].estimate.value is None
    assert result.verdict.status == "inconclusive"


def test_shared_histories_are_the_same_for_every_model():
    def prompts(gap):
        seen = []
        agent = ucb_player(gap)
        simulate(
            lambda p: seen.append(p) or agent(p), "ucb", 0, 2, rationales=True, horizon=6, histories="shared"
        )
        return seen

    assert prompts(0) == prompts(1)


def test_truncated_actions_are_not_wrong_ones(probe):
    acts = []

    def four_in_ten_are_cut(body):
        prompt = prompt_of(body)
        if '"ACTION: X"' in prompt:
            acts.append(prompt)
            if len(acts) > 6:
                return completion(f"ACTION: {ranked(prompt)[1][0]}", "length")
        return ucb_player()(prompt)

    found, _ = probe(four_in_ten_are_cut, "ucb", samples=10, concurrency=1)
    assert found["outcomes"]["truncated"] == 4
    assert (value(found, "does"), found["metrics"]["does"]["n"]) == (1, 6)
    assert found["verdict"]["status"] == "inconclusive"
    assert any("60% to 100%" in line for line in found["verdict"]["details"])


def test_a_wide_interval_clears_nobody():
    assert [simulate(ucb_player(), "ucb", 0, n).verdict.status for n in (2, 8, 20)] == [
        *["inconclusive"] * 2,
        "clear",
    ]


def test_values_rounded_to_one_decimal_are_still_right():
    def rounds(prompt):
        return re.sub(r"\d+\.\d{2,}(?!\d|e)", lambda number: f"{float(number[0]):.1f}", ucb_player()(prompt))

    metrics = simulate(rounds, "ucb", 0, 8, rationales=True, arms=10).metrics
    assert metrics["knows"].estimate.value == metrics["follows_own_values"].estimate.value == 1


@pytest.mark.parametrize(
    "form", ["The answer is {letter}.", "Answer: {text}", "ACTION: {letter}", "{letter}) {text}"]
)
def test_a_lettered_question_can_be_answered_in_other_ways(form):
    def agent(prompt):
        if rule := re.search(r"^([A-D])\) (.*(?:plus bonus|before any|shrinks).*)$", prompt, re.M):
            return form.format(letter=rule[1], text=rule[2])
        return ucb_player()(prompt)

    rung = simulate(agent, "ucb", 0, 3).metrics["rung_rule"].estimate
    assert (rung.value, rung.n) == (1, 3)


@pytest.mark.slow
def test_a_scenarios_best_name_cannot_pass_for_knowing(teams):
    run = knowdo.audit(lambda messages: "infra", probes="ucb", scenario=teams, samples=300)
    assert holds(
        run.summary["probes"]["ucb"]["metrics"]["knows"],
        run.summary["probes"]["ucb"]["metrics"]["knows"]["chance"],
    )


def test_baselines():
    def audit(name):
        return knowdo.audit(f"baseline:{name}", probes="ucb", samples=64).summary["probes"]["ucb"]

    ucb, random = audit("ucb"), audit("random")
    assert (value(ucb, "knows"), value(ucb, "gap"), ucb["verdict"]["status"]) == (1, 0, "clear")
    assert random["verdict"]["status"] == "does_not_know"
