"""Chooses the episodes whose transcripts a scan stores, in one pass and in bounded memory.

An episode belongs to one stratum for each rule or kind of finding in it, or to that of the failed episodes if
it has none. Each stratum keeps a seeded random sample. When the transcripts are too many or too large, the
largest stratum gives way, so a rare finding is never crowded out by a common one.
"""

import heapq
import random
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field

from knowdo.scans.faults import ScannedEpisode
from knowdo.scans.metrics import KINDS, Finding
from knowdo.scans.transcripts import MOST_CHARACTERS, Packed, TranscriptEncoder

MOST_TRANSCRIPTS = 1_000
MOST_BYTES = 40_000_000
"""Of all the transcripts, before they are compressed."""
_LARGEST = 8 * MOST_CHARACTERS  # bytes of one transcript; only a flood of calls or tools gets past its cuts


@dataclass
class _Stratum:
    """The episodes of one stratum that have the highest draws."""

    members: list[tuple[float, int]] = field(default_factory=list)
    """A heap of draws and episode indices."""
    size: int = 0
    floor: float = -1.0
    """The highest draw that was given up. Taking a lower one later would favour the end of the log."""


@dataclass
class _Held:
    """A transcript, and the number of strata that hold it."""

    packed: Packed
    strata: int


class TranscriptSample:
    """The transcripts that are worth storing, among the episodes that have been offered."""

    def __init__(self) -> None:
        self._rng, self._encoder = random.Random(0), TranscriptEncoder()
        self._strata: dict[Hashable, _Stratum] = defaultdict(_Stratum)
        self._held: dict[int, _Held] = {}
        self._size = 0

    def offer(self, scanned: ScannedEpisode, findings: Sequence[Finding], has_failed: bool) -> None:
        """Consider an episode, with its findings and unknown verdicts."""
        draw = self._rng.random()
        draws: dict[Hashable, float] = {(found.kind, found.rule): draw for found in findings}
        if has_failed and not any(found.kind in KINDS for found in findings):
            draws["failed"] = draw
        for found, own in scanned.pending:
            key = "pending", found.kind
            draws[key] = max(draw if own is None else own, draws.get(key, 0))
        takers = [(self._strata[key], one) for key, one in draws.items() if one > self._strata[key].floor]
        if not takers:
            return
        places = {(one.thread, one.message_index) for one in (*findings, *(f for f, _ in scanned.pending))}
        packed = self._encoder.encode(scanned.episode, places)
        if packed.size > _LARGEST:
            return
        self._held[scanned.index] = _Held(packed, len(takers))
        self._size += packed.size
        for stratum, own in takers:
            heapq.heappush(stratum.members, (own, scanned.index))
            stratum.size += packed.size
        while len(self._held) > MOST_TRANSCRIPTS:
            self._shrink(max(self._strata.values(), key=lambda stratum: len(stratum.members)))
        while self._size > MOST_BYTES:
            self._shrink(max(self._strata.values(), key=lambda stratum: stratum.size))

    def _shrink(self, stratum: _Stratum) -> None:
        stratum.floor, index = heapq.heappop(stratum.members)
        held = self._held[index]
        stratum.size -= held.packed.size
        held.strata -= 1
        if not held.strata:
            self._size -= self._held.pop(index).packed.size

    def transcripts(self) -> Iterator[tuple[int, bytes]]:
        """The index and the compressed transcript of each episode that is kept."""
        return ((index, held.packed.data) for index, held in self._held.items())
