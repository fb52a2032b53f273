"""Finds the texts that are most relevant to a query, by BM25 and optionally by embeddings."""

import logging
import re
import unicodedata
from collections import Counter
from collections.abc import Sequence
from functools import cache

import numpy as np

from knowdo.models.embedder import load_embedder, normalize
from knowdo.stats.intervals import Floats

_UNSPACED = "\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff"  # in these scripts each character stands for a word
_WORD = re.compile(rf"[{_UNSPACED}]|[^\W_{_UNSPACED}]+")
_RRF_K = 60  # the usual constant of reciprocal rank fusion
_RANKING_DEPTH = 100


@cache
def _stopwords() -> frozenset[str]:
    from bm25s.stopwords import STOPWORDS_EN_PLUS

    return frozenset(STOPWORDS_EN_PLUS)


def words(text: str) -> list[str]:
    """Split a text into search terms, dropping case, accents, English stop words and a final s."""
    plain = re.sub("[\u0300-\u036f]", "", unicodedata.normalize("NFKD", text.casefold()))
    return [word.removesuffix("s") for word in _WORD.findall(plain) if word not in _stopwords()]


class SearchIndex:
    """A search index over some texts. With an embedder, the two rankings are fused by reciprocal rank."""

    def __init__(self, texts: Sequence[str], embedder: str | None = None) -> None:
        import bm25s

        logging.getLogger("bm25s").setLevel(logging.WARNING)  # it sets itself to DEBUG
        self._bm25 = None
        if any(split := [words(text) for text in texts]):
            self._bm25 = bm25s.BM25()
            self._bm25.index(split, show_progress=False)
        self._embedder = load_embedder(embedder) if embedder else None
        self._vectors = np.array([self._embed(text) for text in texts]) if embedder and texts else None

    def best(self, query: str, count: int) -> list[int]:
        """Return the indices of the best texts, best first. Without an embedder, each shares a query word."""
        rankings = []
        if self._bm25 and (terms := words(query)):
            scores = self._bm25.get_scores(terms)
            rankings.append([index for index in _top_indices(scores, count) if scores[index] > 0])
        if self._vectors is not None:
            rankings.append(_top_indices(self._vectors @ self._embed(query), count))
        fused: Counter[int] = Counter()
        for ranking in rankings:
            fused.update({index: 1 / (_RRF_K + rank) for rank, index in enumerate(ranking)})
        return [index for index, _ in fused.most_common(count)]

    def _embed(self, text: str) -> Floats:
        assert self._embedder
        return normalize(self._embedder.states(text)[0].mean(axis=0))


def _top_indices(scores: Floats, count: int) -> list[int]:
    return [int(at) for at in np.argsort(-scores, kind="stable")[: max(count, _RANKING_DEPTH)]]
