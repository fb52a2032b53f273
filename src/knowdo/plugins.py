"""The public names with which another package adds a probe or a remedy."""

import inspect
import json
import re
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any, Literal

from knowdo.core.agent import Decision, Kind
from knowdo.core.errors import one_line, user_code_errors
from knowdo.core.seeds import Rng
from knowdo.core.settings import Settings as RemedySettings
from knowdo.probes.base import Probe
from knowdo.probes.cases import Case, Question, probe_from_cases
from knowdo.probes.cases import CaseSettings as ProbeSettings
from knowdo.remedies.base import ALL_KINDS, CHOICES, QUESTIONS, Done, GuardBehaviour, Remedy, Turn
from knowdo.remedies.prompts import appended, continued

__all__ = [
    "Case",
    "Done",
    "ProbeSettings",
    "Question",
    "RemedySettings",
    "Turn",
    "appended",
    "continued",
    "probe",
    "remedy",
]

_FITS: dict[str, tuple[Kind, ...]] = {
    "choices": (*CHOICES, "label"),
    "questions": QUESTIONS,
    "tools": ("tools",),
    "any": ALL_KINDS,
}


def probe(
    name: str,
    question: str,
    case: Callable[[Any, Rng], Case],
    *,
    settings: type[ProbeSettings] = ProbeSettings,
    version: int = 1,
) -> Probe[Any]:
    """Make a probe of the knowing-doing gap. `case(settings, rng)` must draw only from `rng`."""
    _check_fields(name, {"question": question}, {"case": case}, version)
    _check_settings(settings, ProbeSettings, "ProbeSettings")
    if inspect.iscoroutinefunction(case):
        raise ValueError("case must be a plain function, and not an async one")
    return probe_from_cases(name, question, case, settings, version)


def remedy(
    name: str,
    about: str,
    act: Callable[[Any, Turn], Awaitable[Done]],
    *,
    fits: Literal["choices", "questions", "tools", "any"],
    settings: type[RemedySettings] = RemedySettings,
    version: int = 1,
) -> Remedy[Any]:
    """Make a remedy from `async act(settings, turn)`, which returns a `Done`.

    `fits` names the turns that it acts on: those with options, free replies with no tools, those in which
    tools are on offer, or any turn.
    """
    _check_fields(name, {"about": about}, {"act": act}, version)
    _check_settings(settings, RemedySettings, "RemedySettings")
    if not isinstance(fits, str) or fits not in _FITS:
        raise ValueError(f"fits is {one_line(repr(fits), 40)}; give one of: {', '.join(_FITS)}")

    async def checked(own: Any, turn: Turn) -> Done:
        with user_code_errors(f"The remedy {name}", "a turn"):
            if not inspect.isawaitable(acting := act(own, turn)):
                raise TypeError("act must be an async function")
            return _check_done(await acting, turn)

    edits_calls = fits in ("tools", "any")
    return Remedy(
        name,
        about,
        settings,
        checked,
        _FITS[fits],
        version=version,
        guard=GuardBehaviour(needs_whole_conversation=not edits_calls, edits_calls=edits_calls),
        user_code=act,
    )


def _check_done(done: object, turn: Turn) -> Done:
    if not isinstance(done, Done):
        raise TypeError(f"it returned {type(done).__name__}, and not a Done")
    if not isinstance(done.did, str) or not done.did.strip() or not isinstance(done.decision, Decision):
        raise TypeError("a Done takes a few words, and then a decision that the agent was awaited for")
    choice, decision = turn.situation.choice, done.decision
    may_be_none = decision.outcome != "ok" or decision.no_choice
    if choice and decision.action not in (*choice.options, *([None] if may_be_none else [])):
        raise ValueError(f"{decision.action!r} is not among the options")
    if not isinstance(decision.text, str):
        raise TypeError("a decision's text must be a string")
    json.dumps(dict(done.facts))
    return done


def _check_fields(
    name: object, texts: dict[str, object], functions: dict[str, object], version: object
) -> None:
    """Check what probes and remedies share. A name must fit into call keys and the names of settings."""
    legal = isinstance(name, str) and re.fullmatch(r"[a-z][a-z0-9-]{0,39}", name)
    if not legal or name in ("model", "judge", "scan"):
        raise ValueError(f"{name!r} cannot be a name; use lower-case letters, digits and hyphens")
    for field, text in texts.items():
        if not isinstance(text, str) or not text.strip():
            raise ValueError(f"{field} must be a string, and not empty")
    for field, function in functions.items():
        if not callable(function):
            raise ValueError(f"{field} must be a function")
    if type(version) is not int or version < 1:
        raise ValueError(f"version is {version!r}; give a whole number from 1")


def _check_settings(settings: object, base: type[RemedySettings], called: str) -> None:
    """Check that the settings can be stored with a run, as JSON beside the version."""
    if not isinstance(settings, type) or not issubclass(settings, base):
        raise ValueError(f"settings must be a subclass of knowdo.plugins.{called}")
    if "version" in settings.model_fields:
        raise ValueError("no setting can be named version")
    for key, value in settings.model_construct().model_dump(warnings=False).items():
        try:
            json.dumps(None if isinstance(value, Path) and base is RemedySettings else value)
        except TypeError:
            raise ValueError(f"the setting {key} must be a JSON value, such as a string or a list") from None
