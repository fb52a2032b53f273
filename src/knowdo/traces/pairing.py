"""Pairing the calls of a converted conversation with their results, by id, as providers require."""

from collections.abc import Mapping, Sequence
from itertools import count

from knowdo.core.types import Json
from knowdo.traces.parts import ParsedResult

OWN_FORMS = ("anthropic_content", "responses_output")
"""The keys under which a message keeps a provider's own form of itself."""


def pair_results(groups: list[list[Json]], span_results: Mapping[int, Sequence[ParsedResult]]) -> None:
    """Give every call an id and every result its call's, and add the results that only tool spans hold."""
    if not span_results and _are_paired(groups):
        return
    made_up = (f"knowdo_call_{number}" for number in count(1))
    known: set[str] = set()
    starts = [at for at, group in enumerate(groups) if group and group[0]["role"] == "assistant"]
    for start, end in zip([0, *starts], [*starts, len(groups)], strict=True):
        messages = [message for group in groups[start:end] for message in group]
        calls = messages[0].get("tool_calls", []) if messages else []
        for at, call in enumerate(calls):
            call["id"] = call["id"] or next(made_up)
            for copy in messages[0].get("chat_fields", {}).get("tool_calls", [])[at : at + 1]:
                copy["id"] = call["id"]
        known.update(call["id"] for call in calls)
        results = [message for message in messages if message["role"] == "tool"]
        answered = {result["tool_call_id"] for result in results}
        waiting = [call for call in calls if call["id"] not in answered]
        for result in results:
            if result["tool_call_id"] not in known:
                _adopt(result, _take(waiting, "", result.get("name", "")))
        unreported = list(calls)
        for span in span_results.get(start, ()) if calls else ():
            call = _take(unreported, span.id, span.name)
            result = next((one for one in results if call and one.get("tool_call_id") == call["id"]), {})
            if call and not result and span.text is not None:
                groups[start].append(
                    result := {"role": "tool", "tool_call_id": call["id"], "content": span.text}
                )
            if span.error:
                result["is_error"] = True


def _are_paired(groups: list[list[Json]]) -> bool:
    """Whether every call has an id, and every result has that of an earlier call, as in most logs."""
    known: set[str] = set()
    for group in groups:
        for message in group:
            if "tool_calls" in message:
                if message["role"] != "assistant" or "chat_fields" in message:
                    return False
                known.update([call["id"] for call in message["tool_calls"]])
            elif message["role"] == "tool" and message["tool_call_id"] not in known:
                return False
    return "" not in known


def _take(calls: list[Json], call_id: str, name: str) -> Json | None:
    """Remove and return the call with this id, or else the first with this name, or else the first."""
    if not calls:
        return None
    ranks = [(call["id"] != call_id, call["function"]["name"] != name) for call in calls]
    return calls.pop(ranks.index(min(ranks)))


def _adopt(result: Json, call: Json | None) -> None:
    """Make a result whose id names no call the answer to `call`. With no call and no id, a user says it."""
    if call:
        if result["tool_call_id"]:
            result.setdefault("log_fields", {})["tool_call_id"] = result["tool_call_id"]
        result["tool_call_id"] = call["id"]
    elif not result["tool_call_id"]:
        del result["tool_call_id"]
        own = {name: result.pop(name) for name in OWN_FORMS if name in result}
        result["log_fields"] = {"role": "tool"} | result.get("log_fields", {}) | own
        result["role"] = "user"
