"""Compiles and evaluates CEL, with `calls.last`, `sum`, and arithmetic that mixes integers and doubles.

JSON does not tell 2 from 2.0, and standard CEL refuses to multiply one kind by the other. The binding lets no
overload be added to an operator that is declared. So an expression is checked in one environment, whose
operators take anything, and is run in another, which adds the mixed overloads to the standard ones.
"""

import json
import math
import operator
import re
from collections.abc import Callable, Iterator, Sequence
from datetime import datetime
from difflib import get_close_matches
from functools import cached_property, partial
from itertools import product
from typing import Any

from cel_expr_python import cel

from knowdo.core.errors import one_line
from knowdo.rules import cel_source
from knowdo.rules.cel_errors import CompileError, check_item_fields, compile_error, without_status
from knowdo.rules.history import Calls, History, MissingFact, ProposedCall, includes, no_such_call
from knowdo.rules.rule import Missing

T = cel.Type
_LIST, _MAP = T.List(T.DYN), T.Map(T.DYN, T.DYN)
_VARIABLES = {
    "tool": T.STRING,
    "args": T.Map(T.STRING, T.DYN),
    "reply": T.STRING,
    "now": T.TIMESTAMP,
    "context": T.Map(T.STRING, T.DYN),
    "messages": T.List(T.Map(T.STRING, T.STRING)),
    "calls": T.List(T.Map(T.STRING, T.DYN)),
}
_LARGE_VARIABLES = frozenset({"calls", "messages"})
_EXTENSIONS = ("bindings", "strings", "math", "lists", "sets", "two-var-comprehensions")
_ARITHMETIC = {"_+_": operator.add, "_-_": operator.sub, "_*_": operator.mul, "_/_": operator.truediv}
_COMPARISONS = ("_<_", "_<=_", "_>_", "_>=_")
_TIMES = (T.TIMESTAMP, T.DURATION)
_KINDS = (T.NULL, T.BOOL, T.INT, T.DOUBLE, T.STRING, *_TIMES, _LIST, _MAP)
_ABSENT = re.compile(r"Index error|SELECT to non-message|null_type")
_MAX_FACTS, _MAX_VALUES, _MAX_VALUE_CHARS = 12, 6, 120


class EvaluationError(Exception):
    """An expression failed for another reason than a missing fact."""


