"""Records all that a user's function depends on, so that a run is not resumed after it has changed."""

import os
import sys
import uuid
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from knowdo.core.types import Json
from knowdo.models.python.file_reads import FileReads, digest_of
from knowdo.models.python.reachable import VARIABLE_PREFIX, VERSION_PREFIX, Snapshot, fingerprint_is_complete

_SQLITE_HEADER = b"SQLite format 3"


@dataclass
class ProcessState:
    """What this process has seen of one function. It is kept, since code may read a file only once."""

    reads: FileReads = field(default_factory=FileReads)
    mutable: set[str] = field(default_factory=set)
    """The names of the values that the function changes as it runs, such as a counter."""
    function: Any = None
    import_id: str = ""
    """Identifies the import that made `function`."""
    said: set[str] = field(default_factory=set)
    """What the user has been told about it."""


_STATES: dict[tuple[Path, str], ProcessState] = {}


def process_state(name: str) -> ProcessState:
    """Return what this process has seen of the function with this name, in the current folder."""
    return _STATES.setdefault((Path.cwd(), name), ProcessState())


def forget_edited_modules() -> None:
    """Forget the modules that were imported for a function whose files have since been edited."""
    for key, state in list(_STATES.items()):
        if key[0] == Path.cwd() and state.reads.changed():
            for name, module in list(sys.modules.items()):
                if getattr(module, "__dict__", {}).get("__file__") in state.reads.opened:
                    del sys.modules[name]
            del _STATES[key]


class Dependencies:
    """The files, values and environment variables of one function."""

    def __init__(self, name: str, function: Any, named: bool = False, parts: Any = None) -> None:
        """`parts` is what counts of an object that is not a function, such as a framework's agent."""
        self._function, self._named, self._state = parts or function, named, process_state(name)
        self.reads = self._state.reads
        if self._state.function is not function:
            self._state.function, self._state.import_id = function, uuid.uuid4().hex
        self._import_id = self._state.import_id if named else ""
        if not named:
            self.reads.files = {path: digest_of(path) for path in self.reads.files}

    @cached_property
    def _values(self) -> dict[str, str]:
        """The digests of the function's values, as they were before its first call."""
        return Snapshot(self._function, self.reads, self._named).values

    @property
    def is_one_file(self) -> bool:
        """Whether the function depends on its own file alone, so that its fingerprint is enough."""
        if not (self._values and fingerprint_is_complete(self._function, self._named)):
            return False
        return len({*self.reads.opened, *(path for path in self.reads.files if path.endswith(".py"))}) <= 1

    def record(self, earlier: Json | None = None, at_rest: bool = False) -> Json:
        """Return the record that a run stores, merged with that of an `earlier` process.

        Paths under the working folder are relative, so that a project may move. A file that the function
        keeps rewriting gets a digest only `at_rest`, when no call will touch it again.
        """
        values = {name: digest for name, digest in self._values.items() if name not in self._state.mutable}
        files = {_portable(path): digest for path, digest in self.reads.files.copy().items()}
        written = {*map(_portable, self.reads.written.copy()), *(earlier["written"] if earlier else ())}
        if earlier:
            values, files = earlier["values"], files | earlier["files"]
        inputs = {path: digest for path, digest in files.items() if path not in written}
        before = earlier or {}
        rewritten = {*map(_portable, self.reads.rewritten.copy()), *before.get("rewritten", ())}
        read = {*map(_portable, self.reads.opened.copy()), *before.get("left", ())}
        left = (path for path in written & (read | rewritten) if at_rest or path not in rewritten)
        return {
            "values": values,
            "files": inputs,
            "written": sorted(written),
            "rewritten": sorted(rewritten),
            "left": {path: digest_of(path) for path in sorted(left) if not _is_database(path)},
            "load": earlier.get("load", "") if earlier else self._import_id,
        }

    def change_since(self, record: Json) -> str | None:
        """Return the name of something that has changed since the record was made, or None."""
        values, loaded = self._values, {_portable(path): one for path, one in self.reads.files.items()}
        for path, digest in record["files"].items():
            if digest != digest_of(path) or digest != loaded.get(path, digest):
                return f"the file {path}"
        found = {_portable(path): digest for path, digest in self.reads.found.copy().items()}
        for path, digest in record.get("left", {}).items():
            if digest_of(path) not in (digest, "absent") and found.get(path) != digest:
                return f"the file {path}"
        names = [*record["values"], *(name for name in values if name.startswith(VARIABLE_PREFIX))]
        if self._import_id and record.get("load") not in (None, "", self._import_id):
            # Another import of the same files, in the same environment, may derive another id or time.
            names = [name for name in names if name.startswith((VARIABLE_PREFIX, VERSION_PREFIX))]
        changed = (name for name in names if values.get(name) != record["values"].get(name))
        return next((name for name in changed if name not in self._state.mutable), None)

    def settle(self) -> None:
        """After the function's calls, note which values and databases it changes itself."""
        before, after = self._values, Snapshot(self._function, self.reads, self._named).values
        self._state.mutable |= {name for name in {*before, *after} if before.get(name) != after.get(name)}
        for path, digest in self.reads.files.copy().items():
            if _is_database(path) and digest_of(path) != digest:
                self.reads.written.add(path)
                del self.reads.files[path]
        own = (path for path in self.reads.written & self.reads.opened if not _is_database(path))
        self.reads.left = {path: digest_of(path) for path in own}
        for path in self.reads.rewritten.copy():
            self.reads.found.pop(path, None)


def _is_database(path: str) -> bool:
    if not Path(path).is_file() or not os.access(path, os.R_OK):
        return False
    with Path(path).open("rb") as file:
        return file.read(len(_SQLITE_HEADER)) == _SQLITE_HEADER


def _portable(path: str) -> str:
    return Path(path).relative_to(Path.cwd()).as_posix() if Path(path).is_relative_to(Path.cwd()) else path
