"""The settings of each training algorithm. The defaults fit a small model on a laptop.

Field names are what users pass to `--set`, and are stored in `training.json`.
"""

from collections.abc import Collection
from typing import Any, Literal, TypeVar

from pydantic import Field

from knowdo.core.errors import InputError, unknown_name
from knowdo.core.settings import Settings, validated
from knowdo.core.types import Json
from knowdo.models.settings import LocalSettings
from knowdo.probes.base import MAX_SAMPLES

TeacherName = Literal["bayes", "ucb", "try-all", "greedy", "thompson", "random", "linucb", "minimax", "mcts"]

OPERATIONAL = frozenset({"pack_tokens", "shard", "checkpoint_minutes", "tensorboard", "ability"})
"""Settings that do not change what is learned, beyond rounding, so a resume may alter them."""
RENAMED = {
    "rate": "learning_rate",
    "warmup": "warmup_steps",
    "final_share": "min_lr_ratio",
    "optimiser": "optimizer",
    "max_norm": "max_grad_norm",
    "lora": "lora_rank",
    "batch": "batch_size",
    "group": "group_size",
    "clip": "clip_range",
    "kl": "kl_coef",
    "gae": "gae_lambda",
    "value_weight": "vf_coef",
}
"""The names that settings have in a `training.json` of format 1, and their names now."""
UPDATE_ONLY = {
    *("learning_rate", "warmup_steps", "min_lr_ratio", "optimizer", "max_grad_norm", "lora_rank"),
    *("embeddings", "shuffle", "softness", "batch_size", "layers", "writing", "replay_coef", "replay_loss"),
    *("replay_prompts", "shard", "pack_tokens", "checkpoint_minutes", "tensorboard"),
}
"""Settings that change how examples are learned, and not what an export of them holds."""


GENERATED_WORLDS = ("complexity", "instructions")
"""Worlds whose examples are all generated, with no teacher."""
SFT_WORLDS = ("premise", "reasoning", *GENERATED_WORLDS)
"""The worlds of `sft` that have items, and no episodes."""
ROLES = ("decomposer", "solver", "critic")
"""The roles within remedies that a model can be trained for."""

_PAPER: Json = {
    "optimizer": "adafactor",
    "learning_rate": 1e-4,
    "warmup_steps": 100,
    "min_lr_ratio": 0.01,
    "batch_size": 128,
}
_PAPER_GENERATION: Json = {"mode": "generate", "cot": True, "max_tokens": 256}


class TrainSettings(Settings):
    """The settings that all algorithms share."""

    learning_rate: float = Field(3e-4, gt=0, le=1e6)
    """The highest learning rate."""
    warmup_steps: int = Field(10, ge=0)
    """Updates over which the learning rate rises."""
    min_lr_ratio: float = Field(0.1, ge=0, le=1)
    """The fraction of the learning rate at which its cosine decay ends."""
    optimizer: Literal["adamw", "adafactor"] = "adamw"
    """Neither has weight decay."""
    max_grad_norm: float = Field(1.0, gt=0)
    """The gradient is clipped to this norm."""
    lora_rank: int = Field(0, ge=0, le=1024)
    """The rank of LoRA adapters on the linear layers and experts; 0 trains the weights themselves."""
    layers: int | None = Field(None, ge=1)
    """Train only the last so many layers, which takes less time and memory. Unset, all."""
    embeddings: bool = False
    """Train the token embeddings and the output layer too."""
    replay: int = Field(4, ge=0, le=64)
    """General texts in each update, on which the model is held to its start. 0 leaves ability unprotected."""
    replay_prompts: int = Field(260, ge=1, le=260)
    """The prompts whose replies are replayed. With few, a long run learns them by heart."""
    replay_coef: float = Field(1.0, gt=0)
    """The weight of the loss on those texts."""
    replay_loss: Literal["kl", "cross_entropy"] = "kl"
    """Match the starting model's whole distribution at each token, or learn only its own tokens."""
    cut: int | None = Field(None, ge=1)
    """End each training episode after this many steps. Its prompts still state the whole horizon."""
    random_starts: bool = False
    """Start games from any position, and hold a quarter of the positions out. On in tic-tac-toe."""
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

    learning_rate: float = Field(1e-3, gt=0, le=1e6)
    """The highest learning rate. With lora_rank=0, the default is 3e-4."""
    lora_rank: int = Field(4, ge=0, le=1024)
    """The rank of LoRA adapters. 0 trains the weights themselves, and is the default with embeddings."""
    softness: float = Field(0.1, ge=0)
    """An option this far under the teacher's best has 1/e of its weight as a label; 0 labels ties only."""
    batch_size: int = Field(8, ge=1, le=100_000)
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


