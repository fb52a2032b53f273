"""A conversation that is carried on through a protocol's official SDK, streamed or not."""

import json

import anthropic
import openai

from knowdo.core.model import Request
from knowdo.providers.common import Params
from knowdo.providers.dialects import DIALECTS

WIRES = {dialect.name: dialect.format for dialect in DIALECTS}


def sdk_for(protocol, url="http://guard/v1", http_client=None):
    options = {"api_key": "sk-client-key", "max_retries": 0, "http_client": http_client}
    if protocol == "messages":
        return anthropic.Anthropic(base_url=url.removesuffix("/v1"), **options).messages
    client = openai.OpenAI(base_url=url, **options)
    return client.responses if protocol == "responses" else client.chat.completions


def request_for(protocol, messages, tools):
    """The arguments of an SDK's call, from messages and tools in the Chat Completions shape."""
    body = WIRES[protocol].build("m", Request(tuple(messages), tuple(tools)), Params(99))
    return {name: value for name, value in body.items() if name != "store"}


def send(protocol, sdk, streamed, request, on_event=lambda event: None):
    """The SDK's own result. A stream goes through its helper, which checks how the events fit together."""
    if not streamed:
        return sdk.create(**request)
    more = {"stream_options": {"include_usage": True}} if protocol == "chat" else {}
    with sdk.stream(**request, **more) as events:
        for event in events:
            on_event(event)
        final = {"chat": "completion", "responses": "response", "messages": "message"}[protocol]
        return getattr(events, f"get_final_{final}")()


def read(protocol, result):
    """The text of an SDK's result, and its calls as (id, name, arguments)."""
    if protocol == "chat":
        message = result.choices[0].message
        made = [(c.id, c.function.name, json.loads(c.function.arguments)) for c in message.tool_calls or ()]
        return message.content or "", made
    if protocol == "responses":
        made = [
            (c.call_id, c.name, json.loads(c.arguments)) for c in result.output if c.type == "function_call"
        ]
        return result.output_text, made
    text = "".join(block.text for block in result.content if block.type == "text")
    return text, [(c.id, c.name, c.input) for c in result.content if c.type == "tool_use"]


class Chat:
    """Keeps the history as an application would: with each reply as the SDK gave it."""

    def __init__(self, protocol, streamed, sdk, messages, tools, **more):
        self.protocol, self.streamed, self.sdk = protocol, streamed, sdk
        self.request = request_for(protocol, messages, tools) | more
        self.history = self.request["input" if protocol == "responses" else "messages"]

    def turn(self, said=None, on_event=lambda event: None):
        """Send what the user said, and return the reply's calls. `text` is then its text."""
        if said:
            self.history.append({"role": "user", "content": said})
        self.result = result = send(self.protocol, self.sdk, self.streamed, self.request, on_event)
        self.text, made = read(self.protocol, result)
        if self.protocol == "chat":
            self.history.append(result.choices[0].message.model_dump(exclude_none=True, warnings=False))
            self.history += ({"role": "tool", "tool_call_id": one, "content": "{}"} for one, *_ in made)
        elif self.protocol == "responses":
            self.history += (item.model_dump(exclude_none=True, warnings=False) for item in result.output)
            self.history += (
                {"type": "function_call_output", "call_id": one, "output": "{}"} for one, *_ in made
            )
        else:
            blocks = [block.model_dump(exclude_none=True, warnings=False) for block in result.content]
            self.history.append({"role": "assistant", "content": blocks})
            if results := [{"type": "tool_result", "tool_use_id": one, "content": "{}"} for one, *_ in made]:
                self.history.append({"role": "user", "content": results})
        return [(name, arguments) for _, name, arguments in made]
