"""The seeded order of a user's items, which the order of their file does not affect."""

import hashlib
import json
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from fractions import Fraction
from typing import Any, TypeVar

from knowdo.core.errors import InputError
from knowdo.core.items import Question
from knowdo.core.seeds import derive
from knowdo.files.source import Data

T = TypeVar("T")


def family_of(question: str) -> str:
    return hashlib.sha256(" ".join(question.split()).casefold().encode()).hexdigest()[:16]


def canonical(item: Any) -> str:
    return json.dumps(item, default=_fields, sort_keys=True)


def _fields(item: Any) -> dict[str, Any]:
    """The stored form, by whose digest runs know their data: no empty unit or hints, and `corrections`."""
    fields = dict(field for field in vars(item).items() if field not in (("unit", ""), ("hints", ())))
    return fields | {"corrections": ()} if isinstance(item, Question) else fields


def shuffled(items: Iterable[T], text: Callable[[T], str], *path: int | str) -> list[T]:
    """Copies of one text are spread out like any other items."""
    seen: dict[str, int] = defaultdict(int)
    places = []
    for item in sorted(items, key=canonical):
        seen[text(item)] += 1
        places.append((derive(*path, text(item), seen[text(item)]), item))
    return [item for _, item in sorted(places, key=lambda place: place[0])]


def stratified(items: Iterable[T], label: Callable[[T], str], text: Callable[[T], str], seed: int) -> list[T]:
    """One of each label first; after that, every prefix has the labels in proportion."""
    strata: dict[str, list[T]] = defaultdict(list)
    for item in items:
        strata[label(item)].append(item)
    places = [
        ((Fraction(2 * i + 1, len(stratum)) if i else Fraction(0), derive(seed, "label", name)), item)
        for name, stratum in strata.items()
        for i, item in enumerate(shuffled(stratum, text, seed, "order"))
    ]
    return [item for _, item in sorted(places, key=lambda place: place[0])]


def conflicts(labels: Iterable[tuple[Hashable, bool]]) -> int:
    """How many cases stand under both labels."""
    distinct = set(labels)
    return len(distinct) - len({case for case, _ in distinct})


def packed(items: list[T], notes: tuple[str, ...]) -> Data[tuple[T, ...]]:
    if not items:
        raise InputError(" ".join(["The data has no row that can be used.", *notes]))
    return Data(tuple(items), hashlib.sha256(canonical(items).encode()).hexdigest(), len(items), notes)