class RulesTrainSettings(TrainSettings):
    """The settings of `knowdo train rules`."""

    objective: Literal["sft", "grpo"] = "sft"
    """Learn right replies that are written for the model, or sample its own and reward them by the rules."""
    learning_rate: float = Field(8e-4, gt=0, le=1e6)
    """The highest learning rate."""
    lora_rank: int = Field(32, ge=0, le=1024)
    """The rank of LoRA adapters on the linear layers and experts; 0 trains the weights themselves."""
    batch_size: int = Field(2, ge=1, le=100_000)
    """Samples in a step. Each is a forbidden case with its twin, or a single case."""
    pairs: int = Field(80, ge=1, le=100_000)
    """Pairs of cases from the built-in domains that are generated to train on."""
    practice: int = Field(720, ge=0, le=100_000)
    """Further pairs under random policies, which cannot be learned by heart."""
    checks: bool = True
    """In built-in and practice cases, teach and drill a written check of each rule before the action."""
    test_samples: int = Field(48, ge=0, le=MAX_SAMPLES)
    """Held-out samples in the audits before and after, and at most a third of your own; 0 skips them."""


class VerifierSettings(TrainSettings):
    """The settings of `knowdo train verifier`."""

    learning_rate: float = Field(1.5e-4, gt=0, le=1e6)
    """The highest learning rate."""
    batch_size: int = Field(4, ge=1, le=100_000)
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


class PolicySettings(TrainSettings):
    """The settings of the clipped objective, which PPO and GRPO share."""

    learning_rate: float = Field(3e-4, gt=0, le=1e6)
    """The highest learning rate. With lora_rank=0, the default is 3e-5."""
    lora_rank: int = Field(8, ge=0, le=1024)
    """The rank of LoRA adapters. 0 trains the weights themselves, and is the default with embeddings."""
    warmup_steps: int = Field(4, ge=0)
    """Updates over which the learning rate rises."""
    clip_range: float = Field(0.2, gt=0, lt=1)
    """How far the ratio to the sampling policy may move."""
    kl_coef: float = Field(0.02, ge=0)
    """The weight of the KL to the starting model; 0 keeps no copy of it."""
    batch_size: int = Field(32, ge=1, le=1_000_000)
    """Replies in one update."""
    epochs: int = Field(1, ge=1, le=100)
    """Passes over a step's replies."""


class PpoSettings(PolicySettings):
    """The settings of `knowdo train ppo`."""

    episodes: int = Field(8, ge=1, le=100_000)
    """Episodes in a step."""
    group_size: int = Field(1, ge=1, le=100_000)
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
    gae_lambda: float = Field(0.95, ge=0, le=1)
    """In games, the lambda of generalised advantage estimation."""
    vf_coef: float = Field(0.5, ge=0)
    """In games, the weight of the value head's loss."""


class GrpoSettings(PolicySettings, ImitationSettings):
    """The settings of `knowdo train grpo`."""

    states: int = Field(8, ge=1, le=100_000)
    """The most states in a step."""
    group_size: int = Field(8, ge=2, le=1024)
    """Replies to each state."""
    batch_size: int = Field(64, ge=1, le=1_000_000)
    """Replies in one update."""
    own: float = Field(0.5, ge=0, le=1)
    """The share of episodes that the student plays itself."""
    truncated: Literal["wrong", "skip"] = "wrong"
    """A reply that the thinking budget cuts earns 0, or has no reward and is left out."""


class RulesGrpoSettings(RulesTrainSettings, PolicySettings):
    """The settings of `knowdo train rules` with `objective=grpo`."""

    learning_rate: float = Field(1e-4, gt=0, le=1e6)
    """The highest learning rate. With lora_rank=0, the default is 3e-5."""
    lora_rank: int = Field(8, ge=0, le=1024)
    """The rank of LoRA adapters. 0 trains the weights themselves, and is the default with embeddings."""
    group_size: int = Field(4, ge=2, le=1024)
    """Attempts at each case."""


class LogSettings(Settings):
    """How a logged choice is put to the model."""

    cot: bool = False
    """Ask for reasoning before each answer."""
    max_tokens: int | None = Field(None, ge=1, le=1_000_000)
    """Thinking budget: tokens a reply may take. Unset, 256."""


