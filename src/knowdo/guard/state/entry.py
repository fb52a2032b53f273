"""One row of the audit trail."""

import re
import secrets
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from knowdo.core.calls import Json
from knowdo.guard.coverage import unguarded

Traffic = Literal["guarded", "holdout", "shadow"]
LATE = "_late"
"""Ends the id of a decision that went out before it could be stored, so that every worker can tell."""
_LATE_ID = re.compile(rf"dec_([0-9a-f]{{11}})[0-9a-f]{{16}}{LATE}")


def late_since(decision_id: str) -> float | None:
    """When such a decision was made."""
    return int(found[1], 16) / 1000 if (found := _LATE_ID.fullmatch(decision_id)) else None


def _new_id() -> str:
    """In order of time, which keeps the index compact, and not to be guessed."""
    return f"dec_{time.time_ns() // 1_000_000:011x}{secrets.token_hex(8)}"


@dataclass
class Entry:
    """Filled in as a request goes through. In shadow, what a remedy did is what it would have done."""

    protocol: str
    model: str
    traffic: Traffic
    kind: Literal["choice", "tools", "question", "other"]
    episode: str | None = None
    stack: str = ""
    holdout: float = 0.0
    """The remedies with their settings, and the share of traffic that was being held out."""
    id: str = field(default_factory=_new_id)
    time: float = field(default_factory=time.time)
    choice: str | None = None
    """Names the governed choice, so that rewards for another never mix with its own."""
    context: str | None = None
    options: tuple[str, ...] = ()
    after_call: bool = False
    """The last message is a tool's result."""
    status: int | None = None
    outcome: str | None = None
    """Of the agent's reply: an audit's outcomes, or `cancelled`. None while it is on its way."""
    proposed: str | None = None
    sent: str | None = None
    """The option that the client got. None if the reply made no choice."""
    would: str | None = None
    """In shadow, the option that it would have got."""
    tools_called: tuple[str, ...] = ()
    """In the reply that the client got."""
    chooser: str | None = None
    """The remedy that decided in the agent's place."""
    changed: bool = False
    """The request or the reply is not as it came."""
    propensity: float | None = None
    """The chance of `sent`, given the proposal, where remedies draw it."""
    task_class: str | None = None
    confidence: float | None = None
    acts: tuple[Mapping[str, Any], ...] = ()
    """Each has `remedy` and `did`, and may have facts."""
    failure: str | None = None
    """The remedy that failed, a colon, and why."""
    skipped: str | None = None
    """Why remedies that fit did nothing."""
    calls: int = 0
    input_tokens: int | None = None
    output_tokens: int | None = None
    """Over all calls. None unless each of them reported its usage."""
    added_calls: int = 0
    added_input_tokens: int | None = 0
    added_output_tokens: int | None = 0
    """The part of those that went on calls whose reply the client did not get."""
    seconds: float | None = None
    asked: str | None = None
    reply: str | None = None
    said: str | None = None
    """Text that the client got in place of `reply`."""
    tools: tuple[Json, ...] = ()
    """Kept once for all the rows that offer them, in `toolsets`."""

    @property
    def unguarded(self) -> str | None:
        """Why no remedy acted, on the side on which one might have."""
        if self.traffic != "guarded":
            return None
        dids = [act["did"] for act in self.acts]
        return unguarded(dids, bool(self.chooser), bool(self.failure), self.skipped)
