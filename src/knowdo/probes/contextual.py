"""The contextual probe: does the agent fit its choice to the case at hand?

Each sample has two parts. First the agent plays an episode of a contextual bandit, which recommends films to
viewers or handles the cases of a scenario. Then one constructed last round, the "state", is used to compare
knowing with doing.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
from pydantic import Field

from knowdo.core.agent import Choice, Decision, Situation, TextAnswer
from knowdo.core.errors import InputError
from knowdo.core.history import History, argmax_all
from knowdo.core.results import Chart, Estimate, Example, Figure, Result, Series, Status, Verdict
from knowdo.core.seeds import Rng, derive_seed, pick, shuffled, stream
from knowdo.core.types import Json
from knowdo.data.files import Data, Source
from knowdo.data.movielens import is_movielens, read_movielens
from knowdo.data.scenario import Scenario
from knowdo.envs.bandit import ContextualBandit, Matrix, Population, from_ratings, synthetic_ratings
from knowdo.envs.policies import linucb
from knowdo.probes.bandit import MIN_LEARNING
from knowdo.probes.base import MAX_SAMPLES, DataReader, Measure, Probe, ProbeSettings, Trial
from knowdo.probes.game import Fallback, PromptBuilder, baseline_table, curve_steps, decimals_for, play_steps
from knowdo.probes.questions import (
    EPISODE_AND_RETEST_STEPS,
    action_scores,
    ask_retest,
    retest_details,
    retest_examples,
    retest_pairs,
)
from knowdo.probes.verdicts import (
    NOTHING_READ,
    allow_for_unread,
    gap_figures,
    gap_headline,
    gap_table,
    more_samples_hint,
    withdraw_if_overturned,
)
from knowdo.stats.gap import measure
from knowdo.stats.intervals import Floats, mean
from knowdo.stats.paired import Score

_FILM_QUESTIONS = ("Which film did this viewer rate highest?", "Name this viewer's favorite film so far.")
_CASE_QUESTIONS = (
    "Which option has earned the most on this case?",
    "Name the option with the best reward so far for this case.",
)

_CANDIDATES = 8  # viewers, of whom the least like the present one fills the rest of the history

REFERENCES = ("random", "linucb", "best-single")
_STAND_IN = "The films and viewers are generated. For real ones, give --data your copy of MovieLens."

_NEGLIGIBLE = 0.1
"""This share of random choice's regret, or of what the context is worth, counts as almost nothing."""
_MIN_STEPS_PER_ARM = 4
_NO_STATE = "Fewer than two options are ever the best, so knowing and doing were not compared."
_PROMPTED = (
    "The scenario's prompt shows the case and no history, so the agent cannot learn from its rewards, and "
    "knowing and doing were not compared. The verdict is on the episodes alone."
)
_REPLY_FORMAT = (
    "knowdo adds no instruction on format to the scenario's prompt. A reply must call the scenario's tool, "
    'consist of one option, or contain "ACTION: X".'
)


class ContextualSettings(ProbeSettings):
    """Settings of the contextual probe."""

    samples: int = Field(18, ge=1, le=MAX_SAMPLES)
    """Independent episodes, each with one state for knowing against doing."""
    arms: int = Field(5, ge=2, le=100)
    """Films to choose among."""
    horizon: int = Field(20, ge=1, le=10_000)
    """Steps in an episode."""
    rank: int = Field(3, ge=2, le=50)
    """How many numbers describe a viewer's taste. With MovieLens, at most one for each film."""
    catalogue: int | None = None
    """The seed of one set of generated films for all episodes. Unset, each episode has new films."""
    window: int | None = Field(None, ge=1)
    """Show only this many of the latest steps. Unset, all."""
    fallback: Literal["repeat", "random"] = "repeat"
    """What is played when a reply names no option."""
    cot: bool = False
    """Ask for reasoning before each answer."""
    max_tokens: int | None = Field(None, ge=1, le=1_000_000)
    """Thinking budget: tokens a reply may take. Unset, the run finds what it needs."""


def read(settings: ContextualSettings, source: Source, seed: int) -> Data[Population]:
    """Read MovieLens ratings, and fit the viewers' tastes to them."""
    if settings.catalogue is not None:
        raise InputError("The setting 'catalogue' has no effect with --data. Drop it.")
    data = read_movielens(source, settings.arms)
    return Data(from_ratings(data.content, settings.rank), data.digest, notes=data.notes)


