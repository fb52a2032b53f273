"""Finds the tools, arguments, fields and values in rules that logs and their schemas do not know.

A misspelt name compiles, and then makes its rule unknown or silently idle. Only logs can show that.
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from difflib import SequenceMatcher, get_close_matches
from itertools import islice
from typing import Any

from knowdo.core.conversation import ToolSpec
from knowdo.core.errors import one_line
from knowdo.rules.cel_source import Reference, references, variables
from knowdo.rules.file import RulesFile
from knowdo.rules.history import EarlierCall, RawCall, parse_json
from knowdo.rules.rule import Missing, Rule, RuleCheck

_MOST_TOOLS, _MOST_NAMES = 10_000, 500
_ALIKE = 0.75
_PARSED = 20
"""How many calls of each tool are parsed, for names to suggest. Later ones are only searched as text."""
_OWN_FIELDS = frozenset({"tool", "args", "result", "ok", "role", "text"})
_ESCAPED = re.compile(r"[^ -~]|/")  # JSON writers differ on these, so a search as text could miss the name


@dataclass(frozen=True)
class UnknownName:
    """A name in a rule that the logs do not know."""

    rule: Rule
    key: str
    """The key of the rule that holds it."""
    line: int
    """Within the key's value, from 1."""
    kind: str
    """`tool`, `argument`, `field` or `value`."""
    name: str
    nearest: str
    """The most similar name that the logs do know, if there is one."""
    cause: str
    """Whole sentences, with the nearest name."""

    @property
    def is_misspelt(self) -> bool:
        """Whether the logs know a name so like it that the rule probably missed what it is about."""
        return SequenceMatcher(None, self.name.lower(), self.nearest.lower()).ratio() >= _ALIKE

    def message(self, file: RulesFile) -> str:
        """The place and the cause, in one line."""
        return f"{file.place(self.rule, self.key, self.line)}: {self.cause}"


@dataclass
class _Tool:
    """What the logs show of one tool."""

    names: dict[str, set[str]] = field(default_factory=lambda: defaultdict(set))
    """Its `argument` names, the `nested` names inside arguments, and the `field` names in its results."""
    schema: Any = None
    calls: int = 0
    results: int = 0


