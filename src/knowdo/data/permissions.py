"""Keeping what is made from a private file private.

A command runs in a `scope`, and each reader of a user's file calls `inherit`. From the first private file
to the end of the scope, the umask leaves new files and folders to their owner alone. So a file is private
from the moment it exists, whichever library makes it.
"""

import os
import stat
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

_OTHERS = stat.S_IRWXG | stat.S_IRWXO
_READABLE, _SEARCHABLE = stat.S_IRGRP | stat.S_IROTH, stat.S_IXGRP | stat.S_IXOTH


@dataclass
class _State:
    scopes: int = 0
    umask: int | None = None
    """The caller's own umask, while a stricter one is in force."""


_state, _lock = _State(), threading.Lock()


@contextmanager
def scope() -> Iterator[None]:
    """A context manager or decorator for a command. Threads share the umask, so the last one restores it."""
    with _lock:
        _state.scopes += 1
    try:
        yield
    finally:
        with _lock:
            _state.scopes -= 1
            if not _state.scopes and _state.umask is not None:
                os.umask(_state.umask)
                _state.umask = None


def inherit(path: Path | None) -> None:
    """Note that the command reads this file. None stands for a stream, whose source may be private."""
    if _state.scopes and _state.umask is None and (path is None or _is_private(path)):
        with _lock:
            if _state.scopes and _state.umask is None:
                _state.umask = os.umask(0o777)
                os.umask(_state.umask | _OTHERS)


def prepare(path: Path) -> None:
    """Make a file private, if need be, before it is written in place.

    The umask does not affect a file that exists already, and a default ACL overrides it.
    """
    if _state.umask is not None:
        with suppress(FileExistsError):
            path.touch(0o600, exist_ok=False)
        if (mode := path.stat().st_mode) & _OTHERS and stat.S_ISREG(mode):
            path.chmod(mode & stat.S_IRWXU)


def prepare_database(path: Path) -> None:
    """`prepare` for an SQLite database and its side files. What the database holds already counts as read.

    SQLite gives new side files the mode of the database.
    """
    inherit(path)
    prepare(path)
    for suffix in ("-wal", "-shm", "-journal"):
        if (side := Path(f"{path}{suffix}")).exists():
            prepare(side)


def _is_private(path: Path) -> bool:
    """Whether the file's mode keeps anyone out, or a folder that is not above the working directory does."""
    with suppress(OSError, ValueError, RuntimeError):  # its reader reports a file that cannot be looked at
        if path.stat().st_mode & _READABLE != _READABLE:
            return True
        here = Path.cwd()
        folders = (folder for folder in path.resolve().parents if not here.is_relative_to(folder))
        return any(folder.stat().st_mode & _SEARCHABLE != _SEARCHABLE for folder in folders)
    return False
