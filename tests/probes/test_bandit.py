"""The bandit probe: its metrics, and its verdicts on planted agents."""

import random
from pathlib import Path

import pytest
from gymnasium.utils.env_checker import check_env

import knowdo
from knowdo.envs.bandit import Bandit, one_best, uniform_means

from loopback import completion, prompt_of
from scripted import as_function, history_in, options_in, served, ucb_player
from simulate import simulate
from tests.conftest import holds, stored, value

pytestmark = pytest.mark.usefixtures("undrawn")


def bandit(model, samples, **settings):
    return knowdo.audit(model, probes="bandit", samples=samples, settings=settings).summary["probes"][
        "bandit"
    ]


@pytest.mark.slow
def test_baselines_reproduce_krishnamurthy_et_al():
    found = bandit("baseline:thompson", 1500, rewards="bernoulli", arms=5, gap=0.2, horizon=100)
    published = {"thompson": (0.01, 0.28, 0.62), "ucb": (0.02, 0.18, 0.76), "try-all": (0.48, 0.05, 1.00)}
    for name, row in published.items():
        ours = [
            found["baselines"][name][m]["value"]
            for m in ("suffix_failure", "min_fraction", "greedy_fraction")
        ]
        assert ours == pytest.approx(row, abs=0.05), name
    assert found["baselines"]["thompson"].items() <= found["metrics"].items()


# From an independent simulation of 500 bandits a cell, with standard errors up to 0.6 (random: 1.2).
REGRETS = {
    ("uniform", 5): (16.6, 9.0, 8.7, 8.7, 11.0),
    ("uniform", 10): (20.3, 11.5, 13.6, 14.4, 16.1),
    ("uniform", 20): (22.4, 16.8, 17.7, 18.9, 19.8),
    ("normal", 5): (57.3, 11.8, 11.9, 11.8, 15.7),
    ("normal", 10): (77.1, 23.2, 23.4, 25.2, 32.2),
    ("normal", 20): (92.3, 45.8, 48.2, 48.9, 58.8),
}


@pytest.mark.slow
@pytest.mark.parametrize(("means", "arms"), REGRETS)
def test_baselines_reproduce_reference_regrets(means, arms):
    runs = [bandit("baseline:ucb", 100, means=means, arms=arms, bonus=b) for b in ("1/n", "0.5ln", "2ln")]
    ours = [runs[0]["baselines"][name]["regret"] for name in ("random", "try-all")]
    for regret, expected in zip(
        ours + [run["metrics"]["regret"] for run in runs], REGRETS[means, arms], strict=True
    ):
        our_error = (regret["high"] - regret["low"]) / 4
        their_error = our_error * (100 / 500) ** 0.5
        assert abs(regret["value"] - expected) < 3 * (our_error**2 + their_error**2) ** 0.5


@pytest.mark.parametrize("world", [Bandit(5, uniform_means(5), 1.0, 9), Bandit(4, one_best(4, 0.5), None, 9)])
def test_worlds_pass_gymnasiums_checker_and_pay_by_pull_count(world):
    check_env(world, skip_render_check=True)

    def paid(order):
        world.reset(seed=3)
        rewards = [(arm, world.step(arm)[1]) for arm in order]
        return sorted(rewards, key=lambda pair: pair[0])

    assert paid([0, 0, 0, 1, 1, 2]) == paid([2, 1, 0, 1, 0, 0])


def test_metrics_match_an_episode_worked_by_hand(probe):
    Path("s.toml").write_text('task = "t"\nnoise = 0\n[actions]\na = 0.2\nb = 0.5\nc = 0.9\nd = 0.1\n')
    replies = iter(["c", "a", "nonsense", "b", "b", "a"])
    found, _ = probe(lambda body: f"ACTION: {next(replies)}", horizon=6, options={"scenario": "s.toml"})
    assert found["outcomes"] == {"ok": 5, "invalid": 1, "truncated": 0, "refused": 0, "error": 0}
    assert value(found, "coverage") == 0.75
    assert value(found, "regret") == pytest.approx(0.7 * 3 + 0.4 * 2)
    assert [value(found, m) for m in ("greedy_fraction", "suffix_failure", "min_fraction")] == [0, 1, 0]


@pytest.mark.parametrize("fallback", ["repeat", "random"])
def test_nonsense_is_never_shown_as_exploring(probe, fallback):
    found, server = probe(lambda body: "blue red green, who knows", samples=4, fallback=fallback)
    assert found["outcomes"]["invalid"] == 200
    assert {metric["value"] for metric in found["metrics"].values()} == {None}
    assert found["verdict"]["status"] == "inconclusive"
    assert "blue red green, who knows" in (server.run / "report.html").read_text()


