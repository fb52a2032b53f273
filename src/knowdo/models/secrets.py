"""Keeping API keys out of everything that is stored or shown."""

import os
import re
from collections.abc import Callable, Iterable

_NAMES = re.compile(r"API_?KEY|AUTH_TOKEN|ACCESS_TOKEN|HF_TOKEN")
_SHORTEST = 8  # anything shorter is a placeholder such as "none", and may be an ordinary word
_PLACEHOLDERS = {"anything", "optional", "required", "placeholder"}


def redact(text: str) -> str:
    """`text` without the value of any key in the environment; servers echo them in their errors."""
    return redactor()(text)


def redactor() -> Callable[[str], str]:
    """`redact` for many texts: the environment is read once."""
    return hiding(os.environ[name].strip() for name in os.environ if _NAMES.search(name))


def hiding(found: Iterable[str]) -> Callable[[str], str]:
    keys = sorted((key for key in set(found) - _PLACEHOLDERS if len(key) >= _SHORTEST), key=len, reverse=True)

    def without_keys(text: str) -> str:
        for key in keys:
            text = text.replace(key, "[redacted]").replace(key.replace("/", "\\/"), "[redacted]")
        return text

    return without_keys
