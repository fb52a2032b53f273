"""What a record says about its episode: its id, outcome, task, time, model and tools."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from knowdo.core.conversation import ToolSpec
from knowdo.core.types import Json
from knowdo.data.tables.cells import is_missing
from knowdo.data.tables.rows import column_key
from knowdo.providers.common import obj
from knowdo.traces.conversations import Transcript
from knowdo.traces.episodes import Episode, Place, Turn
from knowdo.traces.markup import written_tools
from knowdo.traces.messages import ParsedMessage
from knowdo.traces.tools import parse_tools
from knowdo.traces.values import MAX_FIELD, MAX_FIELDS, as_name, as_timestamp, decode_json, outcome

Columns = Mapping[str, Sequence[str]]
"""The keys that the user has mapped to each role, such as `reward`."""

OUTCOMES = ("reward", "score", "success", "outcome", "resolved", "passed", "correct", "iscorrect")
_USUAL = {
    "episode": ("episodeid", "episode", "conversationid", "sessionid", "threadid", "traceid"),
    "reward": OUTCOMES,
    "task": ("taskid", "instanceid", "problemid", "questionid", "task"),
    "time": ("timestamp", "starttime", "startedat", "createdat", "created", "time", "ts", "date"),
    "model": ("model", "modelname", "modelid"),
}
_MAX_TOOLS = 1000
_RANKS = {name: (role, rank) for role, names in _USUAL.items() for rank, name in enumerate(names)}


@dataclass(slots=True)
class Facts:
    """The fields of an episode, as far as the records read so far give them."""

    session: str = ""
    """The id that the records of one episode share."""
    name: str = ""
    outcome: float | None = None
    task: str = ""
    time: float | None = None
    models: tuple[str, ...] = ()
    fields: dict[str, str] = field(default_factory=dict)
    tools: tuple[ToolSpec, ...] = ()
    odd_outcome: str = ""
    tool_list: Any = None
    """The definitions of `tools` as the log has them."""
    context: Json | None = None
    """The facts that the application passed for rules to read."""

    def offer(self, *tool_lists: Any) -> None:
        """Take the tools from the first of these lists that names any."""
        for tool_list in filter(None, tool_lists):
            if not self.tools:
                self.tools = _parsed_tools(tool_list)
                self.tool_list = tool_list if self.tools else self.tool_list or tool_list

    def offer_prompt(self, messages: Sequence[ParsedMessage]) -> None:
        """If no list names the tools, take those that the system prompt defines."""
        if not self.tools and messages and messages[0].role == "system" and "parameters" in messages[0].text:
            self.offer(written_tools(messages[0].text))

    def add(self, later: "Facts") -> None:
        """Merge in the facts of a later record of the same episode."""
        self.name, self.task = self.name or later.name, self.task or later.task
        self.tool_list = self.tool_list or later.tool_list
        self.context = self.context or later.context
        self.odd_outcome = later.odd_outcome or self.odd_outcome
        self.outcome = self.outcome if later.outcome is None else later.outcome
        self.time = min(filter(None, (self.time, later.time)), default=None)
        if later.models != self.models and len(self.models) < MAX_FIELDS:
            self.models = tuple({*self.models, *later.models})
        for name, value in later.fields.items():
            if len(self.fields) < MAX_FIELDS:
                self.fields.setdefault(name, value)
        if later.tools and later.tools != self.tools and len(self.tools) < _MAX_TOOLS:
            self.tools = tuple({tool["function"]["name"]: tool for tool in self.tools + later.tools}.values())

    def episode(
        self,
        place: Place,
        format_: str,
        turns: tuple[Turn, ...],
        transcripts: Mapping[str, Transcript] | None = None,
    ) -> Episode:
        """The episode with these facts and turns."""
        if self.models:
            self.fields["model"] = " + ".join(sorted(self.models))
        name = self.session or self.name or str(place)
        odd = self.odd_outcome if self.outcome is None else ""
        return Episode(
            name,
            place,
            format_,
            turns,
            self.tools,
            self.outcome,
            self.task,
            self.time,
            self.fields,
            odd,
            transcripts=transcripts or {},
            rule_context=self.context,
        )


_last_tools: tuple[Any, tuple[ToolSpec, ...]] = None, ()


def _parsed_tools(tool_list: Any) -> tuple[ToolSpec, ...]:
    """Records in a row usually list the same tools, and comparing lists is far quicker than parsing them."""
    global _last_tools
    if (last := _last_tools)[0] != tool_list:
        last = _last_tools = tool_list, parse_tools(tool_list)
    return last[1]


def find_path(record: Any, path: str) -> Any:
    """The value under a key or a dotted path, whose keys may hold dots themselves."""
    if not isinstance(record := decode_json(record), dict):
        return None
    if path in record:
        return record[path]
    for at, letter in enumerate(path):
        if letter == "." and path[:at] in record:
            found = find_path(record[path[:at]], path[at + 1 :])
            if found is not None:
                return found
    wanted = column_key(path)
    return next(
        (value for name, value in record.items() if len(name) < MAX_FIELD and column_key(name) == wanted),
        None,
    )


def facts_of(record: Json, columns: Columns, shown: Json | None = None) -> Facts:
    """A record's facts. Mapped keys are looked up in `record`, and the usual ones in `shown` if given."""
    facts = Facts()
    shown = record if shown is None else shown
    fields = facts.fields
    found: dict[str, Any] = {}
    ranks: dict[str, int] = {}
    metadata = obj(decode_json(shown.get("metadata")))
    for values, penalty in ((shown, 0), (metadata, len(_RANKS))):
        for name, value in values.items():
            if not (text := as_name(value)) or len(name) > MAX_FIELD:
                continue
            column = column_key(name)
            if len(text) <= MAX_FIELD and len(fields) < MAX_FIELDS and name != "metadata":
                fields.setdefault(column, text)
            if column in _RANKS:
                role, rank = _RANKS[column]
                if rank + penalty < ranks.get(role, 2 * len(_RANKS)) and _fits(role, value):
                    found[role], ranks[role] = value, rank + penalty
    for role, names in columns.items():
        if role in _USUAL and names:
            parts = [_mapped_value(record, metadata, name) for name in names]
            compound = len(parts) > 1 and role not in ("reward", "time") and any(map(as_name, parts))
            found[role] = " / ".join(map(as_name, parts)) if compound else parts[0]
    if found:
        facts.session, facts.task = as_name(found.get("episode")), as_name(found.get("task"))
        facts.outcome, facts.time = outcome(found.get("reward")), as_timestamp(found.get("time"))
        facts.models = as_models(found.get("model"))
    if facts.outcome is None:
        given = [found.get("reward")] if columns.get("reward") else [fields.get(name) for name in OUTCOMES]
        words = map(as_name, filter(None, given))
        facts.odd_outcome = next((word[:MAX_FIELD] for word in words if not is_missing(word)), "")
    if context := record.get("context") or metadata.get("context"):
        facts.context = obj(decode_json(context)) or None
    facts.name = fields.get("id") or fields.get("customid") or ""
    return facts


def as_models(value: Any) -> tuple[str, ...]:
    """A model's name as a tuple of one, or an empty tuple if there is none."""
    return (name[:MAX_FIELD],) if (name := as_name(value)) else ()


def _mapped_value(record: Json, metadata: Json, name: str) -> Any:
    value = find_path(record, name)
    return find_path(metadata, name) if value is None else value


def _fits(role: str, value: Any) -> bool:
    if role == "reward":
        return outcome(value) is not None
    return role != "time" or as_timestamp(value) is not None
