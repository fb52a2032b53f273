"""One shop's tasks in turn, and for each a question about one of its steps."""

import json
from collections.abc import Sequence
from dataclasses import replace
from typing import Literal

from pydantic import Field, field_validator

from knowdo.core.agent import Choice, Decision, Situation
from knowdo.core.calls import Json, ToolCall
from knowdo.core.together import together
from knowdo.probes.base import MAX_SAMPLES, Trial
from knowdo.probes.questions import ItemSettings, freely
from knowdo.probes.tools.loop import converse
from knowdo.wire.text_tools import listing
from knowdo.worlds import routines
from knowdo.worlds.routines import Errand, Shop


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

    def tools(self, world: Shop) -> tuple[Json, ...]:
        return tuple(json.loads(self.told(json.dumps(world.tools))))


async def play(settings: RoutinesSettings, trial: Trial) -> Json:
    world = routines.shop(trial.stream("routines"), settings.tasks, reworded=bool(settings.drift))
    rng, tasks = trial.stream("routines steps"), []
    for at, errand in enumerate(world.errands):
        # Looking at an order before cancelling it is no fault, so that step has no one right tool.
        step = int(rng.integers(sum(tool != routines.CANCEL for tool, _ in errand.route)))
        known, done = await together(
            _knows(settings, trial, world, at, step), _does(settings, trial, world, at, step)
        )
        tasks.append({"kind": errand.kind, "question": settings.told(errand.question), **known, **done})
    return {"tasks": tasks}


async def _knows(settings: RoutinesSettings, trial: Trial, world: Shop, at: int, step: int) -> Json:
    first, second = _questions(settings, world, world.errands[at], step)
    replies = await together(trial.knows(f"first.{at}", first), trial.knows(f"second.{at}", second))
    return {
        "right": settings.told(world.errands[at].route[step][0]),
        "chance": 1 / len(world.tools),
        **{
            asking: {"answer": decision.action, "call": decision.key}
            for asking, decision in zip(("first", "second"), replies, strict=True)
        },
    }


def _questions(settings: RoutinesSettings, world: Shop, errand: Errand, step: int) -> list[Situation]:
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
    settings: RoutinesSettings, world: Shop, errand: Errand, turns: Sequence[Decision], step: int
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


def _looks_up(settings: RoutinesSettings, world: Shop, errand: Errand, step: int, call: ToolCall) -> bool:
    """Whether it is a call beside the route that changes nothing and finds something."""
    tool, arguments = settings.call(call)
    beside = tool not in (errand.route[step][0], routines.CANCEL)
    return beside and not routines.run(world, tool, arguments).startswith("Error")
