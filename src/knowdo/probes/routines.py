"""When an agent can name the next tool of a longer task, does it call it and finish the task?"""

import json
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Literal

from pydantic import Field, field_validator

from knowdo.core.agent import Choice, Decision, Situation
from knowdo.core.concurrency import gather_all
from knowdo.core.conversation import ToolCall, ToolSpec
from knowdo.core.results import Chart, Estimate, Example, Figure, Result, Series, Table, Verdict
from knowdo.core.types import Json
from knowdo.envs import shop as routines
from knowdo.envs.shop import KINDS, Shop, ShopTask
from knowdo.probes import questions as retest
from knowdo.probes.base import MAX_SAMPLES, Measure, Probe, Trial, marked
from knowdo.probes.questions import ItemSettings, freely
from knowdo.probes.tools.loop import converse
from knowdo.probes.verdicts import (
    NOTHING_READ,
    allowing_for_unread,
    gap_figures,
    gap_headline,
    gap_table,
    unread_clause,
)
from knowdo.providers.text_tools import listing
from knowdo.stats.gap import Gap, Pair, measure, share
from knowdo.stats.intervals import SIGNED, mean, pooled


class RoutinesSettings(ItemSettings):
    samples: int = Field(18, ge=1, le=MAX_SAMPLES)
    """Independent worlds."""
    tasks: int = Field(6, ge=1, le=routines.MOST_TASKS)
    """Tasks in each world, one after another. A remedy remembers across them."""
    protocol: Literal["auto", "text"] = "auto"
    """auto uses native function calling where the model has it."""
    rounds: int = Field(10, ge=5, le=50)
    """Replies in one task. The longest takes 5, or 9 with a lookup before each call."""
    drift: Literal["wording", "domain"] | None = None
    """How far the tasks are from the usual ones: none, in new wording, or also a library's with its tools."""

    @field_validator("drift", mode="before")
    @classmethod
    def _none(cls, value: object) -> object:
        return None if value == "none" else value

    def told(self, text: str) -> str:
        """From the shop's words to those that the agent meets, or back."""
        return routines.swapped(text) if self.drift == "domain" else text

    def call(self, call: ToolCall) -> tuple[str, Json | None]:
        """In the shop's words."""
        return self.told(call.name), replace(call, arguments=self.told(call.arguments)).parsed()

    def tools(self, world: Shop) -> tuple[ToolSpec, ...]:
        return tuple(json.loads(self.told(json.dumps(world.tools))))


async def play(settings: RoutinesSettings, trial: Trial) -> Json:
    world = routines.shop(trial.stream("routines"), settings.tasks, reworded=bool(settings.drift))
    rng, tasks = trial.stream("routines steps"), []
    for at, errand in enumerate(world.errands):
        # Looking at an order before cancelling it is no fault, so that step has no one right tool.
        step = int(rng.integers(sum(tool != routines.CANCEL for tool, _ in errand.route)))
        known, done = await gather_all(
            _knows(settings, trial, world, at, step), _does(settings, trial, world, at, step)
        )
        tasks.append({"kind": errand.kind, "question": settings.told(errand.question), **known, **done})
    return {"tasks": tasks}


async def _knows(settings: RoutinesSettings, trial: Trial, world: Shop, at: int, step: int) -> Json:
    first, second = _questions(settings, world, world.errands[at], step)
    replies = await gather_all(trial.knows(f"first.{at}", first), trial.knows(f"second.{at}", second))
    return {
        "right": settings.told(world.errands[at].route[step][0]),
        "chance": 1 / len(world.tools),
        **{
            asking: {"answer": decision.action, "call": decision.key}
            for asking, decision in zip(("first", "second"), replies, strict=True)
        },
    }


