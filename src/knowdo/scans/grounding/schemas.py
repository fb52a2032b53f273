"""Finds arguments that break their tool's JSON Schema.

A schema comes from the log, so it is not trusted. No reference is followed out of it, each validation has a
budget of steps, and patterns run on an engine that takes linear time.
"""

import json
from collections.abc import Callable, Iterator
from functools import lru_cache
from itertools import islice
from typing import Annotated, Any

import orjson

from knowdo.core.errors import one_line
from knowdo.core.types import Json
from knowdo.scans.grounding.history import History, MadeCall
from knowdo.scans.grounding.result import Check, Status
from knowdo.scans.items import format_call
from knowdo.traces.episodes import Turn
from knowdo.traces.tools import parse_tools

_LARGEST_SCHEMA = 200_000  # bytes
_MOST_STEPS = 20_000
_PATTERN_STEPS = 200  # what one match counts as
_LONGEST_PATTERN = 500
_LONGEST_MATCHED = 10_000  # characters
_UNSUPPORTED = frozenset({"patternProperties", "unevaluatedProperties", "unevaluatedItems", "$dynamicRef"})
"""Keywords whose work cannot be bounded."""
_TYPE_NAMES = {"dict": "object", "float": "number", "double": "number", "int": "integer", "str": "string"} | {
    "bool": "boolean",
    "list": "array",
    "tuple": "array",
}
_PYTHON_TYPES = {
    str: "string",
    bool: "boolean",
    int: "integer",
    float: "number",
    list: "array",
    dict: "object",
}
_SIMPLE_KEYWORDS = frozenset(
    {"type", "enum", "properties", "required", "additionalProperties", "items"}
    | {"description", "title", "default", "examples", "format", "nullable", "$schema"}
)


class _Unusable(Exception):
    """The schema cannot be applied within the limits."""


def check_arguments(history: History) -> Iterator[Check]:
    """One check for each call."""
    for made in history.calls:
        schema = history.definitions.get(made.call.name, {}).get("parameters")
        status, problem = _judge(made, history.turns[made.turn], schema) if schema else ("schema", "")
        if status == "fault":
            detail = f"The arguments of {made.call.name} break its schema: {problem}."
            yield Check("bad_arguments", made.turn, status, detail, format_call(made.call), call=made.call)
        else:
            yield Check("bad_arguments", made.turn, status)


def _judge(made: MadeCall, turn: Turn, schema: Json) -> tuple[Status, str]:
    arguments = made.call.arguments
    if turn.partial or turn.cut:
        return "history", ""
    if not isinstance(arguments, str) and is_plainly_valid(arguments, schema, [_MOST_STEPS]):
        return "pass", ""
    if not _is_as_written(made, turn):
        return "history", ""
    if isinstance(arguments, str):
        # Some frameworks pass plain text to a tool that has one parameter.
        is_broken = arguments.lstrip().startswith("{") and (made.failed or made.call.result is None)
        return ("fault", "they are not valid JSON") if is_broken else ("unclear", "")
    try:
        problem = first_problem(arguments, schema)
        if problem and (own := _own_schema(turn, made.call.name)) and own != schema:
            problem = first_problem(arguments, own)
    except _Unusable:
        return "schema", ""
    return ("fault", problem) if problem else ("pass", "")


def _is_as_written(made: MadeCall, turn: Turn) -> bool:
    """Whether the log has the model's own arguments: not left out, masked or taken from a tool's span."""
    if "redacted" in str(made.call.arguments).lower():
        return False
    for entry in turn.transcript.entries[turn.position : turn.position + 1]:
        return bool(entry.calls) and (bool(made.call.arguments) or made.failed or "{}" in repr(entry.raw))
    return True


def _own_schema(turn: Turn, name: str) -> Any:
    """The schema that this turn was given. Another agent of the episode may have a tool of the same name."""
    offered = (tool["function"] for tools in turn.transcript.tool_lists for tool in parse_tools(tools))
    return next((tool.get("parameters") for tool in offered if tool["name"] == name), None)


def is_plainly_valid(value: Any, schema: Any, steps: list[int]) -> bool:
    """Whether a value fits a schema that has only the commonest keywords. False means that it is not known.

    Nearly every call does, and this is many times faster than jsonschema. `steps` holds the budget left.
    """
    steps[0] -= 1
    if steps[0] < 0 or not isinstance(schema, dict) or not schema.keys() <= _SIMPLE_KEYWORDS:
        return False
    kind = _PYTHON_TYPES.get(type(value))
    if not kind or (schema.get("type", kind) != kind and (kind, schema["type"]) != ("integer", "number")):
        return False
    if "enum" in schema:
        listed = schema["enum"]
        return kind == "string" and isinstance(listed, list) and value in listed[:1000]
    if kind == "array":
        return all(is_plainly_valid(item, schema.get("items", {}), steps) for item in value)
    if kind != "object":
        return True
    properties, required = schema.get("properties", {}), schema.get("required", [])
    if not (isinstance(properties, dict) and isinstance(required, list)):
        return False
    other = schema.get("additionalProperties", {})
    return all(isinstance(name, str) and name in value for name in required) and all(
        is_plainly_valid(inner, properties.get(name, other), steps) for name, inner in value.items()
    )