class NameChecker:
    """Learns names from logs, one conversation at a time and in flat memory, and holds rules against them."""

    def __init__(self, rules: Sequence[Rule]) -> None:
        self._references = {
            rule: [(key, one) for key in ("when", "require") for one in references(getattr(rule, key))]
            for rule in rules
        }
        named = [one for own in self._references.values() for _, one in own]
        self._wanted = {one.name for one in named if one.kind in ("argument", "field")}
        self._values = {(one.root, one.name): "" for one in named if one.kind == "value"}
        """For each field and compared text that the logs have yet to show, any near miss that they do."""
        self._tools: dict[str, _Tool] = {}
        self._has_logs = self._lists_tools = False
        self._decided: set[str] = set()
        self._missing: dict[str, Missing] = {}

    def add(self, tools: Iterable[ToolSpec], calls: Iterable[RawCall], checks: Iterable[RuleCheck]) -> None:
        """Learn from a conversation's tools and calls, and from the checks that were made on it."""
        self._has_logs = True
        for spec in tools:
            self._add_schema(spec)
        for call in calls:
            self._add_call(call)
            self._add_values(f"{call.arguments} {call.result}")
        for check in checks:
            rule, missing = check.rule, check.missing
            if check.verdict in ("pass", "violation"):
                self._decided.add(rule.id)
            elif missing and missing.kind == "field" and _written_at(rule, missing.name):
                self._missing.setdefault(rule.id, missing)

    def unknown(self) -> list[UnknownName]:
        """The unknown names, in the order of the rules. What the logs cannot tell is left out."""
        found: list[UnknownName] = []
        for rule in self._references if self._has_logs else ():
            own = {(one.kind, one.name): one for one in reversed([*self._unknown_in(rule)])}
            found += reversed(own.values()) if own else self._never_found(rule)
        return found

    def _tool(self, name: str) -> _Tool:
        if name not in self._tools and len(self._tools) < _MOST_TOOLS:
            self._tools[name] = _Tool()
        return self._tools.get(name) or _Tool()

    def _add_schema(self, spec: ToolSpec) -> None:
        self._lists_tools = True
        tool, schema = self._tool(spec["function"]["name"]), spec["function"].get("parameters")
        if isinstance(schema, dict) and schema != tool.schema:
            tool.schema = schema
            if isinstance(properties := schema.get("properties"), dict):
                self._learn(tool.names["argument"], properties)
            self._learn(tool.names["nested"], _properties(schema))
            self._add_values(str(schema))

    def _add_values(self, text: str) -> None:
        for (name, value), near in [*self._values.items()]:
            if _is_quoted(value, text):
                del self._values[name, value]
            elif not near and name in text:
                seen = re.findall(rf"""{name}["']: ?["']([^"'\\]{{1,64}})["']""", text)
                self._values[name, value] = next((one for one in seen if _is_near_miss(value, one)), "")

    def _add_call(self, call: RawCall) -> None:
        tool = self._tool(call.tool)
        tool.calls += 1
        arguments = tool.names["argument"]
        is_new = any(_is_quoted(name, call.arguments) for name in self._wanted - arguments)
        if (tool.calls <= _PARSED or is_new) and isinstance(args := parse_json(call.arguments), dict):
            self._learn(arguments, args)
            self._learn(tool.names["nested"], _keys(args))
        if call.result is None:
            return
        fields = tool.names["field"]
        if tool.results < _PARSED and (earlier := EarlierCall(call)).ok:
            tool.results += 1
            self._learn(fields, _keys(earlier.result))
        fields.update([name for name in self._wanted - fields if _is_quoted(name, call.result)])

    def _learn(self, known: set[str], names: Iterable[str]) -> None:
        known.update(name for name in names if len(known) < _MOST_NAMES or name in self._wanted)

    def _unknown_in(self, rule: Rule) -> Iterator[UnknownName]:
        governed = [("tools", Reference("tool", name, 1)) for name in rule.tools]
        for key, one in (*governed, *self._references[rule]):
            if one.kind == "value":
                nearest = self._values.get((one.root, one.name))
                if nearest and not _is_quoted(nearest, f"{rule.when} {rule.require}"):  # it allows for both
                    yield _unknown(rule, key, one, nearest, f"no logged {one.root} has")
                continue
            known, where = self._known(rule, one)
            if known is None or one.name in known:
                continue
            # A comparison may list a tool that these logs lack beside one that they have.
            is_spare = one.kind == "tool" and not known.isdisjoint(one.looked_up)
            nearest = "".join(get_close_matches(one.name, sorted(known), 1, 0.85 if is_spare else 0.6))
            if nearest or not is_spare:
                yield _unknown(rule, key, one, nearest, where)

    def _known(self, rule: Rule, one: Reference) -> tuple[set[str] | None, str]:
        """The names that would be right here, or None if the logs cannot tell, and where they were sought."""
        if one.kind == "tool":
            return set(self._tools), f"the logs {'neither offer nor' if self._lists_tools else 'never'} call"
        source = f"{rule.when}\n{rule.require}"
        if _ESCAPED.search(one.name):
            return None, ""
        if one.looked_up and one.kind == "field":
            return self._names(one.looked_up, "field"), f"no logged result of {_either(one.looked_up)} has"
        if one.kind == "argument" or one.root == "args":
            tools = one.looked_up or rule.tools or [*self._tools]
            owner = _either(tools) if one.looked_up or rule.tools else "any tool"
            names = self._names(tools, "argument" if one.kind == "argument" else "nested")
            return names, f"no logged call or schema of {owner} has"
        # A field of a local variable may come from any tool, from the application or from the rule itself.
        is_own = one.name in _OWN_FIELDS or re.search(rf"""["']{re.escape(one.name)}["']\s*:""", source)
        used = (*rule.tools, *self._tools_read(rule))
        is_shown = all(name in self._tools and self._tools[name].calls for name in used)
        if is_own or not is_shown or not variables(source).isdisjoint(("context", "google")):
            return None, ""
        return self._all_names(self._tools), "no logged call, result or schema has"

    def _names(self, tools: Sequence[str], kind: str) -> set[str] | None:
        """The names of this kind that any of the tools has, or None if one of them never shows its names."""
        found: set[str] = set()
        for name in tools:
            tool = self._tools.get(name)
            if not tool or not (tool.results if kind == "field" else tool.calls or tool.schema):
                return None
            found |= tool.names[kind]
        return found

    def _never_found(self, rule: Rule) -> Iterator[UnknownName]:
        """A field for want of which a rule never decided, and which none of the rule's tools has."""
        missing = self._missing.get(rule.id)
        if not missing or rule.id in self._decided or not (place := _written_at(rule, missing.name)):
            return
        read = self._tools_read(rule)
        known = self._all_names([*rule.tools, *read] if read and rule.tools else self._tools)
        if missing.name not in known:
            nearest = missing.nearest or "".join(get_close_matches(missing.name, sorted(known), 1))
            one = Reference("field", missing.name, place[1])
            yield _unknown(rule, place[0], one, nearest, "it never found in the logs")

    def _tools_read(self, rule: Rule) -> list[str]:
        return [one.name for _, one in self._references[rule] if one.kind == "tool"]

    def _all_names(self, tools: Iterable[str]) -> set[str]:
        known = (self._tools[name] for name in tools if name in self._tools)
        return {name for tool in known for names in tool.names.values() for name in names}