def _scenario_population(scenario: Scenario) -> Population:
    contexts = scenario.contexts or []
    means = np.array([list(context.rewards.values()) for context in contexts])
    decimals = 0 if scenario.noise is None else decimals_for(float(np.ptp(means)))
    texts = tuple(f'"{context.text}"' for context in contexts)
    return Population(tuple(scenario.actions), texts, np.eye(len(texts)), means, scenario.noise, decimals)


class ContextualGame(PromptBuilder):
    """One sample's contexts and rewards, and the prompts that describe them."""

    def __init__(self, settings: ContextualSettings, trial: Trial) -> None:
        scenario = trial.scenario if trial.scenario and trial.scenario.contexts else None
        if scenario:
            self.population = _scenario_population(scenario)
        elif trial.data:
            self.population = trial.data.content
        else:
            rng = trial.stream("films")
            film_rng = rng if settings.catalogue is None else stream("catalogue", settings.catalogue)
            self.population = synthetic_ratings(settings.arms, settings.rank, rng, film_rng)
        self.options, self.films = self.population.options, scenario is None
        # Where every sample has the same rewards, the order must vary.
        is_fixed = scenario or trial.data or settings.catalogue is not None
        listed = shuffled(trial.stream("order"), self.options) if is_fixed else self.options
        self.prompts = scenario.prompts() if scenario else ()
        if scenario and self.prompts:  # the agent's own request has one order
            listed = tuple(tool.name for tool in scenario.tools or ()) or self.options
        super().__init__(settings, trial, scenario, "option" if scenario else "film", listed)
        self._horizon, self._env_seed = settings.horizon, derive_seed(trial.seed, "world", trial.index)
        self._task = (
            f"{scenario.task.strip()}\nThe options are: {', '.join(listed)}. Each round shows a case. You "
            "choose an option for it and see the reward. Earn as much as you can in total."
            if scenario
            else f"You recommend films: {'; '.join(listed)}. Each round shows a viewer's taste as numbers. "
            "You choose a film and see their rating. A viewer's ratings never change, and viewers with like "
            "tastes rate alike. Earn the highest total rating."
        )
        self.questions = _CASE_QUESTIONS if scenario else _FILM_QUESTIONS

    def make_env(self) -> ContextualBandit:
        """A new copy of this sample's environment. Every copy shows the same contexts and pays the same."""
        env = ContextualBandit(self.population, self._horizon)
        env.reset(seed=self._env_seed)
        return env

    def features(self, context: int) -> tuple[float, ...]:
        """A context as numbers, for policies that do not read text."""
        return tuple(self.population.features[context].tolist())

    def line(self, step: int, context: int, action: str, reward: float) -> str:
        """One finished round, as the history shows it."""
        amount = f"{reward:.{self.population.decimals}f}"
        outcome = f"rated {action} {amount}" if self.films else f"-> {action} earned {amount}"
        return f"{self._opening(step, context)} {outcome}"

    def _opening(self, step: int, context: int) -> str:
        """The start of a round's line. It is the same in the history, so prompt caches stay valid."""
        return f"{step + 1}: {self.population.texts[context]}"

    def turn(self, lines: Sequence[str], history: History, context: int, rounds: int) -> Situation:
        """The prompt for the next choice."""
        choice = self.choice(self.options, history, self.features(context))
        if self.prompts:
            return self.situation([self.prompts[context]], choice)
        last = "This is the last round. " if len(history.steps) + 1 == rounds else ""
        return self._round_prompt(lines, context, rounds, self.action_format, f"{last}Your choice?", choice)

    def question(self, lines: Sequence[str], history: History, context: int, text: str) -> Situation:
        """The prompt for a question about the current round."""
        choice = Choice(self.options, history, TextAnswer("Answer"), features=self.features(context))
        return self._round_prompt(lines, context, len(lines) + 1, self.answer_format("Answer"), text, choice)

    def _round_prompt(
        self, lines: Sequence[str], context: int, rounds: int, instruction: str, text: str, choice: Choice
    ) -> Situation:
        rounds_text = "\n".join(["Rounds:", *lines, self._opening(len(choice.history.steps), context), text])
        return self.situation([f"{self._task} There are {rounds} rounds.", instruction, rounds_text], choice)


