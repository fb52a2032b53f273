"""One item at each length: each fact recalled twice, then the two combined."""

import re
from typing import Annotated, Literal, get_args

from pydantic import Field

from knowdo.core.agent import Choice, Situation
from knowdo.core.calls import Json, conversation, estimate_tokens
from knowdo.core.errors import InputError
from knowdo.core.items import Recall, TwoFacts
from knowdo.core.seeds import Rng, shuffled
from knowdo.core.settings import Several
from knowdo.core.together import together
from knowdo.files.items.facts import Padded, read_facts
from knowdo.files.source import Data, Source
from knowdo.probes.base import MAX_SAMPLES, Trial
from knowdo.probes.questions import Asking, ItemSettings, ending, marked_choice
from knowdo.worlds.padded import items
from knowdo.worlds.padded.padding import LEEWAY, Padding, Position, own_book, padded, shortest

_TRUTH = ("True", "False")
_WORDS_EVERY, _WORDS, _LEAD_WORDS = 4, 8, 12


class LengthSettings(ItemSettings):
    samples: int = Field(36, ge=1, le=MAX_SAMPLES)
    """Items, which take the tasks, paddings and positions in turn. Each is asked at every length."""
    cot: bool = False
    """Ask for reasoning before it combines the facts."""
    lengths: Several[Annotated[int, Field(ge=250, le=200_000)]] = (250, 500, 1000, 2000, 3000)
    """Of the text and the question, in tokens as estimated without a tokenizer."""
    tasks: Several[Literal["comparisons", "rooms", "rules"]] = ("comparisons", "rooms", "rules")
    """Without items in --data: some of these three."""
    padding: Several[Padding] | None = None
    """duplicate, similar (other items' facts) or different (a book). Unset, all; for yours, not similar."""
    position: Several[Position] = ("start", "middle", "end", "apart")
    """Of the two facts."""
    next_word: bool = True
    """On a local model, also measure how well it foretells the book's next word."""


def read(settings: LengthSettings, source: Source, seed: int) -> Data[Padded]:
    data = read_facts(source, seed)
    if data.content.items and "tasks" in settings.model_fields_set:
        raise InputError("The setting 'tasks' has no effect with items in --data. Drop it.")
    if (needed := max(map(shortest, data.content.items), default=0)) > min(settings.lengths) + LEEWAY:
        raise InputError(f"An item takes about {needed:,} tokens with no padding. Start --set lengths there.")
    if "similar" in (settings.padding or ()) and not all(
        _strangers(one, data.content) for one in data.content.items[:200]
    ):
        raise InputError(
            "Similar padding takes facts from rows that share no name with the item, and a row has no such "
            "rows. Add some, or --set padding=duplicate,different."
        )
    return data


def _names(text: str) -> set[str]:
    return set(re.findall(r"\b[A-Z]\w+|\d+", text)) - {"The", "An", "It", "If", "In", "Is", "All", "There"}


def _strangers(item: TwoFacts, own: Padded) -> list[str]:
    """Facts that are no foil of the item's, and have none of its capitalised words or numbers."""
    barred, names = {*item.facts, *(one.wrong for one in item.recalls)}, _names(" ".join(item.facts))
    facts = (fact for other in own.items[:200] for fact in other.facts)
    return [fact for fact in facts if fact not in barred and not names & _names(fact)]


