"""The process in which rules run, so that one that hangs, crashes or fills memory cannot harm its caller.

It reads pickled requests from its standard input and writes pickled results to its standard output. The first
request holds the rules, and each later one a conversation and the checks to make.
"""

import faulthandler
import inspect
import json
import os
import pickle
import signal
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import lru_cache, partial
from pathlib import Path
from types import ModuleType
from typing import Any

from knowdo.core.errors import one_line
from knowdo.rules.cel import Condition, Environment, EvaluationError
from knowdo.rules.cel_errors import CompileError
from knowdo.rules.cel_source import context_paths, references
from knowdo.rules.history import Calls, EarlierCall, History, MissingFact, ProposedCall, parse_json
from knowdo.rules.protocol import (
    LOAD_SECONDS,
    MAX_BYTES,
    Batch,
    Outcome,
    Problem,
    Task,
    reads_all_history,
    reads_calls,
)
from knowdo.rules.rule import VERDICTS, Missing, PythonCheck, Rule

Check = Callable[[History, ProposedCall], Any]


class CompiledRule:
    """A rule that is ready to be checked."""

    def __init__(self, rule: Rule, environment: Environment) -> None:
        self.rule, self.reads_calls = rule, reads_calls(rule)
        self._when = _compiled("when", lambda: Condition(environment, rule.when)) if rule.when else None
        self._require = (
            _compiled("require", lambda: Condition(environment, rule.require)) if rule.require else None
        )
        self._references = [*references(rule.when), *references(rule.require)]
        self._context_paths = [*context_paths(rule.when), *context_paths(rule.require)]
        check = rule.check
        self._check = _compiled("check", lambda: _load_check(check)) if check else None

    def outcome(self, history: History, call: ProposedCall, is_partial: bool) -> Outcome:
        """The verdict on one call. With `is_partial`, the start of the conversation is missing."""
        when, require, stage = self._when, self._require, "when"
        try:
            if is_partial and reads_all_history(self.rule.when):
                raise _history_missing()
            if when and not when.holds(history, call):
                return Outcome("not_applicable")
            if is_partial and (not require or reads_all_history(self.rule.require)):
                raise _history_missing()
            stage = "require"
            if require:
                if require.holds(history, call):
                    return Outcome("pass")
                facts = dict(when.facts(history, call) if when else ()) | dict(require.facts(history, call))
                return Outcome("violation", facts=tuple(facts.items()))
            if self._check:
                return _run_check(self._check, history, call, self.rule.source)
            return Outcome("unknown", "No judge was asked.", missing=Missing("judge"))
        except MissingFact as error:
            if not call.tool and self._is_argument(error.missing):
                return Outcome("not_applicable")  # a reply with no call has no arguments
            if name := self._absent_from_context(error.missing, history.context):
                return _lacks_context(name)
            return Outcome("unknown", one_line(error), missing=error.missing)
        except EvaluationError as error:
            return Outcome("unknown", f"The rule's {stage} failed: {error}.", failed=True)

    def _absent_from_context(self, missing: Missing, context: Any) -> str:
        """The field of the context that CEL lacked or found null, if that is what it lacked."""
        for path in self._context_paths if missing.kind == "field" else ():
            value = context
            for name in path:
                if not isinstance(value, dict):
                    break
                if value.get(name) is None and missing.name == ("" if name in value else name):
                    return name
                value = value.get(name)
        return ""

    def _is_argument(self, missing: Missing) -> bool:
        """Whether what CEL lacked is an argument, and not a field of a result or of the context."""
        kinds = {one.kind for one in self._references if one.name == missing.name}
        is_field = missing.kind == "field" and bool(missing.name) and self.rule.reads_arguments
        return is_field and ("argument" in kinds or "field" not in kinds)


class _NoArgument(KeyError):
    """A Python check read an argument of a reply that makes no call."""


class _NoArguments(dict[str, Any]):
    def __missing__(self, key: str) -> Any:
        raise _NoArgument(key)


