"""A training job, resolved and checked before any weight is loaded."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from knowdo.core.calls import Json
from knowdo.core.errors import InputError, unknown
from knowdo.core.settings import validated
from knowdo.files.items.chats import read_conversations, read_logged
from knowdo.files.items.solutions import read_solutions
from knowdo.files.paths import expanded
from knowdo.files.source import Data, Source
from knowdo.models.settings import LocalSettings
from knowdo.runs import stacks
from knowdo.runs.options import Options
from knowdo.runs.plan import Plan, make_plan, measured, remedied
from knowdo.train import problems
from knowdo.train.asked import Asked, check_keys, check_use, is_models, local_model, world_of
from knowdo.train.idle import check_effect
from knowdo.train.lessons import files, premises, roles
from knowdo.train.settings import (
    OPERATIONAL,
    ROLES,
    SETTINGS,
    LogSettings,
    PpoSettings,
    SftSettings,
    TrainSettings,
    VerifierSettings,
    paper,
)
from knowdo.worlds.sorting import CONDITIONS

_AUDITS = {"bandit": ["bandit", "frequency", "ucb"]}
"""The bandit probe has no knowing-doing table of its own."""


@dataclass(frozen=True)
class Job:
    algorithm: str
    model: str
    seed: int
    settings: TrainSettings
    local: LocalSettings
    """Of the model as it plays in training."""
    world: str | None
    plan: Plan | None
    """Of the world alone, with the remedies of the rollouts."""
    audit: Options | None
    """Of the audits before and after, but for the model and the folder."""
    items: Sequence[Any] = ()
    """What is trained on, where that is a fixed set."""
    held: Sequence[Any] = ()
    asking: LogSettings | None = None
    digest: str | None = None
    notes: tuple[str, ...] = ()

    @property
    def name(self) -> str:
        return self.model.removeprefix("hf:")

    @property
    def distils(self) -> bool:
        return self.world == "premise" and getattr(self.settings, "lesson", None) == "distil"

    def stored(self) -> Json:
        """Everything that the trained weights depend on, the length of the run aside."""
        world = self.plan.stored() if self.plan else {}
        testing = {"test_samples", "test_seed"} if not self.items else set()
        return {
            "algorithm": self.algorithm,
            "model": self.model,
            "seed": self.seed,
            "settings": self.settings.model_dump(exclude={*OPERATIONAL, *testing}),
            "model_settings": measured(self.local),
            "probes": {
                name: {key: value for key, value in values.items() if key != "samples"}
                for name, values in world.get("probes", {}).items()
            },
            **{key: world.get(key) for key in ("remedies", "scenario")},
            "data": self.digest or world.get("data"),
            "asking": self.asking and self.asking.model_dump(),
        }


def make_job(asked: Asked) -> Job:
    job = _resolved(asked)
    check_effect(asked, job, make_plan(job.model, job.audit) if job.audit and not asked.export else None)
    return job


def _resolved(asked: Asked) -> Job:
    model, world = local_model(asked.model), world_of(asked)
    if asked.preset not in (None, "quick", "paper"):
        raise unknown("preset", asked.preset, ("quick", "paper"))
    kind, logged = SETTINGS[asked.algorithm], asked.algorithm == "grpo" and not world
    values = {**(paper(asked.algorithm, world) if asked.preset == "paper" else {}), **asked.settings}
    own = {key: values.pop(key) for key in list(values) if key in kind.model_fields}
    settings = validated(kind, own, f"Setting of {asked.algorithm}")
    check_use(asked, settings, world)
    asking = None
    if logged:
        given = {key: values.pop(key) for key in list(values) if key in LogSettings.model_fields}
        asking = validated(LogSettings, given, "Setting of grpo")

    probes = list(
        dict.fromkeys([*([world] if world else []), *(asked.probes or _AUDITS.get(world or "", ()))])
    )
    check_keys(values, kind, probes)
    model_values = {k.removeprefix("model."): v for k, v in values.items() if is_models(k)}
    greedy = world == "premise"  # what is distilled is what the model says when it is audited
    local = validated(LocalSettings, {"temperature": 0 if greedy else 1, **model_values}, "Model setting")
    if local.dtype == "float16":
        raise InputError("Training in float16 overflows. Set dtype to bfloat16 or float32.")
    if asked.algorithm != "sft" and (world or logged) and not local.temperature:
        raise InputError(f"{asked.algorithm} learns from sampled replies, so temperature must be above 0.")

    testing = {
        "probes": probes,
        "scenario": asked.scenario,
        **({"data": list(asked.data), "columns": asked.columns} if world and asked.data else {}),
        "samples": max(settings.test_samples, 1),
        "seed": settings.test_seed,
        "settings": {key: value for key, value in values.items() if key.rpartition(".")[2] != "temperature"},
    }
    audit = validated(Options, testing, "Option")
    plan = make_plan(model, audit) if probes else None
    job = Job(asked.algorithm, model, asked.seed, settings, local, world, None, None, asking=asking)
    job = replace(job, audit=audit if probes and settings.test_samples else None)
    if plan and world == "reasoning":
        return _in_problems(job, asked, replace(plan, probes={world: plan.probes[world]}))
    if plan and world:
        return _in_world(job, asked, replace(plan, probes={world: plan.probes[world]}), world)
    source = Source(tuple(map(expanded, asked.data)), asked.columns)
    data = _read(source, settings, logged)
    items, held = files.split(data.content, settings.test_samples, settings.test_seed)
    notes = (*data.notes, *files.held_note(len(data.content), len(items), settings.test_samples))
    return replace(job, items=items, held=held, digest=data.digest, notes=notes)


def _read(source: Source, settings: TrainSettings, logged: bool) -> Data[Any]:
    if isinstance(settings, VerifierSettings):
        return read_solutions(source)
    if isinstance(settings, SftSettings) and settings.lesson in ROLES:
        return roles.from_runs(source, settings.lesson)
    if not logged and (run := next((path for path in source.paths if (path / "run.db").is_file()), None)):
        raise InputError(f"{run} is a run. Say what to distil from it, with --set lesson={'|'.join(ROLES)}.")
    return read_logged(source) if logged else read_conversations(source)


def _in_world(job: Job, asked: Asked, plan: Plan, world: str) -> Job:
    plan, settings = remedied(plan, map(stacks.spec, asked.remedies)), job.settings
    for layer in plan.layers:
        if not layer.remedy.trainable:
            raise InputError(
                f"{layer.remedy.name} decides from several replies, so none of them can be credited with the "
                "move. Train without it."
            )
    if plan.helpers:
        raise InputError(f"Training loads one model. Drop model= from {next(iter(plan.helpers))}.")
    taught = not isinstance(settings, PpoSettings) or settings.reward == "teacher"
    if taught and plan.scenario and plan.scenario.prompt:
        raise InputError(
            "A teacher chooses from the history, which this scenario's prompt does not show. "
            "Train by ppo on its rewards, or remove prompt."
        )
    cot = getattr(plan.probes[world], "cot", False)
    if isinstance(settings, PpoSettings):
        if settings.reward == "verifier":
            raise InputError("reward=verifier is for --world reasoning. Drop it.")
        if world == "gym" and settings.reward != "environment":
            raise InputError("The gym world has only its own rewards. Drop reward.")
        if settings.reward == "conclusion" and not cot:
            raise InputError("reward=conclusion needs a rationale to agree with. Add --set cot=true.")
        _check_episodes(settings, world)
    lessons = {"premise": ("distil", "judge", "spot"), "instructions": CONDITIONS}.get(world)
    if lessons and asked.settings.get("lesson", lessons[0]) not in lessons:
        home = (
            "reasoning"
            if asked.settings["lesson"] in ROLES
            else "instructions"
            if world == "premise"
            else "premise"
        )
        raise InputError(
            f"That lesson is for --world {home}. For {world}, set lesson to: {', '.join(lessons)}."
        )
    if cot and world in ("premise", "complexity"):
        raise InputError(f"The {world} lessons have no rationales. Drop cot.")
    if world != "premise":
        return replace(job, plan=plan)
    return replace(job, plan=plan, items=premises.unseen(plan, settings.test_samples, job.seed))


def _check_episodes(settings: PpoSettings, world: str) -> None:
    if settings.episodes % settings.group:
        raise InputError(f"episodes ({settings.episodes}) must be a multiple of group ({settings.group}).")
    if settings.episodes < 2 and world != "tictactoe":
        raise InputError("Episodes are each other's baseline, so episodes must be at least 2.")


def _in_problems(job: Job, asked: Asked, plan: Plan) -> Job:
    if asked.remedies:
        raise InputError("--with does not act in the rollouts of reasoning. Drop it.")
    settings = job.settings
    problems.check(settings, plan)
    if isinstance(settings, PpoSettings):
        _check_episodes(settings, "reasoning")
    audit = None if isinstance(settings, VerifierSettings) else job.audit  # a judge is not asked to solve
    return replace(job, plan=plan, audit=audit, items=problems.unseen(plan, settings.test_samples))