def first_problem(arguments: Json, schema: Json) -> str:
    """How the arguments break the schema, in words, or "" if they do not."""
    try:
        text, size = orjson.dumps(schema), len(str(arguments))
        if len(text) > _LARGEST_SCHEMA:
            raise _Unusable
        return _validator(text).first_problem(arguments, size + len(text))
    except Exception as error:  # jsonschema raises whatever a malformed schema leads to
        raise _Unusable from error


class _BoundedValidator:
    """A validator for one schema. It reads the dialects of providers, and gives up beyond its budget."""

    def __init__(self, text: bytes) -> None:
        from jsonschema import Draft202012Validator, validators
        from referencing import Registry

        schema = json.loads(text, object_hook=_without_dialect)
        self._standard = Draft202012Validator.VALIDATORS
        keywords = {name: self._bounded(name) for name in self._standard}
        # An empty registry has no way to fetch a reference.
        self._validator = validators.extend(Draft202012Validator, keywords)(schema, registry=Registry())
        self._steps = self._error_cost = 0

    def first_problem(self, arguments: Json, size: int) -> str:
        """As the module's `first_problem`. An error quotes the value, so its cost depends on `size`."""
        from jsonschema.exceptions import best_match

        self._steps, self._error_cost = 0, 1 + size // 1000
        error = best_match(islice(self._validator.iter_errors(arguments), 1))
        if error is None:
            return ""
        # A keyword that is itself malformed, such as `"required": "name"`, is the schema's fault.
        if error.validator in ("required", "enum") and not isinstance(error.validator_value, list):
            raise _Unusable
        if isinstance(error.validator_value, bool) and str(error.validator).startswith("exclusive"):
            raise _Unusable
        path = ".".join(map(str, error.absolute_path))
        return one_line(f"in {path}, {error.message}" if path else error.message, 200)

    def _spend(self, steps: int) -> None:
        self._steps += steps
        if self._steps > _MOST_STEPS:
            raise _Unusable

    def _bounded(self, name: str) -> Callable[..., Iterator[Any]]:
        def keyword(validator: Any, setting: Any, value: Any, schema: Json) -> Iterator[Any]:
            length = len(value) if isinstance(value, list | dict) else 0
            breadth = len(setting) if isinstance(setting, list | dict) else 0
            self._spend(
                1 + (breadth + len(schema)) // 10 + length * (length // 100 if name == "uniqueItems" else 0)
            )
            self._spend(
                length if name in ("items", "contains", "additionalProperties", "propertyNames") else 0
            )
            if not _UNSUPPORTED.isdisjoint(schema) or (name == "$ref" and not setting.startswith("#")):
                raise _Unusable
            if value is None and (schema.get("nullable") or schema.get("default", 0) is None):
                return
            if name == "multipleOf" and float in (type(setting), type(value)):
                return  # binary fractions make 19.99 no multiple of 0.01
            if name == "type":
                listed = setting if isinstance(setting, list) else [setting]
                setting = [_TYPE_NAMES.get(one.lower(), one.lower()) for one in listed]
                if "any" in setting:
                    return
            check = self._match if name == "pattern" else self._standard[name]
            for error in check(validator, setting, value, schema) or ():
                self._spend(self._error_cost)
                yield error

        return keyword

    def _match(self, validator: Any, pattern: str, value: Any, schema: Json) -> Iterator[Any]:
        import pydantic
        from jsonschema import ValidationError

        if not isinstance(value, str):
            return
        self._spend(_PATTERN_STEPS + len(value))
        if len(pattern) > _LONGEST_PATTERN or len(value) > _LONGEST_MATCHED:
            raise _Unusable
        if (matcher := _matcher(pattern)) is None:
            raise _Unusable
        try:
            matcher(value)
        except pydantic.ValidationError:
            yield ValidationError(f"{value!r} does not match {pattern!r}")


@lru_cache(maxsize=256)
def _validator(text: bytes) -> _BoundedValidator:
    return _BoundedValidator(text)


@lru_cache(maxsize=64)
def _matcher(pattern: str) -> Callable[[str], Any] | None:
    """A function that raises unless a string matches, or None if Rust's regex engine refuses the pattern."""
    import pydantic

    try:
        return pydantic.TypeAdapter(
            Annotated[str, pydantic.StringConstraints(pattern=pattern)]
        ).validate_python
    except Exception:
        return None


def _without_dialect(schema: Json) -> Json:
    """The object without `$schema`, at which jsonschema would change to a validator that has no bounds, and
    without `$id`, which would make a local reference a remote one.
    """
    return {k: v for k, v in schema.items() if k not in ("$schema", "$id") or not isinstance(v, str)}
