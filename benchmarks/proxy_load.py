"""The upstream and the client of proxy.py: raw protocols, to leave the cores to the proxy between them.

Each request has a number that its reply must repeat, so a reply to another request does not pass.
"""

import asyncio
import itertools
import json
import re
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cache

import httptools
import uvloop

KEY = "sk-benchmark-on-loopback"
TEAMS = ["billing", "infra", "legal", "sales"]
PAUSE = 0.005
"""Seconds between a stream's first event and the rest."""
STEP = 0.06
"""Seconds between the events of a stream in a crowd."""
TIMEOUT = 60

_BLANK, _NUMBERS = b"#########", itertools.count(10**8)
_ASKED = re.compile(rb"Ticket (\d{9}), crowd (\d+)")
_NOTE = "Ticket #########: the café was charged twice for March, and asks for a refund to the same card."
_ARGUMENTS = json.dumps({"team": TEAMS[0], "note": _NOTE}, ensure_ascii=False)
_HEAD = {"id": "chatcmpl-#########", "created": 1_767_225_600, "model": "gpt-4o-mini"}
_USAGE = {"prompt_tokens": 480, "completion_tokens": 32, "total_tokens": 512}


def _json(value: object) -> bytes:
    return json.dumps(value, ensure_ascii=False).encode()


def _call(arguments: str) -> dict:
    return {"id": "call_1", "type": "function", "function": {"name": "route", "arguments": arguments}}


def _whole() -> bytes:
    message = {"role": "assistant", "content": None, "tool_calls": [_call(_ARGUMENTS)]}
    choices = [{"index": 0, "message": message, "finish_reason": "tool_calls"}]
    return _json(_HEAD | {"object": "chat.completion", "choices": choices, "usage": _USAGE})


def _events() -> list[bytes]:
    def event(delta: dict | None, finish: str | None = None, **more: object) -> bytes:
        choices = [] if delta is None else [{"index": 0, "delta": delta, "finish_reason": finish}]
        return b"data: %s\n\n" % _json(_HEAD | {"object": "chat.completion.chunk", "choices": choices} | more)

    pieces = re.findall(r"#{9}|[^#]{1,7}", _ARGUMENTS)
    return [
        event({"role": "assistant", "tool_calls": [{"index": 0} | _call("")]}),
        *(event({"tool_calls": [{"index": 0, "function": {"arguments": piece}}]}) for piece in pieces),
        event({}, "tool_calls"),
        event(None, usage=_USAGE),
        b"data: [DONE]\n\n",
    ]


WHOLE, EVENTS = _whole(), _events()
STREAM = b"".join(EVENTS)


class Upstream(asyncio.Protocol):
    """A stream in a crowd of N goes past its first event only once N are open."""

    waiting: list[asyncio.Future] = []  # noqa: RUF012
    streams: set[asyncio.Task] = set()  # noqa: RUF012

    def connection_made(self, transport) -> None:
        self.transport, self.parser, self.body = transport, httptools.HttpRequestParser(self), []

    def data_received(self, data: bytes) -> None:
        self.parser.feed_data(data)

    def on_body(self, data: bytes) -> None:
        self.body.append(data)

    def on_message_complete(self) -> None:
        body, self.body = b"".join(self.body), []
        if not (asked := _ASKED.search(body, max(body.rfind(b"Ticket "), 0))):
            self.transport.write(b"HTTP/1.1 404 Not Found\r\ncontent-length: 0\r\n\r\n")
        elif b"include_usage" in body:
            self.streams.add(task := asyncio.create_task(self.stream(asked[1], int(asked[2]))))
            task.add_done_callback(self.streams.discard)
        else:
            head = b"HTTP/1.1 200 OK\r\ncontent-type: application/json\r\ncontent-length: %d\r\n\r\n"
            self.transport.write(head % len(WHOLE) + WHOLE.replace(_BLANK, asked[1]))

    async def stream(self, number: bytes, crowd: int) -> None:
        first, *rest = (b"%x\r\n%s\r\n" % (len(e), e.replace(_BLANK, number)) for e in EVENTS)
        head = b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\ntransfer-encoding: chunked\r\n\r\n"
        self.transport.write(head + first)
        if crowd and not await self.gathered(crowd):
            return self.transport.close()
        for piece in rest if crowd else [b"".join(rest)]:
            await asyncio.sleep(STEP if crowd else PAUSE)
            if self.transport.is_closing():
                return
            self.transport.write(piece)
        self.transport.write(b"0\r\n\r\n")

    async def gathered(self, crowd: int) -> bool:
        self.waiting.append(own := asyncio.get_running_loop().create_future())
        if len(self.waiting) == crowd:
            for one in self.waiting:
                one.set_result(None)
        await asyncio.wait([own], timeout=TIMEOUT / 2)
        self.waiting.remove(own)
        return own.done()


def _earlier(exchanges: int) -> Iterator[dict]:
    """Four messages each: a question, a look-up, its result and an answer."""
    for n in range(exchanges):
        invoices = [{"month": month, "total": 19.5, "paid": True} for month in range(1, 9)]
        account = {"id": f"A{n}", "plan": "café", "open": True, "teams": TEAMS[:3], "invoices": invoices}
        function = {"name": "get_account", "arguments": json.dumps({"id": f"A{n}"})}
        yield {"role": "user", "content": f"What do you have on account A{n}? I am asking for its owner."}
        yield {"role": "assistant", "tool_calls": [{"id": f"c{n}", "type": "function", "function": function}]}
        yield {"role": "tool", "tool_call_id": f"c{n}", "content": json.dumps(account)}
        yield {"role": "assistant", "content": f"Account A{n} is open, and all eight invoices are paid."}


