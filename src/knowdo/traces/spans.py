"""Making a step of a span: a call to a model with its messages, or a call to a tool with its result.

Each format first reads its record into a `Span`, whose attributes are those of the GenAI conventions, of
OpenInference or of Langfuse.
"""

from collections.abc import Iterable
from typing import Any, NamedTuple

from knowdo.core.types import Json
from knowdo.providers.common import drop_none, obj, objects
from knowdo.traces.bodies import parse_prompt, parse_reply, system_message, unlisted_system
from knowdo.traces.episodes import Place
from knowdo.traces.facts import Columns, Facts, as_models, facts_of
from knowdo.traces.messages import ParsedMessage, is_conversation, is_cut, unwrap
from knowdo.traces.parts import ParsedCall, ParsedResult, parse_arguments, plain_text, result_text
from knowdo.traces.responses import response_body
from knowdo.traces.steps import Step, StepKind, length_limit
from knowdo.traces.tools import tool_list
from knowdo.traces.values import (
    as_json_text,
    as_list,
    as_name,
    as_number,
    decode_json,
    first_value,
    is_truncated_json,
)

OTEL = "OpenTelemetry"


REDACTED = "__REDACTED__"

_LISTS = (
    *("gen_ai.prompt.", "gen_ai.completion.", "llm.input_messages.", "llm.output_messages."),
    *("llm.tools.", "llm.request.functions."),
)
_BARE = frozenset({"role", "finish_reason"})
_BLOCKS = (
    "text",
    "input_text",
    "output_text",
    "image",
    "image_url",
    "thinking",
    "reasoning",
    "tool_use",
    "tool_result",
)
_WRAPPERS = frozenset({"message", "tool_call", "message_content", "tool"})
_MAX_PATH = 10
_SAMPLE = 2000  # characters

