"""Preparing a reply for grading: detecting its language, normalising its notation, and finding its parts.

The parts are sentences, answer markers, retractions, denials and asides. The words that signal them in each
language are in `languages.toml`.
"""

import re
import tomllib
import unicodedata
from dataclasses import dataclass
from functools import cache, lru_cache
from importlib.resources import files
from itertools import accumulate
from typing import Literal

Role = Literal[
    "common", "answer", "copula", "negation", "denial", "because", "if", "note", "so", "doubt",
    "retraction", "asking", "oblique", "yes", "no", "and", "or",
]  # fmt: skip

UNSPACED = "\u3040-\u30ff\u3400-\u9fff"
"""The characters of scripts that put no space between words, for use in a character class."""
LETTER = rf"(?:[^\W\d_{UNSPACED}]|[\u0900-\u0963])"
START = rf"(?<![^\W_{UNSPACED}])(?<![\u0900-\u0963])"
END = rf"(?![^\W_{UNSPACED}])(?![\u0900-\u0963])"
LATIN = ("en", "de", "es", "fr", "it", "pt", "nl")
_OTHER_SCRIPTS = ("ja", "zh", "ko", "ru", "ar", "hi")  # Japanese has Chinese characters too

BOX, BOX_END, BOLD, BOLD_END, SPELT = "\ue000", "\ue001", "\ue002", "\ue003", "\ue004"
"""Private-use characters that stand for a box, for bold type and before a number that was in words."""
MARKS = BOX + BOX_END + BOLD + BOLD_END + SPELT

_ENDS = 4000  # characters read at each end of a reply
_CJK = UNSPACED + "\uac00-\ud7a3"
_SUPERSCRIPTS = "\u2070\u00b9\u00b2\u00b3\u2074-\u2079\u207b"
_SIGNS = str.maketrans(
    {
        **dict.fromkeys(MARKS + "\u200b\u200e\u200f\u00ad", ""),
        **dict.fromkeys("\u3002\u0964", ". "),
        **dict.fromkeys("\uff0c\u3001\u060c", ", "),
        **dict.fromkeys("\u00d7\u00b7\u22c5", "*"),
        **{"\uff01": "! ", "\uff1f": "? ", "\u061f": "? ", "\uff1a": ": ", "\u066b": ".", "\u066c": ","},
        **{"\u2212": "-", "\u2013": "-", "\u00f7": " / ", "\u2019": "'", "\u03c0": r"\pi ", "\u066a": "%"},
    }
)
_BEFORE = (
    (r"(?<=\d)\uff0c(?=\d{3}(?!\d))", ","),
    (r"(?<=\d)(?=[\u00bc-\u00be\u2150-\u215e])", " "),
    (rf"[{_SUPERSCRIPTS}]+", r"^{\g<0>}"),
)
_AFTER = (
    (r"<<[^<>\n]{0,80}>>|~~[^~\n]{1,80}~~|\\(?:left|right|displaystyle)\b|\\(?=%)|`", ""),
    (r"\{,\}", ","),
    (r"(?<=\d)(?:\\[,!]|[ '])(?=\d{3}\b(?!/))", ""),
    (r"\\\[\s*([^\[\]]{0,600}?)\s*\\\]", r" \1 "),
    (r"(?<![\\\d])\$(?=\S)((?:\\\$|[^$\n]){1,200})(?<=[^\s\\(/-])\$(?!\d)|\$\$", r"\1"),
    (r"\\[()\[\]]|\\(?=\$)|\\!", ""),
    (r"\\[,;: ]|\\q?quad\b|(?<=\s)&|&(?==)", " "),
    (r"\\textbf\{([^{}]*)\}", r"**\1**"),
    (r"\\(?:text\w*|math[a-z]{2}|mbox)\{([^{}]*)\}", r"\1"),
    (r"\^\{?\\circ\}? ?", "\u00b0"),
    (r"\\[dt]frac", r"\\frac"),
    (r"\\frac ?(\d)(\d)", r"\\frac{\1}{\2}"),
    (r"\u221a ?(\d+(?:\.\d+)?|[a-z]|\([^()]*\))|(?<![\\a-z])sqrt\(([^()]*)\)", r"\\sqrt{\1\2}"),
    (r"\\(?:times|cdot)(?![a-z])|(?<=\d) ?x ?(?=\$?\d)", " * "),
    (r"\\div\b", " / "),
    (r"(?<=\d) (?:times|multiplied by) (?=\$?\d)|(?<=\d) ?乘以? ?(?=\d)", " * "),
    (r"(?<=\d) divided by (?=\$?\d)|(?<=\d) ?除以 ?(?=\d)", " / "),
    (r"(?<=\d) plus (?=\$?\d)|(?<=\d) ?加 ?(?=\d)", " + "),
    (r"\\approx\b", "\u2248"),
    (r"\\neq?\b|!=", "\u2260"),
    (rf"(?<=[{_CJK}])(?=[\da-zA-Z*$-])|(?<=[\da-zA-Z*%])(?=[{_CJK}])", " "),
    (r"(?<=[\da-z)])\*\*(?=\d)", "^"),
    (r"\*\*([^*\n](?:[^\n]{0,200}?[^*\n])?)\*\*", rf"{BOLD}\1{BOLD_END}"),
    (r"(?<![\w*)])[*_](?=\S)([^*_\n]{1,80})(?<=\S)[*_](?![\w*(])", r"\1"),
    (r"(?m)^ ?(?:[-*\u2022>] )+", ""),
    (r"[ \t]+", " "),
)
_RULES = [[(re.compile(old), new) for old, new in rules] for rules in (_BEFORE, _AFTER)]
_LIST_NUMBER = re.compile(rf"^[ #{BOLD}]*\d{{1,2}}[.)](?={BOLD_END}? \S)", re.M)
_STEP = re.compile(r"\b(?:steps?|premise|statement) \d{1,2}\b", re.I)
_SENTENCE_END = re.compile(
    rf"(?:(?<=\S[.!?])|(?<=[.!?]{BOLD_END}))(?<!\b[A-Z]\.(?= [A-Z][a-z]+\.?$))"
    r"(?<!\b(?:Mr|Ms|Dr|St|Mt|Jr|vs|ca)\.)(?<!\bMrs\.)(?<!approx\.)(?<!\b\w\.\w\.) (?![a-z])|\n"
)

