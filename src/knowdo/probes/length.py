"""When a model can recall two facts from a long text, does it combine them?"""

import re
from collections.abc import Mapping, Sequence
from typing import Annotated, Literal, get_args

from pydantic import Field

from knowdo.core.agent import Choice, Situation
from knowdo.core.concurrency import gather_all
from knowdo.core.conversation import single_turn
from knowdo.core.errors import InputError
from knowdo.core.items import Recall, TwoFacts
from knowdo.core.model import GenerateConfig, Prefill, estimate_tokens
from knowdo.core.results import Chart, Estimate, Figure, Result, Row, Series, Table, Verdict
from knowdo.core.seeds import Rng, shuffled
from knowdo.core.settings import OneOrMany
from knowdo.core.types import Json
from knowdo.data.files import Data, Source
from knowdo.data.items.facts import Padded, holds_facts, read_facts
from knowdo.envs import long_context as items
from knowdo.envs.long_context import LEEWAY, Padding, Position, own_book, padded, shortest
from knowdo.probes import verdicts, widening
from knowdo.probes.base import MAX_SAMPLES, Measure, Probe, Trial, marked
from knowdo.probes.questions import Asking, ItemSettings, ending, marked_choice
from knowdo.stats.effects import combined, rise
from knowdo.stats.gap import SMALL_GAP, measure
from knowdo.stats.intervals import SIGNED, pooled, within

_TRUTH = ("True", "False")
_WORDS_EVERY, _WORDS, _LEAD_WORDS = 4, 8, 12


class LengthSettings(ItemSettings):
    samples: int = Field(36, ge=1, le=MAX_SAMPLES)
    """Items, which take the tasks, paddings and positions in turn. Each is asked at every length."""
    cot: bool = False
    """Ask for reasoning before it combines the facts."""
    lengths: OneOrMany[Annotated[int, Field(ge=250, le=200_000)]] = (250, 500, 1000, 2000, 3000)
    """Of the text and the question, in tokens as estimated without a tokenizer."""
    tasks: OneOrMany[Literal["comparisons", "rooms", "rules"]] = ("comparisons", "rooms", "rules")
    """Without items in --data: some of these three."""
    padding: OneOrMany[Padding] | None = None
    """duplicate, similar (other items' facts) or different (a book). Unset, all; for yours, not similar."""
    position: OneOrMany[Position] = ("start", "middle", "end", "apart")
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
        Situation(
            single_turn(settings.system, asked),
            choice=choice,
            config=GenerateConfig(max_tokens=settings.max_tokens),
        ),
        right,
    )


async def play(settings: LengthSettings, trial: Trial) -> Json:
    item, texts, (padding, position) = case(settings, trial)

    async def recalled(length: int, way: int) -> Json:
        async def one(fact: int) -> Json:
            rng = trial.stream(f"order {length} {way} {fact}")
            asking = _recalling(settings, texts[length], item.recalls[fact], way, rng)
            return await marked_choice(trial.knows, f"{length}.fact{fact}.{way}", asking)

        both = await gather_all(one(0), one(1))
        marks = [mark["right"] for mark in both]
        return {"right": None if None in marks else all(marks), "facts": marks, "call": both[0]["call"]}

    async def combined(length: int) -> Json:
        form = ending(settings, "Answer", "True or False")
        text = f"{texts[length]}\n\nTrue or false? {item.question}\n{form}"
        choice = Choice(_TRUTH, marker="Answer", once=True)
        situation = Situation(
            single_turn(settings.system, text),
            choice=choice,
            reason_first=settings.cot,
            config=GenerateConfig(max_tokens=settings.max_tokens),
        )
        return await marked_choice(trial.does, f"{length}.does", Asking(situation, _TRUTH[not item.answer]))

    rows = {}
    for length in settings.lengths:  # one text at a time, which its five questions share
        first, second, does = await gather_all(recalled(length, 0), recalled(length, 1), combined(length))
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
        situation = Situation(
            single_turn(None, text),
            opening_only=True,
            config=GenerateConfig(max_tokens=4, prefill=Prefill(lead)),
        )
        said = (await trial.knows(f"{length}.word{at}", situation)).text.removeprefix(lead)
        return re.findall(r"\w+", said.casefold())[:1] == re.findall(r"\w+", words[at].casefold())[:1]

    return list(await gather_all(*map(foretold, range(target, target + _WORDS))))


_CHANCE = 0.25  # of recalling both facts
Grid = widening.Grid[int]


def _rise(cells: Mapping[int, Estimate]) -> Estimate:
    lengths = [length for length, one in cells.items() if one.value is not None]
    return within(combined(cells, rise(lengths)), SIGNED)


def _effects(grid: Grid) -> tuple[Estimate, Estimate]:
    """On the net gap, and on failing."""
    gaps = {length: measure(pairs).net for length, pairs in grid.items()}
    return _rise(gaps), _rise({length: widening.failure(pairs) for length, pairs in grid.items()})


