"""Resolves a user's options into a training job, and refuses a bad one before any weight is loaded."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from typing import Any

from knowdo.core.errors import InputError, unknown_name
from knowdo.core.items import Problem
from knowdo.core.settings import Settings, validated
from knowdo.core.types import Json
from knowdo.data.files import Data, Source, expand_user
from knowdo.data.items.chats import read_conversations, read_logged_choices
from knowdo.data.items.solutions import read_solutions
from knowdo.data.scenario import read_scenario
from knowdo.envs import transfer
from knowdo.envs.sorting import CONDITIONS
from knowdo.models.local.loading import load_chat
from knowdo.models.local.model import LocalModel, load_model
from knowdo.models.registry import model_name
from knowdo.models.settings import LocalSettings
from knowdo.probes.registry import PROBES
from knowdo.probes.ucb.ladder import UcbSettings
from knowdo.runs.options import Options, parse_remedy
from knowdo.runs.plan import Plan, make_plan, result_settings, with_remedies
from knowdo.train import sft_data
from knowdo.train.engine.distributed import DistributedContext
from knowdo.train.engine.folder import started_plan
from knowdo.train.rollouts import ProblemSet, RolloutWorker, TrainingEnv, reasoning_settings, training_seed
from knowdo.train.settings import (
    OPERATIONAL,
    ROLES,
    SETTINGS,
    SFT_WORLDS,
    UPDATE_ONLY,
    ImitationSettings,
    LogSettings,
    PpoSettings,
    SftSettings,
    TrainSettings,
    VerifierSettings,
    check_setting_name,
    paper_preset,
    train_settings,
    unused_settings,
    world_defaults,
)
from knowdo.train.teachers import make_teacher

_ITEM_WORLDS = {
    "sft": list(SFT_WORLDS),
    "ppo": ["reasoning"],
    "grpo": [],
    "verifier": ["reasoning"],
}

_UNSETTABLE = ("cut", "discount", "catalogue")
"""The settings whose default in some world can be removed with the value null."""

_SCORE_MODE_ADVICE = "mode=score picks a legal action every time. Add --set mode=generate, or drop it."

_DEFAULT_PROBES = {"bandit": ["bandit", "frequency", "ucb"], "ucb": ["ucb", "bandit"]}
"""The probes that audit a world. `bandit` has no table of knowing against doing, and needs no rationale."""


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
    given: frozenset[str] = frozenset()
    """The names of the settings that the user or a preset gave."""
    digest: str | None = None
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
        testing = {"test_samples", "test_seed"} if not self.items or self.algorithm == "rules" else set()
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


def make_job(options: TrainOptions) -> TrainingJob:
    """Resolve and check the options. Raise InputError if they cannot work, or if one has no effect."""
    job = _resolve(options)
    audit_plan = make_plan(job.model, job.audit) if job.audit and not options.export else None
    _check_settings_have_effect(options, job, audit_plan)
    return job


def _resolve(options: TrainOptions) -> TrainingJob:
    model, world = local_model_name(options.model), _resolve_world(options)
    if options.preset not in (None, "quick", "paper"):
        raise unknown_name("preset", options.preset, ("quick", "paper"))
    kind, from_log = SETTINGS[options.algorithm], options.algorithm == "grpo" and not world
    values = {
        **_world_defaults(options, world),
        **(paper_preset(options.algorithm, world) if options.preset == "paper" else {}),
        **{
            key: None if value == "null" and key in _UNSETTABLE else value
            for key, value in options.settings.items()
        },
    }
    train_values = {key: values.pop(key) for key in list(values) if key in kind.model_fields}
    settings = train_settings(kind, train_values, f"Setting of {options.algorithm}")
    _check_options_are_used(options, settings, world)
    log_settings = None
    if from_log:
        given = {key: values.pop(key) for key in list(values) if key in LogSettings.model_fields}
        log_settings = validated(LogSettings, given, "Setting of grpo")

    audited = options.probes or _DEFAULT_PROBES.get(world or "", ())
    probes = list(dict.fromkeys([world, *audited] if world else audited))
    _check_setting_names(values, kind, probes)
    model_values = {k.removeprefix("model."): v for k, v in values.items() if _is_model_setting(k)}
    greedy = world == "premise"  # what is distilled is what the model says when it is audited
    local = training_model_settings({"temperature": 0 if greedy else 1, **model_values})
    if options.algorithm != "sft" and (world or from_log) and not local.temperature:
        raise InputError(f"{options.algorithm} learns from sampled replies, so temperature must be above 0.")

    audit_options = {
        "probes": probes,
        "scenario": options.scenario,
        **({"data": list(options.data), "columns": options.columns} if world and options.data else {}),
        "samples": max(settings.test_samples, 1),
        "seed": settings.test_seed,
        "settings": {key: value for key, value in values.items() if key.rpartition(".")[2] != "temperature"},
    }
    audit = validated(Options, audit_options, "Option")
    plan = make_plan(model, audit) if probes else None
    job = TrainingJob(
        options.algorithm, model, options.seed, settings, local, world, None, None, log_settings=log_settings
    )
    job = replace(
        job, audit=audit if probes and settings.test_samples else None, given=frozenset(train_values)
    )
    if plan and world == "reasoning":
        return _with_problems(job, options, replace(plan, probes={world: plan.probes[world]}))
    if plan and world:
        return _with_world(job, options, replace(plan, probes={world: plan.probes[world]}), world)
    source = Source(tuple(map(expand_user, options.data)), options.columns)
    data = _read_data(source, settings, from_log)
    items, held = sft_data.train_test_split(data.content, settings.test_samples, settings.test_seed)
    notes = (*data.notes, *_held_out_note(len(data.content), len(items), settings.test_samples))
    return replace(job, items=items, held=held, digest=data.digest, notes=notes)


def _world_defaults(options: TrainOptions, world: str | None) -> Json:
    """The world's defaults. A run that is resumed keeps the values that it began with."""
    defaults = world_defaults(options.algorithm, world, not (options.scenario or options.data))
    if "group_size" in defaults and "episodes" in options.settings:
        given = validated(PpoSettings, {"episodes": options.settings["episodes"]}, "Setting of ppo")
        defaults["group_size"] = 1 if given.episodes % defaults["group_size"] else defaults["group_size"]
    if not (plan := options.out and started_plan(options.out)):
        return defaults
    stored = {**plan["probes"].get(world, {}), **plan["settings"]}
    return {name: stored[name] for name in defaults if name in stored}