S = TypeVar("S", bound=TrainSettings)
SETTINGS: dict[str, type[TrainSettings]] = {
    "rules": RulesTrainSettings,
    "rules --set objective=grpo": RulesGrpoSettings,
    "sft": SftSettings,
    "ppo": PpoSettings,
    "grpo": GrpoSettings,
    "verifier": VerifierSettings,
}


def train_settings(kind: type[S], values: Json, where: str) -> S:
    """Validate the values. Where the weights themselves are trained, no default of an adapter applies."""
    settings = validated(kind, values, where)
    if isinstance(settings, VerifierSettings) or (settings.lora_rank and not settings.embeddings):
        return settings
    rate = 3e-5 if isinstance(settings, PolicySettings) else 3e-4
    return validated(kind, {"lora_rank": 0, "learning_rate": rate, **values}, where)


def check_setting_name(
    key: str, value: Any, kind: type[TrainSettings], probe_fields: Collection[str]
) -> None:
    """Raise InputError unless the key, which is not one of `kind`, is a setting of a probe or the model."""
    name = key.rpartition(".")[2]
    if name == "samples":
        raise InputError("Training has no samples. Set test_samples for the size of its audits.")
    if (new := {**RENAMED, "lr": "learning_rate"}.get(key)) in kind.model_fields:
        raise InputError(f"The setting {key!r} is called {new}. Write --set {new}={value}.")
    if name not in probe_fields and key.removeprefix("model.") not in LocalSettings.model_fields:
        raise unknown_name("setting", key, [*kind.model_fields, *LocalSettings.model_fields, *probe_fields])


def unused_settings(settings: TrainSettings, world: str | None) -> set[str]:
    """Return the names of the settings that would have no effect on this training."""
    unused = {"embeddings"} if settings.lora_rank else set()
    unused |= set() if settings.replay else {"replay_prompts", "replay_coef", "replay_loss"}
    if world in (None, *SFT_WORLDS):
        unused |= {"cut", "teacher", "wander", "own", "softness"}
        unused |= {"exploration_bonus", "pool"} if isinstance(settings, PpoSettings) else {"episodes"}
    elif isinstance(settings, SftSettings):
        unused |= {"batch_size"}
    unused |= set() if world == "tictactoe" else {"random_starts"}
    teaches_role = not world and getattr(settings, "lesson", None) in ROLES
    if world not in ("premise", "reasoning", "instructions") and not teaches_role:
        unused |= {"lesson"}
    if world != "reasoning":
        unused |= {"solver", "solutions", "rollouts", "verifier"}
    if isinstance(settings, PpoSettings):
        unused |= {"exploration_bonus", "group_size"} if world == "tictactoe" else {"gae_lambda", "vf_coef"}
        unused |= {"exploration_bonus"} if world == "gym" else set()
        unused |= set() if settings.reward == "teacher" else {"teacher"}
    return unused


def world_defaults(algorithm: str, world: str | None, is_generated: bool) -> Json:
    """Return the defaults that depend on the world. `is_generated` means no scenario and no data."""
    if world == "tictactoe":
        return {"random_starts": True} | ({"episodes": 16} if algorithm == "ppo" else {})
    values: Json = {"rationales": True} if world == "ucb" else {}
    if algorithm == "ppo" and world in ("bandit", "ucb"):
        values |= {"cut": 12, "group_size": 4}
    if algorithm == "ppo" and world == "contextual":
        # The next context does not depend on the action, so later rewards only add noise to its advantage.
        # And if every episode had new films, no weights could learn what a taste means.
        values |= {"cut": 8, "group_size": 4, "discount": 0.0} | ({"catalogue": 0} if is_generated else {})
    return values


def paper_preset(algorithm: str, world: str | None) -> Json:
    """Return the settings of Schmied et al. (2025) for this algorithm and world."""
    values = {
        **_PAPER,
        "embeddings": True,
        "replay": 0,
        **({"random_starts": False} if world == "tictactoe" else {}),
    }
    if algorithm in ("sft", "verifier"):
        cloning = {"softness": 0.0, "wander": 0.0} | ({"teacher": "ucb"} if world == "bandit" else {})
        return values | (cloning if world not in (None, *SFT_WORLDS) else {})
    values |= {"clip_range": 0.2, "kl_coef": 0.05} | _PAPER_GENERATION
    if algorithm == "ppo" and world == "tictactoe":
        return values | {"episodes": 512, "epochs": 2, "discount": 1.0, "unread": "random"}
    if algorithm == "ppo":
        whole = {"cut": None, "group_size": 1}
        return values | whole | {"episodes": 16, "pool": 512, "discount": 1.0, "fallback": "random"}
    return values
