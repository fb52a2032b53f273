"""LangSmith's runs: from its API, its bulk export or its SDK, listed or nested under `child_runs`."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from knowdo.core.types import Json
from knowdo.providers.common import drop_none, obj, objects
from knowdo.traces.facts import OUTCOMES
from knowdo.traces.formats import LogRecord, RecordFormat
from knowdo.traces.markup import is_call_list, literal
from knowdo.traces.spans import Span, mapped_keys, run_attributes, span_step
from knowdo.traces.steps import UNKNOWN_TRACE, Step
from knowdo.traces.values import as_list, as_name, as_timestamp, decode_json, first_value

_RUN_TYPES = frozenset({"llm", "chat_model", "tool", "chain", "retriever", "embedding", "prompt", "parser"})
_PLUMBING = ("ls_", "lc_", "langgraph_", "checkpoint_", "openai_", "LANGSMITH_", "LANGCHAIN_", "_")
"""The starts of the keys that the libraries themselves add to a run's metadata."""
_IDENTITY = ("run_type", "name", "trace_id", "dotted_order", "parent_run_id")
_SPEAKER = re.compile(r"^(System|Human|AI|Tool|Function): ", re.M)
_CALLS = re.compile(r"\[\{'(?:name|id|type)': |\{'(?:name|arguments)': ")


@dataclass
class LangSmithFormat(RecordFormat):
    """Runs. A run's `session_id` names its project, so only the id of a thread joins traces.

    The SDK sends a run in two records: a post when it starts, and a patch when it ends. The patch may not say
    what kind of run it ends.
    """

    _running: dict[str, Json] = field(default_factory=dict, init=False)
    """By id, what identifies each run that was posted and is not yet patched."""

    def matches(self, value: Json, around: Json) -> bool:
        if not value.get("run_type"):
            return "dotted_order" in value or (bool(self._running) and _id(value) in self._running)
        return as_name(value.get("run_type")).lower() in _RUN_TYPES and not value.keys().isdisjoint(
            ("inputs", "outputs", "trace_id", "parent_run_id", "start_time", "child_runs")
        )

    def children(self, value: Json) -> Iterator[Json]:
        for child in objects(decode_json(value.get("child_runs"))):
            run = child | {"trace_id": _trace(value) if _id(value) else _trace(child)}
            run["parent_run_id"] = _id(value)
            yield run
            yield from self.children(run)

    def read(self, record: LogRecord) -> Iterator[Step]:
        run = self._identified(record.value)
        extra, parent = obj(decode_json(run.get("extra"))), as_name(run.get("parent_run_id"))
        metadata = obj(decode_json(first_value(run, "metadata", "custom_metadata") or extra.get("metadata")))
        settings = obj(extra.get("invocation_params"))
        kind = as_name(run.get("run_type")).lower().replace("chat_model", "llm")
        outputs = _outputs(run, kind)
        attributes = run_attributes(kind, _inputs(run, outputs), outputs, not parent)
        attributes |= drop_none(
            metadata={name: value for name, value in metadata.items() if not name.startswith(_PLUMBING)},
            task_id=run.get("reference_example_id"),
            project=run.get("session_name"),
            **self._scores(run),
        )
        if kind == "llm":
            model = metadata.get("ls_model_name") or first_value(settings, "model", "model_name")
            attributes["gen_ai.request.model"] = model or attributes.get("gen_ai.request.model")
            attributes["gen_ai.tool.definitions"] = first_value(settings, "tools", "functions")
        elif kind == "tool" and extra.get("tool_call_id"):
            attributes["gen_ai.tool.call.id"] = extra["tool_call_id"]
        attributes = mapped_keys(run, self.columns) | attributes
        start, end = as_timestamp(run.get("start_time")), as_timestamp(run.get("end_time"))
        error = as_name(run.get("error")) or ("" if run.get("status") == "error" else None)
        name = as_name(run.get("name"))
        trace, id_ = _trace(run) or record.place.file, _id(run) or record.place.at
        span = Span(trace, id_, parent, name, start, end, attributes, [], error, "LangSmith", whole=True)
        yield span_step(span, record.place.file, {}, self.columns)

    def _identified(self, run: Json) -> Json:
        """The run, with the kind and the place in its trace that a patch leaves out."""
        posted = self._running.pop(_id(run), {})
        if run.get("run_type") and _id(run) and run.get("outputs") is None and not run.get("end_time"):
            self._running[_id(run)] = {name: run.get(name) for name in _IDENTITY}
        replied = not obj(decode_json(run.get("outputs"))).keys().isdisjoint(("generations", "choices"))
        return {"run_type": "llm" if replied else "chain"} | posted | drop_none(**run)

    def _scores(self, run: Json) -> Json:
        """The mean of each kind of feedback that may be the outcome."""
        return {
            name: obj(stats).get("avg")
            for name, stats in obj(decode_json(run.get("feedback_stats"))).items()
            if name.lower() in OUTCOMES or name in self.columns.get("reward", ())
        }


def _id(run: Json) -> str:
    return as_name(first_value(run, "id", "run_id"))


def _trace(run: Json) -> str:
    """The id of the run at the top. Early versions name only a run's parent."""
    top = as_name(run.get("dotted_order")).partition(".")[0].partition("Z")[2]
    if known := as_name(run.get("trace_id")) or top:
        return known
    return UNKNOWN_TRACE if _id(run) else ""


def _inputs(run: Json, outputs: Any) -> Any:
    """The inputs. LangChain's `RunCollectorCallbackHandler` keeps a chat model's messages as one text."""
    inputs = decode_json(run.get("inputs"))
    if not (prompts := as_list(obj(inputs).get("prompts"))) or not _SPEAKER.match(as_name(prompts[0])):
        return inputs
    if any(
        "message" not in one for listed in as_list(obj(outputs).get("generations")) for one in objects(listed)
    ):
        return inputs  # A model that completes text was given just that.
    parts = _SPEAKER.split(as_name(prompts[0]))[1:]
    return [*map(_spoken, parts[::2], parts[1::2])]


def _spoken(speaker: str, text: str) -> Json:
    """One message of such a text. A reply's calls follow its words, in Python's notation."""
    message = {"role": speaker.lower(), "content": text.removesuffix("\n")}
    if speaker == "AI" and (start := _CALLS.search(text)):
        value = literal(text[start.start() :])
        if is_call_list(calls := as_list(value) or [value]):
            return message | {"content": text[: start.start()], "tool_calls": calls}
    return message


def _outputs(run: Json, kind: str) -> Any:
    """The outputs, without the object that LangSmith puts around a value that is not one."""
    outputs = decode_json(run.get("outputs"))
    if isinstance(outputs, dict) and outputs.keys() == {"output"}:
        return outputs["output"]
    return (
        None
        if outputs == {} or (kind == "llm" and as_list(obj(outputs).get("generations")) == [[]])
        else outputs
    )
