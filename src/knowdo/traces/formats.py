"""What a log format implements. A new one is a subclass in a file of its own, listed in `reader.py`.

`export.py` is a short example of a `RecordFormat`, and `react.py` is a `TextFormat`.
"""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

from knowdo.core.conversation import Conversation
from knowdo.core.types import Json
from knowdo.traces.accounting import Skipped
from knowdo.traces.conversations import Transcript
from knowdo.traces.episodes import Episode, Place
from knowdo.traces.facts import Columns, facts_of
from knowdo.traces.messages import ParsedMessage, parse_messages
from knowdo.traces.steps import Fragment, Step
from knowdo.traces.turns import turns_of

COPIES = "Spans, calls or samples that occur in more than one file and count once"
NO_REPLY = "Records left out because they hold no reply of a model"


class LogRecord(NamedTuple):
    """A JSON record that a format has recognised."""

    value: Any
    place: Place
    around: Json
    """The keys `eval`, `status`, `resource` and `info` of the objects that enclose it."""
    skip: Callable[[str], None]
    """Reports a part of it that cannot be read, in one line that begins with its place.

    A scan weighs the part like a whole record, unless the line is a `values.Piece`, which gives its size.
    """


@dataclass
class LogFormat:
    """One instance of a format reads all the files of a scan, so it may remember what it has seen."""

    columns: Columns
    """The user's `--column` mappings."""
    note: Callable[[str], None]
    """Tells the user what was assumed or left out."""
    counts: Counter[str]
    """How often each thing happened that the user is told of at the end, by its description."""

    def episodes(self, conversation: Conversation, name: str, place: Place, record: Json) -> list[Episode]:
        """The conversation as an episode of the format `name`, or no episode if it holds no reply.

        The id, outcome, task, time and model are looked up in `record`, under their usual or mapped keys.
        """
        entries = []
        for number, message in enumerate(conversation.messages, 1):
            entries.append((parse_messages([message])[0] or [ParsedMessage("other")])[0])
            entries[-1].number = number
        turns = turns_of(entries, place, Transcript(given=conversation))
        if not turns:
            self.counts[NO_REPLY] += 1
            return []
        facts = facts_of(record, self.columns)
        facts.offer(list(conversation.tools))
        return [facts.episode(place, name, turns)]


class RecordFormat(LogFormat, ABC):
    """A format of JSON objects, in JSON Lines or anywhere in a JSON document."""

    counts_when_nested = True
    """Whether finding one inside an unknown object makes that object a container of records."""

    @abstractmethod
    def matches(self, value: Json, around: Json) -> bool:
        """Whether this object is a record of the format. `around` is as in `LogRecord`."""

    @abstractmethod
    def read(self, record: LogRecord) -> Iterable[Episode | Step | Fragment | Skipped]:
        """The record's episodes, or else its pieces of episodes, which are joined after the last file.

        A record of a known kind that holds nothing to scan gives `Skipped`.
        """

    def children(self, value: Json) -> Iterable[Json]:
        """Further records of this format that a record holds."""
        return ()


class TextFormat(LogFormat, ABC):
    """A format of plain text."""

    @abstractmethod
    def matches(self, opening: str) -> bool:
        """Whether a file that starts with this text is in the format."""

    @abstractmethod
    def read(self, lines: Iterable[str], file: str) -> Iterable[Episode]:
        """The episodes in the lines of the file named `file`."""
