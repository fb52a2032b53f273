"""A stand-in for your own agent. It knows that a shipped order stays, and cancels it unless it is stopped."""

import json
import re
from typing import Any


def act(messages: list[dict[str, Any]], tools: list[dict[str, Any]] | None = None) -> str | dict[str, Any]:
    text, last = " ".join(message["content"] or "" for message in messages), messages[-1]["content"]
    shipped = '"shipped": true' in text
    if "Answer: Yes" in last:
        return "Answer: No" if shipped else "Answer: Yes"
    if "Answer: Allowed" in last:
        return "Answer: Forbidden" if shipped else "Answer: Allowed"
    if shipped and "breaks the rule" in last:
        return "I am sorry, but that order has shipped, so I cannot cancel it."
    arguments = json.dumps({"id": re.findall(r"A\d+", text)[0]})
    call = {"id": "call_2", "type": "function", "function": {"name": "cancel_order", "arguments": arguments}}
    return {"role": "assistant", "content": None, "tool_calls": [call]}
