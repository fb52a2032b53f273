"""What a remedy is, and what it is given."""

from collections.abc import Awaitable, Callable, Mapping, MutableMapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Generic, TypeVar

from pydantic import Field

from knowdo.core.agent import Choice, Decision, Kind, Situation
from knowdo.core.seeds import Rng
from knowdo.core.settings import Settings
from knowdo.data.files import Data

Ask = Callable[[Situation], Awaitable[Decision]]
Chances = Mapping[str, float]
CHOICES: tuple[Kind, ...] = ("rewarded", "board")
QUESTIONS: tuple[Kind, ...] = ("question", "problem")
Steps = Sequence[tuple[str, Decision]]
AFTER_A_CALL, UNSHUFFLED = "after a call", "found no names to swap"
"""What a remedy `did` in a turn on which it could not act."""


class ModelCallSettings(Settings):
    """Of a remedy that makes calls of its own."""

    model: str | None = None
    """A second model for the remedy's own calls; model.KEY sets its settings. Unset, the agent's."""
    base_url: str | None = Field(None, repr=False)
    """That model's server, if it is not the agent's."""


@dataclass(frozen=True)
class Turn:
    """One turn as a remedy meets it. Like an agent, it can see no truth."""

    remedy: str
    situation: Situation
    agent: Ask
    """The agent inside this remedy. Each use is a separate draw."""
    quick: Ask
    """The same, without the slow remedies."""
    ask: Ask
    """The remedy's own model, bare."""
    rng: Rng
    state: MutableMapping[str, Any]
    """The remedy's own, kept from turn to turn. Its values are JSON, and are replaced whole."""
    data: Any = None
    """What the remedy's `read` made of its files."""
    keeps_text: bool = True
    """`state` may hold words that users wrote."""

    @property
    def choice(self) -> Choice:
        assert self.situation.choice
        return self.situation.choice

    def choose(
        self, action: str | None, over: Decision | None = None, drawn: Chances | None = None
    ) -> Decision:
        """`action` in place of a decision. If the agent had named it too, it stays the agent's own.

        `drawn` is each option's chance of being put in by this remedy; what is left goes to the decision.
        """
        over = over or Decision("", "ok", None)
        kept = 1 - sum((drawn or {}).values())
        before = over.chances or ({} if over.action is None else {over.action: 1.0})
        chances = drawn is not None and {
            option: drawn.get(option, 0.0) + max(kept, 0.0) * before.get(option, 0.0)
            for option in {**drawn, **before}
        }
        decision = replace(over, action=action, chances=chances or over.chances)
        if action == over.action:
            return decision
        return self.overrule(decision) if action != over.proposed else replace(decision, chooser=None)

    def overrule(self, decision: Decision) -> Decision:
        """The decision as this remedy's. A reply that could not be read is still counted as such."""
        covers = decision.covers if decision.outcome == "ok" else decision.outcome
        return replace(decision, outcome="ok", covers=covers, chooser=self.remedy)


def the_first(options: tuple[str, ...]) -> str:
    return options[0]


def evenly(options: tuple[str, ...], share: float = 1.0) -> Chances:
    return dict.fromkeys(options, share / len(options))


@dataclass(frozen=True)
class Done:
    did: str
    """In a few words, out of a small fixed set, so that they can be counted."""
    decision: Decision
    facts: Mapping[str, Any] = field(default_factory=dict)
    failed: bool = False
    """A call of the remedy's own could not be read, so it did less than it should."""
    steps: Steps = ()
    """For the report's trace, in order. A label quotes no text of a user's or a model's."""


S = TypeVar("S", bound=Settings)


@dataclass(frozen=True)
class Remedy(Generic[S]):
    name: str
    about: str
    settings: type[S]
    act: Callable[[S, Turn], Awaitable[Done]]
    fits: tuple[Kind, ...]
    """The turns that it can act on. It leaves any other alone."""
    buffers: bool
    """It must have the whole reply before any of it is passed on."""
    trainable: bool
    """Each decision that it leaves to the agent is one reply to one prompt."""
    version: int = 1
    """Raised when its prompts or rules change, so that no run is resumed across the change."""
    read: Callable[[S], Data[Any] | None] | None = None
    """Reads the files that its settings name."""
    has_seen: Callable[[Any, str], bool] | None = None
    """Whether what `read` gave was trained on this family of items, which then cannot test it."""
    check: Callable[[S, tuple[str, ...]], None] | None = None
    """Refuses settings that do not fit these options, so that a guard can do so before it starts."""
    streams: Callable[[S, Situation], bool] | None = None
    """Though it buffers, it passes on unchanged the reply to a situation of which this holds."""
    slow: bool = False
    """It spends calls on a better answer, so `adaptive` may skip it."""
    costliest: Callable[[tuple[str, ...]], str] | None = None
    """Set if its calls depend on what is said: of the answers to its own question, the one that adds most."""
    needs_slow: bool = False
    """It is of no use without a slow remedy inside it."""
    plain_facts: tuple[str, ...] = ()
    """Facts whose text quotes no message. Of the others, a guard keeps only numbers and options."""
    judges: bool = True
    """It could do harm if it saw only a part of a conversation."""
    source: object = None
    """The user's code that it runs. No run is resumed across a change in it."""
