"""How well a gate's chances fit the labels. The unit is the family."""

from collections import Counter
from collections.abc import Hashable, Mapping, Sequence

import numpy as np

from knowdo.core.items import Task, TaskClass
from knowdo.core.results import Estimate
from knowdo.stats.classes import balanced
from knowdo.stats.intervals import SIGNED, pooled

_BINS = 10
_DRAWS = 4000


def figures(tasks: Sequence[Task], chances: Sequence[Mapping[TaskClass, float]]) -> dict[str, Estimate]:
    """Either-route tasks have no wrong choice, and are left out."""
    rows = [(task, chance) for task, chance in zip(tasks, chances, strict=True) if not task.preferred]
    families = [task.family for task, _ in rows]
    needs = [task.task_class != "internal" for task, _ in rows]
    said = [1 - chance["internal"] for _, chance in rows]
    right = [(chance > 0.5) == need for chance, need in zip(said, needs, strict=True)]
    found = {
        "accuracy": _share(families, right),
        "majority": _majority(families, needs),
        "balanced_accuracy": balanced(list(zip(families, needs, right, strict=True))),
        "calibration_error": calibration_error(families, said, needs),
    }
    classes = [task.task_class for task, _ in rows]
    if len(set(classes)) == 3:
        named = [max(chance, key=chance.__getitem__) == task.task_class for task, chance in rows]
        found["three_way_accuracy"] = _share(families, named)
        found["three_way_majority"] = _majority(families, classes)
    return found


def calibration_error(families: Sequence[str], chances: Sequence[float], truths: Sequence[bool]) -> Estimate:
    """The mean distance between chance and frequency, over ten bins of equal width.

    Noise in a bin counts as error whichever way it falls, so the figure reads high. The interval
    therefore reaches down by as much as noise could have added in all the bins together.
    """
    if not families:
        return Estimate()
    misses = np.array(truths) - np.array(chances)
    bins = np.minimum((np.array(chances) * _BINS).astype(int), _BINS - 1)
    _, units, sizes = np.unique(families, return_inverse=True, return_counts=True)
    sums = np.zeros((len(sizes), _BINS))
    np.add.at(sums, (units, bins), misses)
    gaps = sums.sum(axis=0) / len(misses)
    signed = (np.sign(gaps)[bins] * misses).tolist()
    plain = pooled(((family, miss, 1.0) for family, miss in zip(families, signed, strict=True)), SIGNED)
    residuals = (sums - np.outer(sizes, gaps)) / len(misses)
    covariance = residuals.T @ residuals * len(sizes) / max(len(sizes) - 1, 1)
    # A bin of a few rows that happen to agree shows no spread, but has at least that of its chances.
    least = np.bincount(bins, np.array(chances) * (1 - np.array(chances)), _BINS) / len(misses) ** 2
    covariance += np.diag(np.maximum(least - covariance.diagonal(), 0))
    noise = np.random.default_rng(0).multivariate_normal(np.zeros(_BINS), covariance, _DRAWS)
    value, reach = float(np.abs(gaps).sum()), float(np.quantile(np.abs(noise).sum(axis=1), 0.975))
    return Estimate(value, max(0.0, min(value - reach, plain.low or 0.0)), plain.high, plain.n)


def _share(families: Sequence[str], marks: Sequence[bool]) -> Estimate:
    return pooled((family, float(mark), 1.0) for family, mark in zip(families, marks, strict=True))


def _majority(families: Sequence[str], labels: Sequence[Hashable]) -> Estimate:
    commonest = [label for label, _ in Counter(labels).most_common(1)]
    return _share(families, [label in commonest for label in labels])
