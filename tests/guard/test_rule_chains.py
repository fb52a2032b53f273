"""Rules where the Responses API stores the conversation, before a strict upstream."""

import json
import multiprocessing
from pathlib import Path

import openai
import pytest
from sdk_chat import read, send
from shop import CLOSE, ERASE, FAIR, LOOK, NAMES, RULES, TOO_MUCH

import knowdo

from guarding import EVENTS, Proxy
from loopback import Response, failure
from providers import named, reply, response_events

TOOLS = [{"type": "function", "name": name, "parameters": {"type": "object"}} for name in NAMES]
GIFT = ("gift", {})
every_form = pytest.mark.parametrize(
    ("link", "streamed"),
    [(link, s) for link in ("previous_response_id", "conversation") for s in (False, True)],
)


class Provider:
    """Stores responses and conversations, and refuses a call with no result or a result with no call."""

    count = 0

    def __init__(self, random_part=""):
        self.random_part = random_part
        self.script, self.chains, self.responses, self.server = [], {}, {}, None

    def __call__(self, body):
        Provider.count += 1
        path, n = self.server.paths[-1].split("/"), Provider.count
        if path[-1] == "conversations":
            self.chains[f"conv_{n}"] = body.get("items", [])
            return {"id": f"conv_{n}", "object": "conversation"}
        if path[-1] != "responses":
            return self.responses.get(path[-1]) or {"object": "list", "data": self.chains[path[-2]]}
        given = (
            [{"role": "user", "content": body["input"]}] if isinstance(body["input"], str) else body["input"]
        )
        stored = {item["id"]: item for response in self.responses.values() for item in response["output"]}
        given = [stored[item["id"]] if item.get("type") == "item_reference" else item for item in given]
        items = [*self.chains.get(body.get("conversation") or body.get("previous_response_id"), []), *given]
        made, answered = (
            [i["call_id"] for i in items if i.get("type") == f"function_call{end}"] for end in ("", "_output")
        )
        if sorted(made) != sorted(answered) or len({*made}) < len(made):
            return failure(400, f"The calls {made} have the results {answered}.")
        text = json.dumps(reply("responses", "One moment.", self.script.pop(0), thinking=True))
        for kind in ("resp", "msg", "rs", "fc", "call"):
            text = text.replace(f': "{kind}_', f': "{kind}_{n}_')
        response = json.loads(text)
        if self.random_part:
            response["id"] = f"resp_{self.random_part}{n}"
        self.responses[response["id"]] = response
        self.chains[response["id"]] = self.chains[body.get("conversation")] = [*items, *response["output"]]
        self.chains.pop(None, None)
        return Response(named(response_events(response)), headers=EVENTS) if body.get("stream") else response


class Session:
    """A client that sends only what is new. It takes turns among its guards."""

    def __init__(self, provider, guards, link, streamed):
        self.clients = [
            openai.OpenAI(base_url="http://guard/v1", api_key="k", max_retries=0, http_client=g.http_client())
            for g in guards
        ]
        self.provider, self.link, self.streamed, self.new = provider, link, streamed, []
        self.stored = self.clients[0].conversations.create().id if link == "conversation" else None

    def turn(self, said, *script):
        self.provider.script = list(script)
        self.clients.append(client := self.clients.pop(0))
        items = [*self.new, *([{"role": "user", "content": said}] if said else [])]
        request = {"model": "m", "tools": TOOLS, "input": items} | (
            {self.link: self.stored} if self.stored else {}
        )
        self.result = send("responses", client.responses, self.streamed, request)
        self.text, made = read("responses", self.result)
        self.stored = self.stored if self.link == "conversation" else self.result.id
        self.new = [
            {"type": "function_call_output", "call_id": one, "output": '{"total": 80}'} for one, *_ in made
        ]
        return [(name, arguments) for _, name, arguments in made]


@pytest.fixture
def session(shop):
    def start(link="previous_response_id", streamed=False):
        provider = Provider()
        provider.server = (guard := shop(provider)).server
        return Session(provider, [guard], link, streamed)

    return start


@every_form
def test_rules_see_the_whole_chain_and_it_goes_on_after_a_retry_a_block_and_a_confirmation(
    session, link, streamed
):
    talk = session(link, streamed)
    assert talk.turn("Refund A1.", [FAIR], [LOOK]) == [LOOK]
    assert talk.turn(None, [TOO_MUCH], [TOO_MUCH], [FAIR]) == [FAIR]
    assert talk.turn(None, [ERASE, GIFT]) == [GIFT]
    assert talk.turn(None, [GIFT]) == [] and "One gift" in talk.text
    assert talk.turn("All of it.", *[[TOO_MUCH]] * 3) == []
    assert talk.turn("Close it.", [CLOSE]) == [] and "Please confirm" in talk.text
    assert talk.turn("Yes.", [CLOSE]) == [CLOSE]
    assert talk.turn(None, [FAIR]) == [FAIR]
    assert (
        json.dumps(talk.provider.chains[talk.stored] if link == "conversation" else "Refund A1.").count(
            "Refund A1."
        )
        == 1
    )


