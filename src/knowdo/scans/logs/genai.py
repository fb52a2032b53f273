"""What a span's attributes say about a call to a model or a tool, under any of the conventions."""

from collections.abc import Iterable
from typing import Any

from knowdo.core.calls import Json
from knowdo.scans.logs import cuts
from knowdo.scans.logs.bodies import offered, prompt_of, reply_of, tools_of
from knowdo.scans.logs.facts import Columns, Facts, facts_of, models
from knowdo.scans.logs.indexed import REDACTED, indexed
from knowdo.scans.logs.messages import is_cut
from knowdo.scans.logs.parts import Message, Result, Use, arguments_of, plain, result_text
from knowdo.scans.logs.spans import OTEL, Span
from knowdo.scans.logs.steps import Kind, Step
from knowdo.scans.logs.values import decoded, first, listed, number, word
from knowdo.scans.records import Place
from knowdo.wire.common import obj

_KINDS = (
    dict.fromkeys(
        ("chat", "generate_content", "text_completion", "call_llm", "llm", "generation"), Kind.MODEL
    )
    | dict.fromkeys(("execute_tool", "tool"), Kind.TOOL)
    | dict.fromkeys(("invoke_agent", "invoke_workflow", "agent"), Kind.AGENT)
    | dict.fromkeys(("embeddings", "embedding", "create_agent", "retriever", "reranker", "trace"), Kind.OTHER)
    | dict.fromkeys(("chain", "span", "event", "evaluator", "guardrail"), Kind.OTHER)
)
_KIND_KEYS = (
    *("langfuse.observation.type", "openinference.span.kind", "gen_ai.operation.name"),
    *("traceloop.span.kind", "llm.request.type"),
)
_SESSIONS = (
    *("gen_ai.conversation.id", "session.id", "langfuse.session.id", "gcp.vertex.agent.session_id"),
    "traceloop.association.properties.session_id",
)
_MODELS = (
    "langfuse.observation.model.name",
    "gen_ai.response.model",
    "llm.model_name",
    "gen_ai.request.model",
)
_INPUTS = ("gen_ai.input.messages", "langfuse.observation.input")
_OUTPUTS = ("gen_ai.output.messages", "langfuse.observation.output")
_RAW_INPUTS = ("gen_ai.prompt", "gcp.vertex.agent.llm_request", "input.value")
_RAW_OUTPUTS = ("gen_ai.completion", "gen_ai.output", "gcp.vertex.agent.llm_response", "output.value")
_ARGUMENTS = (
    *("gen_ai.tool.call.arguments", "gen_ai.tool.args", "gcp.vertex.agent.tool_call_args", "tool_arguments"),
    *("langfuse.observation.input", "input.value", "traceloop.entity.input"),
)
_RESULTS = (
    *("gen_ai.tool.call.result", "gen_ai.output", "gcp.vertex.agent.tool_response", "tool_response"),
    *("langfuse.observation.output", "output.value", "traceloop.entity.output"),
)
_OF_A_CALL = (
    *(*_INPUTS, *_OUTPUTS, "gen_ai.prompt", "gen_ai.completion", "gen_ai.request.model"),
    *("llm.input_messages", "llm.output_messages", "gcp.vertex.agent.llm_request"),
)
_CONTENT = ("gen_ai.", "llm.", "input.", "output.", "langfuse.observation.", "gcp.vertex.", "openinference.")
_PLUMBING = (*_CONTENT, "otel.", "telemetry.", "tool", "span.", "traceloop.entity.")
_PAYLOADS = ("gen_ai.event.content", "message", "tool_calls")
_HIDDEN = (REDACTED, "{}", "null")


def step_of(span: Span, file: str, resource: Json, columns: Columns) -> Step:
    attributes = span.attributes
    for name, payload in span.events:
        if name.startswith(("gen_ai.content.", "gen_ai.client.inference")):
            attributes = attributes | payload
    kind = _kind(attributes, span.events)
    format_ = (
        "OpenInference" if span.format == OTEL and "openinference.span.kind" in attributes else span.format
    )
    facts = _facts(span, kind, resource, columns)
    step = Step(kind, Place(file, f"span {span.id}"), format_, facts, span.trace, span.id, span.parent)
    step.start, step.end, step.failed = span.start, span.end, span.error is not None
    step.name = word(first(attributes, "gen_ai.agent.name", "agent.name")) or span.name
    if kind == Kind.TOOL:
        step.tool = _tool(span)
    elif kind == Kind.MODEL:
        _read_call(step, attributes, span.events)
    elif kind == Kind.AGENT and _OUTPUTS[0] in attributes:
        _read_messages(step, attributes.get(_INPUTS[0]), attributes[_OUTPUTS[0]])
    step.longest = cuts.longest(attributes)
    for message in step.reply:
        message.partial |= span.dropped
    return step


def _kind(attributes: Json, events: list[tuple[str, Json]]) -> Kind:
    for name in _KIND_KEYS:
        if (kind := _KINDS.get(word(attributes.get(name)).lower())) is not None:
            return kind
    if "gen_ai.tool.name" in attributes:
        return Kind.TOOL
    modelled = any(name.startswith(_OF_A_CALL) for name in attributes) or any(is_event(n) for n, _ in events)
    return Kind.MODEL if modelled else Kind.OTHER


