"""The files that rules come from, and whether they have changed."""

from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from knowdo.core.errors import InputError
from knowdo.data.files import expand_user, read_toml
from knowdo.providers.common import objects

Stamp = tuple[tuple[Path, tuple[int, ...]], ...]
"""Each file, with figures that change when it does."""


def rule_files(path: Path) -> list[Path]:
    """The rules file and those of its Python checks, as far as it can be read."""
    files = [path]
    with suppress(InputError):
        checks = (str(rule.get("check", "")) for rule in objects(read_toml(path).get("rule")))
        files += (path.parent / expand_user(check.strip().rpartition(":")[0]) for check in checks if check)
    return [*dict.fromkeys(files)]


def stamp_of(files: Iterable[Path]) -> Stamp:
    """The state of these files now."""
    return tuple((file, _version(file)) for file in files)


def _version(file: Path) -> tuple[int, ...]:
    try:
        found = file.stat()
    except (OSError, ValueError):
        return ()
    return found.st_mtime_ns, found.st_ctime_ns, found.st_size, found.st_ino
