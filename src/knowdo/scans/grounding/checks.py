"""Runs every grounding check on an episode."""

from collections.abc import Sequence
from dataclasses import dataclass

from knowdo.scans.grounding.blind_writes import check_blind_writes, readable_records
from knowdo.scans.grounding.claims import check_claims, possible_actions
from knowdo.scans.grounding.confirmations import check_confirmations
from knowdo.scans.grounding.errors import check_failed_reads
from knowdo.scans.grounding.history import History
from knowdo.scans.grounding.identifiers import check_identifiers
from knowdo.scans.grounding.result import Check, Fact
from knowdo.scans.grounding.schemas import check_arguments
from knowdo.traces.episodes import Episode


@dataclass(frozen=True, slots=True)
class Grounding:
    """The checks of one episode, and what the episode shows about the agent's tools."""

    checks: Sequence[Check] = ()
    facts: frozenset[Fact] = frozenset()


def check_grounding(episode: Episode) -> Grounding:
    """Check an episode's calls and replies. A guard's log has no arguments or history, so it gets none."""
    if episode.lone:
        return Grounding()
    history = History(episode)
    readable = readable_records(history)
    checks = [
        *check_claims(history),
        *check_failed_reads(history),
        *check_identifiers(history),
        *check_blind_writes(history, readable),
        *check_confirmations(history),
        *check_arguments(history),
    ]
    return Grounding(checks, frozenset(readable | possible_actions(history)))
