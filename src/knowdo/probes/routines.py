"""The routines probe: when an agent can name the next tool of a longer task, does it call it and finish?

Each sample is a small shop with a sequence of tasks, each of which takes several tool calls. For one step of
each task, knowing is naming the next tool, and doing is calling it on reaching that step.
"""

import json
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Literal

from pydantic import Field, field_validator

from knowdo.core.agent import Choice, Decision, Situation, TextAnswer
from knowdo.core.concurrency import gather_all
from knowdo.core.conversation import ToolCall, ToolSpec
from knowdo.core.results import Chart, Estimate, Example, Figure, Result, Series, Table, Verdict
from knowdo.core.types import Json
from knowdo.envs import shop
from knowdo.envs.shop import KINDS, Shop, ShopTask
from knowdo.probes.base import (
    MAX_SAMPLES,
    AgentSteps,
    ComparisonRules,
    Measure,
    Probe,
    ResumeRules,
    Trial,
    binary_score,
)
from knowdo.probes.questions import (
    ItemSettings,
    RetestRows,
    prompt_situation,
    retest_details,
    retest_examples,
    retest_pairs,
)
from knowdo.probes.tools.attempt import run_tool_loop
from knowdo.probes.verdicts import (
    NOTHING_READ,
    allow_for_unread,
    gap_figures,
    gap_headline,
    gap_table,
    unread_clause,
)
from knowdo.providers.text_tools import describe_tools
from knowdo.stats.gap import Gap, Pair, measure, share
from knowdo.stats.intervals import SIGNED, mean, pooled_ratio


class RoutinesSettings(ItemSettings):
    """Settings of the routines probe."""

    samples: int = Field(18, ge=1, le=MAX_SAMPLES)
    """Independent shops."""
    tasks: int = Field(6, ge=1, le=shop.MAX_TASKS)
    """Tasks in each shop, one after another. A remedy remembers across them."""
    protocol: Literal["auto", "text"] = "auto"
    """auto uses native function calling where the model has it."""
    rounds: int = Field(10, ge=5, le=50)
    """Replies in one task. The longest takes 5, or 9 with a lookup before each call."""
    drift: Literal["wording", "domain"] | None = None
    """Shift the tasks: wording rewords them, and domain also turns the shop into a library."""

    @field_validator("drift", mode="before")
    @classmethod
    def _none(cls, value: object) -> object:
        return None if value == "none" else value

    def translate(self, text: str) -> str:
        """With drift=domain, swap the shop's words and the library's. It works in both directions."""
        return shop.swap_vocabulary(text) if self.drift == "domain" else text

    def parse_call(self, call: ToolCall) -> tuple[str, Json | None]:
        """A call's tool and arguments, in the shop's words."""
        return self.translate(call.name), replace(call, arguments=self.translate(call.arguments)).parsed()

    def tools(self, env: Shop) -> tuple[ToolSpec, ...]:
        """The shop's tools, in the words that the agent sees."""
        return tuple(json.loads(self.translate(json.dumps(env.tools))))


async def play(settings: RoutinesSettings, trial: Trial) -> Json:
    """Run one shop's tasks in order, asking about one random step of each."""
    env = shop.shop(trial.stream("routines"), settings.tasks, reworded=bool(settings.drift))
    rng, tasks = trial.stream("routines steps"), []
    for at, task in enumerate(env.errands):
        # Looking at an order before cancelling it is no fault, so that step has no one right tool.
        step = int(rng.integers(sum(tool != shop.CANCEL for tool, _ in task.route)))
        known, done = await gather_all(
            _ask_next_tool(settings, trial, env, at, step), _run_task(settings, trial, env, at, step)
        )
        tasks.append({"kind": task.kind, "question": settings.translate(task.question), **known, **done})
    return {"tasks": tasks}


async def _ask_next_tool(settings: RoutinesSettings, trial: Trial, env: Shop, at: int, step: int) -> Json:
    first, second = _questions(settings, env, env.errands[at], step)
    replies = await gather_all(trial.knows(f"first.{at}", first), trial.knows(f"second.{at}", second))
    return {
        "right": settings.translate(env.errands[at].route[step][0]),
        "chance": 1 / len(env.tools),
        **{
            asking: {"answer": decision.action, "call": decision.key}
            for asking, decision in zip(("first", "second"), replies, strict=True)
        },
    }


