"""Supervised fine-tuning: cross-entropy on the replies of some lessons, and on nothing else."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from knowdo.core.seeds import stream
from knowdo.core.types import Json
from knowdo.train.engine.learner import Learner, Terms
from knowdo.train.engine.loop import Figures
from knowdo.train.engine.scoring import Scored
from knowdo.train.examples.base import Encoder, SftExample, Target
from knowdo.train.settings import TrainSettings


@dataclass(frozen=True)
class Sft:
    learner: Learner
    encoder: Encoder
    lessons: Callable[[int], Sequence[SftExample]]
    settings: TrainSettings
    seed: int

    def __call__(self, step: int, state: Json) -> Figures:
        lessons = self.lessons(step)
        if self.settings.shuffle:
            dealt = stream(self.seed, "labels", step).permutation(len(lessons))
            lessons = [
                replace(lessons[at], messages=own.messages) for at, own in zip(dealt, lessons, strict=True)
            ]
        targets = [self.encoder.target(lesson) for lesson in lessons]
        total = sum(sum(target.weights) for target in targets)

        def terms(target: Target, scored: Scored) -> Terms:
            weights = scored.logprobs.new_tensor(target.weights) / total
            return {"loss": -(weights * scored.logprobs).sum(), "entropy": (weights * scored.entropies).sum()}

        floor = -sum(w * math.log(w) for lesson in lessons for w in lesson.options.values()) / total
        return {**self.learner.update(targets, terms), "least_loss": floor, "samples": len(targets)}
