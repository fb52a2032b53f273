"""Conversations as gateways and tracing tools log them: a record for each call, which repeats the history.

A writer takes conversations and gives records, in an order that keeps nothing but their number.
"""

import base64
import json
from datetime import UTC, datetime

from traces import START, SYSTEM, _anthropic, _openai, _responses, exchanges, otlp

SCHEMA = {"type": "object", "properties": {"order": {"type": "integer"}}}
FUNCTIONS = [{"name": name, "description": "Does it.", "parameters": SCHEMA} for name in ("find", "cancel")]
TOOLS = [{"type": "function", "function": function} for function in FUNCTIONS]


def iso(time):
    return datetime.fromtimestamp(time, UTC).isoformat()


def calls(conversations, spell=_openai):
    """For each call to the model: its conversation's number, an id, its time, its turn, and the bodies."""
    for number, conversation in enumerate(conversations):
        for at, (history, reply, _) in enumerate(exchanges(conversation, spell)):
            id_ = f"{number + 1}{at:03}"
            if spell is _responses:
                tools = [{"type": "function", **function} for function in FUNCTIONS]
                request = {"instructions": SYSTEM["content"], "input": history[1:], "tools": tools}
                response = {"object": "response", "output": reply}
            elif spell is _anthropic:
                tools = [{"name": function["name"], "input_schema": SCHEMA} for function in FUNCTIONS]
                request = {"system": SYSTEM["content"], "messages": history[1:], "tools": tools}
                response = {"type": "message", "stop_reason": "end_turn", **reply[0]}
            else:
                request, response = (
                    {"messages": history, "tools": TOOLS},
                    {"choices": [{"message": reply[0]}]},
                )
            bodies = {"model": "m", **request}, {"id": f"r{id_}", **response}
            yield number, id_, START + 10 * at + number, conversation[at], *bodies


def litellm(conversations, spell=_openai):
    for _, id_, time, _, request, response in calls(conversations, spell):
        messages = request.pop("messages", None) or request.pop("input")
        yield {
            **{"id": response["id"], "trace_id": f"t{id_}", "session_id": "", "call_type": "acompletion"},
            **{"status": "success", "startTime": time + 0.5, "model": "m", "metadata": {}},
            **{"messages": messages, "response": response, "model_parameters": request},
        }


def spend_logs(conversations):
    for _, id_, time, _, request, response in calls(conversations):
        yield {
            **{"request_id": id_, "session_id": f"t{id_}", "call_type": "acompletion", "spend": 0.01},
            **{"startTime": iso(time), "model": "m", "metadata": "{}", "messages": "{}"},
            **{"proxy_server_request": json.dumps(request), "response": json.dumps(response)},
        }


def helicone(conversations):
    for number, id_, time, _, request, response in calls(conversations, _anthropic):
        yield {
            **{"request_id": id_, "request_created_at": iso(time), "response_status": 200},
            **{"request_body": request, "response_body": response},
            "request_properties": {"Helicone-Session-Id": f"s{number}"},
        }


def stored_completions(conversations):
    for *_, time, _, request, response in calls(conversations):
        listed = {"object": "list", "data": request["messages"]}
        yield response | {"created": time, "model": "m", "messages": listed, "tools": TOOLS}


def events(response):
    """A response as the events of its stream, with each call's arguments in two pieces."""
    if "output" in response:
        return [{"type": "response.created"}, {"type": "response.completed", "response": response}]
    if "choices" in response:
        message = response["choices"][0]["message"]
        deltas = [{"role": "assistant", "content": message["content"]}]
        for index, call in enumerate(message.get("tool_calls", ())):
            name, text = call["function"].values()
            first = call | {"index": index, "function": {"name": name, "arguments": text[:3]}}
            deltas += [
                {"tool_calls": [one]}
                for one in (first, {"index": index, "function": {"arguments": text[3:]}})
            ]
        choices = [*({"delta": delta} for delta in deltas), {"delta": {}, "finish_reason": "stop"}]
        return [{"choices": [choice]} for choice in choices]
    found = [{"type": "message_start", "message": response | {"content": [], "stop_reason": None}}]
    for index, block in enumerate(response["content"]):
        found.append({"type": "content_block_start", "index": index, "content_block": block | {"input": {}}})
        text = json.dumps(block["input"]) if "input" in block else ""
        found += [
            {"type": "content_block_delta", "index": index, "delta": {"partial_json": piece}}
            for piece in (text[:3], text[3:])
        ]
    return [*found, {"type": "message_delta", "delta": {"stop_reason": "end_turn"}}]


