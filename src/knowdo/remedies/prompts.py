"""Ways in which remedies add to a conversation, and put questions of their own."""

from dataclasses import replace

from knowdo.core.agent import Choice, Decision, Situation
from knowdo.core.answers import final_answer
from knowdo.core.calls import Json, conversation
from knowdo.core.parsing import YES_NO
from knowdo.core.together import together
from knowdo.remedies.base import Chances, Done, Steps, Turn
from knowdo.wire.common import text_of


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


def asking(text: str, max_tokens: int | None) -> Situation:
    """For a note, which is of use even if it is cut short."""
    return Situation(conversation(None, text), max_tokens=max_tokens, opening_only=True)


def written(decision: Decision) -> str:
    return decision.text if decision.outcome == "ok" else ""


def answer_of(decision: Decision) -> str | None:
    return final_answer(written(decision))


async def note(turn: Turn, text: str, max_tokens: int | None) -> str:
    """What the remedy's model writes; empty if the call fails."""
    return written(await turn.ask(asking(text, max_tokens)))


def one_word(guide: str, body: str, options: tuple[str, ...] = YES_NO) -> Situation:
    forms = " or ".join(f'"Answer: {option}"' for option in options)
    text = f"{guide} Reply only with {forms}.\n\n{body}"
    return Situation(conversation(None, text), Choice(options, marker="Answer"))


async def beliefs(turn: Turn, situation: Situation, draws: int) -> tuple[Chances | None, Decision]:
    """The remedy's model's probability of each option, or None if no answer could be read; and its reply.

    Where a model gives no probabilities, they are estimated from `draws` answers and one more vote that is
    spread evenly, so that few answers never amount to certainty.
    """
    assert situation.choice
    options = situation.choice.options
    first = await turn.ask(replace(situation, want_probabilities=True))
    if first.probabilities:
        return {option: first.probabilities.get(option, 0.0) for option in options}, first
    others = await together(*(turn.ask(situation) for _ in range(draws - 1)))
    votes = [decision.action for decision in (first, *others) if decision.action]
    shares = {option: (votes.count(option) + 1 / len(options)) / (len(votes) + 1) for option in options}
    return shares if votes else None, first


async def belief(turn: Turn, guide: str, body: str, draws: int) -> float | None:
    """Its probability of Yes."""
    shares, _ = await beliefs(turn, one_word(guide, body), draws)
    return shares["Yes"] if shares else None


async def plainly(turn: Turn, steps: Steps = ()) -> Done:
    """The agent's answer as if the remedy were not there, since a call of the remedy's was of no use."""
    decision = await turn.agent(turn.situation)
    return Done("answered plainly", decision, failed=True, steps=(*steps, ("The plain answer", decision)))
