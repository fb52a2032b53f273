"""The `Probe` type, and the `Trial` that a probe is given to run one sample."""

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

MAX_SAMPLES = 100_000

Ask = Callable[[str, Situation], Awaitable[Decision]]
"""Sends a situation to an agent, under a step name that is unique within the trial."""


class ProbeSettings(Settings):
    """The settings that every probe has."""

    samples: int = Field(20, ge=1, le=MAX_SAMPLES)
    """Independent episodes."""


@dataclass(frozen=True)
class Trial:
    """All that a probe may use to run one sample. Depending on nothing else lets the sample be replayed."""

    seed: int
    index: int
    """Which item to run."""
    scenario: Scenario | None
    abilities: Capabilities
    does: Ask
    """Asks the agent under audit, through its remedies."""
    knows: Ask
    """Asks the model alone, without remedies."""
    observe: Callable[[str, float], None]
    """Reports the reward of a decision, given its id."""
    data: Data[Any] | None = None
    """What the probe's `data_reader` returned for the user's files."""
    judge: Ask | None = None
    """Asks the judge model, if the user named one."""
    number: int = 0
    """The sample's position in its run, which can differ from `index`."""
    dry_run: bool = False
    """This is a dry run. Its replies are made up and its record is discarded, so skip costly grading."""

    def stream(self, name: str) -> Rng:
        """The random generator of this name for this sample."""
        return unit_stream(self.seed, self.index, name)


def unit_stream(seed: int, index: int, name: str) -> Rng:
    """The random generator that `Trial.stream` gives, for code that has no trial."""
    return stream(seed, name, index)


class EpisodePlayer(Protocol):
    """An episode that is played one turn at a time. Audits and the trainer both use it."""

    @property
    def over(self) -> bool:
        """Whether the episode has ended."""

    def turn(self) -> Situation:
        """The situation for the agent's next decision."""

    def play(self, decision: Decision) -> float:
        """Carry out a decision and return its reward. If it names no action, the probe's fallback applies."""


@dataclass(frozen=True)
class Measure:
    """A metric with a score for each item, so that two runs can be compared item by item.

    The metric is the mean of the scores or, if they fall into groups, the sum of the groups' means.
    """

    scores: Callable[[Json], Sequence[Score]]
    """The scores in one record. Runs on the same items give lists that line up."""
    better: Literal["lower", "higher"]
    is_proportion: bool = True
    """It lies between 0 and 1, and is shown as a percentage."""
    groups: int = 1
    """How many groups the scores fall into."""
    must_not_worsen: bool = False
    """`fix` rejects a remedy that makes this clearly worse, whatever it does to the main metric."""
    scale: Callable[[Sequence[Json]], float] = field(default=lambda records: 1.0)
    """The size of a large change. Tolerances are a share of this."""
    is_diagnostic: bool = False
    """A good agent need not score well on it, so a loss here is acceptable if the main metric improves."""
    about: str = ""
    """Its description, needed only if the probe's summary has no figure of the same name."""


def binary_score(mark: bool | None, group: bool = False) -> Score:
    """The score of a reply that was right or wrong. `mark` is None if the reply could not be read."""
    return Score(None, (0, 1), unread=1, group=group) if mark is None else Score(float(mark), group=group)


P = TypeVar("P", bound=ProbeSettings)


@dataclass(frozen=True, kw_only=True)
class ComparisonRules:
    """What comparisons and sweeps use besides a probe's `measures`, and how they read its main metric."""

    unpaired_metrics: tuple[str, ...] = ("knows",)
    """Metrics that are also compared, though they have no score for each item. Higher is better."""
    sweep_metrics: tuple[str, ...] = ()
    """Metrics that a sweep follows besides the main metric and the gap."""
    outcome_is_proxy: bool = False
    """The main metric only stands in for reward, so a remedy could improve it and gain nothing."""


