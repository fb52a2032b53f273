"""A logistic head, tuned and calibrated on predictions for families that it was not fitted to."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import minimize
from scipy.special import log_softmax, softmax
from sklearn.linear_model import LogisticRegression

from knowdo.core.seeds import derive
from knowdo.stats.intervals import Floats

Ints = NDArray[np.int64]
Mask = NDArray[np.bool_]

FOLDS = 4
_PENALTIES = (3.0, 0.3, 0.03)
_MAX_SCALE = 100.0


@dataclass(frozen=True)
class Examples:
    features: Floats
    labels: Ints
    """Numbered from 0, with none skipped."""
    families: NDArray[np.str_]
    blocks: Sequence[int]
    """The sizes of the runs of features that are scaled together."""
    weights: Floats
    typical: Mask
    """The rows that are a fair sample. Only these tune and calibrate the head."""

    def only(self, rows: Mask) -> "Examples":
        own = self.features[rows], self.labels[rows], self.families[rows]
        return Examples(*own, self.blocks, self.weights[rows], self.typical[rows])


@dataclass(frozen=True)
class Head:
    weights: Floats
    biases: Floats
    scale: float
    offsets: Floats
    penalty: float

    def chances(self, features: Floats) -> Floats:
        return np.asarray(softmax(self.scale * (features @ self.weights.T + self.biases) + self.offsets, 1))


def fit(examples: Examples, seed: int) -> Head:
    """With the penalty whose out-of-fold predictions are best once calibrated."""
    trials = []
    for penalty in _PENALTIES:
        scores = np.zeros((len(examples.labels), examples.labels.max() + 1))
        for held in _folds(examples, seed):
            weights, biases = _regress(examples.only(~held), penalty)
            scores[held] = examples.features[held] @ weights.T + biases
        trials.append((*_calibrate(scores[examples.typical], examples.labels[examples.typical]), penalty))
    _, scale, offsets, penalty = min(trials, key=lambda trial: trial[0])
    return Head(*_regress(examples, penalty), scale, offsets, penalty)


def held_out(examples: Examples, seed: int) -> Floats:
    """Each row's chances from a head that was fitted, tuned and calibrated without its family."""
    chances = np.zeros((len(examples.labels), examples.labels.max() + 1))
    for held in _folds(examples, seed):
        chances[held] = fit(examples.only(~held), seed).chances(examples.features[held])
    return chances


def _folds(examples: Examples, seed: int) -> Iterator[Mask]:
    """Families with the same classes are dealt out in turn, so that every fold has its share of each."""
    classes: dict[str, set[int]] = defaultdict(set)
    for family, label in zip(examples.families.tolist(), examples.labels.tolist(), strict=True):
        classes[family].add(label)
    fair = set(examples.families[examples.typical].tolist())
    order = sorted(
        classes, key=lambda name: (name not in fair, sorted(classes[name]), derive(seed, "fold", name))
    )
    for fold in range(FOLDS):
        yield np.isin(examples.families, order[fold::FOLDS])


def _regress(examples: Examples, penalty: float) -> tuple[Floats, Floats]:
    """Weights and biases for the raw features, a row for each class. A constant block gets zeros."""
    centre = examples.features.mean(axis=0)
    variances = np.split(examples.features.var(axis=0), np.cumsum(examples.blocks)[:-1])
    gains = np.repeat(
        [part.sum() ** -0.5 if part.sum() > 1e-12 else 0.0 for part in variances], examples.blocks
    )
    model = LogisticRegression(C=1 / penalty, max_iter=1000)
    model.fit((examples.features - centre) * gains, examples.labels, examples.weights)
    weights = model.coef_ * gains
    biases = model.intercept_ - weights @ centre
    if len(weights) == 1:
        return np.vstack([np.zeros_like(weights), weights]), np.append(0.0, biases)
    return weights, biases


def _calibrate(scores: Floats, labels: Ints) -> tuple[float, float, Floats]:
    """The least log loss, with its scale and offsets.

    Platt's softened targets keep a few rows that part cleanly from giving certainty. The scale cannot
    be negative, so scores that tell nothing leave the classes' shares.
    """
    count = scores.shape[1]
    doubt = 1 / (np.bincount(labels)[labels, None] + 2)
    targets = np.where(np.eye(count, dtype=bool)[labels], 1 - doubt, doubt / (count - 1))

    def loss(values: Floats) -> tuple[float, Floats]:
        logs = log_softmax(values[0] * scores + values[1:], axis=1)
        slopes = (np.exp(logs) - targets) / len(labels)
        return -(targets * logs).sum() / len(labels), np.append((slopes * scores).sum(), slopes.sum(axis=0))

    bounds = [(0.0, _MAX_SCALE)] + [(None, None)] * count
    best = minimize(loss, np.append(1.0, np.zeros(count)), jac=True, method="L-BFGS-B", bounds=bounds)
    return float(best.fun), float(best.x[0]), best.x[1:]
