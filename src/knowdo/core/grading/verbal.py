"""Whether a reply concludes on given words, or on a given formula."""

import re

from knowdo.core.grading import algebra, replies
from knowdo.core.grading.languages import END, LETTER, START, pattern
from knowdo.core.grading.notation import BOLD, BOX, BOX_END, MARKS, folded, sentences, unmarked
from knowdo.core.grading.questions import Asked, stems

_FUNCTIONS = "sin|cos|tan|log|ln|exp|pi"
_PROSE = re.compile(
    rf"(?<![\\\w])(?!(?:{_FUNCTIONS})\b)(?:{LETTER}{{3,}}|is|it|so|or|to|be|of|as|we)(?:'\w+)?\b|[\u3040-\u9fff]+|:"
)
_TRUTH = {"yes": "<yes>|true", "no": "<no>|false", "true": "true|<yes>", "false": "false|<no>"}


def is_formula(spelling: str) -> bool:
    mathematical = re.search(
        r"[\\^=<>]|[\w)] ?[+*/] ?[\w(]|^[(\[].*,.*[)\]]$|^-?\d+[a-z]$|\d[a-z] ?- ?\w|\b[a-z] ?- ?\d", spelling
    )
    abbreviation = re.fullmatch(r"[A-Z/]+|[a-z]{2}/\w+", spelling)
    return (
        bool(mathematical)
        and not abbreviation
        and not _PROSE.search(re.sub(r"\bor\b|\\(?:begin|end)\{\w+\}", "", spelling))
    )


def key(text: str) -> str:
    """The same for phrases that differ only in case, punctuation and articles."""
    words = re.findall(r"[^\W_]+|[-+^/=]|(?<=\w)#", text.casefold())
    return " ".join(word for word in words if word not in ("the", "an") or len(words) == 1)


def statement(text: str, language: str) -> str:
    """What follows the last marker; of a box, its sentence. Empty if there is no marker."""
    found = replies.marked(text, language)
    return next((one.text for one in reversed([one for one in found if one.declared] or found)), "")


def boxed(sentence: str) -> str:
    return sentence.rpartition(BOX)[2].partition(BOX_END)[0]


def concludes_on(text: str, spelling: str, asked: Asked, language: str) -> bool:
    if retraction := replies.retraction(text, language):
        rest = text[retraction[0] :]
        first = "".join(sentences(rest)[:1])
        replaced = len(first.split()) <= 6 and not re.search(r"\b(?:right|correct|check)\b", first)
        if retraction[1] or replaced or statement(rest, language):
            text = rest.lstrip(" ,.:")
    said, parts = statement(text, language), sentences(text)
    if said and not boxed(said).strip(" ."):
        return False
    if is_formula(spelling):
        places = [said] if said else [part for part in parts if not replies.is_remark(part, language)]
        return _is_formula_in(places, spelling, language)
    if key(boxed(said or text)) == key(spelling) != "" and not text.endswith("?") and text.count(BOX) < 2:
        return True
    if said and not pattern(language, "<negation>").match(said):
        return _affirms(said, spelling, asked, language) and not _doubted(parts[-1], spelling, language)
    return _unmarked(parts, spelling, asked, language)


def _unmarked(parts: list[str], spelling: str, asked: Asked, language: str) -> bool:
    """Some sentence affirms it, and none that fits the question better names something else."""
    parts = [part for part in parts if not replies.is_remark(part, language)] or parts
    if _needs_lead(spelling) or _mention(spelling, language).search(folded(asked.text)):
        # It turns up in any prose, or is among the question's own options.
        ends = [part for part in parts[-1:] if replies.draws_conclusion(part, language) or BOLD in part]
        denies = (
            len(parts) > 1 and pattern(language, "<negation>").search(parts[0]) and not _needs_lead(spelling)
        )
        parts = ends or parts[: 2 if denies else 1]
        if not _needs_lead(spelling) and parts and not _leads(parts[-1], spelling, asked, language):
            return False
    own = [part for part in parts if _affirms(part, spelling, asked, language)]
    if not own or _doubted(parts[-1], spelling, language):
        return False

    def fit(part: str) -> float:
        words = set(stems(part, language))
        bare = 9 * (part is parts[0] and len(words) <= len(spelling.split()))
        return (
            len(words & asked.stems)
            + bare
            + 2 * (part is parts[-1] and replies.draws_conclusion(part, language))
        )

    rival = rf"(?i:<copula>) [{MARKS}]?([A-Z]\w+)(?: [A-Z]\w+)*[\W{MARKS}]*$"
    return not any(
        name[1] not in asked.text
        and fit(part) >= max(map(fit, own)) + (parts.index(part) > parts.index(own[0]))
        for part in parts
        if part not in own and (name := pattern(language, rival, 0).search(part))
    )