@cache
def _request(size: int, streamed: bool, crowd: int, length: int) -> bytes:
    team = {"type": "string", "enum": TEAMS, "description": "The team that should take the ticket."}
    note = {"type": "string", "description": "One sentence for that team."}
    parameters = {"type": "object", "properties": {"team": team, "note": note}, "required": ["team"]}
    tool = {"name": "route", "description": "Send a ticket to a team.", "parameters": parameters}
    policy = "Read the ticket, and send it to the team that will resolve it soonest.\n" * 10
    line = 'The invoice for March lists "Café plan" twice, and both were charged.\n'
    text = line * ((size - 1250) // (len(_json(line)) - 2)) + f"Ticket #########, crowd {crowd}"
    earlier = [*_earlier(length)][: length - 2] if length > 2 else []
    if earlier and earlier[-1].get("tool_calls"):  # a call needs its result
        earlier[-1] = {"role": "assistant", "content": "Let me have the ticket."}
    messages = [{"role": "system", "content": policy}, *earlier, {"role": "user", "content": text}]
    body = {"model": "gpt-4o-mini", "messages": messages, "tools": [{"type": "function", "function": tool}]}
    return _json(body | ({"stream": True, "stream_options": {"include_usage": True}} if streamed else {}))


@dataclass
class Reply:
    """Times are those of `perf_counter`. A status of 0 is a connection that broke or stalled."""

    start: float
    first: float = 0.0
    end: float = 0.0
    status: int = 0
    id: str = ""
    body: bytearray = field(default_factory=bytearray)
    team: str | None = None
    """None unless the reply is a correct 200."""
    exact: bool = False
    """Byte for byte what the upstream sent."""


class Client(asyncio.Protocol):
    """One kept-alive connection, opened again if it breaks."""

    def __init__(self, port: int) -> None:
        self.port, self.transport, self.done = port, None, None

    async def chat(self, size: int = 2000, streamed: bool = False, crowd: int = 0, length: int = 2) -> Reply:
        number = b"%d" % next(_NUMBERS)
        reply = await self.post(
            b"chat/completions", _request(size, streamed, crowd, length).replace(_BLANK, number)
        )
        if reply.status == 200:
            reply.exact = reply.body == (STREAM if streamed else WHOLE).replace(_BLANK, number)
            reply.team = TEAMS[0] if reply.exact else _team(reply.body, streamed, number.decode())
        return reply

    async def post(self, path: bytes, body: bytes) -> Reply:
        loop = asyncio.get_running_loop()
        if not self.transport:
            await loop.create_connection(lambda: self, "127.0.0.1", self.port)
        head = (
            b"POST /v1/%s HTTP/1.1\r\nhost: 127.0.0.1:%d\r\nauthorization: Bearer %s\r\n"
            b"content-type: application/json\r\ncontent-length: %d\r\n\r\n"
        )
        data = head % (path, self.port, KEY.encode(), len(body)) + body
        self.done, stalled = loop.create_future(), loop.call_later(TIMEOUT, self.transport.abort)
        self.reply = Reply(time.perf_counter())
        self.transport.write(data)
        await self.done
        stalled.cancel()
        return self.reply

    def close(self) -> None:
        if self.transport:
            self.transport.close()

    def connection_made(self, transport) -> None:
        self.transport, self.parser = transport, httptools.HttpResponseParser(self)

    def connection_lost(self, error: Exception | None) -> None:
        self.transport = None
        if self.done and not self.done.done():
            self._finish(0)

    def data_received(self, data: bytes) -> None:
        self.parser.feed_data(data)

    def on_header(self, name: bytes, value: bytes) -> None:
        if name == b"x-knowdo-decision-id":
            self.reply.id = value.decode()

    def on_body(self, data: bytes) -> None:
        self.reply.body += data
        if not self.reply.first and b"\n\n" in self.reply.body:
            self.reply.first = time.perf_counter()

    def on_message_complete(self) -> None:
        self._finish(self.parser.get_status_code())

    def _finish(self, status: int) -> None:
        self.reply.end, self.reply.status = time.perf_counter(), status
        self.done.set_result(None)


def _team(body: bytearray, streamed: bool, number: str) -> str | None:
    """Of a reply that was written anew, if all but the team means what the upstream's did."""
    try:
        *events, done, after = body.decode().split("\n\n") if streamed else (body.decode(), "", "")
        parts = [json.loads(event.removeprefix("data: ")) for event in events]
        choices = [choice for part in parts for choice in part["choices"]]
        messages = [choice["delta" if streamed else "message"] for choice in choices]
        calls = [call["function"] for message in messages for call in message.get("tool_calls") or ()]
        arguments = json.loads("".join(call.get("arguments", "") for call in calls))
        correct = (
            (done, after) == ("data: [DONE]" * streamed, "")
            and calls[0]["name"] == "route"
            and arguments["note"] == _NOTE.replace(_BLANK.decode(), number)
            and [c["finish_reason"] for c in choices if c.get("finish_reason")] == ["tool_calls"]
            and _USAGE.items() <= parts[-1]["usage"].items()
        )
        return arguments["team"] if correct and arguments["team"] in TEAMS else None
    except (ValueError, LookupError, TypeError, AttributeError):
        return None


async def serve(port: int) -> None:
    server = await asyncio.get_running_loop().create_server(Upstream, "127.0.0.1", port, backlog=2048)
    await server.serve_forever()


if __name__ == "__main__":
    uvloop.run(serve(int(sys.argv[1])))
