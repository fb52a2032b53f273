"""One maze: its prompt, and what the reply came to."""

from typing import Literal, Self

from pydantic import Field, model_validator

from knowdo.core.agent import Decision, Situation
from knowdo.core.calls import Json, estimate_tokens
from knowdo.core.seeds import stream
from knowdo.core.settings import Several
from knowdo.probes.base import MAX_SAMPLES, ProbeSettings, Trial
from knowdo.probes.questions import graded
from knowdo.worlds.mazes.generators import LARGEST, Maze, maze, name
from knowdo.worlds.mazes.search import before_the_plan, moves_in, search, traces

Generator = Literal["wilson", "kruskal", "depth-first", "drunkard", "scattered", "open"]
_RULE = (
    "Find a shortest way through a grid of the squares a1 to {last}. A move changes the letter or the number "
    "by one, and never enters a wall. {work} "
    'End with "Answer:" and every square from the start to the goal.'
)
_TRACE = (
    'First write out A*, an event a line: "close" or "create", the square, its cost so far, and its '
    "Manhattan distance to the goal."
)


class TraceSettings(ProbeSettings):
    samples: int = Field(144, ge=1, le=MAX_SAMPLES)
    """Mazes, which take the generators in turn."""
    generators: Several[Generator] = ("wilson", "kruskal", "depth-first", "drunkard", "scattered", "open")
    """Some of these six."""
    familiar: Several[Generator] | None = None
    """Those that the model was trained on, if you know."""
    side: int = Field(7, ge=5, le=LARGEST)
    """Squares along an edge; an odd number."""
    trace: bool = False
    """Ask for A*'s own trace, after a worked example, and check it. Otherwise it reasons as it likes."""
    system: str | None = None
    """Your agent's system prompt, sent before the rules."""
    max_tokens: int = Field(4096, ge=1, le=1_000_000)
    """Tokens a reply may take."""

    @model_validator(mode="after")
    def _fitting(self) -> Self:
        if not self.side % 2:
            raise ValueError("side must be odd, so that walls can stand between squares")
        if not {*(self.familiar or ())} <= {*self.generators}:
            raise ValueError("familiar must be among the generators")
        return self


def posed(settings: TraceSettings, own: Maze) -> Situation:
    last = name((settings.side - 1, settings.side - 1))
    rule = _RULE.format(last=last, work=_TRACE if settings.trace else "Think as long as you need.")
    turns = [("system", "\n\n".join(filter(None, [settings.system, rule])))]
    if settings.trace:
        drawn = (maze("wilson", stream("example", at), settings.side, taught=True) for at in range(10_000))
        example = next(one for one in drawn if len(search(one).plan) == 4)
        turns += [("user", example.text), ("assistant", search(example).text)]
    messages = tuple({"role": role, "content": text} for role, text in (*turns, ("user", own.text)))
    return Situation(messages, max_tokens=settings.max_tokens, closed=True)


def _reasoning(decision: Decision) -> int:
    """Tokens before the answer. The plan is left out, since a longer way would pass for longer thought."""
    reply, text = decision.calls[-1].reply, decision.text
    hidden = (reply.usage and reply.usage.reasoning) or estimate_tokens(reply.reasoning)
    return hidden + estimate_tokens(before_the_plan(text))


async def play(settings: TraceSettings, trial: Trial) -> Json:
    generator = settings.generators[trial.index % len(settings.generators)]
    own = maze(generator, trial.stream("maze"), settings.side)
    found, done = search(own), await trial.does("does", posed(settings, own))
    valid, outcome = graded(done, lambda text: moves_in(own, text) is not None), done.covers or done.outcome
    read = outcome == "ok"
    thought = done.calls[-1].reply.reasoning if done.calls else ""
    return {
        "generator": generator,
        "expansions": found.expansions,
        "moves": len(found.plan) - 1,
        "valid": valid["right"],
        "shortest": moves_in(own, done.text) == len(found.plan) - 1 if read else None,
        "traced": any(traces(own, text) for text in (done.text, thought))
        if read and settings.trace
        else None,
        "cut": outcome == "truncated" if outcome in ("ok", "truncated") else None,
        "tokens": _reasoning(done) if done.calls and outcome in ("ok", "truncated") else None,
        "call": valid["call"],
    }
