"""`rules init`: surveys the logs, gathers drafts from each source, and keeps those that stand."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import datetime

from knowdo.analysis.drafting.drafts import Draft, Fault, Tried, rules_text, screen, with_free_id
from knowdo.analysis.drafting.fields import private_parts
from knowdo.analysis.drafting.habits import MIN_TASKS, HabitDrafter
from knowdo.analysis.drafting.logs import Spool, succeeded, threads
from knowdo.analysis.drafting.policy import MAX_POLICY_CHARS, Material, PolicyDrafts
from knowdo.analysis.drafting.schemas import SchemaDrafter
from knowdo.analysis.drafting.trial import effect_of
from knowdo.core.conversation import Conversation, ToolSpec
from knowdo.core.errors import InputError, one_line
from knowdo.rules.history import raw_calls
from knowdo.rules.rule import Rule
from knowdo.scans.choices.columns import DATED
from knowdo.scans.scope import count_of

_SAMPLE_EPISODES, _SAMPLE_BYTES = 5000, 40_000_000
_MOST_TOOLS, _MOST_PROMPTS, _MOST_DRAFTS = 1000, 100, 200


@dataclass(frozen=True)
class Drafted:
    """The drafts that stood, how many did not, and what the user should know."""

    tried: Sequence[Tried]
    dropped: Counter[Fault]
    notes: Sequence[str]
    now: datetime | None
    episodes: int

    def text(self) -> str:
        """The rules file."""
        heading = (
            f"Drafted by `knowdo rules init` from {count_of(self.episodes, 'episode')}. A habit is not "
            "always a rule, and a model can misread a policy. Delete what you do not mean, and see where the "
            "rest fires with `knowdo rules check`."
        )
        return rules_text(self.tried, [heading, *self.notes], self.now)


class Drafter:
    """What the logs show of an agent's tools, prompts and habits."""

    def __init__(self, spool: Spool) -> None:
        self._spool, self._schemas = spool, SchemaDrafter()
        self._specs: dict[str, ToolSpec | None] = {}
        self._called: Counter[str] = Counter()
        self._prompts: Counter[str] = Counter()
        self._outcomes: Counter[bool | None] = Counter()
        self._has_times = False
        self._notes: list[str] = []
        for episode in spool:
            self._outcomes[succeeded(episode)] += 1
            self._has_times |= (episode.time or 0) >= DATED
            for conversation, _ in threads(episode).values():
                self._survey(conversation)
        self._effects = {name: effect_of(name, spec) for name, spec in self._specs.items()}
        self._habits, sampled = HabitDrafter(self._effects, bool(self._outcomes[True])), 0
        for episode in spool.sample(_SAMPLE_EPISODES, _SAMPLE_BYTES):
            self._habits.add(episode)
            sampled += 1
        self._note_limits(sampled)

    def material(self, policy: str | None) -> Material:
        """What a judge needs. The policy is the commonest system prompt, unless the user gives one."""
        text = policy or next((prompt for prompt, _ in self._prompts.most_common(1)), "")
        if not text:
            raise InputError(
                "The logs hold no system prompt to draft from. Name the policy with --policy FILE."
            )
        if len(text) > MAX_POLICY_CHARS:
            raise InputError(
                f"The policy is longer than the limit of {MAX_POLICY_CHARS:,} characters. Give the part that "
                "holds its rules with --policy FILE."
            )
        if not policy and len(self._prompts) > 1:
            self._notes.append(
                "The system prompts differ. The judge read the commonest; --policy names another."
            )
        tools = sorted(self._specs, key=lambda name: (not self._called[name], name))
        specs, habits = {name: self._specs[name] for name in tools}, self._habits
        return Material(text, bool(policy), specs, habits.examples, habits.categories, self._has_times)

    def drafted(self, from_policy: PolicyDrafts | None) -> Drafted:
        """Draft from the habits and the schemas, and put those drafts after the judge's."""
        judged = from_policy or PolicyDrafts()
        wanted = [
            name for name in sorted(self._specs) if self._called[name] or self._effects[name] != "reads"
        ]
        known = {_meaning(one.draft.rule) for one in judged.tried.values()}
        drafts: dict[str, Draft] = {}
        dropped = Counter(one.fault for one in judged.rejected.values())
        for draft in (*self._habits.drafts(), *self._schemas.drafts(wanted)):
            if len(drafts) == _MOST_DRAFTS:
                dropped["too_many"] += 1
            elif _meaning(draft.rule) not in known:
                rule = with_free_id(draft.rule, {*drafts, *judged.tried})
                drafts[rule.id] = replace(draft, rule=rule)
        tried, rejected = screen([*drafts.values()], self._spool)
        dropped.update(one.fault for one in rejected)
        notes = [*self._notes]
        if from_policy and not judged.tried:
            notes.append("The judge drafted no rule that stood.")
        if judged.was_cut:
            notes.append(
                "A reply of the judge was cut off, so rules may be missing. Raise --set max_tokens=N."
            )
        sources = " ".join(f"{one.draft.rule.when} {one.draft.rule.require}" for one in judged.tried.values())
        now = judged.now if re.search(r"\b(?:now|timestamp)\b", sources) else None
        return Drafted([*judged.tried.values(), *tried], dropped, notes, now, self._outcomes.total())

    def _survey(self, conversation: Conversation) -> None:
        prompt = conversation.system.strip()[: MAX_POLICY_CHARS + 1]
        if prompt and (prompt in self._prompts or len(self._prompts) < _MOST_PROMPTS):
            self._prompts[prompt] += 1
        for spec in conversation.tools:
            if self._has_room(spec["function"]["name"]):
                self._specs[spec["function"]["name"]] = spec
                self._schemas.add(spec)
        for call in raw_calls(conversation.messages):
            if self._has_room(call.tool):
                self._specs.setdefault(call.tool, None)
                self._called[call.tool] += 1

    def _has_room(self, tool: str) -> bool:
        """A rules file cannot name a tool whose name is blank or has spaces around it."""
        return tool in self._specs or (len(self._specs) < _MOST_TOOLS and tool == tool.strip() != "")

    def _note_limits(self, sampled: int) -> None:
        outcomes, notes = self._outcomes, self._notes
        if not self._schemas.has_schemas:
            notes.append("The logs hold no tool schemas, so nothing was drafted from those.")
        if not outcomes[True]:
            cause = "No episode succeeded" if outcomes[False] else "The logs hold no outcomes"
            notes.append(f"{cause}, so habits were taken from all episodes, and may be bad habits.")
        elif outcomes[None]:
            notes.append(f"{count_of(outcomes[None], 'episode')} had no outcome, and counted as successful.")
        if sampled < outcomes.total():
            notes.append(f"Habits were sought in {sampled:,} episodes, drawn at random, and tried on all.")
        if rare := [name for name in self._habits.rarely_used() if not private_parts(name)]:
            names = one_line(", ".join(rare), 400)
            notes.append(
                f"A habit needs {MIN_TASKS} tasks, some successful. These tools had too few: {names}."
            )


def _meaning(rule: Rule) -> tuple[frozenset[str], str, str]:
    return frozenset(rule.tools), "".join(rule.when.split()), "".join(rule.require.split())
