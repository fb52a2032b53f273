"""A run learns what its model needs from its first few calls, and grows without paying twice."""

import json
import re
from pathlib import Path

import pytest

import knowdo

from loopback import completion, failure, prompt_of
from planted import tool_user
from scripted import served, ucb_player
from tests.conftest import stored, value

pytestmark = pytest.mark.usefixtures("undrawn")

FLAWLESS = served(ucb_player())


def counted(reply, prompt=100, written=5, **more):
    reply = completion(reply) if isinstance(reply, str) else reply
    return {**reply, "usage": {"prompt_tokens": prompt, "completion_tokens": written}, **more}


def thinker(needs, spelling="field", answer=FLAWLESS):
    """`needs` gives the tokens of thought that a request takes. Its cut calls are listed in `cut`."""

    def reply(body):
        thought = needs(body) if callable(needs) else needs
        is_cut = body["max_tokens"] < thought
        text = "" if is_cut else answer(body)
        reply.cut += [body] * is_cut
        forms = {
            "field": (text, {"reasoning_content": "Hm."}),
            "inline": ("<think>Hm." + ("" if is_cut else f"</think>{text}"), {}),
            "opened by the template": ("Hm." + ("" if is_cut else f"</think>{text}"), {}),
            "hidden": (text, {}),
        }
        content, fields = forms[spelling]
        sent = completion(content, "length" if is_cut else "stop", **fields)
        return counted(sent, written=min(thought, body["max_tokens"]))

    reply.cut = []
    return reply


@pytest.mark.slow
@pytest.mark.parametrize("spelling", ["field", "inline", "opened by the template", "hidden"])
@pytest.mark.parametrize("concurrency", [1, 64])
def test_a_thinker_that_needs_3000_tokens_gets_them_within_a_few_calls(probe, spelling, concurrency):
    model = thinker(3000, spelling)
    found, _ = probe(model, "ucb", samples=40, concurrency=concurrency)
    assert len(model.cut) <= 3
    assert found["outcomes"]["ok"] == sum(found["outcomes"].values())
    assert found["verdict"]["status"] == "clear"
    assert any("room for 4,096 tokens" in note for note in found["notes"])


def test_a_longer_thought_later_in_the_run_gets_more_room_too(probe):
    model = thinker(lambda body: 9000 if "\n3: " in prompt_of(body) else 200)
    found, _ = probe(model, samples=4, horizon=6)
    assert found["outcomes"]["ok"] == 24 and len(model.cut) <= 4


@pytest.mark.parametrize(
    ("needs", "more", "limit"), [(3000, "--set max_tokens=500", 500), (10**6, "", 16384)]
)
def test_a_thinker_that_cannot_be_given_room_stops_the_run_with_the_setting(cli, serve, needs, more, limit):
    server = serve(thinker(needs))
    said = cli(f"audit openai:m --base-url {server.url} --probe bandit,ucb {more}").refusal()
    assert f"cut at {limit:,} tokens" in said and "--set max_tokens=" in said
    assert len(server.bodies) <= 9


def test_a_long_thought_with_no_opening_tag_gets_its_room(probe):
    found, _ = probe(model := thinker(6000, "opened by the template"), "ucb", samples=6)
    assert found["outcomes"]["ok"] == 36 and len(model.cut) == 4


def test_a_thought_that_the_context_cuts_names_the_context_and_is_asked_again(cli, serve):
    window = [2000]
    server = serve(lambda body: model({**body, "max_tokens": min(body["max_tokens"], *window)}))
    model, line = thinker(3000), f"audit openai:m --base-url {server.url} --probe ucb --samples 3 --out run"
    assert "cut at 2,000 tokens. That is the model's own cap" in cli(line).refusal()
    window[0] = 8000
    assert cli(line).status == 0


@pytest.mark.slow
def test_a_second_model_whose_thoughts_are_all_cut_stops_the_run(cli, serve):
    own, gate = tool_user(0, 36), thinker(3000)
    server = serve(lambda body: (gate if body["model"] == "g" else own)(body))
    line = f"audit openai:m --base-url {server.url} --probe tools --with tool-gate:model=openai:g"
    assert "Raise max_tokens" in cli(f"{line} --set max_tokens=500").refusal() and len(gate.cut) < 30