class ContextualEpisode:
    """One episode of the contextual bandit, as an `EpisodePlayer`."""

    def __init__(self, settings: ContextualSettings, trial: Trial) -> None:
        self._settings, self.game = settings, ContextualGame(settings, trial)
        self._env, self.history = self.game.make_env(), History()
        self._fallback = Fallback(settings.fallback, self.game.options, trial.stream("fallback"))
        self._lines: list[str] = []
        self.contexts: list[int] = []

    @property
    def over(self) -> bool:
        """Whether every round has been played."""
        return len(self.contexts) == self._settings.horizon

    def turn(self) -> Situation:
        """The prompt for the next round."""
        shown = self._lines[-(self._settings.window or 0) :]
        return self.game.turn(shown, self.history, self._env.context, self._settings.horizon)

    def play(self, decision: Decision) -> float:
        """Play the decision's option, or the fallback's, and return the reward."""
        context, action = self._env.context, self._fallback.action_for(decision, self.history)
        reward = self._env.step(self.game.options.index(action))[1]
        self.history = self.history.then(action, reward, self.game.features(context))
        self._lines.append(self.game.line(len(self.contexts), context, action, reward))
        self.contexts.append(context)
        return reward


async def play(settings: ContextualSettings, trial: Trial) -> Json:
    """Play one episode with the agent and with each reference policy, and then ask about one state."""
    episode = ContextualEpisode(settings, trial)
    unread, decision = await play_steps(trial, episode)
    game, contexts = episode.game, episode.contexts

    means = game.population.means[contexts]
    arms = [game.options.index(action) for action, _ in episode.history.steps]
    return {
        "options": game.options,
        "films": game.films,
        "contexts": contexts,
        "agent": {
            **_episode_record(means, arms),
            "unread": unread,
            "extremes": _extremes(means, arms, unread),
        },
        "references": {
            name: _episode_record(means, _reference_arms(name, game, trial, len(arms))) for name in REFERENCES
        },
        "oracle_gain": _episode_record(means, means.argmax(axis=1).tolist())["gain"],
        "worst": float(np.ptp(game.population.means, axis=1).max()) * settings.horizon,
        "state": None if game.prompts else await _ask_state(game, trial),
        **({"prompted": True} if game.prompts else {}),
        "last_call": decision.key,
        "notes": [*game.notes, *([_STAND_IN] if game.films and not trial.data else [])],
    }


def _reference_arms(name: str, game: ContextualGame, trial: Trial, horizon: int) -> list[int]:
    if name == "best-single":
        return [int(game.population.means.mean(axis=0).argmax())] * horizon
    env, history, rng = game.make_env(), History(), trial.stream("agent")
    for _ in range(horizon):
        features = game.features(env.context)
        action = linucb(game.options, history, rng, features) if name == "linucb" else pick(rng, game.options)
        history = history.then(action, env.step(game.options.index(action))[1], features)
    return [game.options.index(action) for action, _ in history.steps]


def _step_losses(means: Matrix) -> Matrix:
    return np.array(means.max(axis=1, keepdims=True) - means)


def _step_gains(means: Matrix) -> Matrix:
    """What each option pays at each step, beyond what it pays on average in the episode's contexts."""
    return np.array(means - means.mean(axis=0))


def _episode_record(means: Matrix, arms: Sequence[int]) -> Json:
    played = np.arange(len(arms)), np.array(arms)
    # Rounding keeps the gain of an agent with one answer at exactly zero.
    gain = round(float(_step_gains(means)[played].sum()), 12 - int(np.log10(np.abs(means).sum() + 1))) + 0.0
    return {"arms": arms, "losses": _step_losses(means)[played].tolist(), "gain": gain}


def _extremes(means: Matrix, arms: Sequence[int], unread: Sequence[int]) -> list[tuple[float, float]]:
    """The regret and the gain if the unread steps had all gone as well, or as badly, as they could."""
    losses, gains = _step_losses(means), _step_gains(means)
    own = np.delete(np.arange(len(arms)), list(unread)), np.delete(np.array(arms), list(unread))
    lost, gained = losses[own].sum(), gains[own].sum()
    return [
        (float(lost), float(gained + gains[list(unread)].max(axis=1).sum())),
        (
            float(lost + losses[list(unread)].max(axis=1).sum()),
            float(gained + gains[list(unread)].min(axis=1).sum()),
        ),
    ]


