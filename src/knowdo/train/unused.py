"""Refuses an option or a setting that would have no effect on a training job."""

from collections.abc import Callable
from functools import cache

from knowdo.core.errors import InputError
from knowdo.core.settings import Settings
from knowdo.data.files import expand_user
from knowdo.models.local.loading import load_chat
from knowdo.models.settings import LocalSettings
from knowdo.probes.registry import PROBES
from knowdo.runs.plan import Plan
from knowdo.train.job import TrainingJob, TrainOptions
from knowdo.train.settings import (
    UPDATE_ONLY,
    ImitationSettings,
    SftSettings,
    TrainSettings,
    unused_settings,
)

_SCORE_MODE_ADVICE = "mode=score picks a legal action every time. Add --set mode=generate, or drop it."


def check_options_are_used(options: TrainOptions, settings: TrainSettings, world: str | None) -> None:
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


def is_model_setting(key: str) -> bool:
    """Whether the key of a `--set` names a setting of the model."""
    return key.removeprefix("model.") in LocalSettings.model_fields


def check_settings_have_effect(options: TrainOptions, job: TrainingJob, audit_plan: Plan | None) -> None:
    """Refuse a setting with no effect. `audit_plan` is None if the job makes no audits."""
    rules = _no_effect_rules(job, audit_plan)
    world = (
        type(job.plan.probes[job.world]) if job.plan and job.world else type(job.log_settings or Settings())
    )
    for key in sorted(options.settings):
        scope, _, name = key.rpartition(".")
        if name in rules and (rule := rules[name])[0]():
            raise InputError(f"The setting {key!r} has no effect here: {rule[1]}")
        is_for_training = is_model_setting(key) or key in type(job.settings).model_fields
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
