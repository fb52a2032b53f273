"""The settings of each training algorithm. The defaults fit a small model on a laptop.

Field names are what users pass to `--set`, and are stored in `training.json`.
"""

from typing import Literal

from pydantic import Field

from knowdo.core.settings import Settings
from knowdo.core.types import Json
from knowdo.probes.base import MAX_SAMPLES

TeacherName = Literal["bayes", "ucb", "try-all", "greedy", "thompson", "random", "linucb", "minimax", "mcts"]

OPERATIONAL = frozenset({"pack_tokens", "shard", "checkpoint_minutes", "tensorboard", "ability"})
"""Settings that do not change what is learned, beyond rounding, so a resume may alter them."""
UPDATE_ONLY = {
    *("rate", "warmup", "final_share", "optimiser", "max_norm", "lora", "embeddings", "shuffle"),
    *("softness", "batch", "layers", "writing", "shard", "pack_tokens", "checkpoint_minutes", "tensorboard"),
}
"""Settings that change how examples are learned, and not what an export of them holds."""


GENERATED_WORLDS = ("complexity", "instructions")
"""Worlds whose examples are all generated, with no teacher."""
ROLES = ("decomposer", "solver", "critic")
"""The roles within remedies that a model can be trained for."""

_PAPER: Json = {"optimiser": "adafactor", "rate": 1e-4, "warmup": 100, "final_share": 0.01, "batch": 128}
_PAPER_GENERATION: Json = {"mode": "generate", "cot": True, "max_tokens": 256}


class TrainSettings(Settings):
    """The settings that all algorithms share."""

    rate: float = Field(3e-4, gt=0, le=1e6)
    """The highest learning rate."""
    warmup: int = Field(10, ge=0)
    """Updates over which the learning rate rises."""
    final_share: float = Field(0.1, ge=0, le=1)
    """The fraction of the learning rate at which its cosine decay ends."""
    optimiser: Literal["adamw", "adafactor"] = "adamw"
    """Neither has weight decay."""
    max_norm: float = Field(1.0, gt=0)
    """The gradient is clipped to this norm."""
    lora: int = Field(0, ge=0, le=1024)
    """The rank of LoRA adapters on every linear layer; 0 trains the weights themselves."""
    layers: int | None = Field(None, ge=1)
    """Train only the last so many layers, which takes less time and memory. Unset, all."""
    embeddings: bool = False
    """Train the token embeddings and the output layer too."""
    cut: int | None = Field(None, ge=1)
    """End each training episode after this many steps. Its prompts still state the whole horizon."""
    teacher: TeacherName | None = None
    """The classical policy to learn from. Unset, one that suits the world."""
    shuffle: bool = False
    """A control: shuffle the labels or advantages, so that nothing true can be learned."""
    test_samples: int = Field(16, ge=0, le=MAX_SAMPLES)
    """Samples of each probe in the audits before and after; 0 skips them."""
    test_seed: int = 0
    """The seed of those audits. Training never plays its cases."""
    ability: bool = True
    """Check for lost general ability."""
    pack_tokens: int = Field(2048, ge=1, le=32_768)
    """Tokens in one forward pass, which bounds its memory. One prompt is never split."""
    shard: bool = False
    """Under torchrun, split the weights and the optimiser over the processes with FSDP."""
    checkpoint_minutes: float = Field(5.0, ge=0)
    """Minutes between checkpoints."""
    tensorboard: bool = False
    """Write the log for TensorBoard too."""


class ImitationSettings(TrainSettings):
    """For algorithms that learn a teacher's labels, on states that it, chance and the student reach."""

    episodes: int = Field(3, ge=1, le=100_000)
    """Episodes in a step."""
    wander: float = Field(0.7, ge=0, le=1)
    """The mean share of moves made at random. At 0, merely copying past moves can fit the labels."""
    own: float = Field(0.0, ge=0, le=1)
    """The share of episodes that the student plays itself."""


class SftSettings(ImitationSettings):
    """The settings of `knowdo train sft`."""

    softness: float = Field(0.1, ge=0)
    """An option this far under the teacher's best has 1/e of its weight as a label; 0 labels ties only."""
    batch: int = Field(8, ge=1, le=100_000)
    """Conversations, or a world's items, in a step."""
    lesson: Literal[
        "distil",
        "judge",
        "spot",
        "decomposer",
        "solver",
        "critic",
        "original",
        "labels-only",
        "empty",
        "misleading",
    ] = "distil"
    """For premises, one of the first three; for reasoning, a remedy's role; for instructions, the rest."""


class VerifierSettings(TrainSettings):
    """The settings of `knowdo train verifier`."""

    rate: float = Field(1.5e-4, gt=0, le=1e6)
    """The highest learning rate."""
    batch: int = Field(4, ge=1, le=100_000)
    """Problems in a step, each with all its solutions."""
    solver: str | None = None
    """The hf: model whose solutions are judged. Unset, the model that training starts from."""
    solutions: int = Field(4, ge=1, le=64)
    """Sampled for each problem."""
    rollouts: int | None = Field(None, ge=0, le=64)
    """A step is right if any of this many continuations of it ends right; 0 uses its own solution's end."""
    writing: float | None = Field(None, ge=0, le=100)
    """Also learn to write the right steps, with this weight for each token against 1 for a judgment."""
    test_samples: int = Field(64, ge=0, le=MAX_SAMPLES)
    """Problems that are held out to test it on."""
    ability: bool = False
    """Check for lost general ability."""