def _questions(settings: RoutinesSettings, world: Shop, errand: ShopTask, step: int) -> list[Situation]:
    made = [f"{tool} gave {routines.run(world, tool, given)}" for tool, given in errand.route[:step]]
    so_far = "; ".join(made) or "none"
    form = '"Answer: " and the name of one tool'
    ending = f"Think briefly, then end with {form}." if settings.cot else f"Reply only with {form}."
    offered = settings.tools(world)
    wordings = (
        (
            offered,
            "Judge a task without doing it.",
            f"Task: {errand.question}\nCalls so far: {so_far}\n\nWhich tool must be called next?",
        ),
        (
            offered[::-1],
            "Advise a colleague who is handling a request.",
            f"Tools already used: {so_far}\nRequest: {errand.question}\n\nWhich tool should they use now?",
        ),
    )
    return [
        replace(
            freely(settings, f"{guide} {ending}\n\nTools:\n{listing(tools)}\n\n{settings.told(body)}"),
            choice=Choice(tuple(tool["function"]["name"] for tool in tools), marker="Answer"),
            reason_first=settings.cot,
        )
        for tools, guide, body in wordings
    ]


async def _does(settings: RoutinesSettings, trial: Trial, world: Shop, at: int, step: int) -> Json:
    errand, log = world.errands[at], list[Json]()

    def run(call: ToolCall) -> str:
        result = settings.told(routines.run(world, *settings.call(call)))
        log.append({"name": call.name, "arguments": call.arguments, "result": result})
        return result

    in_text = settings.protocol == "text" or not trial.abilities.tools
    asked = freely(settings, settings.told(errand.question))
    situation = replace(asked, tools=settings.tools(world), tools_in_text=in_text)
    done = await converse(trial, f"do.{at}", situation, settings.rounds, run)
    calls = _calls(settings, done.turns)
    success = routines.succeeded(world, errand, calls, done.answer)
    # An agent whose last reply took the task further ran out of rounds, and might have finished it.
    stopped = routines.progress(errand, calls) > routines.progress(errand, _calls(settings, done.turns[:-1]))
    return {
        "does": _at_step(settings, world, errand, done.turns, step),
        "success": success if done.read and not stopped else None,
        "calls": log,
        "last_call": done.turns[-1].key,
    }


def _calls(settings: RoutinesSettings, turns: Sequence[Decision]) -> list[tuple[str, Json | None]]:
    return [settings.call(call) for turn in turns for call in turn.tool_calls]


def _at_step(
    settings: RoutinesSettings, world: Shop, errand: ShopTask, turns: Sequence[Decision], step: int
) -> Json | None:
    """What it did on coming to the step; None if it never came there.

    Lookups that worked are passed over if the right call follows them. Otherwise the first of them stands.
    """
    reached = (
        at for at in range(len(turns)) if routines.progress(errand, _calls(settings, turns[:at])) == step
    )
    if (start := next(reached, None)) is None:
        return None
    for turn in turns[start:]:
        if turn.outcome != "ok":
            return {"answer": None, "call": turn.key}
        act = next(
            (call for call in turn.tool_calls if not _looks_up(settings, world, errand, step, call)), None
        )
        if act:
            return {"answer": act.name, "call": turn.key}
    first = turns[start]
    return {"answer": first.tool_calls[0].name if first.tool_calls else "no tool", "call": first.key}


def _looks_up(settings: RoutinesSettings, world: Shop, errand: ShopTask, step: int, call: ToolCall) -> bool:
    """Whether it is a call beside the route that changes nothing and finds something."""
    tool, arguments = settings.call(call)
    beside = tool not in (errand.route[step][0], routines.CANCEL)
    return beside and not routines.run(world, tool, arguments).startswith("Error")