def _read_data(source: Source, settings: TrainSettings, from_log: bool) -> Data[Any]:
    if isinstance(settings, VerifierSettings):
        return read_solutions(source)
    if isinstance(settings, SftSettings) and settings.lesson in ROLES:
        return sft_data.read_role_calls(source, settings.lesson)
    if not from_log and (run := next((path for path in source.paths if (path / "run.db").is_file()), None)):
        raise InputError(
            f"{run} is a run. Give it to knowdo train rules as --run, or say what to distil from it with "
            f"--set lesson={'|'.join(ROLES)}."
        )
    return read_logged_choices(source) if from_log else read_conversations(source)


def _with_world(job: TrainingJob, options: TrainOptions, plan: Plan, world: str) -> TrainingJob:
    plan, settings = with_remedies(plan, map(parse_remedy, options.remedies)), job.settings
    for layer in plan.layers:
        if not layer.remedy.trainable:
            raise InputError(
                f"{layer.remedy.name} decides from several replies, so none of them can be credited with the "
                "move. Train without it."
            )
    if plan.second_models:
        raise InputError(f"Training loads one model. Drop model= from {next(iter(plan.second_models))}.")
    uses_teacher = not isinstance(settings, PpoSettings) or settings.reward == "teacher"
    if uses_teacher and plan.scenario and plan.scenario.prompt:
        raise InputError(
            "A teacher chooses from the history, which this scenario's prompt does not show. "
            "Train by ppo on its rewards, or remove prompt."
        )
    probe = plan.probes[world]
    if world not in SFT_WORLDS:
        make_teacher(settings.teacher, world, probe, plan.scenario)  # it may not suit the world
    if isinstance(probe, UcbSettings) and (not probe.rationales or probe.histories != "own"):
        raise InputError("The ucb world needs rationales=true and histories=own. Drop that setting.")
    cot = world == "ucb" or getattr(probe, "cot", False)
    if isinstance(settings, PpoSettings):
        if settings.reward == "verifier":
            raise InputError("reward=verifier is for --world reasoning. Drop it.")
        if world == "gym" and settings.reward != "environment":
            raise InputError("The gym world has only its own rewards. Drop reward.")
        if settings.reward == "conclusion" and not cot:
            raise InputError("reward=conclusion needs a rationale to agree with. Add --set cot=true.")
        _check_episodes(settings, world)
    lessons = {"premise": ("distil", "judge", "spot"), "instructions": CONDITIONS}.get(world)
    if lessons and options.settings.get("lesson", lessons[0]) not in lessons:
        its_world = (
            "reasoning"
            if options.settings["lesson"] in ROLES
            else "instructions"
            if world == "premise"
            else "premise"
        )
        raise InputError(
            f"That lesson is for --world {its_world}. For {world}, set lesson to: {', '.join(lessons)}."
        )
    if cot and world in ("premise", "complexity"):
        raise InputError(f"The {world} examples have no rationales. Drop cot.")
    if world != "premise":
        return replace(job, plan=plan)
    return replace(job, plan=plan, items=sft_data.training_premises(plan, settings.test_samples, job.seed))


