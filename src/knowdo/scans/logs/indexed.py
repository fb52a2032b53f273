"""Lists that are flattened into a span's attributes."""

from typing import Any

from knowdo.core.calls import Json
from knowdo.scans.logs.values import decoded
from knowdo.wire.common import objects

REDACTED = "__REDACTED__"

_LISTS = (
    *("gen_ai.prompt.", "gen_ai.completion.", "llm.input_messages.", "llm.output_messages."),
    *("llm.tools.", "llm.request.functions."),
)
_BARE = frozenset({"role", "finish_reason"})
_BLOCKS = (
    "text",
    "input_text",
    "output_text",
    "image",
    "image_url",
    "thinking",
    "reasoning",
    "tool_use",
    "tool_result",
)
_WRAPPERS = frozenset({"message", "tool_call", "message_content", "tool"})
_MAX_PATH = 10


def indexed(attributes: Json) -> dict[str, list[Json]]:
    """The lists that keys such as `gen_ai.prompt.3.role` spell out. An index only sets the order."""
    trees: dict[str, Json] = {}
    for name, value in attributes.items():
        if not name.startswith(_LISTS) or value == REDACTED:
            continue
        prefix = next(prefix for prefix in _LISTS if name.startswith(prefix))
        path = [part for part in name[len(prefix) :].split(".", _MAX_PATH) if part not in _WRAPPERS]
        if len(path) < 2 or not path[0].isdecimal():
            continue
        node = trees.setdefault(prefix[:-1], {})
        for part in path[:-1]:
            if not isinstance(node.get(part), _Node):
                node[part] = _Node()
            node = node[part]
        node[path[-1]] = value
    lists = {name: objects(_listed(_Node(tree))) for name, tree in trees.items()}
    return {name: items for name, items in lists.items() if any(item.keys() - _BARE for item in items)}


class _Node(dict[str, Any]):
    pass


def _listed(node: Any) -> Any:
    if not isinstance(node, _Node):
        return node
    if all(name.isdecimal() for name in node):
        return [_listed(node[name]) for name in sorted(node, key=lambda name: (len(name), name))]
    found = {name: _listed(value) for name, value in node.items()}
    # Instrumentations write a list of blocks into `content` as JSON.
    blocks = objects(decoded(found.get("content"))) if found.get("role") != "tool" else []
    if blocks and all(block.get("type") in _BLOCKS for block in blocks):
        found["content"] = blocks
    return found
