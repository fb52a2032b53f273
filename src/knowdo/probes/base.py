"""What a probe is, and what it is given."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, Literal, Protocol, TypeVar

from pydantic import Field

from knowdo.core.agent import Decision, Kind, Situation
from knowdo.core.model import Capabilities, Input
from knowdo.core.results import Result
from knowdo.core.seeds import Rng, stream
from knowdo.core.settings import Settings
from knowdo.core.types import Json
from knowdo.data.files import Data, Source
from knowdo.data.scenario import Scenario
from knowdo.stats.paired import Score


def _one(records: Sequence[Json]) -> float:
    return 1.0


@dataclass(frozen=True)
class Measure:
    """The metric of the same name is the mean of these scores, or the sum of their groups' means."""

    scores: Callable[[Json], Sequence[Score]]
    """Of one record. Runs on the same items give lists that line up."""
    better: Literal["lower", "higher"]
    share: bool = True
    groups: int = 1
    kept: bool = False
    """A change that makes this clearly worse is no fix, whatever it does to the outcome."""
    scale: Callable[[Sequence[Json]], float] = _one
    """The size of a large change, of which a tolerance is a share."""
    symptom: bool = False
    """A sound agent need not score well in it, so a loss is no fault if the outcome is better for it."""
    about: str = ""
    """What it is, where the probe's summary has no figure of its own for it."""


def marked(mark: bool | None, group: bool = False) -> Score:
    """A yes or no, which is None if the reply could not be read."""
    return Score(None, (0, 1), unread=1, group=group) if mark is None else Score(float(mark), group=group)


MAX_SAMPLES = 100_000

Ask = Callable[[str, Situation], Awaitable[Decision]]
"""Puts a situation to an agent, under a step name that is unique within the unit."""


class ProbeSettings(Settings):
    samples: int = Field(20, ge=1, le=MAX_SAMPLES)
    """Independent episodes."""


@dataclass(frozen=True)
class Trial:
    """One unit of a probe. Its outcome may depend only on these, so that it can be replayed."""

    seed: int
    index: int
    scenario: Scenario | None
    abilities: Capabilities
    does: Ask
    knows: Ask
    """Asks the bare model, whatever the agent under audit is wrapped in."""
    observe: Callable[[str, float], None]
    data: Data[Any] | None = None
    """What the probe's `read` made of the user's files."""
    judge: Ask | None = None
    """Asks the judge model, if the user named one."""
    number: int = 0
    """The unit's place in its run, where `index` is its item's."""
    rehearsal: bool = False
    """The replies are stand-ins and the record is thrown away, so costly grading is skipped."""

    def stream(self, name: str) -> Rng:
        return unit_stream(self.seed, self.index, name)


class EpisodePlayer(Protocol):
    """An episode, one turn at a time. An audit and a trainer both play through it."""

    @property
    def over(self) -> bool: ...

    def turn(self) -> Situation: ...

    def play(self, decision: Decision) -> float:
        """The reward. Where the decision names no action, the probe's own rule says what happens."""


def unit_stream(seed: int, index: int, name: str) -> Rng:
    return stream(seed, name, index)


P = TypeVar("P", bound=ProbeSettings)


@dataclass(frozen=True)
class Probe(Generic[P]):
    name: str
    question: str
    version: int
    """Raised when prompts, cases or grading change, so that no run mixes the old with the new."""
    settings: type[P]
    presets: Mapping[str, Mapping[str, Any]]
    play: Callable[[P, Trial], Awaitable[Json]]
    """Runs one unit and returns its record."""
    summarise: Callable[[P, Sequence[Json]], Result]
    """Must go on reading every record that a released `play` wrote."""
    measures: Mapping[str, Measure]
    """The metrics in which runs are compared. The first is its outcome."""
    watched: tuple[str, ...] = ()
    """Other metrics that a sweep follows, besides the outcome and the gap."""
    pays: bool = True
    """That outcome is worth having in itself, and is not only a symptom."""
    kind: Kind = "rewarded"
    """Of the turns in which the agent acts; it says which remedies fit."""
    acting: str = r"[\d.]+"
    """Matches the names of the steps that go to `does`, whose calls are what an agent costs."""
    redraws: str = "(?!)"
    """Matches those of them that ask again only for the sake of an estimate, and so are not its cost."""
    ungraded: Callable[[Json], Sequence[bool]] = field(default=lambda record: ())
    """For each reply of a record that needs more than to be ok, whether it is left out of some figure."""
    family: Callable[[P, int, int, Data[Any] | None], str] | None = None
    """The family of an item, given the seed and its index. Unset, every sample is a world of its own."""
    needs: Input = "rewards"
    """What an agent must be able to act on."""
    scenarios: Literal["none", "plain", "contexts"] = "plain"
    """The kind of scenario that it plays."""
    usual: bool = True
    """It is in an audit that names no probe."""
    read: Callable[[P, Source, int], Data[Any]] | None = None
    """Reads `--data`, given the settings and the run's seed."""
    recognises: Callable[[Source], bool] | None = None
    """Whether data is for this probe, where the user named no probe."""
    judged: bool = False
    """It has a use for `--judge`."""
    load_grader: Callable[[], object] | None = None
    """Loads the model that grades where there is no judge. That needs the `local` extra."""
    prompts_since: int | None = None
    """The first version with today's prompts. A run of such a version is graded again from its calls."""
    match: Callable[[P, Trial], EpisodePlayer] | None = None
    """Starts a unit's episode, if a model can be trained in it."""
    source: Callable[[P], object] | None = None
    """Gives the user's code that makes its cases. No run is resumed across a change in it."""
    unpaired: tuple[str, ...] = ("knows",)
    """Metrics with no score item by item, in which runs are compared as well. More is better."""

    @property
    def outcome(self) -> str:
        """The metric that `fix` aims at, and that a baseline holds a run to."""
        return next(iter(self.measures))
