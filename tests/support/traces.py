"""Conversations, written in each log format, and damaged.

A conversation is a list of `LoggedTurn`. A writer takes several and a `Random`, and gives a file's bytes.
"""

import io
import json
import zipfile
from pathlib import Path
from typing import NamedTuple

from knowdo.traces.episodes import Episode
from knowdo.traces.reader import Listener, read_logs

KNOWN = frozenset({"action", "reward", "episode", "timestamp"})
START = 1_760_000_000
SYSTEM = {"role": "system", "content": "Be brief."}


class LoggedCall(NamedTuple):
    id: str
    name: str
    arguments: dict
    result: str
    error: bool = False


class LoggedTurn(NamedTuple):
    user_text: str
    text: str
    calls: tuple[LoggedCall, ...] = ()


class Read(NamedTuple):
    episodes: list
    rows: list
    skips: list
    notes: list


def read_paths(*paths, known=KNOWN, **columns):
    found = Read([], [], [], [])
    listener = Listener(found.skips.append, found.notes.append, lambda done, total: None)
    columns = {role: names.split(",") for role, names in columns.items()}
    for item in read_logs([str(path) for path in paths], columns, known, listener):
        if isinstance(item, Episode):
            found.episodes.append(item)
        else:
            found.rows.extend(item.rows)
    return found


def read(data, **options):
    Path("log").write_bytes(data.encode() if isinstance(data, str) else data)
    return read_paths("log", **options)


def lines(records):
    return "".join(json.dumps(record) + "\n" for record in records).encode()


def shuffled(records, rng):
    return rng.sample(records, len(records))


def _openai(said):
    calls = [
        {"id": c.id, "type": "function", "function": {"name": c.name, "arguments": json.dumps(c.arguments)}}
        for c in said.calls
    ]
    reply = {"role": "assistant", "content": said.text or None} | ({"tool_calls": calls} if calls else {})
    return [reply], [{"role": "tool", "tool_call_id": c.id, "content": c.result} for c in said.calls]


def _anthropic(said):
    blocks = [{"type": "text", "text": said.text}] * bool(said.text)
    blocks += [{"type": "tool_use", "id": c.id, "name": c.name, "input": c.arguments} for c in said.calls]
    results = [
        {"type": "tool_result", "tool_use_id": c.id, "content": c.result, "is_error": c.error}
        for c in said.calls
    ]
    return [{"role": "assistant", "content": blocks}], [{"role": "user", "content": results}] * bool(results)


def _responses(said):
    items = [{"type": "reasoning", "id": "rs", "summary": []}]
    text = [{"type": "output_text", "text": said.text}]
    items += [{"type": "message", "role": "assistant", "content": text}] * bool(said.text)
    items += [
        {"type": "function_call", "call_id": c.id, "name": c.name, "arguments": json.dumps(c.arguments)}
        for c in said.calls
    ]
    return items, [{"type": "function_call_output", "call_id": c.id, "output": c.result} for c in said.calls]


def _parts(said):
    parts = [{"type": "text", "content": said.text}] * bool(said.text)
    parts += [{"type": "tool_call", "id": c.id, "name": c.name, "arguments": c.arguments} for c in said.calls]
    results = [{"type": "tool_call_response", "id": c.id, "response": c.result} for c in said.calls]
    return [{"role": "assistant", "parts": parts}], [{"role": "tool", "parts": [r]} for r in results]


def _inspect(said):
    calls = [{"id": c.id, "function": c.name, "arguments": c.arguments} for c in said.calls]
    results = [
        {
            "role": "tool",
            "tool_call_id": c.id,
            "content": c.result,
            "error": {"message": "x"} if c.error else None,
        }
        for c in said.calls
    ]
    return [{"role": "assistant", "content": said.text, "tool_calls": calls}], results


def exchanges(conversation, spell=_openai):
    """For each turn: the history, the reply, and the results of its calls."""
    history = [SYSTEM]
    for said in conversation:
        history = history + _user_message(said)
        reply, results = spell(said)
        yield history, reply, results
        history = history + reply + results


def transcript(conversation, spell=_openai):
    messages = [SYSTEM]
    for said in conversation:
        reply, results = spell(said)
        messages += _user_message(said) + reply + results
    return messages