class Environment:
    """The variables and functions that rules may use. It evaluates one expression at a time."""

    def __init__(self) -> None:
        self.forget()
        mixed = ([T.INT, T.DOUBLE], [T.DOUBLE, T.INT])
        self._checker = self._environment(
            [_function(name, None, [[T.DYN, T.DYN]]) for name in _ARITHMETIC]
            + [_function(name, None, [[T.DYN, T.DYN]], T.BOOL) for name in _COMPARISONS]
        )
        self._runtime = self._environment(
            [_function(name, apply, mixed, T.DOUBLE) for name, apply in _ARITHMETIC.items()]
        )

    def forget(self) -> None:
        """Let go of the latest conversation."""
        self._history, self._call = History((), Calls(), {}, None, None), ProposedCall("", "{}", "")
        self._activations: dict[frozenset[str], tuple[dict[str, Any], cel.Activation]] = {}
        self._missing: dict[str, MissingFact] = {}
        """What the rules of this call lacked, by the message of the error value that stands for it."""
        self._results: list[Any] = []
        self._values: dict[int, list[Any]] = {}

    def _environment(self, operators: list[cel.FunctionDecl]) -> cel.Env:
        config = {
            "stdlib": {"exclude_functions": [{"name": name} for name in (*_ARITHMETIC, *_COMPARISONS)]},
            "extensions": [{"name": name} for name in _EXTENSIONS],
        }
        look_ups = [[tool, *args] for tool, args in product([T.STRING, _LIST], [[], [_MAP]])]
        # The binding converts a time only if the overload says that it returns one.
        facts = [
            cel.Overload(f"fact#{at}", kind if kind in _TIMES else T.DYN, [T.INT, kind], impl=self._record)
            for at, kind in enumerate(_KINDS)
        ]
        functions = [
            _function("calls.last", self._last, look_ups),
            _function("last", self._last_of, [[_LIST, *rest] for rest in look_ups], is_member=True),
            _function("sum", _sum, [[_LIST]]),
            _function("knowdo.timestamp", self._timestamp, [[T.STRING], [T.INT], [T.TIMESTAMP]], T.TIMESTAMP),
            cel.FunctionDecl("knowdo.fact", facts),
        ]
        return cel.NewEnv(
            config=cel.NewEnvConfigFromYaml(json.dumps(config)),
            variables=_VARIABLES,
            functions=operators + functions,
            container="knowdo",  # so that knowdo.timestamp is found before the standard one
        )

    def compile(self, source: str) -> cel.Expression:
        """Compile a condition, or raise CompileError."""
        try:
            checked = self._checker.compile(source)
        except RuntimeError as error:
            raise compile_error(str(error), source, _VARIABLES) from None
        check_item_fields(source)
        if checked.return_type() not in (T.BOOL, T.DYN):
            raise CompileError(f"it must be true or false, but is of type {checked.return_type().name()}")
        return self._runtime.deserialize(checked.serialize())

    def evaluate(self, expression: cel.Expression, source: str, history: History, call: ProposedCall) -> bool:
        """Whether the condition holds. Raises MissingFact or EvaluationError if that cannot be told."""
        if history is not self._history or call is not self._call:
            self._history, self._call, self._activations, self._missing = history, call, {}, {}
        self._results, self._values = [], {}
        data, activation = self._activation(cel_source.variables(source) & _LARGE_VARIABLES)
        try:
            value = expression.eval(activation)
        except RuntimeError as error:
            if "Iteration budget" in str(error):
                raise EvaluationError("it went over the limit of 10,000 iterations") from None
            raise EvaluationError(without_status(str(error))) from None
        if value.type() == T.BOOL:
            return bool(value.value())
        if value.type() == T.ERROR:
            raise self._explain(without_status(value.value()), data)
        raise EvaluationError(f"it gave a value of type {value.type().name()}, and not true or false")

    def recorded(self) -> dict[int, list[Any]]:
        """The values that the latest evaluation passed to `knowdo.fact`, by index."""
        return self._values

    def _activation(self, large: frozenset[str]) -> tuple[dict[str, Any], cel.Activation]:
        """The variables, with only these large ones. The rules of a call share the binding's copy."""
        if large not in self._activations:
            data = dict(self._variables(_VARIABLES.keys() - (_LARGE_VARIABLES - large)))
            self._activations[large] = data, self._runtime.Activation(data)
        return self._activations[large]

    def _variables(self, used: set[str]) -> Iterator[tuple[str, Any]]:
        history, call = self._history, self._call
        getters: dict[str, Callable[[], Any]] = {
            "tool": lambda: call.tool,
            "args": lambda: call.args,
            "reply": lambda: call.reply,
            "now": lambda: history.now,
            "context": lambda: history.context,
            "messages": lambda: [message._asdict() for message in history.messages],
            "calls": lambda: [
                {"tool": one.tool, "args": one.args, "result": one.result, "ok": one.ok}
                for one in history.calls
            ],
        }
        for name in sorted(used):
            try:
                yield name, getters[name]()
            except MissingFact as error:  # it matters only if the evaluation reaches this variable
                self._missing[f'No value with name "{name}" found in Activation'] = error

    def _explain(self, cause: str, data: dict[str, Any]) -> Exception:
        if cause in self._missing:
            return self._missing[cause]
        if found := re.match(r'Key not found in map : "?(.*?)"?$', cause, re.DOTALL):
            name = one_line(found[1], 80)
            known = set(_keys([*data.values(), *self._results])) - {name}
            nearest = "".join(get_close_matches(name, sorted(known), 1, 0.7))
            return MissingFact(f"There is no field {name!r}.", Missing("field", name, nearest=nearest))
        if _ABSENT.search(cause):
            reason = "A value that the rule reads is null, is plain text or is past the end of its list."
            return MissingFact(reason, Missing("field"))
        if found := re.match(r"No matching overloads found : (.*)\((.*)\)$", cause):
            return EvaluationError(f"{found[1].strip('_@')} cannot be applied to ({found[2]})")
        return EvaluationError(one_line(cause, 200))

    def _last(self, tool: str | list[str], args: dict[str, Any] | None = None) -> Any:
        try:
            self._results.append(self._history.calls.last(tool, args))
        except MissingFact as error:
            raise self._noted(error) from None
        return self._results[-1]

    def _last_of(self, calls: list[Any], tool: str | list[str], args: dict[str, Any] | None = None) -> Any:
        tools = [tool] if isinstance(tool, str) else tool
        for call in reversed(calls):
            succeeded = call["ok"] and call["result"] is not None
            if call["tool"] in tools and succeeded and includes(call["args"], args):
                return call["result"]
        raise self._noted(no_such_call(tools, args))

    def _noted(self, error: MissingFact) -> MissingFact:
        self._missing[str(error)] = error
        return error

    def _timestamp(self, value: str | int | datetime) -> datetime:
        """Also read a date, or a time with no zone, in the zone that the file gives for `now`."""
        if isinstance(value, int):
            return datetime.fromtimestamp(value).astimezone()
        try:
            moment = datetime.fromisoformat(value) if isinstance(value, str) else value
        except ValueError:
            raise ValueError(f"{one_line(value, 40)!r} is not a date or a time in ISO 8601") from None
        if moment.tzinfo is None and self._history.zone is None:
            raise ValueError(f'the time {value} has no zone. Add one, as in timestamp(text + "Z")')
        return moment.replace(tzinfo=moment.tzinfo or self._history.zone)

    def _record(self, index: int, value: Any) -> Any:
        values = self._values.setdefault(index, [])
        values[:] = [*(old for old in values if old != value), value][-_MAX_VALUES:]
        return value