@dataclass(frozen=True)
class AgentSteps:
    """Which of a probe's steps count toward an agent's cost, as regular expressions for their names."""

    pattern: str = r"[\d.]+"
    """Matches the steps that go to `Trial.does`. By default those are the numbered steps."""
    repeats: str | None = None
    """Matches those of them that only ask again for an estimate. A comparison leaves out their cost."""
    openings: str | None = None
    """Matches those that open a case. They count as decisions even where the case ends on a tool's result."""

    @property
    def without_repeats(self) -> str:
        """A regular expression for the agent's steps that are not repeats."""
        return f"(?!(?:{self.repeats})$)(?:{self.pattern})" if self.repeats else self.pattern


@dataclass(frozen=True)
class DataReader(Generic[P]):
    """How a probe takes its items from the user's `--data`."""

    read: Callable[[P, Source, int], Data[Any]]
    """Reads the data, given the settings and the run's seed."""
    recognises: Callable[[Source], bool]
    """Whether some data is meant for this probe. It is asked when the user names no probe."""


@dataclass(frozen=True, kw_only=True)
class Grading:
    """How a probe grades free replies. By default it needs no model, and grades every readable reply."""

    missing_grades: Callable[[Json], Sequence[bool]] = field(default=lambda record: ())
    """For each reply in a record that can be ok and still get no grade, whether it got none."""
    uses_judge: bool = False
    """The model that `--judge` names does the grading, if there is one."""
    load_local_grader: Callable[[], object] | None = None
    """Loads the model that grades when there is no judge, which needs the `local` extra."""


@dataclass(frozen=True, kw_only=True)
class ResumeRules(Generic[P]):
    """What decides whether a stored run can be resumed, besides the probe's version and settings."""

    prompts_since: int | None = None
    """The first version with the current prompts. Runs from then on are graded again from stored calls."""
    kept_settings: Mapping[str, Any] = field(default_factory=dict)
    """Settings that a run keeps unless the user sets them, with their value in runs that do not store it."""
    user_code: Callable[[P], object] | None = None
    """Returns the user's code that makes the cases. A run is not resumed if that code has changed."""


@dataclass(frozen=True, kw_only=True)
class Probe(Generic[P]):
    """One experiment: how to run a sample, and how to summarise the records.

    The fields up to `measures` are required. Each of the rest adds one capability.
    """

    name: str
    question: str
    """What it finds out about an agent, as shown in lists and reports."""
    kind: Kind
    """The kind of turn in which the agent acts, which decides the agents and remedies that fit."""
    settings: type[P]
    play: Callable[[P, Trial], Awaitable[Json]]
    """Runs one sample and returns its record. The record's keys are a stored format."""
    summarise: Callable[[P, Sequence[Json]], Result]
    """Turns records into metrics and a verdict. It must read the records of every released version."""
    measures: Mapping[str, Measure]
    """The metrics on which runs are compared item by item. The first is the main one, `outcome`."""

    version: int = 1
    """Raise this when prompts, cases or grading change, so that no run mixes old records with new ones."""
    presets: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    """Named sets of settings, such as `paper`."""
    runs_by_default: bool = False
    """It is part of an audit that names no probe."""
    scenario_kind: Literal["plain", "contexts"] | None = None
    """The kind of scenario file that it can play, if any."""
    family: Callable[[P, int, int, Data[Any] | None], str] | None = None
    """An item's family, from the settings, seed, index and data. Items in a family are not independent.

    If it is unset, every sample is independent.
    """
    comparison: ComparisonRules = ComparisonRules()
    agent_steps: AgentSteps = AgentSteps()
    data_reader: DataReader[P] | None = None
    grading: Grading = Grading()
    resume: ResumeRules[P] = field(default_factory=ResumeRules)
    start_episode: Callable[[P, Trial], EpisodePlayer] | None = None
    """Starts a sample's episode, if a model can be trained on this probe."""

    @property
    def outcome(self) -> str:
        """The name of the main metric, which `fix` tries to improve and a baseline checks."""
        return next(iter(self.measures))

    @property
    def required_input(self) -> Input:
        """The input that an agent must be able to act on."""
        return "rewards" if self.kind == "rewarded" else "board" if self.kind == "board" else "text"
