"""The parts of a reply that bear on its answer: markers, retractions, denials and asides."""

import re
from dataclasses import dataclass

from knowdo.core.grading.languages import LETTER, pattern
from knowdo.core.grading.notation import BOLD, BOLD_END, BOX, MARKS, sentences

_DRESS = rf"[ *_{BOLD}{BOLD_END}]{{0,4}}"
_DECLARED = (
    rf"(?:^| )####(?= ?[-$\d])(?! ?\d\d?[.)] \S+ \S)|^A:(?=[^\n]*\s*\Z)|<(?:answer)>|\"(?:final_)?answer\" ?:"
    rf"|^[ #*_>{BOLD}-]{{0,8}}(?:(?!(?:wrong|incorrect|your)\b)\w+ ){{0,2}}"
    rf"(?:最终|最終|最終的な)?<answer>(?: fin\w+)?{_DRESS}(?:[:=]|$)"
)
_IN_PROSE = (
    r"(?<!this )(?<!that )(?<!your )(?<!wrong )(?<!correct )(?<!common )(?:correct )?(?<!incorrect )"
    rf"<answer>{_DRESS}(?:[:=](?![ {BOLD_END}]*\n.*\n)|(?:{LETTER}+ ){{0,3}}?<copula>:?)"
    r"(?!\W*(?:correct|right|wrong|incorrect|consistent|verified|reasonable|based)\b)"
)
_NEW_CLAUSE = r"[,;:] |\u2014| - (?=[^\d$(])|\. |<and>|<so>|\b(?:but|sondern|sino|mais)\b|而是"
_LEAD = rf"[\W{MARKS}]*(?:(?:but|and|oh|hmm|ah|let me|let's|to|just|please)\W+)*"


@dataclass(frozen=True)
class Marked:
    """What follows a marker of an answer, to the end of the sentence."""

    text: str
    start: int
    declared: bool
    """By a box or a label, not in prose."""


def marked(text: str, language: str) -> list[Marked]:
    """In the order of the text."""
    found = []
    for template in (_DECLARED, _IN_PROSE):
        for marker in [*pattern(language, template, re.I | re.M).finditer(text)][-20:]:
            rest = re.split(r'</answer>|, ?"\w+" ?:', text[marker.end() :], maxsplit=1)[0]
            rest = re.sub(f"^[^{BOLD}\n]*?{BOLD_END}", lambda open_: open_[0][:-1], rest)
            for first in sentences(rest)[:1]:
                found.append(Marked(first, marker.end(), template == _DECLARED))
    at = 0
    for sentence in sentences(text) if BOX in text else ():
        at = max(text.find(sentence, at), at)
        if BOX in sentence:
            found.append(Marked(sentence, at + sentence.rindex(BOX), True))
        at += len(sentence)
    return sorted(found, key=lambda one: (one.start, one.declared))


def retraction(text: str, language: str) -> tuple[int, bool] | None:
    """Where the last one ends, and whether it says outright that what came before is wrong."""
    opening = rf"(?:[.!?,;\n\u2014(]| -|\bbut\b|<copula>) ?{_LEAD}"
    outright = "(?:that|this|which|it|das)(?: answer)? ?<denial>|that's (?:wrong|incorrect|not right)"
    template = rf"{opening}(?:<retraction>(?![^.\n]{{0,24}}<note>)|(?P<outright>{outright}))"
    found = [*pattern(language, template).finditer(text)]
    return (found[-1].end(), bool(found[-1]["outright"])) if found else None


def clause_before(sentence: str, at: int, language: str) -> str:
    return pattern(language, _NEW_CLAUSE).split(sentence[max(at - 200, 0) : at])[-1]


def clause_after(sentence: str, at: int, language: str) -> str:
    return pattern(language, _NEW_CLAUSE).split(sentence[at : at + 200], maxsplit=1)[0]


def denied(sentence: str, start: int, end: int, language: str, question: str) -> bool:
    """As in "it is not 60" and "60 is wrong", but not in "those who do not play are 60"."""
    before = re.sub(rf"[{MARKS}$\"']+(?=\s|$)|[{MARKS}]", "", clause_before(sentence, start, language))
    # A question with a "not" of its own is answered with one: "She did not eat 5."
    reach = 0 if pattern(language, "(?!than)<negation>").search(question) else 2
    between = rf"(?: ?<copula>)?(?: (?!<copula>|only|just){LETTER}+){{0,{reach}}}"
    unsure = (
        rf"<negation> (?:think|believe|know|sure|say|tell)\b.*|(?!than)<negation>{between} ?"
        r"|(?<!no more )(?<!no less )<negation> ?|\u2260 ?"
    )
    if pattern(language, f"(?:{unsure})$").search(before):
        return True
    after = re.sub(f"[{MARKS}]", "", sentence[end : end + 60])
    return bool(pattern(language, r" ?(?:[^\s,.;]{1,2} ?)??<denial>").match(after))


def in_aside(sentence: str, at: int, language: str, computed: bool = False) -> bool:
    """Whether the place is in brackets or a subordinate clause. A result may stand in a condition."""
    before = sentence[:at]
    if before.count("(") > before.count(")"):
        return True
    opened = [*pattern(language, "<because>" if computed else "<because>|<if>").finditer(before)]
    if not opened:
        return False
    # A leading clause ends at its comma, and a trailing one runs on.
    leading = not re.search(r"\d", before[: opened[-1].start()])
    return not pattern(language, "[,;] |<so>" if leading else "<so>").search(before, opened[-1].end())


def is_remark(sentence: str, language: str) -> bool:
    """A question, a check, a note or an offer, which does not give the answer."""
    if sentence.rstrip(f" {MARKS})").endswith("?"):
        return True
    template = rf"^{_LEAD}(?:(?:double|quick|sanity)\W)?<note>|\b(?:let me know|feel free|hope)\b"
    return bool(pattern(language, template).search(sentence))


def draws_conclusion(sentence: str, language: str) -> bool:
    return bool(pattern(language, "<so>").search(sentence))
