"""The runs of one set of cases, each in a folder of its own, which share their equal calls."""

import hashlib
import re
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path

from knowdo.analysis.arms import Arm, arm
from knowdo.core.calls import Json
from knowdo.runs import runner, store
from knowdo.runs.budget import Budget
from knowdo.runs.cast import Cast
from knowdo.runs.plan import Plan
from knowdo.runs.resume import claim
from knowdo.runs.runner import Progress
from knowdo.runs.store import Store


@dataclass(frozen=True)
class Grounds:
    """What all of one search's runs share."""

    folder: Path
    cast: Cast
    budget: Budget
    progress: Progress
    request: Json
    """What was asked for. Asking something else in the same folder would be a second look at its cases."""


@dataclass
class Track:
    grounds: Grounds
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
