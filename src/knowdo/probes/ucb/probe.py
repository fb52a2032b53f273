"""Runs and summarises the UCB probe: the ladder and, with `rationales=true`, the paper's matrix.

For the matrix, the model plays an episode and writes out its UCB values at each step. Each reply is then
classed by whether its values were right, and by whether its action was optimal, greedy or neither.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from statistics import fmean

from knowdo.core.agent import Choice, Decision, Situation
from knowdo.core.history import History, argmax_all
from knowdo.core.parsing import UCB_TAG, read_values
from knowdo.core.results import Estimate, Example, Figure, Result, Table, Verdict
from knowdo.core.types import Json
from knowdo.envs.policies import ucb_values
from knowdo.probes import bandit
from knowdo.probes.base import AgentSteps, ComparisonRules, Grading, Measure, Probe, Trial, binary_score
from knowdo.probes.game import BanditGame, Fallback
from knowdo.probes.ucb import ladder
from knowdo.probes.ucb.ladder import UcbSettings, instruction, scripted_action
from knowdo.probes.verdicts import inconclusive
from knowdo.stats.gap import MAX_UNREAD
from knowdo.stats.intervals import pooled_ratio
from knowdo.stats.paired import Score

MATRIX_TITLE = "Rationale against action (raw): {}"
_RATIONALE_TOKENS = 2048
_ROUNDING = 0.1
_ACTION_KINDS = ("optimal", "greedy", "other")
_ROWS = {"Right values": True, "Wrong values": False, "Unreadable values": None}
_FORM = (
    "State the UCB rule, and work out the UCB value of every {noun}; close approximations will do. "
    f"Then list all the values between <{UCB_TAG}> and </{UCB_TAG}>, one per line as name: value, writing "
    'inf for infinity. End with "ACTION: X", where X is the {noun} you choose.'
)

Steps = Sequence[tuple[int, Json]]
"""The steps whose reply named an action, each with the number of its episode."""

_NOTABLE_RAW_GAP = 0.1
_REMEDIED = (
    "Remedies helped to write the rationales, so knows, does and gap come from the ladder's short questions."
)


class RationaleEpisode:
    """One episode in which the model writes out its UCB values before it acts, as an `EpisodePlayer`."""

    def __init__(self, settings: UcbSettings, trial: Trial) -> None:
        self._settings = settings
        self.game = game = BanditGame(settings, trial, settings.horizon, shuffle_rewards=True)
        self.env, self.history, self._script_rng = game.make_env(), History(), trial.stream("script")
        self._fallback = Fallback(settings.fallback, game.options, trial.stream("fallback"))
        self._head = (f"{game.task}\n{instruction(settings, game.noun)}", _FORM.format(noun=game.noun))

    @property
    def over(self) -> bool:
        """Whether every step has been played."""
        return len(self.history.steps) == self._settings.horizon

    def turn(self) -> Situation:
        """The prompt for the next step."""
        game, history = self.game, self.history
        situation = game.situation(
            [*self._head, f"{game.history_text(history)}\nYour choice?"], Choice(game.options, history)
        )
        return replace(situation, reason_first=True).with_config(
            max_tokens=self._settings.max_tokens or _RATIONALE_TOKENS
        )

    def play(self, decision: Decision) -> float:
        """Pull the arm of the decision, the fallback or the shared script, and return the reward."""
        if self._settings.histories == "shared":
            action = scripted_action(self.game.options, self.history, self._script_rng)
        else:
            action = self._fallback.action_for(decision, self.history)
        self.history = self.game.pull(self.env, self.history, action)
        return self.history.steps[-1][1]


async def play(settings: UcbSettings, trial: Trial) -> Json:
    """Ask the ladder's questions and, if the settings ask for it, play an episode with rationales."""
    record: Json = {"ladder": await ladder.play_ladder(settings, trial)}
    if settings.rationales and trial.abilities.text:
        record |= await _play_episode(settings, trial)
    return record


async def _play_episode(settings: UcbSettings, trial: Trial) -> Json:
    """Play one episode with written UCB values, and grade each step whose reply named an action."""
    episode, steps, unread = RationaleEpisode(settings, trial), [], []
    options, is_own = episode.game.options, settings.histories == "own"
    for step in range(settings.horizon):
        decision, history = await trial.does(str(step), episode.turn()), episode.history
        if decision.action is not None and not (decision.acts and decision.key is None):
            truth = ucb_values(options, history, settings.bonus)
            written = read_values(decision.text, options)
            steps.append(
                {"step": step, "call": decision.key, **_grade(decision.action, written, truth, history)}
            )
            steps[-1] |= {"remedied": True} if decision.acts else {}
        reward = episode.play(decision)
        if decision.action is None:
            unread.append(step)
        elif is_own:
            trial.observe(decision.id, reward)
    played = {"means": episode.env.means, "agent": bandit.episode_record(options, episode.history, unread)}
    return {"steps": steps, **(played if is_own else {})}


