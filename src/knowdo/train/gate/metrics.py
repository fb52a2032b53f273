"""Measures how well a gate's probabilities fit the labels. The intervals count families of tasks."""

from collections import Counter
from collections.abc import Hashable, Mapping, Sequence

import numpy as np

from knowdo.core.items import Task, TaskClass
from knowdo.core.results import Estimate
from knowdo.stats.intervals import SIGNED, balanced_mean, pooled_ratio

_BINS = 10
_SIMULATIONS = 4000


def gate_metrics(
    tasks: Sequence[Task], probabilities: Sequence[Mapping[TaskClass, float]]
) -> dict[str, Estimate]:
    """Measure how well predicted probabilities fit the labels. Tasks with no wrong choice are left out."""
    rows = [
        (task, predicted) for task, predicted in zip(tasks, probabilities, strict=True) if not task.preferred
    ]
    families = [task.family for task, _ in rows]
    needs = [task.task_class != "internal" for task, _ in rows]
    p_needs = [1 - predicted["internal"] for _, predicted in rows]
    right = [(predicted > 0.5) == need for predicted, need in zip(p_needs, needs, strict=True)]
    metrics = {
        "accuracy": _rate(families, right),
        "majority": _majority_rate(families, needs),
        "balanced_accuracy": balanced_mean(list(zip(families, needs, right, strict=True))),
        "calibration_error": calibration_error(families, p_needs, needs),
    }
    classes = [task.task_class for task, _ in rows]
    if len(set(classes)) == 3:
        class_right = [
            max(predicted, key=predicted.__getitem__) == task.task_class for task, predicted in rows
        ]
        metrics["three_way_accuracy"] = _rate(families, class_right)
        metrics["three_way_majority"] = _majority_rate(families, classes)
    return metrics


def calibration_error(
    families: Sequence[str], probabilities: Sequence[float], truths: Sequence[bool]
) -> Estimate:
    """Return the expected calibration error, over ten bins of equal width.

    Noise in a bin counts as error whichever way it falls, so the estimate is biased upwards. The interval
    therefore reaches down by as much as noise could have added in all the bins together.
    """
    if not families:
        return Estimate()
    errors = np.array(truths) - np.array(probabilities)
    bins = np.minimum((np.array(probabilities) * _BINS).astype(int), _BINS - 1)
    _, units, sizes = np.unique(families, return_inverse=True, return_counts=True)
    sums = np.zeros((len(sizes), _BINS))
    np.add.at(sums, (units, bins), errors)
    gaps = sums.sum(axis=0) / len(errors)
    signed = (np.sign(gaps)[bins] * errors).tolist()
    plain = pooled_ratio(((family, miss, 1.0) for family, miss in zip(families, signed, strict=True)), SIGNED)
    residuals = (sums - np.outer(sizes, gaps)) / len(errors)
    covariance = residuals.T @ residuals * len(sizes) / max(len(sizes) - 1, 1)
    # A bin of a few rows that happen to agree shows no spread, but has at least that of its probabilities.
    min_variance = (
        np.bincount(bins, np.array(probabilities) * (1 - np.array(probabilities)), _BINS) / len(errors) ** 2
    )
    covariance += np.diag(np.maximum(min_variance - covariance.diagonal(), 0))
    noise = np.random.default_rng(0).multivariate_normal(np.zeros(_BINS), covariance, _SIMULATIONS)
    value, noise_bound = float(np.abs(gaps).sum()), float(np.quantile(np.abs(noise).sum(axis=1), 0.975))
    return Estimate(value, max(0.0, min(value - noise_bound, plain.low or 0.0)), plain.high, plain.n)


def _rate(families: Sequence[str], hits: Sequence[bool]) -> Estimate:
    return pooled_ratio((family, float(hit), 1.0) for family, hit in zip(families, hits, strict=True))


def _majority_rate(families: Sequence[str], labels: Sequence[Hashable]) -> Estimate:
    commonest = [label for label, _ in Counter(labels).most_common(1)]
    return _rate(families, [label in commonest for label in labels])
