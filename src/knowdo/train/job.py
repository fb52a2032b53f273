"""What the user asked to have trained, resolved and checked before any weight is loaded."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from knowdo.core.calls import Json
from knowdo.core.errors import InputError, unknown
from knowdo.core.settings import validated
from knowdo.files.items.chats import read_conversations, read_logged
from knowdo.files.items.solutions import read_solutions
from knowdo.files.paths import expanded
from knowdo.files.scenario import read_scenario
from knowdo.files.source import Data, Source
from knowdo.models.registry import model_name
from knowdo.models.settings import LocalSettings
from knowdo.probes.registry import PROBES
from knowdo.runs import stacks
from knowdo.runs.options import Options
from knowdo.runs.plan import Plan, make_plan, measured, remedied
from knowdo.train import problems
from knowdo.train.lessons import files, premises, roles
from knowdo.train.settings import (
    OPERATIONAL,
    ROLES,
    SETTINGS,
    UPDATING,
    LogSettings,
    PpoSettings,
    SftSettings,
    TrainSettings,
    VerifierSettings,
    paper,
    unused,
)

_ITEM_WORLDS = {"sft": ["premise", "reasoning"], "ppo": ["reasoning"], "grpo": [], "verifier": ["reasoning"]}
_AUDITS = {"bandit": ["bandit", "frequency", "ucb"]}
"""The bandit probe has no knowing-doing table of its own."""


@dataclass(frozen=True)
class Asked:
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
    model, world = _model(asked.model), _world(asked)
    if asked.preset not in (None, "quick", "paper"):
        raise unknown("preset", asked.preset, ("quick", "paper"))
    kind, logged = SETTINGS[asked.algorithm], asked.algorithm == "grpo" and not world
    values = {**(paper(asked.algorithm, world) if asked.preset == "paper" else {}), **asked.settings}
    own = {key: values.pop(key) for key in list(values) if key in kind.model_fields}
    settings = validated(kind, own, f"Setting of {asked.algorithm}")
    _check_use(asked, settings, world)
    asking = None
    if logged:
        given = {key: values.pop(key) for key in list(values) if key in LogSettings.model_fields}
        asking = validated(LogSettings, given, "Setting of grpo")

    probes = list(
        dict.fromkeys([*([world] if world else []), *(asked.probes or _AUDITS.get(world or "", ()))])
    )
    _check_keys(values, kind, probes)
    model_values = {k.removeprefix("model."): v for k, v in values.items() if _is_models(k)}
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


def _check_use(asked: Asked, settings: TrainSettings, world: str | None) -> None:
    """Nothing that was given may go unused, or be overwritten."""
    idle = unused(settings, world) | (UPDATING if asked.export else set())
    if given := sorted(idle & asked.settings.keys()):
        what = "an export" if asked.export else "this training"
        raise InputError(f"The setting {given[0]!r} has no effect on {what}. Drop it.")
    if asked.probes and (asked.export or not settings.test_samples):
        raise InputError("--probe names an audit, and --export or test_samples=0 makes none. Drop it.")
    if asked.export:
        target = asked.export.resolve()
        for path in map(expanded, filter(None, [*asked.data, asked.scenario])):
            if path.resolve() == target or (path.resolve() == target.parent and target.exists()):
                raise InputError(
                    f"--export would overwrite its own input, {asked.export}. Name another file."
                )


def _model(model: str) -> str:
    if not model_name(model).startswith("hf:"):
        raise InputError(
            f"Only a model whose weights are here can be trained, as hf:NAME_OR_FOLDER, and not {model}. "
            "For hosted fine-tuning, write a set with knowdo train sft --export."
        )
    name = model.removeprefix("hf:")
    return f"hf:{Path(name)}" if name and Path(name).is_dir() else model  # ./a/ resumes a


def _world(asked: Asked) -> str | None:
    worlds = [name for name, probe in PROBES.items() if probe.match and asked.algorithm != "verifier"]
    worlds += _ITEM_WORLDS[asked.algorithm]
    if asked.remedies and asked.algorithm != "ppo":
        raise InputError("--with acts in the rollouts of ppo alone. Drop it.")
    if asked.columns and not asked.data:
        raise InputError("--column names a column of --data, and there is none.")
    if asked.world is not None and asked.world not in worlds:
        raise unknown(f"world for {asked.algorithm}", asked.world, worlds)
    if asked.scenario:
        its = "contextual" if read_scenario(expanded(asked.scenario)).contexts else "bandit"
        if asked.world not in (None, its):
            raise InputError(f"This scenario is a {its} world. Leave out --world.")
        if asked.data:
            raise InputError("Give --scenario or --data, and not both.")
        return its
    if asked.world and asked.data and not PROBES[asked.world].read:
        raise InputError(
            f"The {asked.world} world reads no --data. To learn from the file, and audit on that probe, "
            f"write --probe {asked.world}."
        )
    if not asked.world and asked.data and asked.algorithm == "ppo":
        raise InputError("ppo needs a world's rewards. To learn from logged choices, use knowdo train grpo.")
    if not asked.world and not asked.data:
        others = {"ppo": "--scenario FILE", "verifier": "--data FILE"}.get(
            asked.algorithm, "--scenario FILE or --data FILE"
        )
        raise InputError(f"Say what to train on: --world {'|'.join(worlds)}, or {others}.")
    return asked.world


def _is_models(key: str) -> bool:
    return key.removeprefix("model.") in LocalSettings.model_fields


def _check_keys(values: Json, kind: type[TrainSettings], probes: Sequence[str]) -> None:
    fields = {field for name in probes if name in PROBES for field in PROBES[name].settings.model_fields}
    for key in values:
        name = key.rpartition(".")[2]
        if name == "samples":
            raise InputError("Training has no samples. Set test_samples for the size of its audits.")
        if name in ("lr", "learning_rate"):
            raise InputError(f"Unknown setting {key!r}. The learning rate is called rate.")
        if name not in fields and not _is_models(key):
            raise unknown("setting", key, [*kind.model_fields, *LocalSettings.model_fields, *sorted(fields)])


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
        if settings.reward == "conclusion" and not cot:
            raise InputError("reward=conclusion needs a rationale to agree with. Add --set cot=true.")
        _check_episodes(settings, world)
    if world != "premise":
        return replace(job, plan=plan)
    if getattr(settings, "lesson", None) in ROLES:
        raise InputError(
            "That lesson is for --world reasoning. For premises, set lesson to distil, judge or spot."
        )
    if cot:
        raise InputError("The premise lessons have no rationales. Drop cot.")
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