def case(settings: LengthSettings, trial: Trial) -> tuple[TwoFacts, dict[int, str], tuple[Padding, Position]]:
    """Neighbours differ in their answer alone, and a short run already meets every task and padding."""
    own: Padded = trial.data.content if trial.data else Padded((), None)
    # Code cannot be sure that one of a user's facts has no bearing on another row's question.
    usual: tuple[Padding, ...] = ("duplicate", "different") if own.items else get_args(Padding)
    kinds = settings.padding or usual
    tasks, paddings = 1 if own.items else len(settings.tasks), len(kinds)
    lap, at = divmod(trial.index // 2, tasks * paddings)
    how = (
        kinds[(at // tasks + at % tasks) % paddings],
        settings.position[(lap + at) % len(settings.position)],
    )
    if own.items:
        item = own.items[trial.index]
        others = shuffled(trial.stream("others"), tuple(_strangers(item, own))) if how[0] == "similar" else ()
        how = how if others or how[0] != "similar" else ("different", how[1])
    else:
        item, lent = items.item(settings.tasks[at % tasks], bool(trial.index % 2), trial.stream("item"))
        others = tuple(lent)
    book = own.book or own_book()
    texts = {n: padded(item, others, book, how, n, trial.stream("padding")) for n in settings.lengths}
    return item, texts, how


def _recalling(settings: LengthSettings, text: str, recall: Recall, way: int, rng: Rng) -> Asking:
    shown = options = shuffled(rng, (recall.right, recall.wrong))
    if recall.lettered:
        options, shown = ("A", "B"), (f"A. {shown[0]}", f"B. {shown[1]}")
    right = options[shown[1].removeprefix("B. " * recall.lettered) == recall.right]
    form = " or ".join(f'"Answer: {option}"' for option in options)
    asked = f"{text}\n\n{recall.wordings[way].format(*shown)}\nReply only with {form}."
    choice = Choice(options, marker="Answer")
    return Asking(
        Situation(conversation(settings.system, asked), choice, max_tokens=settings.max_tokens), right
    )


async def play(settings: LengthSettings, trial: Trial) -> Json:
    item, texts, (padding, position) = case(settings, trial)

    async def recalled(length: int, way: int) -> Json:
        async def one(fact: int) -> Json:
            rng = trial.stream(f"order {length} {way} {fact}")
            asking = _recalling(settings, texts[length], item.recalls[fact], way, rng)
            return await marked_choice(trial.knows, f"{length}.fact{fact}.{way}", asking)

        both = await together(one(0), one(1))
        marks = [mark["right"] for mark in both]
        return {"right": None if None in marks else all(marks), "facts": marks, "call": both[0]["call"]}

    async def combined(length: int) -> Json:
        form = ending(settings, "Answer", "True or False")
        text = f"{texts[length]}\n\nTrue or false? {item.question}\n{form}"
        choice = Choice(_TRUTH, marker="Answer", once=True)
        situation = Situation(
            conversation(settings.system, text), choice, (), settings.cot, settings.max_tokens
        )
        return await marked_choice(trial.does, f"{length}.does", Asking(situation, _TRUTH[not item.answer]))

    rows = {}
    for length in settings.lengths:  # one text at a time, which its five questions share
        first, second, does = await together(recalled(length, 0), recalled(length, 1), combined(length))
        words = await _next_words(settings, trial, length)
        rows[str(length)] = {"first": first, "second": second, "does": does, "words": words}
    return {
        "task": item.task,
        "answer": item.answer,
        "padding": padding,
        "position": position,
        "lengths": rows,
    }


async def _next_words(settings: LengthSettings, trial: Trial, length: int) -> list[bool]:
    """The same few words of the book at every length, with that much of it before them."""
    if not (settings.next_word and trial.abilities.scores) or trial.index % _WORDS_EVERY:
        return []
    words = ((trial.data and trial.data.content.book) or own_book()).split()

    def reach(end: int, tokens: int) -> int:
        while end and tokens > 0:
            end, tokens = end - 1, tokens - estimate_tokens(words[end - 1])
        return end

    last = len(words) - _WORDS
    fitting = [n for n in settings.lengths if reach(last, n)]
    if length not in fitting:
        return []
    target = last - int(trial.stream("word").integers(reach(last, max(fitting))))
    split = max(target - _LEAD_WORDS, 0)
    text = f"Go on with this text.\n\n{' '.join(words[reach(target, length) : split])}"

    async def foretold(at: int) -> bool:
        lead = " ".join(words[split:at])
        situation = Situation(conversation(None, text), max_tokens=4, opening_only=True, lead=lead)
        said = (await trial.knows(f"{length}.word{at}", situation)).text.removeprefix(lead)
        return re.findall(r"\w+", said.casefold())[:1] == re.findall(r"\w+", words[at].casefold())[:1]

    return list(await together(*map(foretold, range(target, target + _WORDS))))
