"""What another package needs to add a probe or a remedy. `docs/extending.md` lists what is promised."""

import re
from collections.abc import Awaitable, Callable
from typing import Any, Literal

from knowdo.core.errors import blamed
from knowdo.core.seeds import Rng
from knowdo.core.settings import Settings as RemedySettings
from knowdo.probes.base import Probe
from knowdo.probes.cases import Case, Question, of_cases
from knowdo.probes.cases import CaseSettings as ProbeSettings
from knowdo.remedies.base import CHOICES, QUESTIONS, Done, Remedy, Turn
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


def probe(
    name: str,
    question: str,
    case: Callable[[Any, Rng], Case],
    *,
    settings: type[ProbeSettings] = ProbeSettings,
    version: int = 1,
) -> Probe[Any]:
    """A probe of the gap. `case(settings, rng)` must take all its luck from `rng`."""
    return of_cases(_named(name), question, case, settings, version)


def remedy(
    name: str,
    about: str,
    act: Callable[[Any, Turn], Awaitable[Done]],
    *,
    fits: Literal["choices", "questions"],
    settings: type[RemedySettings] = RemedySettings,
    version: int = 1,
) -> Remedy[Any]:
    kinds = {"choices": (*CHOICES, "label"), "questions": QUESTIONS}[fits]

    async def checked(own: Any, turn: Turn) -> Done:
        with blamed(f"The remedy {name}", "a turn"):
            done, choice = await act(own, turn), turn.situation.choice
            if choice and done.decision.action not in (None, *choice.options):
                raise ValueError(f"{done.decision.action!r} is not among the options")
        return done

    return Remedy(
        _named(name), about, settings, checked, kinds, buffers=True, trainable=False, version=version
    )


def _named(name: str) -> str:
    """A name is part of the keys of calls, and of settings."""
    if not re.fullmatch(r"[a-z][a-z0-9-]{0,39}", name) or name in ("model", "judge", "scan"):
        raise ValueError(f"{name!r} cannot be a name; use lower-case letters, digits and hyphens")
    return name
