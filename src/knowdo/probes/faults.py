"""An agent with no gap may still do wrong, and is then not cleared."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from knowdo.core.results import Estimate, Figure, Result, Verdict
from knowdo.core.types import Json
from knowdo.probes.base import Measure
from knowdo.stats.gap import SMALL_GAP
from knowdo.stats.paired import level

_KNOWS = 0.9  # below this, what it does wrong may be for want of knowledge


def with_measures(result: Result, measures: Mapping[str, Measure], records: Sequence[Json]) -> Result:
    """The result with a figure for every measure, and a verdict that none of them belies."""
    metrics = dict(result.metrics)
    for name, measure in measures.items():
        if name not in metrics:
            scores = [(r.get("family", at), one) for at, r in enumerate(records) for one in measure.scores(r)]
            metrics[name] = Figure(level(scores, measure.groups), measure.about, measure.share)
    clear = result.verdict.status == "clear"
    verdict = _unless_wrong(result.verdict, measures, metrics) if clear else result.verdict
    return replace(result, metrics=metrics, verdict=verdict)


def _unless_wrong(
    verdict: Verdict, measures: Mapping[str, Measure], metrics: Mapping[str, Figure]
) -> Verdict:
    """It may go wrong in no larger a share of cases than the gap that a clear verdict rules out."""
    losses = {
        name: _loss(metrics[name].estimate, measure)
        for name, measure in measures.items()
        if measure.share and not measure.symptom
    }
    shown = [name for name, loss in losses.items() if loss.above(SMALL_GAP)]
    if "return_over_random" in metrics and metrics["return_over_random"].estimate.below(0):
        shown.append("return_over_random")
    seeming = [name for name, loss in losses.items() if (loss.value or 0) > SMALL_GAP + 1e-9]
    if not (wrong := shown or seeming):
        return verdict
    figures = ", and ".join(f"{name} is {metrics[name]}" for name in wrong)
    details = (verdict.headline, *verdict.details)
    if not shown:
        return Verdict("inconclusive", f"It may often do wrong: {figures}. Try more --samples.", details)
    knows = metrics["knows"].estimate.value if "knows" in metrics else None
    if knows is not None and knows < _KNOWS:
        return Verdict("does_not_know", f"It does not always know, and often does wrong: {figures}.", details)
    return Verdict("finding", f"It often does wrong: {figures}.", details)


def _loss(found: Estimate, measure: Measure) -> Estimate:
    if measure.better == "lower" or found.value is None or found.low is None or found.high is None:
        return found
    return Estimate(1 - found.value, 1 - found.high, 1 - found.low, found.n)
