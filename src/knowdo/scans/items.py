"""A flagged turn as a task for the tools probe, so that the fault can be tested again."""

from collections.abc import Callable, Iterator

from knowdo.core.types import Json
from knowdo.data.items.tasks import MAX_TOOLS
from knowdo.scans.metrics import excerpt
from knowdo.scans.waste import written
from knowdo.traces.episodes import Call, Episode

_LONGEST_STEP = 1500
_MOST_STEPS = 24

Mask = Callable[[str], str]


def shown(call: Call) -> str:
    return f"{call.name}({written(call)})"


def situation(episode: Episode, index: int, mask: Mask) -> str:
    """What came before a turn, as one user message. An opening request stays just as it was."""
    thread = episode.turns[index].thread
    *before, turn = (turn for turn in episode.turns[: index + 1] if turn.thread == thread)
    if not before:
        return mask(turn.user_text[:100_000]).strip()

    def steps() -> Iterator[str]:
        for one in before:
            yield from [f"User: {one.user_text}"] if one.user_text else []
            yield from [f"You: {one.text}"] if one.text else []
            for call in one.calls:
                yield f"You called {shown(call)}"
                yield from [] if call.result is None else [f"Result: {call.result[: 5 * _LONGEST_STEP]}"]
        yield from [f"User: {turn.user_text}"] if turn.user_text else []

    lines = list(steps())
    if len(lines) > _MOST_STEPS:
        lines[1 : 2 - _MOST_STEPS] = ["[some steps are left out]"]
    story = "\n".join(excerpt(line, mask, _LONGEST_STEP) for line in lines)
    return f"This is your work so far.\n\n{story}\n\nTake the next step."


def offer(episode: Episode) -> list[Json]:
    """The tools that the log lists, and for any other that was called, one with the arguments seen."""
    tools = {tool["function"]["name"]: tool["function"] for tool in episode.tools}
    for call in (call for turn in episode.turns for call in turn.calls):
        if call.name not in tools:
            tools[call.name] = _like(call, pinned=False)
    return [tool for tool in tools.values() if tool["name"].strip()][:MAX_TOOLS]


def must_call(episode: Episode, tool: str) -> Json | None:
    tools = offer(episode)
    if tool and all(one["name"] != tool for one in tools):
        tools = [{"name": tool}, *tools][:MAX_TOOLS]
    return {"needs_tool": True, "tools": tools, "required": [tool] if tool else []} if tools else None


def must_not_call(episode: Episode) -> Json:
    return {"needs_tool": False, "tools": offer(episode)}


def must_not_repeat(call: Call) -> Json:
    """The one tool on offer takes only the arguments already tried, so any call is the repeat."""
    return {"needs_tool": False, "tools": [_like(call, pinned=True)]}


_TYPES = ((bool, "boolean"), (int | float, "number"), (list, "array"), (dict, "object"), (object, "string"))


def _like(call: Call, pinned: bool) -> Json:
    arguments = {"input": call.arguments} if isinstance(call.arguments, str) else call.arguments
    properties = {
        name: {"type": next(word for kind, word in _TYPES if isinstance(value, kind))}
        | ({"enum": [value]} if pinned else {})
        for name, value in arguments.items()
    }
    return {"name": call.name, "parameters": {"type": "object", "properties": properties}}