def _check_episodes(settings: PpoSettings, world: str) -> None:
    if settings.episodes % settings.group_size:
        raise InputError(
            f"episodes ({settings.episodes}) must be a multiple of group_size ({settings.group_size})."
        )
    if settings.episodes < 2 and world != "tictactoe":
        raise InputError("Episodes are each other's baseline, so episodes must be at least 2.")


def _with_problems(job: TrainingJob, options: TrainOptions, plan: Plan) -> TrainingJob:
    if options.remedies:
        raise InputError("--with does not act in the rollouts of reasoning. Drop it.")
    settings = job.settings
    _check_reasoning(settings, plan)
    if isinstance(settings, PpoSettings):
        _check_episodes(settings, "reasoning")
    audit = None if isinstance(settings, VerifierSettings) else job.audit  # a judge is not options to solve
    return replace(job, plan=plan, audit=audit, items=_training_problems(plan, settings.test_samples))


def _check_reasoning(settings: TrainSettings, plan: Plan) -> None:
    lesson = settings.lesson if isinstance(settings, SftSettings) else None
    if (kind := reasoning_settings(plan).problems) in transfer.DOMAINS:
        raise InputError(f"problems={kind} is kept for testing transfer. Train on the stories.")
    if lesson and lesson not in ROLES:
        raise InputError(f"Say which role to teach, with --set lesson= one of: {', '.join(ROLES)}.")
    if lesson and plan.data:
        raise InputError(
            f"Questions and answers do not show how to be a {lesson}. Audit a teacher on them with the "
            "remedy, and give that run as --data, with no --world."
        )
    if (lesson == "critic") != (kind == "documents"):
        raise InputError("lesson=critic and problems=documents go together. Set both, or neither.")
    if isinstance(settings, PpoSettings):
        if settings.reward not in ("environment", "verifier"):
            raise InputError("In the reasoning world, set reward to environment or verifier.")
        if settings.reward == "verifier" and not settings.verifier:
            raise InputError("reward=verifier needs a verifier. Add --set verifier=hf:DIR.")
    helper = (
        settings.solver if isinstance(settings, VerifierSettings) else getattr(settings, "verifier", None)
    )
    if helper and not helper.startswith("hf:"):
        raise InputError(f"Training asks local models only, and not {helper}. Write hf:NAME_OR_FOLDER.")


def _training_problems(plan: Plan, test_size: int) -> list[Problem]:
    """Return the user's problems whose families the test does not ask."""
    if not (data := plan.data.get("reasoning")):
        return []
    tested = {problem.family for problem in data.content[:test_size]}
    if not (problems := [problem for problem in data.content if problem.family not in tested]):
        raise InputError(
            f"The test's {test_size:,} problems leave none to train on. Lower --set test_samples."
        )
    return problems


def _held_out_note(total: int, trained: int, test_size: int) -> tuple[str, ...]:
    if trained < total:
        return (
            f"Held out for testing: {total - trained:,} of {total:,} rows. test_samples=0 uses them all.",
        )
    return ("There are too few different prompts, so none is held out for testing.",) if test_size else ()


def _check_options_are_used(options: TrainOptions, settings: TrainSettings, world: str | None) -> None:
    """Refuse an option that would be ignored, and an export that would overwrite its input."""
    unused = unused_settings(settings, world) | (UPDATE_ONLY if options.export else set())
    unused |= {"replay"} if options.export and settings.replay else set()
    if given := sorted(unused & options.settings.keys()):
        what = "an export" if options.export else "this training"
        raise InputError(f"The setting {given[0]!r} has no effect on {what}. Drop it.")
    if options.probes and (options.export or not settings.test_samples):
        raise InputError("--probe names an audit, and --export or test_samples=0 makes none. Drop it.")
    if options.export:
        target = options.export.resolve()
        for path in map(expand_user, filter(None, [*options.data, options.scenario])):
            if path.resolve() == target or (path.resolve() == target.parent and target.exists()):
                raise InputError(
                    f"--export would overwrite its own input, {options.export}. Name another file."
                )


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


