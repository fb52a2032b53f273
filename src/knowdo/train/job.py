"""A training job, resolved from the user's options and checked before any weight is loaded."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from typing import Any

from knowdo.core.errors import InputError, unknown_name
from knowdo.core.settings import Settings, validated
from knowdo.core.types import Json
from knowdo.data.files import Data, Source, expanded
from knowdo.data.items.chats import read_conversations, read_logged
from knowdo.data.items.solutions import read_solutions
from knowdo.data.scenario import read_scenario
from knowdo.envs.sorting import CONDITIONS
from knowdo.models.local.loading import load_chat
from knowdo.models.registry import model_name
from knowdo.models.settings import LocalSettings
from knowdo.probes.registry import PROBES
from knowdo.runs import options as stacks
from knowdo.runs.options import Options
from knowdo.runs.plan import Plan, make_plan, measured, with_remedies
from knowdo.train import problems
from knowdo.train.examples import roles
from knowdo.train.examples import sources as files
from knowdo.train.examples import sources as premises
from knowdo.train.settings import (
    OPERATIONAL,
    ROLES,
    SETTINGS,
    STUDIES,
    UPDATING,
    LogSettings,
    PpoSettings,
    SftSettings,
    TaughtSettings,
    TrainSettings,
    VerifierSettings,
    paper,
    unused,
)

_ITEM_WORLDS = {
    "sft": ["premise", "reasoning", *STUDIES],
    "ppo": ["reasoning"],
    "grpo": [],
    "verifier": ["reasoning"],
}


@dataclass(frozen=True)
class TrainOptions:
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


def check_use(asked: TrainOptions, settings: TrainSettings, world: str | None) -> None:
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


def local_model(model: str) -> str:
    if not model_name(model).startswith("hf:"):
        raise InputError(
            f"Only a model whose weights are here can be trained, as hf:NAME_OR_FOLDER, and not {model}. "
            "For hosted fine-tuning, write a set with knowdo train sft --export."
        )
    name = model.removeprefix("hf:")
    return f"hf:{Path(name)}" if name and Path(name).is_dir() else model  # ./a/ resumes a


def world_of(asked: TrainOptions) -> str | None:
    worlds = [name for name, probe in PROBES.items() if probe.match and asked.algorithm != "verifier"]
    if asked.world == "gym" and asked.algorithm != "ppo":
        raise InputError("No teacher knows your environment. Train on its rewards, with knowdo train ppo.")
    worlds = [name for name in worlds if name != "gym" or asked.algorithm == "ppo"]
    worlds += _ITEM_WORLDS[asked.algorithm]
    if asked.remedies and asked.algorithm != "ppo":
        raise InputError("--with acts in the rollouts of ppo alone. Drop it.")
    if asked.columns and not asked.data:
        raise InputError("--column names a column of --data, and there is none.")
    if asked.world is not None and asked.world not in worlds:
        raise unknown_name(f"world for {asked.algorithm}", asked.world, worlds)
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


def is_models(key: str) -> bool:
    return key.removeprefix("model.") in LocalSettings.model_fields


def check_keys(values: Json, kind: type[TrainSettings], probes: Sequence[str]) -> None:
    fields = {field for name in probes if name in PROBES for field in PROBES[name].settings.model_fields}
    for key in values:
        name = key.rpartition(".")[2]
        if name == "samples":
            raise InputError("Training has no samples. Set test_samples for the size of its audits.")
        if name in ("lr", "learning_rate"):
            raise InputError(f"Unknown setting {key!r}. The learning rate is called rate.")
        if name not in fields and not is_models(key):
            raise unknown_name(
                "setting", key, [*kind.model_fields, *LocalSettings.model_fields, *sorted(fields)]
            )


_SCORED = "mode=score picks a legal action every time. Add --set mode=generate, or drop it."


def check_effect(asked: TrainOptions, job: "Job", tested: Plan | None) -> None:
    """`tested` is the plan of the audits before and after, if there are any."""
    rules = _rules(job, tested)
    world = type(job.plan.probes[job.world]) if job.plan and job.world else type(job.asking or Settings())
    for key in sorted(asked.settings):
        scope, _, name = key.rpartition(".")
        if name in rules and (rule := rules[name])[0]():
            raise InputError(f"The setting {key!r} has no effect here: {rule[1]}")
        own = is_models(key) or key in type(job.settings).model_fields
        if not (own or tested or (name in world.model_fields and scope in ("", job.world))):
            raise InputError(f"The setting {key!r} is for an audit, and this run makes none. Drop it.")


def _rules(job: "Job", tested: Plan | None) -> dict[str, tuple[Callable[[], bool], str]]:
    """For each setting, whether it is idle, and why. The tests are lazy, as some load the tokenizer."""
    settings, asking = job.settings, job.plan.probes[job.world] if job.plan and job.world else job.asking
    plays = not isinstance(settings, SftSettings) or job.distils or settings.own > 0

    @cache
    def unscored() -> bool:
        """The model writes its answers, or a thought that may be cut."""
        thinks = job.local.thinking is not False
        return job.local.mode == "generate" or (thinks and load_chat(job.name).may_think)

    def writes(probe: str | None, own: Settings | None) -> bool:
        free = probe is not None and PROBES[probe].kind not in ("rewarded", "board")
        return free or getattr(own, "cot", False) or getattr(own, "rationales", False) or unscored()

    def is_always_legal() -> bool:
        return job.world != "reasoning" and getattr(asking, "legal", True) and not unscored()

    def writes_nothing() -> bool:
        audited = tested.probes.items() if tested else ()
        return not (plays and writes(job.world, asking)) and not any(writes(*one) for one in audited)

    return {
        **dict.fromkeys(("invalid", "fallback", "unread"), (is_always_legal, _SCORED)),
        "truncated": (lambda: not unscored(), _SCORED),
        "max_tokens": (writes_nothing, "the model writes no reply in this run. Drop it."),
        "temperature": (lambda: not plays, "the model plays no part in making these lessons. Drop it."),
        "mode": (lambda: not (plays or tested), "the model is asked for no choice in this run. Drop it."),
        "softness": (lambda: getattr(asking, "cot", False), "with cot, each label is one action. Drop it."),
        "wander": (
            lambda: isinstance(settings, TaughtSettings) and settings.own == 1,
            "with own=1 the student makes every move. Drop it.",
        ),
        "test_seed": (lambda: not settings.test_samples, "test_samples=0 tests nothing. Drop it."),
    }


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


def make_job(asked: TrainOptions) -> Job:
    job = _resolved(asked)
    check_effect(asked, job, make_plan(job.model, job.audit) if job.audit and not asked.export else None)
    return job


def _resolved(asked: TrainOptions) -> Job:
    model, world = local_model(asked.model), world_of(asked)
    if asked.preset not in (None, "quick", "paper"):
        raise unknown_name("preset", asked.preset, ("quick", "paper"))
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


def _in_world(job: Job, asked: TrainOptions, plan: Plan, world: str) -> Job:
    plan, settings = with_remedies(plan, map(stacks.spec, asked.remedies)), job.settings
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


def _in_problems(job: Job, asked: TrainOptions, plan: Plan) -> Job:
    if asked.remedies:
        raise InputError("--with does not act in the rollouts of reasoning. Drop it.")
    settings = job.settings
    problems.check(settings, plan)
    if isinstance(settings, PpoSettings):
        _check_episodes(settings, "reasoning")
    audit = None if isinstance(settings, VerifierSettings) else job.audit  # a judge is not asked to solve
    return replace(job, plan=plan, audit=audit, items=problems.unseen(plan, settings.test_samples))