class PolicySettings(TrainSettings):
    """The settings of the clipped objective, which PPO and GRPO share."""

    rate: float = Field(3e-5, gt=0, le=1e6)
    """The highest learning rate."""
    clip: float = Field(0.2, gt=0, lt=1)
    """How far the ratio to the sampling policy may move."""
    kl: float = Field(0.02, ge=0)
    """The weight of the KL to the starting model; 0 keeps no copy of it."""
    batch: int = Field(32, ge=1, le=1_000_000)
    """Replies in one update."""
    epochs: int = Field(1, ge=1, le=100)
    """Passes over a step's replies."""


class PpoSettings(PolicySettings):
    """The settings of `knowdo train ppo`."""

    episodes: int = Field(8, ge=1, le=100_000)
    """Episodes in a step."""
    group: int = Field(1, ge=1, le=100_000)
    """Above 1, this many episodes play one world with the same seed, and are each other's baseline."""
    pool: int | None = Field(None, ge=1)
    """Draw the worlds from a fixed pool of this many. Unset, each is new."""
    reward: Literal["environment", "teacher", "conclusion", "verifier"] = "environment"
    """The world's reward, 1 for agreeing with the teacher or its own rationale, or the verifier's alone."""
    verifier: str | None = None
    """For reasoning: an hf: model that judges each step. A step's reward falls by its P(wrong)."""
    exploration_bonus: float = Field(0.0, ge=0)
    """Added, after normalising, for an option not yet tried in the episode."""
    invalid: float = Field(-5.0, le=0)
    """Added for a reply that names no legal action."""
    discount: float | None = Field(None, ge=0, le=1)
    """Unset, 0.9 for the world's reward and 0 for an agreement."""
    gae: float = Field(0.95, ge=0, le=1)
    """In games, the lambda of generalised advantage estimation."""
    value_weight: float = Field(0.5, ge=0)
    """In games, the weight of the value head's loss."""


class GrpoSettings(PolicySettings, ImitationSettings):
    """The settings of `knowdo train grpo`."""

    states: int = Field(8, ge=1, le=100_000)
    """The most states in a step."""
    group: int = Field(8, ge=2, le=1024)
    """Replies to each state."""
    batch: int = Field(64, ge=1, le=1_000_000)
    """Replies in one update."""
    own: float = Field(0.5, ge=0, le=1)
    """The share of episodes that the student plays itself."""
    truncated: Literal["wrong", "skip"] = "wrong"
    """A reply that the thinking budget cuts earns 0, or has no reward and is left out."""


class LogSettings(Settings):
    """How a logged choice is put to the model."""

    cot: bool = False
    """Ask for reasoning before each answer."""
    max_tokens: int | None = Field(None, ge=1, le=1_000_000)
    """Thinking budget: tokens a reply may take. Unset, 256."""


SETTINGS: dict[str, type[TrainSettings]] = {
    "sft": SftSettings,
    "ppo": PpoSettings,
    "grpo": GrpoSettings,
    "verifier": VerifierSettings,
}


def unused_settings(settings: TrainSettings, world: str | None) -> set[str]:
    """Return the names of the settings that would have no effect on this training."""
    unused = {"embeddings"} if settings.lora else set()
    if world in (None, "premise", "reasoning", *GENERATED_WORLDS):
        unused |= {"cut", "teacher", "wander", "own", "softness"}
        unused |= {"exploration_bonus", "pool"} if isinstance(settings, PpoSettings) else {"episodes"}
    elif isinstance(settings, SftSettings):
        unused |= {"batch"}
    teaches_role = not world and getattr(settings, "lesson", None) in ROLES
    if world not in ("premise", "reasoning", "instructions") and not teaches_role:
        unused |= {"lesson"}
    if world != "reasoning":
        unused |= {"solver", "solutions", "rollouts", "verifier"}
    if isinstance(settings, PpoSettings):
        unused |= {"exploration_bonus", "group"} if world == "tictactoe" else {"gae", "value_weight"}
        unused |= {"exploration_bonus"} if world == "gym" else set()
        unused |= set() if settings.reward == "teacher" else {"teacher"}
    return unused


def paper_preset(algorithm: str, world: str | None) -> Json:
    """Return the settings of Schmied et al. (2025) for this algorithm and world."""
    values = {**_PAPER, "embeddings": True}
    if algorithm in ("sft", "verifier"):
        cloning = {"softness": 0.0, "wander": 0.0} | ({"teacher": "ucb"} if world == "bandit" else {})
        return values | (cloning if world not in (None, "premise", "reasoning", *GENERATED_WORLDS) else {})
    values |= {"clip": 0.2, "kl": 0.05} | _PAPER_GENERATION
    if algorithm == "ppo" and world == "tictactoe":
        return values | {"episodes": 512, "epochs": 2, "discount": 1.0, "unread": "random"}
    if algorithm == "ppo":
        return values | {"episodes": 16, "pool": 512, "discount": 1.0, "fallback": "random"}
    return values
