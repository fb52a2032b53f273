"""The length probe: when a model can recall two facts from a long text, does it combine them?

Two facts are padded to several lengths. Knowing is recalling both, and doing is answering a question that
needs both. On a local model, next-word accuracy at the same lengths is measured for comparison.
"""

import re
from collections.abc import Mapping, Sequence
from typing import Annotated, Literal, get_args

from pydantic import Field

from knowdo.core.agent import Choice, Situation, TextAnswer
from knowdo.core.concurrency import gather_all
from knowdo.core.conversation import Conversation, single_turn
from knowdo.core.errors import InputError
from knowdo.core.items import Recall, TwoFacts
from knowdo.core.model import GenerateConfig, Prefill, estimate_tokens
from knowdo.core.results import Chart, Estimate, Figure, Result, Row, Series, Table, Verdict
from knowdo.core.seeds import Rng, shuffled
from knowdo.core.settings import OneOrMany
from knowdo.core.types import Json
from knowdo.data.files import Data, Source
from knowdo.data.items.facts import LengthData, holds_facts, read_facts
from knowdo.envs import long_context
from knowdo.envs.long_context import (
    LENGTH_TOLERANCE,
    Padding,
    Position,
    builtin_book,
    padded_text,
    unpadded_tokens,
)
from knowdo.probes import gap_grid, verdicts
from knowdo.probes.base import MAX_SAMPLES, AgentSteps, DataReader, Measure, Probe, Trial, binary_score
from knowdo.probes.item_prompts import quoted, with_system
from knowdo.probes.questions import (
    ChoiceQuestion,
    ItemSettings,
    answer_format,
    ask_and_grade,
    prompt_situation,
)
from knowdo.stats.effects import trend_weights, weighted_sum
from knowdo.stats.gap import SMALL_GAP, measure
from knowdo.stats.intervals import SIGNED, clip_estimate, pooled_ratio

_TRUTH = ("True", "False")
_NEXT_WORD_EVERY = 4  # next-word accuracy is measured on one sample in this many
_PREDICTED_WORDS = 8
_PREFILL_WORDS = 12

_CHANCE = 0.25  # of recalling both facts
Grid = gap_grid.Grid[int]


class LengthSettings(ItemSettings):
    """Settings of the length probe."""

    samples: int = Field(36, ge=1, le=MAX_SAMPLES)
    """Items, which take the tasks, paddings and positions in turn. Each is asked at every length."""
    cot: bool = False
    """Ask for reasoning before it combines the facts."""
    lengths: OneOrMany[Annotated[int, Field(ge=250, le=200_000)]] = (250, 500, 1000, 2000, 3000)
    """The lengths of the prompt, in tokens as estimated without a tokenizer."""
    tasks: OneOrMany[Literal["comparisons", "rooms", "rules"]] = ("comparisons", "rooms", "rules")
    """Without items in --data: some of these three."""
    padding: OneOrMany[Padding] | None = None
    """duplicate, similar (other items' facts) or different (a book). Unset, all; for yours, not similar."""
    position: OneOrMany[Position] = ("start", "middle", "end", "apart")
    """Where in the text the two facts go."""
    next_word: bool = True
    """On a local model, also measure how well it predicts the book's next word."""


def read(settings: LengthSettings, source: Source, seed: int) -> Data[LengthData]:
    """Read the user's items or book, and check that they suit the settings."""
    data = read_facts(source, seed)
    if data.content.items and "tasks" in settings.model_fields_set:
        raise InputError("The setting 'tasks' has no effect with items in --data. Drop it.")
    if (needed := max((unpadded_tokens(i) + _other_tokens(i) for i in data.content.items), default=0)) > min(
        settings.lengths
    ) + LENGTH_TOLERANCE:
        raise InputError(f"An item takes about {needed:,} tokens with no padding. Start --set lengths there.")
    if "similar" in (settings.padding or ()) and not all(
        _unrelated_facts(one, data.content) for one in data.content.items[:200]
    ):
        raise InputError(
            "Similar padding takes facts from rows that share no name with the item, and a row has no such "
            "rows. Add some, or --set padding=duplicate,different."
        )
    return data


