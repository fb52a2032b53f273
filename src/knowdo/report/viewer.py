"""The data of a report's viewer: a list of entries that can be filtered, each of which opens a transcript.

The page holds the list and each transcript compressed, and the script in `static` unpacks them on demand.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from urllib.parse import urlencode

from knowdo.scans.transcripts import pack


@dataclass(frozen=True)
class Entry:
    """A finding, a failed episode or a replayed case. Its texts must have been masked."""

    id: str
    """It names the entry in links and marks, so it stays the same when the report is written again."""
    title: str
    detail: str
    groups: Sequence[str]
    """The keys of the groups by which it can be filtered."""
    place: str
    episode: int | None = None
    """The key of its transcript. Links and the page count episodes and messages from 1, and these from 0."""
    name: str = ""
    task: str = ""
    outcome: str = ""
    is_bad: bool = False
    """The outcome is shown as a failure."""
    tool: str = ""
    thread: str = ""
    message: int | None = None
    call: int | None = None
    rule: str = ""
    rule_text: str = ""
    facts: Sequence[tuple[str, str]] = ()
    quote: str = ""
    can_mark: bool = False


@dataclass(frozen=True)
class Viewer:
    """Everything that the viewer shows."""

    title: str
    """What the entries are, such as "Findings"."""
    entries: Sequence[Entry]
    groups: Mapping[str, str]
    """The label of each group, by its key."""
    group_title: str
    transcripts: Mapping[int, bytes]
    left_out: Sequence[str] = ()
    """Sentences that say what the page does not hold."""
    why_no_transcript: str = ""

    @property
    def index(self) -> bytes:
        """The entries and groups, compressed. An entry's fields that are blank are left out."""
        entries = [
            {name: value for name, value in vars(entry).items() if value not in (None, "", ())}
            for entry in self.entries
        ]
        groups = list(self.groups.items())
        return pack({"entries": entries, "groups": groups, "why_no_transcript": self.why_no_transcript}).data


def link(**filters: str) -> str:
    """The fragment that opens the list with these filters."""
    return "#" + urlencode(filters or {"view": "list"})