def streams(conversations, spell, as_text=True):
    for *_, request, response in calls(conversations, spell):
        text = "".join(f"data: {json.dumps(event)}\n\n" for event in events(response))
        yield {"request": {"body": request}, "response": {"body": text if as_text else events(response)}}


def own_keys(conversations):
    for _, id_, _, _, request, response in calls(conversations, _anthropic):
        yield {"trace_id": id_, "llm_request": request, "llm_response": response}


def halves(conversations):
    for _, id_, time, _, request, response in calls(conversations, _responses):
        yield {"request_id": id_, "event": "sent", "time": time, "body": request}
        yield {"request_id": id_, "event": "received", "time": time + 1, "body": response}


def snapshots(conversations):
    for *_, request, response in calls(conversations):
        yield request | {"messages": [*request["messages"], response["choices"][0]["message"]]}


def _constructed(message):
    """A message as LangChain serialises it."""
    kind = {"system": "System", "user": "Human", "assistant": "AI", "tool": "Tool"}[message["role"]]
    fields = {name: value for name, value in message.items() if name != "role"}
    fields["tool_calls"] = [
        {
            "id": call["id"],
            "name": call["function"]["name"],
            "args": json.loads(call["function"]["arguments"]),
        }
        for call in message.get("tool_calls", ())
    ]
    return {"lc": 1, "type": "constructor", "id": ["langchain", f"{kind}Message"], "kwargs": fields}


def _tree(conversations, spell=_openai):
    """Spans in no format: each turn of the user is a trace, with an agent's span above the others."""
    for _, id_, time, said, request, response in calls(conversations, spell):
        if said.user_text:
            trace = f"{id_}00"
            yield "agent", trace, trace, None, time, "clerk", None, None
        yield "llm", trace, f"{id_}01", trace, time + 1, "model", request, response
        for at, call in enumerate(said.calls, 2):
            yield "tool", trace, f"{id_}0{at}", trace, time + at, call.name, call, call.result


def langsmith(conversations, with_traces=True):
    for kind, trace, id_, parent, time, name, inputs, outputs in _tree(conversations):
        run = {"id": id_, "parent_run_id": parent, "name": name, "session_id": "the project"}
        run |= {
            "run_type": kind.replace("agent", "chain"),
            "start_time": iso(time),
            "end_time": iso(time + 1),
        }
        if kind == "llm":
            run["inputs"] = {"messages": [[*map(_constructed, inputs["messages"])]]}
            run["outputs"] = {"generations": [[{"message": _constructed(outputs["choices"][0]["message"])}]]}
            run["extra"] = {"invocation_params": {"model": "m", "tools": TOOLS}}
        elif kind == "tool":
            message = {"type": "tool", "tool_call_id": inputs.id, "content": outputs}
            run |= {"inputs": inputs.arguments, "outputs": {"output": message}}
        yield run | ({"trace_id": trace} if with_traces else {})


def agents_sdk(conversations, spell=_openai):
    for kind, trace, id_, parent, time, name, inputs, outputs in _tree(conversations, spell):
        data = {"type": kind, "name": name}
        if kind == "agent":
            yield {"object": "trace", "id": trace, "workflow_name": "Support", "group_id": None}
        elif kind == "tool":
            data |= {"type": "function", "input": json.dumps(inputs.arguments), "output": outputs}
        elif spell is _responses:
            response = outputs | {name: inputs[name] for name in ("instructions", "tools", "model")}
            data = {"type": "response", "_input": inputs["input"], "_response": response}
        else:
            data = {"type": "generation", "model": "m", "tools": TOOLS, "input": inputs["messages"]}
            data["output"] = [outputs["choices"][0]["message"]]
        ids = {"object": "trace.span", "id": id_, "trace_id": trace, "parent_id": parent}
        yield ids | {"started_at": iso(time), "ended_at": iso(time + 1), "span_data": data, "error": None}