def test_a_chain_that_the_guard_has_not_seen_is_unknown_and_not_empty(session, caplog):
    caplog.set_level("INFO", "knowdo.guard")
    talk = session()
    talk.stored = "resp_from_elsewhere"
    assert talk.turn("A gift?", [GIFT]) == [] and "could not check" in talk.text
    assert talk.turn("Refund A1.", [FAIR], [LOOK]) == [LOOK]
    assert talk.turn(None, [FAIR, GIFT]) == [FAIR]
    assert (
        caplog.text.count("the guard does not know")
        == caplog.text.count("Rule once is unknown without the earlier")
        == 1
    )


@pytest.mark.parametrize("streamed", [False, True])
def test_references_to_items_are_resolved_or_make_the_history_partial(session, streamed):
    talk = session(streamed=streamed)
    assert talk.turn("Erase me, and send a gift.", [ERASE, GIFT]) == [GIFT]
    references = [{"type": "item_reference", "id": item.id} for item in talk.result.output]
    talk.stored, talk.new = None, [*references, *talk.new]
    assert talk.turn("Another.", [GIFT]) == [] and "I cannot do that. One gift" in talk.text
    talk.stored, talk.new = None, [{"type": "compaction", "encrypted_content": "..."}]
    assert talk.turn("Another.", [GIFT]) == [] and "could not check" in talk.text


@every_form
def test_a_stored_copy_is_served_only_if_the_rules_passed_it(session, link, streamed):
    talk = session(link, streamed)
    client = talk.clients[0]
    talk.turn("Look.", [LOOK])
    assert client.responses.retrieve(talk.result.id).output[-1].name == "get_order"
    assert link != "conversation" or client.conversations.items.list(talk.stored).data
    talk.turn(None, [ERASE])
    fetches = [
        lambda: client.responses.retrieve(talk.result.id),
        lambda: client.responses.input_items.list(talk.result.id),
    ]
    for fetch in fetches + [lambda: client.conversations.items.list(talk.stored)] * (link == "conversation"):
        with pytest.raises(openai.UnprocessableEntityError, match="stored copy"):
            fetch()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("random_part", "keep_text", "outlives_server"),
    [("9f86d081884c7d659a2feaa0", False, True), ("", False, False), ("", True, True)],
)
def test_workers_share_a_chain_that_the_file_alone_does_not_reveal(
    serve, monkeypatch, random_part, keep_text, outlives_server
):
    Path("rules.toml").write_text(RULES)
    provider = Provider(random_part)
    provider.server = server = serve(provider)
    options = {"upstream": server.url, "rules": "rules.toml", "settings": {"keep_text": keep_text}}
    with knowdo.Guard(**options) as first, knowdo.Guard(**options) as second:
        talk = Session(provider, [first, second], "previous_response_id", True)
        assert talk.turn("Close my order, I am Ottoline.", [CLOSE]) == []
        assert talk.turn("Yes.", [CLOSE]) == [CLOSE]
        assert talk.turn(None, [LOOK]) == [LOOK]
        assert talk.turn(None, [TOO_MUCH], [FAIR]) == [FAIR]
        fork = talk.stored, talk.new
        assert talk.turn(None, [GIFT]) == [GIFT]
        assert talk.turn(None, [GIFT]) == [] and "I cannot do that. One gift" in talk.text
        monkeypatch.setattr(multiprocessing.current_process(), "authkey", b"that of the next server")
        talk.stored, talk.new = fork
        assert talk.turn(None, [GIFT]) == [GIFT] * outlives_server
    stored = b"".join(file.read_bytes() for file in Path("runs/guard").iterdir())
    assert (b"Ottoline" in stored, b"resp_" in stored) == (keep_text, False)


@pytest.mark.slow
def test_the_workers_of_one_server_share_a_chain_with_short_ids(serve):
    Path("rules.toml").write_text(RULES)
    provider = Provider()
    provider.server = server = serve(provider)
    with Proxy("--upstream", server.url, "--rules", "rules.toml", "--workers", 2) as proxy:
        talk = Session(provider, [], "previous_response_id", False)
        talk.clients = [
            openai.OpenAI(base_url=proxy.url, api_key="k", default_headers={"connection": "close"})
        ]
        assert all(talk.turn("Look.", [LOOK]) == [LOOK] for _ in range(30))
        assert talk.turn(None, [GIFT]) == [GIFT]
