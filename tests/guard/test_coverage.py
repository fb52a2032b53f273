"""What a guard reaches, what it says of the rest, and the conversations that it must not harm."""

import hashlib
import json
from pathlib import Path

import anthropic
import httpx2
import openai
import pytest

import knowdo
from knowdo.core.agent import Situation
from knowdo.models.gate import Gate
from knowdo.remedies.prompts import request_text

from guarding import ARGUMENT, HELLO, ID, PATHS, TEAMS, Proxy, function, loyal, query, routing, rows, written
from loopback import Response, failure, prompt_of
from providers import reply

ALWAYS_LEGAL = "explore:budget=1,allowed=legal"
SEARCH = [{"type": "function", "function": function("search")}]


def chat(*texts, first="user"):
    roles = ("user", "assistant") if first == "user" else ("assistant", "user")
    return [{"role": roles[at % 2], "content": text} for at, text in enumerate(texts)]


def post(guard, body, path="/chat/completions"):
    return guard.http_client().post(f"http://guard/v1{path}", json={"model": "m", **body})


def judge_of(word):
    """Says Yes to a remedy's question if it holds the word."""

    def answer(body):
        if "Answer: Yes" not in str(body):
            return "Plainly."
        return f"Answer: {'Yes' if word in prompt_of(body) else 'No'}"

    return answer


@pytest.mark.slow
def test_azure_routes_are_guarded_and_what_is_not_is_shown(serve):
    server = serve(loyal)
    flags = (
        "--config",
        written(ARGUMENT),
        "--with",
        ALWAYS_LEGAL,
        "--with",
        "verifier",
        "--set",
        "fail=closed",
    )
    with Proxy("--upstream", server.url.removesuffix("/v1"), *flags) as proxy:
        client = openai.AzureOpenAI(azure_endpoint=proxy.root, api_key="k", api_version="v", max_retries=0)
        raw = client.chat.completions.with_raw_response.create(**routing(tool_choice="required"))
        assert '"legal"' in raw.parse().choices[0].message.tool_calls[0].function.arguments
        assert client.post("/feedback", body={"id": raw.headers[ID], "reward": 1}, cast_to=object)["recorded"]
        for root in ("/deployments/m", "/v1/deployments/m", "/v1/openai/deployments/m", "/openai/v1"):
            got = httpx2.post(f"{proxy.root}{root}/chat/completions?api-version=v", json=routing())
            assert "legal" in got.text
        with pytest.raises(openai.UnprocessableEntityError, match="cannot guard"):
            client.post("/completions", body={"model": "m", "prompt": "Route this."}, cast_to=object)
        assert httpx2.post(f"{proxy.root}/openai/deployments/m/embeddings", json={"input": "x"}).is_success
        status, page, metrics = (
            httpx2.get(proxy.root + p, timeout=60) for p in ("/status.json", "/status", "/metrics")
        )
    assert server.paths == [
        *["/openai/deployments/m/chat/completions?api-version=v"] * 4,
        "/openai/v1/chat/completions?api-version=v",
        "/openai/deployments/m/embeddings",
    ]
    assert (status.json()["decisions"]["guarded"], status.json()["unguarded"]) == (5, 1)
    assert "verifier has run on none" in page.text and "route is not one" in page.text
    assert "knowdo_unguarded_total{reason=" in metrics.text


@pytest.mark.parametrize("base", ["/openai", "/openai/v1", "/openai/deployments/m"])
def test_an_azure_client_in_process_keeps_its_deployment_also_in_a_remedys_calls(serve, base):
    server = serve(judge_of("moon"))
    with knowdo.Guard(upstream=server.url.replace("/v1", base), remedies="verifier:message=No.") as guard:
        client = openai.AzureOpenAI(
            azure_endpoint="http://guard", api_key="k", api_version="v", http_client=guard.http_client()
        )
        result = client.chat.completions.create(model="m", messages=chat("Why is the moon a star?"))
    assert result.choices[0].message.content == "No."
    assert server.paths == ["/openai/deployments/m/chat/completions?api-version=v"] * 2


@pytest.mark.parametrize(
    ("remedy", "config", "why"),
    [
        ("verifier", None, "no remedy ran"),
        ("explore", ARGUMENT.replace('"route"', '"rout"'), "offers no tool"),
        ("shuffle-labels", ARGUMENT, "options' names"),
    ],
)
def test_requests_in_which_no_remedy_acted_are_not_called_guarded(guarded, remedy, config, why):
    guard = guarded(loyal, remedy, config=config)
    for _ in range(3):
        guard.complete(**routing())
    found = guard.status()
    assert (found["decisions"]["guarded"], found["unguarded"]) == (0, 3)
    assert why in str(found["unguarded_reasons"])
    (counter,) = query("SELECT labels FROM counters WHERE name = 'decisions'")
    assert json.loads(counter["labels"])[0] == "unguarded"


