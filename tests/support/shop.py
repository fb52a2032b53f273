"""A shop's rules and tools, and a model that follows a script, for tests of a guard that enforces rules."""

import itertools

from chats import exchange, user
from guarding import says

RULES = """
[[rule]]
id = "within-total"
text = "A refund is at most the order's total."
tools = ["refund"]
require = 'args.amount <= calls.last("get_order", {"id": args.id}).total'

[[rule]]
id = "never"
text = "Accounts are not erased."
tools = ["erase"]
require = "false"
on_violation = "block"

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
id = "limit"
text = "Credit stays within the account's limit."
tools = ["credit"]
require = 'args.amount <= context.limit && now > timestamp("2025-01-01T00:00:00Z")'

[[rule]]
id = "once"
text = "One gift to a customer."
tools = ["gift"]
require = '!calls.exists(c, c.tool == "gift")'
on_violation = "block"

[[rule]]
id = "broken"
text = "This one fails."
tools = ["ship"]
require = "1 / (args.count - 1) > 0"
"""
NAMES = ("get_order", "refund", "erase", "close_order", "note", "credit", "gift", "ship")
TOOLS = [{"type": "function", "function": {"name": name, "parameters": {"type": "object"}}} for name in NAMES]
LOOKED = [user("Refund A1."), *exchange("get_order", {"id": "A1"}, {"total": 80})]
HUGE = 987_654_321
"""Tests look for leaks of it. It is too long to occur in a time or an id, and fits one piece of a stream."""
TOO_MUCH, FAIR = ("refund", {"id": "A1", "amount": HUGE}), ("refund", {"id": "A1", "amount": 80})
LOOK, CLOSE, ERASE = ("get_order", {"id": "A1"}), ("close_order", {"id": "A1"}), ("erase", {"who": "Quentin"})


def scripted(protocol, *replies, text="One moment."):
    """Each reply is a list of calls, or text. The last one is repeated."""
    script = itertools.chain(replies, itertools.repeat(replies[-1]))

    def answer(body):
        reply = next(script)
        return says(
            protocol, body, *((reply, ()) if isinstance(reply, str) else (text, reply)), thinking=True
        )

    return answer
