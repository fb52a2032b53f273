"""Drafts rules from the JSON Schemas of tools: required arguments, enums and bounds."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from knowdo.analysis.drafting.drafts import Draft, Pattern, merged
from knowdo.analysis.drafting.fields import has, is_number, is_scalar, literal, select
from knowdo.core.conversation import ToolSpec
from knowdo.core.types import Json
from knowdo.rules.rule import Rule
from knowdo.scans.scope import in_words

_MOST_NODES, _MOST_STEPS, _MOST_OPTIONS = 300, 4, 30
_TOOLS_IN_RULE = 15
_GROUNDS = (
    "From the schemas of the tools. It checks the form of a call, so it does not count as governing it."
)
_BOUNDS = {
    "minimum": ("{}", ">=", "be at least {}"),
    "exclusiveMinimum": ("{}", ">", "be over {}"),
    "maximum": ("{}", "<=", "be at most {}"),
    "exclusiveMaximum": ("{}", "<", "be under {}"),
    "minItems": ("size({})", ">=", "have {} or more items"),
    "maxItems": ("size({})", "<=", "have {} or fewer items"),
    "minLength": ("size({})", ">=", "have {} or more characters"),
    "maxLength": ("size({})", "<=", "have {} or fewer characters"),
}


class _Step(NamedTuple):
    """A step from a value into a property, or with no key, into each of its items."""

    key: str | None
    is_optional: bool
    is_nullable: bool


class SchemaDrafter:
    """Collects what every logged version of each tool's schema demands.

    A schema that is made for one conversation may list that user's own values, which no rule should hold.
    """

    def __init__(self) -> None:
        self._latest: dict[str, Any] = {}
        self._patterns: dict[str, list[Pattern]] = {}
        self._required: dict[str, list[str]] = {}

    @property
    def has_schemas(self) -> bool:
        """Whether any tool came with a schema."""
        return bool(self._latest)

    def add(self, spec: ToolSpec) -> None:
        """Take in one definition of a tool."""
        name, schema = spec["function"]["name"], spec["function"].get("parameters")
        if isinstance(schema, dict) and schema != self._latest.get(name):
            self._latest[name], own = schema, dict.fromkeys(_patterns(schema))
            self._patterns[name] = [pattern for pattern in self._patterns.get(name, own) if pattern in own]
            required = _required(_resolved(schema, schema)[0])
            self._required[name] = [key for key in self._required.get(name, required) if key in required]

    def drafts(self, tools: Sequence[str]) -> Iterator[Draft]:
        """The drafts for these tools. Required arguments share a rule, since they are many and all alike."""
        found = ((tool, pattern) for tool in tools for pattern in self._patterns.get(tool, ()))
        yield from merged("schema", ((tool, pattern, _GROUNDS) for tool, pattern in found))
        demanding = [tool for tool in tools if self._required.get(tool)]
        for start in range(0, len(demanding), _TOOLS_IN_RULE):
            own = tuple(demanding[start : start + _TOOLS_IN_RULE])
            table = ",\n".join(f"  {literal(tool)}: {literal(self._required[tool])}" for tool in own)
            require = f"{{\n{table}\n}}[tool].all(required, required in args)"
            text = "A call must have every argument that its tool's schema requires."
            rule = Rule("required-arguments", text, own, require=require, from_schema=True)
            yield Draft(rule, "schema", (_GROUNDS,))


def _required(schema: Json) -> list[str]:
    given = schema.get("required")
    return [key for key in given if isinstance(key, str)] if isinstance(given, list) else []


def _patterns(root: Json) -> Iterator[Pattern]:
    queue = deque([(_resolved(root, root)[0], tuple[_Step, ...]())])
    for _ in range(_MOST_NODES):
        if not queue:
            return
        schema, steps = queue.popleft()
        required = _required(schema)
        yield from _own_patterns(schema, required, steps) if steps else ()
        properties = schema.get("properties")
        children = [*properties.items()] if isinstance(properties, dict) else []
        for key, child in (*children, (None, schema.get("items"))) if len(steps) < _MOST_STEPS else ():
            inner, is_nullable = _resolved(child, root)
            if inner and (steps or key is not None):
                queue.append((inner, (*steps, _Step(key, key not in (None, *required), is_nullable))))


def _resolved(schema: Any, root: Json) -> tuple[Json, bool]:
    """The schema behind a local `$ref` or a union with null, and whether null is allowed."""
    is_nullable = False
    for _ in range(_MOST_STEPS):
        if not isinstance(schema, dict):
            break
        kind, union = schema.get("type"), schema.get("anyOf") or schema.get("oneOf") or schema.get("allOf")
        is_nullable |= schema.get("nullable") is True or (isinstance(kind, list) and "null" in kind)
        if isinstance(reference := schema.get("$ref"), str):
            schema = root if reference.startswith("#/") else None
            for key in reference.split("/")[1:]:
                schema = schema.get(key) if isinstance(schema, dict) else None
        elif isinstance(union, list) and len(rest := [one for one in union if one != {"type": "null"}]) == 1:
            schema, is_nullable = rest[0], is_nullable or len(union) > 1
        else:
            return schema, is_nullable
    return {}, False


def _own_patterns(schema: Json, required: Sequence[str], steps: Sequence[_Step]) -> Iterator[Pattern]:
    label = "".join("[]" if step.key is None else f".{step.key}" for step in steps).lstrip(".")
    if required:
        name, clause = f"{label}-required", f"{label} must have {in_words(required, 'and')}"
        yield _pattern(name, clause, steps, lambda value: " && ".join(has(value, key) for key in required))
    options: Any = [schema["const"]] if "const" in schema else schema.get("enum")
    is_short = isinstance(options, list) and 0 < len(options) <= _MOST_OPTIONS
    if is_short and all(option is None or is_scalar(option) for option in options):
        clause = f"{label} must be {in_words([*map(literal, options)], 'or')}"
        yield _pattern(f"{label}-options", clause, steps, lambda value: f"{value} in {literal(options)}")
    if bounds := list(_bounds(schema)):
        clause = f"{label} must {' and '.join(words for _, words in bounds)}"
        yield _pattern(
            f"{label}-bounds", clause, steps, lambda value: " && ".join(t.format(value) for t, _ in bounds)
        )


def _bounds(schema: Json) -> Iterator[tuple[str, str]]:
    """Each bound as CEL with a place for the value, and in words."""
    for key, (measure, operator, words) in _BOUNDS.items():
        if is_number(limit := schema.get(key)):
            if schema.get(exclusive := f"exclusive{key.title()}") is True:  # as OpenAPI 3.0 writes it
                measure, operator, words = _BOUNDS[exclusive]
            yield f"{measure} {operator} {literal(limit)}", words.format(limit)


def _pattern(name: str, clause: str, steps: Sequence[_Step], test: Callable[[str], str]) -> Pattern:
    """An argument that may be absent goes into `when`, so that the rule then does not apply."""
    value, is_given = _entered("args", steps[0], 0)
    return Pattern(name, clause, _nested(value, steps[1:], test), is_given)


def _nested(root: str, steps: Sequence[_Step], test: Callable[[str], str]) -> str:
    if not steps:
        return test(root)
    value, is_given = _entered(root, steps[0], sum(step.key is None for step in steps))
    inner = _nested(value, steps[1:], test)
    inner = f"!({is_given}) || ({inner})" if is_given else inner
    return f"{root}.all({value}, {inner})" if steps[0].key is None else inner


def _entered(root: str, step: _Step, loops: int) -> tuple[str, str]:
    """CEL for the value after a step, and for whether it is given, which is empty if it has to be."""
    value = f"item{loops if loops > 1 else ''}" if step.key is None else select(root, step.key)
    tests = [step.is_optional and has(root, step.key or ""), step.is_nullable and f"{value} != null"]
    return value, " && ".join(test for test in tests if test)
