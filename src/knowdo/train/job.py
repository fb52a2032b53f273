"""What a user asks of training, and the checked job that comes of it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

from knowdo.core.errors import InputError
from knowdo.core.settings import validated
from knowdo.core.types import Json
from knowdo.models.local.loading import load_chat
from knowdo.models.local.model import LocalModel, load_model
from knowdo.models.registry import model_name
from knowdo.models.settings import LocalSettings
from knowdo.runs.options import Options
from knowdo.runs.plan import Plan, result_settings
from knowdo.train.engine.distributed import DistributedContext
from knowdo.train.rollouts import ProblemSet, RolloutWorker, TrainingEnv, training_seed
from knowdo.train.settings import (
    OPERATIONAL,
    LogSettings,
    TrainSettings,
)


@dataclass(frozen=True)
class TrainOptions:
    """What the user asked for, with one field for each flag of `knowdo train`."""

    algorithm: str
    model: str
    world: str | None = None
    scenario: Path | None = None
    data: Sequence[Path] = ()
    columns: Mapping[str, str] = field(default_factory=dict)
    probes: Sequence[str] = ()
    remedies: Sequence[str] = ()
    seed: int = 0
    preset: str | None = None
    settings: Mapping[str, Any] = field(default_factory=dict)
    export: Path | None = None
    out: Path | None = None


@dataclass(frozen=True)
class TrainingJob:
    """A checked training job."""

    algorithm: str
    model: str
    seed: int
    settings: TrainSettings
    local: LocalSettings
    """The model's settings during rollouts."""
    world: str | None
    plan: Plan | None
    """The plan for the world's probe alone, with any remedies that act in rollouts."""
    audit: Options | None
    """The options of the audits before and after training, except for the model and the folder."""
    items: Sequence[Any] = ()
    """The training set, if it is a fixed one. For `rules`, each item is a batch of examples."""
    held: Sequence[Any] = ()
    """The rows of the user's file that are held out for testing."""
    log_settings: LogSettings | None = None
    """Set if the job learns from a log of choices."""
    test_items: tuple[int, ...] | None = None
    """The items of the user's data that the audits take, if not the first ones."""
    tools_in_text: bool = False
    """Tools are offered in the text protocol even if the model's template has its own."""
    attempts: Json | None = None
    """Where attempts are rewarded by the rule check, the limits on one and a hash of the cases and rules."""
    given: frozenset[str] = frozenset()
    """The names of the settings that the user or a preset gave."""
    digest: str | None = None
    taught: frozenset[int] = frozenset()
    """For `rules`, the hashes of the domains or cases that are trained on."""
    notes: tuple[str, ...] = ()
    origin: str | None = None
    """In a recipe, the first stage's starting model, whose general ability is to be kept."""
    previous_stage: str | None = None
    """In a recipe, the stage whose model this one starts from."""
    baseline: str | None = None
    """In a recipe, the model that is audited as "before"."""
    is_tested: bool = True
    """The trained model is audited and reported on. The earlier stages of a recipe are not."""

    @property
    def env(self) -> TrainingEnv:
        """The environment of a job whose world has episodes."""
        assert self.plan and self.world
        settings = self.settings
        return TrainingEnv(
            self.world, self.plan, self.local.mode == "score", settings.cut, settings.random_starts
        )

    @property
    def name(self) -> str:
        """The starting model's name or folder, without `hf:`."""
        return self.model.removeprefix("hf:")

    @property
    def distils(self) -> bool:
        """Whether the model is trained on its own replies, which is self-distillation."""
        return self.world == "premise" and getattr(self.settings, "lesson", None) == "distil"

    def stored(self) -> Json:
        """Return all that the trained weights depend on, except the run's length, for `training.json`."""
        world = self.plan.stored() if self.plan else {}
        testing = set() if self.items else {"test_samples", "test_seed"}
        if self.algorithm == "rules" and self.test_items is None:  # whole domains are held out
            testing = {"test_samples"}
        return {
            "algorithm": self.algorithm,
            "model": f"the stage {self.previous_stage}" if self.previous_stage else self.model,
            "seed": self.seed,
            "settings": self.settings.model_dump(exclude={*OPERATIONAL, *testing}),
            "model_settings": result_settings(self.local),
            "probes": {
                name: {key: value for key, value in values.items() if key != "samples"}
                for name, values in world.get("probes", {}).items()
            },
            **{key: world.get(key) for key in ("remedies", "scenario")},
            "data": self.digest or world.get("data"),
            **({"tools_in_text": True} if self.tools_in_text else {}),
            **(self.attempts or {}),
            "asking": self.log_settings and self.log_settings.model_dump(),
        }

    @property
    def problems(self) -> ProblemSet:
        """The problems of a job in the reasoning world."""
        assert self.plan
        return ProblemSet(self.plan, self.items, training_seed(self.seed))

    def worker(self, open_model: Callable[[], LocalModel], dist: DistributedContext) -> RolloutWorker:
        """Return a worker that runs this job's rollouts on the model that `open_model` returns."""
        return RolloutWorker(training_seed(self.seed), open_model, dist, self.local.concurrency)

    def frozen_worker(self, model: str, dist: DistributedContext, scoring: bool = False) -> RolloutWorker:
        """Return a worker for a model that training does not change. It is loaded when it is first called."""
        name, device = model.removeprefix("hf:"), {"device": str(dist.device)} if dist.world_size > 1 else {}
        settings = self.local.model_copy(update=device | ({"mode": "score"} if scoring else {}))

        @cache
        def load() -> LocalModel:
            return load_model(name, load_chat(name), settings)

        return self.worker(lambda: load().reopened(), dist)


def training_model_settings(values: Mapping[str, Any]) -> LocalSettings:
    """Validate the settings of a model that is to be trained."""
    local = validated(LocalSettings, values, "Model setting")
    if local.dtype == "float16":
        raise InputError("Training in float16 overflows. Set dtype to bfloat16 or float32.")
    return local


def local_model_name(model: str) -> str:
    """Return the model's name as it is stored. Raise InputError if its weights are not here."""
    if not model_name(model).startswith("hf:"):
        raise InputError(
            f"Only a model whose weights are here can be trained, as hf:NAME_OR_FOLDER, and not {model}. "
            "For hosted fine-tuning, write the examples with --export."
        )
    name = model.removeprefix("hf:")
    return f"hf:{Path(name)}" if name and Path(name).is_dir() else model  # so ./a/ is a
