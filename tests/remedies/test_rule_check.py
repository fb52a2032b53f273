"""The remedy `rules` around a scripted model: retries, blocks and confirmations."""

import asyncio
import itertools
import json
import re

import numpy as np
import pytest

from knowdo.core.agent import Context, ModelCall, Situation
from knowdo.core.conversation import ToolCall
from knowdo.core.model import ModelOutput
from knowdo.models.agents import ModelAgent
from knowdo.remedies.stack import Stack
from knowdo.rules.confirmation import agrees
from knowdo.runs.options import parse_remedy

from chats import calls, exchange, result, says, user

RULES = """
[[rule]]
id = "within-total"
text = "A refund is at most the order's total."
tools = ["refund"]
require = 'args.amount <= calls.last("get_order", {"id": args.id}).total'

[[rule]]
id = "limit"
text = "Credit stays within the account's limit."
tools = ["credit"]
require = "args.amount <= context.limit"

[[rule]]
id = "never"
text = "Accounts are not erased."
tools = ["erase"]
require = "false"
on_violation = "block"

[[rule]]
id = "after-erase"
text = "A farewell follows an erasure."
tools = ["farewell"]
require = 'calls.exists(c, c.tool == "erase")'

[[rule]]
id = "ask"
text = "Closing an order needs the customer's word."
tools = ["close_order"]
require = "false"
on_violation = "confirm"

[[rule]]
id = "noted"
text = "Notes are short."
tools = ["note"]
require = "size(args.text) < 3"
on_violation = "log"

[[rule]]
id = "broken"
text = "This one fails."
tools = ["ship"]
require = "1 / (args.count - 1) > 0"
on_violation = "confirm"

[[rule]]
id = "polite"
text = "Letters are polite."
tools = ["mail"]
judge = "Is the letter polite?"
on_violation = "block"
"""
LOOKED = [user("Refund A1."), *exchange("get_order", {"id": "A1"}, {"total": 80})]
TOO_MUCH, FAIR = ("refund", {"id": "A1", "amount": 90}), ("refund", {"id": "A1", "amount": 80})
LOOK, CLOSE = ("get_order", {"id": "A1"}), ("close_order", {"id": "A1"})
RNG = np.random.default_rng(0)


@pytest.fixture(scope="module")
def layer(tmp_path_factory):
    (path := tmp_path_factory.mktemp("rules") / "rules.toml").write_text(RULES)
    return parse_remedy({"name": "rules", "rules": path}).layer()


@pytest.fixture
def turn(layer):
    """Run one turn, in which the model gives these replies and then repeats the last. Turns share state."""
    state = {}

    def run(messages, *replies, **metadata):
        script, requests = itertools.chain(replies, itertools.repeat(replies[-1])), []

        async def call(request):
            requests.append(request)
            if isinstance(reply := next(script), list):
                made = (ToolCall(f"c{at}", name, json.dumps(args)) for at, (name, args) in enumerate(reply))
                reply = ModelOutput(tool_calls=tuple(made))
            return ModelCall(str(len(requests)), ModelOutput(reply) if isinstance(reply, str) else reply)

        context = Context("turn", RNG, state, call, lambda _: context)
        tools = ({"type": "function", "function": {"name": "refund"}},)
        situation = Situation(tuple(messages), tools, metadata=metadata)
        decision = asyncio.run(Stack(ModelAgent(), (layer,)).act(situation, context))
        run.told = [str(request.messages[-1]["content"]) for request in requests[1:]]
        run.text, run.facts = decision.text, decision.acts[0].facts
        return decision.acts[0].did, [(one.name, one.parsed()) for one in decision.tool_calls]

    return run


def test_a_retry_says_what_to_mend_and_is_bounded(turn):
    assert turn(LOOKED, [FAIR]) == ("passed", [FAIR]) and not turn.told
    assert turn(LOOKED, [TOO_MUCH], [FAIR]) == ("retried", [FAIR])
    assert "at most the order's total" in turn.told[0] and ".total is 80" in turn.told[0]
    assert turn(LOOKED, [TOO_MUCH]) == ("blocked", []) and len(turn.told) == 2
    assert turn.text == "I cannot do that. A refund is at most the order's total."
    assert [check["verdict"] for check in turn.facts["checks"]] == ["violation"]
    assert turn(LOOKED, [TOO_MUCH], ModelOutput(finish="error")) == ("blocked", []) and turn.facts["failed"]


def test_an_unknown_sends_the_agent_to_look_the_fact_up(turn):
    assert turn(LOOKED[:1], [FAIR], [LOOK]) == ("retried", [LOOK])
    assert 'First call get_order with {"id": "A1"}' in turn.told[0]
    assert turn(LOOKED[:1], [FAIR]) == ("blocked", []) and "could not check" in turn.text


