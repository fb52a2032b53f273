"""Classical policies as agents."""

from collections.abc import Callable
from dataclasses import dataclass

from knowdo.core.agent import Agent, Choice, Context, Decision, Situation
from knowdo.core.calls import Input
from knowdo.core.errors import unknown
from knowdo.core.history import top
from knowdo.core.seeds import Rng, pick
from knowdo.models.settings import BaselineSettings, BayesSettings
from knowdo.worlds.board import minimax
from knowdo.worlds.policies import Policy, bayes_values, linucb, policies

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
