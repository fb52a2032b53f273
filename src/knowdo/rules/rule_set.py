"""Checks proposed calls against a set of rules. Scans, audits and the guard all come through here."""

import asyncio
import hashlib
import json
import os
import pickle
import signal
import subprocess
import sys
import threading
import weakref
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import nullcontext, suppress
from datetime import datetime
from functools import cached_property
from itertools import groupby
from typing import Any

from knowdo.core.conversation import Message, message_text
from knowdo.core.errors import InputError
from knowdo.rules.cel_source import variables
from knowdo.rules.history import RawCall, raw_calls
from knowdo.rules.protocol import (
    CHECK_SECONDS,
    LOAD_SECONDS,
    MAX_BYTES,
    Batch,
    Outcome,
    Problem,
    Task,
    reads_messages,
    reads_results,
)
from knowdo.rules.rule import Rule, RuleCheck, UserMessages

_MAX_WORKERS = 4
_SMALL_BYTES, _LARGE_BYTES, _HUGE_BYTES = 2**18, 2**20, 2**23
_ENVIRONMENT = {
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "MALLOC_MMAP_THRESHOLD_": str(2**20),  # or glibc keeps the memory of the largest batch
    "MALLOC_TRIM_THRESHOLD_": str(2**23),
}
_START = "import sys; sys.path[:] = sys.argv[1:]; from knowdo.rules.worker import main; main()"


class BadRule(InputError):
    """A rule does not compile. `problem` says where in the rule, for a caller that knows its file."""

    def __init__(self, rule: Rule, problem: Problem) -> None:
        cause = problem.cause + ("" if problem.cause.endswith("?") else ".")
        super().__init__(f"the {problem.key} of rule {rule.id!r} is not valid: {cause}")
        self.rule, self.problem = rule, problem


