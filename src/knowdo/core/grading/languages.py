"""Which language a text is in, and the function words of that language."""

import re
import tomllib
from functools import cache, lru_cache
from importlib.resources import files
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


@cache
def _table() -> dict[str, dict[str, str]]:
    return tomllib.loads(files(__package__).joinpath("languages.toml").read_text(encoding="utf-8"))


@cache
def _own(language: str, role: Role) -> str:
    if role not in ("and", "or"):
        return str(_table()[language][role])
    from babel import Locale

    pattern: str = Locale(language).list_patterns["or" if role == "or" else "standard"]["2"]
    return re.escape(pattern.format("", "").strip())


@cache
def words(language: str, role: Role) -> str:
    """A regular expression for them. English ones are included, since models mix them in."""
    return f"(?:{START}(?:{'|'.join(_own(one, role) for one in dict.fromkeys((language, 'en')))}){END})"


@cache
def pattern(language: str, template: str, flags: int = re.I) -> re.Pattern[str]:
    """The regular expression in which each `<role>` stands for the words with that role."""
    roles = "|".join((*_table()["en"], "and", "or"))
    return re.compile(re.sub(f"<({roles})>", lambda role: words(language, role[1]), template), flags)


@cache
def _common(language: str) -> re.Pattern[str]:
    return re.compile(f"{START}(?:{_own(language, 'common')}){END}", re.I)


@lru_cache(maxsize=256)
def detect(text: str) -> str | None:
    """By its script, or else by its commonest words; None if it has none of them."""
    if not text.isascii():
        for language in _OTHER_SCRIPTS:
            own = len(re.findall(_own(language, "common").rstrip("+"), text))
            if own and 8 * own > len(re.findall("[a-zA-Z]", text)):
                return language
    counts = {language: len(_common(language).findall(text[-600:])) for language in LATIN}
    return max(counts, key=counts.__getitem__) if any(counts.values()) else None