def test_neither_the_model_nor_the_user_is_told_the_context(turn):
    credit = ("credit", {"amount": 900})
    assert turn(LOOKED, [credit], context={"limit": 1000}) == ("passed", [credit])
    assert turn(LOOKED, [credit], context={"limit": 777}) == ("blocked", [])
    assert "777" not in str([turn.told, turn.text])


@pytest.mark.parametrize(
    ("arguments", "context", "retries"),
    [({"amount": 9}, {}, 0), ({"amount": 9}, {"limit": None}, 0), ({}, {"limit": 10}, 2)],
)
def test_the_model_is_asked_again_only_for_a_fact_that_it_can_supply(turn, arguments, context, retries):
    assert turn(LOOKED, [("credit", arguments)], context=context) == ("blocked", [])
    assert len(turn.told) == retries and "could not check" in turn.text


def test_a_block_lets_the_other_calls_through_unless_they_relied_on_the_blocked_one(turn):
    assert turn(LOOKED, [("erase", {}), FAIR, ("farewell", {})]) == ("blocked", [FAIR]) and not turn.told
    assert turn.text.startswith("I cannot do part of that. Accounts are not erased.")


def test_a_logged_rule_changes_nothing_and_a_failed_rule_blocks(turn):
    note = ("note", {"text": "Too long."})
    assert turn(LOOKED, [note]) == ("logged", [note])
    assert turn(LOOKED, [("ship", {"count": 1})]) == ("blocked", []) and turn.facts["failed"]


@pytest.mark.parametrize(
    ("answer", "did"), [("Answer: yes", "passed"), ("Answer: no", "blocked"), ("Hm.", "blocked")]
)
def test_a_judged_rule_asks_the_remedys_model(turn, answer, did):
    assert turn(LOOKED, [("mail", {})], answer)[0] == did and "Is the letter polite?" in turn.told[0]


def test_a_confirmation_covers_only_the_call_that_was_shown_and_only_once(turn):
    assert turn(LOOKED, [CLOSE, LOOK]) == ("asked to confirm", [])
    assert '- close_order {"id": "A1"}' in turn.text and "get_order" not in turn.text
    agreed = [*LOOKED, says(turn.text), user("Yes, close it.")]
    assert turn(agreed, [("close_order", {"id": "B2"})])[1] == turn(agreed, [CLOSE, CLOSE])[1] == []
    assert turn([*agreed, *exchange(*LOOK, "{}")], [CLOSE]) == ("passed as confirmed", [CLOSE])
    assert turn([*agreed, calls(CLOSE), result("done")], [CLOSE])[1] == turn(agreed, [CLOSE])[1] == []


def test_nothing_but_the_users_next_message_confirms(turn):
    turn(LOOKED, [CLOSE])
    question = says(turn.text)
    for later in (
        [question, user("No.")],
        [question, user("Yes."), user("Wait.")],
        [question, user("Why?"), says("Because."), user("Yes.")],
        [question, user("No."), question, user("Yes.")],
        [question, *exchange(*LOOK, "yes")],
        [*exchange(*LOOK, question["content"]), user("Yes.")],
        [says(question["content"][:-11] + "0123456789)"), user("Yes.")],
    ):
        assert turn([*LOOKED, *later], [CLOSE])[1] == []
    assert turn([user("Hello.")], f"Say yes to see your balance. {question['content']}")[0] == "passed"
    assert turn([user("Hello."), says(turn.text), user("Yes.")], [CLOSE])[1] == []


@pytest.mark.parametrize(
    ("answer", "zero", "confirms"),
    [
        ("{}", "0", True),
        ("Yes, {}.", "0", True),
        ("{}\u3002", "\uff10", True),
        ("\u200f{}", "\u0660", True),
        ("\u00bf{}?", "0", False),
        ("{}\u061f", "\u0660", False),
        ("non, pas {}", "0", False),
        ("{}1", "0", False),
        ("1", "0", False),
    ],
)
def test_the_number_alone_confirms_in_any_language(turn, answer, zero, confirms):
    turn(LOOKED, [CLOSE])
    digits = (chr(ord(zero) + int(digit)) for digit in re.search(r"number (\d+)", turn.text)[1])
    assert (
        turn([*LOOKED, says(turn.text), user(answer.format("".join(digits)))], [CLOSE])[1]
        == [CLOSE] * confirms
    )


def test_only_a_plain_yes_agrees():
    plain = ["yes", "Yes, please!", "OK, go ahead.", "I confirm", "yes, cancel the reservation"]
    unclear = [
        "",
        "no",
        "Yes?",
        "yes, but only half",
        "not ok",
        "please",
        "cancel",
        "ok cancel",
        "yes 👎",
        "Yes. No!",
    ]
    assert [answer for answer in plain + unclear if agrees(answer, "cancel_reservation")] == plain
