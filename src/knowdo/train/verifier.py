"""A verifier, or process reward model, which judges each step of a solution (Wang et al., 2023).

It is trained by SFT to answer Yes or No after each step. This module labels sampled solutions, turns labels
into examples, and evaluates the trained verifier on held-out problems.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from statistics import fmean

import torch

from knowdo.core.concurrency import gather_all
from knowdo.core.errors import InputError
from knowdo.core.model import Prefill
from knowdo.core.parsing import split_steps
from knowdo.core.results import Figure
from knowdo.data.items.solutions import Solution, SolutionSet
from knowdo.grading.answers import final_answer, is_right
from knowdo.models.agents import ModelAgent, free_request
from knowdo.remedies.best_of_n import best_index
from knowdo.remedies.self_consistency import vote_share
from knowdo.remedies.step_judge import Prefix, prefixes, step_judge_situation
from knowdo.stats import paired
from knowdo.train.engine.distributed import DistributedContext
from knowdo.train.job import TrainingJob
from knowdo.train.rollouts import PromptedProblem, RolloutSession, RolloutWorker, batch_of, training_seed
from knowdo.train.settings import VerifierSettings
from knowdo.train.sft import ExampleSource, SftExample, answer_example

ScoredSolutions = Sequence[tuple[Solution, Sequence[float]]]
"""A problem's solutions, each with the verifier's probability that each of its steps is right."""

_MAX_STEPS = 12
_DEFAULT_ROLLOUTS = 4
_NO_ERROR = -1


def verifier_examples(
    job: TrainingJob, settings: VerifierSettings, dist: DistributedContext
) -> ExampleSource:
    """Return the source of a job's examples: the user's labelled solutions, or newly sampled ones."""
    solver = job.frozen_worker(settings.solver or job.model, dist)

    def solutions(step: int) -> Sequence[SolutionSet]:
        if not job.world:
            return batch_of(job.items, settings.batch_size, training_seed(job.seed), step)
        return sample_solutions(
            solver, job.problems.train_batch(settings.batch_size, step), settings, str(step)
        )

    return lambda step: step_examples(solutions(step), settings.writing)


def step_examples(problems: Sequence[SolutionSet], writing_weight: float | None = None) -> list[SftExample]:
    """Return one example for each distinct prefix of the solutions, with the mean of its labels.

    If only a solution's final answer is labelled, every step takes that label.
    """
    examples = []
    for problem in problems:
        labels: dict[Prefix, list[bool]] = {}
        for solution in problem.solutions:
            sound = solution.sound
            # A step after the first wrong one may be sound in itself, and its label would blur the others.
            for prefix in prefixes(solution.steps if sound is None else solution.steps[: sound + 1]):
                labels.setdefault(prefix, []).append(
                    solution.right if sound is None else len(prefix) <= sound
                )
        for prefix, votes in labels.items():
            share = sum(votes) / len(votes)
            example = answer_example(
                step_judge_situation(problem.text, prefix), {"Yes": share, "No": 1 - share}
            )
            prompt_loss = (prefix[-1], share * writing_weight) if share and writing_weight else None
            examples.append(replace(example, place=problem.place, prompt_loss=prompt_loss))
    return examples


def sample_solutions(
    solver: RolloutWorker, problems: Sequence[PromptedProblem], settings: VerifierSettings, name: str
) -> list[SolutionSet]:
    """Sample solutions and label their steps. A truncated solution is left out, as it is by a remedy."""

    async def sample(session: RolloutSession, index: int) -> SolutionSet:
        item, key = problems[index], f"solutions/{name}/{index}"
        request = free_request(item.situation)
        replies = await gather_all(
            *(session.generate(f"{key}/{n}", request) for n in range(settings.solutions))
        )
        texts = [reply.text for reply in replies if reply.finish == "stop" and split_steps(reply.text)]
        labeller = _StepLabeller(session, item, settings.rollouts, key)
        solutions = [await labeller.label(text) for text in texts]
        return SolutionSet(item.problem.text, item.problem.family, tuple(solutions))

    sampled = solver.map(range(len(problems)), sample)
    if not any(problem.solutions for problem in sampled):
        raise InputError("The solver finished none of a step's solutions. Raise --set max_tokens.")
    return sampled


class _StepLabeller:
    """Finds the first wrong step in a problem's solutions, by code if it can and otherwise by rollouts."""

    def __init__(
        self, session: RolloutSession, item: PromptedProblem, rollouts: int | None, name: str
    ) -> None:
        self._session, self._item, self._name = session, item, name
        self._story = item.story if rollouts is None else None
        self._rollouts = _DEFAULT_ROLLOUTS if rollouts is None else rollouts
        self._solvable: dict[Prefix, bool] = {}

    async def label(self, text: str) -> Solution:
        steps, right = split_steps(text, _MAX_STEPS), self._is_right(text)
        if self._story:
            first_error = self._story.first_error(steps)
            return Solution(steps, right, len(steps) if first_error is None else first_error)
        if not self._rollouts:
            return Solution(steps, right)
        if right:  # the solution is itself a successful rollout from each of its prefixes
            self._solvable |= dict.fromkeys(prefixes(steps), True)
            return Solution(steps, right, len(steps))
        sound = 0
        while sound < len(steps) - 1 and await self._can_end_right(steps[: sound + 1]):
            sound += 1
        return Solution(steps, right, sound)

    def _is_right(self, text: str) -> bool:
        return is_right(text, self._item.problem.text, self._item.problem.answer)

    async def _can_end_right(self, prefix: Prefix) -> bool:
        if prefix not in self._solvable:
            request = free_request(self._item.situation).with_config(
                prefill=Prefill("\n".join([*prefix, ""]))
            )
            names = (f"{self._name}/on/{len(self._solvable)}/{n}" for n in range(self._rollouts))
            replies = await gather_all(*(self._session.generate(name, request) for name in names))
            self._solvable[prefix] = any(self._is_right(r.text) for r in replies if r.finish == "stop")
        return self._solvable[prefix]


