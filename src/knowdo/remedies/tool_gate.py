"""Tool gate: decide whether a request needs a tool, and then withhold, offer or require the tools."""

import asyncio
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Self

from pydantic import Field, model_validator

from knowdo.core.agent import Decision
from knowdo.data.files import Data, expand_user
from knowdo.models.gate import Gate, read_gate
from knowdo.providers.text_tools import describe_tools
from knowdo.remedies.base import (
    AFTER_A_CALL,
    Done,
    GuardBehaviour,
    ModelCallSettings,
    Remedy,
    RemedyFiles,
    Turn,
)
from knowdo.remedies.prompts import (
    appended,
    best_attempt,
    request_candidates,
    request_text,
    user_spoke_last,
    yes_probability,
)

_GUIDE = (
    "Decide, without doing it, whether a request can only be met with one of the tools below. It can be met "
    "without them if it gives all that is needed, or if that is common knowledge."
)
INSIST = "Call one of your tools for this; do not answer from memory."


class GateSettings(ModelCallSettings):
    """Settings of `tool-gate`."""

    gate: Path | None = None
    """The folder that `knowdo train gate` wrote. Unset, the model judges."""
    needless: float = Field(1.0, gt=0, le=1e9)
    """What a needless call costs you."""
    missed: float = Field(1.0, gt=0, le=1e9)
    """What a missed call costs you."""
    sure: float = Field(0.7, ge=0.5, le=1)
    """Withhold or require tools only if the opposite mistake has this share of the expected cost."""
    require: bool = True
    """Insist on a call where one is needed. If false, the tools are only offered."""
    draws: int = Field(3, ge=1, le=64)
    """How many answers to sample and count, if the model gives no probabilities."""

    def idle(self) -> dict[str, str]:
        return {"draws": "a model that judges in place of the gate"} if self.gate else {}

    @model_validator(mode="after")
    def _one_source(self) -> Self:
        if self.gate and self.model:
            raise ValueError("either a trained gate or a model decides; drop one of them")
        return self


def read(settings: GateSettings) -> Data[Gate] | None:
    """Load the trained gate, if the settings name one."""
    gate = read_gate(expand_user(settings.gate)) if settings.gate else None
    return Data(gate, gate.digest) if gate else None


async def act(settings: GateSettings, turn: Turn) -> Done:
    """Judge the request, and ask the agent without tools, with them, or with a call required."""
    situation = turn.situation
    if not user_spoke_last(situation):
        return Done(AFTER_A_CALL, await turn.agent(situation))
    if not (judgments := await _classify(settings, turn)):
        decision = await turn.agent(situation)
        return Done("offered, with no judgment", decision, {"used": _tools_called(decision)}, failed=True)
    classes = min(judgments, key=lambda one: one["internal"])
    need, risks = (
        1 - classes["internal"],
        [_withholding_risk(settings, 1 - one["internal"]) for one in judgments],
    )
    # Any part of the conversation can keep the tools on offer, but an earlier message cannot force a call.
    if max(risks) < 1 - settings.sure:
        did, decision = "withheld", await turn.agent(replace(situation, tools=()))
    elif min(risks[:2]) > settings.sure and settings.require and not situation.config.must_call:
        did, decision = "required", await _require_call(turn)
    else:
        did, decision = "offered", await turn.agent(situation)
    likeliest = max(classes, key=classes.__getitem__)
    facts = {
        "class": likeliest,
        "confidence": classes[likeliest],
        "need": need,
        "used": _tools_called(decision),
    }
    return Done(did, decision if did == "offered" else replace(decision, chooser=turn.remedy), facts)


def _withholding_risk(settings: GateSettings, need: float) -> float:
    """The share of the expected cost that comes from a missed call. It is a half at break-even."""
    return need * settings.missed / (need * settings.missed + (1 - need) * settings.needless)


async def _classify(settings: GateSettings, turn: Turn) -> list[Mapping[str, float]]:
    """The probability of each task class, or an empty list if the judgment could not be read.

    A model judges the whole request once. A trained gate judges each of `request_candidates`.
    """
    request, tools = request_text(turn.situation), turn.situation.tools
    if turn.data:
        return [
            await asyncio.to_thread(turn.data.classify, one, tools)
            for one in request_candidates(turn.situation)
        ]
    body = f"Tools:\n{describe_tools(tools)}\n\nRequest: {request}\n\nIs a tool needed?"
    need = await yes_probability(turn, _GUIDE, body, settings.draws)
    return [] if need is None else [{"internal": 1 - need, "external": need}]


async def _require_call(turn: Turn) -> Decision:
    """Require a call, and ask again in words if none came: some servers and all Python agents ignore it."""
    first = await turn.agent(turn.situation.with_config(must_call=True))
    if first.tool_calls or first.outcome == "error":
        return first
    return best_attempt(first, await turn.agent(appended(turn.situation, INSIST)))


def _tools_called(decision: Decision) -> list[str]:
    return sorted({call.name for call in decision.tool_calls})


REMEDY = Remedy(
    "tool-gate",
    "Decides whether a request needs a tool, then withholds, offers or requires the tools.",
    GateSettings,
    act,
    fits=("tools",),
    files=RemedyFiles(read, trained_on=Gate.has_seen),
    guard=GuardBehaviour(
        streams_when=lambda settings, situation: not situation.config.must_call, loggable_facts=("class",)
    ),
)
