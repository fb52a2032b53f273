"""Recipes: TOML files that chain several training runs, each starting from the model of the one before."""

import json
from collections.abc import Mapping
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from knowdo.core.errors import InputError, unknown_name
from knowdo.core.settings import Settings, validated
from knowdo.data.files import expand_user, read_toml
from knowdo.probes.registry import PROBES
from knowdo.runs.plan import make_plan
from knowdo.runs.resume import require_same
from knowdo.train.engine.folder import RECORD, STAGES, read_record, started_plan
from knowdo.train.job import TrainingJob, TrainOptions, local_model_name
from knowdo.train.resolve import make_job
from knowdo.train.resume import as_resumed
from knowdo.train.rules.dataset import audited_hashes
from knowdo.train.rules.job import RulesOptions, make_rules_job
from knowdo.train.sft_data import audited_premises

BUILT_IN = Path(__file__).with_name("recipes")


class Stage(Settings):
    """One training run, with the options of its command."""

    name: str = Field(pattern=r"^[a-z0-9][a-z0-9_-]{0,39}$")
    algorithm: Literal["rules", "sft", "ppo", "grpo", "verifier"]
    steps: int = Field(ge=1)
    world: str | None = None
    scenario: Path | None = None
    data: Annotated[
        tuple[Path, ...], BeforeValidator(lambda one: [one] if isinstance(one, str) else one)
    ] = ()
    rules: Path | None = None
    probes: tuple[str, ...] = ()
    seed: int = 0
    settings: dict[str, Any] = Field(default_factory=dict)

    @model_validator(mode="after")
    def _options_fit_the_algorithm(self) -> Self:
        foreign = {"world", "scenario", "probes"} if self.algorithm == "rules" else {"rules"}
        if given := sorted(foreign & self.model_fields_set):
            raise ValueError(f"{self.algorithm} takes no {given[0]}; drop it")
        return self


class Recipe(Settings):
    """The contents of a recipe's file."""

    format: Literal[1]
    about: str = ""
    model: str
    """The model to start from, unless the user names another."""
    before: str | None = None
    """The stage whose model is audited as "before". Unset, the starting model is."""
    settings: dict[str, Any] = Field(default_factory=dict)
    """The settings that all stages share. `load_recipe` copies them into each stage."""
    stages: list[Stage] = Field(alias="stage", min_length=1, max_length=20)

    @model_validator(mode="after")
    def _names_are_clear(self) -> Self:
        names = [stage.name for stage in self.stages]
        if len(set(names)) < len(names):
            raise ValueError("two stages have one name; rename one")
        if any(stage.probes for stage in self.stages[:-1]):
            raise ValueError("only the last stage is audited, so no other takes probes")
        if self.before not in (None, *names[:-1]):
            raise ValueError("before must name a stage other than the last")
        return self

    def folder(self, stage: Stage, out: Path) -> Path:
        """Where a stage is trained. The last one's folder is the recipe's own."""
        return out if stage is self.stages[-1] else out / STAGES / stage.name

    def job(self, stage: Stage, model: str, out: Path) -> TrainingJob:
        """Return the stage's job, starting from `model`. Only the last stage tests what it has trained."""
        try:
            job = _make_job(stage, model, stage.settings, self.folder(stage, out))
        except InputError as error:
            raise InputError(f"Stage {stage.name}: {error}") from None
        at = self.stages.index(stage)
        job = replace(job, origin=self.model, previous_stage=self.stages[at - 1].name if at else None)
        if stage is not self.stages[-1]:
            return replace(job, is_tested=False)
        return replace(job, baseline=f"hf:{out / STAGES / self.before}" if self.before else self.model)


def check_recipe(recipe: Recipe, out: Path) -> None:
    """Raise InputError for a fault in any stage, or in resuming it, so that none is found an hour in."""
    stages, jobs = recipe.stages, [recipe.job(stage, recipe.model, out) for stage in recipe.stages]
    for stage, job in zip(stages[:-1], jobs, strict=False):
        _check_holds_out_the_same(stage, job, stages[-1], jobs[-1])
        if probe := _probe_taught(job, jobs[-1]):
            raise InputError(
                f"Stage {stage.name} would learn cases that the audit of {probe} asks. Give both "
                f"stages the same test_samples, test_seed and settings of {probe}, or do not audit {probe}."
            )
    if out.is_dir() and (names := {path.name for path in out.iterdir()}) and not names & {RECORD, STAGES}:
        raise InputError(f"{out} holds files that are no training run's. Use another --out.")
    folders = [recipe.folder(stage, out) for stage in stages]
    for job, folder in zip(jobs, folders, strict=True):
        if plan := started_plan(folder):
            require_same(plan, json.loads(json.dumps(as_resumed(job, folder).stored())), folder)
    for (stage, folder), (later, next_folder) in pairwise(zip(stages, folders, strict=True)):
        record = read_record(folder)
        if record and record["finished"] and len(record["log"]) < stage.steps and started_plan(next_folder):
            raise InputError(
                f"Stage {stage.name} cannot train further, since {later.name} has started from it. "
                "Use another --out."
            )


