"""Keeping API keys out of everything that is stored or shown."""

import os
import re

_NAMES = re.compile(r"API_?KEY|AUTH_TOKEN|ACCESS_TOKEN|HF_TOKEN")
_SHORTEST = 8  # anything shorter is a placeholder such as "none", and may be an ordinary word
_PLACEHOLDERS = {"anything", "optional", "required", "placeholder"}


def redact(text: str) -> str:
    """`text` without the value of any key in the environment; servers echo them in their errors."""
    keys = {os.environ[name].strip() for name in os.environ if _NAMES.search(name)} - _PLACEHOLDERS
    for key in sorted(keys, key=len, reverse=True):
        if len(key) >= _SHORTEST:
            text = text.replace(key, "[redacted]").replace(key.replace("/", "\\/"), "[redacted]")
    return text