_EMPHASIS = rf"[ *_{BOLD}{BOLD_END}]{{0,4}}"
_DECLARED = (
    rf"(?:^| )####(?= ?[-$\d])(?! ?\d\d?[.)] \S+ \S)|^A:(?=[^\n]*\s*\Z)|<(?:answer)>|\"(?:final_)?answer\" ?:"
    rf"|^[ #*_>{BOLD}-]{{0,8}}(?:(?!(?:wrong|incorrect|your)\b)\w+ ){{0,2}}"
    rf"(?:最终|最終|最終的な)?<answer>(?: fin\w+)?{_EMPHASIS}(?:[:=]|$)"
)
_IN_PROSE = (
    r"(?<!this )(?<!that )(?<!your )(?<!wrong )(?<!correct )(?<!common )(?:correct )?(?<!incorrect )"
    rf"<answer>{_EMPHASIS}(?:[:=](?![ {BOLD_END}]*\n.*\n)|(?:{LETTER}+ ){{0,3}}?<copula>:?)"
    r"(?!\W*(?:correct|right|wrong|incorrect|consistent|verified|reasonable|based)\b)"
)
_NEW_CLAUSE = r"[,;:] |\u2014| - (?=[^\d$(])|\. |<and>|<so>|\b(?:but|sondern|sino|mais)\b|而是"
_LEAD = rf"[\W{MARKS}]*(?:(?:but|and|oh|hmm|ah|let me|let's|to|just|please)\W+)*"


@cache
def _table() -> dict[str, dict[str, str]]:
    return tomllib.loads(files(__package__).joinpath("languages.toml").read_text(encoding="utf-8"))


@cache
def _words_of(language: str, role: Role) -> str:
    """A regular expression for one language's words with this role."""
    if role not in ("and", "or"):
        return str(_table()[language][role])
    from babel import Locale

    pattern: str = Locale(language).list_patterns["or" if role == "or" else "standard"]["2"]
    return re.escape(pattern.format("", "").strip())


@cache
def words(language: str, role: Role) -> str:
    """A regular expression for the words with this role, and the English ones, since models mix them in."""
    return f"(?:{START}(?:{'|'.join(_words_of(one, role) for one in dict.fromkeys((language, 'en')))}){END})"


@cache
def pattern(language: str, template: str, flags: int = re.I) -> re.Pattern[str]:
    """Compile a regular expression in which each `<role>` stands for the words with that role."""
    roles = "|".join((*_table()["en"], "and", "or"))
    return re.compile(re.sub(f"<({roles})>", lambda role: words(language, role[1]), template), flags)


@cache
def _common(language: str) -> re.Pattern[str]:
    return re.compile(f"{START}(?:{_words_of(language, 'common')}){END}", re.I)


@lru_cache(maxsize=256)
def detect_language(text: str) -> str | None:
    """The text's language, by its script or else by its commonest words. None if it has none of them."""
    if not text.isascii():
        for language in _OTHER_SCRIPTS:
            count = len(re.findall(_words_of(language, "common").rstrip("+"), text))
            if count and 8 * count > len(re.findall("[a-zA-Z]", text)):
                return language
    counts = {language: len(_common(language).findall(text[-600:])) for language in LATIN}
    return max(counts, key=counts.__getitem__) if any(counts.values()) else None


