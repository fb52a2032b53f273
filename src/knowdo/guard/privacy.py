"""What a guard that keeps no text may still store of a request."""

import hmac
import re
import traceback
from collections.abc import Collection, Mapping
from typing import Any

_IDENTIFIER = re.compile(r"[\w.:/-]*", re.A)


def is_identifier(label: str) -> bool:
    return bool(_IDENTIFIER.fullmatch(label))


def episode_name(episode: str, salt: str) -> str:
    """An id stays. Anything else, such as an e-mail address, becomes a digest that tells episodes apart."""
    if is_identifier(episode):
        return episode
    return hmac.new(salt.encode(), episode.encode(errors="replace"), "sha256").hexdigest()[:20]


def is_wordless(fact: Any, options: Collection[str]) -> bool:
    """Whether it holds nothing but numbers and the names of options."""
    if isinstance(fact, str):
        return fact in options
    if isinstance(fact, Mapping):
        return is_wordless([*fact.items()], options)
    if isinstance(fact, list | tuple):
        return all(is_wordless(part, options) for part in fact)
    return fact is None or isinstance(fact, int | float)


def is_ours(error: BaseException) -> bool:
    """Whether knowdo raised it. A plugin's error may quote a message."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    return all(frame.f_globals.get("__name__", "").startswith("knowdo.") for frame in frames)