class Condition:
    """A compiled `when` or `require`."""

    def __init__(self, environment: Environment, source: str) -> None:
        self._environment, self._source = environment, source
        self._expression = environment.compile(source)

    def holds(self, history: History, call: ProposedCall) -> bool:
        """Whether it is true. Raises MissingFact or EvaluationError if that cannot be told."""
        return self._environment.evaluate(self._expression, self._source, history, call)

    def facts(self, history: History, call: ProposedCall) -> tuple[tuple[str, str], ...]:
        """The expressions that an evaluation reads, with their values. One in a loop lists its last few."""
        try:
            expression, names = self._recording
            self._environment.evaluate(expression, self._source, history, call)
        except (CompileError, EvaluationError, MissingFact):  # a value of a type that cannot be recorded
            return ()
        read = {names[index]: values for index, values in self._environment.recorded().items()}
        # A whole record says little beside the fields that were taken from it.
        plain = {name: values for name, values in read.items() if not _holds_records(values)} or read
        shown = [(name, ", then ".join(map(_show, values))) for name, values in plain.items()]
        return tuple(shown[-_MAX_FACTS:])

    @cached_property
    def _recording(self) -> tuple[cel.Expression, list[str]]:
        source, names = cel_source.record_facts(self._source, "knowdo.fact")
        return self._environment.compile(source), names


def _function(
    name: str,
    implementation: Callable[..., Any] | None,
    signatures: Sequence[Sequence[cel.Type]],
    returns: cel.Type = T.DYN,
    is_member: bool = False,
) -> cel.FunctionDecl:
    overload = partial(cel.Overload, impl=implementation) if implementation else cel.Overload
    overloads = [overload(f"{name}#{at}", returns, types, is_member) for at, types in enumerate(signatures)]
    return cel.FunctionDecl(name, overloads)


def _sum(values: list[Any]) -> float:
    if not all(type(value) in (int, float) for value in values):
        raise ValueError("sum needs a list of numbers")
    # Rounding makes 0.1 + 0.2 equal to 0.3, as sums of money are expected to be.
    return sum(values) if all(type(value) is int for value in values) else round(math.fsum(values), 9)


def _keys(value: Any, depth: int = 5) -> Iterator[str]:
    if depth and isinstance(value, dict | list):
        yield from value if isinstance(value, dict) else ()
        for item in (list(value.values()) if isinstance(value, dict) else value)[:100]:
            yield from _keys(item, depth - 1)


def _holds_records(values: list[Any]) -> bool:
    return any(isinstance(one, dict) or (isinstance(one, list) and _holds_records(one)) for one in values)


def _in_order(value: Any) -> Any:
    """The value with its maps sorted, since the binding orders them anew in each process."""
    if isinstance(value, dict):
        return {key: _in_order(value[key]) for key in sorted(value, key=str)}
    return [*map(_in_order, value)] if isinstance(value, list) else value


def _show(value: Any) -> str:
    def as_text(other: Any) -> str:
        return other.isoformat() if isinstance(other, datetime) else str(other)

    return one_line(json.dumps(_in_order(value), ensure_ascii=False, default=as_text), _MAX_VALUE_CHARS)
