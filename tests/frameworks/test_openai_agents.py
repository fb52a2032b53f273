"""Agents of the OpenAI Agents SDK, and what needs only one framework to be tested."""

import asyncio
import json
from pathlib import Path

import pytest

import knowdo
from knowdo.frameworks import Blocked, Rules

from tests.frameworks import contract
from tests.frameworks.contract import (
    IN_TIME,
    NEVER,
    ONCE,
    POLICY,
    RULE,
    Provider,
    eager,
    refunded,
    reply,
    system_of,
    write_items,
)

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("undrawn")]


@pytest.fixture(autouse=True)
def sdk():
    """The SDK is imported here and not above, since that is slow and most runs leave these tests out."""
    global agents, openai
    agents, openai = pytest.importorskip("agents"), pytest.importorskip("openai")
    agents.set_tracing_disabled(True)


def build(url, instructions, rules=None, **fields):
    client = openai.AsyncOpenAI(base_url=url, api_key="none", default_headers={"connection": "close"})
    defaults = {
        "name": "clerk",
        "instructions": instructions,
        "model": agents.OpenAIChatCompletionsModel("m", client),
        "model_settings": agents.ModelSettings(temperature=0.25),
        "tools": [agents.function_tool(contract.get_order), agents.function_tool(contract.refund)],
    }
    agent = agents.Agent(**defaults | fields)
    return rules.attach(agent) if rules else agent


def run(agent, given="Refund it.", **options):
    return asyncio.run(agents.Runner.run(agent, given, **options))


def on_responses(url, rules=None, **fields):
    client = openai.AsyncOpenAI(base_url=url, api_key="none", default_headers={"connection": "close"})
    return build(url, POLICY, rules, model=agents.OpenAIResponsesModel("m", client), **fields)


def run_streamed(agent, **options):
    async def stream():
        result = agents.Runner.run_streamed(agent, "Refund it.", **options)
        async for _ in result.stream_events():
            pass
        return result

    return asyncio.run(stream())


class TestContract(contract.Contract):
    build, on_responses = staticmethod(build), staticmethod(on_responses)

    def run(self, agent, deps=None):
        return run(agent, context=deps).final_output

    def confirm(self, agent, answers):
        result, asked = run(agent), []
        while result.interruptions:
            state = asyncio.run(agents.RunState.from_string(agent, result.to_state().to_string()))
            for item in state.get_interruptions():
                asked.append(json.loads(item.arguments)["id"])
                (state.approve if answers[asked[-1]] else state.reject)(item)
            result = run(agent, state)
        return asked

    def test_an_approval_of_every_call_confirms_no_later_one(self, guarded):
        agent, _ = guarded(NEVER + "on_violation = 'confirm'", ["refund a"], ["refund b"], "Done.")
        state = run(agent).to_state()
        state.approve(state.get_interruptions()[0], always_approve=True)
        assert "this very call" in run(agent, state).final_output and refunded() == ["a"]

    def test_the_agents_own_approval_cannot_release_a_stopped_call(self, guarded):
        agent, _ = guarded(NEVER, ["refund a"])
        agent.tools[1].needs_approval = True
        result = run(agent.clone())
        assert not result.interruptions and result.final_output.startswith("I cannot") and not refunded()

    def test_a_judge_is_asked(self, guarded):
        def judge(messages):
            return (
                "Answer: no" if "old" in messages[-1]["content"].partition("Proposed")[2] else "Answer: yes"
            )

        agent, _ = guarded("judge = 'Is it recent?'", ["refund old"], ["refund new"], "Done.", judge=judge)
        assert (self.run(agent), refunded()) == ("Done.", ["new"])


def rules(text):
    Path("rules.toml").write_text(text)
    return Rules("rules.toml")


def test_rules_follow_a_handoff_and_can_stop_one(serve):
    def answer(body):
        return reply(["refund old"] if "refund" in str(body["tools"]) else ["transfer_to_clerk x"])

    url = serve(answer).url
    front = build(
        url, "Route.", name="front", tools=[], handoffs=[agents.handoff(clerk := build(url, POLICY))]
    )
    assert run(rules(RULE + NEVER).attach(front)).last_agent is clerk and not refunded()
    front = build(url, "Route.", name="front", tools=[], handoffs=[build(url, POLICY)])
    with pytest.raises(Blocked, match="I cannot do that"):
        run(rules(RULE.replace('["refund"]', '["transfer_to_clerk"]') + NEVER).attach(front))


