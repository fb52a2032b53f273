"""A reply without its dress: LaTeX, Markdown, list numbers and other scripts' digits and punctuation."""

import re
import unicodedata
from itertools import accumulate

from knowdo.core.grading.languages import UNSPACED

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


def plain(text: str) -> str:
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
    return [one.strip() for one in _SENTENCE_END.split(text) if re.search(r"[^\W_]", one)]


def unmarked(text: str) -> str:
    return re.sub(f"[{MARKS}]", "", text)


def folded(text: str) -> str:
    """Without case and accents."""
    letters = unicodedata.normalize("NFKD", " ".join(text.split()).casefold())
    return unicodedata.normalize("NFC", re.sub("[\u0300-\u036f]", "", letters))
