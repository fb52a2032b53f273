"""The one question that is put to a network, and the plain way to answer it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch

from knowdo.models.local.chat import Tokens


@dataclass(frozen=True, eq=False)
class Query:
    """What comes next after `prefix + path`, for each path?

    Paths are sorted, and every start of a path is itself a path, so the first is empty.
    """

    prefix: Tokens
    paths: tuple[Tokens, ...] = ((),)
    continued: bool = False
    """The next query is likely to be this one with one more token."""


class Backend(Protocol):
    def run(self, queries: Sequence[Query]) -> dict[Query, torch.Tensor]:
        """Log-probabilities of shape (paths, vocabulary) for at least one of the queries."""


class PlainBackend:
    """One sequence at a time through the model's own forward pass: slow, and right for any model.

    A cache is only ever extended, never cropped or shared, so recurrent states are safe in it.
    """

    def __init__(self, network: Any) -> None:
        self._network = network
        self._caches: dict[Tokens, Any] = {}

    @torch.inference_mode()
    def run(self, queries: Sequence[Query]) -> dict[Query, torch.Tensor]:
        before, self._caches = self._caches, {}
        return {q: self._extend(q, before) if q.continued else self._branches(q) for q in queries}

    def _extend(self, query: Query, caches: dict[Tokens, Any]) -> torch.Tensor:
        cache = caches.pop(query.prefix[:-1], None)
        if cache is None:
            logprobs, cache = self._forward(query.prefix, 1, use_cache=True)
        else:
            logprobs, cache = self._forward(query.prefix[-1:], 1, use_cache=True, cache=cache)
        self._caches[query.prefix] = cache
        return logprobs

    def _branches(self, query: Query) -> torch.Tensor:
        rows: dict[Tokens, torch.Tensor] = {}
        for path in sorted(query.paths, key=len, reverse=True):
            if path not in rows:
                logprobs, _ = self._forward(query.prefix + path, len(path) + 1, use_cache=False)
                rows.update({path[:length]: row for length, row in enumerate(logprobs)})
        return torch.stack([rows[path] for path in query.paths])

    def _forward(self, tokens: Tokens, last: int, **options: Any) -> tuple[torch.Tensor, Any]:
        ids = torch.tensor([tokens], device=self._network.device)
        output = self._network(input_ids=ids, logits_to_keep=last, **options)
        return output.logits[0, -last:].float().log_softmax(-1).cpu(), output.get("cache")
