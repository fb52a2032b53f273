"""Telling a reply that the rules cannot read, since they know only English."""

import re

from knowdo.core.words import KINDS

_WORD = re.compile(r"[^\W\d_]+")
_COMMON = frozenset(
    re.findall(
        r"\w+",
        "the you your have been not it and to that this with could can cannot we they there be are were at "
        "from but now please sorry failed unable successfully done ll didn couldn wasn what how which",
    )
)
_OPENING = 400  # characters
_FEWEST = 3  # words


def is_foreign(text: str) -> bool:
    """Mostly in another script, or of some length and without one common English word."""
    words = _WORD.findall(text[:_OPENING].lower())
    if any(word in _COMMON or word in KINDS for word in words):
        return False
    return len(words) >= _FEWEST or not all(map(str.isascii, words))
