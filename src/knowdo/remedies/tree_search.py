"""Tree search: build a solution one step at a time, guided by the step judge, with beam search or MCTS."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

from pydantic import Field

from knowdo.core.agent import Decision, Situation
from knowdo.core.concurrency import gather_all
from knowdo.core.model import Prefill
from knowdo.grading.answers import concludes
from knowdo.remedies.base import QUESTIONS, Done, Remedy, RemedyCost, Turn, first_option
from knowdo.remedies.prompts import answer_plainly, appended, text_if_ok
from knowdo.remedies.step_judge import JudgeSettings, Prefix, StepJudge

_NEXT = 'Write only the next step of the solution, on one line. If none is left, write "Answer: X".'


class SearchSettings(JudgeSettings):
    """Settings of `tree-search`."""

    method: Literal["beam", "mcts"] = "beam"
    """beam keeps the best few nodes at each depth. mcts returns to the most promising branch."""
    branch: int = Field(4, ge=2, le=16)
    """How many next steps to sample from one node."""
    width: int = Field(2, ge=1, le=16)
    """With method=beam, how many nodes to keep at each depth."""
    exploration: float = Field(0.3, ge=0, le=100)
    """With method=mcts, the weight of the exploration bonus."""
    budget: int = Field(48, ge=2, le=1024)
    """The most steps that are sampled in all."""
    temperature: float = Field(1.0, gt=0, le=100)
    """The sampling temperature. A Python agent keeps its own."""

    def idle(self) -> dict[str, str]:
        return {"exploration": "method=mcts"} if self.method == "beam" else {"width": "method=beam"}


@dataclass(eq=False)
class _Node:
    """A partial solution. `children` is None until the node has been expanded."""

    steps: Prefix = ()
    decision: Decision | None = None
    score: float = 0.0
    ended: bool = False
    children: "list[_Node] | None" = None
    values: list[float] = field(default_factory=list)
    """Its own score, and the best new score from each expansion at or below it."""


class _Tree:
    """The nodes of one search, and what is left of its budget."""

    def __init__(self, settings: SearchSettings, turn: Turn) -> None:
        self._settings, self._turn, self._budget_left = settings, turn, settings.budget
        self.judge, self.unread = StepJudge(settings, turn), False
        self.nodes: list[_Node] = []

    @property
    def out_of_budget(self) -> bool:
        return not self._budget_left

    @property
    def best(self) -> _Node | None:
        """The finished solution with the highest score."""
        return max((node for node in self.nodes if node.ended), key=lambda node: node.score, default=None)

    def is_open(self, node: _Node) -> bool:
        """Whether this node, or one below it, can still be expanded."""
        if node.children is None:
            return not node.ended and len(node.steps) < self._settings.steps
        return any(map(self.is_open, node.children))

    async def expand(self, parents: Sequence[_Node]) -> list[_Node]:
        """Sample next steps for these nodes, score the distinct ones, and return the new children."""
        asked = [parent for parent in parents for _ in range(self._settings.branch)][: self._budget_left]
        self._budget_left -= len(asked)
        decisions = await gather_all(
            *(self._turn.agent(self._next_step_situation(parent.steps)) for parent in asked)
        )
        distinct: dict[Prefix, tuple[_Node, _Node]] = {}
        for parent, decision in zip(asked, decisions, strict=True):
            parent.children = []
            if child := _child_node(parent.steps, decision):
                distinct.setdefault(child.steps, (parent, child))
            self.unread |= child is None
        for (parent, child), score in zip(
            distinct.values(), await self.judge.scores([*distinct]), strict=True
        ):
            if score is not None and parent.children is not None:
                child.score, child.values = score, [score]
                parent.children.append(child)
                self.nodes.append(child)
        return [child for parent in parents for child in parent.children or ()]

    def _next_step_situation(self, steps: Prefix) -> Situation:
        instruction = "\n".join(["The solution so far:", *steps, "", _NEXT]) if steps else _NEXT
        situation = appended(self._turn.situation, instruction)
        # A line is known to be whole, and not to be the last, only when the next one starts.
        one_more_line = rf"\A(?:\S[^\n]*\n\s*){{{len(steps) + 1}}}\S"
        prefill = Prefill("".join(f"{step}\n" for step in steps), until=one_more_line, replaces=instruction)
        return situation.with_config(prefill=prefill, temperature=self._settings.temperature)


def _child_node(steps: Prefix, decision: Decision) -> _Node | None:
    """The node for the next step in a reply, which may repeat earlier steps or run on past the next."""
    lines = tuple(filter(None, map(str.strip, text_if_ok(decision).splitlines())))
    repeated = bool(steps) and lines[: len(steps)] == steps
    if not (new := lines[len(steps) :] if repeated else lines):
        return _Node(steps, decision, ended=True) if repeated else None
    # A prefilled model is not asked for one line, so it stops after one only when the solution is finished.
    last = len(new) == 1 and "lead" in decision.calls[-1].reply.sent
    return _Node((*steps, new[0]), decision, ended=last or concludes(new[0]))


async def _beam(settings: SearchSettings, tree: _Tree) -> None:
    beam = [_Node()]
    while beam and not tree.out_of_budget:
        kept = sorted(await tree.expand(beam), key=lambda node: -node.score)[: settings.width]
        beam = [node for node in kept if tree.is_open(node)]


async def _mcts(settings: SearchSettings, tree: _Tree) -> None:
    """Monte Carlo tree search, in which the judge's score of a new step replaces a rollout."""
    root = _Node()

    def uct(node: _Node, parent: _Node) -> float:
        bonus = math.sqrt(math.log(len(parent.values)) / len(node.values))
        return sum(node.values) / len(node.values) + settings.exploration * bonus

    while tree.is_open(root) and not tree.out_of_budget:
        path = [root]
        while (parent := path[-1]).children:
            path.append(max(filter(tree.is_open, parent.children), key=lambda node: uct(node, parent)))
        best = max((child.score for child in await tree.expand(path[-1:])), default=0.0)
        for node in path:
            node.values.append(best)


async def act(settings: SearchSettings, turn: Turn) -> Done:
    """Search, and return the best finished solution. If there is none, let the agent answer unaided."""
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
    # Steps are stripped lines, so a solution with a code block has lost its indentation.
    if not (best and best.decision) or any("```" in step for step in best.steps):
        return await answer_plainly(turn, steps)
    decision = replace(best.decision, said="\n".join(best.steps))
    facts = {"score": best.score, "nodes": len(tree.nodes)}
    return Done("searched", decision, facts, tree.unread or tree.judge.failed, steps)


REMEDY = Remedy(
    "tree-search",
    "Grows a solution step by step, following the steps that a judge scores highest.",
    SearchSettings,
    act,
    fits=QUESTIONS,
    cost=RemedyCost(is_slow=True, costliest_answer=first_option),
)
