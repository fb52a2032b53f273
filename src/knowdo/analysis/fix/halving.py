"""Successive halving: every candidate runs on a few samples, and the best go on to rounds with more.

This module also splits the cases between search and confirmation, runs candidates, and shares out the call
budget.
"""

import hashlib
import itertools
import math
import re
from collections.abc import Awaitable, Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from pathlib import Path

from knowdo.analysis.arms import Arm, load_arm
from knowdo.analysis.compare import Side
from knowdo.analysis.fix.candidates import Candidate, combine
from knowdo.core.errors import InputError
from knowdo.core.types import Json
from knowdo.probes.registry import PROBES
from knowdo.remedies.stack import Layer
from knowdo.runs import runner, store
from knowdo.runs.cached_model import Budget
from knowdo.runs.dry_run import dry_run
from knowdo.runs.model_pool import AGENT, ModelPool
from knowdo.runs.plan import Plan
from knowdo.runs.resume import store_or_match
from knowdo.runs.runner import Progress
from knowdo.runs.store import Store

MIN_SAMPLES = 4
"""The fewest samples that a round or a confirmation runs on."""
_SEARCH_SHARE = 3  # the search may use one family in this many
MIN_FAMILIES = MIN_SAMPLES * _SEARCH_SHARE
"""The fewest families that can be split between a search and a confirmation."""
_POOL_FACTOR = 6  # built-in items looked at for each one used
_ALL_FAMILIES = 256  # items among which every built-in family is sure to turn up

_NEAR_BEST = 0.9
"""The winner is the cheapest finalist that has at least this share of the best gain."""
_PAIRED = 3  # how many of the best single remedies are also tried in pairs
_SURVIVING_SHARE = 1 / 3

_FEWEST_TO_CONFIRM = 8
_MARGIN = 1.2  # on the calls of a candidate that has made more than its dry run
_FULL_CANDIDATES = 4  # candidates that the search should be able to run on all its samples


def samples_of(plan: Plan) -> int:
    """The number of samples in a plan of one probe."""
    return next(iter(plan.probes.values())).samples


def with_samples(plan: Plan, samples: int) -> Plan:
    """A plan of one probe, cut to its first `samples` samples."""
    probes = {
        name: settings.model_copy(update={"samples": samples}) for name, settings in plan.probes.items()
    }
    return replace(plan, probes=probes, items=plan.items and plan.items[:samples])


