"""A verifier on held-out problems: where it puts the first error, and which solution it picks."""

from collections import Counter
from collections.abc import Callable, Sequence
from statistics import fmean

from knowdo.core.concurrency import gather_all
from knowdo.core.results import Figure
from knowdo.data.items.solutions import Solution, SolutionSet
from knowdo.grading.answers import final_answer
from knowdo.models.agents import ModelAgent
from knowdo.remedies.best_of_n import winner
from knowdo.remedies.self_consistency import vote_share
from knowdo.remedies.step_judge import Prefix, judging, prefixes
from knowdo.stats import paired
from knowdo.train.rollouts import Player, Stage

Judged = Sequence[tuple[Solution, Sequence[float]]]
"""Solutions, each with the probability of each step."""


def judged(verifier: Player, problems: Sequence[tuple[str, Sequence[Prefix]]]) -> list[list[list[float]]]:
    """For each problem's text and solutions, the probability that each step is right."""

    async def judge(stage: Stage, at: int) -> list[list[float]]:
        text, solutions = problems[at]
        wanted = list(dict.fromkeys(prefix for steps in solutions for prefix in prefixes(steps)))
        asked = (
            stage.turn(ModelAgent(), f"judge/{at}/{n}", judging(text, one)) for n, one in enumerate(wanted)
        )
        shares = [(move.decision.probabilities or {})["Yes"] for move in await gather_all(*asked)]
        chances = dict(zip(wanted, shares, strict=True))
        return [[chances[prefix] for prefix in prefixes(steps)] for steps in solutions]

    return verifier.all(range(len(problems)), judge)


def figures(verifier: Player, held: Sequence[SolutionSet]) -> dict[str, Figure]:
    chances = judged(verifier, [(one.text, [solution.steps for solution in one.solutions]) for one in held])
    problems = [
        (one.family, list(zip(one.solutions, own, strict=True)))
        for one, own in zip(held, chances, strict=True)
    ]
    return _first_errors(problems) | _picks(problems)


def _first_errors(problems: Sequence[tuple[str, Judged]]) -> dict[str, Figure]:
    """Each is a step's place, or -1 for none."""
    rows = [
        (
            family,
            one.sound if one.sound < len(own) else -1,
            next((i for i, p in enumerate(own) if p < 0.5), -1),
        )
        for family, solutions in problems
        for one, own in solutions
        if one.sound is not None
    ]
    if not rows:
        return {}
    commonest = Counter(truth for _, truth, _ in rows).most_common(1)[0][0]
    found = [(family, paired.Score(float(said == truth))) for family, truth, said in rows]
    constant = [(family, paired.Score(float(truth == commonest))) for family, truth, _ in rows]
    faulty, sound = ([one for one, row in zip(found, rows, strict=True) if (row[1] < 0) == s] for s in (0, 1))
    return {
        "first_error": Figure(paired.level(found), "Names the first wrong step, or rightly none"),
        "first_error_faulty": Figure(paired.level(faulty), "The same, in solutions that have one"),
        "first_error_sound": Figure(paired.level(sound), "The same, in solutions that have none"),
        "first_error_constant": Figure(paired.level(constant), "Always the commonest label"),
        "first_error_over_constant": Figure(
            paired.difference(constant, found), "The verifier less that guess"
        ),
    }


def _picks(problems: Sequence[tuple[str, Judged]]) -> dict[str, Figure]:
    """Solutions that are labelled only by their ends are the samples to pick from, if there are such."""
    ends: list[tuple[str, Judged]] = [
        (family, [one for one in own if one[0].sound is None]) for family, own in problems
    ]
    groups = [one for one in ends if len(one[1]) > 1] or [one for one in problems if len(one[1]) > 1]
    if not groups:
        return {}

    def scores(rule: Callable[[Judged], float]) -> list[paired.Scored]:
        return [(family, paired.Score(rule(own))) for family, own in groups]

    vote, best = scores(_voted), scores(lambda own: _picked(own, weighted=False))
    levels = {
        "random": (scores(lambda own: fmean(one.right for one, _ in own)), "a solution drawn at random"),
        "vote": (vote, "the commonest answer"),
        "best": (best, "the solution whose worst step scores highest"),
        "weighted": (
            scores(lambda own: _picked(own, weighted=True)),
            "the answer with the highest sum of scores",
        ),
        "any": (scores(lambda own: float(any(one.right for one, _ in own))), "any of them"),
    }
    return {
        **{name: Figure(paired.level(own), f"Right: {about}") for name, (own, about) in levels.items()},
        "best_over_vote": Figure(paired.difference(vote, best), "The highest score less the vote"),
    }


def _answers(solutions: Judged) -> list[str | None]:
    return [final_answer("\n".join(one.steps)) for one, _ in solutions]


def _voted(solutions: Judged) -> float:
    return vote_share(_answers(solutions), [one.right for one, _ in solutions])


def _picked(solutions: Judged, weighted: bool) -> float:
    at = winner([min(chances) for _, chances in solutions], _answers(solutions), weighted)
    return float(solutions[at or 0][0].right)
