"""Reading the UCB values that a model wrote down."""

import math
import re

from knowdo.core.parsing import exact_option, numbers

TAG = "ucb_values"
_OPEN, _CLOSE = re.compile(rf"<{TAG}>", re.I), re.compile(rf"</{TAG}>|ACTION\s*[:=]", re.I)
_INFINITE = re.compile(r"\binf(?:inity|inite|ty)?\b|\u221e", re.I)
_REMARK = re.compile(r"(?<=[\w*$\u221e])[ \t]{1,9}(?:\([^()\n]*\)|(?:#|//).*)")
_OTHER_QUANTITY = re.compile(r"\b(?!ucb|value)[a-z]+\W*$", re.I)
_UNFINISHED = re.compile(r"\d\)*\s*[-+*/^]\s*[\w(.]|sqrt|\u221a|\bln\b|\bnan\b|undefined", re.I)
_WRAPPED = re.compile(r"^[\s{|]*(?:[-*\u2022]\s+|\d+[.)]\s+)?(?:UCB[\s_]*)?", re.I)
_LONGEST_ENTRY = 1000


def read_values(text: str, options: tuple[str, ...]) -> dict[str, float] | None:
    """The last values block, or None unless it gives a finished value for every option."""
    opened = [*_OPEN.finditer(text)]
    if not opened:
        return None
    values = {}
    block = _REMARK.sub("", _CLOSE.split(text[opened[-1].end() :], maxsplit=1)[0])
    names = "|".join(map(re.escape, options))
    for entry in re.split(
        rf"\n|[,;](?=\W{{0,9}}(?:UCB\W?|button )?(?:{names})\W{{0,4}}[:=])", block, flags=re.I
    ):
        entry = _WRAPPED.sub("", entry) if len(entry) <= _LONGEST_ENTRY else ""
        for joint in re.finditer(r"[:=|]", entry):
            option = exact_option(re.sub(r"\s+button\b", "", entry[: joint.start()]), options)
            if option is not None:
                values[option] = _value(entry[joint.end() :])
                break
    read = {option: value for option, value in values.items() if value is not None}
    return read if len(read) == len(options) else None


def _value(working: str) -> float | None:
    """The result of some working, which must be one number or involve infinity."""
    if infinite := _INFINITE.search(working):
        return -math.inf if working[: infinite.start()].endswith("-") else math.inf
    *steps, result = re.split(r"=|\u2248|~|->", working)
    if steps and _OTHER_QUANTITY.search(steps[-1].replace(")", "0")):  # as in "1.2, n=3"
        return None
    found = numbers(result)
    return found[0] if len(found) == 1 and not _UNFINISHED.search(result) else None
