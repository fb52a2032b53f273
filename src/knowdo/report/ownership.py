"""Tells knowdo's earlier output from anyone else's file, so that only its own output is ever replaced."""

import hashlib
import re
from collections.abc import Callable
from pathlib import Path

from knowdo.core.errors import InputError

_SEAL = "# knowdo replaces this file only as long as it is unedited: "
_CHECK = re.compile(
    r'<\?xml[^>]*>\s*<testsuites[^>]*>\s*<testsuite [^>]*name="knowdo check"(?:(?!<testsuite ).)*'
    r"|### knowdo check: \w+\s+(?:\|[^\n]*\s*)*",
    re.S,
)


def is_free(path: Path, is_ours: Callable[[bytes], bool]) -> bool:
    """Whether writing to the path loses nothing: it is absent, empty or a device, or `is_ours` accepts it."""
    try:
        return not path.is_file() or not path.stat().st_size or is_ours(path.read_bytes())
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Name another file.") from None


def is_check(content: bytes) -> bool:
    """Whether the content is a JUnit or Markdown file that `check` wrote, with nothing added."""
    return bool(_CHECK.fullmatch(content.decode(errors="replace")))


def sealed(text: str) -> str:
    """TOML text with its digest in a last comment line, which `is_sealed` verifies."""
    digest = hashlib.sha256(" ".join(text.split()).encode()).hexdigest()[:12]
    return f"{text}\n{_SEAL}{digest}\n"


def is_sealed(content: bytes) -> bool:
    """Whether the content matches the digest in its last line. Line endings and spacing do not count."""
    text = content.decode(errors="replace")
    return sealed(text.rpartition(_SEAL)[0]).split() == text.split()
