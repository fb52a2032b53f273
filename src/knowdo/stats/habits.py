"""What an agent can score that sees the options and nothing else."""

from collections import Counter
from collections.abc import Sequence
from statistics import fmean

Keyed = tuple[Sequence[str], Sequence[str]]
"""A question's options, and those that are right."""


def blind_score(questions: Sequence[Keyed]) -> float:
    """The best of a guess, one constant answer, and a liking for the options that are right elsewhere."""
    offered = Counter(option for options, _ in questions for option in options)
    right = Counter(option for _, best in questions for option in best)

    def liked(options: Sequence[str], best: Sequence[str]) -> float:
        # The question itself is left out, or an option that occurs once would be learnt by heart.
        prior = len(best) / len(options)
        rates = {one: (right[one] - (one in best) + prior) / offered[one] for one in options}
        top = max(rates.values())
        return fmean(one in best for one, rate in rates.items() if rate > top - 1e-9)

    guess = fmean(len(best) / len(options) for options, best in questions)
    return max(guess, max(right.values()) / len(questions), fmean(liked(*one) for one in questions))