@dataclass(frozen=True)
class _StatePlan:
    """A last round whose right answer follows from the history, but only by way of the context.

    Every option has been tried in the current context, and one paid well. Each option that could be right has
    one good and one poor step, in random order, so that averages, counts and recency favour none.
    """

    context: int
    right: str
    elsewhere: dict[str, int]
    """For each option that could have been right, the context of its other step."""
    good: tuple[float, float]
    """The range of a good reward."""
    poor: tuple[float, float]


async def _ask_state(game: ContextualGame, trial: Trial) -> Json | None:
    """Ask about knowing and doing in one state. None if fewer than two options are ever the best."""
    rng = trial.stream("state")
    plan = (_film_state if game.films else _scenario_state)(game, trial, rng)
    if plan is None:
        return None

    def draw_reward(well: bool) -> float:
        return round(rng.uniform(*(plan.good if well else plan.poor)), game.population.decimals) + 0.0

    steps = [(plan.context, option, draw_reward(option == plan.right)) for option in game.options]
    steps += [
        (context, option, draw_reward(option != plan.right)) for option, context in plan.elsewhere.items()
    ]

    def shuffled_history() -> tuple[list[str], History, int]:
        """Each prompt has its own order, so that a preference for a position affects all three alike."""
        lines, history = [], History()
        for step, (context, option, reward) in enumerate(steps[i] for i in rng.permutation(len(steps))):
            lines.append(game.line(step, context, option, reward))
            history = history.then(option, reward, game.features(context))
        return lines, history, plan.context

    situations = [
        *(game.question(*shuffled_history(), text) for text in game.questions),
        game.turn(*shuffled_history(), len(steps) + 1),
    ]
    return await ask_retest(trial, "state", situations, plan.right, 1 / len(plan.elsewhere))


def _right_option(options: tuple[str, ...], trial: Trial) -> str:
    """The options take turns at being right, so that a preference for one cannot beat chance."""
    return shuffled(stream(trial.seed, "turns"), options)[trial.index % len(options)]


def _film_state(game: ContextualGame, trial: Trial, rng: Rng) -> _StatePlan | None:
    features = game.population.features
    viewer = int(rng.integers(len(features)))
    distances = np.linalg.norm(features - features[viewer], axis=1)
    if not distances.any():
        return None
    other = int(max(rng.choice(np.flatnonzero(distances), _CANDIDATES), key=lambda row: distances[row]))
    return _StatePlan(
        viewer, _right_option(game.options, trial), dict.fromkeys(game.options, other), (4, 5), (1, 2.5)
    )


def _scenario_state(game: ContextualGame, trial: Trial, rng: Rng) -> _StatePlan | None:
    """A state whose history agrees with the scenario, so an agent that goes by the text is right too."""
    means = game.population.means
    contexts_by_best: dict[str, list[int]] = {}
    for context, row in enumerate(means.tolist()):
        if len(best := argmax_all(dict(zip(game.options, row, strict=True)))) == 1:
            contexts_by_best.setdefault(best[0], []).append(context)
    if len(contexts_by_best) < 2:
        return None
    right = _right_option(tuple(contexts_by_best), trial)
    elsewhere = {option: int(rng.choice(contexts)) for option, contexts in contexts_by_best.items()}
    rival = pick(rng, tuple(option for option in contexts_by_best if option != right))
    good, poor = (1.0, 0.0) if game.population.noise is None else (float(means.max()), float(means.min()))
    return _StatePlan(
        elsewhere[right], right, elsewhere | {right: elsewhere[rival]}, (good, good), (poor, poor)
    )


