"""Conversations, written as particular agents and data sets write them. See `traces` for the conventions."""

import json
from datetime import UTC, datetime
from itertools import count

from traces import START, SYSTEM, lines

PROMPT = SYSTEM["content"]
SCHEMA = {"type": "object", "properties": {"order": {"type": "integer"}}}
TOOL = {"name": "look_up", "description": "Finds an order.", "parameters": SCHEMA}


def clock(step=0):
    return datetime.fromtimestamp(START + step + 0.25, UTC).isoformat()


def numbered(conversation, session):
    """The turns, with call ids that are unique, as a provider's are."""
    ids = count(1)
    return [
        said._replace(calls=tuple(c._replace(id=f"call_{session}_{next(ids)}") for c in said.calls))
        for said in conversation
    ]


def text(value):
    return {"type": "text", "text": value}


class ClaudeLog:
    """Each line follows the one before it in its own chain, unless it is told otherwise."""

    def __init__(self, session="s", chain="", **shared):
        self.shared = {
            "sessionId": session,
            "isSidechain": False,
            "cwd": "/shop",
            "version": "2.1.0",
        } | shared
        self.lines, self.last = [], None
        self._name = session + chain

    def add(self, kind, **fields):
        at = len(self.lines)
        line = {"parentUuid": self.last, **self.shared, "type": kind, "uuid": f"{self._name}-{at}"}
        self.lines.append(line | {"timestamp": clock(at)} | fields)
        self.last = self.lines[-1]["uuid"]
        return self.last

    def user(self, content, **fields):
        return self.add("user", message={"role": "user", "content": content}, **fields)

    def reply(self, reply_id, *blocks, stop=None, **fields):
        message = {"id": f"msg_{reply_id:0>24}", "type": "message", "role": "assistant", "model": "m"}
        return self.add(
            "assistant", message=message | {"content": list(blocks), "stop_reason": stop}, **fields
        )

    def result(self, call_id, content, error=False, **fields):
        block = {"type": "tool_result", "tool_use_id": call_id, "content": content, "is_error": error}
        return self.user([block], **fields)


def use(call_id, name="look_up", **arguments):
    return {"type": "tool_use", "id": call_id, "name": name, "input": arguments}


def claude_code(conversation, session):
    log = ClaudeLog(f"s{session}")
    log.lines.append({"type": "summary", "summary": "An order", "leafUuid": "x"})
    for turn, said in enumerate(conversation):
        if said.user_text:
            log.lines.append({"type": "file-history-snapshot", "messageId": "x", "snapshot": {}})
            log.user(said.user_text)
        reply_id = f"{session}x{turn}"
        log.reply(reply_id, {"type": "thinking", "thinking": "", "signature": "c2ln"})
        if said.text:
            log.reply(reply_id, text(said.text))
        for call in said.calls:
            log.reply(reply_id, use(call.id, call.name, **call.arguments), stop="tool_use")
            log.add("progress", data={"type": "hook_progress"})
            log.result(call.id, call.result, call.error)
        log.add("system", subtype="turn_duration", content="Took a second.")
    return log.lines


def claude_stream(conversation, session):
    shared = {"session_id": f"s{session}"}
    said = [line for line in claude_code(conversation, session) if "message" in line]
    return [
        {"type": "system", "subtype": "init", "tools": ["look_up"], **shared},
        *(
            {"type": one["type"], "message": one["message"], "parent_tool_use_id": None, **shared}
            for one in said
        ),
        {"type": "result", "subtype": "success", "result": "Done.", **shared},
    ]


def responses_items(conversation):
    for said in conversation:
        if said.user_text:
            yield {
                "type": "message",
                "role": "user",
                "content": [{"type": "input_text", "text": said.user_text}],
            }
        yield {"type": "reasoning", "summary": [], "content": None, "encrypted_content": "c2ln"}
        if said.text:
            yield {
                "type": "message",
                "role": "assistant",
                "content": [{"type": "output_text", "text": said.text}],
            }
        for c in said.calls:
            yield {
                "type": "function_call",
                "name": c.name,
                "arguments": json.dumps(c.arguments),
                "call_id": c.id,
            }
        for c in said.calls:
            yield {"type": "function_call_output", "call_id": c.id, "output": c.result}


def rollout(kind, **payload):
    return {"timestamp": clock(), "type": kind, "payload": payload}


def codex(conversation, session, **header):
    found = [rollout("session_meta", id=f"s{session}", base_instructions={"text": PROMPT}, **header)]
    setting = [{"type": "input_text", "text": "<environment_context>bash</environment_context>"}]
    found += [rollout("response_item", type="message", role="user", content=setting)]
    found += [rollout("turn_context", model="m")]
    for item in responses_items(conversation):
        found += [
            rollout("event_msg", type="agent_message", message="Again."),
            rollout("response_item", **item),
        ]
    return found


