"""What the tree of a trace says about its spans: whose they are, and which only wrap another."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from knowdo.scans.logs.steps import Kind


class Node(NamedTuple):
    id: int
    span: str
    parent: str
    kind: int
    name: str
    session: str
    start: float | None
    end: float | None
    replied: bool
    twin: int | None
    """Equal where two spans may be records of the same call."""


class Placed(NamedTuple):
    node: Node
    kind: int
    """OTHER, if another span stands for it."""
    session: str
    agent: Node | None


def placed(nodes: list[Node]) -> Iterator[Placed]:
    """`nodes` are in the order of time."""
    if len(nodes) == 1:
        node = nodes[0]
        yield Placed(node, Kind.MODEL if node.replied else node.kind, node.session, None)
        return
    spans = _without_cycles(nodes)
    # An agent's span repeats the replies of its model, and stands in only where those are missing.
    speaker = Kind.MODEL if any(node.replied and node.kind == Kind.MODEL for node in nodes) else Kind.AGENT
    above = _nearest(spans, lambda node: node.kind in (Kind.TOOL, Kind.AGENT) or node.replied)
    agent = _nearest(spans, lambda node: node.kind == Kind.AGENT)
    owner = _nearest(spans, lambda node: bool(node.session))
    usual = next((node.session for node in nodes if node.session), "")
    repeats: set[int] = set()
    twins: dict[int, Node] = {}
    for node in nodes:
        outer = above(node)
        if node.kind == speaker and node.replied and outer and outer.kind == speaker:
            repeats.add(outer.id)
        elif node.kind == Kind.TOOL and outer and outer.kind == Kind.TOOL and outer.name == node.name:
            repeats.add(node.id)
    for node in nodes:
        if node.twin is not None and node.kind == speaker and node.id not in repeats:
            twin = twins.get(node.twin)
            if twin and twin.end and node.start and node.start < twin.end:
                repeats.add(node.id)
            else:
                twins[node.twin] = node
    wrapping = {outer.id for node in nodes if node.replied and (outer := _parent_call(node, spans))}
    for node in nodes:
        kind = Kind.MODEL if node.kind == speaker and node.replied else node.kind
        outer = above(node)
        within = outer is not None and outer.kind == Kind.MODEL
        if node.id in repeats or (
            kind == Kind.MODEL and not node.replied and (within or node.id in wrapping)
        ):
            kind = Kind.OTHER
        session = node.session or (owner(node) or node).session or usual
        yield Placed(node, kind, session, agent(node))


def _without_cycles(nodes: list[Node]) -> dict[str, Node]:
    """By id, the spans that may count as parents."""
    spans = {node.span: node for node in nodes}
    reached: dict[str, int] = {}
    cyclic = []
    for node in nodes:
        at: Node | None = node
        while at and at.span not in reached:
            reached[at.span] = node.id
            at = spans.get(at.parent)
        if at and reached[at.span] == node.id:
            cyclic.append(at.span)
    for span in cyclic:
        while span in spans:
            span = spans.pop(span).parent
    return spans


def _parent_call(node: Node, spans: dict[str, Node]) -> Node | None:
    parent = spans.get(node.parent)
    return parent if parent and parent.kind == Kind.MODEL else None


def _nearest(spans: dict[str, Node], wanted: Callable[[Node], bool]) -> Callable[[Node], Node | None]:
    """Finds a node's nearest wanted ancestor. Each is looked up once."""
    found: dict[str, Node | None] = {}

    def nearest(node: Node) -> Node | None:
        path: list[str] = []
        at: Node | None = node
        while at and at.span not in found:
            path.append(at.span)
            at = spans.get(at.parent)
            if at and wanted(at):
                result: Node | None = at
                break
        else:
            result = found[at.span] if at else None
        found.update(dict.fromkeys(path, result))
        return found[node.span]

    return nearest
