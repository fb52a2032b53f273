"""Fits the gate's head, a calibrated logistic regression, with folds of whole families."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import minimize
from scipy.special import log_softmax, softmax
from sklearn.linear_model import LogisticRegression

from knowdo.core.seeds import derive_seed
from knowdo.stats.intervals import Floats

Ints = NDArray[np.int64]
Mask = NDArray[np.bool_]

FOLDS = 4
_PENALTIES = (3.0, 0.3, 0.03)
_MAX_SCALE = 100.0


@dataclass(frozen=True)
class Dataset:
    """The features and labels of the rows to fit."""

    features: Floats
    labels: Ints
    """Numbered from 0, with none skipped."""
    families: NDArray[np.str_]
    blocks: Sequence[int]
    """The sizes of the blocks of features that are scaled together."""
    weights: Floats
    representative: Mask
    """The rows that are a fair sample, unlike corrections. Only these tune and calibrate the head."""

    def subset(self, rows: Mask) -> "Dataset":
        """Return these rows alone."""
        own = self.features[rows], self.labels[rows], self.families[rows]
        return Dataset(*own, self.blocks, self.weights[rows], self.representative[rows])


@dataclass(frozen=True)
class Head:
    """A fitted and calibrated head."""

    weights: Floats
    biases: Floats
    scale: float
    offsets: Floats
    penalty: float

    def probabilities(self, features: Floats) -> Floats:
        """Return each class's probability for each row."""
        return np.asarray(softmax(self.scale * (features @ self.weights.T + self.biases) + self.offsets, 1))


def fit(examples: Dataset, seed: int) -> Head:
    """Fit a head, with the penalty whose out-of-fold predictions are best once they are calibrated."""
    trials = []
    for penalty in _PENALTIES:
        scores = np.zeros((len(examples.labels), examples.labels.max() + 1))
        for held in _folds(examples, seed):
            weights, biases = _regress(examples.subset(~held), penalty)
            scores[held] = examples.features[held] @ weights.T + biases
        trials.append(
            (*_calibrate(scores[examples.representative], examples.labels[examples.representative]), penalty)
        )
    _, scale, offsets, penalty = min(trials, key=lambda trial: trial[0])
    return Head(*_regress(examples, penalty), scale, offsets, penalty)


def cross_validate(examples: Dataset, seed: int) -> Floats:
    """Predict each row with a head that was fitted, tuned and calibrated without its family."""
    probabilities = np.zeros((len(examples.labels), examples.labels.max() + 1))
    for held in _folds(examples, seed):
        probabilities[held] = fit(examples.subset(~held), seed).probabilities(examples.features[held])
    return probabilities


def _folds(examples: Dataset, seed: int) -> Iterator[Mask]:
    """Yield stratified folds of whole families, so that every fold has its share of each class."""
    classes: dict[str, set[int]] = defaultdict(set)
    for family, label in zip(examples.families.tolist(), examples.labels.tolist(), strict=True):
        classes[family].add(label)
    fair = set(examples.families[examples.representative].tolist())
    order = sorted(
        classes, key=lambda name: (name not in fair, sorted(classes[name]), derive_seed(seed, "fold", name))
    )
    for fold in range(FOLDS):
        yield np.isin(examples.families, order[fold::FOLDS])


def _regress(examples: Dataset, penalty: float) -> tuple[Floats, Floats]:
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
    """Return the lowest log loss, and the scale and offsets that reach it.

    Platt's softened targets keep a few separable rows from producing certainty. The scale cannot be negative,
    so uninformative scores fall back to the base rates of the classes.
    """
    count = scores.shape[1]
    smoothing = 1 / (np.bincount(labels)[labels, None] + 2)
    targets = np.where(np.eye(count, dtype=bool)[labels], 1 - smoothing, smoothing / (count - 1))

    def loss(values: Floats) -> tuple[float, Floats]:
        logs = log_softmax(values[0] * scores + values[1:], axis=1)
        slopes = (np.exp(logs) - targets) / len(labels)
        return -(targets * logs).sum() / len(labels), np.append((slopes * scores).sum(), slopes.sum(axis=0))

    bounds = [(0.0, _MAX_SCALE)] + [(None, None)] * count
    best = minimize(loss, np.append(1.0, np.zeros(count)), jac=True, method="L-BFGS-B", bounds=bounds)
    return float(best.fun), float(best.x[0]), best.x[1:]
