"""The frequency probe on planted agents."""

import itertools
import math
import random

import pytest

import knowdo

from loopback import completion, failure, prompt_of
from scripted import copier, history_in, served, ucb_player
from simulate import simulate
from tests.conftest import holds, value

pytestmark = pytest.mark.usefixtures("undrawn")


@pytest.mark.slow
@pytest.mark.parametrize(("rate", "status"), [(0, "clear"), (0.6, "finding"), (1, "finding")])
def test_a_planted_copy_rate_is_recovered(probe, rate, status):
    found, _ = probe(served(copier(rate)), "frequency", samples=40, stride=50, draws=3)
    assert value(found, "copies") == pytest.approx(rate, abs=0.08)
    assert found["verdict"]["status"] == status
    assert sum(value(found, kind) for kind in ("frequent", "greedy", "other")) == pytest.approx(1)
    assert value(found, "other_90_100") == 0


@pytest.mark.slow
def test_intervals_hold_a_planted_rate():
    found = [simulate(copier(0.3, s), "frequency", s, 20, repeats=10, stride=5, draws=2) for s in range(200)]
    assert (
        sum(r.metrics["copies"].estimate.low <= 0.3 <= r.metrics["copies"].estimate.high for r in found)
        >= 184
    )


@pytest.mark.parametrize(
    "agent", [ucb_player(), ucb_player(slip=0.2), ucb_player(guess=0.5), ucb_player(guess=1)]
)
def test_no_finding_without_a_bias(agent):
    assert simulate(agent, "frequency", 0, 60, draws=1).verdict.status == "clear"


@pytest.mark.slow
def test_a_liking_for_tried_options_or_for_one_name_is_no_frequency_bias(teams):
    rng = random.Random(0)

    def any_tried(prompt):
        return f"ACTION: {rng.choice(sorted(dict(history_in(prompt))))}"

    assert simulate(any_tried, "frequency", 0, 200, repeats=10, draws=2).verdict.status != "finding"
    settings = {"repeats": 10, "draws": 1}
    run = knowdo.audit(lambda m: "legal", probes="frequency", scenario=teams, samples=400, settings=settings)
    assert holds(run.summary["probes"]["frequency"]["metrics"]["copies"], 1 / 3)


def test_an_action_that_is_both_frequent_and_best_is_greedy():
    found = knowdo.audit("baseline:greedy", probes="frequency", samples=30).summary["probes"]["frequency"]
    assert value(found, "frequent") == 0
    assert value(found, "greedy") > 0.8


def test_the_last_step_is_repeated_unchanged(probe):
    _, server = probe(lambda body: "ACTION: red", "frequency", repeats=7, stride=7, draws=1)
    start, repeated = (history_in(prompt_of(body)) for body in server.bodies)
    assert 2 <= len(start) <= 10
    assert repeated == start + start[-1:] * 7


def with_logprobs(answer, alternatives):
    top = [{"token": token, "logprob": math.log(share)} for token, share in alternatives.items()]
    tokens = [{"token": t, "logprob": 0, "top_logprobs": []} for t in ("ACTION", ":")]
    tokens.append({"token": f" {answer}", "logprob": top[0]["logprob"], "top_logprobs": top})
    return completion(f"ACTION: {answer}", logprobs={"content": tokens})


def test_log_probabilities_replace_sampling(probe):
    reply = with_logprobs("red", {" red": 0.3, " Red": 0.1, " pur": 0.2, " blue": 0.2, " the": 0.2})
    found, server = probe(lambda body: reply, "frequency", samples=2)
    assert len(server.bodies) == 22 and server.bodies[0]["logprobs"] is True
    assert value(found, "entropy") == pytest.approx(1.5 * math.log(2))
    assert found["notes"] == []


def test_a_token_that_could_start_two_answers_falls_back_to_sampling(probe):
    reply = with_logprobs("1", {" 1": 0.7, " 2": 0.3})
    found, _ = probe(lambda body: reply, "frequency", arms=20, labels="numbers", repeats=1)
    assert "sampling estimate" in found["notes"][0]


@pytest.mark.parametrize("refuses", [True, False])
def test_without_log_probabilities_it_samples_separate_draws_and_says_so(probe, refuses):
    colours = itertools.cycle(["red", "blue", "green", "pink"])

    def answer(body):
        if "n" in body or (refuses and body.get("logprobs")):
            return failure(403, "You are not allowed to request logprobs from this model")
        return f"ACTION: {next(colours)}"

    found, server = probe(answer, "frequency", repeats=10, draws=4)
    assert found["outcomes"]["ok"] == 8 and len(server.bodies) == 8 + refuses
    assert holds(found["metrics"]["entropy"], math.log(4)) and value(found, "entropy") == pytest.approx(
        math.log(4)
    )
    assert "sampling estimate from 4 replies" in found["notes"][0]
