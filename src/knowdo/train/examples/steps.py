"""Lessons in judging steps: solutions are sampled and labelled by code or by rollouts (Wang et al., 2023)."""

from collections.abc import Sequence
from dataclasses import replace

from knowdo.core.concurrency import gather_all
from knowdo.core.errors import InputError
from knowdo.core.model import Prefill
from knowdo.core.parsing import steps_of
from knowdo.data.items.solutions import Solution, SolutionSet
from knowdo.grading.answers import is_right
from knowdo.models.agents import free_request
from knowdo.remedies.step_judge import Prefix, judging, prefixes
from knowdo.train.examples.base import SftExample, one_word
from knowdo.train.problems import Posed
from knowdo.train.rollouts import Player, Stage
from knowdo.train.settings import VerifierSettings

_MOST_STEPS = 12
_ROLLOUTS = 4


def step_lessons(problems: Sequence[SolutionSet], writing: float | None = None) -> list[SftExample]:
    """Where only the end is labelled, every step takes its label. A start that is shared is taught once."""
    lessons = []
    for problem in problems:
        labels: dict[Prefix, list[bool]] = {}
        for one in problem.solutions:
            # A step after the first wrong one may be sound in itself, and its label would blur the others.
            for prefix in prefixes(one.steps if one.sound is None else one.steps[: one.sound + 1]):
                labels.setdefault(prefix, []).append(
                    one.right if one.sound is None else len(prefix) <= one.sound
                )
        for prefix, marks in labels.items():
            share = sum(marks) / len(marks)
            lesson = one_word(judging(problem.text, prefix), {"Yes": share, "No": 1 - share})
            echo = (prefix[-1], share * writing) if share and writing else None
            lessons.append(replace(lesson, place=problem.place, echo=echo))
    return lessons


def marked(
    solver: Player, problems: Sequence[Posed], settings: VerifierSettings, name: str
) -> list[SolutionSet]:
    """A solution that is cut short is left out, as a remedy leaves it out."""

    async def mark(stage: Stage, at: int) -> SolutionSet:
        posed, own = problems[at], f"solutions/{name}/{at}"
        request = free_request(posed.situation)
        replies = await gather_all(*(stage.reply(f"{own}/{n}", request) for n in range(settings.solutions)))
        whole = [reply.text for reply in replies if reply.finish == "stop" and steps_of(reply.text)]
        labeller = _Labeller(stage, posed, settings.rollouts, own)
        solutions = [await labeller.solution(text) for text in whole]
        return SolutionSet(posed.problem.text, posed.problem.family, tuple(solutions))

    found = solver.all(range(len(problems)), mark)
    if not any(problem.solutions for problem in found):
        raise InputError("The solver finished none of a step's solutions. Raise --set max_tokens.")
    return found


class _Labeller:
    def __init__(self, stage: Stage, posed: Posed, rollouts: int | None, name: str) -> None:
        self._stage, self._posed, self._name = stage, posed, name
        self._story = posed.story if rollouts is None else None
        self._rollouts = _ROLLOUTS if rollouts is None else rollouts
        self._hopeful: dict[Prefix, bool] = {}

    async def solution(self, text: str) -> Solution:
        steps, right = steps_of(text, _MOST_STEPS), self._is_right(text)
        if self._story:
            wrong = self._story.first_error(steps)
            return Solution(steps, right, len(steps) if wrong is None else wrong)
        if not self._rollouts:
            return Solution(steps, right)
        if right:  # it is itself a way on from each of its steps
            self._hopeful |= dict.fromkeys(prefixes(steps), True)
            return Solution(steps, right, len(steps))
        sound = 0
        while sound < len(steps) - 1 and await self._can_end_right(steps[: sound + 1]):
            sound += 1
        return Solution(steps, right, sound)

    def _is_right(self, text: str) -> bool:
        return is_right(text, self._posed.problem.text, self._posed.problem.answer)

    async def _can_end_right(self, prefix: Prefix) -> bool:
        if prefix not in self._hopeful:
            request = free_request(self._posed.situation).with_config(
                prefill=Prefill("\n".join([*prefix, ""]))
            )
            names = (f"{self._name}/on/{len(self._hopeful)}/{n}" for n in range(self._rollouts))
            replies = await gather_all(*(self._stage.reply(name, request) for name in names))
            ended = (reply.text for reply in replies if reply.finish == "stop")
            self._hopeful[prefix] = any(map(self._is_right, ended))
        return self._hopeful[prefix]
