"""Resolves a user's options into a training job, and refuses a bad one before any weight is loaded."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from knowdo.core.errors import InputError, unknown_name
from knowdo.core.items import Problem
from knowdo.core.settings import validated
from knowdo.core.types import Json
from knowdo.data.files import Data, Source, expand_user
from knowdo.data.items.chats import read_conversations, read_logged_choices
from knowdo.data.items.solutions import read_solutions
from knowdo.data.scenario import read_scenario
from knowdo.envs import transfer
from knowdo.envs.sorting import CONDITIONS
from knowdo.probes.registry import PROBES
from knowdo.probes.ucb.ladder import UcbSettings
from knowdo.runs.options import Options, parse_remedy
from knowdo.runs.plan import Plan, make_plan, with_remedies
from knowdo.train import sft_data
from knowdo.train.engine.folder import started_plan
from knowdo.train.job import TrainingJob, TrainOptions, local_model_name, training_model_settings
from knowdo.train.rollouts import reasoning_settings
from knowdo.train.settings import (
    ROLES,
    SETTINGS,
    SFT_WORLDS,
    LogSettings,
    PpoSettings,
    SftSettings,
    TrainSettings,
    VerifierSettings,
    check_setting_name,
    paper_preset,
    train_settings,
    world_defaults,
)
from knowdo.train.teachers import make_teacher
from knowdo.train.unused import check_options_are_used, check_settings_have_effect, is_model_setting

_ITEM_WORLDS = {
    "sft": list(SFT_WORLDS),
    "ppo": ["reasoning"],
    "grpo": [],
    "verifier": ["reasoning"],
}
_UNSETTABLE = ("cut", "discount", "catalogue")
"""The settings whose default in some world can be removed with the value null."""

_DEFAULT_PROBES = {"bandit": ["bandit", "frequency", "ucb"], "ucb": ["ucb", "bandit"]}
"""The probes that audit a world. `bandit` has no table of knowing against doing, and needs no rationale."""


def make_job(options: TrainOptions) -> TrainingJob:
    """Resolve and check the options. Raise InputError if they cannot work, or if one has no effect."""
    job = _resolve(options)
    audit_plan = make_plan(job.model, job.audit) if job.audit and not options.export else None
    check_settings_have_effect(options, job, audit_plan)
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
    check_options_are_used(options, settings, world)
    log_settings = None
    if from_log:
        given = {key: values.pop(key) for key in list(values) if key in LogSettings.model_fields}
        log_settings = validated(LogSettings, given, "Setting of grpo")

    audited = options.probes or _DEFAULT_PROBES.get(world or "", ())
    probes = list(dict.fromkeys([world, *audited] if world else audited))
    _check_setting_names(values, kind, probes)
    model_values = {k.removeprefix("model."): v for k, v in values.items() if is_model_setting(k)}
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


def _check_setting_names(values: Json, kind: type[TrainSettings], probes: Sequence[str]) -> None:
    fields = {field for name in probes if name in PROBES for field in PROBES[name].settings.model_fields}
    for key, value in values.items():
        check_setting_name(key, value, kind, fields)