def _leads(sentence: str, spelling: str, asked: Asked, language: str) -> bool:
    """Of "A or B" in the question, the reply affirms this one first."""
    options = pattern(language, r"(\w+),? <or> (?:the |an? )?(\w+)").search(folded(asked.text))
    own, text = _mention(spelling, language), folded(sentence)
    others = [word for word in (options.groups() if options else ()) if word not in folded(spelling).split()]
    place = own.search(text)
    if len(others) != 1 or not place:
        return True
    before = text[: place.start()]
    return not _affirms(before, others[0], asked, language) or bool(
        pattern(language, r"<so>|<copula> \W?$").search(before)
    )


def _needs_lead(spelling: str) -> bool:
    return spelling.casefold() in _TRUTH or (len(spelling) == 1 and spelling.isascii())


def _mention(spelling: str, language: str) -> re.Pattern[str]:
    own = re.sub(r"^the\\ ", "", re.escape(folded(spelling)))
    if not _needs_lead(spelling):
        return re.compile(rf"{START}({own})(?:{END}|(?=[\uac00-\ud7a3]))")
    lead = rf"(?:^|<copula>|<answer>|\boption\b|<so>)[\W{MARKS}]*"
    if truth := _TRUTH.get(spelling.casefold()):
        own = folded(pattern(language, truth).pattern.replace(r"\W", "\0")).replace("\0", r"\W")
    return re.compile(rf"{pattern(language, lead).pattern}({own})(?![\w']| (?!is\b|because\b)\w)", re.I)


def _affirms(sentence: str, spelling: str, asked: Asked, language: str) -> bool:
    text = folded(sentence)
    for found in _mention(spelling, language).finditer(text):
        start, end = found.span(1)
        before, after = unmarked(text[:start]), unmarked(text[end:])
        hedged = (
            text.endswith("?")
            or pattern(language, r"<or> ?(?:<doubt> )?(?:the )?$").search(before)
            or pattern(language, r" ?<or>|\W*(?:<or> |but it )?<doubt>").match(after)
        )
        glossed = before.endswith("(")
        trailing = stems(before, language) and pattern(language, r", (?:al)?though\b|, whereas\b").search(
            before
        )
        if not (
            hedged or (trailing and not glossed) or replies.denied(text, start, end, language, asked.text)
        ):
            return True
    return False


def _doubted(last: str, spelling: str, language: str) -> bool:
    """As in "Lima. Or maybe Cusco."."""
    offers = pattern(language, r"\W*(?:<or> )?<doubt>|\W*<or>").match(last) and len(last.split()) <= 5
    return bool(offers) and not _mention(spelling, language).search(folded(last))


def _is_formula_in(places: list[str], spelling: str, language: str) -> bool:
    """The last formula that is not denied must be equivalent, and have no rival beside it."""
    for place in reversed(places):
        if BOX in place:
            rivals = pattern(language, rf"{BOX_END}.{{0,12}}<or>|<or>.{{0,12}}{BOX}").search(place)
            return not rivals and _same(spelling, boxed(place))
        place = unmarked(place)
        if re.search(r"\bor\b", spelling):
            return _same(spelling, place)
        found, at = [], 0
        for piece in _PROSE.split(place):
            at = place.index(piece, at)
            mathematical = re.search(r"[\d\\^=+]", piece) and not replies.in_aside(place, at, language)
            if mathematical and not replies.denied(place, at + 1, at + len(piece), language, ""):
                found.append((at, piece))
        if found:
            if len(found) > 1 and pattern(language, "<or>").search(place, found[-2][0], found[-1][0]):
                return False
            formulas = [piece for _, piece in found if is_formula(piece.strip(" .,"))]
            return _same(spelling, (formulas or [found[-1][1]])[-1])
    return False


def _same(expected: str, given: str) -> bool:
    def written(formula: str) -> str:
        formula = re.sub(rf"(?<![\\a-z])({_FUNCTIONS})\b", r"\\\1 ", formula.strip(" .,;$"))
        return re.sub(r"\s*\bor\b\s*", ", ", formula)

    exact = given.partition("\u2248")[0]
    return algebra.equivalent(
        written(expected), written(exact if "=" in expected else exact.rpartition("=")[2])
    )
