"""A solution grown a step at a time under a judge of steps, by a beam or by Monte Carlo tree search."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

from pydantic import Field

from knowdo.core.agent import Decision, Situation
from knowdo.core.concurrency import gather_all
from knowdo.core.model import Prefill
from knowdo.grading.answers import concludes
from knowdo.remedies.base import QUESTIONS, Done, Remedy, Turn, the_first
from knowdo.remedies.prompts import appended, plainly, written
from knowdo.remedies.step_judge import JudgeSettings, Prefix, StepJudge

_NEXT = 'Write only the next step of the solution, on one line. If none is left, write "Answer: X".'


class SearchSettings(JudgeSettings):
    method: Literal["beam", "mcts"] = "beam"
    """Keep the best few at each depth, or go back to whichever branch promises most."""
    branch: int = Field(4, ge=2, le=16)
    """Next steps that are sampled from one state."""
    width: int = Field(2, ge=1, le=16)
    """For the beam: states that are kept."""
    exploration: float = Field(0.3, ge=0, le=100)
    """For MCTS: the weight of a branch's uncertainty."""
    budget: int = Field(48, ge=2, le=1024)
    """The most steps that are sampled in all."""
    temperature: float = Field(1.0, gt=0, le=100)
    """At which they are sampled. A Python agent keeps its own."""

    def idle(self) -> dict[str, str]:
        return {"exploration": "method=mcts"} if self.method == "beam" else {"width": "method=beam"}


@dataclass(eq=False)
class _Node:
    steps: Prefix = ()
    decision: Decision | None = None
    score: float = 0.0
    ended: bool = False
    children: "list[_Node] | None" = None
    values: list[float] = field(default_factory=list)
    """Its own score, and those of all that were grown from it."""


class _Tree:
    def __init__(self, settings: SearchSettings, turn: Turn) -> None:
        self._settings, self._turn, self._left = settings, turn, settings.budget
        self.judge, self.unread = StepJudge(settings, turn), False
        self.nodes: list[_Node] = []

    @property
    def spent(self) -> bool:
        return not self._left

    @property
    def best(self) -> _Node | None:
        return max((node for node in self.nodes if node.ended), key=lambda node: node.score, default=None)

    def is_open(self, node: _Node) -> bool:
        if node.children is None:
            return not node.ended and len(node.steps) < self._settings.steps
        return any(map(self.is_open, node.children))

    async def grow(self, parents: Sequence[_Node]) -> list[_Node]:
        """Sample next steps, and judge the different ones."""
        asked = [parent for parent in parents for _ in range(self._settings.branch)][: self._left]
        self._left -= len(asked)
        decisions = await gather_all(*(self._turn.agent(self._next(parent.steps)) for parent in asked))
        drawn: dict[Prefix, tuple[_Node, _Node]] = {}
        for parent, decision in zip(asked, decisions, strict=True):
            parent.children = []
            if child := _after(parent.steps, decision):
                drawn.setdefault(child.steps, (parent, child))
            self.unread |= child is None
        for (parent, child), score in zip(drawn.values(), await self.judge.scores([*drawn]), strict=True):
            if score is not None and parent.children is not None:
                child.score, child.values = score, [score]
                parent.children.append(child)
                self.nodes.append(child)
        return [child for parent in parents for child in parent.children or ()]

    def _next(self, steps: Prefix) -> Situation:
        words = "\n".join(["The solution so far:", *steps, "", _NEXT]) if steps else _NEXT
        situation = appended(self._turn.situation, words)
        # A line is known to be whole, and not to be the last, only when the next one starts.
        one_more_line = rf"\A(?:\S[^\n]*\n\s*){{{len(steps) + 1}}}\S"
        prefill = Prefill("".join(f"{step}\n" for step in steps), until=one_more_line, replaces=words)
        return situation.with_config(prefill=prefill, temperature=self._settings.temperature)


def _after(steps: Prefix, decision: Decision) -> _Node | None:
    """A reply may repeat the steps so far, and may go on past the next one."""
    lines = tuple(filter(None, map(str.strip, written(decision).splitlines())))
    repeated = bool(steps) and lines[: len(steps)] == steps
    if not (new := lines[len(steps) :] if repeated else lines):
        return _Node(steps, decision, ended=True) if repeated else None
    # A model that was led, and not asked for one line, stops after it only if it has no more to say.
    last = len(new) == 1 and "lead" in decision.calls[-1].reply.sent
    return _Node((*steps, new[0]), decision, ended=last or concludes(new[0]))


async def _beam(settings: SearchSettings, tree: _Tree) -> None:
    beam = [_Node()]
    while beam and not tree.spent:
        kept = sorted(await tree.grow(beam), key=lambda node: -node.score)[: settings.width]
        beam = [node for node in kept if tree.is_open(node)]


async def _mcts(settings: SearchSettings, tree: _Tree) -> None:
    """The judge's score of a new step stands in for a rollout from it."""
    root = _Node()

    def promise(node: _Node, parent: _Node) -> float:
        doubt = math.sqrt(math.log(len(parent.values)) / len(node.values))
        return sum(node.values) / len(node.values) + settings.exploration * doubt

    while tree.is_open(root) and not tree.spent:
        path = [root]
        while (parent := path[-1]).children:
            path.append(max(filter(tree.is_open, parent.children), key=lambda node: promise(node, parent)))
        best = max((child.score for child in await tree.grow(path[-1:])), default=0.0)
        for node in path:
            node.values.append(best)


async def act(settings: SearchSettings, turn: Turn) -> Done:
    tree = _Tree(settings, turn)
    await (_beam if settings.method == "beam" else _mcts)(settings, tree)
    best = tree.best
    steps = [
        (
            f"Step {len(node.steps)}, scoring {node.score:.2f}"
            + ", on the chosen path" * bool(best and best.steps[: len(node.steps)] == node.steps),
            node.decision,
        )
        for node in tree.nodes
        if node.decision
    ]
    if not (best and best.decision) or any("```" in step for step in best.steps):  # code has lost its layout
        return await plainly(turn, steps)
    decision = replace(best.decision, said="\n".join(best.steps))
    facts = {"score": best.score, "nodes": len(tree.nodes)}
    return Done("searched", decision, facts, tree.unread or tree.judge.failed, steps)


REMEDY = Remedy(
    "tree-search",
    "Grows a solution step by step, following the steps that a judge scores highest.",
    SearchSettings,
    act,
    fits=QUESTIONS,
    buffers=True,
    trainable=False,
    costliest=the_first,
    slow=True,
)
