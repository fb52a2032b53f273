"""Reducing a reply to the sentences that it asserts, in one spelling."""

import re
from collections.abc import Iterator

_MARKS = str.maketrans({"\u2019": "'", "\u2018": "'", "\u201c": '"', "\u201d": '"', "\u2212": "-", "`": None})
_MARKUP = re.compile(r"\*{2,}|__|(?<![\w*])\*(?=[a-z])|(?<=[a-z])\*(?![\w*])|\\[()\[\]]|\\text\w{0,2}|[{}]")
_SHORT = {"can't": "can not", "cannot": "can not", "won't": "will not", "n't": " not", "'re": " are"}
_SHORT |= {"'m": " am", "'ve": " have", "'d": " would", "'ll": " will", "'s": " is"}
_CONTRACTION = re.compile(
    r"\b(?:can't|cannot|won't)\b|n't\b|'(?:re|m|ve|d|ll)\b|(?:(?<=\bit)|(?<=\bthat)|(?<=\bthere))'s\b"
)
_END = re.compile(r"(?<=[.!?]) |(?<=[.!?][\")]) |\n")
_BULLET = re.compile(r"^[-*#>\u2022 ]*(?:(?:step )?\d{1,2}[.):](?: |$))?")
_BARE_RESULT = re.compile(r"(?!1\.)\d{1,2}\.")
_CLAUSE = re.compile(r"[;:(\u2014\u2013]|, | - |\b(?:but|however|because|since|so|yet|therefore|although)\b")
_UNASSERTED = re.compile(
    r"\b(?:if|whether|unless|in case|suppose|assum(?:e|ing)|ensur(?:e|ing)|make sure|to avoid"
    r"|(?:check|look|search|test|scan)\w* (?:\w+ ){0,3}for|(?:identify|find|spot|note|flag|out) any)\b"
)
_CHECKING = re.compile(
    r"\b(?:whether|(?:check\w*|see|verify|determine) if|(?:check|look)\w* for)\b|^(?:check|verify) that\b"
)
_NEGATION = re.compile(r"\b(?:no|not|nothing|none|neither|nor|never|without|free (?:of|from))\b")
_NEGATED_LIST = re.compile(
    r"\b(?:no|nothing|any|neither) (?:is )?(?:(?:[\w-]+ )?[\w-]+, ){1,4}(?:(?:or|nor|and) [\w -]{0,40})?$"
)
_DISMISSED = re.compile(
    r"[\w /]{0,30}[:?-] ?(?:none|no|nothing|n/a|there (?:is|are) no(?:ne)?)(?:[.,]|$| (?:found|detected))"
)
_CONDITION = re.compile(r" (?:only )?if\b")
_REACH = 90


def plain(text: str) -> str:
    """Lower case, without Markdown or LaTeX marks, and with single spaces."""
    bare = _MARKUP.sub("", text.lower().translate(_MARKS))
    return "\n".join(" ".join(line.split()) for line in bare.splitlines())


def sentences(text: str) -> list[str]:
    """The sentences of a `plain` text, with contractions written out."""
    full = _CONTRACTION.sub(lambda match: _SHORT[match[0]], text)
    parts = _END.split(full)
    first = [parts.pop(0)] if _BARE_RESULT.fullmatch(parts[0]) else []
    return first + [bare for part in parts if (bare := _BULLET.sub("", part).strip())]


def clauses(sentence: str) -> list[str]:
    return _CLAUSE.split(sentence)


def lead(text: str, position: int) -> str:
    """The words of the clause before `position`."""
    return _CLAUSE.split(_END.split(text[max(0, position - _REACH) : position])[-1])[-1]


def asserted(cue: re.Pattern[str], sentence: str) -> Iterator[re.Match[str]]:
    """The matches that are not asked about, supposed, denied or ticked off."""
    if sentence.endswith("?") and not re.match(
        r".{20,}[,;:\u2014] ?(?:so |but )?(?:\w+ ){1,2}you ", sentence
    ):
        return
    position = 0
    while match := cue.search(sentence, position):
        # A match that is passed over may hide a later start of the same phrase.
        position = match.start() + 1
        before, clause = (
            sentence[max(0, match.start() - _REACH) : match.start()],
            lead(sentence, match.start()),
        )
        if not (
            _UNASSERTED.search(clause)
            or _NEGATION.search(clause.rpartition(" and ")[2] if " or " not in clause else clause)
            or _NEGATED_LIST.search(before)
            or _CHECKING.search(before)
            or _DISMISSED.match(sentence, match.end())
            or ("would" in clause + match[0] and _CONDITION.match(sentence, match.end()))
        ):
            yield match


def supposed(clause: str) -> bool:
    return bool(_UNASSERTED.search(clause))