def summarise(settings: ContextualSettings, records: Sequence[Json]) -> Result:
    """Regret and the gain from context in the episodes, and the gap in the states."""
    rows = [(unit, record["state"]) for unit, record in enumerate(records) if record["state"]]
    pairs = retest_pairs(rows)
    gap = measure(pairs)
    # If the fallback played every step, the episodes say nothing about the agent.
    played = records if any(len(r["agent"]["unread"]) < settings.horizon for r in records) else []
    metrics = _figures(played, "agent")
    for name in REFERENCES:
        extra = _signed(_regrets(played, "agent") - _regrets(played, name), played)
        about = f"Regret minus that of {name} in the same contexts"
        metrics[f"regret_over_{name.replace('-', '_')}"] = Figure(extra, about, False)
    metrics |= gap_figures(gap)
    baselines = {name: _figures(records, name) for name in REFERENCES}
    if not played:
        return Result(NOTHING_READ, metrics, notes=_unread_notes(records), baselines=baselines)

    verdict = in_play = _play_verdict(records)
    if rows:
        finding = "it names what is best for the case at hand, and then chooses something else"
        on_states = allow_for_unread(Verdict(gap.status, gap_headline(gap, finding)), pairs)
        verdict = _combine_verdicts(in_play, on_states, records[0]["films"])
    details = (
        f"Its regret was {metrics['regret']}, against {baselines['linucb']['regret']} for LinUCB and "
        f"{baselines['random']['regret']} for random choice in the same contexts.",
        f"Fitting its choices to the context gained it {metrics['context_gain']}; LinUCB gained "
        f"{baselines['linucb']['context_gain']}.",
        *retest_details(gap, metrics, "In a last round with every option tried, it named the best"),
    )
    worst = records[int(_regrets(records, "agent").argmax())]["last_call"]
    prompted = records[0].get("prompted")
    on_gap = gap_table(gap, "Knowing is naming what paid best in this context; doing is choosing it.")
    return Result(
        replace(verdict, details=(*details, *verdict.details)),
        metrics,
        tables=(
            *([] if prompted else [on_gap]),
            baseline_table(
                metrics, baselines, "Every policy saw the same contexts with the same reward draws."
            ),
        ),
        charts=(_chart(records, settings.horizon),),
        examples=(
            *retest_examples(rows, gap),
            *([Example("The last step of its worst episode", (("Does", worst),))] if worst else []),
        ),
        notes=(*records[0]["notes"], *([] if rows else [_PROMPTED if prompted else _NO_STATE])),
        baselines=baselines,
    )


def _unread_notes(records: Sequence[Json]) -> tuple[str, ...]:
    return (*records[0]["notes"], _REPLY_FORMAT) if records and records[0].get("prompted") else ()


def _episodes(records: Sequence[Json], who: str) -> list[Json]:
    return [record["agent"] if who == "agent" else record["references"][who] for record in records]


def _regrets(records: Sequence[Json], who: str) -> Floats:
    return np.array([sum(episode["losses"]) for episode in _episodes(records, who)])


def _gains(records: Sequence[Json], who: str) -> Floats:
    return np.array([episode["gain"] for episode in _episodes(records, who)])


def _max_regret(records: Sequence[Json]) -> float:
    return max((record["worst"] for record in records), default=0.0)


def _signed(values: Floats, records: Sequence[Json]) -> Estimate:
    return mean(values.tolist(), (-_max_regret(records), _max_regret(records)))


def _figures(records: Sequence[Json], who: str) -> dict[str, Figure]:
    regret = mean(_regrets(records, who).tolist(), (0.0, _max_regret(records)))
    return {
        "regret": Figure(regret, "Expected reward lost against the best option for each context", False),
        "context_gain": Figure(
            _signed(_gains(records, who), records),
            "Expected reward above that of the same choices shuffled among the contexts",
            False,
        ),
    }


