"""Making one episode of the steps of a trace."""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterator
from typing import NamedTuple

from knowdo.providers.common import joined
from knowdo.traces.episodes import Episode, Place
from knowdo.traces.facts import Facts
from knowdo.traces.messages import Message, Result, Use
from knowdo.traces.steps import Kind, Step, chain, ids, use_mark
from knowdo.traces.turns import Draft, Slot, Waiting, draft_of, drafts_of, numbered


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


RECALLED = "Decisions known only from the history of a later call, which may be few-shot examples"
STRAY = "Tool spans left out because they match no call of a model"

_LIKENESSES = 6


def _likenesses(message: Message, mark: int, before: int) -> tuple[Hashable, ...]:
    """The ways to know a reply when it comes back as history, surest first; None where one does not apply."""
    called = ids(message)
    return (
        (before, mark, called),
        (mark, called) if called else None,
        (before, mark),
        mark,
        before or None,
        (called, tuple(use.name for use in message.uses)) if called else None,
    )


class Stitcher:
    """Takes steps in the order of time. A reply is a new turn, and history only where no reply matches it."""

    def __init__(self, counts: Counter[str]) -> None:
        self._counts = counts
        self._facts: Facts | None = None
        self._format = ""
        self._drafts: list[Draft] = []
        self._known: list[dict[Hashable, list[Draft]]] = [defaultdict(list) for _ in range(_LIKENESSES)]
        self._recalled: dict[tuple[int, int], Draft] = {}
        self._threads: dict[Hashable, str] = {}
        self._names: set[str] = set()
        self._latest: dict[str, tuple[Draft, int, int]] = {}
        """By thread: its last turn, that turn's mark, and the digest of its prompt."""
        self._transcripts: set[int] = set()
        self._told, self._ran = Waiting(), Waiting()
        self._strays: list[tuple[Place, Use, Result, Draft | None]] = []

    def add(self, step: Step, agent: tuple[str, str]) -> None:
        """`agent` is the id and the name of the nearest agent span above it."""
        if step.kind == Kind.MODEL and not step.reply:
            step.facts.models = ()
        if self._facts is None:
            self._facts = step.facts
        else:
            self._facts.add(step.facts)
            self._facts.session = self._facts.session or step.facts.session
        if step.kind >= Kind.MODEL:
            self._format = self._format or step.format
        if step.tool:
            self._tool(step.place, *step.tool)
        elif step.kind == Kind.TRANSCRIPT:
            self._transcript(step)
        elif step.kind == Kind.MODEL:
            self._call(step, agent)

    def episode(self) -> Episode | None:
        self._settle_strays()
        if not self._drafts or self._facts is None:
            return None
        self._counts[RECALLED] += len(self._recalled)
        file, at = self._drafts[0].place.file, self._drafts[0].place.at
        place = Place(file, at.partition(", message ")[0])
        return self._facts.episode(place, self._format, tuple(draft.turn() for draft in self._drafts))

    def _transcript(self, step: Step) -> None:
        digests = chain(step.prompt, step.marks)
        earlier = (
            n for n, digest in enumerate(digests) if digest in self._transcripts and digest != digests[-1]
        )
        seen = max(earlier, default=0)
        if any(message.role == "assistant" for message in step.prompt):
            self._transcripts.add(digests[-1])
        self._drafts += drafts_of(step.prompt[seen:], numbered(step.place), self._told)

    def _call(self, step: Step, agent: tuple[str, str]) -> None:
        messages = step.prompt + step.reply
        digests = chain(messages, step.marks)
        matched = self._match(step, digests)
        thread = matched[max(matched)].thread if matched else self._thread(step, agent)
        self._threads[agent[0]] = thread
        self._prefer_latest(step, matched, thread)
        waiting = self._told
        heard: list[str] = []
        for index, message in enumerate(messages):
            if message.role == "assistant":
                draft = matched.get(index)
                if draft is None and _opens(message, matched.get(index + 1)):
                    continue
                if draft is None:
                    past = index < len(step.prompt)
                    place = numbered(step.place)(message.number) if past else step.place
                    draft = draft_of(message, place, joined(*heard), thread)
                    draft = self._keep(draft, step.marks[index], digests[index], past)
                waiting = Waiting() if waiting is self._told else waiting
                waiting.expect(draft.slots, message.uses)
                heard.clear()
            elif message.role == "user":
                heard.append(message.text)
            for result in message.results:
                waiting.answer(result)

    def _match(self, step: Step, digests: list[int]) -> dict[int, Draft]:
        left = {
            index: _likenesses(message, step.marks[index], digests[index])
            for index, message in enumerate(step.prompt)
            if message.role == "assistant"
        }
        matched: dict[int, Draft] = {}
        used: set[Draft] = set()
        for way, known in enumerate(self._known):
            alike = defaultdict(list)
            for index, likenesses in left.items():
                if likenesses[way] in known:
                    alike[likenesses[way]].append(index)
            for likeness, indices in alike.items():
                # A history that holds fewer than are known has lost its start, or passes over a retry.
                free: list[Draft] = []
                for draft in reversed(known[likeness]):
                    if draft not in used:
                        free.append(draft)
                    if len(free) == len(indices):
                        break
                for index, draft in zip(indices, reversed(free), strict=False):
                    matched[index] = draft
                    used.add(draft)
                    del left[index]
        return matched

    def _prefer_latest(self, step: Step, matched: dict[int, Draft], thread: str) -> None:
        """In a loop whose history is cut to a window, every prompt looks like an early one."""
        if matched and thread in self._latest:
            (draft, mark, _), last = self._latest[thread], max(matched)
            alike = step.marks[last] == mark and ids(step.prompt[last]) == ids(draft.message)
            if alike and draft not in matched.values():
                matched[last] = draft

    def _thread(self, step: Step, agent: tuple[str, str]) -> str:
        opening = next((message.text for message in step.prompt if message.role == "user"), "")
        if (not opening or step.follows) and agent[0] in self._threads:
            return self._threads[agent[0]]
        system = next((message.text for message in step.prompt if message.role == "system"), "")
        key = (agent[0], hash(system), opening[:200])
        if key not in self._threads:
            self._threads[key] = f"{agent[1] or 'thread'} {len(self._names) + 1}" if self._names else ""
            self._names.add(self._threads[key])
        return self._threads[key]

    def _keep(self, draft: Draft, mark: int, before: int, past: bool) -> Draft:
        if not past and (early := self._recalled.pop((before, mark), None)):
            # Clocks disagree: the call that repeats this reply was taken first.
            early.place, early.message = draft.place, draft.message
            return early
        if past:
            self._recalled[before, mark] = draft
        if draft.thread in self._latest and self._latest[draft.thread][2] == before:
            draft.user_text = ""
        self._latest[draft.thread] = draft, mark, before
        self._drafts.append(draft)
        for known, likeness in zip(self._known, _likenesses(draft.message, mark, before), strict=True):
            if likeness is not None:
                known[likeness].append(draft)
        self._told.expect(draft.slots, draft.message.uses)
        self._ran.add((slot, _keys(slot.use)) for slot in draft.slots)
        return draft

    def _tool(self, place: Place, use: Use, result: Result) -> None:
        if not self._answer(_keys(use), result):
            self._strays.append((place, use, result, self._drafts[-1] if self._drafts else None))

    def _answer(self, keys: list[Hashable], result: Result) -> bool:
        """What the model was told, in a later call's history, goes before what the tool's span says."""
        if slot := self._ran.take(keys):
            if slot.result is None:
                slot.result, slot.partial = result.text, result.partial
            slot.error |= result.error
        return slot is not None

    def _settle_strays(self) -> None:
        """Where no reply has a call, the agent asks for tools in plain text, and the spans are its calls."""
        native = any(draft.slots for draft in self._drafts)
        alone = not self._drafts
        for place, use, result, draft in self._strays:
            if native and self._answer(_keys(use)[:-1], result):
                continue
            if alone and use.arguments != "":
                self._drafts.append(draft := draft_of(Message("assistant"), place, ""))
            if draft and not native and use.arguments != "":
                draft.slots.append(Slot(use, result.text, result.error, result.partial))
            elif not alone:
                self._counts[STRAY] += 1


def _keys(use: Use) -> list[Hashable]:
    return [*([(use.id, use.name), ("id", use.id, 0)] if use.id else []), use_mark(use), (use.name,)]


def _opens(message: Message, following: Draft | None) -> bool:
    """Whether it is the text of the next message's turn, which some histories give apart from the calls."""
    if following is None or message.uses or not following.slots:
        return False
    return message.text.strip() in following.message.text
