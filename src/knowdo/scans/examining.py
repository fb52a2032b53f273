"""The part of a scan that needs only one episode at a time, and so can be spread over a cluster."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby

from knowdo.files.tables.rows import Table
from knowdo.runs.cluster.connection import mapped
from knowdo.scans.records import Episode
from knowdo.scans.said.checks import Checked, checks
from knowdo.scans.waste import Waste, waste

_TURNS = 2000  # in one task

Faults = tuple[Sequence[Checked], Sequence[Waste]]


@dataclass(frozen=True, slots=True)
class Examined:
    episode: Episode
    checked: Sequence[Checked]
    wasted: Sequence[Waste]


def examined(logs: Iterable[Episode | Table], spread: bool) -> Iterator[Examined | Table]:
    """In the logs' order. Nothing is read beyond a table, whose rows are still to come from its file."""
    for is_table, items in groupby(logs, key=lambda item: isinstance(item, Table)):
        if is_table:
            yield from (item for item in items if isinstance(item, Table))
            continue
        episodes = (item for item in items if not isinstance(item, Table))
        if not spread:
            yield from (Examined(one, *_faults(one)) for one in episodes)
            continue
        for batch, faults in mapped(_all_faults, _batches(episodes)):
            yield from (Examined(one, *own) for one, own in zip(batch, faults, strict=True))


def _faults(episode: Episode) -> Faults:
    return checks(episode), () if episode.lone else list(waste(episode))


def _all_faults(batch: Sequence[Episode]) -> list[Faults]:
    return list(map(_faults, batch))


def _batches(episodes: Iterable[Episode]) -> Iterator[list[Episode]]:
    batch, turns = list[Episode](), 0
    for episode in episodes:
        batch.append(episode)
        if (turns := turns + len(episode.turns)) >= _TURNS:
            yield batch
            batch, turns = [], 0
    yield from [batch] if batch else []
