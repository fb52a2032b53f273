"""Telling text that an exporter cut short, which it seldom says."""

import json
import re
from typing import Any

from knowdo.traces.messages import Result
from knowdo.traces.steps import Step

_OPENS = re.compile(r'\s*"?(?:\[\s*){0,3}\{\s*\\?"|\s*\[\s*"')
_MARK = re.compile(
    r"(?:(?:\.\.\.|\u2026) ?truncated|[\[<(][^\[<(\n]{0,40}\btruncated\b[^\n]{0,60}[\]>)])[.\u2026\s]*$", re.I
)
_END = 120  # characters in which a mark is looked for
_TOKEN = 6  # characters of an escape or a literal, in whose middle a cut may fall
_LEAST_LIMIT = 50
_ENDINGS = tuple(".!?}]\u3002\uff01\uff1f")


def ends_early(value: Any) -> bool:
    """Whether it is the start of a JSON text, and no more."""
    if not isinstance(value, str) or not _OPENS.match(value):
        return False
    try:
        json.loads(value)
    except json.JSONDecodeError as error:
        at_end = error.msg != "Extra data" and len(value.rstrip()) - error.pos <= _TOKEN
        dotted = value.rstrip().endswith(("...", "\u2026")) or "truncated" in value[error.pos :].lower()
        return at_end or dotted or error.msg.startswith("Unterminated")
    except (ValueError, RecursionError):
        pass
    return False


def _marked(text: str) -> bool:
    return bool(_MARK.search(text[-_END:]))


def longest(attributes: dict[str, Any]) -> tuple[int, bool]:
    """The length of the longest text, and whether that is plainly the exporter's limit."""
    text = max((value for value in attributes.values() if isinstance(value, str)), key=len, default="")
    size = len(text)
    is_round = not size % _LEAST_LIMIT or size.bit_count() == 1 or (size + 1).bit_count() == 1
    return size, size >= _LEAST_LIMIT and (is_round or ends_early(text))


def mark(step: Step, limit: int | None) -> None:
    """Flag the span's replies and results that were cut, by their own look or by filling the `limit`."""

    def is_cut(text: Any) -> bool:
        if not isinstance(text, str):
            return False
        return (len(text) == limit and not text.endswith(_ENDINGS)) or _marked(text) or ends_early(text)

    def marked(result: Result) -> Result:
        return result._replace(partial=True) if is_cut(result.text) else result

    for message in (*step.prompt, *step.reply):
        if message.role == "assistant":
            texts = (message.text, message.reasoning, *(use.arguments for use in message.uses))
            message.partial |= any(map(is_cut, texts))
        message.results = [*map(marked, message.results)]
    if step.tool:
        step.tool = step.tool[0], marked(step.tool[1])
