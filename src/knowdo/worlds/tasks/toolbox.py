"""Executing a model's tool call against a seeded world."""

from knowdo.core.calls import Json
from knowdo.worlds.tasks.domains import DOMAINS
from knowdo.worlds.tasks.tools import Tool, ToolError

TOOLS: dict[str, Tool] = {
    tool.name: tool for families in DOMAINS.values() for family in families for tool in family.tools
}
_LONGEST = 300  # characters in one argument


def run(world: int, name: str, arguments: Json | None) -> str:
    """The tool's result, or "Error: ..." for a call that cannot be served. Never raises."""
    tool = TOOLS.get(_key(name))
    if tool is None:
        return "Error: unknown tool."
    if not isinstance(arguments, dict):
        return "Error: the arguments must be a JSON object."
    given = {_key(key): value for key, value in arguments.items()}
    try:
        return tool.call(world, *(_text(parameter, given.get(parameter)) for parameter in tool.parameters))
    except ToolError as error:
        return f"Error: {error}."


def _key(name: object) -> str:
    return "_".join(str(name).casefold().replace("-", " ").split())


def _text(parameter: str, value: object) -> str:
    if value is None:
        raise ToolError(f"missing argument '{parameter}'")
    if isinstance(value, bool) or not isinstance(value, str | int | float):
        raise ToolError(f"'{parameter}' must be a string")
    # A huge integer is measured first, since Python refuses to print one.
    if (isinstance(value, int) and value.bit_length() > _LONGEST) or len(str(value)) > _LONGEST:
        raise ToolError(f"'{parameter}' is too long")
    return str(value)