def mlflow(conversations, version):
    def packed(id_, size):
        return id_ and base64.b64encode(int(id_).to_bytes(size, "big")).decode()

    traces = {}
    for kind, trace, id_, parent, time, name, inputs, outputs in _tree(conversations, _anthropic):
        own = {"spanType": kind.upper().replace("LLM", "CHAT_MODEL"), "spanOutputs": outputs}
        own["spanInputs"] = inputs.arguments if kind == "tool" else inputs
        span = {"attributes": {f"mlflow.{key}": json.dumps(value) for key, value in own.items()}}
        if version == 2:
            span |= {
                "context": {"trace_id": f"0x{trace}", "span_id": f"0x{id_}"},
                "name": f"{name}_{id_[-2:]}",
            }
            span |= {"parent_id": parent and f"0x{parent}", "start_time": time * 10**9, "status_code": "OK"}
        else:
            span |= {"trace_id": packed(trace, 16), "span_id": packed(id_, 8), "name": name}
            span |= {"parent_span_id": packed(parent, 8), "start_time_unix_nano": time * 10**9}
        traces.setdefault(trace, []).append(span)
    for trace, spans in traces.items():
        info = (
            {"request_id": trace, "request_metadata": {}}
            if version == 2
            else {"trace_id": trace, "trace_metadata": {}}
        )
        yield {"info": info, "data": {"spans": spans}}


def _ai_message(message, version):
    if message["role"] == "tool":
        part = (
            {"result": message["content"]}
            if version == 4
            else {"output": {"type": "text", "value": message["content"]}}
        )
        return {
            "role": "tool",
            "content": [{"type": "tool-result", "toolCallId": message["tool_call_id"], **part}],
        }
    parts = [{"type": "text", "text": message["content"]}] * bool(message["content"])
    for call in message.get("tool_calls", ()):
        name, arguments = call["function"].values()
        given = {"args" if version == 4 else "input": json.loads(arguments)}
        parts.append({"type": "tool-call", "toolCallId": call["id"], "toolName": name, **given})
    return {"role": message["role"], "content": parts}


def vercel(conversations, version):
    """Version 4 in OTLP, and version 5 as the objects of JavaScript's SDK."""
    for kind, trace, id_, parent, time, name, inputs, outputs in _tree(conversations):
        own = {"operationId": "ai.generateText", "response.text": "The last reply."}
        if kind == "tool":
            own = {"operationId": "ai.toolCall", "toolCall.name": name, "toolCall.id": inputs.id}
            own |= {"toolCall.args": json.dumps(inputs.arguments), "toolCall.result": json.dumps(outputs)}
        elif kind == "llm":
            reply = outputs["choices"][0]["message"]
            made = [
                {k: v for k, v in part.items() if k != "type"}
                for part in _ai_message(reply | {"content": ""}, version)["content"]
            ]
            own = {
                "operationId": "ai.generateText.doGenerate",
                "model.id": "m",
                "response.text": reply["content"] or "",
            }
            own["prompt.messages"] = json.dumps(
                [_ai_message(message, version) for message in inputs["messages"]]
            )
            own |= {"response.toolCalls": json.dumps(made), "prompt.tools": json.dumps(FUNCTIONS)}
        attributes = {f"ai.{key}": value for key, value in own.items()}
        if version == 4:
            yield otlp([{"trace": trace, "id": id_, "parent": parent, "time": time, **attributes}])
        else:
            ids = {"_spanContext": {"traceId": trace, "spanId": id_}, "parentSpanContext": {"spanId": parent}}
            yield ids | {"name": own["operationId"], "startTime": [time, 0], "attributes": attributes}


def _with(writer, *options):
    return lambda conversations: writer(conversations, *options)


EXPORTS = {
    "LiteLLM": litellm,
    "LiteLLM responses": _with(litellm, _responses),
    "LiteLLM messages": _with(litellm, _anthropic),
    "LiteLLM spend logs": spend_logs,
    "Helicone": helicone,
    "stored completions": stored_completions,
    "chat stream": _with(streams, _openai),
    "chat chunks": _with(streams, _openai, False),
    "responses stream": _with(streams, _responses),
    "messages stream": _with(streams, _anthropic),
    "own keys": own_keys,
    "halves": halves,
    "snapshots": snapshots,
    "LangSmith": langsmith,
    "LangSmith without trace ids": _with(langsmith, False),
    "Agents SDK": agents_sdk,
    "Agents SDK responses": _with(agents_sdk, _responses),
    "MLflow 2": _with(mlflow, 2),
    "MLflow 3": _with(mlflow, 3),
    "Vercel 4": _with(vercel, 4),
    "Vercel 5": _with(vercel, 5),
}
