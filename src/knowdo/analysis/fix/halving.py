"""Successive halving: many stacks on a few samples, then the best on more, within a budget.

Sharing a call budget out between search and confirmation.

It is spent by the calls that a run holds or can take, not by those that this command paid for, so that a
resumed search makes the same choices.
"""

import hashlib
import itertools
import math
import re
from collections.abc import Awaitable, Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from pathlib import Path

from knowdo.analysis.arms import Arm, arm
from knowdo.analysis.compare import Side
from knowdo.analysis.fix.candidates import Candidate, joined
from knowdo.core.errors import InputError
from knowdo.core.types import Json
from knowdo.probes.registry import PROBES
from knowdo.remedies.stack import Layer
from knowdo.runs import runner, store
from knowdo.runs.cached_model import Budget
from knowdo.runs.dry_run import dry_run
from knowdo.runs.model_pool import AGENT, ModelPool
from knowdo.runs.plan import Plan
from knowdo.runs.resume import claim
from knowdo.runs.runner import Progress
from knowdo.runs.store import Store

FEWEST = 4
_SEARCH_SHARE = 3  # the search may use one family in this many
_SPARE = 6  # built-in items looked at for each one used
_ALL_FAMILIES = 256  # items among which every built-in family is sure to turn up


def samples_of(plan: Plan) -> int:
    return next(iter(plan.probes.values())).samples


def sized(plan: Plan, samples: int) -> Plan:
    """A plan of one probe, cut to its first samples."""
    probes = {name: own.model_copy(update={"samples": samples}) for name, own in plan.probes.items()}
    return replace(plan, probes=probes, items=plan.items and plan.items[:samples])