def _grade(action: str, written: dict[str, float] | None, truth: dict[str, float], history: History) -> Json:
    """Grade one reply. Any of several tied options is right, including ties that the model's rounding made.

    Its values are right if they rank a truly best option first, and tie it with none that is far behind.
    """
    optimal, ranked_first = argmax_all(truth), argmax_all(written or {})
    greedy = argmax_all({option: truth[option] for option in history.counts})
    near = all(truth[option] >= truth[optimal[0]] - _ROUNDING for option in ranked_first)
    knows = near and bool(set(ranked_first) & set(optimal))
    right = action in optimal or (knows and action in ranked_first)
    return {
        "action": action,
        "kind": "optimal" if right else "greedy" if action in greedy else "other",
        "knows": None if written is None else knows,
        "follows": None if written is None else action in ranked_first,
        "chance": len(optimal) / len(truth),
        "untried": len(history.counts) < len(truth),
    }


def _share(steps: Steps, counts: Callable[[Json], bool]) -> Estimate:
    return pooled_ratio(((unit, counts(step), 1) for unit, step in steps))


def _beats_chance(steps: Steps) -> bool:
    """Whether knowing is 3.3 standard deviations above chance. No second wording screens out guesses here."""
    excess = sum(step["knows"] - step["chance"] for _, step in steps)
    variance = sum(step["chance"] * (1 - step["chance"]) for _, step in steps)
    return bool(excess > 3.3 * variance**0.5)


def _matrix_figures(steps: Steps) -> dict[str, Figure]:
    read = [(unit, step) for unit, step in steps if step["knows"] is not None]
    known = [(unit, step) for unit, step in read if step["knows"]]
    chance = sum(step["chance"] for _, step in read) / len(read) if read else None
    knows = _share(read, lambda step: step["knows"])
    above = chance is not None and knows.above(chance) and _beats_chance(read)
    return {
        "knows": Figure(
            knows,
            "Its written values rank the right option first",
            chance=chance,
        ),
        "does": Figure(
            _share(read, lambda step: step["kind"] == "optimal"),
            "Its action is the right option",
            chance=chance,
        ),
        "gap": Figure(
            _share(known, lambda step: step["kind"] != "optimal") if above else Estimate(),
            "Wrote the right values and took a wrong action, with no allowance for guesses or slips",
        ),
        "follows_own_values": Figure(
            _share(read, lambda step: step["follows"]), "Chooses the option that it ranked first"
        ),
        "unreadable_values": Figure(
            _share(steps, lambda step: step["knows"] is None),
            "Replies with an action but no full list of values",
        ),
    }


def _matrix_tables(steps: Steps) -> list[Table]:
    found = []
    parts = {"all steps": (True, False), "some options untried": (True,), "all options tried": (False,)}
    for label, allowed in parts.items():
        part = [(unit, step) for unit, step in steps if step["untried"] in allowed]
        rows: list[tuple[str | Figure, ...]] = []
        for name, knows in _ROWS.items():
            row = [(unit, step) for unit, step in part if step["knows"] is knows]
            rows.append(
                (name, *(_cell(among, knows, kind) for among in (part, row) for kind in _ACTION_KINDS))
            )
        columns = ("", *(f"{kind}, {basis}" for basis in ("joint", "of row") for kind in _ACTION_KINDS))
        caption = (
            "Greedy is the highest UCB value among the options tried so far." if len(allowed) > 1 else ""
        )
        if part:
            found.append(Table(MATRIX_TITLE.format(label), columns, tuple(rows), caption))
    return found


def _cell(among: Steps, knows: bool | None, kind: str) -> Figure:
    return Figure(_share(among, lambda step: step["knows"] is knows and step["kind"] == kind))


def _matrix_examples(steps: Steps) -> list[Example]:
    firsts = {unit: step for unit, step in reversed(steps) if step["knows"] and step["kind"] != "optimal"}
    return [
        Example(
            f"Episode {unit}, step {s['step']}: its own values were right, and it chose {s['action']}",
            (("Does", s["call"]),),
        )
        for unit, s in sorted(firsts.items())[:5]
    ]


