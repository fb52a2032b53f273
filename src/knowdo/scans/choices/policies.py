"""Off-policy evaluation of two simple policies against the agent, for logs that have propensities."""

import math
from dataclasses import dataclass

import numpy as np
from scipy import special

from knowdo.core.results import Estimate
from knowdo.scans.choices.histories import combine_codes, mostly_long
from knowdo.scans.choices.log import ChoiceLog
from knowdo.scans.metrics import Ints, Numbers, overall_mean
from knowdo.stats.intervals import SHARE, Bounds, Floats, bounds_of, independent_difference
from knowdo.stats.offpolicy import LoggedDecisions, PolicyValue, evaluate

_FEWEST = 20  # decisions in a log, and in a context for it to get its own best option
_MOST_CELLS = 5_000_000
_PRIOR_COUNT = 10  # pseudo-observations that shrink the reward model's means towards the overall mean
_MOST_UNSEEN, _MOST_EXCESS = 0.5, 0.1
_MOST_UNSEEN_SERVED = 0.05
_UNEVEN_ALPHA = 0.01  # the significance level of the test for uneven feedback


@dataclass(frozen=True)
class PolicyEstimate:
    """The estimated value of another policy, beside what the agent earned."""

    decisions: int
    logged: Estimate
    """The agent's mean reward in the same decisions."""
    value: PolicyValue
    share: bool
    """Rewards lie between 0 and 1."""
    served: bool = False
    """The log comes from a guard, whose remedies often give an option no probability at all."""
    uneven: bool = False
    """Rewards are logged more often for some options than for others."""

    @property
    def doubt(self) -> str:
        """Why the estimate cannot be trusted, or "" if it can."""
        if self.value.unseen > _MOST_UNSEEN:
            return "the agent never makes most of the choices that this policy would make"
        if self.served and self.value.unseen > _MOST_UNSEEN_SERVED:
            return "the remedies never allowed some of the choices that this policy would make"
        if self.uneven:
            return "rewards are logged more often for some options than for others"
        if self.value.unseen < -_MOST_EXCESS:
            return "the propensities do not fit how often the actions occur"
        return ""

    @property
    def gain(self) -> Estimate:
        """How much more reward per decision it would have earned than the agent did."""
        if self.doubt:
            return Estimate()
        found = independent_difference(self.logged, self.value.snips)
        return Estimate(found.value, found.low, found.high, self.logged.n)


def evaluate_policies(log: ChoiceLog, times: Floats, units: Ints) -> dict[str, PolicyEstimate]:
    """Estimates for the policies `random` and `best`, or none if too few decisions have a propensity.

    `random` is uniform over the options on offer that occur in the log, or in a guard's log over all of them.
    `best` takes in each context the option that did best in the first half of the log, and is evaluated on
    the second.
    """
    rows = np.flatnonzero(~np.isnan(log.reward) & ~np.isnan(log.propensity))
    if len(rows) < _FEWEST:
        return {}
    rows = rows[np.argsort(times[rows], kind="stable")]
    reward, propensity, units = log.reward[rows], log.propensity[rows], units[rows]
    served = bool(log.policy.codes[rows].any())
    options = np.array(sorted(log.options)) if served else np.unique(log.action.codes[rows])
    action, uneven = np.searchsorted(options, log.action.codes[rows]), _has_uneven_feedback(log)
    context = combine_codes(log.context.codes[rows])
    if not mostly_long(context, _FEWEST) or (context.max() + 1) * len(options) > _MOST_CELLS:
        context = np.zeros(len(rows), np.int64)
    shape, offered = (int(context.max()) + 1, len(options)), log.offered.codes[rows]
    bounds, folds = bounds_of(reward), combine_codes(units) % 2

    def fit(among: Numbers) -> Floats:
        """A reward model fitted to these rows: the shrunken mean for each context and option."""
        overall = float(reward[among].mean()) if among.any() else sum(bounds) / 2
        cells = context[among] * shape[1] + action[among]
        sums, counts = (np.bincount(cells, w, math.prod(shape)).reshape(shape) for w in (reward[among], None))
        by_option = (sums.sum(axis=0) + _PRIOR_COUNT * overall) / (counts.sum(axis=0) + _PRIOR_COUNT)
        return np.asarray((sums + _PRIOR_COUNT * by_option) / (counts + _PRIOR_COUNT), float)

    models = np.stack([fit(folds != fold) for fold in (0, 1)])

    early = np.arange(len(rows)) < len(rows) // 2
    early_means = np.where(np.bincount(action[early], minlength=shape[1]) > 0, fit(early), bounds[0] - 1)
    cases = combine_codes(folds, context, offered)
    examples, step = np.unique(cases, return_index=True)[1], max(1, _MOST_CELLS // len(options))
    chances, direct = np.zeros((2, 2, len(rows)))
    for start in range(0, len(examples), step):
        batch, among = examples[start : start + step], (cases >= start) & (cases < start + step)
        legal = _legal(log, offered[batch], options)
        best = np.where(legal, early_means[context[batch]], -np.inf).argmax(axis=1)
        for at, table in enumerate(
            (legal / legal.sum(axis=1, keepdims=True), best[:, None] == range(shape[1]))
        ):
            chances[at, among] = table[cases[among] - start, action[among]]
            direct[at, among] = (table * models[folds[batch], context[batch]]).sum(axis=1)[
                cases[among] - start
            ]
    fitted = models[folds, context, action]

    def estimate(at: int, among: Numbers) -> PolicyEstimate:
        weights = chances[at, among] / propensity[among]
        logged = LoggedDecisions(reward[among], weights, fitted[among], direct[at, among], units[among])
        return _policy(logged, bounds, served, uneven)

    return {"random": estimate(0, np.ones(len(rows), bool)), "best": estimate(1, ~early)}


def _legal(log: ChoiceLog, offered: Numbers, options: Numbers) -> Numbers:
    """For each offer, a mask of the options that it holds. An offer that holds none is taken to hold all."""
    codes, back = np.unique(offered, return_inverse=True)
    legal = np.zeros((len(codes), len(log.action.names)), bool)
    for row, code in zip(legal, codes.tolist(), strict=True):
        row[list(log.offers[code])] = True
    legal = legal[:, options]
    return np.asarray(legal | ~legal.any(axis=1, keepdims=True))[back]


def _has_uneven_feedback(log: ChoiceLog) -> bool:
    """Whether rewards are missing more often for some options.

    The test is weighted by propensity, since options and feedback may both change over time and yet be
    unrelated.
    """
    drawn = ~np.isnan(log.propensity)
    rewarded, action = ~np.isnan(log.reward[drawn]), combine_codes(log.action.codes[drawn])
    excess = (rewarded - rewarded.mean()) / log.propensity[drawn]
    sums, squares = np.bincount(action, excess), np.bincount(action, excess**2)
    return bool((sums**2 > special.chdtri(1, _UNEVEN_ALPHA / len(sums)) * squares).any())


def _policy(log: LoggedDecisions, bounds: Bounds, served: bool, uneven: bool) -> PolicyEstimate:
    logged = overall_mean(log.units, log.rewards, bounds)
    value = evaluate(log, bounds, supported=not served)
    return PolicyEstimate(len(log.rewards), logged, value, bounds == SHARE, served, uneven)