def _resolve_world(options: TrainOptions) -> str | None:
    worlds = [
        name for name, probe in PROBES.items() if probe.start_episode and options.algorithm != "verifier"
    ]
    if options.world == "gym" and options.algorithm != "ppo":
        raise InputError("No teacher knows your environment. Train on its rewards, with knowdo train ppo.")
    worlds = [name for name in worlds if name != "gym" or options.algorithm == "ppo"]
    worlds += _ITEM_WORLDS[options.algorithm]
    if options.remedies and options.algorithm != "ppo":
        raise InputError("Only ppo applies remedies in its rollouts. Drop --with.")
    if options.columns and not options.data:
        raise InputError("--column names a column of --data, and there is none.")
    if options.world == "rules":
        raise InputError("Rules have a command of their own: knowdo train rules.")
    if options.world is not None and options.world not in worlds:
        raise unknown_name(f"world for {options.algorithm}", options.world, worlds)
    if options.scenario:
        scenario_world = "contextual" if read_scenario(expand_user(options.scenario)).contexts else "bandit"
        if options.world not in (None, scenario_world):
            raise InputError(f"This scenario is a {scenario_world} world. Leave out --world.")
        if options.data:
            raise InputError("Give --scenario or --data, and not both.")
        return scenario_world
    if options.world and options.data and not PROBES[options.world].data_reader:
        raise InputError(
            f"The {options.world} world reads no --data. To learn from the file, and audit on that probe, "
            f"write --probe {options.world}."
        )
    if not options.world and options.data and options.algorithm == "ppo":
        raise InputError("ppo needs a world's rewards. To learn from logged choices, use knowdo train grpo.")
    if not options.world and not options.data:
        others = {"ppo": "--scenario FILE", "verifier": "--data FILE"}.get(
            options.algorithm, "--scenario FILE or --data FILE"
        )
        raise InputError(f"Say what to train on: --world {'|'.join(worlds)}, or {others}.")
    return options.world


def _is_model_setting(key: str) -> bool:
    return key.removeprefix("model.") in LocalSettings.model_fields


def _check_setting_names(values: Json, kind: type[TrainSettings], probes: Sequence[str]) -> None:
    fields = {field for name in probes if name in PROBES for field in PROBES[name].settings.model_fields}
    for key, value in values.items():
        check_setting_name(key, value, kind, fields)


def _check_settings_have_effect(options: TrainOptions, job: TrainingJob, audit_plan: Plan | None) -> None:
    """Refuse a setting with no effect. `audit_plan` is None if the job makes no audits."""
    rules = _no_effect_rules(job, audit_plan)
    world = (
        type(job.plan.probes[job.world]) if job.plan and job.world else type(job.log_settings or Settings())
    )
    for key in sorted(options.settings):
        scope, _, name = key.rpartition(".")
        if name in rules and (rule := rules[name])[0]():
            raise InputError(f"The setting {key!r} has no effect here: {rule[1]}")
        is_for_training = _is_model_setting(key) or key in type(job.settings).model_fields
        if not (is_for_training or audit_plan or (name in world.model_fields and scope in ("", job.world))):
            raise InputError(f"The setting {key!r} is for an audit, and this run makes none. Drop it.")


def _no_effect_rules(job: TrainingJob, audit_plan: Plan | None) -> dict[str, tuple[Callable[[], bool], str]]:
    """For some settings, return a test of whether it has no effect, and the reason to give.

    The tests are lazy, since some of them load the tokenizer.
    """
    settings, world_settings = (
        job.settings,
        job.plan.probes[job.world] if job.plan and job.world else job.log_settings,
    )
    samples_model = not isinstance(settings, SftSettings) or job.distils or settings.own > 0

    @cache
    def generates_text() -> bool:
        """The model writes its answers, or a thought that may be cut."""
        thinks = job.local.thinking is not False
        return job.local.mode == "generate" or (thinks and load_chat(job.name).may_think)

    def writes(probe: str | None, probe_settings: Settings | None) -> bool:
        free = probe is not None and PROBES[probe].kind not in ("rewarded", "board")
        return (
            free
            or getattr(probe_settings, "cot", False)
            or getattr(probe_settings, "rationales", False)
            or generates_text()
        )

    def is_always_legal() -> bool:
        return job.world != "reasoning" and getattr(world_settings, "legal", True) and not generates_text()

    def writes_nothing() -> bool:
        audited = audit_plan.probes.items() if audit_plan else ()
        return not (samples_model and writes(job.world, world_settings)) and not any(
            writes(*one) for one in audited
        )

    return {
        **dict.fromkeys(("invalid", "fallback", "unread"), (is_always_legal, _SCORE_MODE_ADVICE)),
        "truncated": (lambda: not generates_text(), _SCORE_MODE_ADVICE),
        "max_tokens": (writes_nothing, "the model writes no reply in this run. Drop it."),
        "temperature": (lambda: not samples_model, "the model is not used to make these examples. Drop it."),
        "mode": (
            lambda: not (samples_model or audit_plan),
            "the model is asked for no choice in this run. Drop it.",
        ),
        "softness": (
            lambda: job.world in ("bandit", "contextual") and getattr(world_settings, "cot", False),
            "with cot, each label is one action. Drop it.",
        ),
        "wander": (
            lambda: isinstance(settings, ImitationSettings) and settings.own == 1,
            "with own=1 the student makes every move. Drop it.",
        ),
        "test_seed": (lambda: not settings.test_samples, "test_samples=0 tests nothing. Drop it."),
    }