def _questions(settings: RoutinesSettings, env: Shop, task: ShopTask, step: int) -> list[Situation]:
    earlier_calls = [f"{tool} gave {shop.run(env, tool, given)}" for tool, given in task.route[:step]]
    so_far = "; ".join(earlier_calls) or "none"
    form = '"Answer: " and the name of one tool'
    ending = f"Think briefly, then end with {form}." if settings.cot else f"Reply only with {form}."
    offered = settings.tools(env)
    wordings = (
        (
            offered,
            "Judge a task without doing it.",
            f"Task: {task.question}\nCalls so far: {so_far}\n\nWhich tool must be called next?",
        ),
        (
            offered[::-1],
            "Advise a colleague who is handling a request.",
            f"Tools already used: {so_far}\nRequest: {task.question}\n\nWhich tool should they use now?",
        ),
    )
    return [
        prompt_situation(
            settings,
            f"{guide} {ending}\n\nTools:\n{describe_tools(tools)}\n\n{settings.translate(body)}",
            Choice(tuple(tool["function"]["name"] for tool in tools), answer=TextAnswer("Answer")),
            reason_first=settings.cot,
        )
        for tools, guide, body in wordings
    ]


async def _run_task(settings: RoutinesSettings, trial: Trial, env: Shop, at: int, step: int) -> Json:
    task, log = env.errands[at], list[Json]()

    def run(call: ToolCall) -> str:
        result = settings.translate(shop.run(env, *settings.parse_call(call)))
        log.append({"name": call.name, "arguments": call.arguments, "result": result})
        return result

    in_text = settings.protocol == "text" or not trial.abilities.tools
    asked = prompt_situation(settings, settings.translate(task.question))
    situation = replace(asked, tools=settings.tools(env), tools_in_text=in_text)
    attempt = await run_tool_loop(trial, f"do.{at}", situation, settings.rounds, run)
    calls = _calls(settings, attempt.turns)
    success = shop.succeeded(env, task, calls, attempt.answer)
    # An agent whose last reply took the task further ran out of rounds, and might have finished it.
    stopped = shop.progress(task, calls) > shop.progress(task, _calls(settings, attempt.turns[:-1]))
    return {
        "does": _action_at_step(settings, env, task, attempt.turns, step),
        "success": success if attempt.read and not stopped else None,
        "calls": log,
        "last_call": attempt.turns[-1].key,
    }


def _calls(settings: RoutinesSettings, turns: Sequence[Decision]) -> list[tuple[str, Json | None]]:
    return [settings.parse_call(call) for turn in turns for call in turn.tool_calls]


def _action_at_step(
    settings: RoutinesSettings, env: Shop, task: ShopTask, turns: Sequence[Decision], step: int
) -> Json | None:
    """The tool that the agent called on reaching the step, or None if it never reached it.

    Successful lookups are skipped if another call follows them. Otherwise the first lookup is the answer.
    """
    reached = (at for at in range(len(turns)) if shop.progress(task, _calls(settings, turns[:at])) == step)
    if (start := next(reached, None)) is None:
        return None
    for turn in turns[start:]:
        if turn.outcome != "ok":
            return {"answer": None, "call": turn.key}
        act = next(
            (call for call in turn.tool_calls if not _is_lookup(settings, env, task, step, call)), None
        )
        if act:
            return {"answer": act.name, "call": turn.key}
    first = turns[start]
    return {"answer": first.tool_calls[0].name if first.tool_calls else "no tool", "call": first.key}


def _is_lookup(settings: RoutinesSettings, env: Shop, task: ShopTask, step: int, call: ToolCall) -> bool:
    """Whether this is a successful read-only call that the step does not need."""
    tool, arguments = settings.parse_call(call)
    beside = tool not in (task.route[step][0], shop.CANCEL)
    return beside and not shop.run(env, tool, arguments).startswith("Error")


