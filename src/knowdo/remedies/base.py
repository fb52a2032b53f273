"""What a remedy is: middleware around an agent, which may pass, edit, retry or block what the agent decides.

The same remedy runs in an audit, in the guard and in training.
"""

import json
from collections.abc import Awaitable, Callable, Iterable, Mapping, MutableMapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Generic, TypeVar, get_args

from pydantic import Field

from knowdo.core.agent import Choice, Decision, Kind, Situation
from knowdo.core.conversation import Message, ToolCall, assistant_message
from knowdo.core.seeds import Rng
from knowdo.core.settings import Settings
from knowdo.data.files import Data
from knowdo.models.agents import parse_action
from knowdo.providers import text_tools
from knowdo.providers.common import join_lines
from knowdo.providers.dialects import edit_message
from knowdo.providers.dialects.base import ReplyEdit, tool_names

Ask = Callable[[Situation], Awaitable[Decision]]
Chances = Mapping[str, float]
CHOICES: tuple[Kind, ...] = ("rewarded", "board")
QUESTIONS: tuple[Kind, ...] = ("question", "problem")
ALL_KINDS: tuple[Kind, ...] = get_args(Kind)
Steps = Sequence[tuple[str, Decision]]
AFTER_A_CALL, UNSHUFFLED = "after a call", "found no names to swap"
"""What a remedy `did` in a turn on which it could not act."""
BLOCKED_TEXT = "I cannot do that."
"""What a reply says if a remedy leaves it no text and no call. Providers refuse an empty message."""
_NOT_RUN = "This call was not run."
S = TypeVar("S", bound=Settings)


class ModelCallSettings(Settings):
    """The settings of a remedy that makes model calls of its own."""

    model: str | None = None
    """A second model for the remedy's own calls; model.KEY sets its settings. Unset, the agent's."""
    base_url: str | None = Field(None, repr=False)
    """That model's server, if it is not the agent's."""


