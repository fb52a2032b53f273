"""Viewers and films for a contextual bandit: from MovieLens ratings, or generated."""

from collections.abc import Sequence

import numpy as np

from knowdo.core.seeds import Rng
from knowdo.files.movielens import Ratings
from knowdo.worlds.contextual import Matrix, Population

_NOUNS = (
    *("Harbor", "Winter", "Falcon", "Mirror", "Desert", "Echo", "Island", "Garden", "Thunder", "Crown"),
    *("River", "Shadow", "Tower", "Bridge", "Forest", "Signal", "Orbit", "Canyon", "Storm", "Summer"),
)
_TITLES = (*_NOUNS, *(f"{word} {noun}" for word in ("Lost", "Silent", "Iron", "Hidden") for noun in _NOUNS))
_VIEWERS = 200
_SHOWN_SPREAD = 30  # of a real taste's numbers: rounding them to whole ones then loses next to nothing


def from_ratings(ratings: Ratings, rank: int) -> Population:
    """BanditBench's construction: a taste is a row of U in a truncated SVD, which rebuilds the ratings."""
    left, sizes, right = np.linalg.svd(ratings.matrix, full_matrices=False)
    rank = min(rank, int((sizes > 1e-9 * sizes[0]).sum()))
    left, sizes, right = left[:, :rank], sizes[:rank], right[:rank]
    # An SVD leaves each sign open, and libraries differ.
    signs = np.sign(right[np.arange(rank), np.abs(right).round(9).argmax(axis=1)])
    tastes = left * signs * len(left) ** 0.5 * _SHOWN_SPREAD
    return _population(ratings.titles, tastes.round(), ratings.people, (left * sizes) @ right)


def stand_in(films: int, rank: int, rng: Rng) -> Population:
    """Ratings from 1 to 5: a film's quality plus how well its direction matches the viewer's taste."""

    def directions(count: int) -> Matrix:
        points = rng.normal(size=(count, rank))
        return np.array(points / np.linalg.norm(points, axis=1, keepdims=True))

    tastes = (9 * directions(_VIEWERS)).round()
    match = tastes @ directions(films).T
    ratings = 3 + rng.uniform(-0.2, 0.2, films) + 1.8 * match / np.abs(match).max()
    return _population(_TITLES[:films], tastes, [""] * _VIEWERS, ratings)


def _population(titles: Sequence[str], tastes: Matrix, people: Sequence[str], ratings: Matrix) -> Population:
    """Features come from the numbers on show, so that a policy knows no more than a model."""
    texts = tuple(
        " ".join(f"{number:+d}" for number in taste) + (f" ({person})" if person else "")
        for taste, person in zip(tastes.astype(int).tolist(), people, strict=True)
    )
    features = np.column_stack([np.ones(len(tastes)), tastes / np.sqrt(np.mean(tastes**2))])
    return Population(tuple(titles), texts, features, ratings.round(1) + 0.0, 0.0, 1)