def _user_message(said):
    return [{"role": "user", "content": said.user_text}] * bool(said.user_text)


def requests(conversations, spell=_openai, timed=True):
    records = []
    for conversation in conversations:
        for turn, (history, reply, _) in enumerate(exchanges(conversation, spell)):
            if spell is _responses:
                request, response = {"input": history}, {"object": "response", "output": reply}
            elif spell is _anthropic:
                request, response = {"messages": history}, {"type": "message", "stop_reason": "x", **reply[0]}
            else:
                request, response = {"messages": history}, {"choices": [{"message": reply[0]}]}
            time = {"timestamp": START + turn} if timed else {}
            records.append({"request": {"model": "m", **request}, "response": response, **time})
    return records


def _batch(conversations, rng):
    records = []
    for number, record in enumerate(requests(conversations)):
        records.append({"custom_id": f"r{number}", "method": "POST", "body": record["request"]})
        records.append(
            {"custom_id": f"r{number}", "response": {"status_code": 200, "body": record["response"]}}
        )
    return lines(shuffled(records, rng))


def _flat(value, prefix):
    if not isinstance(value, dict | list):
        return {} if value is None else {prefix: value}
    pairs = value.items() if isinstance(value, dict) else enumerate(value)
    return {key: leaf for name, child in pairs for key, leaf in _flat(child, f"{prefix}.{name}").items()}


def current(history, reply):
    messages = {"gen_ai.input.messages": json.dumps(history), "gen_ai.output.messages": json.dumps(reply)}
    return {"gen_ai.operation.name": "chat", "gen_ai.request.model": "m", **messages}


def _indexed(history, reply):
    flat = _flat(history, "gen_ai.prompt") | _flat(reply, "gen_ai.completion")
    return {name.replace(".function.", "."): value for name, value in flat.items()}


def _oldest(history, reply):
    return {"gen_ai.prompt": json.dumps(history), "gen_ai.completion": json.dumps(reply)}


def _openinference(history, reply):
    def wrapped(messages):
        return [
            {"message": m | {"tool_calls": [{"tool_call": call} for call in m.get("tool_calls", ())]}}
            for m in messages
        ]

    flat = _flat(wrapped(history), "llm.input_messages") | _flat(wrapped(reply), "llm.output_messages")
    return {"openinference.span.kind": "LLM", **flat}


def _events(history, reply):
    events = [(f"gen_ai.{message['role']}.message", message) for message in history]
    return {"gen_ai.operation.name": "chat", "events": [*events, ("gen_ai.choice", {"message": reply[0]})]}


def spans(conversations, form=current, spell=_parts, wrap=False, split=False):
    """With `wrap` each call is recorded twice, and with `split` each turn is a trace of its own."""
    found = []

    def span(trace, parent, time, attributes):
        id_ = f"{len(found) + 1:016x}"
        found.append({"trace": f"{trace:032x}", "id": id_, "parent": parent, "time": time, **attributes})
        return id_

    for number, conversation in enumerate(conversations, 1):
        for turn, (history, reply, _) in enumerate(exchanges(conversation, spell)):
            time = START + 100 * turn
            if split or not turn:
                trace = 1000 * number + turn
                session = {"gen_ai.conversation.id": f"c{number}"} if split == "session" else {}
                root = span(trace, "", time, {"gen_ai.operation.name": "invoke_agent", **session})
            parent = span(trace, root, time + 1, form(history, reply))
            if wrap:
                span(trace, span(trace, parent, time + 2, {}), time + 3, form(history, reply))
            for order, call in enumerate(conversation[turn].calls):
                tool = {"name": call.name, "call.id": call.id, "call.result": call.result}
                tool["call.arguments"] = json.dumps(call.arguments)
                tool = {f"gen_ai.tool.{name}": value for name, value in tool.items()}
                span(trace, root, time + 10 + order, tool | ({"error.type": "E"} if call.error else {}))
    return found


def _pairs(attributes):
    return [{"key": name, "value": {"stringValue": value}} for name, value in attributes.items()]


def _attributes(span):
    return {name: value for name, value in span.items() if "." in name}