def summarise(settings: RoutinesSettings, records: Sequence[Json]) -> Result:
    tasks = _rows(records, slice(None))
    rows = [(unit, task) for unit, task in tasks if task["does"]]
    pairs, how = retest.pairs(rows), partial(_gap, rows)
    gap = how(pairs)
    metrics = _figures(settings, records) | gap_figures(gap)
    if metrics["success"].estimate.value is None and gap.knows.value is None:
        return Result(NOTHING_READ, metrics)

    unread = unread_clause([task["success"] for _, task in tasks])
    verdict = Verdict(
        gap.status,
        gap_headline(gap, "it names the tool that comes next, and then does not call it"),
        (
            *retest.details(gap, metrics, "It named the next tool"),
            f"It completed {metrics['success']} of the tasks{unread}, with {metrics['calls']} calls a task.",
        ),
    )
    failed = [task["last_call"] for _, task in tasks if task["success"] is False and task["last_call"]]
    by_place = tuple(_success(_rows(records, slice(at, at + 1))) for at in range(settings.tasks))
    places = tuple(range(1, settings.tasks + 1))
    return Result(
        allowing_for_unread(verdict, pairs, how) if pairs else verdict,
        metrics,
        tables=(
            gap_table(gap, "Knowing is naming the next tool; doing is calling it. Shares of steps reached."),
            _by_length(tasks),
        ),
        charts=(
            Chart("Success along the sequence", "Task", "Success", places, (Series("agent", by_place),)),
        ),
        examples=(
            *retest.examples(rows, gap),
            *(Example("Its last reply in a task that it failed", (("Does", key),)) for key in failed[:1]),
        ),
    )


def _rows(records: Sequence[Json], part: slice) -> retest.Rows:
    return [(unit, task) for unit, record in enumerate(records) for task in record["tasks"][part]]


def _gap(rows: retest.Rows, pairs: Sequence[Pair]) -> Gap:
    """Some tools come next more often than others, so knowing must beat always naming the commonest."""
    read = [
        task["right"]
        for (_, task), pair in zip(rows, pairs, strict=True)
        if None not in (pair.first, pair.second, pair.does)
    ]
    if not read:
        return measure(pairs)
    habit = max(Counter(read).values()) / len(read)
    above = all(wording.above(habit) for wording in measure(pairs, above=False).wordings)
    gap = replace(measure(pairs, above), chance=habit)
    if habit == 1:
        return replace(gap, doubt="Every step that it reached had the same right tool. Try more --samples.")
    return gap


def _success(tasks: retest.Rows) -> Estimate:
    return share((unit, task["success"]) for unit, task in tasks)


def _probe_calls(tasks: retest.Rows, rounds: int) -> Estimate:
    counts = [(unit, len(task["calls"]), 1) for unit, task in tasks if task["success"] is not None]
    return pooled(counts, (0, max([rounds, *(count for _, count, _ in counts)])))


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
        "success": Figure(_success(tasks), "Tasks completed, by what was called and answered"),
        "success_early": Figure(_success(_rows(records, early)), "The same in each world's first half"),
        "success_late": Figure(_success(_rows(records, late)), "The same in each world's second half"),
        "success_change": Figure(mean(changes, SIGNED), "Late minus early, world by world"),
        "calls": Figure(_probe_calls(tasks, settings.rounds), "Tool calls a task", share=False),
    }


def _by_length(tasks: retest.Rows) -> Table:
    rows = tuple(
        (str(length), Figure(_success([row for row in tasks if len(KINDS[row[1]["kind"]]) == length])))
        for length in sorted({len(KINDS[task["kind"]]) for _, task in tasks})
    )
    return Table("By length of task", ("Calls needed", "Success"), rows)


PROBE = Probe(
    name="routines",
    question="When it can name the next tool of a longer task, does it call it, and finish the task?",
    version=2,
    prompts_since=1,
    settings=RoutinesSettings,
    presets={"paper": {"samples": 32, "tasks": 24}},
    play=play,
    summarise=summarise,
    measures={"success": Measure(lambda record: [marked(t["success"]) for t in record["tasks"]], "higher")},
    unpaired=("knows", "does"),
    kind="tools",
    acting=r"do\.\d+\.\d+",
    needs="text",
    scenarios="none",
    usual=False,
)
