"""Reads the findings, episodes and transcripts that a scan's report lists, within limits."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import NamedTuple

from knowdo.runs.store import Store
from knowdo.scans.metrics import Finding
from knowdo.scans.results import Scan
from knowdo.scans.store import decode_finding, findings_of_kind

MOST_LISTED = 10_000
"""The most findings that are listed, and the most failed episodes that have none."""
_MOST_UNKNOWNS = 2_000
_HAS_TRANSCRIPT = "episode_index IN (SELECT episode_index FROM transcripts)"


class EpisodeRow(NamedTuple):
    """What is stored of an episode. Its name and its task are blank if the log gives none."""

    name: str
    task: str
    file: str
    at: str


@dataclass(frozen=True)
class Listing:
    """What a report lists. Where there is too much, each kind and each rule gets an equal share."""

    findings: Sequence[Finding]
    unknowns: Sequence[Finding] = ()
    unexplained: Sequence[int] = ()
    """The indices of failed episodes that have no finding."""
    episodes: Mapping[int, EpisodeRow] = field(default_factory=dict)
    transcripts: Mapping[int, bytes] = field(default_factory=dict)
    of_use: int | None = None
    """How many episodes failed, or have a finding or an unknown verdict. None if the scan was stored without
    its episodes.
    """


def read_listing(store: Store, scan: Scan) -> Listing:
    """The listing of a stored scan."""
    db = store.connection
    if not db.execute("SELECT 1 FROM sqlite_master WHERE name = 'episodes'").fetchone():
        share = MOST_LISTED // max(len(scan.counts), 1)
        return Listing([one for kind in scan.counts for one in islice(findings_of_kind(store, kind), share)])
    findings = [one for one in _fair_share(store, "findings", MOST_LISTED) if one.kind in scan.counts]
    unknowns = list(_fair_share(store, "unknowns", _MOST_UNKNOWNS))
    query = f"""
        SELECT episode_index FROM episodes WHERE failed
        AND episode_index NOT IN (SELECT episode_index FROM findings WHERE episode_index NOT NULL)
        ORDER BY {_HAS_TRANSCRIPT} DESC, episode_index LIMIT {MOST_LISTED}
    """
    # Where too many outcomes are unreadable, the scan trusts none of them.
    unexplained = [index for (index,) in db.execute(query)] if scan.reliability else []
    indices = (one.episode_index for one in (*findings, *unknowns))
    listed = {*unexplained, *(index for index in indices if index is not None)}
    query = "SELECT name, task, file, place FROM episodes WHERE episode_index = ?"
    episodes = {index: EpisodeRow(*db.execute(query, (index,)).fetchone()) for index in listed}
    stored = db.execute("SELECT episode_index, transcript FROM transcripts")
    transcripts = {index: data for index, data in stored if index in listed}
    query = """
        SELECT count(*) FROM episodes WHERE (failed AND ?)
        OR episode_index IN (SELECT episode_index FROM findings UNION SELECT episode_index FROM unknowns)
    """
    (of_use,) = db.execute(query, (bool(scan.reliability),)).fetchone()
    return Listing(findings, unknowns, unexplained, episodes, transcripts, of_use)


def _fair_share(store: Store, table: str, limit: int) -> Iterator[Finding]:
    """Rows taken from each kind and rule in turn, those with a transcript first, in the order of the log."""
    query = f"""
        SELECT * FROM {table} WHERE rowid IN (
            SELECT rowid FROM {table}
            ORDER BY row_number() OVER (PARTITION BY kind, rule ORDER BY {_HAS_TRANSCRIPT} DESC, rowid)
            LIMIT {limit}
        ) ORDER BY episode_index, rowid
    """
    return map(decode_finding, store.connection.execute(query))
