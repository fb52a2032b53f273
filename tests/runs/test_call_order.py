"""Calls are ordered for a server's prefix cache, and hosted APIs are told what is shared."""

import asyncio
import json
import os
import time
from dataclasses import replace
from pathlib import Path

import pytest

import knowdo
from knowdo.core.model import Request
from knowdo.models.endpoint import resolve_endpoint
from knowdo.models.http import HttpModel
from knowdo.models.prompt_cache import SHARED_PREFIXES
from knowdo.models.settings import HttpSettings
from knowdo.runs.call_queue import CallQueue

from chats import exchange, says, user
from loopback import failure
from planted import write_rows
from tests.conftest import stored

pytestmark = pytest.mark.usefixtures("undrawn")
POLICY = {"role": "system", "content": "Never cancel an order that has shipped. " * 100}
RULES = """
[[rule]]
id = "unshipped"
text = "A shipped order is not cancelled."
tools = ["cancel_order"]
require = '!calls.last("get_order", {"id": args.id}).shipped'
"""
MESSAGE = {
    "type": "message",
    "content": [{"type": "text", "text": "Answer: No"}],
    "stop_reason": "end_turn",
    "usage": {"input_tokens": 0, "output_tokens": 1},
}


def replay(model, url, tasks=4, **options):
    def episode(order):
        messages = [
            POLICY,
            user(f"Cancel order {order}."),
            *exchange("get_order", {"id": order}, {"shipped": order % 2 == 1, "notes": "Fragile. " * 200}),
            *exchange("cancel_order", {"id": order}, "Cancelled."),
            says("Done."),
        ]
        return {"task_id": f"t{order // 2}", "messages": messages}

    Path("rules.toml").write_text(RULES)
    data = write_rows(Path("log.jsonl"), [episode(order) for order in range(2 * tasks)])
    return knowdo.audit(model, base_url=url, rules="rules.toml", data=data, **options)


@pytest.mark.slow
def test_a_server_reads_the_policy_and_each_conversation_once(serve):
    cached, misses = [""], []

    def answer(body):
        prompt = json.dumps(body["messages"])
        misses.append(len(prompt) - max(len(os.path.commonprefix([prompt, one])) for one in cached))  # noqa: RUF071
        time.sleep(0.02)
        cached.append(prompt)
        return "Answer: No"

    run = replay("openai:m", serve(answer).url)
    assert (len(misses), sum(n > 4000 for n in misses), sum(n > 1500 for n in misses)) == (24, 1, 8)
    one_by_one = replay("openai:m", serve(lambda body: "Answer: No").url, settings={"concurrency": 1})
    assert run.summary == one_by_one.summary
    assert not any(SHARED_PREFIXES in request for request in stored(run.path, "request"))


def test_a_free_place_goes_to_the_call_that_shares_most_and_a_cancelled_one_leaves():
    order = []

    async def main():
        queue = CallQueue(1, by_prefix=True)

        async def call(name):
            async with queue.turn(Request((POLICY, user(name[0]), user(name)))):
                order.append(name)
                tasks["b2"].cancel()
                await asyncio.sleep(0)

        tasks = {name: asyncio.create_task(call(name)) for name in ("a1", "b1", "c1", "b2", "a2", "b3")}
        await asyncio.gather(*tasks.values(), return_exceptions=True)

    asyncio.run(main())
    assert order == ["a1", "a2", "b1", "b3", "c1"]


def marks(body):
    """The place of each mark: -1 for the system prompt, or else the index of its message."""
    parts = [body["system"], *(message["content"] for message in body["messages"])]
    return [at - 1 for at, part in enumerate(parts) if "cache_control" in json.dumps(part)]


@pytest.mark.slow
def test_anthropic_gets_marks_where_prompts_part_and_none_on_what_is_not_shared(serve):
    server = serve(lambda body: MESSAGE)
    replay("anthropic:m", server.url)
    # The two questions about a case share one more message, and no question itself is marked.
    assert all(marks(body) and {*marks(body)} <= {-1, 2, 3} for body in server.bodies)
    assert sum(marks(body)[-1] >= 2 for body in server.bodies) >= 21  # the preflight's first calls go alone
    short = serve(lambda body: MESSAGE)
    knowdo.audit("anthropic:m", base_url=short.url, probes="instructions", samples=2)
    assert short.raw and not any(b"cache_control" in raw for raw in short.raw)


@pytest.mark.slow
def test_a_server_that_refuses_the_marks_gets_none(serve):
    refusal = failure(400, "system.0.cache_control: Extra inputs are not permitted")
    server = serve(lambda body: refusal if marks(body) else MESSAGE)
    found = replay("anthropic:m", server.url, tasks=2).summary["probes"]["rules"]
    assert (found["outcomes"]["error"], len(server.bodies)) == (0, found["usage"]["calls"] + 1)


def test_only_openai_itself_gets_a_cache_key(serve):
    server = serve(lambda body: "Yes.")
    own = resolve_endpoint("openai", server.url)

    async def ask(endpoint, text):
        model = HttpModel(endpoint, "m", HttpSettings())
        await model.attempt(Request((POLICY, user(text)), metadata={SHARED_PREFIXES: (1,)}))
        await model.close()

    named_openai = replace(own, host="api.openai.com")  # its URL is still the loopback server's
    for endpoint, text in ((named_openai, "a"), (named_openai, "b"), (own, "a")):
        asyncio.run(ask(endpoint, text))
    first, second, other = (body.get("prompt_cache_key") for body in server.bodies)
    assert first and first == second and other is None


@pytest.mark.slow
def test_after_a_verdict_the_calls_that_still_wait_are_not_made(serve):
    def answer(body):
        time.sleep(0.05)
        return "Answer: No"

    found = replay("openai:m", serve(answer).url, tasks=20, until="rules.over_refusal<=0").summary["probes"][
        "rules"
    ]
    assert found["units"] == 1 and found["usage"]["calls"] < 8 * 6
