"""Finding, in the tree of a trace's spans, those that only repeat another, and the agent that each is of."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from knowdo.traces.steps import StepKind


class SpanNode(NamedTuple):
    """A step's place in its trace, without its messages."""

    id: int
    span: str
    parent: str
    kind: int
    name: str
    session: str
    start: float | None
    end: float | None
    replied: bool
    duplicate_key: int | None
    """Equal where two spans may be records of the same call."""


class ResolvedSpan(NamedTuple):
    """A span with its session and the nearest agent span above it."""

    node: SpanNode
    kind: int
    """OTHER if another span records the same call."""
    session: str
    agent: SpanNode | None
    inside_tool: bool = False
    """The nearest call or agent above it is a tool's."""


def resolve_spans(nodes: list[SpanNode]) -> Iterator[ResolvedSpan]:
    """Resolve the spans of one trace, which are given in order of time."""
    if len(nodes) == 1:
        node = nodes[0]
        yield ResolvedSpan(node, StepKind.MODEL if node.replied else node.kind, node.session, None)
        return
    spans = _without_cycles(nodes)
    # An agent's span repeats the replies of its model, and stands in only where those are missing.
    replier = (
        StepKind.MODEL
        if any(node.replied and node.kind == StepKind.MODEL for node in nodes)
        else StepKind.AGENT
    )
    above = _nearest(spans, lambda node: node.kind in (StepKind.TOOL, StepKind.AGENT) or node.replied)
    agent = _nearest(spans, lambda node: node.kind == StepKind.AGENT)
    owner = _nearest(spans, lambda node: bool(node.session))
    first_session = next((node.session for node in nodes if node.session), "")
    repeats: set[int] = set()
    by_key: dict[int, SpanNode] = {}
    for node in nodes:
        outer = above(node)
        if node.kind == replier and node.replied and outer and outer.kind == replier:
            repeats.add(outer.id)
        elif node.kind == StepKind.TOOL and outer and outer.kind == StepKind.TOOL and outer.name == node.name:
            repeats.add(node.id)
    for node in nodes:
        if node.duplicate_key is not None and node.kind == replier and node.id not in repeats:
            other = by_key.get(node.duplicate_key)
            if other and other.end and node.start and node.start < other.end:
                repeats.add(node.id)
            else:
                by_key[node.duplicate_key] = node
    wrapping = {outer.id for node in nodes if node.replied and (outer := _parent_call(node, spans))}
    for node in nodes:
        kind = StepKind.MODEL if node.kind == replier and node.replied else node.kind
        outer = above(node)
        within = outer is not None and outer.kind == StepKind.MODEL
        if node.id in repeats or (
            kind == StepKind.MODEL and not node.replied and (within or node.id in wrapping)
        ):
            kind = StepKind.OTHER
        session = node.session or (owner(node) or node).session or first_session
        yield ResolvedSpan(
            node, kind, session, agent(node), outer is not None and outer.kind == StepKind.TOOL
        )


def _without_cycles(nodes: list[SpanNode]) -> dict[str, SpanNode]:
    """By id, the spans that may count as parents."""
    spans = {node.span: node for node in nodes}
    reached: dict[str, int] = {}
    cyclic = []
    for node in nodes:
        at: SpanNode | None = node
        while at and at.span not in reached:
            reached[at.span] = node.id
            at = spans.get(at.parent)
        if at and reached[at.span] == node.id:
            cyclic.append(at.span)
    for span in cyclic:
        while span in spans:
            span = spans.pop(span).parent
    return spans


def _parent_call(node: SpanNode, spans: dict[str, SpanNode]) -> SpanNode | None:
    parent = spans.get(node.parent)
    return parent if parent and parent.kind == StepKind.MODEL else None


def _nearest(
    spans: dict[str, SpanNode], wanted: Callable[[SpanNode], bool]
) -> Callable[[SpanNode], SpanNode | None]:
    """A function that finds a node's nearest wanted ancestor. It visits each span once."""
    found: dict[str, SpanNode | None] = {}

    def nearest(node: SpanNode) -> SpanNode | None:
        path: list[str] = []
        at: SpanNode | None = node
        while at and at.span not in found:
            path.append(at.span)
            at = spans.get(at.parent)
            if at and wanted(at):
                result: SpanNode | None = at
                break
        else:
            result = found[at.span] if at else None
        found.update(dict.fromkeys(path, result))
        return found[node.span]

    return nearest