def otlp(found):
    def one(span):
        events = [
            {"name": name, "attributes": _pairs({"gen_ai.event.content": json.dumps(body)})}
            for name, body in span.get("events", ())
        ]
        ids = {"traceId": span["trace"], "spanId": span["id"], "parentSpanId": span["parent"]}
        time = {"startTimeUnixNano": str(span["time"] * 10**9)}
        return ids | time | {"attributes": _pairs(_attributes(span)), "events": events}

    return {"resourceSpans": [{"scopeSpans": [{"spans": [one(span) for span in found]}]}]}


def otlp_lines(found, rng):
    return lines(otlp([span]) for span in shuffled(found, rng))


def _log_records(conversations, rng):
    records = []
    for span in spans(conversations, _events, _openai):
        logs = [
            {
                "traceId": span["trace"],
                "spanId": span["id"],
                "eventName": name,
                "timeUnixNano": str(START + n),
            }
            | {"body": {"stringValue": json.dumps(body)}}
            for n, (name, body) in enumerate(span.pop("events", ()))
        ]
        records += [
            otlp([span]),
            *({"resourceLogs": [{"scopeLogs": [{"logRecords": [log]}]}]} for log in logs),
        ]
    return lines(shuffled(records, rng))


def _jaeger(conversations, rng):
    found = [
        {"traceID": span["trace"], "spanID": span["id"], "startTime": span["time"] * 10**6}
        | {"references": [{"refType": "CHILD_OF", "spanID": span["parent"]}]}
        | {"tags": [{"key": name, "value": value} for name, value in _attributes(span).items()]}
        for span in shuffled(spans(conversations, _indexed, _openai, wrap=True), rng)
    ]
    return json.dumps({"data": [{"spans": found}]}, indent=1).encode()


def _langfuse(conversations, rng):
    rows = []
    for span in shuffled(spans(conversations, spell=_openai), rng):
        row = {"id": span["id"], "trace_id": span["trace"], "parent_observation_id": span["parent"]}
        row |= {"start_time": span["time"], "type": "AGENT", "name": span.get("gen_ai.tool.name", "")}
        if "gen_ai.input.messages" in span:
            row |= {"type": "GENERATION", "input": span["gen_ai.input.messages"], "provided_model_name": "m"}
            row["output"] = json.loads(span["gen_ai.output.messages"])[0]
        elif row["name"]:
            row |= {"type": "TOOL", "input": span["gen_ai.tool.call.arguments"]}
            row |= {"output": span["gen_ai.tool.call.result"], "level": "ERROR" * ("error.type" in span)}
        rows.append(row)
    return lines(rows)


def inspect_log(conversations):
    samples = [
        {"id": n, "epoch": 1, "messages": transcript(c, _inspect), "scores": {"match": {"value": "C"}}}
        for n, c in enumerate(conversations)
    ]
    return {"status": "success", "eval": {"eval_id": "e", "task": "t", "model": "m"}, "samples": samples}


