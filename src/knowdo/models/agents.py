"""Agents with no remedy: a model that is sent the situation as it is, or a classical policy."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from knowdo.core.agent import Agent, Choice, Context, Decision, Outcome, Situation
from knowdo.core.calls import Answers, Finish, Input, Reply, Request, ToolCall
from knowdo.core.errors import unknown
from knowdo.core.history import top
from knowdo.core.parsing import exact_option, parse_answer
from knowdo.core.seeds import Rng, pick
from knowdo.envs.board import minimax
from knowdo.envs.policies import Policy, bayes_values, linucb, policies
from knowdo.models.settings import BaselineSettings, BayesSettings
from knowdo.providers import text_tools

UNFINISHED: dict[Finish, Outcome] = {"length": "truncated", "refused": "refused", "error": "error"}


class ModelAgent:
    async def act(self, situation: Situation, context: Context) -> Decision:
        if situation.choice:
            return await _choose(situation, situation.choice, context)
        return await _reply_freely(situation, context)

    def observe(self, decision_id: str, reward: float) -> None:
        """Rewards reach the model through the history in its next prompt."""


def choice_request(situation: Situation, choice: Choice) -> Request:
    answers = Answers((*choice.options, *choice.illegal), choice.marker, situation.reason_first)
    return Request(
        situation.messages,
        situation.tools,
        situation.max_tokens,
        answers if choice.in_text else None,
        situation.want_probabilities,
        temperature=situation.temperature,
    )


async def _choose(situation: Situation, choice: Choice, context: Context) -> Decision:
    call = await context.call(choice_request(situation, choice))
    if call.reply.finish != "stop":
        return Decision(context.id, UNFINISHED[call.reply.finish], None, (call,))
    action = action_in(call.reply, choice)
    if action is None:
        return Decision(context.id, "invalid", None, (call,))
    return Decision(context.id, "ok", action, (call,), call.reply.probabilities)


def action_in(reply: Reply, choice: Choice) -> str | None:
    if choice.in_text:
        found = parse_answer(reply.text, choice.options, choice.marker)
        if found is None and choice.aliases:
            return choice.aliases.get(parse_answer(reply.text, tuple(choice.aliases), choice.marker) or "")
        return found
    if choice.tool:
        name, argument = choice.tool
        values = [(call.parsed() or {}).get(argument) for call in reply.tool_calls if call.name == name]
    else:
        values = [call.name for call in reply.tool_calls]
    named = {None if value is None else exact_option(str(value), choice.options) for value in values}
    return named.pop() if len(named) == 1 else None


def free_request(situation: Situation) -> Request:
    request = Request(situation.messages, max_tokens=situation.max_tokens, temperature=situation.temperature)
    if situation.lead:
        return replace(request, lead=situation.lead)
    if begun := situation.begun:
        # A line is known to be whole, and not to be the last, only when the next one starts.
        until = rf"\A(?:\S[^\n]*\n\s*){{{len(begun.lines) + 1}}}\S"
        lead = "".join(f"{line}\n" for line in begun.lines)
        return replace(request, lead=lead, until=until, unsaid=begun.words)
    if not (situation.tools and situation.tools_in_text):
        return replace(request, tools=situation.tools, must_call=situation.must_call)
    return replace(
        request,
        messages=text_tools.offer(situation.messages, situation.tools, situation.must_call),
        until=text_tools.UNTIL,
        lead=text_tools.START if situation.must_call else "",
    )


def calls_in(reply: Reply, situation: Situation) -> tuple[ToolCall, ...] | None:
    """None if the reply opens a call that cannot be read."""
    names = [tool["function"]["name"] for tool in situation.tools]
    prefix = f"call_{len(situation.messages)}"  # ids must not repeat within a conversation
    # A server that fails to parse a call leaves it in the text; the model still chose to call.
    return reply.tool_calls or (text_tools.calls_in(reply.text, names, prefix) if names else ())


async def _reply_freely(situation: Situation, context: Context) -> Decision:
    call = await context.call(free_request(situation))
    reply, asked = call.reply, calls_in(call.reply, situation)
    readable = asked is not None and bool(asked or reply.text)
    if reply.finish != "stop" and not (situation.opening_only and reply.finish == "length" and readable):
        return Decision(context.id, UNFINISHED[reply.finish], None, (call,))
    if not readable:
        return Decision(context.id, "invalid", None, (call,))
    return Decision(context.id, "ok", None, (call,), tool_calls=asked or ())


Chooser = Callable[[Choice, Rng], str]


@dataclass(frozen=True)
class PolicyAgent:
    choose: Chooser

    async def act(self, situation: Situation, context: Context) -> Decision:
        assert situation.choice
        return Decision(context.id, "ok", self.choose(situation.choice, context.rng))

    def observe(self, decision_id: str, reward: float) -> None:
        """Rewards reach the policy through the history in its next choice."""


def _from_history(policy: Policy) -> Chooser:
    return lambda choice, rng: policy(choice.options, choice.history, rng)


def baseline(name: str, settings: BaselineSettings) -> tuple[Agent, frozenset[Input]]:
    """The agent, and what it can act on."""
    told = settings if isinstance(settings, BayesSettings) else BayesSettings.model_validate({})
    choosers: dict[str, Chooser] = {
        **{known: _from_history(policy) for known, policy in policies(settings.bonus).items()},
        "bayes": lambda choice, rng: pick(
            rng, top(bayes_values(choice.options, choice.history, told.noise, told.horizon))
        ),
        "linucb": lambda choice, rng: linucb(choice.options, choice.history, rng, choice.features),
        "minimax": lambda choice, rng: str(minimax(choice.board, rng)),
    }
    if name not in choosers:
        raise unknown("baseline", name, choosers)
    reads: dict[str, tuple[Input, ...]] = {"random": ("rewards", "board"), "minimax": ("board",)}
    return PolicyAgent(choosers[name]), frozenset(reads.get(name, ("rewards",)))
