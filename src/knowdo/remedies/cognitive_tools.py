"""Cognitive tools: four reasoning aids that a model may call, each in a new context (Ebouky et al., 2025)."""

from pydantic import Field

from knowdo.core.agent import Decision
from knowdo.remedies.base import QUESTIONS, Done, GuardBehaviour, ModelCallSettings, Remedy, RemedyCost, Turn
from knowdo.remedies.prompts import (
    answer_plainly,
    appended,
    note_situation,
    one_word_situation,
    request_text,
    text_if_ok,
)

_TOOLS = {
    "understand": "Do not solve the problem. Say what it gives, what it asks, and which ideas bear on it.",
    "recall": "Do not solve the problem. Write two like it that you know, each with its worked solution.",
    "examine": "Check the attempt for miscalculations, unfounded assumptions and overlooked conditions.",
    "backtrack": "Find the first step of the attempt that goes astray, and propose another way from there.",
}
_NEED_A_DRAFT = ("examine", "backtrack")
_CHOOSE = (
    "You are solving a problem, and choose what to do next. understand: have the problem analysed. recall: "
    "see solved problems like it. attempt: write a solution. examine: have your attempt checked. backtrack: "
    "have its faulty step found. finish: hand in your solution."
)
_SOLVE = "Solve the problem with the help of these notes."


class CognitiveSettings(ModelCallSettings):
    """Settings of `cognitive-tools`."""

    cap: int = Field(4, ge=1, le=32)
    """The most tools that it may call."""
    tokens: int | None = Field(None, ge=1, le=1_000_000)
    """Tokens that a tool's reply may take. Unset, as many as the agent's reply."""


async def act(settings: CognitiveSettings, turn: Turn) -> Done:
    """Let the model choose tools until it finishes or reaches the cap, and return its last attempt.

    A tool is offered again only once its input has changed, and a new attempt only after a new note.
    """
    problem, notes, used = f"Problem: {request_text(turn.situation)}", list[str](), list[str]()
    steps: list[tuple[str, Decision]] = []
    unavailable, draft, needs_attempt = set(_NEED_A_DRAFT), None, True

    async def attempt() -> Decision:
        situation = appended(turn.situation, "\n\n".join([*notes, _SOLVE])) if notes else turn.situation
        steps.append(("Attempt", decision := await turn.agent(situation)))
        return decision

    while len(used) < settings.cap:
        options = (
            *(tool for tool in _TOOLS if tool not in unavailable),
            *["attempt"] * needs_attempt,
            "finish",
        )
        chosen = await turn.ask(one_word_situation(_CHOOSE, "\n\n".join([problem, *notes]), options))
        steps.append(("What next?", chosen))
        if chosen.action is None:
            return await answer_plainly(turn, steps)
        if chosen.action == "finish":
            break
        if chosen.action == "attempt":
            draft, needs_attempt = await attempt(), False
            if draft.outcome != "ok":
                break
            notes.append(f"Attempt:\n{draft.text}")
            unavailable -= {*_NEED_A_DRAFT}
            continue
        tool = chosen.action
        shown = [f"Attempt:\n{draft.text}"] if draft and tool in _NEED_A_DRAFT else []
        reply = await turn.ask(note_situation("\n\n".join([_TOOLS[tool], problem, *shown]), settings.tokens))
        steps.append((f"Tool: {tool}", reply))
        if not text_if_ok(reply):
            return await answer_plainly(turn, steps)
        notes.append(f"From {tool}:\n{reply.text}")
        used.append(tool)
        unavailable, needs_attempt = unavailable | {tool}, True
    decision = draft if draft and not needs_attempt else await attempt()
    did = "reached the cap" if len(used) == settings.cap else "used tools" if used else "used no tool"
    return Done(did, decision, {"tools": used}, steps=steps)


REMEDY = Remedy(
    "cognitive-tools",
    "Lets the model call on four isolated aids: understand, recall, examine and backtrack.",
    CognitiveSettings,
    act,
    fits=QUESTIONS,
    guard=GuardBehaviour(loggable_facts=("tools",)),
    cost=RemedyCost(
        is_slow=True, costliest_answer=lambda options: "attempt" if "attempt" in options else options[0]
    ),
)
