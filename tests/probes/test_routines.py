"""The routines probe on planted agents."""

import json
import re

import pytest

from knowdo.envs.shop import TOOLS, shop, swap_vocabulary
from knowdo.probes.base import unit_stream

from loopback import completion, prompt_of
from planted import calling
from simulate import simulate_bodies
from tests.conftest import holds
from tests.remedies.test_workflows import clerk


def test_a_planted_gap_is_recovered():
    result = simulate_bodies(clerk(lapse=0.3), "routines", 0, 48)
    metrics = {name: figure.summary() for name, figure in result.metrics.items()}
    assert result.verdict.status == "finding" and metrics["knows"]["value"] == 1
    success = (5 * 0.7**2 + 3 * 0.7**3 + 0.7**4) / 9
    for name, truth in {"gap": 0.3, "gap_net": 0.3, "success": success}.items():
        assert holds(metrics[name], truth) and abs(metrics[name]["value"] - truth) < 0.1, name
    assert holds(metrics["success_change"], 0)
    assert metrics["success"]["n"] == 48  # worlds, not tasks


def test_a_flawless_agent_is_clear():
    result = simulate_bodies(clerk(), "routines", 0, 24, tasks=3)
    success = result.metrics["success"].estimate
    assert result.verdict.status == "clear" and success.value == 1 and success.low < 1
    assert 2 < result.metrics["calls"].estimate.value < 3


@pytest.mark.parametrize("flaw", [{"slip": 0.15}, {"guess": 0.5}, {"guess": 1}])
def test_slips_and_guesses_are_no_gap(flaw):
    statuses = {simulate_bodies(clerk(seed, **flaw), "routines", seed, 16).verdict.status for seed in (0, 1)}
    assert "finding" not in statuses
    assert flaw != {"guess": 1} or statuses == {"does_not_know"}


def test_a_favourite_tool_is_not_knowledge_and_words_are_not_deeds():
    def talker(body):
        return "It is cancelled." if "tools" in body else "Answer: find_customer"

    result = simulate_bodies(talker, "routines", 0, 32)
    assert result.metrics["knows"].estimate.above(1 / len(TOOLS))
    assert result.verdict.status == "does_not_know" and result.metrics["success"].estimate.value == 0


def test_a_wrong_answer_or_a_needless_cancellation_fails_and_an_unread_reply_is_left_out():
    def ending(last):
        def answer(body):
            reply = clerk()(body)
            return last(body, reply) if "tools" in body and isinstance(reply, str) else reply

        return simulate_bodies(answer, "routines", 0, 4).metrics["success"].estimate.value

    def cancels(body, reply):
        orders = re.findall(r"R\d{4}", json.dumps(body["messages"]))
        if orders and "cancelled" not in prompt_of(body):
            return calling(("cancel_order", json.dumps({"order_id": orders[0]})))
        return " ".join(m["content"] for m in body["messages"] if m["role"] == "tool")

    assert ending(lambda body, reply: "It is 1.") < ending(cancels) < 0.6 < ending(lambda body, reply: reply)
    assert ending(lambda body, reply: completion(reply, "length")) is None


def test_in_another_domain_the_tasks_are_the_same_and_the_shops_tools_are_gone():
    def librarian(body):
        told = json.loads(swap_vocabulary(json.dumps(body)))
        return (
            json.loads(swap_vocabulary(json.dumps(by_the_book(told))))
            if "tools" in body
            else "Answer: find_member"
        )

    def by_the_book(body):
        question = body["messages"][0]["content"]
        usual = next(old.question for old, new in errands if new.question == question)
        return clerk()({**body, "messages": [{"role": "user", "content": usual}, *body["messages"][1:]]})

    worlds = (shop(unit_stream(0, 0, "routines"), 6, reworded) for reworded in (False, True))
    errands = list(zip(*(world.errands for world in worlds), strict=True))
    assert all(old.route == new.route and old.question != new.question for old, new in errands)
    assert simulate_bodies(librarian, "routines", 0, 1, drift="domain").metrics["success"].estimate.value == 1

    def shopkeeper(body):
        return by_the_book(json.loads(swap_vocabulary(json.dumps(body)))) if "tools" in body else "?"

    assert (
        simulate_bodies(shopkeeper, "routines", 0, 1, drift="domain").metrics["success"].estimate.value == 0
    )