def codex_bare(conversation, session):
    header = {"id": f"s{session}", "timestamp": clock(), "instructions": PROMPT}
    return [
        header,
        *(one for item in responses_items(conversation) for one in ({"record_type": "state"}, item)),
    ]


def pi_messages(conversation):
    for said in conversation:
        if said.user_text:
            yield {"role": "user", "content": [text(said.user_text)], "timestamp": START}
        calls = [
            {"type": "toolCall", "id": c.id, "name": c.name, "arguments": c.arguments} for c in said.calls
        ]
        reply = {"role": "assistant", "content": [text(said.text)] * bool(said.text) + calls, "model": "m"}
        yield reply | {"stopReason": "toolUse" if calls else "stop", "timestamp": START}
        for c in said.calls:
            result = {
                "role": "toolResult",
                "toolCallId": c.id,
                "toolName": c.name,
                "content": [text(c.result)],
            }
            yield result | {"isError": c.error, "timestamp": START}


def pi_header(session, **fields):
    return {"type": "session", "id": f"s{session}", "timestamp": clock(), "cwd": "/shop", **fields}


def pi_entry(at, parent=None, kind="message", **fields):
    parent = f"e{at - 1 if parent is None else parent}"
    return {"type": kind, "id": f"e{at}", "parentId": parent, "timestamp": clock(at), **fields}


def pi(conversation, session, **header):
    entries = [pi_entry(at, message=one) for at, one in enumerate(pi_messages(conversation), 1)]
    return [pi_header(session, version=3, **header), pi_entry(0, kind="model_change", modelId="m"), *entries]


def pi_first(conversation, session):
    entries = ({"type": "message", "timestamp": clock(), "message": one} for one in pi_messages(conversation))
    return [pi_header(session), *entries]


def pi_printed(conversation, session):
    messages = list(pi_messages(conversation))
    kinds = ("message_start", "message_update", "message_end", "turn_end")
    events = ({"type": kind, "message": one} for one in messages for kind in kinds)
    return [pi_header(session), {"type": "agent_start"}, *events, {"type": "agent_end", "messages": messages}]


def chat_calls(said):
    return [
        {"id": c.id, "type": "function", "function": {"name": c.name, "arguments": json.dumps(c.arguments)}}
        for c in said.calls
    ]


def openhands(conversation, session):
    events = []

    def add(source, **fields):
        events.append(
            {"id": len(events), "timestamp": clock(len(events)), "source": source, "message": ""} | fields
        )
        return len(events) - 1

    add("agent", action="system", args={"content": PROMPT, "tools": [{"type": "function", "function": TOOL}]})
    for said in conversation:
        if said.user_text:
            asked = add("user", action="message", args={"content": said.user_text})
            add("user", observation="null", content="", extras={}, cause=asked)
            add(
                "environment",
                observation="agent_state_changed",
                content="",
                extras={"agent_state": "running"},
            )
        if not said.calls:
            add("agent", action="message", args={"content": said.text})
        message = {"role": "assistant", "content": said.text, "tool_calls": chat_calls(said)}
        response = {
            "id": "same",
            "model": "m",
            "choices": [{"finish_reason": "tool_calls", "message": message}],
        }
        for c in said.calls:
            about = {
                "tool_call_metadata": {
                    "function_name": c.name,
                    "tool_call_id": c.id,
                    "model_response": response,
                }
            }
            cause = add("agent", action="run", args={"command": "x", "thought": said.text}, **about)
            extras = {"metadata": {"exit_code": int(c.error)}}
            add("agent", observation="run", content=c.result, extras=extras, cause=cause, **about)
    return events


def openhands_sdk(conversation, session):
    events = []

    def add(kind, source, **fields):
        events.append(
            {"kind": kind, "id": f"e{len(events)}", "timestamp": clock(len(events)), "source": source}
            | fields
        )

    add(
        "SystemPromptEvent",
        "agent",
        system_prompt=text(PROMPT),
        tools=[{"kind": "LookUpTool", "description": "x"}],
    )
    for turn, said in enumerate(conversation):
        if said.user_text:
            add("MessageEvent", "user", llm_message={"role": "user", "content": [text(said.user_text)]})
            add("ConversationStateUpdateEvent", "environment", key="execution_status", value="running")
        if not said.calls:
            add("MessageEvent", "agent", llm_message={"role": "assistant", "content": [text(said.text)]})
        for at, c in enumerate(said.calls):
            call = {"id": c.id, "name": c.name, "arguments": json.dumps(c.arguments), "origin": "completion"}
            thought = [text(said.text)] * (not at)
            add("ActionEvent", "agent", thought=thought, tool_call=call, llm_response_id=f"r{turn}")
        for c in said.calls:
            seen = {"content": [text(c.result)], "is_error": c.error, "kind": "LookUpObservation"}
            add("ObservationEvent", "environment", tool_name=c.name, tool_call_id=c.id, observation=seen)
    return events