class RuleSet:
    """Compiled rules. It may be shared among threads, and pickled.

    Making one raises BadRule if a rule does not compile. The rules run in worker processes, which end when
    the set is closed or collected. With `give_up_after`, a rule that has ended its worker so many times is
    not run again, and all its verdicts are unknown: a scan must not wait for it at every call.
    """

    def __init__(
        self,
        rules: Sequence[Rule],
        now: datetime | None = None,
        give_up_after: int | None = None,
        user_messages: UserMessages | None = None,
    ) -> None:
        self.rules, self.now, self._give_up_after = tuple(rules), now, give_up_after
        self.user_messages = user_messages or UserMessages()
        self.governed = frozenset(tool for rule in rules for tool in rule.tools)
        """The tools that some rule names."""
        self.governs_every_reply = any(not rule.tools for rule in rules)
        self._per_call = [(at, rule.tools) for at, rule in enumerate(rules) if rule.is_about_calls]
        self._per_reply = [at for at, rule in enumerate(rules) if not rule.is_about_calls]
        self._reading_messages = {at for at, rule in enumerate(rules) if reads_messages(rule)}
        self._reading_results = {at for at, rule in enumerate(rules) if reads_results(rule)}
        self._large = threading.Lock()
        self._crashes: Counter[int] = Counter()
        self._free = threading.BoundedSemaphore(_MAX_WORKERS)
        self._idle = [_Worker(self.rules)]

    def __reduce__(self) -> tuple[Any, ...]:
        return RuleSet, (self.rules, self.now, self._give_up_after, self.user_messages)

    @property
    def digest(self) -> str:
        """A hash of everything that decides a verdict or is told to a model. It holds no path."""
        rules = [
            [r.id, r.text, r.tools, r.when, r.require, r.check and r.check[1:], r.judge, r.on_violation]
            for r in self.rules
        ]
        return hashlib.sha256(json.dumps([self.now and self.now.isoformat(), rules]).encode()).hexdigest()[
            :16
        ]

    @cached_property
    def versions(self) -> Mapping[str, str]:
        """By its id, a hash of all that decides each rule's verdicts. A guard logs it with each of them."""

        def version(r: Rule) -> str:
            reads_time = r.check or not variables(r.source).isdisjoint(("now", "timestamp"))
            parts = [
                sorted(r.tools),
                r.when,
                r.require,
                r.check and r.check[1:],
                r.judge and (r.judge, r.text),
            ]
            now = self.now.isoformat() if self.now and reads_time else None
            return hashlib.sha256(json.dumps([now, parts]).encode()).hexdigest()[:8]

        return {rule.id: version(rule) for rule in self.rules}

    def check(
        self,
        messages: Sequence[Message],
        positions: Collection[int] | None = None,
        *,
        now: datetime | None = None,
        context: Mapping[str, Any] | None = None,
        is_partial: bool = False,
    ) -> list[RuleCheck]:
        """Check the assistant messages at these positions, or all of them, each against what came before it.

        `now` is the time of the decisions, unless the rules fix one. `is_partial` says that the start of the
        conversation is missing. A rule for a judge is unknown here, until `rules.judge.settle` asks one.
        """
        batch = self._batch(messages, positions, now, context, is_partial)
        return self._checks(batch, self._run(batch)) if batch else []

    async def check_reply(
        self,
        messages: Sequence[Message],
        reply: Message,
        *,
        now: datetime | None = None,
        context: Mapping[str, Any] | None = None,
        is_partial: bool = False,
    ) -> list[RuleCheck]:
        """Check the reply that is proposed after these messages, without blocking the event loop."""
        called = (call["function"]["name"] for call in reply.get("tool_calls") or ())
        if not self.governs_every_reply and self.governed.isdisjoint(called):
            return []
        if not (batch := self._batch([*messages, reply], [len(messages)], now, context, is_partial)):
            return []
        return self._checks(
            batch, await self._run_at_once(batch) or await asyncio.to_thread(self._run, batch)
        )

    def close(self) -> None:
        """End the idle workers. A later check starts a new one."""
        while self._idle:
            self._idle.pop().end()

    def _batch(
        self,
        messages: Sequence[Message],
        positions: Collection[int] | None,
        now: datetime | None,
        context: Mapping[str, Any] | None,
        is_partial: bool,
    ) -> Batch | None:
        """The checks to make, if any, with only as much of the conversation as their rules can read."""
        calls = raw_calls(messages)
        if not (tasks := list(self._tasks(messages, calls, positions))):
            return None
        used, replies = {task.rule for task in tasks}, {task.position for task in tasks}
        needs_all = not used.isdisjoint(self._reading_messages)
        texts = [
            (message["role"], message_text(message) if needs_all or at in replies else "")
            for at, message in enumerate(messages)
        ]
        if used.isdisjoint(self._reading_results):
            calls = [one if one.position in replies else RawCall(one.position, one.tool, "") for one in calls]
        facts = json.dumps(dict(context), default=str) if context else "{}"
        zone = self.now.tzinfo if self.now else None
        return Batch(texts, calls, facts, self.now or now, zone, is_partial, CHECK_SECONDS, tasks)

    def _checks(self, batch: Batch, outcomes: Mapping[Task, Outcome]) -> list[RuleCheck]:
        return [
            RuleCheck(self.rules[one.rule], one.position, one.call, *outcomes[one]) for one in batch.tasks
        ]

    async def _run_at_once(self, batch: Batch) -> dict[Task, Outcome] | None:
        """The outcomes from one exchange on the event loop, which costs far less than a thread does.

        It is None if they cannot be had so, and `_run` then finds any task that fails. Only CEL is tried,
        since it has no effects and gives the same outcome again.
        """
        is_safe = sys.platform != "win32" and not any(
            self.rules[task.rule].check or self._crashes[task.rule] for task in batch.tasks
        )
        if not is_safe or _size(batch) > _SMALL_BYTES or not self._free.acquire(False):
            return None
        try:
            worker = self._idle_worker()
            if not (worker and (results := await worker.run_at_once(batch))):
                return None
            self._idle.append(worker)
            return dict(zip(batch.tasks, results, strict=True))
        finally:
            self._free.release()

    def _tasks(
        self, messages: Sequence[Message], calls: Sequence[RawCall], positions: Collection[int] | None
    ) -> Iterator[Task]:
        tools_at = {at: [call.tool for call in own] for at, own in groupby(calls, lambda call: call.position)}
        earlier = 0
        for position, message in enumerate(messages):
            called = tools_at.get(position, ())
            if message["role"] == "assistant" and (positions is None or position in positions):
                yield from (Task(rule, position, None, earlier) for rule in self._per_reply)
                for rule, tools in self._per_call if not called else ():
                    yield from [Task(rule, position, None, earlier)] if not tools else ()
                for index, tool in enumerate(called):
                    rules = (rule for rule, tools in self._per_call if not tools or tool in tools)
                    yield from (Task(rule, position, index, earlier + index) for rule in rules)
            earlier += len(called)

    def _run(self, batch: Batch) -> dict[Task, Outcome]:
        # A worker holds several copies of its batch. So large ones take turns, and spare workers make room.
        with self._large if (size := _size(batch)) > _LARGE_BYTES else nullcontext(), self._free:
            while size > _HUGE_BYTES and len(self._idle) > 1 and (spare := self._idle_worker()):
                spare.end()
            return self._run_in_turn(batch)

    def _run_in_turn(self, batch: Batch) -> dict[Task, Outcome]:
        """Run the tasks, with a new worker after each one that ends its worker."""
        outcomes: dict[Task, Outcome] = {}
        while True:
            if limit := self._give_up_after:
                reason = f"The rule was not run, since it had crashed or taken too long {limit} times."
                given_up = (t for t in batch.tasks if self._crashes[t.rule] >= limit and t not in outcomes)
                outcomes |= dict.fromkeys(given_up, Outcome("unknown", reason, failed=True))
            if not (tasks := [task for task in batch.tasks if task not in outcomes]):
                return outcomes
            try:
                worker = self._idle_worker() or _Worker(self.rules)
            except BadRule as error:  # something that a Python check imports has changed
                failure = Outcome("unknown", f"The rules could not be loaded: {error}", failed=True)
                return dict.fromkeys(tasks, failure) | outcomes
            results = worker.run(batch._replace(tasks=tasks))
            outcomes.update(zip(tasks, results, strict=False))
            if len(results) == len(tasks):
                self._idle.append(worker)
                return outcomes
            culprit = tasks[len(results)]
            self._crashes[culprit.rule] += 1
            outcomes[culprit] = Outcome("unknown", f"The rule {worker.cause(batch.seconds)}.", failed=True)

    def _idle_worker(self) -> "_Worker | None":
        with suppress(IndexError):
            while not (worker := self._idle.pop()).is_usable:
                pass
            return worker
        return None