def _unknown(rule: Rule, key: str, one: Reference, nearest: str, where: str) -> UnknownName:
    hint = f" Did you mean {one_line(nearest, 80)!r}?" if nearest else ""
    cause = f"rule {rule.id!r} names the {one.kind} {one_line(one.name, 80)!r}, which {where}.{hint}"
    return UnknownName(rule, key, one.line, one.kind, one.name, nearest, cause)


def _is_quoted(name: str, text: str) -> bool:
    return name in text and (f'"{name}"' in text or f"'{name}'" in text)


def _is_near_miss(one: str, other: str) -> bool:
    """Whether two values differ only in case and separators, or by one letter that is left out or moved.

    Mere likeness is not enough, since "inactive" is like "active".
    """
    short, long = sorted((re.sub(r"[\s_-]", "", text.casefold()) for text in (one, other)), key=len)
    if short == long or len(short) < 5 or not long.isalpha():
        return short == long
    without_one = [{text[:at] + text[at + 1 :] for at in range(len(text))} for text in (short, long)]
    return short in without_one[1] or (sorted(short) == sorted(long) and bool(set.intersection(*without_one)))


def _either(tools: Sequence[str]) -> str:
    return one_line(" or ".join(tools), 200)


def _written_at(rule: Rule, name: str) -> tuple[str, int] | None:
    """The key and line at which a rule spells out a field, unless it may be one of `context`."""
    sources = {"when": rule.when, "require": rule.require, "check": rule.check.source if rule.check else ""}
    for key, source in sources.items():
        found = name and re.search(rf"""[.'"]{re.escape(name)}(?!\w)""", source)
        if found and not re.search(r"\bcontext\b", source):
            return key, 1 if key == "check" else source.count("\n", 0, found.start()) + 1
    return None


def _keys(value: Any, depth: int = 8) -> Iterator[str]:
    if depth and isinstance(value, dict | list):
        yield from value if isinstance(value, dict) else ()
        for item in islice(value.values() if isinstance(value, dict) else value, _MOST_NAMES):
            yield from _keys(item, depth - 1)


def _properties(schema: Any, depth: int = 16) -> Iterator[str]:
    """The names of the properties anywhere in a JSON Schema."""
    if depth and isinstance(schema, dict | list):
        if isinstance(schema, dict) and isinstance(schema.get("properties"), dict):
            yield from schema["properties"]
        for item in schema.values() if isinstance(schema, dict) else schema:
            yield from _properties(item, depth - 1)
