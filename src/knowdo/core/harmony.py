"""The channels of gpt-oss's harmony format, with its special tokens or with them stripped."""

import re
from typing import NamedTuple

OPENER = "<|channel|>analysis<|message|>"
CLOSER = "<|end|><|start|>assistant<|channel|>final<|message|>"

_TO = r" ?to=[\w.-]{1,100}"
_HEADER = re.compile(
    rf"(?:<\|start\|>assistant|\Aassistant)?((?:{_TO})?<\|channel\|> ?(analysis|commentary|final)"
    r"(?:[^<\n]|<\|constrain\|>|<\|channel\|>){0,200})<\|message\|>"
)
_STARTS = re.compile(rf"(?:<\|start\|>assistant|assistant)?(?:{_TO})?<\|channel\|>")
_NEXT = re.compile(r"<\|end\|>\s*(?:<\|start\|>assistant|<\|channel\|>)")
_END = re.compile(r"<\|(?:end|call|return|start)\|>")

_BARE_CALL = r"(?:(?:commentary|analysis) ?to=([\w.-]{1,100}?)|to=([\w.-]{1,100}?) ?commentary)"
_BARE = rf"(?: ?{_BARE_CALL} ?(?:json|code)?\s*(?=\{{)|(analysis|commentary|final))"
_BARE_HEADER = re.compile(rf"(?:\A(?:assistant)?|assistant){_BARE}")
_BARE_STARTS = re.compile(
    rf"(?:assistant)? ?{_BARE_CALL}|(?:analysis|commentary|final)[A-Z]|assistant(?:analysis|final)"
)
_BARE_NEXT = re.compile(r"""(?<![\s`"'])assistant(?:final|commentary| to=functions)""")


class Channels(NamedTuple):
    thoughts: list[str]
    answer: str
    """The final channel, and each call with its header."""
    thinking: bool
    """The text ends inside a thought."""


def split(text: str) -> Channels | None:
    """None if the text is not in this format. Commentary that calls no tool counts as thinking."""
    if not any(word in text for word in ("<|channel|>", "analysis", "commentary", "final")):
        return None
    text = text.strip()
    if not _STARTS.match(text) and not _goes_on(text):
        if not _is_bare(text):
            return None
        text = _BARE_HEADER.sub(_with_tokens, text)
    lead, *rest = _HEADER.split(text)
    thoughts, answer, thinking = [] if _STARTS.match(lead) else [_END.split(lead)[0]], [], not rest
    for header, channel, written in zip(rest[::3], rest[1::3], rest[2::3], strict=True):
        body, thinking = _END.split(written)[0], False
        if "to=" in header:
            answer.append(f"{header.strip()}<|message|>{body}<|call|>")
        elif channel == "final":
            answer.append(body)
        else:
            thoughts.append(body)
            thinking = True
    return Channels(thoughts, "\n".join(answer), thinking)


def _goes_on(text: str) -> bool:
    """Whether a message that the prompt began ends here, and another follows."""
    found = _NEXT.search(text)
    return bool(found and not text.count("`", 0, found.start()) % 2 and _HEADER.search(text, found.start()))


def _is_bare(text: str) -> bool:
    if _BARE_STARTS.match(text) or ("assistant" in text and _BARE_NEXT.search(text)):
        return True
    return text.startswith("analysis") and ("assistantfinal" in text or "assistantcommentary" in text)


def _with_tokens(header: re.Match[str]) -> str:
    to = header[1] or header[2]
    return f"<|channel|>{f'commentary to={to}' if to else header[3]}<|message|>"
