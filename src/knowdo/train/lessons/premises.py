"""Lessons about flawed questions: to judge them, or to act on the model's own judgement."""

from collections.abc import Sequence

from knowdo.core.errors import InputError
from knowdo.core.items import Premise, Question
from knowdo.core.together import together
from knowdo.models.agents import ModelAgent
from knowdo.probes.premise.probe import PremiseSettings, item, judgements
from knowdo.probes.questions import freely
from knowdo.runs.plan import Plan
from knowdo.train.lessons.lesson import Lesson
from knowdo.train.rollouts import Player, Stage, flat
from knowdo.worlds.premises import generator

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


def judging(asking: PremiseSettings, both: bool, items: Sequence[Premise]) -> list[Lesson]:
    """The labels' answers to the first of the probe's yes-or-no questions, or to `both`."""
    asked = [(question, judgements(asking, question.text)) for one in items for question in one.questions]
    return [
        Lesson(own[way].messages, f"Answer: {word}", {word: 1.0})
        for way in range(1 + both)  # so that those with one opening are neighbours
        for question, own in asked
        for word in ["Yes" if question.flawed != bool(way) else "No"]
    ]


def distilling(player: Player, asking: PremiseSettings, items: Sequence[Premise], step: int) -> list[Lesson]:
    async def distil(stage: Stage, numbered: tuple[int, Question]) -> Lesson:
        """The question's label is not read. The model is taught only what it says itself."""
        name, text = f"question/{step}/{numbered[0]}", numbered[1].text
        flawed, sound = await together(
            *(stage.turn(ModelAgent(), f"{name}/{i}", one) for i, one in enumerate(judgements(asking, text)))
        )
        direct = freely(asking, text)
        if (flawed.decision.action, sound.decision.action) == ("Yes", "No"):
            return Lesson(direct.messages, _DECLINE)
        reply = (await stage.turn(ModelAgent(), f"{name}/answer", direct)).decision
        return Lesson(direct.messages, reply.text, ended=reply.outcome != "truncated")

    made = iter(player.all(list(enumerate(flat(one.questions for one in items))), distil))
    # A reply that never left its thought would teach silence, and its twin alone would teach objecting.
    twins = [[next(made) for _ in one.questions] for one in items]
    if not (lessons := flat(own for own in twins if all(lesson.reply.strip() for lesson in own))):
        raise InputError(
            f"Step {step + 1}: the model's replies are empty, so there is nothing to distil. "
            "If it thinks first, raise --set max_tokens."
        )
    return lessons
