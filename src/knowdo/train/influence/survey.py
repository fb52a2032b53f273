"""What one pass over the corpus tells without the model: its digest, a sample, and the counts for BM25."""

import hashlib
import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

from knowdo.core.errors import InputError
from knowdo.core.seeds import Rng
from knowdo.files.items.corpus import Document
from knowdo.models.retrieval import words

_K1, _B = 1.5, 0.75


@dataclass(frozen=True)
class Survey:
    count: int
    digest: str
    sample: list[Document]
    mean_words: float
    holding: Counter[str]
    """How many documents hold each word."""

    def bm25(self, queries: Iterable[list[str]], document: Document) -> list[float]:
        """Lucene's form. It is worked out here, since the libraries hold their whole index in memory."""
        counts = Counter(words(document.whole))
        norm = _K1 * (1 - _B + _B * counts.total() / (self.mean_words or 1))

        def part(word: str) -> float:
            rarity = math.log(1 + (self.count - self.holding[word] + 0.5) / (self.holding[word] + 0.5))
            return rarity * counts[word] / (counts[word] + norm)

        return [sum(part(word) for word in query if word in counts) for query in queries]


def survey(documents: Iterable[Document], wanted: set[str], size: int, rng: Rng) -> Survey:
    """Only the `wanted` words are counted."""
    digest, sample, holding, count, total = hashlib.sha256(), list[Document](), Counter[str](), 0, 0
    for count, document in enumerate(documents, 1):
        digest.update(ascii((document.before, document.text)).encode())
        total += len(own := words(document.whole))
        holding.update(wanted.intersection(own))
        if len(sample) < size:
            sample.append(document)
        elif (at := int(rng.integers(count))) < size:
            sample[at] = document
    if count < 2:
        raise InputError(
            "The corpus holds under two documents. Give text files, or a table of texts or chats."
        )
    return Survey(count, digest.hexdigest(), sample, total / count, holding)
