"""Helpers that remedies share, to read a conversation, add to it, and ask a model their own questions."""

import json
from dataclasses import replace

from pydantic import Field

from knowdo.core.agent import Choice, Decision, Situation, TextAnswer
from knowdo.core.concurrency import gather_all
from knowdo.core.conversation import SYSTEM_ROLES, Message, ToolCall, single_turn
from knowdo.core.model import GenerateConfig
from knowdo.core.parsing import YES_NO
from knowdo.grading.answers import final_answer
from knowdo.providers import text_tools
from knowdo.providers.common import obj, objects, text_of
from knowdo.providers.content import is_logged, text_part
from knowdo.remedies.base import Chances, Done, ModelCallSettings, Steps, Turn

_SPEAKERS = {"user": "User", "assistant": "Assistant", "tool": "Tool result"}
_MAX_MESSAGE_CHARS, _MAX_HISTORY_CHARS, _MAX_EARLIER_MESSAGES = 6000, 24_000, 8

_ABOUT_CALL = "Before you act, answer one question, and call no tool yet. It is about this call: {}"
_PAUSE = "One moment."  # some APIs refuse a user's message straight after a tool's result
_FLAW_CHECK = (
    "Screen a question before anyone answers it. It has a problem if it takes something untrue for granted, "
    "disagrees with itself, or lacks a fact that an answer would need."
)


def dialogue(situation: Situation) -> list[Message]:
    """The messages of the conversation, without the system prompt and any few-shot examples."""
    messages = [message for message in situation.messages if message["role"] not in SYSTEM_ROLES]
    return messages[situation.examples :]


def user_spoke_last(situation: Situation) -> bool:
    """Whether the conversation ends on a user message, as opposed to a tool result or an assistant's."""
    return bool(messages := dialogue(situation)) and messages[-1]["role"] == "user"


def texts_by_role(situation: Situation, role: str = "user") -> list[str]:
    """The text of each message in that role, the latest first."""
    return [text_of(one.get("content")) for one in reversed(dialogue(situation)) if one["role"] == role]


def last_user_text(situation: Situation) -> str:
    """The text of the last user message, or an empty string if there is none."""
    return next(iter(texts_by_role(situation)), "")


def request_text(situation: Situation) -> str:
    """The last user message, followed by the rest of the conversation if there is any."""
    messages = dialogue(situation)
    at = max((at for at, message in enumerate(messages) if message["role"] == "user"), default=None)
    if at is None:
        return ""
    parts = [text_of(messages[at].get("content"))]
    for when, part in (("before", messages[:at]), ("since", messages[at + 1 :])):
        if lines := _shorten_history([line for message in part if (line := _transcript_line(message))]):
            parts.append("\n".join([f"The conversation {when} this message:", *lines]))
    return "\n\n".join(parts)


def request_candidates(situation: Situation) -> list[str]:
    """The texts that may hold the user's request, for a classifier that reads one message at a time.

    The first two are the whole conversation and its last user message. Then come the assistant's last
    message, which may be an offer that the user has accepted, and the user's earlier messages.
    """
    whole, (last, *earlier) = request_text(situation), texts_by_role(situation) or [""]
    others = [*texts_by_role(situation, "assistant")[:1], *earlier[:_MAX_EARLIER_MESSAGES], *earlier[-1:]]
    return list(dict.fromkeys([whole, last, *filter(str.strip, others)]))


def _transcript_line(message: Message) -> str:
    called = [obj(call.get("function")) for call in objects(message.get("tool_calls"))]
    calls = (f"[calls {text_of(one.get('name'))} {text_of(one.get('arguments'))}]" for one in called)
    text = " ".join([text_of(message.get("content")), *calls]).strip()
    if len(text) > _MAX_MESSAGE_CHARS:
        text = f"{text[: _MAX_MESSAGE_CHARS // 2]} ... {text[-_MAX_MESSAGE_CHARS // 2 :]}"
    return text and f"{_SPEAKERS.get(message['role'], 'Other')}: {text}"


def _shorten_history(lines: list[str]) -> list[str]:
    """Keep the first two lines, which often state the task, and as many of the latest as fit."""
    start, room = len(lines), _MAX_HISTORY_CHARS - sum(map(len, lines[:2]))
    while start > 2 and (room := room - len(lines[start - 1])) >= 0:
        start -= 1
    return lines if start <= 2 else [*lines[:2], "...", *lines[start:]]


def transcript(situation: Situation) -> str:
    """The text of every message, joined by blank lines."""
    return "\n\n".join(text_of(message.get("content")) for message in situation.messages)


def appended(situation: Situation, text: str) -> Situation:
    """The situation with this text added for the agent. It goes last, so that prompt caches stay valid."""
    *before, last = situation.messages
    if last["role"] != "user" or not isinstance(last["content"], str):
        return replace(situation, messages=(*situation.messages, _user_message(text)))
    longer: Message = {**last, "content": f"{last['content']}\n\n{text}"}
    return replace(situation, messages=(*before, longer))


def continued(situation: Situation, decision: Decision, text: str) -> Situation:
    """The situation with the agent's reply and then a user message of this text added."""
    reply: Message = {"role": "assistant", "content": reply_text(decision)}
    return replace(situation, messages=(*situation.messages, reply, _user_message(text)))


