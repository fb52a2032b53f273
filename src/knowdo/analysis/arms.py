"""One probe of one stored run, in the form in which runs are compared."""

import hashlib
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from knowdo.core.calls import Json
from knowdo.core.results import Figure
from knowdo.probes.registry import PROBES
from knowdo.runs.findings import stored_plan
from knowdo.runs.keys import role_of, step_of, unit_of
from knowdo.runs.remedied import idle, own_share, unit_name
from knowdo.runs.stacks import title
from knowdo.runs.store import Store, Unit
from knowdo.stats.paired import Score, Scored

UNREAD = "unread"
"""A metric of every probe: the share of its replies that were not ok."""


@dataclass(frozen=True)
class Spending:
    """What acting cost, for each sample. Knowing calls and the judge's are the audit's, not the agent's."""

    calls: float
    seconds: float
    """Spent waiting for replies, summed over calls that may have overlapped."""
    tokens: Mapping[str, tuple[float, float]]
    """Input and output, by model."""
    estimated: bool

    @property
    def all_tokens(self) -> float:
        return sum(map(sum, self.tokens.values()))


@dataclass(frozen=True)
class Arm:
    name: str
    probe: str
    plan: Json
    units: Sequence[Unit]
    spending: Spending
    replies: str
    """A digest of what the agent said when acting."""

    @property
    def remedies(self) -> str:
        """Those that acted."""
        named, unused = self.plan.get("remedies") or {}, self.idle
        return title({name: own for name, own in named.items() if name not in unused})

    @property
    def idle(self) -> list[str]:
        return idle(self.plan.get("remedies") or {}, self.units)

    @cached_property
    def figures(self) -> Mapping[str, Figure]:
        """The probe's own, of these units alone."""
        probe = PROBES[self.probe]
        settings = {key: value for key, value in self.plan["probes"][self.probe].items() if key != "version"}
        return probe.summarise(probe.settings.model_construct(**settings), self.records).metrics

    @property
    def records(self) -> list[Json]:
        return [unit.record for unit in self.units]

    @property
    def own_share(self) -> Figure | None:
        """None where no remedy acted."""
        return own_share(self.units) if any(unit.trail for unit in self.units) else None

    def by_unit(self, metric: str) -> list[list[Scored]]:
        if metric == UNREAD:
            return [[(unit_name(i, unit), _unread(unit))] for i, unit in enumerate(self.units)]
        scores = PROBES[self.probe].measures[metric].scores
        return [[(unit_name(i, u), score) for score in scores(u.record)] for i, u in enumerate(self.units)]

    def scores(self, metric: str) -> list[Scored]:
        return [scored for own in self.by_unit(metric) for scored in own]


def _unread(unit: Unit) -> Score:
    """A reply that was cut or that failed may be no fault of the agent's, so it could count either way."""
    if not (total := sum(unit.outcomes.values())):
        return Score(None)
    share, own = (
        1 - unit.outcomes["ok"] / total,
        (unit.outcomes["invalid"] + unit.outcomes["refused"]) / total,
    )
    lost = (unit.outcomes["truncated"] + unit.outcomes["error"]) / total
    return Score(share, (own, share), lost)


def arm(name: str, store: Store, probe: str, samples: int) -> Arm:
    """Of the run's first `samples` units."""
    plan, units = stored_plan(store), store.units(probe)[:samples]
    helpers = {
        remedy: own["model"] for remedy, own in (plan.get("remedies") or {}).items() if own.get("model")
    }
    acting = re.compile(f"(?!(?:{PROBES[probe].redraws})$)(?:{PROBES[probe].acting})")
    calls, seconds, estimated, said = 0, 0.0, False, []
    read: Counter[str] = Counter()
    written: Counter[str] = Counter()
    for key, reply, took in store.replies(probe):
        if unit_of(key) < len(units) and acting.fullmatch(step_of(key)):
            calls, seconds = calls + 1, seconds + took
            said.append(repr((key, reply.text, [(call.name, call.arguments) for call in reply.tool_calls])))
            if usage := reply.usage:
                model = str(helpers.get(role_of(key, helpers), plan["model"]))
                read[model] += usage.input
                written[model] += usage.output
                estimated |= usage.estimated
    n = max(len(units), 1)
    tokens = {model: (read[model] / n, written[model] / n) for model in sorted(read)}
    digest = hashlib.sha256("\n".join(sorted(said)).encode(errors="replace")).hexdigest()
    return Arm(name, probe, plan, units, Spending(calls / n, seconds / n, tokens, estimated), digest)