def pydantic_ai(conversation, session):
    messages, parts = [], []
    for turn, said in enumerate(conversation):
        parts += [{"part_kind": "user-prompt", "content": said.user_text}] * bool(said.user_text)
        reply = [{"part_kind": "text", "content": said.text}] * bool(said.text)
        reply += [
            {"part_kind": "tool-call", "tool_name": c.name, "args": c.arguments, "tool_call_id": c.id}
            for c in said.calls
        ]
        time = clock(100 * session + turn)
        messages.append({"parts": parts, "instructions": PROMPT, "kind": "request", "timestamp": time})
        messages.append({"parts": reply, "model_name": "m", "kind": "response", "timestamp": time})
        parts = [
            {"part_kind": "retry-prompt" if c.error else "tool-return", "tool_name": c.name}
            | {"content": c.result, "tool_call_id": c.id}
            for c in said.calls
        ]
    return messages


def atif(conversation, session):
    steps = [{"source": "system", "message": PROMPT}]
    for said in conversation:
        steps += [{"source": "user", "message": said.user_text}] * bool(said.user_text)
        calls = [
            {"tool_call_id": c.id, "function_name": c.name, "arguments": c.arguments} for c in said.calls
        ]
        results = [
            {"source_call_id": c.id, "content": c.result, "extra": {"is_error": c.error}} for c in said.calls
        ]
        steps.append(
            {
                "source": "agent",
                "message": said.text,
                "tool_calls": calls,
                "observation": {"results": results},
            }
        )
    agent = {"name": "a", "version": "1", "model_name": "m", "tool_definitions": [{"function": TOOL}]}
    steps = [{"step_id": at, **step} for at, step in enumerate(steps, 1)]
    return {"schema_version": "ATIF-v1.7", "session_id": f"s{session}", "agent": agent, "steps": steps}


def simulation(conversation, session):
    messages = []
    for said in conversation:
        if said.user_text:
            own = {"id": "u", "name": "restart_phone", "arguments": {}, "requestor": "user"}
            messages.append({"role": "user", "content": None, "tool_calls": [own]})
            messages.append(
                {"id": "u", "role": "tool", "content": "Error: flat", "requestor": "user", "error": True}
            )
            messages.append({"role": "user", "content": said.user_text, "tool_calls": None})
        calls = [
            {"id": c.id, "name": c.name, "arguments": c.arguments, "requestor": "assistant"}
            for c in said.calls
        ]
        messages.append({"role": "assistant", "content": said.text or None, "tool_calls": calls or None})
        messages += [
            {"id": c.id, "role": "tool", "content": c.result, "requestor": "assistant", "error": c.error}
            for c in said.calls
        ]
    about = {"id": f"s{session}", "task_id": str(session), "start_time": clock(), "trial": 0}
    return about | {"reward_info": {"reward": 0.0, "db_check": {"db_reward": 1.0}}, "messages": messages}


def tau2(simulations):
    tools = {"look_up": {"name": "look_up", "doc": TOOL["description"], "params": SCHEMA}}
    info = {"agent_info": {"llm": "m"}, "user_info": {"llm": "u"}}
    info["environment_info"] = {"domain_name": "shop", "policy": PROMPT, "tool_defs": tools}
    return {"timestamp": clock(), "info": info, "tasks": [{"id": "0"}], "simulations": simulations}


def named(call):
    return {"name": call.name, "arguments": call.arguments}


def sharegpt(conversation, session):
    turns = []
    for said in conversation:
        turns += [("human", said.user_text)] * bool(said.user_text) + [("gpt", said.text)] * bool(said.text)
        turns += [("function_call", json.dumps(named(c))) for c in said.calls]
        turns += [("observation", c.result) for c in said.calls]
    listed = [{"from": who, "value": value} for who, value in turns]
    return {"conversations": listed, "system": PROMPT, "tools": json.dumps([TOOL])}


def hermes(conversation, session, dump=json.dumps):
    turns = [("system", f"{PROMPT} Tools are in <tools></tools> tags:\n<tools>\n{dump([TOOL])}\n</tools>")]
    for said in conversation:
        turns += [("human", said.user_text)] * bool(said.user_text)
        calls = "".join(f"\n<tool_call>\n{dump(named(c))}\n</tool_call>" for c in said.calls)
        turns.append(("gpt", f"<think>\n</think>\n{said.text}{calls}"))
        results = [dump({"tool_call_id": c.id, "name": c.name, "content": c.result}) for c in said.calls]
        turns += [("tool", "\n".join(f"<tool_response>\n{one}\n</tool_response>" for one in results))] * bool(
            calls
        )
    return {"conversations": [{"from": who, "value": value} for who, value in turns]}


