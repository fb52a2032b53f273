"""Lessons that make a model familiar with some puzzles, or tune it on altered instructions."""

from knowdo.core.seeds import stream
from knowdo.probes import instructions
from knowdo.probes.base import ProbeSettings
from knowdo.probes.complexity import play as complexity
from knowdo.train.lessons.lesson import Lesson
from knowdo.train.settings import SftSettings
from knowdo.worlds.sorting import CONDITIONS, Condition, sorting


def generated(world: ProbeSettings, settings: SftSettings, seed: int, step: int) -> list[Lesson]:
    """On cases that no audit asks."""
    places = range(step * settings.batch, (step + 1) * settings.batch)
    if isinstance(world, complexity.ComplexitySettings):
        return [lesson for at in places for lesson in _puzzles(world, seed, at)]
    assert isinstance(world, instructions.InstructionsSettings)
    condition: Condition = next((one for one in CONDITIONS if one == settings.lesson), "original")
    tasks = (sorting(seed, at, taught=True) for at in places)
    return [Lesson(instructions.posed(world, task, condition).messages, task.right) for task in tasks]


def _puzzles(world: complexity.ComplexitySettings, seed: int, at: int) -> list[Lesson]:
    """Knowing is taught with doing, since no gap can be measured in a model that cannot answer."""
    lessons, rng = [], stream(seed, "order", at)
    for novelty in world.novelty:
        puzzle, situation, askings = complexity.posed(world, seed, at, novelty, rng, taught=True)
        lessons.append(Lesson(situation.messages, puzzle.solution))
        asking = askings[("first", "second")[int(rng.integers(2))]]
        lessons.append(Lesson(asking.situation.messages, f"Next: {asking.right}", {asking.right: 1.0}))
    return lessons
