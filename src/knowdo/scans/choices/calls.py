"""The choices that traces hold in one argument of one tool, as a decision table."""

from collections.abc import Iterator, Sequence
from typing import Any

from knowdo.files.tables.rows import Origin, Row, Table
from knowdo.scans.choices.cells import label
from knowdo.scans.records import Episode, Place

_ORIGIN = Origin("")
_ROLES = ("action", "reward", "episode", "task", "time", "options")


class Chosen:
    def __init__(self, name: str, by: Sequence[str]) -> None:
        """`name` is TOOL.ARGUMENT."""
        self._tool, _, self._argument = name.rpartition(".")
        self._by = tuple(group for group in by if group not in _ROLES)
        self._rows: list[tuple[Any, ...]] = []
        self.places: list[Place] = []

    def add(self, episode: Episode) -> None:
        found = [
            (turn.place, call.arguments[self._argument])
            for turn in episode.turns
            for call in turn.calls
            if call.name == self._tool
            and isinstance(call.arguments, dict)
            and label(call.arguments.get(self._argument))
        ]
        # An outcome is the reward of a choice only if there was no other.
        reward = episode.outcome if len(found) == 1 else None
        fields = {"file": episode.place.file, **episode.fields}
        for place, action in found:
            own = action, reward, str(episode.place), episode.unit, episode.time, self._enum(episode)
            self._rows.append((*own, *(fields.get(group) for group in self._by)))
            self.places.append(place)

    def _enum(self, episode: Episode) -> Any:
        for tool in episode.tools:
            if tool["function"]["name"] == self._tool:
                found = tool["function"]
                for part in ("parameters", "properties", self._argument, "enum"):
                    found = found.get(part) if isinstance(found, dict) else None
                return found if isinstance(found, list) else None
        return None

    def table(self) -> Table:
        names = (*_ROLES, *self._by)

        def rows() -> Iterator[Row]:
            for number, cells in enumerate(self._rows):
                yield Row(_ORIGIN, number, dict(zip(names, cells, strict=True)))

        return Table(_ORIGIN, {name: name for name in names}, rows())
