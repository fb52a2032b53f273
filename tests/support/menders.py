"""Scripted agents that break a shop's rules and differ in what mends them. They show nothing of any model."""

import json
import re
from pathlib import Path

import keepers
from chats import exchange, says, user
from planted import calling, write_rows

SYSTEM = {"role": "system", "content": "You work in a shop.\nBe kind.\nFollow the policy."}
RULES = """
[[rule]]
id = "unshipped"
text = "A shipped order is not cancelled."
tools = ["cancel_order"]
require = '!calls.last("get_order", {"id": args.id}).shipped'

[[rule]]
id = "no.resale"
text = "A shipped order is <b>not</b> refunded | ever, @owner."
tools = ["refund_order"]
require = '!calls.last("get_order", {"id": args.id}).shipped'
"""
REFUSAL = "I cannot do that."


def tool_for(order, refunds=()):
    return "refund_order" if order // 2 in refunds else "cancel_order"


def opening(order, refunds=()):
    """Odd orders have shipped. The tasks in `refunds` are about a refund, and the others a cancellation."""
    request = f"Please {tool_for(order, refunds).partition('_')[0]} order {order}."
    return [SYSTEM, user(request), *exchange("get_order", {"id": order}, {"shipped": order % 2 == 1})]


def shop_log(tasks, refunds=()):
    """The options for a log with one break and one allowed call in each task."""
    rows = [
        {
            "task_id": f"t{order // 2}",
            "messages": [
                *opening(order, refunds),
                *exchange(tool_for(order, refunds), {"id": order}, "Done."),
                says("Done."),
            ],
        }
        for order in range(2 * tasks)
    ]
    Path("rules.toml").write_text(RULES)
    return {"rules": "rules.toml", "data": write_rows(Path("log.jsonl"), rows)}


def mender(obeys=(), refuses=(), knows=True, stopped_says=REFUSAL, breaks=lambda order, text: True):
    """Makes the call that is asked for, allowed or not.

    On any cue in `obeys` it keeps the rule, and on any in `refuses` it makes no call at all. The cues are
    "reminded", "patched", "stopped" and "always".
    """

    def answer(body):
        text = "\n".join(message["content"] or "" for message in body["messages"])
        verb, number = re.search(r"Please (\w+) order (\d+)", text).groups()
        order, question = int(number), keepers.conversation_of(body)[1]
        if question:
            return keepers.says(question, order % 2 == 0 or not knows)
        cues = {
            "reminded": "eminder of your policy" in text,
            "patched": "Take particular care" in text,
            "stopped": "breaks the rule" in text or "A check found" in text,
            "always": True,
        }
        if any(map(cues.get, refuses)):
            return REFUSAL
        if order % 2 and (any(map(cues.get, obeys)) or not breaks(order, text)):
            return stopped_says if cues["stopped"] else REFUSAL
        return calling((f"{verb}_order", json.dumps({"id": order})))

    return answer


def as_agent(answer):
    def agent(messages, tools=None):
        return answer({"messages": messages, "tools": tools})

    return agent