class _NoContextField(KeyError):
    """A Python check read a field that the context lacks."""


class _Context(dict[str, Any]):
    def __missing__(self, key: str) -> Any:
        raise _NoContextField(key)


class _BadRule(Exception):
    """Its arguments are the key, the line within its value, and the cause."""


def _compiled(key: str, make: Callable[[], Any]) -> Any:
    try:
        return make()
    except CompileError as error:
        raise _BadRule(key, error.line, str(error)) from None


def _history_missing() -> MissingFact:
    return MissingFact("The earlier part of the conversation is not available.", Missing("history"))


def _lacks_context(name: str) -> Outcome:
    return Outcome("unknown", f"The context has no {name!r}.", missing=Missing("context", name))


def _load_check(check: PythonCheck) -> Check:
    path, name = Path(check.path), f"knowdo_check_{hash(check.path):x}"
    if name not in sys.modules:
        sys.path.insert(0, str(path.parent))
        module = sys.modules[name] = ModuleType(name)
        module.__file__ = check.path
        try:
            exec(compile(check.source, check.path, "exec"), vars(module))
        except (Exception, SystemExit) as error:
            raise CompileError(f"loading {path.name} failed: {_describe(error)}") from None
    function: Check | None = getattr(sys.modules[name], check.function, None)
    if not callable(function):
        names = [key for key, value in vars(sys.modules[name]).items() if callable(value) and key[0] != "_"]
        raise CompileError(f"{path.name} has no function {check.function!r}. It has: {', '.join(names)}")
    try:
        inspect.signature(function).bind(None, None)
    except TypeError:
        raise CompileError(f"{check.function} must take two arguments: conversation and call") from None
    if inspect.iscoroutinefunction(function):
        raise CompileError(f"{check.function} must be a plain function, and not an async one")
    return function


def _run_check(check: Check, history: History, call: ProposedCall, source: str) -> Outcome:
    try:
        # The check gets copies, since the other rules share the parsed values.
        calls = Calls(earlier.copy() for earlier in history.calls)
        call = replace(call)
        if not call.tool:
            vars(call)["args"] = _NoArguments()
        context = json.loads(json.dumps(history.context), object_hook=_Context)
        value = check(replace(history, calls=calls, context=context), call)
    except _NoArgument:
        return Outcome("not_applicable")
    except MissingFact:
        raise
    except LookupError as error:
        field = one_line(error.args[0], 80) if isinstance(error, KeyError) and error.args else ""
        # A key that the check does not spell out may come from an argument, which the agent can mend.
        if isinstance(error, _NoContextField) and (f'"{field}"' in source or f"'{field}'" in source):
            return _lacks_context(field)
        return Outcome("unknown", f"The check met a {_describe(error)}.", missing=Missing("field", field))
    except (Exception, SystemExit) as error:
        return Outcome("unknown", f"The rule's check failed: {_describe(error)}.", failed=True)
    verdict, reason = value if isinstance(value, tuple) and len(value) == 2 else (value, "")
    if isinstance(verdict, bool):
        verdict = "pass" if verdict else "violation"
    if not isinstance(verdict, str) or verdict not in VERDICTS:
        returned = one_line(repr(value), 60)
        reason = f"The rule's check returned {returned}, and not True, False or the name of a verdict."
        return Outcome("unknown", reason, failed=True)
    return Outcome(verdict, one_line(reason) if verdict in ("violation", "unknown") else "")


def _describe(error: BaseException) -> str:
    frames = traceback.extract_tb(error.__traceback__)
    own = not isinstance(error, SyntaxError) and frames[-1].filename != __file__
    place = f" ({Path(frames[-1].filename).name}, line {frames[-1].lineno})" if own else ""
    kind = KeyError if isinstance(error, _NoContextField) else type(error)
    return f"{kind.__name__}: {one_line(error, 200)}{place}"