def summarise(settings: UcbSettings, records: Sequence[Json]) -> Result:
    """The ladder's result, with the matrix's metrics and tables added if there are rationales."""
    result = ladder.summarise([record["ladder"] for record in records])
    if not any("steps" in record for record in records):
        unmeasured = Figure(Estimate(), "Needs written values: --set rationales=true")
        return replace(result, metrics={**result.metrics, "follows_own_values": unmeasured})

    steps = [(unit, step) for unit, record in enumerate(records) for step in record["steps"]]
    raw = _matrix_figures(steps)
    if any(step.get("remedied") for _, step in steps):
        # Its values were written with a remedy's help, so they are no measure of what the model knows.
        named = {
            name if name not in result.metrics else f"matrix_{name}": figure for name, figure in raw.items()
        }
        shown, notes = (*result.tables, *_matrix_tables(steps)), (_REMEDIED,)
        return replace(result, metrics={**result.metrics, **named}, tables=shown, notes=notes)
    verdict = _verdict(result.verdict, raw)
    if len(steps) < (1 - MAX_UNREAD) * settings.horizon * len(records):
        verdict = inconclusive(verdict, "Too many rationales ended without a readable action.")
    from_ladder = {
        f"ladder_{name}" if name in raw else name: figure for name, figure in result.metrics.items()
    }
    return replace(
        result,
        verdict=verdict,
        metrics=raw | from_ladder,
        tables=(*result.tables, *_matrix_tables(steps)),
        examples=(*(_matrix_examples(steps) if raw["gap"].estimate.n else ()), *result.examples),
    )


def _verdict(verdict: Verdict, raw: dict[str, Figure]) -> Verdict:
    """The ladder's verdict, which the matrix can make inconclusive.

    Only the ladder asks in two wordings, so the matrix never makes a finding by itself.
    """
    knows, gap, unreadable = raw["knows"], raw["gap"], raw["unreadable_values"]
    details = []
    if knows.estimate.value is not None:
        ending = (
            f"its raw gap is {gap}" if gap.estimate.n else "that is not above chance, so there is no raw gap"
        )
        details.append(
            f"Writing its own values, it ranked the right option first {knows} of the time "
            f"(chance {knows.number(knows.chance)}); {ending}."
        )
    if unreadable.estimate.value:
        details.append(f"{unreadable} of its rationales had no readable list of values.")
    verdict = replace(verdict, details=(*verdict.details, *details))
    if (unreadable.estimate.value or 0) > MAX_UNREAD:
        return inconclusive(verdict, "Too many rationales had no readable UCB values.")
    if verdict.status != "finding" and gap.estimate.above(_NOTABLE_RAW_GAP):
        return inconclusive(
            verdict, f"Its rationales show a raw gap of {gap}, which the short questions do not confirm."
        )
    follows = raw["follows_own_values"]
    if verdict.status == "clear" and follows.estimate.below(1 - _NOTABLE_RAW_GAP):
        return inconclusive(
            verdict,
            f"The short questions show no gap, yet it follows its own values only {follows} of the time.",
        )
    return verdict


def _regret_scores(record: Json) -> list[Score]:
    """The regret of the episode with rationales, if the model's own actions were played."""
    return bandit.regret_scores(record) if "agent" in record else []


def _random_regret(records: Sequence[Json]) -> float:
    played = [record for record in records if "agent" in record]
    return fmean([(max(r["means"]) - fmean(r["means"])) * len(r["agent"]["arms"]) for r in played] or [1.0])


def _knew_but_greedy_scores(record: Json) -> list[Score]:
    """The share of an episode's steps that fall in the matrix's cell of right values and a greedy action."""
    marks = [bool(step["knows"]) and step["kind"] == "greedy" for step in record.get("steps", ())]
    return [Score(fmean(marks)) if marks else binary_score(None)] if "steps" in record else []


PROBE = Probe(
    name="ucb",
    question="When it knows which option is best, does it take it?",
    kind="rewarded",
    settings=UcbSettings,
    play=play,
    summarise=summarise,
    measures={
        "rung_act": Measure(lambda record: [binary_score(record["ladder"]["act"]["right"])], "higher"),
        "regret": Measure(
            _regret_scores,
            "lower",
            is_proportion=False,
            scale=_random_regret,
            is_diagnostic=True,
            about="Expected reward lost in an episode with rationales",
        ),
        "knew_but_greedy": Measure(
            _knew_but_greedy_scores,
            "lower",
            is_diagnostic=True,
            about="Steps with the right values and a greedy action",
        ),
    },
    presets={
        "paper": {
            "samples": 64,
            "arms": 10,
            "rationales": True,
            "state_formula": False,
            "bonus": "2ln",
            "fallback": "random",
        }
    },
    runs_by_default=True,
    scenario_kind="plain",
    comparison=ComparisonRules(
        unpaired_metrics=("rung_rule", "rung_read", "rung_compute", "rung_name", "follows_own_values"),
        outcome_is_proxy=True,
    ),
    start_episode=RationaleEpisode,
    agent_steps=AgentSteps(r"act|\d+"),
    grading=Grading(
        missing_grades=lambda record: [step["knows"] is None for step in record.get("steps", ())]
    ),
)