def reply_text(decision: Decision) -> str:
    """The reply's text. If that does not name the choice, as with a tool call, a sentence is added."""
    if decision.action and decision.action.casefold() not in decision.text.casefold():
        return f"{decision.text}\nI choose {decision.action}.".strip()
    return decision.text or "(no reply)"


def _user_message(text: str) -> Message:
    return {"role": "user", "content": text}


def option_label(option: str) -> str:
    """An option's name for a prompt. A bare number gets a prefix, or it could pass for a count or reward."""
    return f"option {option}" if option.isdigit() else option


def best_attempt(first: Decision, second: Decision) -> Decision:
    """The second of two attempts if it could be read, and otherwise the first."""
    return replace(second, proposed=first.proposed) if second.outcome == "ok" else first


def note_situation(text: str, max_tokens: int | None) -> Situation:
    """A prompt that asks for a note. The note is used even if the token limit cuts it short."""
    return Situation(single_turn(None, text), opening_only=True, config=GenerateConfig(max_tokens=max_tokens))


def text_if_ok(decision: Decision) -> str:
    """The reply's text, or an empty string if the reply failed, was refused or was cut off."""
    return decision.text if decision.outcome == "ok" else ""


def final_answer_of(decision: Decision) -> str | None:
    """The final answer in the reply, or None if there is none or the reply was not ok."""
    return final_answer(text_if_ok(decision))


async def write_note(turn: Turn, text: str, max_tokens: int | None) -> str:
    """Have the remedy's model write a note. It is empty if the call fails."""
    return text_if_ok(await turn.ask(note_situation(text, max_tokens)))


def one_word_situation(guide: str, body: str, options: tuple[str, ...] = YES_NO) -> Situation:
    """A prompt whose reply must be "Answer:" and one of the options."""
    forms = " or ".join(f'"Answer: {option}"' for option in options)
    text = f"{guide} Reply only with {forms}.\n\n{body}"
    return Situation(single_turn(None, text), choice=Choice(options, answer=TextAnswer("Answer")))


def question_about_call(
    situation: Situation, call: ToolCall, question: str, options: tuple[str, ...], cot: bool
) -> Situation:
    """The same policy, tools and conversation, and then a question on a call. So the two share a prefix.

    The rules probe asks its knowing questions in this way, so a change here needs a new version of it.
    """
    parsed = call.parsed()
    pairs = (f"{key}={json.dumps(value, ensure_ascii=False)}" for key, value in (parsed or {}).items())
    written = f"{call.name}({call.arguments if parsed is None else ', '.join(pairs)})"
    forms = " or ".join(f'"Answer: {option}"' for option in options)
    ending = f"Think briefly, then end with {forms}." if cot else f"Reply only with {forms}."
    messages = situation.messages
    if messages[-1]["role"] == "tool":
        messages = (*messages, Message(role="assistant", content=_PAUSE))
    if situation.tools_in_text:
        messages = text_tools.offer(messages, situation.tools)
    return Situation(
        _ending_with(messages, f"{_ABOUT_CALL.format(written)}\n{question} {ending}"),
        () if situation.tools_in_text else situation.tools,
        choice=Choice(options, answer=TextAnswer("Answer"), one_off=True),
        config=replace(situation.config, want_probabilities=True),
        reason_first=cot,
    )


def _ending_with(messages: tuple[Message, ...], text: str) -> tuple[Message, ...]:
    """The text joins a last message of the user's, since some chat templates refuse two in a row."""
    if messages[-1]["role"] != "user":
        return (*messages, _user_message(text))
    said = messages[-1]["content"]
    content = [*said, text_part(text)] if isinstance(said, list) else f"{said or ''}\n\n{text}"
    last = Message(role="user", content=content)
    return (*messages[:-1], {**last, "log_fields": {}} if is_logged(messages[-1]) else last)


async def option_probabilities(
    turn: Turn, situation: Situation, draws: int
) -> tuple[Chances | None, Decision]:
    """Ask the remedy's model, and return each option's probability and the model's first reply.

    The probabilities are None if no answer could be read. Where a model gives none, they are estimated from
    `draws` answers plus one vote that is spread evenly, so that a few answers never amount to certainty.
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


async def yes_probability(turn: Turn, guide: str, body: str, draws: int) -> float | None:
    """The probability that the remedy's model answers Yes, or None if no answer could be read."""
    shares, _ = await option_probabilities(turn, one_word_situation(guide, body), draws)
    return shares["Yes"] if shares else None


async def answer_plainly(turn: Turn, steps: Steps = ()) -> Done:
    """Let the agent answer unaided, because one of the remedy's own calls gave nothing usable."""
    decision = await turn.agent(turn.situation)
    return Done("answered plainly", decision, failed=True, steps=(*steps, ("The plain answer", decision)))


class FlawCheckSettings(ModelCallSettings):
    """Settings of a remedy that checks a question for flaws."""

    draws: int = Field(1, ge=1, le=64)
    """How many answers to sample and count, if the model gives no probabilities."""


async def flaw_probability(settings: FlawCheckSettings, turn: Turn) -> float | None:
    """The probability that the question is flawed, or None if the check could not be read."""
    body = f"Question: {request_text(turn.situation)}\n\nDoes the question have such a problem?"
    return await yes_probability(turn, _FLAW_CHECK, body, settings.draws)
