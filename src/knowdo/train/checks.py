"""The model before and after on what no probe measures: its general ability, and the user's held-out rows."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch

from knowdo.core.agent import Situation
from knowdo.core.calls import conversation
from knowdo.core.results import Estimate
from knowdo.models.agents import ModelAgent
from knowdo.models.local import loading
from knowdo.models.local.draws import Written
from knowdo.models.local.model import load_model
from knowdo.stats import paired
from knowdo.stats.intervals import SHARE, mean
from knowdo.train.ability import PASSAGES, QUESTIONS
from knowdo.train.engine.packing import Pack
from knowdo.train.engine.scoring import score
from knowdo.train.engine.team import Team
from knowdo.train.job import Job
from knowdo.train.lessons import files
from knowdo.train.lessons.targets import Encoder
from knowdo.train.rollouts import Move, Player, Stage, flat

_REPLY_TOKENS = 32


@dataclass(frozen=True)
class Check:
    name: str
    share: bool
    """A share of right replies. Otherwise a loss, which is better lower."""
    before: Estimate
    after: Estimate
    change: Estimate


def compared(job: Job, trained: str) -> list[Check]:
    job = replace(job, held=()) if job.algorithm == "verifier" else job  # it has figures of its own
    if not job.settings.ability and not job.held:
        return []
    old, new = (_losses(job, name) | _rights(job, name) for name in (job.name, trained))
    return [_check(name, old[name], new[name]) for name in old if old[name]]


def _check(name: str, old: list[float], new: list[float]) -> Check:
    if name.endswith("_loss"):
        most = 2 * max(*old, *new)
        changes = [after - before for before, after in zip(old, new, strict=True)]
        return Check(name, False, mean(old, (0, most)), mean(new, (0, most)), mean(changes, (-most, most)))
    before, after = ([(at, paired.Score(one)) for at, one in enumerate(own)] for own in (old, new))
    return Check(name, True, mean(old, SHARE), mean(new, SHARE), paired.difference(before, after))


@torch.no_grad()
def _losses(job: Job, name: str) -> dict[str, list[float]]:
    """For each text, the mean of minus the natural log of its tokens' probabilities."""
    chat, device = loading.load_chat(name), loading.pick_device(job.local.device)
    network = loading.load_network(name, device, torch.float32)  # 16 bits would round a small change away
    encoder = Encoder(chat, loading.end_tokens(network, chat), loading.window(network), job.local.thinking)

    def loss(draws: Sequence[Written]) -> float:
        return -float(score(network, Pack([draws], shared=False), 1.0)[0].logprobs.mean())

    texts = [tuple(chat.tokenizer.encode(text)) for text in (PASSAGES if job.settings.ability else ())]
    held = [] if job.asking else [map(encoder.target, files.replies(row)) for row in job.held]
    return {
        "held_out_loss": [loss(flat(target.draws for target in targets)) for targets in held],
        "prose_loss": [loss([Written(tokens[:1], tokens[1:])]) for tokens in texts],
    }


def _rights(job: Job, name: str) -> dict[str, list[float]]:
    model = load_model(name, loading.load_chat(name), job.local.model_copy(update={"temperature": 0.0}))
    player = Player(0, model.reopened, Team(torch.device("cpu")), job.local.concurrency)

    async def ask(stage: Stage, numbered: tuple[int, Situation]) -> Move:
        return await stage.turn(ModelAgent(), str(numbered[0]), numbered[1])

    questions = QUESTIONS if job.settings.ability else {}
    plain = [Situation(conversation(None, text), max_tokens=_REPLY_TOKENS) for text in questions]
    logged = list(map(partial(files.asked, settings=job.asking), job.held)) if job.asking else []
    said, chosen = (player.each(list(enumerate(situations)), ask) for situations in (plain, logged))
    return {
        "held_out_agreement": [
            float(move.decision.action == row.action) for move, row in zip(chosen, job.held, strict=False)
        ],
        "everyday_answers": [
            float(bool(re.search(rf"(?i)\b({right})\b", move.decision.text)))
            for move, right in zip(said, questions.values(), strict=True)
        ],
    }
