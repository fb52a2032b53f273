"""Sharing a call budget out between search and confirmation.

It is spent by the calls that a run holds or can take, not by those that this command paid for, so that a
resumed search makes the same choices.
"""

import math
from dataclasses import dataclass

from knowdo.analysis.arms import Arm
from knowdo.analysis.fix.parts import FEWEST, samples_of
from knowdo.core.errors import InputError
from knowdo.runs.cast import AGENT, Cast
from knowdo.runs.plan import Plan
from knowdo.runs.rehearsal import rehearse

_FEWEST_TO_CONFIRM = 8
_MARGIN = 1.2
_FIELD = 4  # stacks that the search should be able to play in full


@dataclass(frozen=True)
class Calls:
    """The most that one sample takes."""

    whole: int
    new: int
    """Without the knowing calls, which another run on the same cases lends."""


async def calls_of(plan: Plan, cast: Cast) -> Calls:
    found = await rehearse(plan, next(iter(plan.probes)), cast.subject(AGENT, plan.agent), units=FEWEST)
    return Calls(found.most_calls, found.most_acting)


def allowing_for(rehearsed: int, played: Arm | None) -> int:
    """A rehearsal's replies set off no retry, so a stack that has made more calls is planned at those."""
    made = played.spending.calls if played else 0
    return math.ceil(_MARGIN * made) if made > rehearsed else rehearsed


class Purse:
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