def step_probabilities(
    verifier: RolloutWorker, problems: Sequence[tuple[str, Sequence[Prefix]]]
) -> list[list[list[float]]]:
    """Return the probability that each step is right, for each problem's text and each of its solutions."""

    async def judge(session: RolloutSession, index: int) -> list[list[float]]:
        text, solutions = problems[index]
        distinct = list(dict.fromkeys(prefix for steps in solutions for prefix in prefixes(steps)))
        turns = await gather_all(
            *(
                session.act(ModelAgent(), f"judge/{index}/{n}", step_judge_situation(text, p))
                for n, p in enumerate(distinct)
            )
        )
        by_prefix = {
            p: (turn.decision.probabilities or {})["Yes"] for p, turn in zip(distinct, turns, strict=True)
        }
        return [[by_prefix[prefix] for prefix in prefixes(steps)] for steps in solutions]

    return verifier.map(range(len(problems)), judge)


def evaluate_verifier(job: TrainingJob, trained: str) -> dict[str, Figure]:
    """Evaluate the verifier in the folder `trained` on held-out problems. Other jobs have no such metrics."""
    settings, dist = job.settings, DistributedContext(torch.device("cpu"))
    if not isinstance(settings, VerifierSettings) or not settings.test_samples:
        return {}
    held_out = job.held
    if job.world:
        solver = job.frozen_worker(settings.solver or job.model, dist)
        held_out = sample_solutions(
            solver, job.problems.test_problems(settings.test_samples), settings, "test"
        )
    return verifier_metrics(job.frozen_worker(trained, dist, scoring=True), held_out)


def verifier_metrics(verifier: RolloutWorker, problems: Sequence[SolutionSet]) -> dict[str, Figure]:
    """Measure how often the verifier finds the first error, and how often it picks a right solution."""
    probabilities = step_probabilities(verifier, [(p.text, [s.steps for s in p.solutions]) for p in problems])
    scored = [
        (problem.family, list(zip(problem.solutions, rows, strict=True)))
        for problem, rows in zip(problems, probabilities, strict=True)
    ]
    return _first_error_metrics(scored) | _selection_metrics(scored)


