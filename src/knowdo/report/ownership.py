"""Telling knowdo's earlier output from anyone else's file, so that only the first is ever replaced."""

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
    """Whether writing there loses nothing. An empty file and a device hold nothing to lose."""
    try:
        return not path.is_file() or not path.stat().st_size or is_ours(path.read_bytes())
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Name another file.") from None


def is_check(content: bytes) -> bool:
    """Whether it is a JUnit or Markdown file of `check`, and nothing more."""
    return bool(_CHECK.fullmatch(content.decode(errors="replace")))


def sealed(text: str) -> str:
    """TOML with a last line by which `is_sealed` knows it."""
    digest = hashlib.sha256(" ".join(text.split()).encode()).hexdigest()[:12]
    return f"{text}\n{_SEAL}{digest}\n"


def is_sealed(content: bytes) -> bool:
    """Saving with other line ends or spacing is no edit."""
    text = content.decode(errors="replace")
    return sealed(text.rpartition(_SEAL)[0]).split() == text.split()
