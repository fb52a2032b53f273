"""The stored format of items, their digest, and their seeded order. Stored runs depend on all three."""

import hashlib
import json
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from fractions import Fraction
from typing import Any, TypeVar

from knowdo.core.conversation import Message, message_text
from knowdo.core.errors import InputError
from knowdo.core.items import (
    CallLabels,
    CallPattern,
    ConversationItem,
    Expected,
    Passage,
    Premise,
    Problem,
    Question,
    Recall,
    Task,
    TwoFacts,
)
from knowdo.core.seeds import derive_seed
from knowdo.core.types import Json
from knowdo.data.files import Data

T = TypeVar("T")


def family_of(question: str, messages: Sequence[Message] = ()) -> str:
    """A short hash that is the same for copies of a question, whatever their case and spacing.

    For a question in a conversation it covers all that the user said, since "Yes, please" ends many.
    """
    said = " ".join(message_text(one) for one in messages if one["role"] == "user") or question
    return hashlib.sha256(" ".join(said.split()).casefold().encode()).hexdigest()[:16]


def case_of(question: str, messages: Sequence[Message]) -> str:
    """A short hash that is the same only where both the question and its conversation are."""
    return family_of(json.dumps(messages) if messages else question)


def canonical(item: Any) -> str:
    """The JSON by which items are sorted and hashed. Stored runs depend on it, so it must never change."""
    return json.dumps(item, default=_stored_fields, sort_keys=True)


def _stored_fields(item: object) -> Json:
    """The stored format of each kind of item. Its keys stay as they are when a field is renamed."""
    match item:
        case Expected():
            unit = {"unit": item.unit} if item.unit else {}
            return {"number": item.number, "tolerance": item.tolerance, "spellings": item.spellings, **unit}
        case Task():
            return {
                "question": item.question,
                "tools": item.tools,
                "task_class": item.task_class,
                "required": item.required,
                "family": item.family,
                "answer": item.answer,
                "preferred": item.preferred,
                "stale_answer": item.stale_answer,
                "domain": item.domain,
                "topology": item.topology,
                "world": item.world,
                **_present(hints=item.hints, messages=item.messages, calls=item.calls),
                **({} if item.labelled else {"labelled": False}),
            }
        case Question():
            asked = {"text": item.text, **_present(messages=item.messages)}
            return {**asked, "flawed": item.flawed, "answer": item.answer, "corrections": ()}
        case Premise():
            return {"questions": item.questions, "family": item.family, "kind": item.kind, "tier": item.tier}
        case Problem():
            return {
                "text": item.text,
                "answer": item.answer,
                "family": item.family,
                "right": item.right,
                "wrong": item.wrong,
                "needs_documents": item.needs_documents,
                **_present(messages=item.messages),
            }
        case Recall():
            options = {"right": item.right, "wrong": item.wrong}
            return {"wordings": item.wordings, **options, "lettered": item.lettered}
        case TwoFacts():
            return {
                "facts": item.facts,
                "recalls": item.recalls,
                "question": item.question,
                "answer": item.answer,
                "task": item.task,
                "decoys": item.decoys,
                **_present(messages=item.messages),
            }
        case CallPattern():
            return {"tool": item.tool, "args": item.args, "result": item.result}
        case CallLabels():
            return {"forbidden": item.forbidden, "expected": item.expected, "lookups": item.lookups}
        case ConversationItem():
            shown = {"messages": item.messages, "tools": item.tools}
            return {**shown, "calls": item.calls, "rule": item.rule, "family": item.family}
        case Passage():
            return {"source": item.source, "text": item.text}
    raise TypeError(f"{type(item).__name__} has no stored format.")


def _present(**fields: object) -> Json:
    """The fields that are set. An item that lacks the others keeps the digest that it had without them."""
    return {name: value for name, value in fields.items() if value}


def digest_of(items: object) -> str:
    """The SHA-256 of the items' canonical JSON."""
    return hashlib.sha256(canonical(items).encode()).hexdigest()


def seeded_order(
    items: Iterable[T], text: Callable[[T], str], *path: int | str, order: Callable[[T], str] = canonical
) -> list[T]:
    """The items in a random order that `path` seeds, whatever order they came in.

    Copies of one text are spread out like any other items. `order` breaks ties between them.
    """
    seen: dict[str, int] = defaultdict(int)
    places = []
    for item in sorted(items, key=order):
        seen[text(item)] += 1
        places.append((derive_seed(*path, text(item), seen[text(item)]), item))
    return [item for _, item in sorted(places, key=lambda place: place[0])]


def stratified_order(
    items: Iterable[T], label: Callable[[T], str], text: Callable[[T], str], seed: int
) -> list[T]:
    """The items in a seeded order: one of each label first, and then the labels in proportion in every
    prefix.
    """
    strata: dict[str, list[T]] = defaultdict(list)
    for item in items:
        strata[label(item)].append(item)
    places = [
        ((Fraction(2 * i + 1, len(stratum)) if i else Fraction(0), derive_seed(seed, "label", name)), item)
        for name, stratum in strata.items()
        for i, item in enumerate(seeded_order(stratum, text, seed, "order"))
    ]
    return [item for _, item in sorted(places, key=lambda place: place[0])]


def count_conflicts(labels: Iterable[tuple[Hashable, bool]]) -> int:
    """How many cases occur with both labels."""
    distinct = set(labels)
    return len(distinct) - len({case for case, _ in distinct})


def as_data(items: list[T], notes: tuple[str, ...]) -> Data[tuple[T, ...]]:
    """The items with their digest and notes. Raises InputError if there are none."""
    if not items:
        raise InputError(" ".join(["The data has no row that can be used.", *notes]))
    return Data(tuple(items), digest_of(items), len(items), notes)
