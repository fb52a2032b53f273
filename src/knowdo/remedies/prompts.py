"""Ways in which remedies add to a conversation, and put questions of their own."""

from dataclasses import replace

from knowdo.core.agent import Choice, Decision, Situation
from knowdo.core.calls import Json, conversation
from knowdo.core.parsing import YES_NO
from knowdo.core.together import together
from knowdo.remedies.base import Turn
from knowdo.wire.common import text_of


def request_of(situation: Situation) -> str:
    return next((text_of(m["content"]) for m in reversed(situation.messages) if m["role"] == "user"), "")


def transcript(situation: Situation) -> str:
    return "\n\n".join(text_of(message.get("content")) for message in situation.messages)


def appended(situation: Situation, text: str) -> Situation:
    """The text goes last, so that any cache of the prompt stays valid."""
    *before, last = situation.messages
    if last["role"] != "user" or not isinstance(last["content"], str):
        return replace(situation, messages=(*situation.messages, _user(text)))
    return replace(situation, messages=(*before, {**last, "content": f"{last['content']}\n\n{text}"}))


def continued(situation: Situation, decision: Decision, text: str) -> Situation:
    """The conversation after the agent's reply and a word back. A choice made by a call is put in words."""
    reply: Json = {"role": "assistant", "content": told(decision)}
    return replace(situation, messages=(*situation.messages, reply, _user(text)))


def told(decision: Decision) -> str:
    if decision.action and decision.action.casefold() not in decision.text.casefold():
        return f"{decision.text}\nI choose {decision.action}.".strip()
    return decision.text or "(no reply)"


def _user(text: str) -> Json:
    return {"role": "user", "content": text}


def label(option: str) -> str:
    """A bare number could be taken for a count or a reward."""
    return f"option {option}" if option.isdigit() else option


def again(first: Decision, second: Decision) -> Decision:
    """The second of two tries, unless only the first could be read."""
    return replace(second, proposed=first.proposed) if second.outcome == "ok" else first


async def note(turn: Turn, text: str, max_tokens: int | None) -> str:
    """What the remedy's model writes, even if cut short; empty if the call fails."""
    decision = await turn.ask(Situation(conversation(None, text), max_tokens=max_tokens, opening_only=True))
    return decision.text if decision.outcome == "ok" else ""


async def belief(turn: Turn, guide: str, body: str, draws: int) -> float | None:
    """The remedy's model's probability of Yes; None if no answer could be read.

    Where a model gives no probabilities, it is estimated from `draws` answers with half a vote added to
    each side, so that few answers never amount to certainty.
    """
    text = f'{guide} Reply only with "Answer: Yes" or "Answer: No".\n\n{body}'
    situation = Situation(conversation(None, text), Choice(YES_NO, marker="Answer"))
    first = await turn.ask(replace(situation, want_probabilities=True))
    if first.probabilities:
        return first.probabilities.get("Yes", 0.0)
    others = await together(*(turn.ask(situation) for _ in range(draws - 1)))
    votes = [decision.action for decision in (first, *others) if decision.action]
    return (votes.count("Yes") + 0.5) / (len(votes) + 1) if votes else None