def split_cases(
    plan: Plan, probe: str, search: int, confirm: int, layers: Sequence[Layer]
) -> tuple[Plan, Plan]:
    """The plans for the search and for the confirmation, which share no cases.

    Episodes are confirmed under the next seed, and items on other families. The user's data may give fewer
    samples than were asked for. Families that any of the layers was trained on are in neither part.
    """
    data = plan.data.get(probe)
    plan = replace(plan, probes={probe: plan.probes[probe]}, data={probe: data} if data else {})
    plan = replace(plan, judge=plan.judge if PROBES[probe].grading.uses_judge else None)
    if PROBES[probe].family is None:
        return with_samples(plan, search), with_samples(replace(plan, seed=plan.seed + 1), confirm)

    pool = data.size if data and data.size else _POOL_FACTOR * (search + confirm) + _ALL_FAMILIES
    named = ((index, plan.family(probe, index) or "") for index in range(pool))
    families = {index: name for index, name in named if not any(layer.has_seen(name) for layer in layers)}
    distinct = list(dict.fromkeys(families.values()))
    if len(distinct) < MIN_FAMILIES:
        unseen = " that the gate was not trained on" if len(families) < pool else ""
        raise InputError(
            f"The data has {len(distinct)} independent items{unseen}, and fix needs "
            f"{MIN_FAMILIES}: some to search on and others to confirm on. Add rows."
        )
    searched = set(distinct[: min(search, len(distinct) // _SEARCH_SHARE)])
    first, second = (
        tuple(index for index, name in families.items() if (name in searched) == inside)[:most]
        for inside, most in ((True, search), (False, confirm))
    )
    search_plan, confirm_plan = replace(plan, items=first), replace(plan, items=second)
    return with_samples(search_plan, len(first)), with_samples(confirm_plan, len(second))


@dataclass(frozen=True)
class SearchContext:
    """What all the runs of one fix share."""

    folder: Path
    pool: ModelPool
    budget: Budget
    progress: Progress
    request: Json
    """The arguments that must not change on a resume, since that would be a second look at the same cases."""


@dataclass
class Phase:
    """The runs of one phase, "search" or "confirm", of one probe. Each is stored in a folder of its own."""

    context: SearchContext
    probe: str
    label: str
    exit_stack: ExitStack
    stores: dict[str, Store] = field(default_factory=dict)
    _lenders: dict[str, list[Store]] = field(default_factory=dict)
    """By model, the stores from which a run may take the reply to an identical request."""

    def folder(self, name: str) -> Path:
        """The folder of the run with this name, relative to the fix's folder."""
        slug = re.sub(r"[^a-z0-9+-]+", "_", name.replace(" + ", "+").replace(" ", "-"))
        mark = f"-{hashlib.sha256(name.encode(errors='replace')).hexdigest()[:6]}" if ":" in name else ""
        return Path(self.probe, self.label, slug[:60] + mark)

    async def run(self, name: str, plan: Plan, samples: int) -> Arm:
        """Start or resume the run with this name, until it has `samples` samples."""
        context, folder = self.context, self.context.folder / self.folder(name)
        lenders = self._lenders.setdefault(plan.agent.model, [])
        if name not in self.stores:
            self.stores[name] = self.exit_stack.enter_context(store.writing(folder))
            store_or_match(self.stores[name], "fix", context.request, context.folder)
            if not plan.second_models:  # or a second model's reply could be taken for the agent's
                lenders.append(self.stores[name])
        db, title = self.stores[name], f"{self.probe}, {self.label}: {name}"
        if plan.agent.free and (control := context.pool.model(AGENT, plan.agent)):
            # The random agent is knowdo's own. Its source differs between releases, but its replies do not.
            db.put("identity", control.identity)
        await runner.run(
            plan,
            context.pool,
            db,
            folder,
            context.budget,
            lambda _, done, total: context.progress(title, done, total),
            samples,
            [other for other in lenders if other is not db],
        )
        return self.arm(name, samples)

    def arm(self, name: str, samples: int) -> Arm:
        """The first `samples` samples of a run that has been started."""
        return load_arm(name, self.stores[name], self.probe, samples)


@dataclass(frozen=True)
class CandidateResult:
    """A candidate's result in the last round that it ran in."""

    title: str
    candidate: Candidate
    gain: float = -math.inf
    tokens: float = 0.0
    side: Side | None = None
    """Its comparison with the bare agent, or None if the budget did not allow it to run."""
    out: str = ""
    """Why it cannot win, or "" if it can."""
    enforces: bool = False
    """It guarantees its result, and so is preferred to a cheaper candidate that did as well."""

    @property
    def preference(self) -> tuple[bool, float]:
        """Lower for the candidate to take, of two that gain about as much."""
        return not self.enforces, self.tokens


Evaluate = Callable[[Candidate, int, int], Awaitable[CandidateResult]]
"""Runs a candidate on that many samples, given the number of rounds that are still to come."""


def round_sizes(samples: int, candidates: int, fewest: int = MIN_SAMPLES) -> list[int]:
    """The number of samples in each round. It doubles, and more candidates get more rounds, up to three."""
    count = 1 if candidates <= 3 else 2 if candidates <= 6 else 3
    return sorted({max(min(fewest, samples), samples >> halvings) for halvings in range(count)})


async def successive_halving(
    candidates: Sequence[Candidate], samples: int, evaluate: Evaluate, fewest: int = MIN_SAMPLES
) -> tuple[list[CandidateResult], CandidateResult | None]:
    """Every candidate's last result, and the winner if any gained. No round has under `fewest` samples.

    The winner's gain is biased upwards, because it was chosen for that gain.
    """
    entries: dict[str, CandidateResult] = {}
    leaders: list[CandidateResult] = []
    sizes = round_sizes(samples, len(candidates), fewest)

    async def run_round(entrants: Sequence[Candidate], index: int) -> list[CandidateResult]:
        results = [await evaluate(candidate, sizes[index], len(sizes) - index - 1) for candidate in entrants]
        entries.update({e.title: e for e in results if e.side or e.title not in entries})
        return [entry for entry in results if not entry.out]

    for index in range(len(sizes)):
        survivors = await run_round(candidates, index)
        if index == 0:
            survivors += await run_round(_pairs(_ranked(survivors), candidates), index)
        # If the budget allowed no candidate to run in this round, the last round's ranking stands.
        if survivors or any(
            entry.side and len(entry.side.arm.units) == sizes[index] for entry in entries.values()
        ):
            leaders = _ranked(survivors)
        candidates = [
            entry.candidate for entry in leaders[: max(2, math.ceil(_SURVIVING_SHARE * len(leaders)))]
        ]
    finalists = [entry for entry in leaders if entry.gain > 0 and entry.gain >= _NEAR_BEST * leaders[0].gain]
    return list(entries.values()), min(
        finalists, key=lambda e: (e.preference, len(e.candidate.specs)), default=None
    )


def _ranked(entries: Sequence[CandidateResult]) -> list[CandidateResult]:
    return sorted({entry.title: entry for entry in entries}.values(), key=lambda e: (-e.gain, e.preference))


def _pairs(ranked: Sequence[CandidateResult], tried: Sequence[Candidate]) -> list[Candidate]:
    best = [entry.candidate for entry in ranked if entry.gain > 0 and len(entry.candidate.specs) == 1]
    pairs = (combine(pair, "Each helped alone.") for pair in itertools.combinations(best[:_PAIRED], 2))
    if check := next(
        (one.candidate for one in ranked if one.enforces and len(one.candidate.specs) == 1), None
    ):
        reason = "It helped alone, and the rule check stops what it misses."
        backed = (combine((check, other), reason) for other in best)
        pairs = (pair for pair in itertools.islice(filter(None, backed), _PAIRED - 1))
    return [pair for pair in pairs if pair and all(pair.specs != other.specs for other in tried)]


@dataclass(frozen=True)
class CallsPerSample:
    """The most calls that one sample takes."""

    whole: int
    new: int
    """Without the knowing questions, whose replies are taken from another run on the same cases."""


async def calls_of(plan: Plan, pool: ModelPool) -> CallsPerSample:
    """The calls per sample of a plan, from a dry run."""
    found = await dry_run(plan, next(iter(plan.probes)), pool.subject(AGENT, plan.agent), units=MIN_SAMPLES)
    return CallsPerSample(found.most_calls, found.most_acting)


def budgeted_calls(planned: int, earlier: Arm | None) -> int:
    """The calls per sample to budget for.

    A dry run's replies cause no retries, so a candidate that has really made more is budgeted by those.
    """
    made = earlier.spending.calls if earlier else 0
    return math.ceil(_MARGIN * made) if made > planned else planned


class SearchBudget:
    """One probe's share of `--max-calls`, of which the search may spend half.

    It is charged for the calls that a run holds or could take, and not for those that this command paid for,
    so that a resumed search makes the same choices.
    """

    def __init__(self, total: int | None, probes: int, bare: CallsPerSample, confirm: Plan) -> None:
        self._total = math.inf if total is None else total // probes
        self._bare, self._fewest = bare, min(_FEWEST_TO_CONFIRM, samples_of(confirm))
        self.spent = 0
        if self._total < (least := 2 * max(MIN_SAMPLES, self._fewest) * (bare.whole + bare.new)):
            has_horizon = any(hasattr(settings, "horizon") for settings in confirm.probes.values())
            smaller = ", or make the samples smaller, as with --set horizon=N" * has_horizon
            raise InputError(
                f"--max-calls {total} is too few to search and then confirm. Allow at least "
                f"{least * probes:,}{smaller}."
            )

    def search_size(self, wanted: int) -> int:
        """The number of samples for the search's last round."""
        most = self._total / 2 / max(1, self._bare.whole + _FULL_CANDIDATES * self._bare.new)
        return int(min(wanted, max(MIN_SAMPLES, most)))

    def affords(self, calls: int, samples: int, rounds_to_come: int) -> bool:
        """Whether a candidate can run on these samples now, and still be confirmed if it wins."""
        allowed = self._total / 2 * (1 - rounds_to_come / 8)
        confirming = self._fewest * (self._bare.whole + calls)
        return self.spent + calls * samples <= allowed and confirming <= self._total / 2

    def confirm_size(self, wanted: int, calls: int) -> int:
        """The number of samples for the confirmation, given the calls that the winner takes per sample."""
        return int(
            min(wanted, max(MIN_SAMPLES, (self._total - self.spent) / max(1, self._bare.whole + calls)))
        )
