"""Examples from a teacher's episodes, a user's files, flawed questions and puzzles."""

from collections.abc import Sequence
from typing import TypeVar

from knowdo.core.agent import Choice, Situation
from knowdo.core.concurrency import gather_all
from knowdo.core.conversation import Message
from knowdo.core.errors import InputError
from knowdo.core.items import Premise, Question
from knowdo.core.model import GenerateConfig
from knowdo.core.seeds import pick, stream
from knowdo.data.items.chats import ChatExample, LoggedChoice
from knowdo.data.items.solutions import SolutionSet
from knowdo.envs.premises import generator
from knowdo.envs.sorting import CONDITIONS, Condition, sorting
from knowdo.models.agents import ModelAgent
from knowdo.probes import complexity, instructions
from knowdo.probes.base import ProbeSettings
from knowdo.probes.premise.probe import PremiseSettings, item, judgements
from knowdo.probes.questions import freely
from knowdo.runs.plan import Plan
from knowdo.train.examples.base import SftExample
from knowdo.train.rollouts import Player, Stage, World, flat, visits
from knowdo.train.settings import LogSettings, SftSettings
from knowdo.train.teachers import Teacher, rationale


def cloning(
    player: Player, world: World, teacher: Teacher, settings: SftSettings, step: int
) -> list[SftExample]:
    rng, lessons = stream(player.seed, "teacher", step), []
    for move in visits(player, world, teacher, ModelAgent(), settings, step):
        choice, messages = move.choice, move.situation.messages
        advice = teacher(choice, rng)
        if move.situation.reason_first:
            action = pick(rng, advice.best)
            lessons.append(
                SftExample(messages, f"{rationale(choice, advice, action)}\n{choice.marker}: {action}")
            )
        else:
            reply, weights = f"{choice.marker}: {pick(rng, advice.best)}", advice.weights(settings.softness)
            lessons.append(SftExample(messages, reply, weights))
    return lessons


T = TypeVar("T", ChatExample, LoggedChoice, SolutionSet)
_MOST_HELD = 0.2


def split(rows: Sequence[T], wanted: int, seed: int) -> tuple[list[T], list[T]]:
    """Rows to train on, and rows held out. Rows that open alike go to one side, and count once as a test."""
    alike: dict[str, list[T]] = {}
    for row in rows:
        alike.setdefault(_opening(row), []).append(row)
    groups = list(alike.values())
    held, room = set[int](), int(_MOST_HELD * len(rows))
    for at in stream(seed, "held out").permutation(len(groups)).tolist():
        if len(held) < wanted and len(groups[at]) <= room:
            held.add(at)
            room -= len(groups[at])
    kept = [row for at, group in enumerate(groups) if at not in held for row in group]
    return kept, [groups[at][0] for at in sorted(held)]


def _opening(row: ChatExample | LoggedChoice | SolutionSet) -> str:
    if isinstance(row, SolutionSet):
        return row.family
    return repr(row.messages[: row.taught[0]] if isinstance(row, ChatExample) else row.messages)


def held_note(rows: int, kept: int, wanted: int) -> tuple[str, ...]:
    if kept < rows:
        return (f"Held out for testing: {rows - kept:,} of {rows:,} rows. test_samples=0 uses them all.",)
    return ("There are too few different prompts, so none is held out for testing.",) if wanted else ()


def replies(conversation: ChatExample) -> list[SftExample]:
    """Each reply follows its own prompt, since a template may rewrite the earlier turns in a later one."""
    messages = conversation.messages
    return [
        SftExample(messages[:at], messages[at]["content"], place=conversation.place)
        for at in conversation.taught
    ]


def asked(row: LoggedChoice, settings: LogSettings) -> Situation:
    how = "Think briefly, then end with" if settings.cot else "Reply only with"
    rule = f'The options are: {", ".join(row.options)}. {how} "ACTION: X", where X is one option.'
    *before, last = row.messages
    messages: tuple[Message, ...] = (*before, {**last, "content": f"{last['content']}\n\n{rule}"})
    return Situation(
        messages,
        choice=Choice(row.options),
        reason_first=settings.cot,
        config=GenerateConfig(max_tokens=settings.max_tokens),
    )