def zipped(members):
    data = io.BytesIO()
    with zipfile.ZipFile(data, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, value in members.items():
            archive.writestr(name, value if isinstance(value, bytes) else json.dumps(value))
    return data.getvalue()


def eval_archive(log, header="header.json"):
    samples = {f"samples/{n}_epoch_1.json": sample for n, sample in enumerate(log.pop("samples"))}
    return zipped({header: log, **samples})


def _one_by_one(conversations, rng):
    queues = [[m | {"session_id": f"s{n}"} for m in transcript(c)] for n, c in enumerate(conversations)]
    order = shuffled([queue for queue in queues for _ in queue], rng)
    return lines(queue.pop(0) for queue in order)


def _chats(key, spell):
    return lambda cs, rng: lines({key: transcript(c, spell), "reward": 1} for c in cs)


def _proxy(spell, timed=True):
    return lambda cs, rng: lines(shuffled(requests(cs, spell, timed), rng))


def _spans(*form, **options):
    return lambda cs, rng: otlp_lines(spans(cs, *form, **options), rng)


WRITERS = {
    "chat": _chats("messages", _openai),
    "chat list": lambda cs, rng: json.dumps([{"traj": transcript(c)} for c in cs], indent=2).encode(),
    "bare lists": lambda cs, rng: lines(transcript(c) for c in cs),
    "one by one": _one_by_one,
    "responses": _chats("input", _responses),
    "anthropic": _chats("messages", _anthropic),
    "proxy": _proxy(_openai),
    "proxy untimed": _proxy(_openai, timed=False),
    "proxy responses": _proxy(_responses),
    "proxy anthropic": _proxy(_anthropic),
    "batch": _batch,
    "otlp": lambda cs, rng: json.dumps(otlp(shuffled(spans(cs), rng))).encode(),
    "otlp wrapped": _spans(wrap=True),
    "otlp sessions": _spans(split="session"),
    "otlp traces": _spans(split=True),
    "otlp oldest": _spans(_oldest, _openai),
    "otlp events": _spans(_events, _openai),
    "otlp logs": _log_records,
    "jaeger": _jaeger,
    "openinference": _spans(_openinference, _openai),
    "langfuse": _langfuse,
    "inspect json": lambda cs, rng: json.dumps(inspect_log(cs), indent=2).encode(),
    "inspect eval": lambda cs, rng: eval_archive(inspect_log(cs)),
}

LOOKUP = LoggedCall("call_1", "look_up", {"order": 7}, "No such order.", True)
EXAMPLE = [
    LoggedTurn("Where is order 7?", "I will look.", (LOOKUP,)),
    LoggedTurn("", "", (LOOKUP,)),
    LoggedTurn("", "I cannot find it."),
    LoggedTurn("Try 8.", "", (LoggedCall("call_2", "look_up", {"order": 8}, "Shipped."),)),
    LoggedTurn("", "It has shipped."),
]

REACT = """BEGIN TRIAL 1
------------- BEGIN CORRECT AGENTS -------------

Question: Who wrote Emma?
Thought 1: I should search Emma.
Action 1: Search[Emma [novel]]
Observation 1: Emma is a novel.
Question: a word in it.
Action: another.
Thought 2: It is Austen.
Action 2: Finish[Jane Austen]
Observation 2: Answer is CORRECT
Correct answer: Jane Austen
"""

_ODD = (
    *(
        None,
        True,
        0,
        -1,
        1e308,
        10**400,
        float("nan"),
        "",
        "x",
        "\ud800",
        "\0",
        "{",
        "[[",
        '"',
        "[]",
        "9" * 5000,
    ),
    *(
        [],
        {},
        [None],
        [[]],
        [{}],
        {"": {}},
        {"type": []},
        {"role": {}},
        "assistant",
        "tool",
        "attachment://x",
    ),
)
_BYTES = (
    b"\0",
    b"\n",
    b"\r",
    b'"',
    b"\\",
    b",",
    b"{",
    b"}",
    b"[",
    b"]",
    b"\xff",
    b"\xef\xbb\xbf",
    b"[" * 3000,
)


def mutated(data, rng):
    """With a few values swapped for others if it is JSON, or else with a few bytes changed."""
    if rng.random() < 0.7:
        try:
            values = [json.loads(line) for line in ([data] if data.count(b"\n{") == 0 else data.splitlines())]
            return lines(swapped(values, rng))
        except (ValueError, RecursionError):
            pass
    data = bytearray(data)
    for _ in range(rng.randint(1, 4)):
        at, other = rng.randint(0, len(data)), rng.randint(0, len(data))
        end = rng.choice((at, at + 1, at + 1, at + rng.randint(0, 60), at + rng.randint(0, 60), len(data)))
        data[at:end] = rng.choice((rng.choice(_BYTES), rng.randbytes(1), b"", data[other : other + 80]))
    return bytes(data)


def swapped(values, rng):
    """In place, also inside strings that hold JSON."""
    slots, holders = [], [values]
    for holder in holders:
        for name in list(holder) if isinstance(holder, dict) else range(len(holder)):
            slots.append((holder, name))
            holders += [holder[name]] if isinstance(holder[name], dict | list) else []
    for holder, name in rng.sample(slots, min(len(slots), rng.choice((1, 2, 5, 20)))):
        other, key = rng.choice(slots)
        old, way = holder[name], rng.random()
        if isinstance(old, str) and old.startswith(("[{", '{"')) and way < 0.7:
            holder[name] = mutated(old.encode(errors="replace"), rng).decode(errors="replace")
        elif isinstance(holder, dict) and way < 0.2:
            holder[str(key)], holder[name] = json.loads(json.dumps(old)), None
        else:
            holder[name] = json.loads(json.dumps(other[key] if way < 0.5 else rng.choice(_ODD)))
    return values
