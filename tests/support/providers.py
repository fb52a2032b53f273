"""Whole replies and streams as the providers send them, in "chat", "responses" or "messages".

Calls are (name, arguments). Every reply has used 100 tokens in and 5 out.
"""

import json

THOUGHT = "Let me think."
SIGNATURE = "c2lnbmVk"


def reply(protocol, text=None, calls=(), thinking=False):
    return _REPLIES[protocol](text, calls, thinking)


def stream(protocol, text=None, calls=(), thinking=False, usage=True):
    """Only Chat Completions can leave usage out, as it does unless asked."""
    body = reply(protocol, text, calls, thinking)
    if protocol == "chat":
        return "".join(f"data: {json.dumps(c)}\n\n" for c in _chunks(body, usage)) + "data: [DONE]\n\n"
    if protocol == "responses":
        return named({**event, "sequence_number": n} for n, event in enumerate(response_events(body)))
    return named(message_events(body))


def named(events):
    return "".join(f"event: {event['type']}\ndata: {json.dumps(event)}\n\n" for event in events)


def _pieces(text):
    size = max(1, -(-len(text) // 3))
    return [text[at : at + size] for at in range(0, len(text), size)]


def _completion(text, calls, thinking):
    message = {"role": "assistant", "content": text, "refusal": None, "annotations": []}
    if thinking:
        message["reasoning_content"] = THOUGHT
    if calls:
        message["tool_calls"] = [
            {"id": f"call_{n}", "type": "function", "function": {"name": name, "arguments": json.dumps(args)}}
            for n, (name, args) in enumerate(calls)
        ]
    finish = "tool_calls" if calls else "stop"
    return {
        "id": "chatcmpl-1",
        "object": "chat.completion",
        "created": 1700000000,
        "model": "m",
        "choices": [{"index": 0, "message": message, "logprobs": None, "finish_reason": finish}],
        "usage": {
            "prompt_tokens": 100,
            "completion_tokens": 5,
            "total_tokens": 105,
            "prompt_tokens_details": {"cached_tokens": 0},
            "completion_tokens_details": {"reasoning_tokens": 0},
        },
    }


def _chunks(body, usage):
    head = {"id": body["id"], "object": "chat.completion.chunk", "created": body["created"], "model": "m"}
    message, finish = body["choices"][0]["message"], body["choices"][0]["finish_reason"]

    def chunk(delta, finish=None):
        return {**head, "choices": [{"index": 0, "delta": delta, "logprobs": None, "finish_reason": finish}]}

    yield chunk({"role": "assistant", "content": None if message["content"] is None else ""})
    for field in ("reasoning_content", "content"):
        for piece in _pieces(message.get(field) or ""):
            yield chunk({field: piece})
    for index, call in enumerate(message.get("tool_calls", ())):
        function = call["function"]
        yield chunk({"tool_calls": [{"index": index, **call, "function": {**function, "arguments": ""}}]})
        for piece in _pieces(function["arguments"]):
            yield chunk({"tool_calls": [{"index": index, "function": {"arguments": piece}}]})
    yield chunk({}, finish)
    if usage:
        yield {**head, "choices": [], "usage": body["usage"]}


def _response(text, calls, thinking):
    output = []
    if thinking:
        summary = [{"type": "summary_text", "text": THOUGHT}]
        output.append({"id": "rs_1", "type": "reasoning", "summary": summary, "encrypted_content": SIGNATURE})
    if text is not None:
        content = [{"type": "output_text", "text": text, "annotations": [], "logprobs": []}]
        output.append(
            {"id": "msg_1", "type": "message", "role": "assistant", "status": "completed", "content": content}
        )
    for n, (name, args) in enumerate(calls):
        call = {"call_id": f"call_{n}", "name": name, "arguments": json.dumps(args)}
        output.append({"id": f"fc_{n}", "type": "function_call", "status": "completed", **call})
    return {
        "id": "resp_1",
        "object": "response",
        "created_at": 1700000000,
        "model": "m",
        "status": "completed",
        "error": None,
        "incomplete_details": None,
        "output": output,
        "parallel_tool_calls": True,
        "tool_choice": "auto",
        "tools": [],
        "usage": {
            "input_tokens": 100,
            "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
            "output_tokens": 5,
            "output_tokens_details": {"reasoning_tokens": 0},
            "total_tokens": 105,
        },
    }


def response_events(body):
    begun = {**body, "status": "in_progress", "output": [], "usage": None}
    yield {"type": "response.created", "response": begun}
    yield {"type": "response.in_progress", "response": begun}
    for index, item in enumerate(body["output"]):
        empty, inner = _ITEMS[item["type"]]
        yield {"type": "response.output_item.added", "output_index": index, "item": {**item, **empty}}
        for kind, fields in inner(item):
            yield {"type": f"response.{kind}", "item_id": item["id"], "output_index": index, **fields}
        yield {"type": "response.output_item.done", "output_index": index, "item": item}
    yield {"type": "response.completed", "response": body}


def _summary_events(item):
    for n, part in enumerate(item["summary"]):
        yield "reasoning_summary_part.added", {"summary_index": n, "part": {**part, "text": ""}}
        yield "reasoning_summary_text.delta", {"summary_index": n, "delta": part["text"]}
        yield "reasoning_summary_text.done", {"summary_index": n, "text": part["text"]}
        yield "reasoning_summary_part.done", {"summary_index": n, "part": part}


def _text_events(item):
    for n, part in enumerate(item["content"]):
        at = {"content_index": n}
        yield "content_part.added", {**at, "part": {**part, "text": "", "annotations": [], "logprobs": []}}
        for piece in _pieces(part["text"]):
            yield "output_text.delta", {**at, "delta": piece, "logprobs": []}
        for k, annotation in enumerate(part["annotations"]):
            yield "output_text.annotation.added", {**at, "annotation_index": k, "annotation": annotation}
        yield "output_text.done", {**at, "text": part["text"], "logprobs": part["logprobs"]}
        yield "content_part.done", {**at, "part": part}


def _call_events(item):
    field = "arguments" if item["type"] == "function_call" else "input"
    for piece in _pieces(item[field]):
        yield f"{item['type']}_{field}.delta", {"delta": piece}
    yield f"{item['type']}_{field}.done", {field: item[field]}


_ITEMS = {
    "reasoning": ({"summary": []}, _summary_events),
    "message": ({"status": "in_progress", "content": []}, _text_events),
    "function_call": ({"status": "in_progress", "arguments": ""}, _call_events),
    "custom_tool_call": ({"input": ""}, _call_events),
}


def _message(text, calls, thinking):
    content = [{"type": "thinking", "thinking": THOUGHT, "signature": SIGNATURE}] if thinking else []
    if text:
        content.append({"type": "text", "text": text})
    for n, (name, args) in enumerate(calls):
        content.append({"type": "tool_use", "id": f"toolu_{n}", "name": name, "input": args})
    return {
        "id": "msg_1",
        "type": "message",
        "role": "assistant",
        "model": "m",
        "content": content,
        "stop_reason": "tool_use" if calls else "end_turn",
        "stop_sequence": None,
        "usage": {
            "input_tokens": 100,
            "cache_creation_input_tokens": 0,
            "cache_read_input_tokens": 0,
            "output_tokens": 5,
            "service_tier": "standard",
        },
    }


def message_events(body):
    begun = {**body, "content": [], "stop_reason": None, "usage": {**body["usage"], "output_tokens": 1}}
    yield {"type": "message_start", "message": begun}
    yield {"type": "ping"}
    for index, block in enumerate(body["content"]):
        empty, deltas = _deltas(block)
        yield {"type": "content_block_start", "index": index, "content_block": {**block, **empty}}
        for delta in deltas:
            yield {"type": "content_block_delta", "index": index, "delta": delta}
        yield {"type": "content_block_stop", "index": index}
    delta = {"stop_reason": body["stop_reason"], "stop_sequence": None}
    yield {"type": "message_delta", "delta": delta, "usage": {"output_tokens": 5}}
    yield {"type": "message_stop"}


def _deltas(block):
    kind = block["type"]
    if kind == "tool_use":
        pieces = ["", *_pieces(json.dumps(block["input"]))]
        return {"input": {}}, [{"type": "input_json_delta", "partial_json": piece} for piece in pieces]
    deltas = [{"type": f"{kind}_delta", kind: piece} for piece in _pieces(block[kind])]
    if kind == "thinking":
        signed = {"type": "signature_delta", "signature": block["signature"]}
        return {"thinking": "", "signature": ""}, [*deltas, signed]
    cited = [{"type": "citations_delta", "citation": citation} for citation in block.get("citations", ())]
    return {"text": "", **({"citations": []} if cited else {})}, [*cited, *deltas]


_REPLIES = {"chat": _completion, "responses": _response, "messages": _message}
