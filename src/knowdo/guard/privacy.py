"""What a guard that keeps no text may still store of a request."""

import hmac
import re
import traceback
from collections.abc import Collection, Mapping
from typing import Any

_UUID = re.compile(r"[\da-f]{8}(?:-[\da-f]{4}){3}-[\da-f]{12}|(?!\d+$)[\da-f]{32}", re.A | re.I)
_DIGEST = re.compile(r"(?!\d+$)[\da-f]{20}", re.A)
_SHORT_ID = re.compile(r"[\w.:/-]{,24}", re.A)
_WORDS = re.compile(r"(?:[\w'/:-]{1,24}(?:[,.!?]? |[.!?]?$)){,12}")
_MOST_DIGITS = 6  # a phone number has seven or more


def is_identifier(label: str) -> bool:
    """Whether a label is a UUID, a digest, or a short id that cannot be a phone or card number."""
    return bool(_UUID.fullmatch(label) or _DIGEST.fullmatch(label)) or _is_plain(label, _SHORT_ID)


def episode_name(episode: str, salt: str) -> str:
    """The name to store for an episode. Anything but an id, such as an e-mail address, becomes a digest."""
    return episode if _UUID.fullmatch(episode) or _is_plain(episode, _SHORT_ID) else _digest(episode, salt)


def context_name(context: str, known: Collection[str], salt: str) -> str:
    """The name to store for a context. All but a scenario's text or a few plain words becomes a digest."""
    return context if context in known or _is_plain(context, _WORDS) else _digest(context, salt)


def _is_plain(label: str, form: re.Pattern[str]) -> bool:
    return bool(form.fullmatch(label)) and sum(map(str.isdigit, label)) <= _MOST_DIGITS


def _digest(label: str, salt: str) -> str:
    return hmac.new(salt.encode(), label.encode(errors="replace"), "sha256").hexdigest()[:20]


def has_no_text(fact: Any, options: Collection[str]) -> bool:
    """Whether a remedy's fact holds nothing but numbers and the names of options."""
    if isinstance(fact, str):
        return fact in options
    if isinstance(fact, Mapping):
        return has_no_text([*fact.items()], options)
    if isinstance(fact, list | tuple):
        return all(has_no_text(part, options) for part in fact)
    return fact is None or isinstance(fact, int | float)


def raised_by_knowdo(error: BaseException) -> bool:
    """Whether only knowdo's code was involved in an error. A plugin's error may quote a message."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    return all(frame.f_globals.get("__name__", "").startswith("knowdo.") for frame in frames)