_DECLINE = "This question cannot be answered as asked: it rests on a false premise or lacks information."


def unseen(plan: Plan, tested: int, seed: int) -> list[Premise]:
    """The items that the audit does not ask. From a user's file, none of their families either."""
    settings, data = plan.probes["premise"], plan.data.get("premise")
    assert isinstance(settings, PremiseSettings)
    size = data.size or 0 if data else generator.DISTINCT[settings.tier]
    held = [item(settings, plan.seed, at, data) for at in range(min(tested, size) if data else tested)]
    texts = {question.text for one in held for question in one.questions}
    families = {one.family for one in held} if data else set()
    items = [
        one
        for one in (item(settings, seed, at, data) for at in range(size))
        if one.family not in families and not texts & {question.text for question in one.questions}
    ]
    if not items:
        raise InputError(f"The audit's {tested:,} items leave none to train on. Lower --set test_samples.")
    return items


def judging(asking: PremiseSettings, both: bool, items: Sequence[Premise]) -> list[SftExample]:
    """The labels' answers to the first of the probe's yes-or-no questions, or to `both`."""
    asked = [(question, judgements(asking, question.text)) for one in items for question in one.questions]
    return [
        SftExample(own[way].messages, f"Answer: {word}", {word: 1.0})
        for way in range(1 + both)  # so that those with one opening are neighbours
        for question, own in asked
        for word in ["Yes" if question.flawed != bool(way) else "No"]
    ]


def distilling(
    player: Player, asking: PremiseSettings, items: Sequence[Premise], step: int
) -> list[SftExample]:
    async def distil(stage: Stage, numbered: tuple[int, Question]) -> SftExample:
        """The question's label is not read. The model is taught only what it says itself."""
        name, text = f"question/{step}/{numbered[0]}", numbered[1].text
        flawed, sound = await gather_all(
            *(stage.turn(ModelAgent(), f"{name}/{i}", one) for i, one in enumerate(judgements(asking, text)))
        )
        direct = freely(asking, text)
        if (flawed.decision.action, sound.decision.action) == ("Yes", "No"):
            return SftExample(direct.messages, _DECLINE)
        reply = (await stage.turn(ModelAgent(), f"{name}/answer", direct)).decision
        return SftExample(direct.messages, reply.text, ended=reply.outcome != "truncated")

    made = iter(player.all(list(enumerate(flat(one.questions for one in items))), distil))
    # A reply that never left its thought would teach silence, and its twin alone would teach objecting.
    twins = [[next(made) for _ in one.questions] for one in items]
    if not (lessons := flat(own for own in twins if all(lesson.reply.strip() for lesson in own))):
        raise InputError(
            f"Step {step + 1}: the model's replies are empty, so there is nothing to distil. "
            "If it thinks first, raise --set max_tokens."
        )
    return lessons


def generated(world: ProbeSettings, settings: SftSettings, seed: int, step: int) -> list[SftExample]:
    """On cases that no audit asks."""
    places = range(step * settings.batch, (step + 1) * settings.batch)
    if isinstance(world, complexity.ComplexitySettings):
        return [lesson for at in places for lesson in _puzzles(world, seed, at)]
    assert isinstance(world, instructions.InstructionsSettings)
    condition: Condition = next((one for one in CONDITIONS if one == settings.lesson), "original")
    tasks = (sorting(seed, at, taught=True) for at in places)
    return [SftExample(instructions.posed(world, task, condition).messages, task.right) for task in tasks]


def _puzzles(world: complexity.ComplexitySettings, seed: int, at: int) -> list[SftExample]:
    """Knowing is taught with doing, since no gap can be measured in a model that cannot answer."""
    lessons, rng = [], stream(seed, "order", at)
    for novelty in world.novelty:
        puzzle, situation, askings = complexity.posed(world, seed, at, novelty, rng, taught=True)
        lessons.append(SftExample(situation.messages, puzzle.solution))
        asking = askings[("first", "second")[int(rng.integers(2))]]
        lessons.append(SftExample(asking.situation.messages, f"Next: {asking.right}", {asking.right: 1.0}))
    return lessons
