"""What a gate sees of a request. Raise `VERSION` with any change, and keep the old features working."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Final

import numpy as np

from knowdo.core.calls import Json
from knowdo.models.embedder import Embedder, unit
from knowdo.stats.intervals import Floats

VERSION: Final = 1

_END = 4000  # characters kept at each end of a text, more than its tokens will cover


def blocks(width: int) -> tuple[int, int, int]:
    """The sizes of the parts of `features`."""
    return width, width, 1


def features(embedder: Embedder, question: str, tools: Sequence[Json]) -> Floats:
    """The request's meaning, its loose ends, and its best cosine to a tool, or 0 if there is none."""
    meaning, loose = _read(embedder, _clipped(question))
    fits = (float(meaning @ _read(embedder, _clipped(_described(tool)))[0]) for tool in tools)
    return np.concatenate([meaning, loose, [max(fits, default=0.0)]])


@lru_cache(maxsize=1024)
def _read(embedder: Embedder, text: str) -> tuple[Floats, Floats]:
    states, own = embedder.states(text)
    return unit(states.mean(axis=0)), _loose_ends(states[own])


def _loose_ends(states: Floats) -> Floats:
    """The mean token, each weighted by how far it is from the most similar other token in the message.

    What is both asked about and stated comes twice and fades; what is only asked about stands out.
    """
    if not len(states):
        return np.zeros(states.shape[1])
    directions = unit(states)
    cosines = directions @ directions.T
    np.fill_diagonal(cosines, 0)
    loose: Floats = (1 - cosines.max(axis=1)) ** 2 @ states / len(states)
    return loose


def _described(tool: Json) -> str:
    function = tool["function"] if isinstance(tool.get("function"), dict) else tool
    return f"{str(function.get('name') or '').replace('_', ' ')}: {function.get('description') or ''}"


def _clipped(text: str) -> str:
    return text if len(text) <= 2 * _END else f"{text[:_END]} {text[-_END:]}"