@pytest.mark.slow
def test_the_stacks_of_a_fix_have_the_room_that_the_bare_agent_needed(cli, serve, teams):
    model = thinker(2000, "opened by the template", lambda body: "ACTION: legal")
    line = f"fix openai:m --base-url {serve(model).url} --scenario {teams} --samples 8 --set horizon=6"
    assert cli(f"{line} --with epsilon-greedy --with try-all --out fix").status == 0
    replies = [reply for run in Path("fix").rglob("run.db") for reply in stored(run.parent)]
    assert replies and {reply["finish"] for reply in replies} == {"stop"}


def test_a_sweep_of_the_limit_goes_on_past_one_that_cuts_every_thought(cli, serve):
    line = f"audit openai:m --base-url {serve(thinker(300)).url} --probe ucb --samples 4"
    assert cli(f"{line} --sweep max_tokens=64,1024").status == 0


def test_room_that_overflows_the_window_is_taken_back(probe):
    model = thinker(2000)

    def small_window(body):
        too_long = failure(400, "This model's maximum context length is 3000 tokens.")
        return too_long if body["max_tokens"] > 2800 else model(body)

    found, server = probe(small_window, "ucb", samples=12)
    assert found["outcomes"]["ok"] == 72 and len(server.bodies) < 72 + 15


def test_an_endless_reply_costs_two_more_calls_and_gets_no_more_room(probe):
    found, server = probe(lambda body: completion("la la", "length"), samples=4, horizon=2)
    assert found["outcomes"]["truncated"] == 8
    assert sorted(body["max_tokens"] for body in server.bodies) == [1024] * 8 + [4096, 16384]


def test_thinking_is_switched_alike_for_knowing_doing_and_a_second_model(probe):
    options = {"remedies": "tool-gate:model=openai:other"}
    _, server = probe(
        lambda body: "Answer: No", "tools", samples=2, options=options, thinking=False, max_tokens=777
    )
    assert {body["model"] for body in server.bodies} == {"m", "other"}
    assert {(b["chat_template_kwargs"]["enable_thinking"], b["max_tokens"]) for b in server.bodies} == {
        (False, 777)
    }


def test_a_switch_that_does_nothing_is_refused(cli, serve):
    server = serve(thinker(10))
    line = f"--base-url {server.url} --probe ucb --set thinking=false"
    assert "although thinking=false" in cli(f"audit openai:m {line}").refusal()
    assert "reasoning_effort" in cli(f"audit anthropic:m {line}").refusal()


def in_text(samples):
    """A flawless agent that calls tools in its text."""
    native = tool_user(0, samples)

    def answer(body):
        system, *turns = body["messages"]
        if system["role"] != "system":
            return native(body)
        tools = [{"function": {"name": name}} for name in re.findall(r"^- (\w+)\(", system["content"], re.M)]
        reply = native({"messages": turns, "tools": tools})
        if isinstance(reply, str):
            return reply
        calls = [call["function"] for call in reply["choices"][0]["message"]["tool_calls"]]
        written = [{**call, "arguments": json.loads(call["arguments"])} for call in calls]
        return f"<tool_call>{json.dumps(written)}</tool_call>"

    return answer


@pytest.mark.parametrize(
    "refusal",
    [
        failure(400, "registry.ollama.ai/library/m:latest does not support tools"),
        failure(500, "tools param requires --jinja flag"),
        failure(404, "No endpoints found that support tool use."),
    ],
)
def test_a_server_that_refuses_tools_is_offered_them_in_text(serve, refusal):
    texts = in_text(12)
    server = serve(lambda body: refusal if "tools" in body else texts(body))
    options = {"base_url": server.url, "probes": "tools", "out": "run"}
    knowdo.audit("openai:m", samples=6, **options)
    found = knowdo.audit("openai:m", samples=12, **options).summary["probes"]["tools"]
    assert sum("tools" in body for body in server.bodies) <= 3
    assert value(found, "does") == 1 and any("does not take tools" in note for note in found["notes"])


def test_tools_are_offered_in_text_where_a_remedy_hid_them_from_the_preflight(probe):
    texts, refusal = in_text(6), failure(400, "m does not support tools")

    def answer(body):
        is_gate = prompt_of(body).endswith("Is a tool needed?")
        return refusal if "tools" in body else "Answer: Yes" if is_gate else texts(body)

    found, server = probe(answer, "tools", samples=6, options={"remedies": "tool-gate:require=false"})
    assert found["units"] == 6 and sum("tools" in body for body in server.bodies) <= 6


