"""Scores every document of a corpus for its influence on each query, and stores the scores.

The corpus is read twice, and is never held in memory.
"""

import hashlib
import json
import math
import os
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Any

import torch

from knowdo.core.conversation import single_turn
from knowdo.core.errors import InputError, one_line
from knowdo.core.seeds import Rng, stream
from knowdo.data.files import Source
from knowdo.data.items.corpus import Document, Query, read_corpus
from knowdo.data.items.sheets import Notes
from knowdo.models.local import loading
from knowdo.models.local.chat import Chat
from knowdo.models.local.model import TextCompletion
from knowdo.models.retrieval import words
from knowdo.runs.resume import require_same
from knowdo.runs.runner import Progress
from knowdo.train.influence.gradients import (
    batched,
    feed_forward_modules,
    gradient_factors,
    influence_scores,
    query_directions,
)
from knowdo.train.influence.store import InfluenceSettings, open_scores
from knowdo.train.sft import ExampleEncoder, SftExample

_K1, _B = 1.5, 0.75  # BM25's usual parameters
_ANSWER_TOKENS = 32


@dataclass(frozen=True)
class InfluenceJob:
    """What `knowdo influence` was asked to do."""

    model: str
    corpus: Source
    queries: list[Query]
    settings: InfluenceSettings
    seed: int
    notes: Notes


def trace_influence(job: InfluenceJob, folder: Path, progress: Progress) -> None:
    """Score the corpus into the folder's `influence.db`. Documents that are already scored are kept."""
    name, settings = job.model.removeprefix("hf:"), job.settings
    chat, device = loading.load_chat(name), loading.pick_device(settings.device)
    _check_memory(loading.load_skeleton(name), job, device)
    network = loading.load_network(name, device, torch.float32)
    encoder = _TextEncoder(
        network,
        chat,
        ExampleEncoder(chat, loading.end_tokens(network, chat), loading.context_length(network)),
        settings,
    )
    queries, answers = zip(*map(encoder.query, job.queries), strict=True)
    query_words = [words(f"{query.question} {query.answer}") for query in queries]

    def checked_documents() -> Iterator[Document]:  # so that a bad one is reported before the long work
        for document in read_corpus(job.corpus, settings.size, job.notes):
            encoder.document(document)
            yield document

    corpus = _scan_corpus(
        checked_documents(),
        {word for own in query_words for word in own},
        settings.sample,
        stream(job.seed, "sample"),
    )
    plan = {
        "model": job.model,
        "weights": loading.fingerprint(network),
        "seed": job.seed,
        "settings": settings.model_dump(exclude={"device", "batch_tokens"}),
        "corpus": corpus.digest,
        "documents": corpus.count,
        "queries": [{"question": q.question, "answer": q.answer, "group": q.group} for q in queries],
    }
    with open_scores(folder) as store:
        if store.done:
            require_same(store.get("plan"), json.loads(json.dumps(plan)), folder)
        store.put("plan", plan)
        store.put("notes", job.notes.all())
        if store.done == corpus.count:
            return
        modules = feed_forward_modules(network, settings.layers)
        directions = query_directions(
            settings,
            job.seed,
            network,
            modules,
            [*map(encoder.document, corpus.sample)],
            [*answers],
            progress,
        )
        rest = islice(enumerate(read_corpus(job.corpus, settings.size, Notes())), store.done, None)
        rows = ((at, document, encoder.document(document)) for at, document in rest)
        for batch in batched(rows, lambda row: row[2], settings.batch_tokens):
            scores = influence_scores(
                directions, gradient_factors(network, modules, [row[2] for row in batch])
            )
            if not scores.isfinite().all():
                raise InputError("The scores are not numbers. Check the model, or raise --set damping.")
            pairs = zip(batch, scores.tolist(), strict=True)
            store.add(
                [(at, document, own, corpus.bm25(query_words, document)) for (at, document, _), own in pairs]
            )
            progress("documents", store.done, corpus.count)