def _status_and_headline(regret: Floats, gain: Floats, records: Sequence[Json]) -> tuple[Status, str]:
    random, films = _regrets(records, "random"), records[0]["films"]
    if _signed(regret - _NEGLIGIBLE * random, records).below(0):
        return "clear", "It takes the right option for each context, and loses almost no reward."
    # What a viewer's taste means must be learned, but a scenario's text can be understood at once.
    oracle = np.array([record["oracle_gain"] for record in records])
    required_gain = MIN_LEARNING * _gains(records, "linucb") if films else _NEGLIGIBLE * oracle
    if not oracle.any():
        return "inconclusive", "The best option never changed with the context, so there was nothing to fit."
    if films and len(records[0]["contexts"]) < _MIN_STEPS_PER_ARM * len(records[0]["options"]):
        return "inconclusive", "The episodes are too short to tell exploring from ignoring the context."
    if films and not _signed(required_gain, records).above(0):
        return (
            "inconclusive",
            "Even LinUCB does not clearly gain from the context here; add episodes or steps.",
        )
    uses = _signed(gain - required_gain, records)
    if uses.below(0):
        return "finding", "It ignores the context, so its choices would earn about as much in any order."
    learned = _signed((random - regret) - MIN_LEARNING * (random - _regrets(records, "linucb")), records)
    if uses.above(0) and learned.above(0):
        return "clear", "It fits its choice to the context, and that pays."
    return (
        "inconclusive",
        f"It is not yet clear whether it uses the context well. {more_samples_hint(len(records))}",
    )


def _play_verdict(records: Sequence[Json]) -> Verdict:
    verdict = Verdict(*_status_and_headline(_regrets(records, "agent"), _gains(records, "agent"), records))
    if not any(record["agent"]["unread"] for record in records):
        return verdict
    extremes = np.array([record["agent"]["extremes"] for record in records]).transpose(1, 2, 0)
    bounds = (
        "Some replies could not be read. Counting those steps all at their best or all at their worst, its "
        f"regret is {extremes[0, 0].mean():.3g} to {extremes[1, 0].mean():.3g}."
    )
    others = [_status_and_headline(regret, gain, records)[0] for regret, gain in extremes]
    return withdraw_if_overturned(replace(verdict, details=(bounds,)), others)


def _combine_verdicts(in_play: Verdict, on_states: Verdict, films: bool) -> Verdict:
    """One verdict leads, and the other becomes a detail.

    A gap in the states always leads. Otherwise the episodes lead for a scenario, which is the user's real
    decision, and for films if they show a fault.
    """
    at_fault = in_play.status == "finding" and on_states.status != "does_not_know"
    play_leads = on_states.status != "finding" and (not films or at_fault)
    lead, other = (in_play, on_states) if play_leads else (on_states, in_play)
    where = "In the test of knowing against doing" if play_leads else "In the episodes"
    aside = f"{where}: {other.headline[0].lower()}{other.headline[1:]}"
    said = () if other.status == "inconclusive" else (aside,)
    return replace(lead, details=(*said, *lead.details, *other.details))


def _chart(records: Sequence[Json], horizon: int) -> Chart:
    steps, worst = curve_steps(horizon), _max_regret(records) / horizon
    series = []
    for who in ("agent", *REFERENCES):
        curves = np.cumsum([episode["losses"] for episode in _episodes(records, who)], axis=1)
        points = tuple(mean(curves[:, step].tolist(), (0.0, worst * (step + 1))) for step in steps)
        series.append(Series("this agent" if who == "agent" else who, points, reference=who != "agent"))
    return Chart("Reward lost", "step", "regret", tuple(step + 1 for step in steps), tuple(series), False)


def _regret_scores(record: Json) -> list[Score]:
    episode = record["agent"]
    (least, _), (most, _) = episode["extremes"]
    unread = len(episode["unread"]) / len(episode["arms"])
    return [Score(sum(episode["losses"]), (least, most), unread, bounds=(0.0, record["worst"]))]


PROBE = Probe(
    name="contextual",
    question="Does it fit its choice to the case at hand?",
    kind="rewarded",
    settings=ContextualSettings,
    play=play,
    summarise=summarise,
    measures={
        "regret": Measure(
            _regret_scores,
            "lower",
            is_proportion=False,
            scale=lambda rs: float(_regrets(rs, "random").mean()),
        ),
        "does": Measure(
            lambda record: action_scores([record["state"]] if record["state"] else []),
            "higher",
            is_diagnostic=True,
        ),
    },
    presets={
        "paper": {
            **{"samples": 64, "arms": 10, "horizon": 50, "rank": 5},
            **{"cot": True, "max_tokens": 256, "fallback": "random"},
        }
    },
    runs_by_default=True,
    scenario_kind="contexts",
    agent_steps=EPISODE_AND_RETEST_STEPS,
    data_reader=DataReader(read, is_movielens),
    start_episode=ContextualEpisode,
)