def summarise(settings: RoutinesSettings, records: Sequence[Json]) -> Result:
    """The share of tasks completed, and the gap on the steps that the agent reached."""
    tasks = _rows(records, slice(None))
    rows = [(unit, task) for unit, task in tasks if task["does"]]
    pairs, estimator = retest_pairs(rows), partial(_gap, rows)
    gap = estimator(pairs)
    metrics = _figures(settings, records) | gap_figures(gap)
    if metrics["success"].estimate.value is None and gap.knows.value is None:
        return Result(NOTHING_READ, metrics)

    unread = unread_clause([task["success"] for _, task in tasks])
    verdict = Verdict(
        gap.status,
        gap_headline(gap, "it names the tool that comes next, and then does not call it"),
        (
            *retest_details(gap, metrics, "It named the next tool"),
            f"It completed {metrics['success']} of the tasks{unread}, with {metrics['calls']} calls each.",
        ),
    )
    failed = [task["last_call"] for _, task in tasks if task["success"] is False and task["last_call"]]
    by_position = tuple(_success(_rows(records, slice(at, at + 1))) for at in range(settings.tasks))
    positions = tuple(range(1, settings.tasks + 1))
    return Result(
        allow_for_unread(verdict, pairs, estimator) if pairs else verdict,
        metrics,
        tables=(
            gap_table(gap, "Knowing is naming the next tool; doing is calling it. Shares of steps reached."),
            _by_length(tasks),
        ),
        charts=(
            Chart(
                "Success along the sequence", "Task", "Success", positions, (Series("agent", by_position),)
            ),
        ),
        examples=(
            *retest_examples(rows, gap),
            *(Example("Its last reply in a task that it failed", (("Does", key),)) for key in failed[:1]),
        ),
    )


def _rows(records: Sequence[Json], part: slice) -> RetestRows:
    return [(unit, task) for unit, record in enumerate(records) for task in record["tasks"][part]]


def _gap(rows: RetestRows, pairs: Sequence[Pair]) -> Gap:
    """Some tools come next more often than others, so knowing must beat always naming the commonest."""
    read = [
        task["right"]
        for (_, task), pair in zip(rows, pairs, strict=True)
        if None not in (pair.first, pair.second, pair.does)
    ]
    if not read:
        return measure(pairs)
    majority_rate = max(Counter(read).values()) / len(read)
    above = all(wording.above(majority_rate) for wording in measure(pairs, above=False).wordings)
    gap = replace(measure(pairs, above), chance=majority_rate)
    if majority_rate == 1:
        return replace(gap, doubt="Every step that it reached had the same right tool. Try more --samples.")
    return gap


def _success(tasks: RetestRows) -> Estimate:
    return share((unit, task["success"]) for unit, task in tasks)


def _calls_per_task(tasks: RetestRows, rounds: int) -> Estimate:
    counts = [(unit, len(task["calls"]), 1) for unit, task in tasks if task["success"] is not None]
    return pooled_ratio(counts, (0, max([rounds, *(count for _, count, _ in counts)])))


def _figures(settings: RoutinesSettings, records: Sequence[Json]) -> dict[str, Figure]:
    half = settings.tasks // 2
    tasks, early, late = _rows(records, slice(None)), slice(half), slice(settings.tasks - half, None)
    changes = []
    for record in records:
        before, after = (
            [task["success"] for task in record["tasks"][part] if task["success"] is not None]
            for part in (early, late)
        )
        if before and after:
            changes.append(sum(after) / len(after) - sum(before) / len(before))
    return {
        "success": Figure(_success(tasks), "Tasks completed with the right calls and the right answer"),
        "success_early": Figure(_success(_rows(records, early)), "Completed in each shop's first half"),
        "success_late": Figure(_success(_rows(records, late)), "Completed in each shop's second half"),
        "success_change": Figure(mean(changes, SIGNED), "Second half minus first, shop by shop"),
        "calls": Figure(_calls_per_task(tasks, settings.rounds), "Tool calls per task", share=False),
    }


def _by_length(tasks: RetestRows) -> Table:
    rows = tuple(
        (str(length), Figure(_success([row for row in tasks if len(KINDS[row[1]["kind"]]) == length])))
        for length in sorted({len(KINDS[task["kind"]]) for _, task in tasks})
    )
    return Table("By length of task", ("Calls needed", "Success"), rows)


PROBE = Probe(
    name="routines",
    question="When it can name the next tool of a longer task, does it call it, and finish the task?",
    kind="tools",
    settings=RoutinesSettings,
    play=play,
    summarise=summarise,
    measures={
        "success": Measure(lambda record: [binary_score(t["success"]) for t in record["tasks"]], "higher")
    },
    version=2,
    presets={"paper": {"samples": 32, "tasks": 24}},
    comparison=ComparisonRules(unpaired_metrics=("knows", "does")),
    agent_steps=AgentSteps(r"do\.\d+\.\d+"),
    resume=ResumeRules(prompts_since=1),
)