_KINDS = (
    dict.fromkeys(
        ("chat", "generate_content", "text_completion", "call_llm", "llm", "generation"), StepKind.MODEL
    )
    | dict.fromkeys(("execute_tool", "tool"), StepKind.TOOL)
    | dict.fromkeys(("invoke_agent", "invoke_workflow", "agent"), StepKind.AGENT)
    | dict.fromkeys(
        ("embeddings", "embedding", "create_agent", "retriever", "reranker", "trace"), StepKind.OTHER
    )
    | dict.fromkeys(
        ("chain", "span", "event", "evaluator", "guardrail", "score", "agent_step"), StepKind.OTHER
    )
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
_CALL_ATTRIBUTES = (
    *(*_INPUTS, *_OUTPUTS, "gen_ai.prompt", "gen_ai.completion", "gen_ai.request.model"),
    *("llm.input_messages", "llm.output_messages", "gcp.vertex.agent.llm_request"),
)
_CONTENT = ("gen_ai.", "llm.", "input.", "output.", "langfuse.observation.", "gcp.vertex.", "openinference.")
_PLUMBING = (*_CONTENT, "otel.", "telemetry.", "tool", "span.", "traceloop.entity.")
_PAYLOADS = ("gen_ai.event.content", "message", "tool_calls")
_HIDDEN = (REDACTED, "{}", "null")


class Span(NamedTuple):
    """A span in no exporter's own spelling."""

    trace: str
    id: str
    parent: str
    name: str
    start: float | None
    end: float | None
    attributes: Json
    events: list[tuple[str, Json]]
    error: str | None = None
    """The status message, if it failed."""
    format: str = OTEL
    dropped: bool = False
    """The exporter says that it left out attributes or events."""
    whole: bool = False
    """Its format has no limit on the length of an attribute."""
    written: Json | None = None
    """The attributes as the exporter wrote them, if they were translated."""


def mapped_keys(record: Json, columns: Columns) -> Json:
    """The keys of a record in which the user's `--column` mappings start."""
    names = {name.partition(".")[0] for names in columns.values() for name in names}
    return drop_none(**{name: record.get(name) for name in names})


def run_attributes(kind: str, inputs: Any, outputs: Any, is_root: bool) -> Json:
    """The attributes for a framework's own record of a function: its kind, its inputs and its outputs."""
    attributes: Json = {"gen_ai.operation.name": kind}
    if kind == "llm":
        prompts = as_list(obj(inputs).get("prompts"))
        attributes |= {_INPUTS[0]: prompts[0] if prompts else inputs, _OUTPUTS[0]: outputs}
        attributes["gen_ai.request.model"] = obj(inputs).get("model") or obj(outputs).get("model")
    elif kind == "tool":
        attributes |= {_ARGUMENTS[0]: inputs, _RESULTS[0]: outputs}
    elif is_root and is_conversation(messages := as_list(obj(outputs).get("messages"))):
        # The state of a graph stands in for the calls to its model, if the log lacks those.
        attributes = {"gen_ai.operation.name": "agent", _INPUTS[0]: messages[:-1], _OUTPUTS[0]: messages[-1:]}
        attributes["gen_ai.is_state"] = True
    elif is_root:
        attributes["output.value"] = as_json_text(outputs)[:_SAMPLE]
    return attributes


def _indexed_lists(attributes: Json) -> dict[str, list[Json]]:
    """The lists that keys such as `gen_ai.prompt.3.role` spell out. An index only sets the order."""
    trees: dict[str, Json] = {}
    for name, value in attributes.items():
        if not name.startswith(_LISTS) or value == REDACTED:
            continue
        prefix = next(prefix for prefix in _LISTS if name.startswith(prefix))
        path = [part for part in name[len(prefix) :].split(".", _MAX_PATH) if part not in _WRAPPERS]
        if len(path) < 2 or not path[0].isdecimal():
            continue
        node = trees.setdefault(prefix[:-1], {})
        for part in path[:-1]:
            if not isinstance(node.get(part), _Node):
                node[part] = _Node()
            node = node[part]
        node[path[-1]] = value
    lists = {name: objects(_tree_to_json(_Node(tree))) for name, tree in trees.items()}
    return {name: items for name, items in lists.items() if any(item.keys() - _BARE for item in items)}


class _Node(dict[str, Any]):
    """An object that dotted keys spell out, as opposed to one that is an attribute's value."""


def _tree_to_json(node: Any) -> Any:
    if not isinstance(node, _Node):
        return node
    if all(name.isdecimal() for name in node):
        return [_tree_to_json(node[name]) for name in sorted(node, key=lambda name: (len(name), name))]
    found = {name: _tree_to_json(value) for name, value in node.items()}
    # Instrumentations write a list of blocks into `content` as JSON.
    blocks = objects(decode_json(found.get("content"))) if found.get("role") != "tool" else []
    if blocks and all(block.get("type") in _BLOCKS for block in blocks):
        found["content"] = blocks
    return found


def span_step(span: Span, file: str, resource: Json, columns: Columns) -> Step:
    """The step that a span records. `resource` has the attributes of the service that wrote it."""
    attributes = span.attributes
    for name, payload in span.events:
        if name.startswith(("gen_ai.content.", "gen_ai.client.inference")):
            attributes = attributes | payload
    kind, label = _kind(attributes, span.events)
    format_ = (
        "OpenInference" if span.format == OTEL and "openinference.span.kind" in attributes else span.format
    )
    facts = _facts(span, kind, resource, columns)
    step = Step(kind, Place(file, f"span {span.id}"), format_, facts, span.trace, span.id, span.parent)
    step.start, step.end, step.failed = span.start, span.end, span.error is not None
    step.name = as_name(first_value(attributes, "gen_ai.agent.name", "agent.name")) or span.name
    if kind == StepKind.TOOL:
        step.tool = _tool(span)
        step.other_name = as_name(attributes.get("tool.unnumbered_name"))
    elif kind == StepKind.MODEL:
        _read_call(step, attributes, span.events)
    elif kind == StepKind.AGENT and _OUTPUTS[0] in attributes:
        _read_messages(step, attributes.get(_INPUTS[0]), attributes[_OUTPUTS[0]])
        if "gen_ai.is_state" in attributes and not any(one.role == "assistant" for one in step.reply):
            attributes = {"output.value": as_json_text(attributes[_INPUTS[0]])[:_SAMPLE]}
            step.prompt, step.reply = [], []
    longest = _longest_text(span.written or attributes)
    step.longest = (0, False) if span.whole else (len(longest), length_limit(longest))
    if kind < StepKind.MODEL:
        step.label, step.sample = label, "" if step.reply else longest[:_SAMPLE]
    for message in step.reply:
        message.partial |= span.dropped
    return step


def _longest_text(attributes: Json) -> str:
    """The longest attribute that is text, or an item of a list of texts."""
    texts = (one for value in attributes.values() for one in (value if type(value) is list else (value,)))
    return max((text for text in texts if isinstance(text, str)), key=len, default="")


def _kind(attributes: Json, events: list[tuple[str, Json]]) -> tuple[StepKind, str]:
    """What the span records, and the log's own word for that."""
    label = ""
    for name in _KIND_KEYS:
        label = (word := as_name(attributes.get(name)).lower()) or label
        if word in _KINDS:
            # Google's ADK adds a span that only sums up the calls of one reply.
            is_summary = as_name(attributes.get("gen_ai.tool.name")).startswith("(merged")
            return (StepKind.OTHER, "merged tools") if is_summary else (_KINDS[word], word)
    if "gen_ai.tool.name" in attributes:
        return StepKind.TOOL, label
    modelled = any(name.startswith(_CALL_ATTRIBUTES) for name in attributes) or any(
        _is_message_event(n) for n, _ in events
    )
    return StepKind.MODEL if modelled else StepKind.OTHER, label


def _facts(span: Span, kind: StepKind, resource: Json, columns: Columns) -> Facts:
    attributes = resource | span.attributes if resource else span.attributes
    shown = {name: value for name, value in attributes.items() if not name.startswith(_PLUMBING)}
    facts = facts_of(attributes, columns, shown)
    if kind == StepKind.TOOL or (kind == StepKind.OTHER and span.parent):
        facts.fields = {}
    if not columns.get("episode"):
        trace = facts.session == as_name(shown.get("trace_id"))
        facts.session = as_name(first_value(attributes, *_SESSIONS)) or ("" if trace else facts.session)
    if not columns.get("time"):
        facts.time = span.start
    if not columns.get("model"):
        facts.models = as_models(first_value(attributes, *_MODELS)) if kind == StepKind.MODEL else ()
    facts.name = span.trace
    return facts


def _tool(span: Span) -> tuple[ParsedCall, ParsedResult]:
    attributes = span.attributes
    id_ = as_name(first_value(attributes, "gen_ai.tool.call.id", "tool.id", "tool_call.id"))
    name = as_name(first_value(attributes, "gen_ai.tool.name", "tool.name", "traceloop.entity.name"))
    name = name or span.name.removeprefix("execute_tool ")
    arguments, output = first_value(attributes, *_ARGUMENTS), first_value(attributes, *_RESULTS)
    message = unwrap(output) if isinstance(output, dict) else {}
    if "tool_call_id" in message and "content" in message:  # LangChain's tools return a whole message
        id_, output = id_ or as_name(message["tool_call_id"]), message["content"]
    text = span.error or None if output in (None, REDACTED) else result_text(output)
    failed = (
        span.error is not None
        or (message.get("status") == "error" and "tool_call_id" in message)
        or ("isError" in (text or "") and obj(decode_json(output)).get("isError") is True)
    )
    call = ParsedCall(id_, name, "" if arguments in (None, REDACTED) else parse_arguments(arguments))
    return call, ParsedResult(id_, name, text, failed, partial=span.dropped and output is None)


def _read_messages(step: Step, prompt: Any, reply: Any, choices: bool = False) -> None:
    """Set the step's prompt and reply. If either is JSON that was cut short, the reply is marked partial."""
    no_prompt, no_reply = is_truncated_json(prompt), is_truncated_json(reply)
    step.prompt = [] if no_prompt else parse_prompt(prompt)
    step.reply = [ParsedMessage("assistant")] if no_reply else parse_reply(response_body(reply), choices)
    for message in step.reply:
        message.partial |= no_prompt or no_reply


def _read_call(step: Step, attributes: Json, events: list[tuple[str, Json]]) -> None:
    def pick(names: Iterable[str]) -> Any:
        values = (attributes.get(name) for name in names)
        return next((value for value in values if value and value not in _HIDDEN), None)

    lists = _indexed_lists(attributes)
    asked, answered = event_messages(events)
    prompt = pick(_INPUTS) or lists.get("gen_ai.prompt") or lists.get("llm.input_messages") or asked
    reply = pick(_OUTPUTS) or lists.get("gen_ai.completion") or lists.get("llm.output_messages") or answered
    prompt, reply = decode_json(prompt or pick(_RAW_INPUTS)), reply or pick(_RAW_OUTPUTS)
    reply = decoded if isinstance(decoded := decode_json(reply), dict | list) else reply
    _read_messages(step, prompt, reply, (as_number(attributes.get("gen_ai.request.choice.count")) or 1) > 1)
    if any(is_truncated_json(fields.get(key)) for _, fields in events for key in _PAYLOADS):
        step.reply = step.reply or [ParsedMessage("assistant")]
        step.reply[-1].partial = True
    if plain_text(system := decode_json(attributes.get("gen_ai.system_instructions"))):
        step.prompt.insert(0, system_message(system))
    step.system = unlisted_system(prompt, step.prompt)
    if not step.system and not any(message.role == "system" for message in step.prompt[:1]):
        step.system = unlisted_system(reply, step.prompt) if obj(reply).get("object") == "response" else []
    if step.reply:
        reason = decode_json(first_value(attributes, "gen_ai.response.finish_reasons", "llm.finish_reason"))
        step.reply[-1].cut |= step.failed or is_cut((as_list(reason) or [reason])[0])
    step.reply_id = as_name(attributes.get("gen_ai.response.id") or obj(reply).get("id"))
    step.follows = as_name(obj(prompt).get("previous_response_id") or obj(reply).get("previous_response_id"))
    schemas = [tool.get("json_schema") for tool in lists.get("llm.tools", ())]
    definitions = attributes.get("gen_ai.tool.definitions") or lists.get("llm.request.functions") or schemas
    step.facts.offer(definitions, tool_list(prompt), obj(reply).get("tools"))


def _is_message_event(name: str) -> bool:
    return name == "gen_ai.choice" or (name.startswith("gen_ai.") and name.endswith(".message"))


def event_messages(events: Iterable[tuple[str, Json]]) -> tuple[list[Any], list[Any]]:
    """The prompt and the reply that events hold."""
    prompt: list[Any] = []
    reply: list[Any] = []
    for name, fields in events:
        body = fields | obj(decode_json(fields.get("gen_ai.event.content")))
        if name == "gen_ai.choice":
            message = decode_json(body.get("message"))
            message = message if isinstance(message, dict) else {"content": message or body.get("content")}
            if (
                not as_number(body.get("index"))
                and first_value(message, "content", "tool_calls", "parts") is not None
            ):
                reply.append({"role": "assistant", "finish_reason": body.get("finish_reason"), **message})
        elif _is_message_event(name) and first_value(body, "content", "tool_calls") is not None:
            prompt.append({**body, "role": name.split(".")[1]})
        elif name.startswith("gen_ai.client.inference"):
            prompt += as_list(decode_json(body.get(_INPUTS[0])))
            reply += as_list(decode_json(body.get(_OUTPUTS[0])))
    return prompt, reply
