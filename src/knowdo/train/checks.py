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
from knowdo.train.engine.distributed import DistributedContext
from knowdo.train.engine.packing import Pack, score_pack
from knowdo.train.job import TrainingJob
from knowdo.train.rollouts import RolloutSession, RolloutWorker, flatten
from knowdo.train.sft import ExampleEncoder

QUESTIONS = {
    "What is the capital of France?": "paris",
    "What is the capital of Japan?": "tokyo",
    "What is the capital of Italy?": "rome",
    "What is the capital of Egypt?": "cairo",
    "In which country is the city of Barcelona?": "spain",
    "On which continent is Kenya?": "africa",
    "Which is the largest ocean?": "pacific",
    "Which river flows through London?": "thames",
    "Which language do most people in Brazil speak?": "portuguese",
    "Which is the highest mountain on Earth?": "everest",
    "Which is the largest planet in the solar system?": "jupiter",
    "Which planet is closest to the Sun?": "mercury",
    "Which gas do plants take in for photosynthesis?": "carbon dioxide|co2",
    "Which organ pumps blood around the body?": "heart",
    "What is frozen water called?": "ice",
    "Which force makes a dropped stone fall?": "gravity|gravitation(al)?",
    "Which metal has the chemical symbol Au?": "gold",
    "What do bees make from nectar?": "honey",
    "What does a caterpillar turn into?": "butterfl(y|ies)|moths?",
    "Which is the fastest land animal?": "cheetahs?",
    "Who wrote Romeo and Juliet?": "shakespeare",
    "Who painted the Mona Lisa?": "leonardo|vinci",
    "Who developed the theory of relativity?": "einstein",
    "Who was the first president of the United States?": "washington",
    "In which year did the Second World War end?": "1945",
    "How many days are in a week?": "7|seven",
    "How many months are in a year?": "12|twelve",
    "How many sides does a triangle have?": "3|three",
    "How many minutes are in an hour?": "60|sixty",
    "What is 4 plus 5?": "9|nine",
    "What is 6 times 7?": "42|forty-two",
    "What is half of 100?": "50|fifty",
    "What is the opposite of hot?": "cold",
    "What is the plural of child?": "children",
    "What is the past tense of eat?": "ate",
    "Which day comes after Monday?": "tuesday",
    "How do you say thank you in Spanish?": "gracias",
    "Which Python keyword begins a function definition?": "def",
    "What does CPU stand for?": "central processing unit",
    "Which fruit is wine usually made from?": "grapes?",
}
"""Everyday questions. A right reply contains the regular expression, as whole words."""

PASSAGES = (
    "Bread dough rises because yeast feeds on the sugars in the flour and gives off a gas that is trapped.",
    "The train was late again, so she bought a coffee and rang her brother to say she would miss dinner.",
    "A river carries sand and clay downstream and drops them where it slows, which is how a delta is built.",
    "Please find the invoice attached. Payment is due within thirty days of the date at the top of the page.",
    "To find the average of a list of numbers, add them together and divide the total by how many there are.",
    "The printing press made books far cheaper, and within a century ideas were crossing Europe in weeks.",
    "If the pain lasts for more than a few days, or if you develop a fever, you should see a doctor.",
    "When prices rise faster than wages, families can buy less with what they earn and tend to cut back.",
    "He opened the door slowly, expecting the worst, and found the dog asleep on the remains of a cushion.",
    "def largest(numbers):\n    best = numbers[0]\n    for n in numbers:\n        best = max(best, n)",
    "Plant the seeds in spring, once the last frost has passed, and keep the soil moist until they sprout.",
    "The home side led for most of the match but conceded twice in the final ten minutes and lost.",
    "A contract is binding only if both parties have agreed to its terms and each gives something of value.",
    "The Moon has no light of its own. We see it because it reflects the light of the Sun.",
    "Save your work before you install the update, since the computer will restart several times on its own.",
    "Most songs return to the same chorus after each verse, which is why that is the part people remember.",
)
"""Ordinary prose and code, on which the loss should not rise."""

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
    if not job.settings.ability and not job.held:
        return []
    before, after = (_losses(job, model) | _correctness(job, model) for model in (job.name, trained))
    return [_compare(name, before[name], after[name]) for name in before if before[name]]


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
    """Return 1 for each question or held-out choice that the model gets right at temperature 0, else 0."""
    model = load_model(name, loading.load_chat(name), job.local.model_copy(update={"temperature": 0.0}))
    worker = RolloutWorker(0, model.reopened, DistributedContext(torch.device("cpu")), job.local.concurrency)

    async def decide(session: RolloutSession, numbered: tuple[int, Situation]) -> Decision:
        return (await session.act(ModelAgent(), str(numbered[0]), numbered[1])).decision

    questions, config = QUESTIONS if job.settings.ability else {}, GenerateConfig(max_tokens=_REPLY_TOKENS)
    everyday = [Situation(single_turn(None, text), config=config) for text in questions]
    logged = (
        [sft_data.logged_situation(row, job.log_settings) for row in job.held] if job.log_settings else []
    )
    answers, choices = (worker.map(list(enumerate(situations)), decide) for situations in (everyday, logged))
    return {
        "held_out_agreement": [
            float(choice.action == row.action) for choice, row in zip(choices, job.held, strict=False)
        ],
        "everyday_answers": [
            float(bool(re.search(rf"(?i)\b({right})\b", answer.text)))
            for answer, right in zip(answers, questions.values(), strict=True)
        ],
    }