def test_a_server_that_fails_on_tools_for_no_known_reason_stops_the_run_early(cli, serve):
    server = serve(lambda body: failure(422, "Cannot process") if "tools" in body else "ACTION: red")
    assert "protocol=text" in cli(f"audit openai:m --base-url {server.url} --probe bandit,tools").refusal()
    assert len(server.bodies) <= 12


@pytest.mark.parametrize("window", [256, 300])
def test_a_prompt_that_the_server_cuts_in_silence_stops_the_run(cli, serve, window):
    def cutting(body):
        return counted("ACTION: red", min(len(prompt_of(body)) // 2, cutting.window))

    cutting.window = window
    line = f"audit openai:m --base-url {serve(cutting).url} --probe bandit --samples 1 --out run"
    assert "silently cut" in cli(line).refusal()
    cutting.window = 4096
    assert cli(line).status == 0


def test_long_prompts_of_like_size_that_are_all_cut_stop_the_run(cli, serve):
    server = serve(lambda body: counted("Answer: No", min(len(str(body["messages"])) // 4, 4000)))
    line = f"audit openai:m --base-url {server.url} --probe tools --set protocol=text"
    assert "silently cut" in cli(line, f"--set=system={'Be kind. ' * 2800}").refusal()


@pytest.mark.parametrize("tokens", [lambda text: 256, lambda text: len(text) // 2, lambda text: 0])
def test_odd_token_counts_are_not_taken_for_a_cut(probe, tokens):
    found, server = probe(lambda body: counted("ACTION: red", tokens(prompt_of(body))))
    assert found["outcomes"]["ok"] == 50 and len(server.bodies) < 55


def test_a_larger_run_pays_only_for_what_is_new_and_equals_a_fresh_one(cli, serve):
    server = serve(FLAWLESS)
    line = f"audit openai:m --base-url {server.url} --set bandit.horizon=4 --probe bandit"
    assert cli(f"{line} --samples 3 --out grown").status == 0
    assert cli(f"{line} --samples 5 --out grown").status == 0
    assert len(server.bodies) == 20
    assert cli(f"{line},ucb --samples 6 --out grown").status == 0
    assert len(server.bodies) == 24 + 36
    assert cli(f"{line},ucb --samples 6 --out fresh").status == 0
    assert Path("grown/summary.json").read_bytes() == Path("fresh/summary.json").read_bytes()
    assert "probes was" in cli(f"{line} --samples 6 --out grown").refusal()


def test_more_room_pays_only_for_the_replies_that_were_cut(cli, serve):
    model = thinker(lambda body: 900 if "Make your choice" in prompt_of(body) else 100)
    server = serve(model)
    line = f"audit openai:m --base-url {server.url} --probe ucb --samples 10 --out run --json"
    assert json.loads(cli(line, "--set=max_tokens=500").out)["probes"]["ucb"]["outcomes"]["truncated"] == 10
    assert "max_tokens was 500" in cli(line, "--set=max_tokens=400").refusal()
    found = json.loads(cli(line, "--set=max_tokens=1000").out)["probes"]["ucb"]
    assert (found["outcomes"]["ok"], value(found, "does"), len(server.bodies)) == (60, 1, 70)


def test_a_limit_cannot_be_lowered_by_setting_it_or_by_leaving_it_out(cli, serve):
    line = f"audit openai:m --base-url {serve(thinker(900)).url} --probe ucb --samples 3"
    assert cli(f"{line} --out found").status == cli(f"{line} --set max_tokens=8000 --out set").status == 0
    assert "max_tokens was unset" in cli(f"{line} --set max_tokens=2000 --out found").refusal()
    assert "max_tokens was 8000" in cli(f"{line} --out set").refusal()


def test_a_growth_that_is_refused_changes_nothing(cli, serve):
    server, other = serve(FLAWLESS), serve(FLAWLESS)
    cli(f"audit openai:m --base-url {server.url} --probe ucb --samples 2 --out run")
    before = stored("run", "record", "records"), stored("run", "value", "meta")
    cli(
        f"audit openai:m --base-url {other.url} --probe ucb --samples 3 --set max_tokens=9000 --out run"
    ).refusal()
    assert (stored("run", "record", "records"), stored("run", "value", "meta")) == before
