"""Compares the model before and after training, on general ability and on the user's held-out data."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch

from knowdo.core.agent import Decision, Situation
from knowdo.core.conversation import single_turn
from knowdo.core.model import GenerateConfig
from knowdo.core.results import Estimate
from knowdo.models.agents import ModelAgent
from knowdo.models.local import loading
from knowdo.models.local.model import TextCompletion, load_model
from knowdo.stats import paired
from knowdo.stats.intervals import SHARE, mean
from knowdo.train import sft_data
from knowdo.train.ability import PASSAGES, QUESTIONS
from knowdo.train.engine.distributed import DistributedContext
from knowdo.train.engine.packing import Pack, score_pack
from knowdo.train.job import TrainingJob
from knowdo.train.positions import held_out_positions, optimal_moves
from knowdo.train.rollouts import RolloutSession, RolloutWorker, flatten
from knowdo.train.sft import ExampleEncoder

_REPLY_TOKENS = 32


@dataclass(frozen=True)
class BeforeAfterCheck:
    """One measure of the model before and after training, and its change on the same items."""

    name: str
    share: bool
    """It is the share of right replies. Otherwise it is a loss, for which lower is better."""
    before: Estimate
    after: Estimate
    change: Estimate


def compare_models(job: TrainingJob, trained: str) -> list[BeforeAfterCheck]:
    """Measure the starting model and the one in the folder `trained`, and compare them."""
    job = replace(job, held=()) if job.algorithm == "verifier" else job  # a verifier has metrics of its own
    if not (job.settings.ability or job.held or _boards(job)):
        return []
    origin, baseline = ((name or job.model).removeprefix("hf:") for name in (job.origin, job.baseline))
    before, after = _measure(job, origin), _measure(job, trained)
    if baseline != origin and (job.held or _boards(job)):  # only ability is compared with the first model
        without_ability = replace(job, settings=job.settings.model_copy(update={"ability": False}))
        before |= {name: scores for name, scores in _measure(without_ability, baseline).items() if scores}
    return [_compare(name, before[name], after[name]) for name in before if before[name]]


def _measure(job: TrainingJob, name: str) -> dict[str, list[float]]:
    return _losses(job, name) | _correctness(job, name)


def _boards(job: TrainingJob) -> Sequence[str]:
    return held_out_positions() if job.settings.random_starts and job.settings.test_samples else ()


def _compare(name: str, before: list[float], after: list[float]) -> BeforeAfterCheck:
    if name.endswith("_loss"):
        bound = 2 * max(*before, *after)
        change = mean([new - old for old, new in zip(before, after, strict=True)], (-bound, bound))
        return BeforeAfterCheck(name, False, mean(before, (0, bound)), mean(after, (0, bound)), change)
    old, new = ([(item, paired.Score(value)) for item, value in enumerate(side)] for side in (before, after))
    return BeforeAfterCheck(name, True, mean(before, SHARE), mean(after, SHARE), paired.difference(old, new))


@torch.no_grad()
def _losses(job: TrainingJob, name: str) -> dict[str, list[float]]:
    """Return the mean cross-entropy of the tokens of each text, in nats."""
    chat, device = loading.load_chat(name), loading.pick_device(job.local.device)
    network = loading.load_network(name, device, torch.float32)  # 16 bits would round a small change away
    end_tokens, context_length = loading.end_tokens(network, chat), loading.context_length(network)
    encoder = ExampleEncoder(chat, end_tokens, context_length, job.local.thinking)

    def loss(completions: Sequence[TextCompletion]) -> float:
        return -float(score_pack(network, Pack([completions], shared=False), 1.0)[0].logprobs.mean())

    passages = [tuple(chat.tokenizer.encode(text)) for text in (PASSAGES if job.settings.ability else ())]
    held_out = [] if job.log_settings else [sft_data.chat_examples(row) for row in job.held]
    return {
        "held_out_loss": [loss(flatten(encoder.encode(e).completions for e in row)) for row in held_out],
        "prose_loss": [loss([TextCompletion(tokens[:1], tokens[1:])]) for tokens in passages],
    }


def _correctness(job: TrainingJob, name: str) -> dict[str, list[float]]:
    """Return 1 for each question, held-out choice or position that is right at temperature 0, else 0."""
    greedy = job.local.model_copy(update={"temperature": 0.0})
    model = load_model(name, loading.load_chat(name), greedy)
    worker = RolloutWorker(0, model.reopened, DistributedContext(torch.device("cpu")), job.local.concurrency)

    async def decide(session: RolloutSession, numbered: tuple[int, Situation]) -> Decision:
        return (await session.act(ModelAgent(), str(numbered[0]), numbered[1])).decision

    async def move(session: RolloutSession, board: str) -> float:
        (turn,) = await replace(job.env, max_steps=1).play(session, ModelAgent(), 0, board, board)
        return float(turn.decision.action in [*map(str, optimal_moves(board))])

    moves = worker.map(_boards(job), move)
    questions, config = QUESTIONS if job.settings.ability else {}, GenerateConfig(max_tokens=_REPLY_TOKENS)
    everyday = [Situation(single_turn(None, text), config=config) for text in questions]
    logged = (
        [sft_data.logged_situation(row, job.log_settings) for row in job.held] if job.log_settings else []
    )
    choices = worker.map(list(enumerate(logged)), decide)
    # A thought would use up the reply's tokens, and the model would seem to know nothing from the start.
    unthinking = model.with_settings(greedy.model_copy(update={"thinking": False}))
    answers = replace(worker, open_model=unthinking.reopened).map(list(enumerate(everyday)), decide)
    return {
        "held_out_agreement": [
            float(choice.action == row.action) for choice, row in zip(choices, job.held, strict=False)
        ],
        "held_out_positions": moves,
        "everyday_answers": [
            float(bool(re.search(rf"(?i)\b({right})\b", answer.text)))
            for answer, right in zip(answers, questions.values(), strict=True)
        ],
    }
