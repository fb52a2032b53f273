"""Turns a flagged turn into a task for the tools probe, so that `audit --data` can test the fault again."""

from collections.abc import Callable, Iterator

from knowdo.core.types import Json
from knowdo.data.items.tool_schemas import MAX_TOOLS
from knowdo.scans.metrics import excerpt
from knowdo.scans.waste import canonical_arguments
from knowdo.traces.episodes import Call, Episode

_LONGEST_STEP = 1500
_MOST_STEPS = 24

Mask = Callable[[str], str]

_TYPES = ((bool, "boolean"), (int | float, "number"), (list, "array"), (dict, "object"), (object, "string"))


def format_call(call: Call) -> str:
    """A call written as `name(arguments)`."""
    return f"{call.name}({canonical_arguments(call)})"


def retell_until(episode: Episode, index: int, mask: Mask) -> str:
    """The conversation before a turn, retold as one user message. An opening request is left as it was."""
    thread = episode.turns[index].thread
    *before, turn = (turn for turn in episode.turns[: index + 1] if turn.thread == thread)
    if not before:
        return mask(turn.user_text[:100_000]).strip()

    def steps() -> Iterator[str]:
        for earlier in before:
            yield from [f"User: {earlier.user_text}"] if earlier.user_text else []
            yield from [f"You: {earlier.text}"] if earlier.text else []
            for call in earlier.calls:
                yield f"You called {format_call(call)}"
                yield from [] if call.result is None else [f"Result: {call.result[: 5 * _LONGEST_STEP]}"]
        yield from [f"User: {turn.user_text}"] if turn.user_text else []

    lines = list(steps())
    if len(lines) > _MOST_STEPS:
        lines[1 : 2 - _MOST_STEPS] = ["[some steps are left out]"]
    story = "\n".join(excerpt(line, mask, _LONGEST_STEP) for line in lines)
    return f"This is your work so far.\n\n{story}\n\nTake the next step."


def tools_on_offer(episode: Episode) -> list[Json]:
    """The tools that the log defines, plus a definition inferred for each other tool that was called."""
    tools = {tool["function"]["name"]: tool["function"] for tool in episode.tools}
    for call in (call for turn in episode.turns for call in turn.calls):
        if call.name not in tools:
            tools[call.name] = _infer_tool(call, pinned=False)
    return [tool for tool in tools.values() if tool["name"].strip()][:MAX_TOOLS]


def must_call(episode: Episode, tool: str) -> Json | None:
    """A task in which a tool must be called: `tool`, if it is given. None if no tool is known."""
    tools = tools_on_offer(episode)
    if tool and all(offered["name"] != tool for offered in tools):
        tools = [{"name": tool}, *tools][:MAX_TOOLS]
    return {"needs_tool": True, "tools": tools, "required": [tool] if tool else []} if tools else None


def must_not_call(episode: Episode) -> Json:
    """A task in which no tool may be called."""
    return {"needs_tool": False, "tools": tools_on_offer(episode)}


def must_not_repeat(call: Call) -> Json:
    """A task whose only tool accepts only the arguments already tried, so that any call is the repeat."""
    return {"needs_tool": False, "tools": [_infer_tool(call, pinned=True)]}


def _infer_tool(call: Call, pinned: bool) -> Json:
    """A tool definition that fits the call. If `pinned`, it accepts no other argument values."""
    arguments = {"input": call.arguments} if isinstance(call.arguments, str) else call.arguments
    properties = {
        name: {"type": next(word for kind, word in _TYPES if isinstance(value, kind))}
        | ({"enum": [value]} if pinned else {})
        for name, value in arguments.items()
    }
    return {"name": call.name, "parameters": {"type": "object", "properties": properties}}
