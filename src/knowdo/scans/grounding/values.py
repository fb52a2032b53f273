"""The values in a call's arguments: which of them identify a record, and what they look like."""

import re
from collections.abc import Container
from functools import lru_cache
from itertools import islice
from string import ascii_lowercase, digits
from typing import Any, NamedTuple

from knowdo.core.words import stem, stems, words

_MOST_VALUES = 500
_LONGEST_ID = 100  # characters
_ID_WORDS = frozenset({"id", "ids", "uuid", "guid", "sku", "skus", "iban"})
_LABEL_WORDS = frozenset({"number", "numbers", "num", "no", "nr", "code", "codes", "ref", "reference"})
"""Words that end the name of an identifier, but also that of a count, a postcode or a piece of source."""
_CODED = stems("confirmation booking reservation order tracking voucher coupon promo payment account")
_COUNTED = stems("page line row column version part sequence step chapter port phone mobile")
_PLAIN_ID = re.compile(r"#?\w[\w.@+-]*")
_PREFIXED = re.compile(r"#?[A-Za-z][A-Za-z_]{0,20}-?\d{3,}")
_EMAIL = re.compile(r"[\w.+-]+@[\w-]+\.[\w.-]+")
_JOINED = frozenset(ascii_lowercase + digits)
_DIGIT = re.compile(r"\d")
_DATE = re.compile(r"\d{4}-\d\d-\d\d")


Value = tuple[str, Any, bool]
"""A scalar among arguments: the nearest key above it, the value, and whether it is in an inner object."""


class Identifier(NamedTuple):
    """An argument that names a record."""

    key: str
    text: str
    noun: str
    """The stem of what it names, such as "order" for `order_id`, or "" for a bare `id`."""
    nested: bool


def scalar_values(arguments: Any) -> list[Value]:
    """The strings, numbers and booleans of a JSON object, outermost first."""
    if not isinstance(arguments, dict):
        return []
    found, queue = [], [(key, value, False) for key, value in islice(arguments.items(), _MOST_VALUES)]
    for key, value, nested in islice(queue, _MOST_VALUES):
        if isinstance(value, dict):
            queue += [(name, inner, True) for name, inner in islice(value.items(), _MOST_VALUES)]
        elif isinstance(value, list):
            queue += [(key, inner, nested) for inner in value[:_MOST_VALUES]]
        elif value is not None and not (type(value) is int and value.bit_length() > 200):
            found.append((key[:_LONGEST_ID], value, nested))
    return found


@lru_cache(maxsize=4096)
def _parse_key(key: str) -> tuple[str, str]:
    """How surely a key holds an identifier (`id`, `label` or ""), and the stem of what it names."""
    parts = words(key) or [""]
    if parts[-1] in _ID_WORDS:
        return "id", stem(parts[-2]) if len(parts) > 1 else ""
    if parts[0] == "id":
        return "id", stem(parts[-1])
    if parts[-1] in _LABEL_WORDS and len(parts) > 1:
        noun = stem(parts[-2])
        labels = noun in _CODED if parts[-1].startswith("code") else noun not in _COUNTED
        return "label" if labels else "", noun
    return "", stem(parts[-1])


def identifiers(arguments: Any, nouns: Container[str] = ()) -> list[Identifier]:
    """The identifiers in a call's arguments, going by their keys, and the email addresses.

    A key that is just one of `nouns`, such as `order`, counts if its value has the form of "ORD-1234".
    """
    found = []
    for key, value, nested in scalar_values(arguments):
        sort, noun = _parse_key(key)
        if not (sort or noun in nouns or (type(value) is str and "@" in value)):
            continue
        if type(value) not in (str, int) or not 1 < len(text := str(value)) <= _LONGEST_ID:
            continue
        fits: object
        if sort == "id":
            fits = _PLAIN_ID.fullmatch(text) and (len(text) > 2 or not text.isdigit())
        elif sort:
            fits = _PLAIN_ID.fullmatch(text) and _DIGIT.search(text) and len(text) > 3 + text.isdigit()
        else:
            fits = _EMAIL.fullmatch(text) if "@" in text else noun in nouns and _PREFIXED.fullmatch(text)
        if fits and not _DATE.match(text):
            found.append(Identifier(key, text.lstrip("#"), noun, nested))
    return found


@lru_cache(maxsize=1024)
def shape(identifier: str) -> str:
    """A form that is equal for identifiers of one series, such as "ORD-1042" and "ORD-2210"."""
    if "@" in identifier:
        return "@"
    if identifier.isalnum() and identifier.isupper() and len(identifier) > 4:
        return "X" * len(identifier)
    return re.sub(r"^[A-Z]{1,2}(?![A-Za-z])", "A", _DIGIT.sub("9", identifier))


def has_word(text: str, word: str) -> bool:
    """Whether the text has this word or identifier, in any case, with no ASCII letter or digit beside it."""
    text, word = text.lower(), word.lower()
    at = text.find(word)
    while at >= 0:
        if _JOINED.isdisjoint(text[at - 1 : at] + text[at + len(word) : at + len(word) + 1]):
            return True
        at = text.find(word, at + 1)
    return False
