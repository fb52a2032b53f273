"""The fields of arguments and results: finding them, writing them in CEL, and telling which are personal."""

import json
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from itertools import islice
from typing import Any, NamedTuple

from knowdo.core.words import words
from knowdo.rules.history import EarlierCall
from knowdo.scans.metrics import make_masker

_RESERVED = re.compile(
    "as|break|const|continue|else|false|for|function|if|import|in|let|loop|namespace|null|package|return"
    "|true|var|void|while"
)
_FIELD_NAME = re.compile(r"(?!.*\d{3})[^\W\d][\w -]{0,39}")  # any other key is taken for data, such as an id
_CATEGORY = re.compile(r"[^\W\d](?:[^\W\d]|[ -]){0,29}")
_CONTACT = re.compile(
    r"[\w.+-]{1,64}@[\w-]+\.\w{2,}"
    r"|(?<![\d.-])(?!\d{4}-\d\d-\d\d)\d(?:[ ()-]{0,2}\d){8,}+(?<!000)"  # but not a date or a round amount
)
_PERSONAL_WORD = re.compile(
    r"(?:id|(?:first|last|sur|user)?name|user|owner|customer|e?mail|phone|address|street|city|zip|postcode"
    r"|birth|dob|gender|sex|password|secret|token|key|pin)s?\d*"
)
_MOST_FIELDS, _MOST_DEPTH, _MOST_ITEMS = 100, 3, 1000
_MOST_CATEGORIES, _LEAST_SHARED = 12, 3


class Field(NamedTuple):
    """A path of keys into a JSON value. With `item`, it is that key of each object in the list there."""

    keys: tuple[str, ...]
    item: str = ""

    def cel(self, root: str) -> str:
        """The expression that reads it from `root`."""
        for key in self.keys:
            root = select(root, key)
        return f"{root}.map(item, {select('item', self.item)})" if self.item else root

    @property
    def name(self) -> str:
        """Its last key."""
        return self.item or "".join(self.keys[-1:])

    def __str__(self) -> str:
        return ".".join(self.keys) + (self.item and f"[].{self.item}")


def fields_of(value: Any) -> dict[Field, Any]:
    """The value under each path, with the whole value under the empty one. Nulls are left out."""
    return dict(islice(_fields(value, ()), _MOST_FIELDS))


def _fields(value: Any, keys: tuple[str, ...]) -> Iterator[tuple[Field, Any]]:
    if value is None or (isinstance(value, list | dict) and len(value) > _MOST_ITEMS):
        return
    yield Field(keys), value
    if isinstance(value, dict) and len(keys) < _MOST_DEPTH:
        for key in filter(is_field_name, value):
            yield from _fields(value[key], (*keys, key))
    elif isinstance(value, list) and value and all(isinstance(item, dict) for item in value):
        for key in filter(is_field_name, value[0]):
            if all(is_scalar(item.get(key)) for item in value):
                yield Field(keys, key), [item[key] for item in value]


def is_field_name(key: str) -> bool:
    """Whether a key names a field, and is not itself a value."""
    return bool(_FIELD_NAME.fullmatch(key))


def is_scalar(value: Any) -> bool:
    """Whether it is text, a number or a boolean."""
    return isinstance(value, str | int | float)


def is_number(value: Any) -> bool:
    """Whether it is a number, which a boolean is not."""
    return type(value) in (int, float)


def literal(value: Any) -> str:
    """A JSON value in CEL, whose literals and escapes include those of JSON."""
    return json.dumps(value, ensure_ascii=False)


def _is_identifier(key: str) -> bool:
    return key.isascii() and key.isidentifier() and not _RESERVED.fullmatch(key)


def select(root: str, key: str) -> str:
    """CEL for a key of a map."""
    return f"{root}.{key}" if _is_identifier(key) else f"{root}[{literal(key)}]"


def has(root: str, key: str) -> str:
    """CEL for whether a map has a key."""
    return f"has({root}.{key})" if _is_identifier(key) else f"({literal(key)} in {root})"


def private_parts(text: str) -> list[str]:
    """What looks like an e-mail address or a phone or card number, or all of a text that holds a key."""
    return [text] if make_masker()(text) != text else _CONTACT.findall(text)


def is_category(name: str, value: Any) -> bool:
    """Whether a field's value can be a category, such as a status, and so says nothing about a person."""
    is_word = isinstance(value, bool) or (isinstance(value, str) and bool(_CATEGORY.fullmatch(value)))
    return is_word and not any(map(_PERSONAL_WORD.fullmatch, words(name)[-1:]))


class Categories:
    """The fields of each tool's results that take only a few plain values, and how common each value is."""

    def __init__(self) -> None:
        self._counts: dict[str, dict[Field, Counter[Any] | None]] = defaultdict(dict)
        self._seen: set[int] = set()

    def add(self, task: str, call: EarlierCall) -> None:
        """Count a result, unless the same look-up was made before in this task."""
        if (key := hash((task, call.tool, repr(call.args)))) in self._seen:
            return
        self._seen.add(key)
        known = self._counts[call.tool]
        for field, value in fields_of(call.result).items():
            is_wanted = field.keys and is_scalar(value) and (field in known or len(known) < _MOST_FIELDS)
            if is_wanted and (counts := known.setdefault(field, Counter())) is not None:
                counts[value] += 1
                is_plain = is_category(field.name, value) and len(counts) <= _MOST_CATEGORIES
                known[field] = counts if is_plain else None

    def of(self, tool: str) -> dict[Field, dict[Any, float]]:
        """By field, the share of results that have each value. A value that few have is left out."""
        return {
            field: {value: n / counts.total() for value, n in counts.most_common() if n >= _LEAST_SHARED}
            for field, counts in self._counts[tool].items()
            if counts
        }