def _check_holds_out_the_same(stage: Stage, job: TrainingJob, last: Stage, tested: TrainingJob) -> None:
    """Refuse a stage that may learn from cases on which the last one is tested."""
    files, tested_files = ({path.resolve() for path in one.data} for one in (stage, last))
    cases, tested_cases = (one.world or (one.algorithm == "rules" and "rules") for one in (job, tested))
    shares_cases = files & tested_files if files or tested_files else cases == tested_cases
    if not (shares_cases and tested.settings.test_samples):
        return
    if tested.items:
        needed = "the same data, test_samples and test_seed"
        is_safe = _split(stage, job) == _split(last, tested)
    else:
        needed, is_safe = "random_starts", job.settings.random_starts >= tested.settings.random_starts
    if not is_safe:
        raise InputError(
            f"Stage {stage.name} could learn the cases that {last.name} holds out. Give both {needed}."
        )


def _probe_taught(job: TrainingJob, tested: TrainingJob) -> str | None:
    """The probe of the last stage's audit, if any, that asks a rule case or a premise which `job` learns."""
    name = "rules" if job.algorithm == "rules" else job.world
    if name not in ("rules", "premise") or not tested.audit or name not in tested.audit.probes:
        return None
    plan = make_plan(tested.model, tested.audit)
    if name == "rules":
        return name if job.taught & audited_hashes(plan, tested.test_items) else None
    asked = {
        one.text for item in audited_premises(plan, tested.settings.test_samples) for one in item.questions
    }
    return name if any(one.text in asked for item in job.items for one in item.questions) else None


def _split(stage: Stage, job: TrainingJob) -> object:
    """All that decides which of a fixed set of cases are held out."""
    drawn = job.audit.settings.get("domains") if job.audit else None
    return stage.data, job.world, job.settings.test_samples, job.settings.test_seed, drawn


def _make_job(stage: Stage, model: str, settings: Mapping[str, Any], out: Path) -> TrainingJob:
    shared: dict[str, Any] = {"model": model, "data": stage.data, "seed": stage.seed, "settings": settings}
    if stage.algorithm == "rules":
        return make_rules_job(RulesOptions(**shared, rules=stage.rules))
    places: dict[str, Any] = {"world": stage.world, "scenario": stage.scenario, "out": out}
    return make_job(TrainOptions(stage.algorithm, **shared, **places, probes=stage.probes))


def built_in_recipes() -> dict[str, Path]:
    """The files of the recipes that come with knowdo, by name."""
    return {path.stem: path for path in sorted(BUILT_IN.glob("*.toml"))}


def load_recipe(name: str, model: str | None = None, settings: Mapping[str, Any] | None = None) -> Recipe:
    """Read a built-in recipe or a file. `settings` apply to all stages, or as STAGE.KEY to one."""
    path = built_in_recipes().get(name) or expand_user(Path(name))
    if not path.suffix and not path.exists():
        raise unknown_name("recipe", name, built_in_recipes())
    recipe = validated(Recipe, read_toml(path), str(path))
    names = {stage.name for stage in recipe.stages}
    for scope, _, key in (key.rpartition(".") for key in settings or ()):
        if key == "steps":
            raise InputError(f"The steps are part of the recipe. Change them in a copy of {path}.")
        if scope and scope.partition(".")[0] not in {*names, *PROBES, "model"}:
            raise unknown_name("stage", scope, names)

    def resolved(stage: Stage) -> Stage:
        given = (settings or {}).items()
        shared = {key: value for key, value in given if key.partition(".")[0] not in names}
        own = {key.partition(".")[2]: value for key, value in given if key.startswith(f"{stage.name}.")}
        written = recipe.settings | stage.settings
        if str((shared | own).get("replay")) == "0":  # the file's settings of replay would now be refused
            written = {key: value for key, value in written.items() if not key.startswith("replay_")}
        files = {
            "data": tuple(path.parent / expand_user(file) for file in stage.data),
            **{
                key: path.parent / expand_user(file)
                for key in ("scenario", "rules")
                if (file := getattr(stage, key))
            },
        }
        return stage.model_copy(update={**files, "settings": written | shared | own})

    start = local_model_name(model or recipe.model)
    return recipe.model_copy(update={"model": start, "stages": [*map(resolved, recipe.stages)]})