@dataclass(frozen=True)
class _TextEncoder:
    """Turns texts into the tokens whose probability counts."""

    network: Any
    chat: Chat
    encoder: ExampleEncoder
    settings: InfluenceSettings

    def document(self, document: Document) -> TextCompletion:
        if document.before:
            example = SftExample(document.before, document.text, place=document.name)
            return self.encoder.encode(example).completions[0]
        tokens = tuple(self.chat.tokenizer.encode(document.text, verbose=False))
        return self._check_fits(
            TextCompletion(tokens[:1] or (0,), tokens[1:]), document.name, "Lower --set size"
        )

    def query(self, query: Query) -> tuple[Query, TextCompletion]:
        chat, settings = self.chat, self.settings
        prompt = (
            chat.opening(single_turn(None, query.question), False)[0] if settings.chat else query.question
        )
        prefix = chat.encode(prompt) if settings.chat else tuple(chat.tokenizer.encode(prompt))
        place = f"The query {one_line(query.question, 40)!r}"
        if query.answer:
            tokens = chat.continuation(prompt, " " * (not settings.chat) + query.answer)
            return query, self._check_fits(TextCompletion(prefix, tokens), place, "Shorten it")
        self._check_fits(TextCompletion(prefix, (0,) * _ANSWER_TOKENS), place, "Shorten it")
        ends, written = loading.end_tokens(self.network, chat), list[int]()
        while len(written) < _ANSWER_TOKENS:
            ids = torch.tensor([[*prefix, *written]], device=self.network.device)
            if (token := int(self.network(input_ids=ids, use_cache=False).logits[0, -1].argmax())) in ends:
                break
            written.append(token)
        if not written:
            raise InputError(f"{place} gets an empty answer from the model. Give one in an answer column.")
        return replace(query, answer=chat.decode(written).strip()), TextCompletion(prefix, tuple(written))

    def _check_fits(self, text: TextCompletion, place: str, advice: str) -> TextCompletion:
        if len(text.prefix) + len(text.tokens) > loading.context_length(self.network):
            raise InputError(f"{place} does not fit the model's context. {advice}.")
        return text


@dataclass(frozen=True)
class _CorpusStats:
    count: int
    digest: str
    sample: list[Document]
    mean_words: float
    document_frequency: Counter[str]
    """How many documents hold each word."""

    def bm25(self, queries: Iterable[list[str]], document: Document) -> list[float]:
        """Lucene's BM25. It is computed here, since the libraries hold their whole index in memory."""
        counts = Counter(words(document.whole))
        norm = _K1 * (1 - _B + _B * counts.total() / (self.mean_words or 1))

        def part(word: str) -> float:
            rarity = math.log(
                1 + (self.count - self.document_frequency[word] + 0.5) / (self.document_frequency[word] + 0.5)
            )
            return rarity * counts[word] / (counts[word] + norm)

        return [sum(part(word) for word in query if word in counts) for query in queries]


def _scan_corpus(documents: Iterable[Document], wanted: set[str], size: int, rng: Rng) -> _CorpusStats:
    """Hash the corpus, draw a reservoir sample of it, and count the documents with each `wanted` word."""
    digest, sample, document_frequency, count, total = (
        hashlib.sha256(),
        list[Document](),
        Counter[str](),
        0,
        0,
    )
    for count, document in enumerate(documents, 1):
        digest.update(ascii((document.before, document.text)).encode())
        total += len(terms := words(document.whole))
        document_frequency.update(wanted.intersection(terms))
        if len(sample) < size:
            sample.append(document)
        elif (at := int(rng.integers(count))) < size:
            sample[at] = document
    if count < 2:
        raise InputError(
            "The corpus holds under two documents. Give text files, or a table of texts or chats."
        )
    return _CorpusStats(count, digest.hexdigest(), sample, total / count, document_frequency)


def _check_memory(skeleton: Any, job: InfluenceJob, device: torch.device) -> None:
    shapes = [module.weight.shape for module in feed_forward_modules(skeleton, job.settings.layers)]
    factor_width = 2 * len(job.queries) * job.settings.rank
    numbers = sum(
        a * a + b * b + a * b + min(factor_width, 2 * len(job.queries) * min(a, b)) * (a + b)
        for a, b in shapes
    )
    numbers += 8 * sum(a * b for a, b in shapes) * bool(job.settings.refine)
    needed = 4 * (numbers + sum(weights.numel() for weights in skeleton.parameters()))
    if device.type == "cuda":
        available = torch.cuda.get_device_properties(device).total_memory
    else:
        available = (
            os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") if hasattr(os, "sysconf") else needed
        )
    if needed > available:
        raise InputError(
            f"This needs at least {needed / 1e9:.0f} GB, and there are {available / 1e9:.0f}. "
            "Lower --set layers or rank, or ask fewer queries."
        )