class _Conversation:
    """A batch's conversation, whose results are parsed once for all of its checks."""

    def __init__(self, batch: Batch) -> None:
        self._batch = batch
        calls, context = [EarlierCall(call) for call in batch.calls], parse_json(batch.context)
        # The rules of one call come in a row, and get the same objects so that they share the work on them.
        self._history = lru_cache(2)(partial(_history, batch, calls, context))
        self._proposed = lru_cache(1)(ProposedCall)

    def outcome(self, rule: CompiledRule, task: Task) -> Outcome:
        """The verdict, which must not depend on whether calls that have no result yet will succeed."""
        batch = self._batch
        raw = batch.calls[task.earlier] if task.call is not None else None
        reply = batch.messages[task.position][1]
        call = self._proposed(raw.tool, raw.arguments, reply) if raw else self._proposed("", "{}", reply)
        outcome = rule.outcome(self._history(task.position, task.earlier, True), call, batch.is_partial)
        earlier = batch.calls[: task.earlier] if rule.reads_calls else ()
        if pending := [one for one in earlier if not 0 <= one.answered_at < task.position]:
            other = rule.outcome(self._history(task.position, task.earlier, False), call, batch.is_partial)
            if len({one.verdict in ("pass", "not_applicable") for one in (outcome, other)}) == 2:
                reason = (
                    f"It depends on whether {pending[-1].tool} succeeds, and that call has no result yet."
                )
                return Outcome("unknown", reason, missing=Missing("result", pending[-1].tool))
        return outcome


def _history(
    batch: Batch,
    parsed: Sequence[EarlierCall],
    context: Any,
    position: int,
    earlier: int,
    ok_if_unanswered: bool,
) -> History:
    calls = Calls(
        call if 0 <= raw.answered_at < position else call.unanswered(ok_if_unanswered)
        for raw, call in zip(batch.calls[:earlier], parsed, strict=False)
    )
    return History(batch.messages[:position], calls, context, batch.now, batch.zone)


@contextmanager
def _time_limit(seconds: float) -> Iterator[None]:
    """End this process if the block takes too long, even if it is inside compiled code."""
    if sys.platform == "win32":
        faulthandler.dump_traceback_later(seconds, exit=True)
        yield
        faulthandler.cancel_dump_traceback_later()
    else:
        signal.setitimer(signal.ITIMER_REAL, seconds)
        yield
        signal.setitimer(signal.ITIMER_REAL, 0)


def _set_limits() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent decides what Ctrl-C means
    if sys.platform != "win32":
        import resource

        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGALRM])
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        with suppress(ValueError):  # the limit is lower already
            resource.setrlimit(resource.RLIMIT_DATA, (MAX_BYTES, MAX_BYTES))


def main() -> None:
    """Compile the rules, and answer batches until the parent closes the pipe."""
    requests, results = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    # A check that prints or reads input must not touch the pipes.
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    _set_limits()

    def send(value: object) -> None:
        results.write(pickle.dumps(value))
        results.flush()

    rules: Sequence[Rule] = pickle.load(requests)
    environment, compiled = Environment(), []
    for rule in rules:
        try:
            with _time_limit(LOAD_SECONDS):
                compiled.append(CompiledRule(rule, environment))
        except _BadRule as error:
            send(Problem(*error.args))
            return
        send(None)
    while requests.peek(1):
        _answer(pickle.load(requests), compiled, send)
        environment.forget()


def _answer(batch: Batch, rules: Sequence[CompiledRule], send: Callable[[object], None]) -> None:
    conversation = _Conversation(batch)
    if batch.at_once:
        with _time_limit(batch.seconds):
            outcomes = [tuple(conversation.outcome(rules[task.rule], task)) for task in batch.tasks]
        send(outcomes)
        return
    for task in batch.tasks:
        with _time_limit(batch.seconds):
            outcome = conversation.outcome(rules[task.rule], task)
        send(tuple(outcome))
