"""Reads the episodes that rules are tried on, and keeps them on disk for further passes."""

import pickle
import random
import tempfile
from array import array
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import IO

from knowdo.core.conversation import Conversation
from knowdo.core.errors import InputError
from knowdo.scans.choices.columns import role_column_keys
from knowdo.scans.scope import count_of
from knowdo.traces.episodes import Episode
from knowdo.traces.reader import Listener, read_logs
from knowdo.traces.rule_checks import checked_conversation

_MOST_NOTES = 20


def task_of(episode: Episode) -> str:
    """A name that it shares with the episodes that are not independent of it."""
    return episode.unit or str(episode.place)


def succeeded(episode: Episode) -> bool | None:
    """Whether it succeeded, or None if it has no outcome."""
    return None if episode.outcome is None else episode.outcome >= 1


def threads(episode: Episode) -> dict[str, tuple[Conversation, dict[int, int]]]:
    """By name, each thread as rules see it, and the index of the turn at each position that has one."""
    names = dict.fromkeys(turn.thread for turn in episode.turns)
    return {name: checked_conversation(episode, name) for name in names}


class LogReader:
    """Reads logs once, and accounts for what it could not use."""

    def __init__(
        self,
        paths: Sequence[str],
        columns: Mapping[str, Sequence[str]],
        progress: Callable[[int, int], None],
    ) -> None:
        self._paths, self._columns = paths, columns
        self._listener = Listener(self._skip, self._note, progress)
        self._notes: dict[str, None] = {}
        self._first_skip = ""
        self.counts = Counter(episodes=0, succeeded=0, failed=0, skipped=0)

    def __iter__(self) -> Iterator[Episode]:
        for item in read_logs(self._paths, self._columns, role_column_keys(self._columns), self._listener):
            if not isinstance(item, Episode):
                self._note(f"{item.origin} is a table of decisions, with no conversations, and was left out.")
            elif item.lone:
                self._note("A guard's log keeps no arguments or results of calls, and was left out.")
            else:
                self.counts["episodes"] += 1
                self.counts["succeeded"] += succeeded(item) is True
                self.counts["failed"] += succeeded(item) is False
                if (item.outcome or 0) > 1:
                    self._note("Some outcomes are over 1. Any outcome of 1 or more counted as a success.")
                yield item
        if not self.counts["episodes"]:
            raise InputError(" ".join(["The logs hold no conversation to try rules on.", *self.notes[-1:]]))

    @property
    def notes(self) -> list[str]:
        """What was skipped, assumed or left out."""
        skipped = (
            f"Skipped {count_of(self.counts['skipped'], 'unreadable record')}. First: {self._first_skip}"
        )
        return [*([skipped] if self._first_skip else []), *self._notes]

    def _skip(self, message: str) -> None:
        self.counts["skipped"] += 1
        self._first_skip = self._first_skip or str(message)

    def _note(self, note: str) -> None:
        self._notes.setdefault(note if len(self._notes) < _MOST_NOTES else "Further notes are left out.")


class Spool:
    """Episodes in a temporary file. Drafting reads them several times, and a pipe can be read only once."""

    def __init__(self, file: IO[bytes], episodes: Iterable[Episode]) -> None:
        self._file, self._starts = file, array("q")
        for episode in episodes:
            self._starts.append(file.tell())
            pickle.dump(episode, file)

    def __iter__(self) -> Iterator[Episode]:
        return map(self._at, self._starts)

    def sample(self, most_episodes: int, most_bytes: int) -> Iterator[Episode]:
        """A seeded random sample, which ends at whichever limit comes first."""
        count = len(self._starts)
        for index in random.Random(0).sample(range(count), min(count, most_episodes)):
            episode = self._at(self._starts[index])
            most_bytes -= self._file.tell() - self._starts[index]
            yield episode
            if most_bytes < 0:
                return

    def _at(self, start: int) -> Episode:
        self._file.seek(start)
        episode: Episode = pickle.load(self._file)
        return episode


@contextmanager
def spooled(episodes: Iterable[Episode]) -> Iterator[Spool]:
    """Keep the episodes for as long as the block lasts."""
    try:
        with tempfile.TemporaryFile() as file:
            yield Spool(file, episodes)
    except OSError as error:
        raise InputError(
            f"Cannot use a temporary file: {error.strerror or error}. Free some space, or set TMPDIR."
        ) from None