def _size(batch: Batch) -> int:
    """About how many characters a batch holds."""
    calls = sum(len(call.arguments) + len(call.result or "") for call in batch.calls)
    return sum(len(text) for _, text in batch.messages) + calls + len(batch.context)


class _Worker:
    """A process that holds the compiled rules."""

    def __init__(self, rules: Sequence[Rule]) -> None:
        self._process = process = subprocess.Popen(
            [sys.executable, "-P", "-c", _START, *sys.path],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env={**_ENVIRONMENT, **os.environ},
        )
        self._parent = os.getpid()
        self.end = weakref.finalize(self, _end, process, self._parent)
        answers = self._exchange(rules, len(rules))
        for rule, problem in zip(rules, answers, strict=False):
            if problem:
                raise BadRule(rule, problem)
        if len(answers) < len(rules):
            rule = rules[len(answers)]
            key = "check" if rule.check else "require" if rule.require else "when"
            raise BadRule(rule, Problem(key, 1, f"loading it {self.cause(LOAD_SECONDS)}"))

    @property
    def is_usable(self) -> bool:
        """Whether it is running, and was not inherited through a fork."""
        return self._parent == os.getpid() and self._process.poll() is None

    def run(self, batch: Batch) -> list[Outcome]:
        """The outcomes in order. There are fewer than the tasks if the process ended."""
        return [Outcome(*fields) for fields in self._exchange(batch, len(batch.tasks))]

    async def run_at_once(self, batch: Batch) -> list[Outcome]:
        """All the outcomes, or none if the process ended. It is idle, so it reads as fast as we write."""
        assert self._process.stdout
        loop, pipe = asyncio.get_running_loop(), self._process.stdout.fileno()
        self._exchange(batch._replace(at_once=True), 0)
        if not self.end.alive:
            return []
        loop.add_reader(pipe, (readable := asyncio.Event()).set)
        try:
            try:
                await readable.wait()
            finally:
                loop.remove_reader(pipe)
                os.set_blocking(pipe, True)  # uvloop has changed that
            return [Outcome(*fields) for fields in pickle.load(self._process.stdout)]
        except (EOFError, OSError, pickle.UnpicklingError):
            self.end()
            return []
        except BaseException:  # or its answer would be taken for that of the next batch
            self.end()
            raise

    def cause(self, seconds: float) -> str:
        """Why the process ended, as a predicate."""
        if -self._process.wait() == getattr(signal, "SIGALRM", -1):
            return f"took more than {seconds:g} seconds"
        return f"crashed, or needed more than {MAX_BYTES // 2**30} GB of memory"

    def _exchange(self, request: object, count: int) -> list[Any]:
        assert self._process.stdin and self._process.stdout
        answers: list[Any] = []
        try:
            pickle.dump(request, self._process.stdin)
            self._process.stdin.flush()
            while len(answers) < count:
                answers.append(pickle.load(self._process.stdout))
        except (EOFError, OSError, pickle.UnpicklingError):
            self.end()
        return answers


def _end(process: "subprocess.Popen[bytes]", parent: int) -> None:
    if parent == os.getpid():
        process.kill()
        with suppress(OSError), process:  # closes the pipes and waits
            pass
