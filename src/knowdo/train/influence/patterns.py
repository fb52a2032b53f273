"""Whether an answer rests on a few documents, or on many shared ones (Ruis et al., arXiv 2411.12580)."""

from dataclasses import dataclass
from statistics import fmean
from typing import Literal

import numpy as np

from knowdo.core.results import Figure, round_noise
from knowdo.core.types import Json
from knowdo.stats.intervals import SIGNED, Floats, mean, proportion
from knowdo.train.influence.store import FORMAT, ScoreStore

Pattern = Literal["few", "shared", "diffuse"]
TOP, SHARED_CORRELATION = 10, 0.5
_CHUNK = 5000


@dataclass(frozen=True)
class QueryInfluence:
    """The documents behind one query's answer, and the pattern that they form."""

    query: Json
    spread: float | None
    """The effective number of documents behind it; None if none raises its answer."""
    shared: float | None
    """The mean correlation of its scores with those of the other queries in its group."""
    apart: float | None
    """The same, with the queries of other groups."""
    pattern: Pattern
    top: list[tuple[int, str, str, float]]
    """The number, name, text and score of its most influential documents."""
    matched: list[tuple[int, str, str, float]]
    """The same for the documents that match its words best, by BM25."""

    def summary(self) -> Json:
        """Return the query's entry in `summary.json`."""

        def listed(rows: list[tuple[int, str, str, float]]) -> list[Json]:
            return [
                {"document": at, "name": name, "score": round_noise(score)} for at, name, _, score in rows
            ]

        return {
            **self.query,
            "spread": round_noise(self.spread),
            "shared": round_noise(self.shared),
            "apart": round_noise(self.apart),
            "pattern": self.pattern,
            "top": listed(self.top),
            "bm25": listed(self.matched),
        }


@dataclass(frozen=True)
class InfluenceResults:
    """The results for all queries, over the documents that have been `scored` so far."""

    plan: Json
    scored: int
    queries: list[QueryInfluence]
    notes: tuple[str, ...]

    @property
    def groups(self) -> dict[str, list[QueryInfluence]]:
        """The queries of each group."""
        names = dict.fromkeys(one.query["group"] for one in self.queries)
        return {name: [one for one in self.queries if one.query["group"] == name] for name in names}

    def figures(self, queries: list[QueryInfluence]) -> dict[str, Figure]:
        """Return the metrics of a group of queries."""

        def level(values: list[float | None], bounds: tuple[float, float]) -> Figure:
            return Figure(mean([value for value in values if value is not None], bounds), share=False)

        def share(pattern: Pattern) -> Figure:
            return Figure(proportion(sum(query.pattern == pattern for query in queries), len(queries)))

        return {
            "few": share("few"),
            "many_shared": share("shared"),
            "spread": level([query.spread for query in queries], (1, max(self.scored, 1))),
            "shared": level([query.shared for query in queries], SIGNED),
            "apart": level([query.apart for query in queries], SIGNED),
        }

    def summary(self) -> Json:
        """Return the contents of `summary.json`."""
        return {
            "format": FORMAT,
            **{name: self.plan[name] for name in ("model", "seed", "settings", "documents")},
            "complete": self.scored == self.plan["documents"],
            "groups": {
                name: {metric: one.summary() for metric, one in self.figures(own).items()}
                for name, own in self.groups.items()
            },
            "queries": [one.summary() for one in self.queries],
            "notes": list(self.notes),
        }


def max_narrow_spread(documents: int) -> float:
    """Return the greatest spread that counts as a few documents. Pure noise spreads over a sixth of them."""
    return min(max(5, documents / 1000), max(1, documents / 20))


def classify_queries(store: ScoreStore) -> InfluenceResults:
    """Classify each query by its stored scores."""
    plan, count = store.get("plan"), store.done
    queries = plan["queries"]
    spreads, correlations = _moments(store, len(queries), count)
    traced = []
    for index, query in enumerate(queries):
        others = [
            (one["group"] == query["group"], correlations[index, i])
            for i, one in enumerate(queries)
            if i != index
        ]
        shared, apart = (
            fmean(values)
            if (values := [r for alike, r in others if alike == same and np.isfinite(r)])
            else None
            for same in (True, False)
        )
        spread = float(spreads[index]) if np.isfinite(spreads[index]) else None
        narrow = spread is not None and spread <= max_narrow_spread(count)
        pattern: Pattern = (
            "few" if narrow else "shared" if spread and (shared or 0) >= SHARED_CORRELATION else "diffuse"
        )
        matched = [row for row in store.top_documents(index, TOP, by_bm25=True) if row[3] > 0]
        traced.append(
            QueryInfluence(query, spread, shared, apart, pattern, store.top_documents(index, TOP), matched)
        )
    return InfluenceResults(plan, count, traced, tuple(store.get("notes") or ()))


def _moments(store: ScoreStore, queries: int, count: int) -> tuple[Floats, Floats]:
    """Each query's participation ratio over its positive scores, and the correlations between queries."""
    sums, products, powers = np.zeros(queries), np.zeros((queries, queries)), np.zeros((2, queries))
    for start in range(0, count, _CHUNK):
        scores = np.array([store.influences(query, start, start + _CHUNK) for query in range(queries)])
        sums += scores.sum(1)
        products += scores @ scores.T
        powers += [(np.maximum(scores, 0) ** power).sum(1) for power in (2, 4)]
    with np.errstate(divide="ignore", invalid="ignore"):
        covariances = products - np.outer(sums, sums) / count
        scales = np.sqrt(np.diag(covariances))
        return powers[0] ** 2 / powers[1], np.clip(covariances / np.outer(scales, scales), -1, 1)