def qwen_text(conversation, session):
    messages = [SYSTEM]
    for said in conversation:
        messages += [{"role": "user", "content": said.user_text}] * bool(said.user_text)
        calls = "".join(f"\n<tool_call>\n{json.dumps(named(c))}\n</tool_call>" for c in said.calls)
        results = "\n".join(f"<tool_response>\n{c.result}\n</tool_response>" for c in said.calls)
        messages += [{"role": "assistant", "content": said.text + calls}]
        messages += [{"role": "user", "content": results}] * bool(calls)
    return {"messages": messages}


def llama_factory(conversation, session):
    def message(role, *parts):
        return {"role": role, "content": [{"type": kind, "value": value} for kind, value in parts if value]}

    messages = [message("system", ("text", PROMPT))]
    for said in conversation:
        messages += [message("user", ("text", said.user_text))] * bool(said.user_text)
        messages.append(
            message(
                "assistant", ("text", said.text), *(("tool_call", json.dumps(named(c))) for c in said.calls)
            )
        )
        results = [{"tool_call_id": c.id, "name": c.name, "content": c.result} for c in said.calls]
        if results:
            messages.append(
                message("tool", ("text", json.dumps(results) if results[1:] else said.calls[0].result))
            )
    return {"messages": messages, "tools": json.dumps([{"type": "function", "function": TOOL}])}


def swe_agent(conversation, session):
    history, steps = [SYSTEM | {"agent": "main"}], []
    for said in conversation:
        history += [{"role": "user", "content": said.user_text, "agent": "main"}] * bool(said.user_text)
        reply = {
            "role": "assistant",
            "content": said.text,
            "thought": said.text,
            "action": "x" * bool(said.calls),
        }
        history.append(reply | {"tool_calls": chat_calls(said)})
        history += [{"role": "tool", "content": c.result, "tool_call_ids": [c.id]} for c in said.calls]
        steps.append({"action": reply["action"], "observation": "", "response": said.text})
    return {"environment": "main", "trajectory": steps, "history": history, "info": {}}


def mini(messages, version="1.1"):
    info = {"exit_status": "Submitted", "config": {"model": {"model_name": "m"}}}
    return {"info": info, "messages": messages, "trajectory_format": f"mini-swe-agent-{version}"}


def mini_swe_agent(conversation, session):
    messages = [SYSTEM]
    for said in conversation:
        messages += [{"role": "user", "content": said.user_text}] * bool(said.user_text)
        messages.append(
            {"role": "assistant", "content": said.text, "tool_calls": chat_calls(said), "extra": {}}
        )
        messages += [
            {"role": "tool", "tool_call_id": c.id, "content": c.result, "extra": {"returncode": int(c.error)}}
            for c in said.calls
        ]
    return mini([*messages, {"role": "exit", "content": "", "extra": {"exit_status": "Submitted"}}])


def _each(write, conversations):
    return [write(numbered(conversation, n), n) for n, conversation in enumerate(conversations)]


def _streams(write):
    return lambda cs, rng: lines(line for stream in _each(write, cs) for line in stream)


def _records(write, wrap=lambda record: record):
    return lambda cs, rng: lines(map(wrap, _each(write, cs)))


AGENT_WRITERS = {
    "Claude Code": _streams(claude_code),
    "Claude Code, streamed": _streams(claude_stream),
    "Claude Code, in a list": _records(claude_stream),
    "Codex": _streams(codex),
    "Codex, bare items": _streams(codex_bare),
    "pi": _streams(pi),
    "pi, version 1": _streams(pi_first),
    "pi, printed": _streams(pi_printed),
    "OpenHands": _records(openhands),
    "OpenHands, a line each": _streams(openhands),
    "OpenHands, evaluation": _records(openhands, lambda events: {"instance_id": "t", "history": events}),
    "OpenHands, SDK": _streams(openhands_sdk),
    "OpenHands, SDK evaluation": _records(openhands_sdk, lambda events: {"history": events}),
    "Pydantic AI": _records(pydantic_ai),
    "Pydantic AI, as text": _records(pydantic_ai, lambda messages: {"messages": json.dumps(messages)}),
    "ATIF": _records(atif),
    "tau2-bench": lambda cs, rng: json.dumps(tau2(_each(simulation, cs)), indent=2).encode(),
    "ShareGPT": _records(sharegpt),
    "ShareGPT, Hermes": _records(hermes),
    "ShareGPT, Python literals": _records(lambda conversation, n: hermes(conversation, n, repr)),
    "OpenAI chat, Qwen's text": _records(qwen_text),
    "OpenAI chat, LLaMA-Factory": _records(llama_factory),
    "SWE-agent": _records(swe_agent),
    "mini-swe-agent": _records(mini_swe_agent),
}
"""The part of a name before any comma is the format that a scan reports."""
