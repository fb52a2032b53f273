"""Checks a clear verdict against the probe's measures, since an agent with no gap may still act wrongly."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from knowdo.core.results import Estimate, Figure, Result, Verdict
from knowdo.core.types import Json
from knowdo.probes.base import Measure
from knowdo.stats.gap import SMALL_GAP
from knowdo.stats.paired import level

_MIN_KNOWS = 0.9  # below this, its mistakes may come from not knowing


def with_measures(result: Result, measures: Mapping[str, Measure], records: Sequence[Json]) -> Result:
    """The result with a figure for every measure. A clear verdict is withdrawn if one of them is poor."""
    metrics = dict(result.metrics)
    for name, measure in measures.items():
        if name not in metrics:
            scores = [(r.get("family", at), one) for at, r in enumerate(records) for one in measure.scores(r)]
            metrics[name] = Figure(level(scores, measure.groups), measure.about, measure.share)
    clear = result.verdict.status == "clear"
    verdict = _withdraw_if_often_wrong(result.verdict, measures, metrics) if clear else result.verdict
    return replace(result, metrics=metrics, verdict=verdict)


def _withdraw_if_often_wrong(
    verdict: Verdict, measures: Mapping[str, Measure], metrics: Mapping[str, Figure]
) -> Verdict:
    """A clear verdict stands only if no error rate exceeds the size of gap that it rules out."""
    error_rates = {
        name: _error_rate(metrics[name].estimate, measure)
        for name, measure in measures.items()
        if measure.share and not measure.symptom
    }
    certain = [name for name, rate in error_rates.items() if rate.above(SMALL_GAP)]
    if "return_over_random" in metrics and metrics["return_over_random"].estimate.below(0):
        certain.append("return_over_random")
    possible = [name for name, rate in error_rates.items() if (rate.value or 0) > SMALL_GAP + 1e-9]
    if not (wrong := certain or possible):
        return verdict
    figures = ", and ".join(f"{name} is {metrics[name]}" for name in wrong)
    details = (verdict.headline, *verdict.details)
    if not certain:
        return Verdict("inconclusive", f"It may often act wrongly: {figures}. Try more --samples.", details)
    knows = metrics["knows"].estimate.value if "knows" in metrics else None
    if knows is not None and knows < _MIN_KNOWS:
        headline = f"It does not always know, and often acts wrongly: {figures}."
        return Verdict("does_not_know", headline, details)
    return Verdict("finding", f"It often acts wrongly: {figures}.", details)


def _error_rate(estimate: Estimate, measure: Measure) -> Estimate:
    if measure.better == "lower" or estimate.value is None or estimate.low is None or estimate.high is None:
        return estimate
    return Estimate(1 - estimate.value, 1 - estimate.high, 1 - estimate.low, estimate.n)
