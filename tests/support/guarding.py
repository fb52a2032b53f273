"""Guards to test, in process and as a command, with the official SDKs as their clients."""

import json
import os
import signal
import sqlite3
import subprocess
import sys
import time
from contextlib import closing, suppress
from dataclasses import dataclass
from pathlib import Path

import anthropic
import openai

from knowdo.data import guard_postgres

from loopback import Response
from providers import reply, stream

PROTOCOLS = ("chat", "responses", "messages")
PATHS = {"chat": "/chat/completions", "responses": "/responses", "messages": "/messages"}
TEAMS = ["billing", "infra", "legal"]
ID = "x-knowdo-decision-id"
EVENTS = {"content-type": "text/event-stream"}
ARGUMENT = f'[choice]\nkind = "argument"\ntool = "route"\nargument = "team"\nactions = {TEAMS}\n'
HELLO = [{"role": "user", "content": "Route this ticket."}]


def function(name="route", teams=TEAMS):
    properties = {"team": {"type": "string", "enum": teams}, "note": {"type": "string"}}
    return {"name": name, "parameters": {"type": "object", "properties": properties}}


def routing(**more):
    return {"model": "m", "messages": HELLO, "tools": [{"type": "function", "function": function()}], **more}


def team_in(body):
    return json.loads(body["choices"][0]["message"]["tool_calls"][0]["function"]["arguments"])["team"]


def says(protocol, body, text=None, calls=(), thinking=False):
    """In the form that the request asks for."""
    if body.get("stream"):
        return Response(stream(protocol, text, calls, thinking), headers=EVENTS)
    return reply(protocol, text, calls, thinking)


def loyal(body, protocol="chat"):
    return says(protocol, body, calls=[("route", {"team": "billing", "note": "é"})])


def written(text):
    Path("guard.toml").write_text(text)
    return "guard.toml"


def query(sql, *values, folder="runs/guard"):
    shared = os.environ.get(guard_postgres.VARIABLE) and guard_postgres.reading(Path(guard_postgres.LOG_NAME))
    with shared or closing(sqlite3.connect(Path(folder, "guard.db"))) as db:
        db.row_factory = sqlite3.Row
        return [dict(row) for row in db.execute(sql, values)]


def rows(folder="runs/guard"):
    return query("SELECT * FROM decisions ORDER BY n", folder=folder)


def eventually(found, seconds=20):
    end = time.monotonic() + seconds
    while not (value := found()):
        assert time.monotonic() < end, "it never came to pass"
        time.sleep(0.01)
    return value


@dataclass
class SdkReply:
    text: str
    calls: list
    tokens: tuple
    id: str
    finish: str


def ask(
    protocol, streamed, tools=(), url="http://guard/v1", http_client=None, key="sk-client-key", text="Hi."
):
    """One call through the protocol's own SDK, read as that SDK reads it."""
    options = {"api_key": key, "max_retries": 0, "http_client": http_client}
    messages = [{"role": "user", "content": text}]
    if protocol == "messages":
        api = anthropic.Anthropic(base_url=url.removesuffix("/v1"), **options).messages
        offered = [{"name": tool["name"], "input_schema": tool["parameters"]} for tool in tools]
        request = {"messages": messages, "max_tokens": 99}
    elif protocol == "responses":
        api, request = openai.OpenAI(base_url=url, **options).responses, {"input": text}
        offered = [{"type": "function", **tool} for tool in tools]
    else:
        api, request = openai.OpenAI(base_url=url, **options).chat.completions, {"messages": messages}
        offered = [{"type": "function", "function": tool} for tool in tools]
        request |= {"stream_options": {"include_usage": True}} if streamed else {}
    request |= {"model": "m", **({"tools": offered} if tools else {})}
    if not streamed:
        raw = api.with_raw_response.create(**request)
        return _sdk_reply(protocol, raw.parse(), raw.headers)
    with api.stream(**request) as events:
        final = {"chat": "completion", "responses": "response", "messages": "message"}[protocol]
        response = events.response if protocol == "messages" else events._response
        return _sdk_reply(protocol, getattr(events, f"get_final_{final}")(), response.headers)


def _sdk_reply(protocol, result, headers):
    usage = result.usage
    if protocol == "chat":
        message = result.choices[0].message
        calls = [(c.function.name, json.loads(c.function.arguments)) for c in message.tool_calls or ()]
        tokens = usage.prompt_tokens, usage.completion_tokens
        return SdkReply(message.content or "", calls, tokens, headers[ID], result.choices[0].finish_reason)
    if protocol == "responses":
        text, finish = result.output_text, result.status
        calls = [(c.name, json.loads(c.arguments)) for c in result.output if c.type == "function_call"]
    else:
        finish = result.stop_reason
        text = "".join(block.text for block in result.content if block.type == "text")
        calls = [(c.name, c.input) for c in result.content if c.type == "tool_use"]
    return SdkReply(text, calls, (usage.input_tokens, usage.output_tokens), headers[ID], finish)


class Proxy:
    """`knowdo serve` in a process group of its own."""

    def __init__(self, *flags, env=None, log="serve.log"):
        self._log = Path(log).resolve()
        with self._log.open("w") as file:
            self.process = subprocess.Popen(
                [sys.executable, "-m", "knowdo", "serve", "--port", "0", *map(str, flags)],
                stderr=file,
                env={**os.environ, **(env or {})},
                start_new_session=True,
            )
        try:
            eventually(lambda: "Base URL" in self.said or self.process.poll() is not None, 120)
            self.url = self.said.split("Base URL: ")[1].split()[0]
        except BaseException:
            self.kill()
            raise
        self.root = self.url.removesuffix("/v1")

    @property
    def said(self):
        return self._log.read_text()

    def kill(self):
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()

    def __enter__(self):
        return self

    def __exit__(self, *args):
        self.kill()
