"""The files that a user's code reads while it is imported and called, seen through Python's audit events."""

# Paths stay strings with their links unresolved, as `__file__` and audit events give them.
# ruff: noqa: PTH100, PTH112, PTH113, PTH116, PTH118, PTH119, PTH120, PTH208

import hashlib
import importlib.util
import os
import re
import site
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import cache
from pathlib import Path
from typing import Any

SECRET = re.compile(r"(?:api_?|_)key$|token$|secret|passw|credential", re.I)
"""Matches the names of secrets, which may be changed without changing the agent."""
_MAX_HASHED_BYTES = 2**26  # a larger file is identified by its size and modification time
_EVENTS = frozenset({"open", "os.listdir", "os.scandir", "os.rename", "sqlite3.connect", "subprocess.Popen"})
_KNOWDO_FOLDER = f"{Path(__file__).parents[2]}{os.sep}"
_current: ContextVar["FileReads | None"] = ContextVar("reads")
_active: list["FileReads"] = []


def digest_of(path: str) -> str:
    """Return a hash of a file's bytes or a folder's names, or "absent", since a missing file may appear."""
    try:
        if os.path.isdir(path):
            data = ascii(sorted(name for name in os.listdir(path) if name != "__pycache__")).encode()
        elif not os.path.isfile(path):
            return "absent"
        elif (status := os.stat(path)).st_size > _MAX_HASHED_BYTES:
            data = f"{status.st_size} {status.st_mtime_ns}".encode()
        elif path.endswith(".env"):
            lines = Path(path).read_text(errors="replace").splitlines()
            data = ascii(
                [line for line in lines if not SECRET.search(line.partition("=")[0].strip())]
            ).encode()
        else:
            data = Path(path).read_bytes()
    except OSError:
        return "absent"
    return hashlib.sha256(data).hexdigest()[:16]


@cache
def _system_folders() -> tuple[str, ...]:
    libraries = (os.path.dirname(os.__file__), *site.getsitepackages(), site.getusersitepackages())
    own = (os.path.dirname(sys.executable), _KNOWDO_FOLDER, "/proc", "/sys", "/dev", "/etc", "/usr/share")
    return tuple(os.path.join(os.path.abspath(folder), "") for folder in (*libraries, *own))


def is_installed(path: str) -> bool:
    """Whether the path belongs to Python, an installed package or the system."""
    return path.startswith(_system_folders())


class FileReads:
    """Records the files that a user's code reads and writes.

    A file that it reads is hashed when it is first read. A file that it writes is hashed as it was left.
    """

    def __init__(self) -> None:
        self.files: dict[str, str] = {}
        self.written: set[str] = set()
        self.opened: set[str] = set()
        """The files that were seen being read, and not only named in the code."""
        self.rewritten: set[str] = set()
        """The files that the code wrote after it had read them, such as an agent's memory."""
        self.found: dict[str, str] = {}
        """The digest of each written file before the code first wrote it."""
        self.left: dict[str, str] = {}
        """The digest of each file that the code both writes and reads, at the end of its last run."""
        self.package: str | None = None
        """The folder of the code's own package, which counts even if it is installed."""

    @contextmanager
    def recording(self) -> Iterator[None]:
        """Record the file accesses that are made within the block."""
        _install_hook()
        token = _current.set(self)
        _active.append(self)
        try:
            yield
        finally:
            _active.remove(self)
            _current.reset(token)

    def is_user_file(self, path: str) -> bool:
        """Whether the path is the user's own, and not part of Python, a library or the system."""
        return not is_installed(path) or bool(self.package and path.startswith(self.package))

    def add(self, path: str) -> None:
        """Record the file's current hash, unless the file is already known."""
        if path not in self.files and path not in self.written:
            self.files[path] = _unrecorded_digest(path)

    def changed(self) -> bool:
        """Whether any recorded file has changed since."""
        return any(digest_of(path) != digest for path, digest in (self.files | self.left).items())

    def on_event(self, event: str, args: tuple[Any, ...]) -> None:
        """Handle one of Python's audit events."""
        if event == "subprocess.Popen":
            words = args[1] if isinstance(args[1], list | tuple) else [args[1]]
            for word in (part for one in words for part in (os.fsdecode(one), *os.fsdecode(one).split())):
                if os.path.isfile(path := os.path.abspath(os.path.join(args[2] or "", word))):
                    self._read(path)
            return
        path = os.path.abspath(os.fsdecode(args[1] if event == "os.rename" else args[0]))
        if event == "os.rename" or (event == "open" and args[2] & (os.O_WRONLY | os.O_RDWR)):
            if event == "open" and args[2] & os.O_RDWR and not args[2] & (os.O_TRUNC | os.O_EXCL):
                self._read(path)
            self._write(path)
        elif event in ("os.listdir", "os.scandir"):
            if not sys._getframe(2).f_code.co_filename.startswith("<frozen importlib"):
                self._read(path)
        elif path.endswith(".pyc"):
            self._read(importlib.util.source_from_cache(path))
        elif not os.path.isdir(path):
            self._read(path)

    def _write(self, path: str) -> None:
        if path not in self.found and self.is_user_file(path):
            self.found[path] = _unrecorded_digest(path)
        if path in self.opened:
            self.rewritten.add(path)
        self.written.add(path)
        self.files.pop(path, None)
        self.left.pop(path, None)

    def _read(self, path: str) -> None:
        """Record a read. Libraries search the import path and read their logins, and neither is an input."""
        searched = path in map(os.path.abspath, ("", *sys.path))
        login = SECRET.search(os.path.basename(path)) and not Path(path).is_relative_to(Path.cwd())
        if self.is_user_file(path) and not searched and not login:
            self.opened.add(path)
            self.add(path)


def _unrecorded_digest(path: str) -> str:
    """Hash a file without recording that as a read by the user's code."""
    token = _current.set(None)
    try:
        return digest_of(path)
    finally:
        _current.reset(token)


@cache
def _install_hook() -> None:
    _system_folders()
    sys.addaudithook(_hook)


def _hook(event: str, args: tuple[Any, ...]) -> None:
    if _active and event in _EVENTS:
        with suppress(TypeError, ValueError, OSError):  # a descriptor, or no path at all
            for reads in _recorders():
                reads.on_event(event, args)


def _recorders() -> set[FileReads]:
    """The recorders for the current call. A thread that the code starts is recognised by its stack."""
    with suppress(LookupError):
        return {reads} if (reads := _current.get()) else set()
    frame, files = sys._getframe(2), set[str]()
    while frame.f_back:
        if frame.f_code.co_filename.startswith(_KNOWDO_FOLDER):
            return set()
        files.add(frame.f_code.co_filename)
        frame = frame.f_back
    return {reads for reads in _active.copy() if any(file in reads.files for file in files)}
