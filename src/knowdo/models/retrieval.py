"""Finding the texts that bear on a query: BM25, and optionally embeddings beside it."""

import logging
import re
import unicodedata
from collections import Counter
from collections.abc import Sequence
from functools import cache

import numpy as np

from knowdo.models.embedder import load_embedder, unit
from knowdo.stats.intervals import Floats

_UNSPACED = "\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff"  # in these scripts each character stands for a word
_WORD = re.compile(rf"[{_UNSPACED}]|[^\W_{_UNSPACED}]+")
_FUSION = 60  # the usual constant of reciprocal rank fusion
_DEPTH = 100


@cache
def _stopwords() -> frozenset[str]:
    from bm25s.stopwords import STOPWORDS_EN_PLUS

    return frozenset(STOPWORDS_EN_PLUS)


def words(text: str) -> list[str]:
    """Without case, accents, English stop words or a plural's s."""
    plain = re.sub("[\u0300-\u036f]", "", unicodedata.normalize("NFKD", text.casefold()))
    return [word.removesuffix("s") for word in _WORD.findall(plain) if word not in _stopwords()]


class Index:
    def __init__(self, texts: Sequence[str], embedder: str | None = None) -> None:
        import bm25s

        logging.getLogger("bm25s").setLevel(logging.WARNING)  # it sets itself to DEBUG
        self._bm25 = None
        if any(split := [words(text) for text in texts]):
            self._bm25 = bm25s.BM25()
            self._bm25.index(split, show_progress=False)
        self._embedder = load_embedder(embedder) if embedder else None
        self._vectors = np.array([self._embedded(text) for text in texts]) if embedder and texts else None

    def best(self, query: str, count: int) -> list[int]:
        """The places of the best texts, in order. Without an embedder, each shares a word with the query."""
        rankings = []
        if self._bm25 and (asked := words(query)):
            scores = self._bm25.get_scores(asked)
            rankings.append([at for at in _ranked(scores, count) if scores[at] > 0])
        if self._vectors is not None:
            rankings.append(_ranked(self._vectors @ self._embedded(query), count))
        fused: Counter[int] = Counter()
        for ranking in rankings:
            fused.update({at: 1 / (_FUSION + rank) for rank, at in enumerate(ranking)})
        return [at for at, _ in fused.most_common(count)]

    def _embedded(self, text: str) -> Floats:
        assert self._embedder
        return unit(self._embedder.states(text)[0].mean(axis=0))


def _ranked(scores: Floats, count: int) -> list[int]:
    return [int(at) for at in np.argsort(-scores, kind="stable")[: max(count, _DEPTH)]]
