"""All that a user's function depends on, in the form in which a run records it."""

import os
import sys
import uuid
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from knowdo.core.types import Json
from knowdo.models.python.file_reads import Reads, digest_of
from knowdo.models.python.reachable import VARIABLE, VERSION, Makeup, is_whole

_DATABASE = b"SQLite format 3"


@dataclass
class Memory:
    """What this process has seen of one function. Code that caches a file shows it only the first time."""

    reads: Reads = field(default_factory=Reads)
    state: set[str] = field(default_factory=set)
    """The values that it changes as it runs, such as a counter."""
    function: Any = None
    load: str = ""
    """Tells the import that made `function` from every other."""


_MEMORIES: dict[tuple[Path, str], Memory] = {}


def remembered(name: str) -> Memory:
    return _MEMORIES.setdefault((Path.cwd(), name), Memory())


def refresh() -> None:
    """Forget the modules that were imported for a function whose files have since been edited."""
    for key, memory in list(_MEMORIES.items()):
        if key[0] == Path.cwd() and memory.reads.changed():
            for name, module in list(sys.modules.items()):
                if getattr(module, "__dict__", {}).get("__file__") in memory.reads.opened:
                    del sys.modules[name]
            del _MEMORIES[key]


class Sources:
    """The files, values and environment variables of one function."""

    def __init__(self, name: str, function: Any, named: bool = False) -> None:
        self._function, self._named, self._memory = function, named, remembered(name)
        self.reads = self._memory.reads
        if self._memory.function is not function:
            self._memory.function, self._memory.load = function, uuid.uuid4().hex
        self._load = self._memory.load if named else ""
        if not named:
            self.reads.files = {path: digest_of(path) for path in self.reads.files}

    @cached_property
    def _values(self) -> dict[str, str]:
        """As they were before its first call."""
        return Makeup(self._function, self.reads, self._named).values

    @property
    def is_one_file(self) -> bool:
        """Whether its fingerprint alone says all about it."""
        if not (self._values and is_whole(self._function, self._named)):
            return False
        return len({*self.reads.opened, *(path for path in self.reads.files if path.endswith(".py"))}) <= 1

    def record(self, earlier: Json | None = None, at_rest: bool = False) -> Json:
        """With what an earlier process saw. Files under the working folder may move with it.

        A file that it goes on rewriting has a digest only `at_rest`, when no call will touch it again.
        """
        values = {name: digest for name, digest in self._values.items() if name not in self._memory.state}
        files = {_portable(path): digest for path, digest in self.reads.files.copy().items()}
        written = {*map(_portable, self.reads.written.copy()), *(earlier["written"] if earlier else ())}
        if earlier:
            values, files = earlier["values"], files | earlier["files"]
        kept = {path: digest for path, digest in files.items() if path not in written}
        before = earlier or {}
        rewritten = {*map(_portable, self.reads.rewritten.copy()), *before.get("rewritten", ())}
        read = {*map(_portable, self.reads.opened.copy()), *before.get("left", ())}
        own = (path for path in written & (read | rewritten) if at_rest or path not in rewritten)
        return {
            "values": values,
            "files": kept,
            "written": sorted(written),
            "rewritten": sorted(rewritten),
            "left": {path: digest_of(path) for path in sorted(own) if not _is_database(path)},
            "load": earlier.get("load", "") if earlier else self._load,
        }

    def change_since(self, record: Json) -> str | None:
        """The name of something that is no longer as it was."""
        values, loaded = self._values, {_portable(path): one for path, one in self.reads.files.items()}
        for path, digest in record["files"].items():
            if digest != digest_of(path) or digest != loaded.get(path, digest):
                return f"the file {path}"
        found = {_portable(path): digest for path, digest in self.reads.found.copy().items()}
        for path, digest in record.get("left", {}).items():
            if digest_of(path) not in (digest, "absent") and found.get(path) != digest:
                return f"the file {path}"
        names = [*record["values"], *(name for name in values if name.startswith(VARIABLE))]
        if self._load and record.get("load") not in (None, "", self._load):
            # Another import of the same files, in the same environment, may derive another id or time.
            names = [name for name in names if name.startswith((VARIABLE, VERSION))]
        changed = (name for name in names if values.get(name) != record["values"].get(name))
        return next((name for name in changed if name not in self._memory.state), None)

    def settle(self) -> None:
        """After its calls, learn which values and databases it changes itself."""
        before, after = self._values, Makeup(self._function, self.reads, self._named).values
        self._memory.state |= {name for name in {*before, *after} if before.get(name) != after.get(name)}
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
        return file.read(len(_DATABASE)) == _DATABASE


def _portable(path: str) -> str:
    return Path(path).relative_to(Path.cwd()).as_posix() if Path(path).is_relative_to(Path.cwd()) else path
