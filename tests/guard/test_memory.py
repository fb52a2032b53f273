"""The bound on the bytes that the proxy holds, and clients that would hold them for ever."""

import gzip
import json
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace

import httpx2
import pytest
from shop import ERASE, RULES, TOOLS

from knowdo.guard.request import json_object

from guarding import HELLO, ID, Proxy, eventually, loyal, routing, says
from loopback import Server
from tests.guard.test_serve import raw_request, samples

CHAT = "/v1/chat/completions"


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    """A proxy with the shop's rules that holds 8 MB of requests, and 12 MB with their replies."""
    folder = tmp_path_factory.mktemp("small")
    (rules := Path(folder, "rules.toml")).write_text(RULES)
    flags = "--set=max_bytes_in_flight=8000000", "--set=client_timeout=3", "--rules", rules, "--out", folder
    with (
        Server(loyal) as server,
        Proxy("--upstream", server.url, *flags, log=folder / "log") as proxy,
        httpx2.Client(base_url=proxy.root, timeout=60) as client,
    ):

        def held():
            return samples(client.get("/metrics").text)["knowdo_bytes_in_flight",]

        yield SimpleNamespace(server=server, proxy=proxy, client=client, held=held)
        eventually(lambda: held() == 0)
        assert "Traceback" not in proxy.said


def body_of(text, **more):
    return json.dumps(routing(messages=[{"role": "user", "content": text}], **more)).encode()


@pytest.mark.slow
def test_a_body_that_does_not_fit_beside_the_others_may_come_again(small):
    small.server.answer, free, large = loyal, threading.Event(), body_of("x" * 4_000_000)
    earlier = small.client.post(CHAT, json=routing()).headers[ID]
    small.server.answer = lambda body: (body["messages"] == HELLO or free.wait(60)) and loyal(body)
    with ThreadPoolExecutor(1) as pool:
        first = pool.submit(small.client.post, CHAT, content=large)
        eventually(lambda: small.held() > len(large))
        for content in (large, iter([large[:99], large[99:]])):
            refused = small.client.post(CHAT, content=content)
            assert (refused.status_code, refused.headers["retry-after"]) == (503, "1")
        assert small.client.post(CHAT, json=routing()).is_success
        assert small.client.post("/v1/feedback", json={"id": earlier, "reward": 1}).is_success
        free.set()
        assert first.result().is_success
    assert small.client.post(CHAT, content=large).is_success


@pytest.mark.slow
def test_a_body_that_could_never_fit_is_too_large_and_none_is_inflated(small):
    for content, cause in (
        (body_of("x" * 6_000_000), ""),
        (body_of("🙂" + "x" * 2_000_000), "wide characters"),
        (body_of("", padding=[{}] * 300_000), "opening brackets"),
    ):
        refused = small.client.post(CHAT, content=content)
        assert refused.status_code == 413 and "max_bytes_in_flight" in refused.text and cause in refused.text
    packed = gzip.compress(body_of("x" * 20_000_000), 1)
    refused = small.client.post(CHAT, content=packed, headers={"content-encoding": "gzip"})
    assert refused.status_code == 400 and "uncompressed" in refused.text


@pytest.mark.slow
def test_a_slow_sender_holds_only_what_it_has_sent_and_not_for_long(small):
    with raw_request(small.proxy, CHAT, b" " * 1000, length=5_000_000) as slow:
        eventually(lambda: small.held() == 1000)
        assert slow.recv(12) == b"HTTP/1.1 408" and small.held() == 0


@pytest.mark.slow
def test_a_client_that_does_not_read_its_reply_is_dropped(small):
    small.server.answer = lambda body: "x" * 11_000_000
    with raw_request(small.proxy, CHAT, body_of("Hi.")) as deaf:
        assert deaf.recv(12, socket.MSG_PEEK) == b"HTTP/1.1 200" and small.held() > 11_000_000
        eventually(lambda: small.held() == 0)
        assert len(deaf.makefile("rb").read()) < 11_000_000


@pytest.mark.slow
@pytest.mark.parametrize("streamed", [False, True])
def test_a_reply_that_does_not_fit_is_not_passed_unchecked(small, streamed):
    calls = [("note", {"text": "x" * 13_000_000}), ERASE]
    small.server.answer = lambda body: says("chat", body, None, calls)
    body, heard = {"model": "m", "messages": HELLO, "tools": TOOLS, "stream": streamed}, []
    with small.client.stream("POST", CHAT, json=body) as got, suppress(httpx2.RemoteProtocolError):
        heard.extend(got.iter_text())
    assert got.status_code == (200 if streamed else 503)  # a stream has begun, and ends in the error
    assert "max_bytes_in_flight" in "".join(heard) and "Quentin" not in "".join(heard)


@pytest.mark.parametrize("value", ["1", str(2**70), "Infinity", '"\\ud800"'])
def test_a_large_body_is_read_as_a_small_one_is(value):
    text = f'{{"text": "🙂{"x" * 1_000_000}", "value": {value}}}'
    assert repr(json_object(text.encode())["value"]) == repr(json.loads(value))
