"""Refusing the settings that a training job, as it was resolved, would have no use for."""

from collections.abc import Callable
from functools import cache
from typing import TYPE_CHECKING

from knowdo.core.errors import InputError
from knowdo.core.settings import Settings
from knowdo.models.local.loading import load_chat
from knowdo.probes.registry import PROBES
from knowdo.runs.plan import Plan
from knowdo.train.asked import Asked, is_models
from knowdo.train.settings import SftSettings, TaughtSettings

if TYPE_CHECKING:
    from knowdo.train.job import Job

_SCORED = "mode=score picks a legal action every time. Add --set mode=generate, or drop it."


def check_effect(asked: Asked, job: "Job", tested: Plan | None) -> None:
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