def _first_error_metrics(problems: Sequence[tuple[str, ScoredSolutions]]) -> dict[str, Figure]:
    rows = [
        (
            family,
            solution.sound if solution.sound < len(probabilities) else _NO_ERROR,
            next((step for step, p in enumerate(probabilities) if p < 0.5), _NO_ERROR),
        )
        for family, solutions in problems
        for solution, probabilities in solutions
        if solution.sound is not None
    ]
    if not rows:
        return {}
    commonest = Counter(truth for _, truth, _ in rows).most_common(1)[0][0]
    correct = [(family, paired.Score(float(predicted == truth))) for family, truth, predicted in rows]
    constant = [(family, paired.Score(float(truth == commonest))) for family, truth, _ in rows]
    faulty = [score for score, (_, truth, _) in zip(correct, rows, strict=True) if truth != _NO_ERROR]
    sound = [score for score, (_, truth, _) in zip(correct, rows, strict=True) if truth == _NO_ERROR]
    return {
        "first_error": Figure(
            paired.mean_score(correct), "Finds the first wrong step, or that there is none"
        ),
        "first_error_faulty": Figure(paired.mean_score(faulty), "The same, in solutions with a wrong step"),
        "first_error_sound": Figure(paired.mean_score(sound), "The same, in solutions with no wrong step"),
        "first_error_constant": Figure(
            paired.mean_score(constant), "Baseline: always guessing the commonest label"
        ),
        "first_error_over_constant": Figure(paired.difference(constant, correct), "Gain over that baseline"),
    }


def _selection_metrics(problems: Sequence[tuple[str, ScoredSolutions]]) -> dict[str, Figure]:
    """Compare ways to pick a solution. If some have only their answers labelled, the pick is among those."""
    answer_only: list[tuple[str, ScoredSolutions]] = [
        (family, [pair for pair in solutions if pair[0].sound is None]) for family, solutions in problems
    ]
    groups = [p for p in answer_only if len(p[1]) > 1] or [p for p in problems if len(p[1]) > 1]
    if not groups:
        return {}

    def scores(accuracy: Callable[[ScoredSolutions], float]) -> list[paired.Scored]:
        return [(family, paired.Score(accuracy(solutions))) for family, solutions in groups]

    random = scores(lambda solutions: fmean(solution.right for solution, _ in solutions))
    vote = scores(_vote_accuracy)
    best = scores(lambda solutions: _pick_accuracy(solutions, weighted=False))
    weighted = scores(lambda solutions: _pick_accuracy(solutions, weighted=True))
    oracle = scores(lambda solutions: float(any(solution.right for solution, _ in solutions)))
    return {
        "random": Figure(paired.mean_score(random), "Right: a solution drawn at random"),
        "vote": Figure(paired.mean_score(vote), "Right: the commonest answer"),
        "best": Figure(paired.mean_score(best), "Right: the solution whose worst step scores highest"),
        "weighted": Figure(paired.mean_score(weighted), "Right: the answer with the highest sum of scores"),
        "any": Figure(paired.mean_score(oracle), "Right: any of them"),
        "best_over_vote": Figure(paired.difference(vote, best), "Gain of the highest score over the vote"),
    }


def _final_answers(solutions: ScoredSolutions) -> list[str | None]:
    return [final_answer("\n".join(solution.steps)) for solution, _ in solutions]


def _vote_accuracy(solutions: ScoredSolutions) -> float:
    return vote_share(_final_answers(solutions), [solution.right for solution, _ in solutions])


def _pick_accuracy(solutions: ScoredSolutions, weighted: bool) -> float:
    index = best_index(
        [min(probabilities) for _, probabilities in solutions], _final_answers(solutions), weighted
    )
    return float(solutions[index or 0][0].right)
