"""What became of each record of a log: it is used, skipped as a known kind, or unread."""

from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from knowdo.core.types import Json
from knowdo.traces.episodes import Place
from knowdo.traces.values import Piece

COPY, WITHOUT_REPLY = "copy of another record", "record without a reply"

_MAX_KINDS, _MAX_KIND = 50, 60


class Skipped(NamedTuple):
    """What a format gives for a record of a known kind that holds nothing to scan."""

    kind: str
    """A noun for the user, such as "embedding request"."""


class BrokenCall(str):
    """The message for a broken record in whose text a call or a model's reply can be made out."""


@dataclass(slots=True)
class RecordCounts:
    """The records of one file: its lines, list items, spans or rows. A broken line counts as one."""

    file: str
    used: int = 0
    skipped: Counter[str] = field(default_factory=Counter)
    """By kind."""
    unread: int = 0
    unread_calls: int = 0
    """How many of the unread records look like a call or a model's reply."""
    first_unread_call: str = ""
    """The message about the first of those."""

    @property
    def records(self) -> int:
        """How many records the file has."""
        return self.used + self.skipped.total() + self.unread

    def add_skipped(self, kind: str) -> None:
        """Count a record of a known kind. A log names its own kinds, so their number is limited."""
        kind = kind[:_MAX_KIND]
        self.skipped[kind if kind in self.skipped or len(self.skipped) < _MAX_KINDS else "other"] += 1

    def add_unread(self, message: str, is_call: bool) -> None:
        """Count a record that could not be read."""
        self.unread += 1
        if is_call:
            self.unread_calls += 1
            self.first_unread_call = self.first_unread_call or str(message)


def records_json(files: Iterable[RecordCounts]) -> Json:
    """The sums over some files, as `summary.json` and a dry run give them."""
    used, skipped, unread, calls = 0, Counter[str](), 0, 0
    for file in files:
        used, unread, calls = used + file.used, unread + file.unread, calls + file.unread_calls
        skipped += file.skipped
    total, kinds = used + skipped.total() + unread, dict(skipped.most_common(_MAX_KINDS))
    if rest := skipped.total() - sum(kinds.values()):
        kinds["other"] = kinds.get("other", 0) + rest
    return {"total": total, "used": used, "skipped": kinds, "unread": unread, "unread_calls": calls}


class Ledger(dict[str, RecordCounts]):
    """The counts of each file, by its name.

    A span or a request counts as used when it is stored. Whether it is may only show when its episode is put
    together, and it is then moved.
    """

    def __init__(self, tell: Callable[[str], None]) -> None:
        self._tell = tell

    def __missing__(self, file: str) -> RecordCounts:
        self[file] = RecordCounts(file)
        return self[file]

    def skip(self, file: str, kind: str) -> None:
        """Move a record from used to skipped."""
        if self[file].used:
            self[file].used -= 1
            self[file].add_skipped(kind)

    def lose_call(self, place: Place, why: str) -> None:
        """Move a record that holds a call or a reply from used to unread, and report it."""
        counts, message = self[place.file], Piece(f"{place}: {why}.", 1)
        counts.used = max(0, counts.used - 1)
        counts.add_unread(message, True)
        self._tell(message)