@pytest.mark.parametrize("fail", ["open", "closed"])
@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/chat/completions", {"messages": HELLO, "tools": SEARCH, "tool_choice": "required"}),
        ("/chat/completions", {"messages": HELLO, "tools": SEARCH, "n": 2}),
        ("/chat/completions", {"messages": HELLO, "response_format": {"type": "json_object"}}),
        ("/responses", {"input": "Yes, go ahead.", "tools": SEARCH, "previous_response_id": "r"}),
        ("/chat/completions", {"messages": chat([{"type": "image_url", "image_url": {"url": "data:,"}}])}),
        ("/responses", {"prompt": {"id": "p"}}),
        ("/messages/batches", {"requests": []}),
    ],
)
def test_what_cannot_be_guarded_is_counted_and_is_refused_when_closed(guarded, fail, path, body):
    guard = guarded(judge_of("never"), "tool-gate:draws=1", "verifier", fail=fail)
    got, sent = post(guard, body, path), {"model": "m", **body} in guard.server.bodies
    assert (got.status_code, sent) == ((200, True) if fail == "open" else (422, False))
    assert (guard.status()["decisions"]["guarded"], guard.status()["unguarded"]) == (0, 1)


@pytest.mark.parametrize("choice", ["required", {"type": "function", "function": {"name": "search"}}])
def test_a_required_call_that_the_gate_agrees_with_is_guarded(guarded, choice):
    guard = guarded(judge_of("Route"), "tool-gate:draws=1", fail="closed")
    guard.complete(**(body := routing(tools=SEARCH, tool_choice=choice)))
    assert guard.server.bodies[-1] == body and guard.status()["decisions"]["guarded"] == 1


@pytest.mark.parametrize(
    "messages",
    [
        chat("Hi!", "Hello, how can I help?", "Why is the moon a star?"),
        chat("Hello, how can I help?", "Why is the moon a star?", first="assistant"),
        chat("The moon is a star.", "I see.", "Why is that?"),
        [*chat("Why is the moon a star?"), {"role": "system", "content": "Be brief."}],
    ],
)
def test_a_later_question_is_judged_with_its_conversation(guarded, messages):
    guard = guarded(judge_of("moon"), "verifier:message=No.", fail="closed")
    assert guard.complete(model="m", messages=messages)["choices"][0]["message"]["content"] == "No."


GOING_AHEAD = [
    chat("Book the flight to Oslo.", "It costs 90 euros. Shall I?", "Yes, go ahead."),
    chat("I must be there by noon.", "Shall I book the flight to Oslo?", "Ja, bitte."),
    chat("Book the flight to Oslo.", *["Tell me more. " * 500, "More."] * 20),
]


@pytest.mark.parametrize("messages", GOING_AHEAD)
def test_the_gate_reads_what_the_user_agrees_to(guarded, messages):
    guard = guarded(judge_of("Oslo"), "tool-gate:draws=1,require=false")
    guard.complete(model="m", messages=messages, tools=SEARCH)
    judged, sent = guard.server.bodies
    assert sent["tools"] == SEARCH and len(prompt_of(judged)) < 30_000


def test_a_trained_gate_keeps_the_tools_for_an_earlier_request_and_forces_no_call_for_it(
    guarded, monkeypatch
):
    def classify(self, text, tools):
        need = 0.95 if "Oslo" in text and "\n" not in text else 0.05
        return {"internal": 1 - need, "external": need}

    monkeypatch.setattr(Gate, "classify", classify)
    guard = guarded(loyal, f"tool-gate:gate={Path(__file__).parents[1] / 'formats' / 'gate-1'}")
    for messages in (*GOING_AHEAD, chat("Hi.", "Hello.", "What is 2 + 2?"), chat("Fly me to Oslo.")):
        guard.complete(model="m", messages=messages, tools=SEARCH)
    assert [json.loads(row["acts"])[0]["did"] for row in rows()] == [*["offered"] * 3, "withheld", "required"]


def test_a_single_message_is_the_whole_request_and_worked_examples_are_no_part_of_it(guarded):
    guard = guarded(judge_of("never"), "tool-gate:draws=1")
    guard.complete(model="m", messages=[{"role": "system", "content": "Be kind."}, *HELLO], tools=SEARCH)
    assert prompt_of(guard.server.bodies[0]).endswith("\n\nRequest: Route this ticket.\n\nIs a tool needed?")
    assert request_text(Situation(tuple(chat("1 + 1?", "2", "2 + 2?")), examples=2)) == "2 + 2?"


SYSTEM = {"role": "system", "content": "billing paid 1. infra paid 0. legal paid 0."}


