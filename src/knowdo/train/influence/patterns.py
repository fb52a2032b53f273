"""Whether a query leans on a few documents, or on many that it shares (Ruis et al., arXiv 2411.12580)."""

from dataclasses import dataclass
from statistics import fmean
from typing import Literal

import numpy as np

from knowdo.core.results import Estimate, Figure, tidy
from knowdo.core.types import Json
from knowdo.stats.intervals import SIGNED, Floats, mean, proportion
from knowdo.train.influence.store import FORMAT, Scores

Pattern = Literal["few", "shared", "diffuse"]
TOP, SHARED = 10, 0.5
_CHUNK = 5000


@dataclass(frozen=True)
class Traced:
    query: Json
    spread: float | None
    """The effective number of documents behind it; None if none raises its answer."""
    shared: float | None
    apart: float | None
    """The mean correlation of its scores with those of its own group's other queries, and of the rest."""
    pattern: Pattern
    top: list[tuple[int, str, str, float]]
    matched: list[tuple[int, str, str, float]]
    """The top by BM25."""

    def summary(self) -> Json:
        def listed(rows: list[tuple[int, str, str, float]]) -> list[Json]:
            return [{"document": at, "name": name, "score": tidy(score)} for at, name, _, score in rows]

        figures = {name: tidy(getattr(self, name)) for name in ("spread", "shared", "apart")}
        return {
            **self.query,
            **figures,
            "pattern": self.pattern,
            "top": listed(self.top),
            "bm25": listed(self.matched),
        }


@dataclass(frozen=True)
class Influence:
    plan: Json
    scored: int
    queries: list[Traced]
    notes: tuple[str, ...]

    @property
    def groups(self) -> dict[str, list[Traced]]:
        names = dict.fromkeys(one.query["group"] for one in self.queries)
        return {name: [one for one in self.queries if one.query["group"] == name] for name in names}

    def figures(self, own: list[Traced]) -> dict[str, Figure]:
        def level(name: str, bounds: tuple[float, float]) -> Estimate:
            return mean([value for one in own if (value := getattr(one, name)) is not None], bounds)

        def share(pattern: Pattern) -> Figure:
            return Figure(proportion(sum(one.pattern == pattern for one in own), len(own)))

        return {
            "few": share("few"),
            "many_shared": share("shared"),
            "spread": Figure(level("spread", (1, max(self.scored, 1))), share=False),
            **{name: Figure(level(name, SIGNED), share=False) for name in ("shared", "apart")},
        }

    def summary(self) -> Json:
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


def few(documents: int) -> float:
    """The greatest spread that counts as a few documents. Mere noise has a sixth of the corpus."""
    return min(max(5, documents / 1000), max(1, documents / 20))


def patterns(store: Scores) -> Influence:
    plan, count = store.get("plan"), store.done
    queries = plan["queries"]
    spreads, correlations = _moments(store, len(queries), count)
    traced = []
    for at, query in enumerate(queries):
        others = [
            (one["group"] == query["group"], correlations[at, i]) for i, one in enumerate(queries) if i != at
        ]
        shared, apart = (
            fmean(own) if (own := [r for alike, r in others if alike == same and np.isfinite(r)]) else None
            for same in (True, False)
        )
        spread = float(spreads[at]) if np.isfinite(spreads[at]) else None
        narrow = spread is not None and spread <= few(count)
        pattern: Pattern = "few" if narrow else "shared" if spread and (shared or 0) >= SHARED else "diffuse"
        matched = [row for row in store.best(at, TOP, by_words=True) if row[3] > 0]
        traced.append(Traced(query, spread, shared, apart, pattern, store.best(at, TOP), matched))
    return Influence(plan, count, traced, tuple(store.get("notes") or ()))


def _moments(store: Scores, queries: int, count: int) -> tuple[Floats, Floats]:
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
