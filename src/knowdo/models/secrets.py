"""Keeps API keys out of everything that is stored or shown."""

import os
import re
from collections.abc import Callable, Iterable

_KEY_VARIABLE = re.compile(r"API_?KEY|AUTH_TOKEN|ACCESS_TOKEN|HF_TOKEN")
_MIN_KEY_LENGTH = 8  # a shorter value is a placeholder such as "none", and may be an ordinary word
_PLACEHOLDERS = {"anything", "optional", "required", "placeholder"}


def redact(text: str) -> str:
    """Return `text` without the value of any key in the environment. Servers echo keys in their errors."""
    return redactor()(text)


def redactor() -> Callable[[str], str]:
    """Return a function like `redact` that reads the environment only once, for use on many texts."""
    return redactor_for(os.environ[name].strip() for name in os.environ if _KEY_VARIABLE.search(name))


def redactor_for(secrets: Iterable[str]) -> Callable[[str], str]:
    """Return a function that replaces each of these secrets in a text with `[redacted]`."""
    keys = sorted(
        (key for key in set(secrets) - _PLACEHOLDERS if len(key) >= _MIN_KEY_LENGTH), key=len, reverse=True
    )

    def without_keys(text: str) -> str:
        for key in keys:
            text = text.replace(key, "[redacted]").replace(key.replace("/", "\\/"), "[redacted]")
        return text

    return without_keys