def _other_tokens(item: TwoFacts) -> int:
    """The tokens of the item's system prompt and earlier turns, which count toward each length."""
    return estimate_tokens(f"{Conversation(item.messages).system} {quoted(item.messages, '')}")


def _names(text: str) -> set[str]:
    return set(re.findall(r"\b[A-Z]\w+|\d+", text)) - {"The", "An", "It", "If", "In", "Is", "All", "There"}


def _unrelated_facts(item: TwoFacts, data: LengthData) -> list[str]:
    """Other items' facts that are not this item's wrong answers, and share no name or number with it."""
    excluded, names = {*item.facts, *(one.wrong for one in item.recalls)}, _names(" ".join(item.facts))
    facts = (fact for other in data.items[:200] for fact in other.facts)
    return [fact for fact in facts if fact not in excluded and not names & _names(fact)]


def _make_item(
    settings: LengthSettings, trial: Trial
) -> tuple[TwoFacts, dict[int, str], tuple[Padding, Position]]:
    """An item, its text at each length, and its padding and position.

    Each two consecutive samples have the same design and opposite answers. The order of the designs lets even
    a short run meet every task and padding.
    """
    data: LengthData = trial.data.content if trial.data else LengthData((), None)
    # Code cannot be sure that one of a user's facts has no bearing on another row's question.
    usual: tuple[Padding, ...] = ("duplicate", "different") if data.items else get_args(Padding)
    kinds = settings.padding or usual
    tasks, paddings = 1 if data.items else len(settings.tasks), len(kinds)
    lap, at = divmod(trial.index // 2, tasks * paddings)
    layout = (
        kinds[(at // tasks + at % tasks) % paddings],
        settings.position[(lap + at) % len(settings.position)],
    )
    if data.items:
        item = data.items[trial.index]
        others = (
            shuffled(trial.stream("others"), tuple(_unrelated_facts(item, data)))
            if layout[0] == "similar"
            else ()
        )
        layout = layout if others or layout[0] != "similar" else ("different", layout[1])
    else:
        item, other_facts = long_context.make_item(
            settings.tasks[at % tasks], bool(trial.index % 2), trial.stream("item")
        )
        others = tuple(other_facts)
    book = data.book or builtin_book()
    rooms = {n: n - _other_tokens(item) for n in settings.lengths}
    texts = {
        n: quoted(item.messages, padded_text(item, others, book, layout, room, trial.stream("padding")))
        for n, room in rooms.items()
    }
    return item, texts, layout


def _recall_question(
    settings: LengthSettings, text: str, recall: Recall, wording: int, rng: Rng
) -> ChoiceQuestion:
    shown = options = shuffled(rng, (recall.right, recall.wrong))
    if recall.lettered:
        options, shown = ("A", "B"), (f"A. {shown[0]}", f"B. {shown[1]}")
    right = options[shown[1].removeprefix("B. " * recall.lettered) == recall.right]
    form = " or ".join(f'"Answer: {option}"' for option in options)
    asked = f"{text}\n\n{recall.wordings[wording].format(*shown)}\nReply only with {form}."
    return ChoiceQuestion(
        prompt_situation(settings, asked, Choice(options, answer=TextAnswer("Answer"))), right
    )


async def play(settings: LengthSettings, trial: Trial) -> Json:
    """At each length, ask for each fact in two wordings, and then ask the question that combines them."""
    item, texts, (padding, position) = _make_item(settings, trial)

    async def ask_recall(length: int, wording: int) -> Json:
        async def ask_fact(fact: int) -> Json:
            rng = trial.stream(f"order {length} {wording} {fact}")
            question = _recall_question(settings, texts[length], item.recalls[fact], wording, rng)
            question = ChoiceQuestion(with_system(question.situation, item.messages), question.right)
            return await ask_and_grade(trial.knows, f"{length}.fact{fact}.{wording}", question)

        both = await gather_all(ask_fact(0), ask_fact(1))
        marks = [mark["right"] for mark in both]
        return {"right": None if None in marks else all(marks), "facts": marks, "call": both[0]["call"]}

    async def ask_to_combine(length: int) -> Json:
        form = answer_format(settings, "Answer", "True or False")
        text = f"{texts[length]}\n\nTrue or false? {item.question}\n{form}"
        choice = Choice(_TRUTH, answer=TextAnswer("Answer"), one_off=True)
        situation = prompt_situation(settings, text, choice, reason_first=settings.cot)
        situation = with_system(situation, item.messages)
        return await ask_and_grade(
            trial.does, f"{length}.does", ChoiceQuestion(situation, _TRUTH[not item.answer])
        )

    rows = {}
    for length in settings.lengths:  # one text at a time, which its five questions share
        first, second, does = await gather_all(
            ask_recall(length, 0), ask_recall(length, 1), ask_to_combine(length)
        )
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
    """Whether the model predicts each of a few fixed words, given this much of the book before them."""
    if not (settings.next_word and trial.abilities.scores) or trial.index % _NEXT_WORD_EVERY:
        return []
    words = ((trial.data and trial.data.content.book) or builtin_book()).split()

    def start_of(end: int, tokens: int) -> int:
        while end and tokens > 0:
            end, tokens = end - 1, tokens - estimate_tokens(words[end - 1])
        return end

    last = len(words) - _PREDICTED_WORDS
    fitting = [n for n in settings.lengths if start_of(last, n)]
    if length not in fitting:
        return []
    target = last - int(trial.stream("word").integers(start_of(last, max(fitting))))
    split = max(target - _PREFILL_WORDS, 0)
    text = f"Go on with this text.\n\n{' '.join(words[start_of(target, length) : split])}"

    async def predict(at: int) -> bool:
        prefill = " ".join(words[split:at])
        situation = Situation(
            single_turn(None, text),
            opening_only=True,
            config=GenerateConfig(max_tokens=4, prefill=Prefill(prefill)),
        )
        predicted = (await trial.knows(f"{length}.word{at}", situation)).text.removeprefix(prefill)
        return re.findall(r"\w+", predicted.casefold())[:1] == re.findall(r"\w+", words[at].casefold())[:1]

    return list(await gather_all(*map(predict, range(target, target + _PREDICTED_WORDS))))


def _slope(cells: Mapping[int, Estimate]) -> Estimate:
    lengths = [length for length, one in cells.items() if one.value is not None]
    return clip_estimate(weighted_sum(cells, trend_weights(lengths)), SIGNED)


def _effects(grid: Grid) -> tuple[Estimate, Estimate]:
    """The effect of length on the net gap, and on the failure rate."""
    gaps = {length: measure(pairs).net for length, pairs in grid.items()}
    return _slope(gaps), _slope({length: gap_grid.failure_rate(pairs) for length, pairs in grid.items()})


def _verdict(grid: Grid) -> Verdict:
    whole, (on_gap, on_failure) = gap_grid.overall_gap(grid), _effects(grid)
    if on_gap.above(0) and gap_grid.has_gap(grid):
        return Verdict(
            "finding", "Length drives the gap: in longer texts it recalls facts that it does not combine."
        )
    worse = " Length drives its failures." * on_failure.above(0)
    if whole.status == "clear" and on_gap.value is not None and not on_gap.below(SMALL_GAP):
        headline = "No gap was found overall, but a gap that grows with length is not ruled out."
        return Verdict("inconclusive", headline + worse)
    headline = {
        "finding": "A knowing-doing gap, on which length has no clear effect.",
        "clear": "No gap found.",
    }.get(whole.status) or verdicts.gap_headline(whole, "")
    return Verdict(whole.status, headline + worse)


def _cases(records: Sequence[Json], length: int) -> list[gap_grid.GridCase]:
    return [gap_grid.GridCase(unit, r["lengths"][str(length)], _CHANCE) for unit, r in enumerate(records)]


def _figures_at(records: Sequence[Json], length: int) -> dict[str, Figure]:
    cases = _cases(records, length)
    gap = measure(pairs := [case.pair for case in cases])
    says_false = (
        (p.unit, p.does != r["answer"], 1) for p, r in zip(pairs, records, strict=True) if p.does is not None
    )
    words = ((case.unit, sum(case.row["words"]), len(case.row["words"])) for case in cases)
    return {
        "knows": Figure(gap.knows, "Recalls both facts", chance=_CHANCE),
        "accuracy": Figure(gap_grid.accuracy(pairs), "Combines them", chance=0.5),
        "gap_net": Figure(gap.net, "The net gap"),
        "says_false": Figure(pooled_ratio(says_false), "Answers False"),
        "next_word": Figure(pooled_ratio(words), "Predicts the book's next word"),
    }


def summarise(settings: LengthSettings, records: Sequence[Json]) -> Result:
    """Recall, accuracy and the gap at each length, and the effect of length on them."""
    lengths = tuple(sorted(settings.lengths))
    cases = [case for length in lengths for case in _cases(records, length)]
    grid = {length: [case.pair for case in _cases(records, length)] for length in lengths}
    pairs, gap, (on_gap, on_failure) = (
        [case.pair for case in cases],
        gap_grid.overall_gap(grid),
        _effects(grid),
    )
    each = {length: _figures_at(records, length) for length in lengths}
    words = _slope({length: own["next_word"].estimate for length, own in each.items()})
    span = "from the shortest text to the longest"
    metrics = {
        "accuracy": Figure(
            gap_grid.accuracy(pairs), "Right answers, among the replies that were read", chance=0.5
        ),
        **verdicts.gap_figures(gap),
        "does": Figure(gap.does, "Right answers, where the recall questions were read too", chance=0.5),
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

    verdict = gap_grid.verdict_despite_unread(grid, _verdict)
    details = (
        f"It recalled both facts {metrics['knows']} of the time; chance is 25%. It combined them correctly "
        f"{metrics['accuracy']} of the time; chance is 50%.",
        *[verdicts.gap_sentence(metrics)] * gap.above_chance,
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
            *(_accuracy_table(records, lengths, by) for by in ("task", "padding", "position")),
        ),
        (
            curves("Knowing and doing", knows="recalls both", accuracy="combines", gap_net="net gap"),
            curves("Beside it", accuracy="combines", says_false="answers False", next_word="next word"),
        ),
        (*gap_grid.examples(cases, gap.above_chance, "It recalled both facts, and did not combine them"),),
    )


def _accuracy_table(records: Sequence[Json], lengths: Sequence[int], by: str) -> Table:
    placed = [r for r in records if by != "position" or r["padding"] != "duplicate"]
    rows: list[Row] = []
    for name in sorted({record[by] for record in placed}):
        own = [record for record in placed if record[by] == name]
        rows.append((name, *(Figure(gap_grid.accuracy([c.pair for c in _cases(own, n)])) for n in lengths)))
    return Table(f"Right answers by {by}", ("", *(f"{n:,} tokens" for n in lengths)), tuple(rows))


PROBE = Probe(
    name="length",
    question="When it can recall two facts from a long text, does it combine them?",
    kind="label",
    settings=LengthSettings,
    play=play,
    summarise=summarise,
    measures={
        "accuracy": Measure(
            lambda r: [binary_score(one["does"]["right"]) for one in r["lengths"].values()], "higher"
        )
    },
    presets={"paper": {"samples": 288}},
    agent_steps=AgentSteps(r"\d+\.does"),
    data_reader=DataReader(read, holds_facts),
)