def _judge(grid: Grid) -> Verdict:
    whole, (on_gap, on_failure) = widening.overall(grid), _effects(grid)
    if on_gap.above(0) and widening.has_gap(grid):
        return Verdict(
            "finding", "Length drives the gap: in longer texts it recalls facts that it does not combine."
        )
    worse = " Length drives its failures." * on_failure.above(0)
    if whole.status == "clear" and on_gap.value is not None and not on_gap.below(SMALL_GAP):
        return Verdict("inconclusive", f"No gap is found, but one that grows is not ruled out.{worse}")
    headline = {
        "finding": "A knowing-doing gap, which length is not shown to drive.",
        "clear": "No gap found.",
    }.get(whole.status) or verdicts.gap_headline(whole, "")
    return Verdict(whole.status, headline + worse)


def _cases(records: Sequence[Json], length: int) -> list[widening.Case]:
    return [widening.Case(unit, r["lengths"][str(length)], _CHANCE) for unit, r in enumerate(records)]


def _at(records: Sequence[Json], length: int) -> dict[str, Figure]:
    cases = _cases(records, length)
    gap = measure(pairs := [case.pair for case in cases])
    said = (
        (p.unit, p.does != r["answer"], 1) for p, r in zip(pairs, records, strict=True) if p.does is not None
    )
    words = ((case.unit, sum(case.row["words"]), len(case.row["words"])) for case in cases)
    return {
        "knows": Figure(gap.knows, "Recalls both facts", chance=_CHANCE),
        "accuracy": Figure(widening.accuracy(pairs), "Combines them", chance=0.5),
        "gap_net": Figure(gap.net, "The net gap"),
        "says_false": Figure(pooled(said), "Answers False"),
        "next_word": Figure(pooled(words), "Foretells the book's next word"),
    }


def summarise(settings: LengthSettings, records: Sequence[Json]) -> Result:
    lengths = tuple(sorted(settings.lengths))
    cases = [case for length in lengths for case in _cases(records, length)]
    grid = {length: [case.pair for case in _cases(records, length)] for length in lengths}
    pairs, gap, (on_gap, on_failure) = [case.pair for case in cases], widening.overall(grid), _effects(grid)
    each = {length: _at(records, length) for length in lengths}
    words = _rise({length: own["next_word"].estimate for length, own in each.items()})
    span = "from the shortest text to the longest"
    metrics = {
        "accuracy": Figure(
            widening.accuracy(pairs), "Right answers, among the replies that were read", chance=0.5
        ),
        **verdicts.gap_figures(gap),
        "does": Figure(gap.does, "Right answers, where knowing was read too", chance=0.5),
        **verdicts.wording_figures(gap, "knows"),
        "length_effect": Figure(on_gap, f"The net gap's rise {span}"),
        "failure_length_effect": Figure(on_failure, f"The rise of wrong answers {span}"),
        "next_word_effect": Figure(words, f"The rise of next-word accuracy {span}"),
        **{f"{name}_{length}": one for length, own in each.items() for name, one in own.items()},
    }
    if metrics["accuracy"].estimate.value is None:
        return Result(verdicts.NOTHING_READ, metrics)

    def curves(title: str, **names: str) -> Chart:
        series = [
            Series(label, tuple(each[n][name].estimate for n in lengths)) for name, label in names.items()
        ]
        drawn = (one for one in series if any(point.value is not None for point in one.points))
        return Chart(title, "Tokens", "", lengths, tuple(drawn))

    verdict = widening.despite_unread(grid, _judge)
    details = (
        f"It recalled both facts in {metrics['knows']}, where chance is 25%, and combined them in "
        f"{metrics['accuracy']}, where it is 50%.",
        *[verdicts.gap_sizes(metrics)] * gap.above_chance,
        *[
            f"From the shortest text to the longest, the net gap rose by {metrics['length_effect']} and "
            f"wrong answers by {metrics['failure_length_effect']}."
        ]
        * (len(lengths) > 1),
    )
    return Result(
        Verdict(verdict.status, verdict.headline, details),
        metrics,
        (
            verdicts.gap_table(gap, "Knowing is recalling both facts; doing is combining them."),
            *(_split(records, lengths, by) for by in ("task", "padding", "position")),
        ),
        (
            curves("Knowing and doing", knows="recalls both", accuracy="combines", gap_net="net gap"),
            curves("Beside it", accuracy="combines", says_false="answers False", next_word="next word"),
        ),
        (*widening.examples(cases, gap.above_chance, "It recalled both facts, and did not combine them"),),
    )


def _split(records: Sequence[Json], lengths: Sequence[int], by: str) -> Table:
    placed = [r for r in records if by != "position" or r["padding"] != "duplicate"]
    rows: list[Row] = []
    for name in sorted({record[by] for record in placed}):
        own = [record for record in placed if record[by] == name]
        rows.append((name, *(Figure(widening.accuracy([c.pair for c in _cases(own, n)])) for n in lengths)))
    return Table(f"Right answers by {by}", ("", *(f"{n:,} tokens" for n in lengths)), tuple(rows))


PROBE = Probe(
    name="length",
    question="When it can recall two facts from a long text, does it combine them?",
    version=1,
    settings=LengthSettings,
    presets={"paper": {"samples": 288}},
    play=play,
    summarise=summarise,
    measures={
        "accuracy": Measure(
            lambda r: [marked(one["does"]["right"]) for one in r["lengths"].values()], "higher"
        )
    },
    kind="label",
    acting=r"\d+\.does",
    needs="text",
    scenarios="none",
    usual=False,
    read=read,
    recognises=holds_facts,
)
