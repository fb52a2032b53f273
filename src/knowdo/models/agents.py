"""The two agents that have no remedy: a language model, and a classical policy as a baseline."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from knowdo.core.agent import Agent, ArgumentAnswer, Choice, Context, Decision, Outcome, Situation, TextAnswer
from knowdo.core.conversation import ToolCall
from knowdo.core.errors import unknown_name
from knowdo.core.history import argmax_all
from knowdo.core.model import Answers, Input, ModelOutput, Prefill, Request, StopReason
from knowdo.core.parsing import exact_option, parse_answer
from knowdo.core.seeds import Rng, pick
from knowdo.envs.board import minimax
from knowdo.envs.policies import Policy, bayes_values, linucb, policies
from knowdo.models.settings import BaselineSettings, BayesSettings
from knowdo.providers import text_tools

UNFINISHED: dict[StopReason, Outcome] = {"length": "truncated", "refused": "refused", "error": "error"}


class ModelAgent:
    """Sends the situation to the model as it is, and reads the reply."""

    async def act(self, situation: Situation, context: Context) -> Decision:
        """Make one call, and return the option or the tool calls in its reply."""
        if situation.choice:
            return await _choose(situation, situation.choice, context)
        return await _reply_freely(situation, context)

    def observe(self, decision_id: str, reward: float) -> None:
        """Rewards reach the model through the history in its next prompt."""


def choice_request(situation: Situation, choice: Choice) -> Request:
    """The request that asks a model to make the situation's choice."""
    text = choice.text_answer
    answers = Answers((*choice.options, *text.illegal), text.marker, situation.reason_first)
    request = Request(situation.messages, situation.tools, config=situation.config)
    return request.with_config(
        answers=answers if choice.in_text else None, must_call=False, prefill=Prefill()
    )


async def _choose(situation: Situation, choice: Choice, context: Context) -> Decision:
    call = await context.call(choice_request(situation, choice))
    if call.reply.finish != "stop":
        return Decision(context.id, UNFINISHED[call.reply.finish], None, (call,))
    action = parse_action(call.reply, choice)
    if action is None:
        return Decision(context.id, "invalid", None, (call,))
    return Decision(context.id, "ok", action, (call,), call.reply.probabilities)


def parse_action(reply: ModelOutput, choice: Choice) -> str | None:
    """Return the option that the reply names, or None if it names none or several."""
    answer = choice.answer
    if isinstance(answer, TextAnswer):
        action = parse_answer(reply.text, choice.options, answer.marker)
        if action is None and answer.aliases:
            return answer.aliases.get(parse_answer(reply.text, tuple(answer.aliases), answer.marker) or "")
        return action
    if isinstance(answer, ArgumentAnswer):
        calls = (call for call in reply.tool_calls if call.name == answer.tool)
        values = [(call.parsed() or {}).get(answer.argument) for call in calls]
    else:
        values = [call.name for call in reply.tool_calls]
    actions = {None if value is None else exact_option(str(value), choice.options) for value in values}
    return actions.pop() if len(actions) == 1 else None


def free_request(situation: Situation) -> Request:
    """The request that asks a model for text or tool calls."""
    config = replace(situation.config, want_probabilities=False)
    if config.prefill != Prefill():
        return Request(situation.messages, config=replace(config, must_call=False))
    if not (situation.tools and situation.tools_in_text):
        return Request(situation.messages, situation.tools, config=config)
    messages = text_tools.offer(situation.messages, situation.tools, config.must_call)
    prefill = Prefill(text_tools.START if config.must_call else "", until=text_tools.UNTIL)
    return Request(messages, config=replace(config, must_call=False, prefill=prefill))


def parse_tool_calls(reply: ModelOutput, situation: Situation) -> tuple[ToolCall, ...] | None:
    """Return the tool calls in a reply, or None if it starts a call that cannot be parsed."""
    names = [tool["function"]["name"] for tool in situation.tools]
    prefix = f"call_{len(situation.messages)}"  # ids must not repeat within a conversation
    # A server that fails to parse a call leaves it in the text; the model still chose to call.
    return reply.tool_calls or (text_tools.calls_in(reply.text, names, prefix) if names else ())


async def _reply_freely(situation: Situation, context: Context) -> Decision:
    call = await context.call(free_request(situation))
    reply, tool_calls = call.reply, parse_tool_calls(call.reply, situation)
    readable = tool_calls is not None and bool(tool_calls or reply.text)
    if reply.finish != "stop" and not (situation.opening_only and reply.finish == "length" and readable):
        return Decision(context.id, UNFINISHED[reply.finish], None, (call,))
    if not readable:
        return Decision(context.id, "invalid", None, (call,))
    return Decision(context.id, "ok", None, (call,), tool_calls=tool_calls or ())


Chooser = Callable[[Choice, Rng], str]


@dataclass(frozen=True)
class PolicyAgent:
    """A classical policy, such as UCB, that chooses without calling a model."""

    choose: Chooser

    async def act(self, situation: Situation, context: Context) -> Decision:
        """Return the policy's choice."""
        assert situation.choice
        return Decision(context.id, "ok", self.choose(situation.choice, context.rng))

    def observe(self, decision_id: str, reward: float) -> None:
        """Rewards reach the policy through the history in its next choice."""


def _from_history(policy: Policy) -> Chooser:
    return lambda choice, rng: policy(choice.options, choice.history, rng)


def baseline(name: str, settings: BaselineSettings) -> tuple[Agent, frozenset[Input]]:
    """Return the baseline agent with this name, and the kinds of input that it can act on."""
    bayes = settings if isinstance(settings, BayesSettings) else BayesSettings.model_validate({})
    choosers: dict[str, Chooser] = {
        **{policy_name: _from_history(policy) for policy_name, policy in policies(settings.bonus).items()},
        "bayes": lambda choice, rng: pick(
            rng, argmax_all(bayes_values(choice.options, choice.history, bayes.noise, bayes.horizon))
        ),
        "linucb": lambda choice, rng: linucb(choice.options, choice.history, rng, choice.features),
        "minimax": lambda choice, rng: str(minimax(choice.board, rng)),
    }
    if name not in choosers:
        raise unknown_name("baseline", name, choosers)
    inputs: dict[str, tuple[Input, ...]] = {"random": ("rewards", "board"), "minimax": ("board",)}
    return PolicyAgent(choosers[name]), frozenset(inputs.get(name, ("rewards",)))