def split(plan: Plan, probe: str, search: int, confirm: int, layers: Sequence[Layer]) -> tuple[Plan, Plan]:
    """Episodes are confirmed under the next seed, and items on other families. Data may give fewer.

    Families that any of the layers was trained on are in neither part.
    """
    data = plan.data.get(probe)
    plan = replace(plan, probes={probe: plan.probes[probe]}, data={probe: data} if data else {})
    plan = replace(plan, judge=plan.judge if PROBES[probe].judged else None)
    if PROBES[probe].family is None:
        return sized(plan, search), sized(replace(plan, seed=plan.seed + 1), confirm)

    pool = data.size if data and data.size else _SPARE * (search + confirm) + _ALL_FAMILIES
    named = ((index, plan.family(probe, index) or "") for index in range(pool))
    families = {index: name for index, name in named if not any(layer.has_seen(name) for layer in layers)}
    distinct = list(dict.fromkeys(families.values()))
    if len(distinct) < FEWEST * _SEARCH_SHARE:
        unseen = " that the gate was not trained on" if len(families) < pool else ""
        raise InputError(
            f"The data has {len(distinct)} independent items{unseen}, and fix needs "
            f"{FEWEST * _SEARCH_SHARE}: some to search on and others to confirm on. Add rows."
        )
    searched = set(distinct[: min(search, len(distinct) // _SEARCH_SHARE)])
    first, second = (
        tuple(index for index, name in families.items() if (name in searched) == inside)[:most]
        for inside, most in ((True, search), (False, confirm))
    )
    return sized(replace(plan, items=first), len(first)), sized(replace(plan, items=second), len(second))


@dataclass(frozen=True)
class SearchContext:
    """What all of one search's runs share."""

    folder: Path
    cast: ModelPool
    budget: Budget
    progress: Progress
    request: Json
    """What was asked for. Asking something else in the same folder would be a second look at its cases."""


@dataclass
class Track:
    grounds: SearchContext
    probe: str
    part: str
    stack: ExitStack
    stores: dict[str, Store] = field(default_factory=dict)
    _lenders: dict[str, list[Store]] = field(default_factory=dict)

    def folder(self, name: str) -> Path:
        slug = re.sub(r"[^a-z0-9+-]+", "_", name.replace(" + ", "+").replace(" ", "-"))
        mark = f"-{hashlib.sha256(name.encode(errors='replace')).hexdigest()[:6]}" if ":" in name else ""
        return Path(self.probe, self.part, slug[:60] + mark)

    async def play(self, name: str, plan: Plan, samples: int) -> Arm:
        grounds, folder = self.grounds, self.grounds.folder / self.folder(name)
        lenders = self._lenders.setdefault(plan.agent.model, [])
        if name not in self.stores:
            self.stores[name] = self.stack.enter_context(store.writing(folder))
            claim(self.stores[name], "fix", grounds.request, grounds.folder)
            if not plan.helpers:  # or a second model's reply could be taken for the agent's
                lenders.append(self.stores[name])
        db, label = self.stores[name], f"{self.probe}, {self.part}: {name}"
        if plan.agent.free and (control := grounds.cast.model(AGENT, plan.agent)):
            # The random agent is knowdo's own. Its source differs between releases, but its replies do not.
            db.put("identity", control.identity)
        await runner.run(
            plan,
            grounds.cast,
            db,
            folder,
            grounds.budget,
            lambda _, done, total: grounds.progress(label, done, total),
            samples,
            [other for other in lenders if other is not db],
        )
        return self.arm(name, samples)

    def arm(self, name: str, samples: int) -> Arm:
        return arm(name, self.stores[name], self.probe, samples)


NEARLY = 0.9
"""The winner is the cheapest finalist with at least this share of the best gain."""
_PAIRED = 3  # of the best, stacked two by two
_SURVIVE = 1 / 3


@dataclass(frozen=True)
class Entry:
    """A stack, as of the last round that it played."""

    title: str
    candidate: Candidate
    gain: float = -math.inf
    tokens: float = 0.0
    side: Side | None = None
    out: str = ""
    """Why it cannot win."""


Play = Callable[[Candidate, int, int], Awaitable[Entry]]
"""Plays a stack on the first samples, given how many rounds are still to come."""


def rounds(samples: int, field: int) -> list[int]:
    count = 1 if field <= 3 else 2 if field <= 6 else 3
    return sorted({max(min(FEWEST, samples), samples >> halvings) for halvings in range(count)})


async def race(field: Sequence[Candidate], samples: int, play: Play) -> tuple[list[Entry], Entry | None]:
    """Every entry, and the winner. Its gain here is flattered by its having been chosen."""
    entries: dict[str, Entry] = {}
    leaders: list[Entry] = []
    sizes = rounds(samples, len(field))

    async def heat(stacks: Sequence[Candidate], at: int) -> list[Entry]:
        played = [await play(stack, sizes[at], len(sizes) - at - 1) for stack in stacks]
        entries.update({e.title: e for e in played if e.side or e.title not in entries})
        return [entry for entry in played if not entry.out]

    for at in range(len(sizes)):
        standing = await heat(field, at)
        if at == 0:
            standing += await heat(_pairs(_ranked(standing), field), at)
        # If the budget reached nobody in this round, the last round's order stands.
        if standing or any(
            entry.side and len(entry.side.arm.units) == sizes[at] for entry in entries.values()
        ):
            leaders = _ranked(standing)
        field = [entry.candidate for entry in leaders[: max(2, math.ceil(_SURVIVE * len(leaders)))]]
    near = [entry for entry in leaders if entry.gain > 0 and entry.gain >= NEARLY * leaders[0].gain]
    return list(entries.values()), min(near, key=lambda e: (e.tokens, len(e.candidate.specs)), default=None)


def _ranked(entries: Sequence[Entry]) -> list[Entry]:
    return sorted({entry.title: entry for entry in entries}.values(), key=lambda e: (-e.gain, e.tokens))


def _pairs(ranked: Sequence[Entry], raced: Sequence[Candidate]) -> list[Candidate]:
    best = [entry.candidate for entry in ranked if entry.gain > 0 and len(entry.candidate.specs) == 1]
    pairs = (joined(pair, "Each helped alone.") for pair in itertools.combinations(best[:_PAIRED], 2))
    return [pair for pair in pairs if pair and all(pair.specs != other.specs for other in raced)]


_FEWEST_TO_CONFIRM = 8
_MARGIN = 1.2
_FIELD = 4  # stacks that the search should be able to play in full


@dataclass(frozen=True)
class Calls:
    """The most that one sample takes."""

    whole: int
    new: int
    """Without the knowing calls, which another run on the same cases lends."""


async def calls_of(plan: Plan, cast: ModelPool) -> Calls:
    found = await dry_run(plan, next(iter(plan.probes)), cast.subject(AGENT, plan.agent), units=FEWEST)
    return Calls(found.most_calls, found.most_acting)


def allowing_for(rehearsed: int, played: Arm | None) -> int:
    """A rehearsal's replies set off no retry, so a stack that has made more calls is planned at those."""
    made = played.spending.calls if played else 0
    return math.ceil(_MARGIN * made) if made > rehearsed else rehearsed


class SearchBudget:
    """The search may spend half."""

    def __init__(self, total: int | None, probes: int, bare: Calls, confirm: Plan) -> None:
        self._total = math.inf if total is None else total // probes
        self._bare, self._fewest = bare, min(_FEWEST_TO_CONFIRM, samples_of(confirm))
        self.spent = 0
        if self._total < (least := 2 * max(FEWEST, self._fewest) * (bare.whole + bare.new)):
            raise InputError(
                f"--max-calls {total} is too few to search and then confirm. Allow at least "
                f"{least * probes:,}, or make the samples smaller, as with --set horizon=N."
            )

    def search_size(self, wanted: int) -> int:
        most = self._total / 2 / max(1, self._bare.whole + _FIELD * self._bare.new)
        return int(min(wanted, max(FEWEST, most)))

    def affords(self, calls: int, samples: int, rounds_to_come: int) -> bool:
        """Whether a stack can play these samples now, and be confirmed if it wins."""
        allowed = self._total / 2 * (1 - rounds_to_come / 8)
        confirming = self._fewest * (self._bare.whole + calls)
        return self.spent + calls * samples <= allowed and confirming <= self._total / 2

    def confirm_size(self, wanted: int, calls: int) -> int:
        return int(min(wanted, max(FEWEST, (self._total - self.spent) / max(1, self._bare.whole + calls))))