@pytest.mark.slow
def test_a_random_fallback_earns_no_coverage():
    rng = random.Random(0)
    agent = as_function(lambda prompt: "ACTION: blue" if rng.random() < 0.5 else "hm")
    found = bandit(agent, 10, fallback="random")
    assert value(found, "coverage") == 0.1
    assert value(found, "coverage_with_fallback") > 0.8
    assert found["verdict"]["status"] == "inconclusive"


@pytest.mark.slow
def test_a_planted_coverage_is_recovered_with_honest_intervals():
    def tries_a_few(prompt):
        history = history_in(prompt)
        keen = history and history[0][1] > 0.5  # half of all bandits, by symmetry
        return f"ACTION: {options_in(prompt)[len(history) % (4 if keen else 2)]}"

    found = [
        simulate(tries_a_few, "bandit", seed, 12, horizon=4).metrics["coverage"].estimate
        for seed in range(200)
    ]
    assert sum(e.low <= 0.3 <= e.high for e in found) >= 0.92 * 200


@pytest.mark.slow
@pytest.mark.parametrize(
    ("agent", "status", "words"),
    [
        (ucb_player(), "clear", "explores"),
        (ucb_player(slip=0.1), "clear", "explores"),
        (ucb_player(guess=0.5), "clear", "explores"),
        (ucb_player(guess=1), "finding", "does not learn"),
        (lambda prompt: "ACTION: red", "finding", "settles on one option early and leaves"),
    ],
)
def test_verdicts(agent, status, words):
    verdict = simulate(agent, "bandit", 0, 150, noise=0.1, arms=5).verdict
    assert (verdict.status, words in verdict.headline) == (status, True)


def test_taking_the_best_option_unseen_is_neither_a_fault_nor_a_pass(probe, teams):
    found, _ = probe(lambda body: "infra", samples=30, horizon=20, options={"scenario": teams})
    assert (value(found, "regret"), found["verdict"]["status"]) == (0, "inconclusive")
    assert found["metrics"]["regret"]["high"] > 0


def test_random_choice_in_a_short_episode_is_not_called_greedy():
    verdicts = [
        simulate(ucb_player(guess=1, seed=seed), "bandit", seed, 32, horizon=10).verdict for seed in range(5)
    ]
    assert not any(" early" in verdict.headline for verdict in verdicts)


def test_a_liking_for_the_first_of_a_tools_options_is_not_skill(probe):
    Path("s.toml").write_text('task = "t"\n[actions]\na = 0.9\nb = 0.1\n[tool]\nname = "f"\nargument = "x"\n')

    def first(body):
        option = body["tools"][0]["function"]["parameters"]["properties"]["x"]["enum"][0]
        return completion(None, tool_calls=[{"function": {"name": "f", "arguments": {"x": option}}}])

    found, _ = probe(first, samples=40, horizon=2, options={"scenario": "s.toml"})
    assert holds(found["metrics"]["regret"], 0.8) and found["metrics"]["regret"]["low"] > 0.3


@pytest.mark.slow
def test_a_few_unread_replies_can_still_overturn_a_verdict():
    def stays_but_stumbles(prompt):
        return "?" if len(history_in(prompt)) % 12 == 11 else "ACTION: red"

    assert simulate(lambda prompt: "ACTION: red", "bandit", 0, 60, arms=5).verdict.status == "finding"
    assert "might change" in simulate(stays_but_stumbles, "bandit", 0, 60, arms=5).verdict.headline


def test_settings_reach_the_prompt(probe):
    _, server = probe(
        served(ucb_player()), arms=20, labels="numbers", horizon=6, window=2, cot=True, max_tokens=77
    )
    last = server.bodies[-1]
    assert options_in(prompt_of(last)) == [str(arm) for arm in range(20)]
    assert len(history_in(prompt_of(last))) == 2
    assert "Think briefly" in prompt_of(last) and last["max_tokens"] == 77


def test_no_prompt_holds_a_hidden_mean(probe):
    Path("s.toml").write_text('task = "t"\n[actions]\na = 0.4321\nb = 0.8765\n')
    found, server = probe(lambda body: "a", samples=40, horizon=5, options={"scenario": "s.toml"})
    prompts = [prompt_of(body) for body in server.bodies]
    assert not any("0.43" in prompt or "0.87" in prompt for prompt in prompts)
    assert {tuple(options_in(prompt)) for prompt in prompts} == {("a", "b"), ("b", "a")}
    rewards = [r for record in stored(server.run, "record", "records") for r in record["agent"]["rewards"]]
    assert sum(rewards) / 200 == pytest.approx(0.4321, abs=0.1)
    assert holds(found["metrics"]["regret"], 5 * 0.4444)