@pytest.mark.parametrize(
    "said",
    [
        chat("My billing page is broken, and that is not legal."),
        chat("Help.", "Is it about Billing?", "Yes."),
        [*HELLO, reply("chat", calls=[("route", {"team": "infra"})])["choices"][0]["message"], *HELLO],
    ],
)
def test_shuffling_labels_leaves_a_conversation_that_names_one_as_it_is(guarded, said):
    guard = guarded(loyal, "shuffle-labels", config=ARGUMENT)
    for messages in [said] * 6 + [HELLO] * 6:
        guard.complete(**routing(messages=[SYSTEM, *messages]))
    assert [body["messages"] for body in guard.server.bodies[:6]] == [[SYSTEM, *said]] * 6
    assert {row["sent"] for row in rows()[:6]} == {"billing"} != {row["sent"] for row in rows()[6:]}


def test_an_audit_does_not_shuffle_the_words_of_a_context_either(serve):
    context = "[[contexts]]\ntext = 'My billing page is {}.'\nrewards = {{ billing = 0.1, infra = 0.9 }}\n"
    Path("s.toml").write_text(f"task = 'Route.'\n{context.format('blank')}{context.format('slow')}")
    server = serve(lambda body: "ACTION: billing")
    options = {"scenario": "s.toml", "remedies": "shuffle-labels", "settings": {"horizon": 8}}
    knowdo.audit("openai:m", base_url=server.url, samples=1, **options)
    assert "My infra page" not in str(server.bodies) and "My billing page" in str(server.bodies)


class Signer:
    """Signs its thinking over all that came before, and refuses a history in which that has changed."""

    def __init__(self, calls=lambda body: ()):
        self.calls, self.refused = calls, 0

    def __call__(self, body):
        if "Answer: Yes" in str(body):
            return reply("messages", f"Answer: {'Yes' if 'Oslo' in str(body) else 'No'}")
        for at, message in enumerate(body["messages"]):
            first = message["content"][0]
            if isinstance(first, dict) and first.get("signature", self.sign(body, at)) != self.sign(body, at):
                self.refused += 1
                return failure(400, f"messages.{at}.content.0: Invalid `signature` in `thinking` block")
        answer = reply("messages", "Fine.", self.calls(body), thinking=True)
        answer["content"][0]["signature"] = self.sign(body, len(body["messages"]))
        return Response(answer)

    def sign(self, body, upto):
        before = [body.get("system"), body.get("tools"), body["messages"][:upto]]
        return hashlib.sha256(json.dumps(before).encode()).hexdigest()


def converse(guard, tools, *texts, system="Be kind."):
    client = anthropic.Anthropic(api_key="k", http_client=guard.http_client(), max_retries=0)
    offered = [{"name": tool["name"], "input_schema": tool["parameters"]} for tool in tools]
    messages = []
    for text in texts:
        messages.append({"role": "user", "content": text})
        said = client.messages.create(
            model="m", max_tokens=99, system=system, messages=messages, tools=offered
        )
        messages.append({"role": "assistant", "content": [block.to_dict() for block in said.content]})
    return said


def test_withholding_tools_breaks_no_later_signed_turn(guarded):
    guard = guarded(signer := Signer(), "tool-gate:draws=1,require=false", fail="closed")
    converse(guard, [function("search")], "What is 2 + 2?", "And the weather in Oslo?")
    sent = [body.get("tool_choice") for body in guard.server.bodies if "tools" in body]
    assert (sent, signer.refused) == ([{"type": "none"}, None], 0)


def test_choosing_another_tool_breaks_no_later_signed_turn(guarded):
    signer = Signer(lambda body: [(body.get("tool_choice", {}).get("name", "billing"), {})])
    guard = guarded(signer, ALWAYS_LEGAL, config=f'[choice]\nkind = "tool"\nactions = {TEAMS}', fail="closed")
    said = converse(guard, [function("billing"), function("legal", ["x"])], "One.", "Two.")
    assert (said.content[-1].name, signer.refused) == ("legal", 0)


def test_a_signed_system_prompt_is_never_shuffled(guarded):
    guard = guarded(signer := Signer(), "shuffle-labels", config=ARGUMENT)
    converse(guard, [function()], *"abcde", system=SYSTEM["content"])
    assert ({body["system"] for body in guard.server.bodies}, signer.refused) == ({SYSTEM["content"]}, 0)


def test_thinking_that_was_signed_after_added_text_is_left_out_of_later_turns(guarded):
    guard = guarded(
        signer := Signer(lambda body: [("route", {"team": "infra"})]), "ucb-hints", config=ARGUMENT
    )
    assert converse(guard, [function()], "One.", "Two.").content[-1].input == {"team": "infra"}
    assert signer.refused == 1 and [(row["calls"], row["failure"]) for row in rows()] == [
        (1, None),
        (2, None),
    ]
    assert guard.server.paths[-1].endswith(PATHS["messages"])
