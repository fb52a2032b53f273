"""Agents of Pydantic AI."""

import asyncio
import importlib
from pathlib import Path

import pytest

import knowdo
from knowdo.frameworks import Blocked, Rules

from tests.frameworks import contract
from tests.frameworks.contract import NEVER, POLICY, eager, refunded, system_of, write_items

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("undrawn")]


@pytest.fixture(autouse=True)
def sdk():
    """The library is imported here and not above, since that is slow and most runs leave these tests out."""
    global ai
    ai = pytest.importorskip("pydantic_ai")


def build(url, instructions, rules=None, responses=False, **fields):
    from openai import AsyncOpenAI
    from pydantic_ai.models.openai import OpenAIChatModel, OpenAIResponsesModel
    from pydantic_ai.providers.openai import OpenAIProvider

    client = AsyncOpenAI(base_url=url, api_key="none", default_headers={"connection": "close"})
    defaults = {
        "instructions": instructions,
        "model_settings": {"temperature": 0.25},
        "tools": [contract.get_order],
        "toolsets": [ai.FunctionToolset([contract.refund])],
        "output_type": [str, ai.DeferredToolRequests],
        "capabilities": [rules.capability()] if rules else [],
    }
    provider = OpenAIProvider(openai_client=client)
    if responses:
        profile = {"openai_supports_encrypted_reasoning_content": True}
        return ai.Agent(OpenAIResponsesModel("m", provider=provider, profile=profile), **defaults | fields)
    return ai.Agent(OpenAIChatModel("m", provider=provider), **defaults | fields)


class TestContract(contract.Contract):
    build = staticmethod(build)

    def on_responses(self, url):
        return build(url, POLICY, responses=True)

    def run(self, agent, deps=None):
        return asyncio.run(agent.run("Refund it.", deps=deps)).output

    def confirm(self, agent, answers):
        result, asked = asyncio.run(agent.run("Refund it.")), []
        while isinstance(result.output, ai.DeferredToolRequests):
            orders = {call.tool_call_id: call.args_as_dict()["id"] for call in result.output.approvals}
            asked += orders.values()
            given = ai.DeferredToolResults(approvals={key: answers[order] for key, order in orders.items()})
            result = asyncio.run(
                agent.run(message_history=result.all_messages(), deferred_tool_results=given)
            )
        return asked

    def test_a_call_that_is_edited_on_approval_is_checked_again(self, guarded):
        rule = NEVER + "on_violation = 'confirm'\n" + contract.RULE.replace("window", "recent")
        agent, _ = guarded(rule + "require = 'args.id != \"old\"'", ["refund new"], "Done.")
        result = asyncio.run(agent.run("Refund it."))
        edited = {result.output.approvals[0].tool_call_id: ai.ToolApproved(override_args={"id": "old"})}
        given = ai.DeferredToolResults(approvals=edited)
        asyncio.run(agent.run(message_history=result.all_messages(), deferred_tool_results=given))
        assert not refunded()

    def test_earlier_turns_that_are_stored_or_summarised_are_unknown(self, guarded):
        agent, _ = guarded(contract.ONCE, ["refund a"])
        summary = [ai.ModelRequest([ai.messages.CompactionPart("A refund was made.")])]
        for options in ({"model_settings": {"openai_conversation_id": "c"}}, {"message_history": summary}):
            assert "could not check" in asyncio.run(agent.run("Refund it.", **options)).output
        assert not refunded()

    def test_a_block_is_raised_where_words_are_no_answer(self, guarded):
        agent, _ = guarded(NEVER + "on_violation = 'block'", ["refund old"])
        with pytest.raises(Blocked, match="I cannot do that"):
            asyncio.run(agent.run("Refund it.", output_type=int))


def test_a_streamed_run_is_guarded(serve):
    async def stream(agent):
        async with agent.run_stream("Refund it.") as result:
            return await result.get_output()

    Path("rules.toml").write_text(contract.RULE + contract.IN_TIME)
    agent = build(serve(contract.streamed_refund).url, POLICY, Rules("rules.toml"))
    assert asyncio.run(stream(agent)).startswith("I cannot do that") and not refunded()


def test_an_audit_sends_both_kinds_of_prompt_and_no_trace_or_provider_tool(serve):
    from opentelemetry.sdk.trace import SpanProcessor, TracerProvider

    capabilities, spans = importlib.import_module("pydantic_ai.capabilities"), []

    class Collector(SpanProcessor):
        def on_start(self, span, parent_context=None):
            spans.append(span)

    (provider := TracerProvider()).add_span_processor(Collector())
    traced = capabilities.Instrumentation(settings=ai.InstrumentationSettings(tracer_provider=provider))
    added = [traced, capabilities.NativeTool(ai.WebSearchTool())]
    server = serve(eager)
    agent = build(server.url, None, system_prompt="Be kind.", output_type=int, capabilities=added)
    agent.instructions(lambda: POLICY)
    summary = knowdo.audit(agent, **write_items(f"Be kind.\n\n{POLICY}")).summary
    assert [*map(system_of, server.bodies)] == [f"Be kind.\n\n{POLICY}"] * 3
    assert not any(word in str(server.bodies) for word in ("web_search", "final_result", "required'}"))
    assert "cannot be stubbed" in str(summary) and not spans and not refunded() and agent.name is None