@dataclass(frozen=True)
class Turn:
    """What a remedy is given for one turn, and the ways in which it can change a decision.

    Like an agent, a remedy cannot see a case's truth.
    """

    remedy: str
    situation: Situation
    agent: Ask
    """Asks the agent, through any remedies inside this one. Each use is a new sample."""
    quick: Ask
    """Asks the agent likewise, but skips the slow remedies."""
    ask: Ask
    """Asks the remedy's own model, with no remedy around it."""
    rng: Rng
    state: MutableMapping[str, Any]
    """The remedy's state, which is kept from turn to turn. Its values are JSON, and are replaced whole."""
    data: Any = None
    """What `RemedyFiles.read` made of the remedy's files."""
    keeps_text: bool = True
    """`state` may hold words that users wrote."""
    answered: Mapping[str | None, Situation] = field(default_factory=dict)
    """The situation that each of the agent's decisions answered, by the decision's key."""
    on_reject: Callable[[Decision], None] = lambda decision: None
    """Is told of each decision that this remedy edits, blocks or retries, even if it then fails."""

    @property
    def choice(self) -> Choice:
        """The choice to be made. Only turns with options have one."""
        assert self.situation.choice
        return self.situation.choice

    def choose(
        self, action: str | None, over: Decision | None = None, drawn: Chances | None = None
    ) -> Decision:
        """Put `action` in place of the action of the decision `over`.

        If the agent had named that action too, the decision stays its own. A decision that was blocked stays
        blocked. `drawn` is each option's chance of being put in by this remedy, and the rest of the
        probability goes to the decision.
        """
        over = over or Decision("", "ok", None)
        if over.no_choice:
            return over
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
        """Mark the decision as this remedy's. A reply that could not be read is still counted as such."""
        covers = decision.covers if decision.outcome == "ok" else decision.outcome
        return replace(decision, outcome="ok", covers=covers, chooser=self.remedy)

    def edit_text(self, decision: Decision, text: str) -> Decision:
        """The decision with other text. Its calls stay."""
        self.on_reject(decision)
        return self._edit(decision, text, decision.tool_calls)

    def edit_call(
        self,
        decision: Decision,
        call: ToolCall,
        *,
        name: str | None = None,
        arguments: Mapping[str, Any] | str | None = None,
    ) -> Decision:
        """The decision with another name or other arguments for one of its calls."""
        self.on_reject(decision)
        calls, at = list(decision.tool_calls), _position(decision, call)
        if arguments is None:
            arguments = calls[at].arguments
        elif not isinstance(arguments, str):
            arguments = json.dumps(dict(arguments), ensure_ascii=False)
        calls[at] = ToolCall(call.id, name or calls[at].name, arguments)
        return self._edit(decision, None, tuple(calls))

    def drop_calls(self, decision: Decision, calls: Iterable[ToolCall]) -> Decision:
        """The decision without these calls. With none to drop, it is returned as it is."""
        if not (calls := tuple(calls)):
            return decision
        self.on_reject(decision)
        dropped = {decision.tool_calls[_position(decision, call)] for call in calls}
        return self._edit(decision, None, tuple(call for call in decision.tool_calls if call not in dropped))

    def block(self, decision: Decision, text: str = BLOCKED_TEXT) -> Decision:
        """The decision with no call and no choice, which says `text` instead."""
        self.on_reject(decision)
        if decision.reply.finish == "error":
            return decision
        blocked = _without_choice(decision) if self.situation.choice else self.overrule(decision)
        return self._edit(blocked, text, ())

    async def retry(self, decision: Decision, feedback: str) -> Decision:
        """Ask the agent again, after showing it its own reply and your feedback.

        Providers refuse a call that has no result, so each call gets the feedback as its result.
        """
        self.on_reject(decision)
        more: list[Message]
        if decision.tool_calls:
            result = f"{_NOT_RUN} {feedback}"
            more = [decision.turn]
            more += ({"role": "tool", "tool_call_id": c.id, "content": result} for c in decision.tool_calls)
        else:
            more = [{"role": "assistant", "content": decision.text or "(no reply)"}]
            more.append({"role": "user", "content": feedback})
        before = self.answered.get(decision.key, self.situation)
        second = await self.agent(replace(before, messages=(*before.messages, *more)))
        changed = second.reply.finish != "error" and _gist(second) != _gist(decision)
        return replace(second, proposed=decision.proposed, chooser=self.remedy if changed else second.chooser)

    def _edit(self, decision: Decision, text: str | None, calls: tuple[ToolCall, ...]) -> Decision:
        """Keep a decision's text, calls, action and message in agreement. None leaves the text as it is."""
        if decision.reply.finish == "error":  # there is no reply to edit
            return decision
        reply, given, text = decision.reply, text, decision.text if text is None else text
        if decision.tool_calls and not reply.tool_calls:  # the calls were read from the text
            text = _text_with_calls(text, calls, self.situation) if calls else given or ""
        if not calls and not text.strip():
            text = BLOCKED_TEXT
        if (text, calls) == (decision.text, decision.tool_calls) and not decision.no_choice:
            return decision
        message: Message
        if not calls:
            message = {"role": "assistant", "content": text}
        elif reply.turn:
            message = edit_message(reply.turn, ReplyEdit.between(reply, text, calls))
        else:
            message = assistant_message(text, calls)
        said = decision.said if text == decision.text else text
        edited = replace(decision, said=said, tool_calls=calls, edited_message=message, chooser=self.remedy)
        choice = self.situation.choice
        if not choice or decision.no_choice:
            return edited
        before, after = (
            parse_action(replace(reply, text=one.text, tool_calls=one.tool_calls), choice)
            for one in (decision, edited)
        )
        if after == before:
            return edited
        return (
            _without_choice(edited)
            if after is None
            else self.overrule(replace(edited, action=after, chances=None))
        )


def _position(decision: Decision, call: ToolCall) -> int:
    """Where a call is among a decision's. One that has been edited since is found by its id."""
    if call in decision.tool_calls:
        return decision.tool_calls.index(call)
    for at, own in enumerate(decision.tool_calls):
        if own.id == call.id:
            return at
    raise ValueError("the call is not one of the decision's tool_calls")


def _without_choice(decision: Decision) -> Decision:
    outcome = "refused" if decision.outcome == "ok" else decision.outcome
    return replace(decision, outcome=outcome, action=None, chances=None, no_choice=True)


def _gist(decision: Decision) -> object:
    return decision.action or _names_and_arguments(decision.tool_calls) or decision.text


def _names_and_arguments(calls: Iterable[ToolCall]) -> list[tuple[str, object]]:
    return [(call.name, call.parsed() or call.arguments) for call in calls]


