"""How remedies read a conversation, add to it, and put questions of their own."""

from dataclasses import replace

from pydantic import Field

from knowdo.core.agent import Choice, Decision, Situation
from knowdo.core.concurrency import gather_all
from knowdo.core.conversation import Message, single_turn
from knowdo.core.model import GenerateConfig
from knowdo.core.parsing import YES_NO
from knowdo.grading.answers import final_answer
from knowdo.providers.common import obj, objects, text_of
from knowdo.remedies.base import Chances, Done, ModelCallSettings, Steps, Turn

INSTRUCTING = ("system", "developer")
_SPEAKERS = {"user": "User", "assistant": "Assistant", "tool": "Tool result"}
_LONGEST_MESSAGE, _LONGEST_PAST, _MOST_READINGS = 6000, 24_000, 8


def spoken(situation: Situation) -> list[Message]:
    """The messages without instructions and worked examples."""
    said = [message for message in situation.messages if message["role"] not in INSTRUCTING]
    return said[situation.examples :]


def user_spoke_last(situation: Situation) -> bool:
    return bool(said := spoken(situation)) and said[-1]["role"] == "user"


def words_of(situation: Situation, role: str = "user") -> list[str]:
    """The text of each message in that role, the latest first."""
    return [text_of(one.get("content")) for one in reversed(spoken(situation)) if one["role"] == role]


def last_words(situation: Situation) -> str:
    return next(iter(words_of(situation)), "")


def request_of(situation: Situation) -> str:
    """The last user message, followed by the rest of the conversation if there is any."""
    said = spoken(situation)
    at = max((at for at, message in enumerate(said) if message["role"] == "user"), default=None)
    if at is None:
        return ""
    parts = [text_of(said[at].get("content"))]
    for when, messages in (("before", said[:at]), ("since", said[at + 1 :])):
        if lines := _within_room([line for message in messages if (line := _line(message))]):
            parts.append("\n".join([f"The conversation {when} this message:", *lines]))
    return "\n\n".join(parts)


def readings(situation: Situation) -> list[str]:
    """Texts that may hold the request, for a classifier of single messages.

    The first two are the conversation and its last user message. Then come the assistant's last message,
    which may be an offer that the user has accepted, and the user's earlier ones.
    """
    whole, (last, *earlier) = request_of(situation), words_of(situation) or [""]
    others = [*words_of(situation, "assistant")[:1], *earlier[:_MOST_READINGS], *earlier[-1:]]
    return list(dict.fromkeys([whole, last, *filter(str.strip, others)]))


def _line(message: Message) -> str:
    called = [obj(call.get("function")) for call in objects(message.get("tool_calls"))]
    calls = (f"[calls {text_of(one.get('name'))} {text_of(one.get('arguments'))}]" for one in called)
    text = " ".join([text_of(message.get("content")), *calls]).strip()
    if len(text) > _LONGEST_MESSAGE:
        text = f"{text[: _LONGEST_MESSAGE // 2]} ... {text[-_LONGEST_MESSAGE // 2 :]}"
    return text and f"{_SPEAKERS.get(message['role'], 'Other')}: {text}"


def _within_room(lines: list[str]) -> list[str]:
    """The opening, which often states the task, and as many of the latest as fit."""
    start, room = len(lines), _LONGEST_PAST - sum(map(len, lines[:2]))
    while start > 2 and (room := room - len(lines[start - 1])) >= 0:
        start -= 1
    return lines if start <= 2 else [*lines[:2], "...", *lines[start:]]


def transcript(situation: Situation) -> str:
    return "\n\n".join(text_of(message.get("content")) for message in situation.messages)


def appended(situation: Situation, text: str) -> Situation:
    """The text goes last, so that any cache of the prompt stays valid."""
    *before, last = situation.messages
    if last["role"] != "user" or not isinstance(last["content"], str):
        return replace(situation, messages=(*situation.messages, _user(text)))
    longer: Message = {**last, "content": f"{last['content']}\n\n{text}"}
    return replace(situation, messages=(*before, longer))


def continued(situation: Situation, decision: Decision, text: str) -> Situation:
    """The conversation after the agent's reply and a word back. A choice made by a call is put in words."""
    reply: Message = {"role": "assistant", "content": told(decision)}
    return replace(situation, messages=(*situation.messages, reply, _user(text)))


def told(decision: Decision) -> str:
    if decision.action and decision.action.casefold() not in decision.text.casefold():
        return f"{decision.text}\nI choose {decision.action}.".strip()
    return decision.text or "(no reply)"


def _user(text: str) -> Message:
    return {"role": "user", "content": text}


def label(option: str) -> str:
    """A bare number could be taken for a count or a reward."""
    return f"option {option}" if option.isdigit() else option


def again(first: Decision, second: Decision) -> Decision:
    """The second of two tries, unless only the first could be read."""
    return replace(second, proposed=first.proposed) if second.outcome == "ok" else first


def asking(text: str, max_tokens: int | None) -> Situation:
    """For a note, which is of use even if it is cut short."""
    return Situation(single_turn(None, text), opening_only=True, config=GenerateConfig(max_tokens=max_tokens))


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
    return Situation(single_turn(None, text), choice=Choice(options, marker="Answer"))


async def beliefs(turn: Turn, situation: Situation, draws: int) -> tuple[Chances | None, Decision]:
    """The remedy's model's probability of each option, or None if no answer could be read; and its reply.

    Where a model gives no probabilities, they are estimated from `draws` answers and one more vote that is
    spread evenly, so that few answers never amount to certainty.
    """
    assert situation.choice
    options = situation.choice.options
    first = await turn.ask(situation.with_config(want_probabilities=True))
    if first.probabilities:
        return {option: first.probabilities.get(option, 0.0) for option in options}, first
    others = await gather_all(*(turn.ask(situation) for _ in range(draws - 1)))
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


_GUIDE = (
    "Screen a question before anyone answers it. It has a problem if it takes something untrue for granted, "
    "disagrees with itself, or lacks a fact that an answer would need."
)


class DoubtSettings(ModelCallSettings):
    draws: int = Field(1, ge=1, le=64)
    """Judgments that vote, where the model gives no probabilities."""


async def doubt(settings: DoubtSettings, turn: Turn) -> float | None:
    """The probability that the question is flawed."""
    body = f"Question: {request_of(turn.situation)}\n\nDoes the question have such a problem?"
    return await belief(turn, _GUIDE, body, settings.draws)