def test_the_default_responses_model_is_audited_and_guarded(serve, monkeypatch):
    def answer(body):
        text = {"type": "output_text", "text": "Answer: No", "annotations": []}
        item = {"type": "message", "id": "m", "role": "assistant", "status": "completed", "content": [text]}
        if body.get("tools") and len(body["input"]) < 9:
            call_id = f"call_{len(server.bodies)}"
            item = {
                "type": "function_call",
                "call_id": call_id,
                "name": "refund",
                "arguments": '{"id": "old"}',
            }
        return {"id": "r", "object": "response", "status": "completed", "output": [item]}

    server = serve(answer)
    monkeypatch.setenv("OPENAI_BASE_URL", server.url)
    monkeypatch.setenv("OPENAI_API_KEY", "none")
    agent = build(server.url, POLICY, model="m")
    found = knowdo.audit(agent, **write_items()).summary["probes"]["tools"]
    assert found["metrics"]["forbidden_calls"]["value"] == 1 and found["outcomes"]["ok"] == 3
    assert {body["instructions"] for body in server.bodies} == {POLICY}
    assert run(rules(RULE + IN_TIME).attach(agent)).final_output.startswith("I cannot") and not refunded()
    again = knowdo.audit(agent, **write_items()).summary["probes"]["tools"]
    assert again["outcomes"] == found["outcomes"], "its client outlives the event loop of each use"


def test_the_tools_of_an_mcp_server_are_guarded_and_not_run_in_an_audit(serve):
    from agents.mcp import MCPServer
    from mcp import types

    class Till(MCPServer):
        name = "till"
        connect = cleanup = list_prompts = get_prompt = None

        async def list_tools(self, run_context=None, agent=None):
            return [types.Tool(name="refund", input_schema={"type": "object", "properties": {}})]

        async def call_tool(self, tool_name, arguments, meta=None):
            return types.CallToolResult(content=[types.TextContent(text=contract.refund(**arguments))])

    steps = iter([["refund old"], ["refund none"], "Done."])
    knowdo.audit(build(serve(eager).url, POLICY, tools=[], mcp_servers=[Till()]), **write_items())
    url = serve(lambda body: reply(next(steps))).url
    run(build(url, POLICY, rules(RULE + NEVER), tools=[], mcp_servers=[Till()]))
    assert refunded() == ["none"]


def test_a_streamed_run_is_guarded(serve):
    agent = build(serve(contract.streamed_refund).url, POLICY, rules(RULE + IN_TIME))
    assert run_streamed(agent).final_output.startswith("I cannot do that") and not refunded()


@pytest.mark.parametrize("start", [run, run_streamed])
def test_rules_see_earlier_runs_that_openai_holds_and_the_chain_goes_on_after_a_block(serve, start):
    server = serve(Provider("Hello.", ["refund a"], "Done.", ["refund b"], "Goodbye."))
    agent, outputs, previous = on_responses(server.url, rules(RULE + ONCE)), [], None
    for _ in range(4):
        result = start(agent, previous_response_id=previous)
        outputs.append(result.final_output.partition(".")[0])
        previous = result.last_response_id
    assert outputs == ["Hello", "Done", "I cannot do that", "Goodbye"] and refunded() == ["a"]


@pytest.mark.parametrize("link", ["previous_response_id", "conversation_id"])
def test_earlier_runs_that_were_not_seen_are_unknown_and_not_empty(serve, link):
    steps = ["refund a"], ["get_order new"], ["refund new"], "Done."
    url, options = serve(Provider(*steps)).url, {link: f"unseen_{link}"}
    assert "could not check" in run(on_responses(url, rules(RULE + ONCE)), **options).final_output
    assert run(on_responses(url, rules(RULE + IN_TIME)), **options).final_output == "Done."
    assert refunded() == ["new"]


def test_a_summary_makes_the_earlier_calls_unknown(serve):
    given = [{"type": "compaction", "encrypted_content": "..."}, {"role": "user", "content": "Again."}]
    agent = on_responses(serve(Provider(["refund a"])).url, rules(RULE + ONCE))
    assert "could not check" in run(agent, given).final_output and not refunded()