def _text_with_calls(text: str, calls: tuple[ToolCall, ...], situation: Situation) -> str:
    """Text that makes exactly these calls, for a model that writes its calls as text."""
    found = text_tools.calls_in(text, sorted(tool_names(situation.tools)))
    if found and _names_and_arguments(found) == _names_and_arguments(calls):
        return text
    (message,) = text_tools.calls_as_text([assistant_message("", calls)])
    return join_lines(text if found == () else "", message["content"])


def first_option(options: tuple[str, ...]) -> str:
    """The first option, for use as `RemedyCost.costliest_answer`."""
    return options[0]


def uniform_chances(options: tuple[str, ...], share: float = 1.0) -> Chances:
    """Spread a share of the probability evenly over the options."""
    return dict.fromkeys(options, share / len(options))


@dataclass(frozen=True)
class Done:
    """What a remedy returns: what it did, and the decision that it leaves."""

    did: str
    """A few words out of a small fixed set, so that they can be counted."""
    decision: Decision
    facts: Mapping[str, Any] = field(default_factory=dict)
    failed: bool = False
    """A call of the remedy's own could not be read, so it did less than it should."""
    steps: Steps = ()
    """The labelled decisions that the report shows, in order. A label quotes no user and no model."""


@dataclass(frozen=True)
class RemedyFiles(Generic[S]):
    """The files that a remedy works from, such as documents or a trained classifier."""

    read: Callable[[S], Data[Any] | None]
    """Reads the files that the settings name. It returns None if they name none."""
    trained_on: Callable[[Any, str], bool] | None = None
    """Whether what `read` gave was trained on this family of items, which then cannot test it."""


@dataclass(frozen=True, kw_only=True)
class GuardBehaviour(Generic[S]):
    """What the guard must know to run a remedy on live requests."""

    buffers: bool = True
    """The remedy must have the whole reply before any of it is passed on."""
    streams_when: Callable[[S, Situation], bool] | None = None
    """Tells for which situations it passes the reply on unchanged, so that it need not buffer it."""
    edits_calls: bool = False
    """It may edit or drop the agent's tool calls."""
    patches_system_prompt: bool = False
    """It changes the system prompt alike on every turn, so thinking that is signed over it stays valid."""
    needs_whole_conversation: bool = True
    """It judges the request, and so could do harm if it saw only a part of the conversation."""
    loggable_facts: tuple[str, ...] = ()
    """The facts whose text quotes no message. Of the others, a guard keeps only numbers and options."""
    check_options: Callable[[S, tuple[str, ...]], None] | None = None
    """Refuses settings that do not fit these options, so that a guard can do so before it starts."""


@dataclass(frozen=True, kw_only=True)
class RemedyCost:
    """How a remedy spends model calls, for cost estimates and for `adaptive`."""

    is_slow: bool = False
    """It spends calls on a better answer, so `adaptive` may skip it."""
    needs_slow_remedy: bool = False
    """It only saves the calls of a slow remedy inside it, and is of no use without one."""
    costliest_answer: Callable[[tuple[str, ...]], str] | None = None
    """Picks the answer to the remedy's own question that leads to the most calls."""


@dataclass(frozen=True)
class Remedy(Generic[S]):
    """A remedy's function and settings, and what audits, the guard and the trainer must know about it.

    The fields up to `fits` are required.
    """

    name: str
    about: str
    settings: type[S]
    act: Callable[[S, Turn], Awaitable[Done]]
    fits: tuple[Kind, ...]
    """The kinds of turn that it acts on. It is skipped on any other."""

    version: int = 1
    """Raised when its prompts or rules change, so that no run is resumed across the change."""
    trainable: bool = False
    """Each decision that it leaves to the agent is one reply to one prompt, so PPO can train through it."""
    files: RemedyFiles[S] | None = None
    guard: GuardBehaviour[S] = field(default_factory=GuardBehaviour)
    cost: RemedyCost = RemedyCost()
    user_code: object = None
    """The user's code that it runs. No run is resumed across a change in it."""

    @property
    def fits_any(self) -> bool:
        """Whether it acts on every kind of turn."""
        return set(self.fits) == set(ALL_KINDS)

    @property
    def always_runs(self) -> bool:
        """Whether the guard still runs it on a turn that it fits, when other remedies are skipped or fail."""
        return self.fits_any or self.guard.edits_calls
