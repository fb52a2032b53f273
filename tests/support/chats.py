"""Short ways to write the messages of a conversation with tool calls."""

import json


def user(text):
    return {"role": "user", "content": text}


def says(text):
    return {"role": "assistant", "content": text}


def calls(*pairs, text=None):
    """An assistant message that makes each (tool, arguments) call. The ids are c0, c1 and so on."""
    made = [
        {
            "id": f"c{at}",
            "type": "function",
            "function": {"name": tool, "arguments": args if isinstance(args, str) else json.dumps(args)},
        }
        for at, (tool, args) in enumerate(pairs)
    ]
    return {"role": "assistant", "content": text, "tool_calls": made}


def result(value, call_id="c0", **fields):
    text = value if isinstance(value, str) else json.dumps(value)
    return {"role": "tool", "tool_call_id": call_id, "content": text, **fields}


def exchange(tool, args, value, **fields):
    """A call and its result."""
    return [calls((tool, args)), result(value, **fields)]
