"""Behaviour cloning and thought cloning: a teacher's reply in each state that an episode visits."""

from knowdo.core.seeds import pick, stream
from knowdo.models.agents import ModelAgent
from knowdo.train.lessons.lesson import Lesson
from knowdo.train.rollouts import Player, World, visits
from knowdo.train.settings import SftSettings
from knowdo.train.teachers import Teacher, rationale


def cloning(player: Player, world: World, teacher: Teacher, settings: SftSettings, step: int) -> list[Lesson]:
    rng, lessons = stream(player.seed, "teacher", step), []
    for move in visits(player, world, teacher, ModelAgent(), settings, step):
        choice, messages = move.choice, move.situation.messages
        advice = teacher(choice, rng)
        if move.situation.reason_first:
            action = pick(rng, advice.best)
            lessons.append(
                Lesson(messages, f"{rationale(choice, advice, action)}\n{choice.marker}: {action}")
            )
        else:
            reply, weights = f"{choice.marker}: {pick(rng, advice.best)}", advice.weights(settings.softness)
            lessons.append(Lesson(messages, reply, weights))
    return lessons