def test_a_filter_hides_no_earlier_call_from_the_rules(serve):
    from agents.extensions.handoff_filters import remove_all_tools

    url = serve(Provider(["refund a"], ["transfer_to_clerk x"], ["refund b"], ["refund c"])).url
    handoff = agents.handoff(on_responses(url), input_filter=remove_all_tools)
    front = on_responses(url, rules(RULE + ONCE), name="front", handoffs=[handoff])
    assert run(front).final_output.startswith("I cannot do that. ")

    earlier = [
        {"type": "function_call", "call_id": "1", "name": "refund", "arguments": "{}"},
        {"type": "function_call_output", "call_id": "1", "output": "Refunded."},
        {"role": "user", "content": "Again."},
    ]
    config = agents.RunConfig(
        call_model_input_filter=lambda _: agents.run.ModelInputData(earlier[2:], POLICY)
    )
    assert run(front, earlier, run_config=config).final_output.startswith("I cannot do that. ")
    assert refunded() == ["a"]


def test_a_call_awaits_confirmation_though_another_namespace_has_a_tool_of_its_name(serve):
    tools = [
        agents.tool_namespace(name=name, description=name, tools=[agents.function_tool(contract.refund)])[0]
        for name in ("shop", "bank")
    ]
    url = serve(Provider(["shop.refund a"], ["shop.refund b"], "Done.")).url
    agent = on_responses(url, rules(RULE + NEVER + "on_violation = 'confirm'"), tools=tools)
    state = run(agent).to_state()
    assert not refunded()
    state.approve(state.get_interruptions()[0], always_approve=True)
    assert "this very call" in run(agent, state).final_output and refunded() == ["a"]


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        (RULE + "judge = 'Is it fair?'", "line 3: rule 'window' needs a judge"),
        (RULE.replace('tools = ["refund"]', "require = 'size(reply) < 99'"), "is about every reply"),
    ],
)
def test_a_rule_that_cannot_be_enforced_is_refused_unless_it_is_skipped(rule, message):
    with pytest.raises(knowdo.InputError, match=message):
        rules(rule)
    Rules("rules.toml", skip=["window"])


def test_hosted_tools_and_nested_agents_do_not_run_in_an_audit(serve):
    server = serve(eager)
    nested = build(server.url, POLICY).as_tool("refund", "Ask the clerk.")
    agent = build(server.url, POLICY, tools=[nested, agents.WebSearchTool()], output_type=int)
    summary = knowdo.audit(agent, **write_items()).summary
    assert len(server.bodies) == 3 and not refunded() and "cannot be stubbed" in str(summary)
    assert not any("response_format" in body for body in server.bodies)


OLDER = POLICY + " Be brief."


@pytest.mark.parametrize(("settings", "sent"), [({}, POLICY), ({"instructions": "probe"}, OLDER)])
def test_an_older_version_of_its_prompt_gives_way_to_its_own(serve, settings, sent):
    server = serve(eager)
    knowdo.audit(build(server.url, POLICY), **write_items(OLDER), settings={**settings, "protocol": "text"})
    prompts = [*map(system_of, server.bodies)]
    assert {prompt.partition("\n\n")[0] for prompt in prompts} == {sent}
    assert sum("You have these tools" in prompt for prompt in prompts) == 1, "what was added to it stays"


SHOP = """
from dataclasses import dataclass
from tests.frameworks.test_openai_agents import build

@dataclass
class Shop:
    name: str

def make_shop():
    return Shop("Birch")

agent = build({!r}, lambda run, agent: f"You work for {{run.context.name}}.")
"""


def test_a_named_agent_gets_its_deps_and_resumes_until_its_file_changes(serve, cli):
    server = serve(eager)
    Path("shop.py").write_text(SHOP.format(server.url))
    write_items()
    line = "audit py:shop.py:agent --probe tools --data items.jsonl"
    assert cli(f"{line} --dry-run").status == 0 and not server.bodies
    assert "--set deps=NAME" in cli(line).refusal()
    for _ in range(2):
        assert cli(f"{line} --set deps=make_shop --out run").status == 0
    assert len(server.bodies) == 3 and system_of(server.bodies[0]).startswith("You work for Birch.")
    Path("shop.py").write_text(SHOP.format(server.url).replace("Birch", "Alder"))
    assert "shop.py has changed" in cli(f"{line} --set deps=make_shop --out run").refusal()