def _facts(span: Span, kind: Kind, resource: Json, columns: Columns) -> Facts:
    attributes = resource | span.attributes if resource else span.attributes
    shown = {name: value for name, value in attributes.items() if not name.startswith(_PLUMBING)}
    facts = facts_of(attributes, columns, shown)
    if kind == Kind.TOOL or (kind == Kind.OTHER and span.parent):
        facts.fields = {}
    if not columns.get("episode"):
        trace = facts.session == word(shown.get("trace_id"))
        facts.session = word(first(attributes, *_SESSIONS)) or ("" if trace else facts.session)
    if not columns.get("time"):
        facts.time = span.start
    if not columns.get("model"):
        facts.models = models(first(attributes, *_MODELS)) if kind == Kind.MODEL else ()
    facts.name = span.trace
    return facts


def _tool(span: Span) -> tuple[Use, Result]:
    attributes = span.attributes
    id_ = word(first(attributes, "gen_ai.tool.call.id", "tool.id", "tool_call.id"))
    name = word(first(attributes, "gen_ai.tool.name", "tool.name", "traceloop.entity.name"))
    name = name or span.name.removeprefix("execute_tool ")
    arguments, output = first(attributes, *_ARGUMENTS), first(attributes, *_RESULTS)
    text = span.error or None if output in (None, REDACTED) else result_text(output)
    failed = span.error is not None or (
        "isError" in (text or "") and obj(decoded(output)).get("isError") is True
    )
    use = Use(id_, name, "" if arguments in (None, REDACTED) else arguments_of(arguments))
    return use, Result(id_, name, text, failed, partial=span.dropped and output is None)


def _read_messages(step: Step, prompt: Any, reply: Any, choices: bool = False) -> None:
    """The start of a JSON text is not what anyone said. Without its prompt, a reply cannot be judged."""
    no_prompt, no_reply = cuts.ends_early(prompt), cuts.ends_early(reply)
    step.prompt = [] if no_prompt else prompt_of(prompt)
    step.reply = [Message("assistant")] if no_reply else reply_of(reply, choices)
    for message in step.reply:
        message.partial |= no_prompt or no_reply


def _read_call(step: Step, attributes: Json, events: list[tuple[str, Json]]) -> None:
    def pick(names: Iterable[str]) -> Any:
        values = (attributes.get(name) for name in names)
        return next((value for value in values if value and value not in _HIDDEN), None)

    lists = indexed(attributes)
    asked, answered = event_messages(events)
    prompt = pick(_INPUTS) or lists.get("gen_ai.prompt") or lists.get("llm.input_messages") or asked
    reply = pick(_OUTPUTS) or lists.get("gen_ai.completion") or lists.get("llm.output_messages") or answered
    prompt, reply = decoded(prompt or pick(_RAW_INPUTS)), reply or pick(_RAW_OUTPUTS)
    _read_messages(step, prompt, reply, (number(attributes.get("gen_ai.request.choice.count")) or 1) > 1)
    if any(cuts.ends_early(fields.get(key)) for _, fields in events for key in _PAYLOADS):
        step.reply = step.reply or [Message("assistant")]
        step.reply[-1].partial = True
    if system := plain(decoded(attributes.get("gen_ai.system_instructions"))):
        step.prompt.insert(0, Message("system", 0, system))
    if step.reply:
        reason = decoded(first(attributes, "gen_ai.response.finish_reasons", "llm.finish_reason"))
        step.reply[-1].cut |= step.failed or is_cut((listed(reason) or [reason])[0])
    step.reply_id = word(attributes.get("gen_ai.response.id"))
    schemas = [tool.get("json_schema") for tool in lists.get("llm.tools", ())]
    definitions = attributes.get("gen_ai.tool.definitions") or lists.get("llm.request.functions") or schemas
    step.facts.tools = tools_of(definitions) or offered(prompt)


def is_event(name: str) -> bool:
    return name == "gen_ai.choice" or (name.startswith("gen_ai.") and name.endswith(".message"))


def event_messages(events: Iterable[tuple[str, Json]]) -> tuple[list[Any], list[Any]]:
    """The prompt and the reply that events hold."""
    prompt: list[Any] = []
    reply: list[Any] = []
    for name, fields in events:
        body = fields | obj(decoded(fields.get("gen_ai.event.content")))
        if name == "gen_ai.choice":
            message = decoded(body.get("message"))
            message = message if isinstance(message, dict) else {"content": message or body.get("content")}
            if not number(body.get("index")) and first(message, "content", "tool_calls", "parts") is not None:
                reply.append({"role": "assistant", "finish_reason": body.get("finish_reason"), **message})
        elif is_event(name) and first(body, "content", "tool_calls") is not None:
            prompt.append({**body, "role": name.split(".")[1]})
        elif name.startswith("gen_ai.client.inference"):
            prompt += listed(decoded(body.get(_INPUTS[0])))
            reply += listed(decoded(body.get(_OUTPUTS[0])))
    return prompt, reply
