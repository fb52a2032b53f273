"""Helpers for a model's Jinja chat template, shared by hf: and gguf: models."""

import json
import re
from datetime import datetime
from functools import lru_cache

TODAY = datetime(2026, 1, 1)
"""The date that every template is told, so that a run's prompts are the same on any day."""

_CLOCK = re.compile(r"""strftime_now\(\s*(["'])([^"'\n]*)\1\s*\)""")
_THINKING = re.compile(r"<[\w:]*think>|\[THINK\]|<\|channel|thinking|reasoning", re.I)


@lru_cache
def with_pinned_date(template: str) -> str:
    """The template with each reading of the clock replaced by `TODAY`."""
    return _CLOCK.sub(lambda call: json.dumps(TODAY.strftime(call[2]), ensure_ascii=False), template)


def mentions_thinking(template: str) -> bool:
    """Whether the template is one of a model that may think before it answers."""
    return bool(_THINKING.search(template))
