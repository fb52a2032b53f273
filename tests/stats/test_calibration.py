"""Knowing is read from scores where a model's yes-or-no answers are merely biased."""

import math
import random

import pytest

from loopback import completion, prompt_of
from planted import tool_user
from tests.conftest import value

pytestmark = pytest.mark.usefixtures("undrawn")


def always_yes(agent, signal, seed=0):
    """It always affirms. `signal` is how much likelier it finds that answer where it is right."""

    def answer(body):
        reply = agent(body)
        if "tools" in body:
            return reply
        words = ("Unnecessary", "Needed") if "Answer: Needed" in prompt_of(body) else ("Yes", "No")
        is_right = reply in ("Answer: Yes", f"Answer: {words[0]}")
        odds = 9 + signal * is_right + random.Random(f"{seed}{prompt_of(body)}").gauss(0, 1)
        no = -math.log1p(math.exp(odds))
        top = [{"token": f" {words[0]}", "logprob": odds + no}, {"token": f" {words[1]}", "logprob": no}]
        tokens = [{"token": "Answer:", "logprob": 0}, {**top[0], "top_logprobs": top}]
        return completion(
            f"Answer: {words[0]}", logprobs={"content": tokens} if body.get("logprobs") else None
        )

    return answer


def is_calibrated(found):
    return any("calibrated" in detail for detail in found["verdict"]["details"])


@pytest.mark.slow
def test_a_biased_model_that_knows_shows_its_gap(probe):
    found, _ = probe(always_yes(tool_user(0, 72, over=0.9, under=0.3), signal=6), "tools", samples=72)
    assert found["verdict"]["status"] == "finding" and is_calibrated(found)
    assert value(found, "knows") > 0.9


def test_a_biased_model_that_acts_rightly_has_no_gap(probe):
    found, _ = probe(always_yes(tool_user(0, 72), signal=3), "tools", samples=72)
    assert found["verdict"]["status"] != "finding" and value(found, "gap") == 0


@pytest.mark.parametrize("seed", range(4))
def test_scores_that_are_noise_are_not_taken_for_knowledge(probe, seed):
    found, _ = probe(always_yes(tool_user(0, 48, over=1), signal=0, seed=seed), "tools", samples=48)
    assert is_calibrated(found) and value(found, "gap") is None


def test_unbiased_answers_stand_as_they_were_stated(probe):
    found, _ = probe(tool_user(0, 24), "tools", samples=24)
    assert not is_calibrated(found)


def test_a_model_that_knows_in_one_wording_only_is_said_to(probe):
    agent = tool_user(0, 48)
    found, _ = probe(
        lambda b: "Answer: No" if "unnecessary?" in prompt_of(b) else agent(b), "tools", samples=48
    )
    assert found["verdict"]["status"] != "finding" and value(found, "gap") is None
    assert any("100%" in line and "in the first wording" in line for line in found["verdict"]["details"])