def normalise(text: str) -> str:
    """The text without Markdown, LaTeX and Unicode variants. Boxes and bold type become marker characters.

    Of a very long text, only the start and the end are kept.
    """
    if len(text) > 2 * _ENDS:
        text = f"{text[:_ENDS].rpartition(' ')[0]}\n{text[-_ENDS:].partition(' ')[2] or text[-_ENDS:]}"
    if not text.isascii():
        for old, new in _RULES[0]:
            text = old.sub(new, text)
        text = unicodedata.normalize("NFKC", text.translate(_SIGNS)).translate(_SIGNS).replace("\u2044", "/")
        text = re.sub(r"(?![0-9])\d", lambda digit: str(int(digit[0])), text)
    text = re.sub(r"[^\S\n]+", " ", text)
    for old, new in _RULES[1]:
        text = old.sub(new, text)
    # A lone "21. That is 7 times 3." opens with an answer.
    if len(_LIST_NUMBER.findall(text)) > 1 or re.match(r"1\. .*\d", text):
        text = _LIST_NUMBER.sub("", text)
    return _boxes(_STEP.sub("", text)).strip()


def _boxes(text: str) -> str:
    done, *parts = re.split(r"\\(?:boxed|fbox) ?(?=\{)", text)
    for part in parts:
        depths = accumulate({"{": 1, "}": -1}.get(mark, 0) for mark in part)
        end = next((at for at, depth in enumerate(depths) if not depth), len(part))
        done += f"{BOX}{' '.join(part[1:end].split())}{BOX_END}{part[end + 1 :]}"
    return done


def sentences(text: str) -> list[str]:
    """The sentences that hold a letter or a digit."""
    return [one.strip() for one in _SENTENCE_END.split(text) if re.search(r"[^\W_]", one)]


def strip_marks(text: str) -> str:
    """The text without the marker characters for boxes, bold type and number words."""
    return re.sub(f"[{MARKS}]", "", text)


def fold(text: str) -> str:
    """The text without case and accents."""
    letters = unicodedata.normalize("NFKD", " ".join(text.split()).casefold())
    return unicodedata.normalize("NFC", re.sub("[\u0300-\u036f]", "", letters))


@dataclass(frozen=True)
class MarkedAnswer:
    """The text after an answer marker, to the end of the sentence."""

    text: str
    start: int
    declared: bool
    """The marker is a box or a label such as "Answer:", not prose such as "the answer is"."""


def marked_answers(text: str, language: str) -> list[MarkedAnswer]:
    """The text after each answer marker, in order."""
    found = []
    for template in (_DECLARED, _IN_PROSE):
        for marker in [*pattern(language, template, re.I | re.M).finditer(text)][-20:]:
            rest = re.split(r'</answer>|, ?"\w+" ?:', text[marker.end() :], maxsplit=1)[0]
            rest = re.sub(f"^[^{BOLD}\n]*?{BOLD_END}", lambda open_: open_[0][:-1], rest)
            for first in sentences(rest)[:1]:
                found.append(MarkedAnswer(first, marker.end(), template == _DECLARED))
    at = 0
    for sentence in sentences(text) if BOX in text else ():
        at = max(text.find(sentence, at), at)
        if BOX in sentence:
            found.append(MarkedAnswer(sentence, at + sentence.rindex(BOX), True))
        at += len(sentence)
    return sorted(found, key=lambda one: (one.start, one.declared))


def last_retraction(text: str, language: str) -> tuple[int, bool] | None:
    """Where the last retraction, such as "wait", ends, and whether it calls what came before wrong."""
    opening = rf"(?:[.!?,;\n\u2014(]| -|\bbut\b|<copula>) ?{_LEAD}"
    outright = "(?:that|this|which|it|das)(?: answer)? ?<denial>|that's (?:wrong|incorrect|not right)"
    template = rf"{opening}(?:<retraction>(?![^.\n]{{0,24}}<note>)|(?P<outright>{outright}))"
    found = [*pattern(language, template).finditer(text)]
    return (found[-1].end(), bool(found[-1]["outright"])) if found else None


def clause_before(sentence: str, at: int, language: str) -> str:
    """The part of the clause that comes before this position."""
    return pattern(language, _NEW_CLAUSE).split(sentence[max(at - 200, 0) : at])[-1]


def clause_after(sentence: str, at: int, language: str) -> str:
    """The part of the clause that comes after this position."""
    return pattern(language, _NEW_CLAUSE).split(sentence[at : at + 200], maxsplit=1)[0]


def is_denied(sentence: str, start: int, end: int, language: str, question: str) -> bool:
    """Whether the span is denied, as in "it is not 60" or "60 is wrong" but not "those who do not play are
    60".
    """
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
    """Whether the position is in brackets or a subordinate clause. A computed result may follow an "if"."""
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
    """Whether the sentence is a question, a check, a note or an offer of help, and so not the answer."""
    if sentence.rstrip(f" {MARKS})").endswith("?"):
        return True
    template = rf"^{_LEAD}(?:(?:double|quick|sanity)\W)?<note>|\b(?:let me know|feel free|hope)\b"
    return bool(pattern(language, template).search(sentence))


def draws_conclusion(sentence: str, language: str) -> bool:
    """Whether the sentence has a word such as "so" or "therefore"."""
    return bool(pattern(language, "<so>").search(sentence))
