"""The logged policy against two plain ones, where the log has propensities."""

import math
from dataclasses import dataclass

import numpy as np
from scipy import special

from knowdo.core.results import Estimate
from knowdo.scans.choices.histories import combined, mostly_long
from knowdo.scans.choices.log import Log
from knowdo.scans.metrics import Ints, Numbers, overall_mean
from knowdo.stats.intervals import SHARE, Bounds, Floats, bounds_of, independent_difference
from knowdo.stats.offpolicy import Logged, Value, evaluate

_FEWEST = 20  # decisions in a log, and in a context for it to be told apart
_MOST_CELLS = 5_000_000
_PULL = 10  # imagined decisions at the overall mean, in the reward model
_MOST_UNSEEN, _MOST_EXCESS = 0.5, 0.1
_MOST_UNSEEN_SERVED = 0.05
_UNEVEN = 0.01  # the chance of taking even feedback for uneven


@dataclass(frozen=True)
class Policy:
    decisions: int
    logged: Estimate
    """What the logged policy earned in those decisions."""
    value: Value
    share: bool
    served: bool = False
    """By a guard, whose remedies often give an option no chance at all."""
    uneven: bool = False
    """Some options get a reward more often than others."""

    @property
    def doubt(self) -> str:
        """Why there is no estimate."""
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
        if self.doubt:
            return Estimate()
        found = independent_difference(self.logged, self.value.snips)
        return Estimate(found.value, found.low, found.high, self.logged.n)


def policies(log: Log, times: Floats, units: Ints) -> dict[str, Policy]:
    """`random` is uniform over the options on offer that occur, or in a trail over all. `best` takes,
    in each context, the option that did best in the earlier half of the log, and is judged on the later."""
    rows = np.flatnonzero(~np.isnan(log.reward) & ~np.isnan(log.propensity))
    if len(rows) < _FEWEST:
        return {}
    rows = rows[np.argsort(times[rows], kind="stable")]
    reward, propensity, units = log.reward[rows], log.propensity[rows], units[rows]
    served = bool(log.policy.codes[rows].any())
    options = np.array(sorted(log.options)) if served else np.unique(log.action.codes[rows])
    action, uneven = np.searchsorted(options, log.action.codes[rows]), _uneven(log)
    context = combined(log.context.codes[rows])
    if not mostly_long(context, _FEWEST) or (context.max() + 1) * len(options) > _MOST_CELLS:
        context = np.zeros(len(rows), np.int64)
    shape, offered = (int(context.max()) + 1, len(options)), log.offered.codes[rows]
    bounds, folds = bounds_of(reward), combined(units) % 2

    def fit(among: Numbers) -> Floats:
        overall = float(reward[among].mean()) if among.any() else sum(bounds) / 2
        cells = context[among] * shape[1] + action[among]
        sums, counts = (np.bincount(cells, w, math.prod(shape)).reshape(shape) for w in (reward[among], None))
        by_option = (sums.sum(axis=0) + _PULL * overall) / (counts.sum(axis=0) + _PULL)
        return np.asarray((sums + _PULL * by_option) / (counts + _PULL), float)

    models = np.stack([fit(folds != fold) for fold in (0, 1)])

    early = np.arange(len(rows)) < len(rows) // 2
    liking = np.where(np.bincount(action[early], minlength=shape[1]) > 0, fit(early), bounds[0] - 1)
    cases = combined(folds, context, offered)
    examples, step = np.unique(cases, return_index=True)[1], max(1, _MOST_CELLS // len(options))
    chances, direct = np.zeros((2, 2, len(rows)))
    for start in range(0, len(examples), step):
        own, among = examples[start : start + step], (cases >= start) & (cases < start + step)
        legal = _legal(log, offered[own], options)
        best = np.where(legal, liking[context[own]], -np.inf).argmax(axis=1)
        for at, table in enumerate(
            (legal / legal.sum(axis=1, keepdims=True), best[:, None] == range(shape[1]))
        ):
            chances[at, among] = table[cases[among] - start, action[among]]
            direct[at, among] = (table * models[folds[own], context[own]]).sum(axis=1)[cases[among] - start]
    fitted = models[folds, context, action]

    def judged(at: int, among: Numbers) -> Policy:
        weights = chances[at, among] / propensity[among]
        logged = Logged(reward[among], weights, fitted[among], direct[at, among], units[among])
        return _policy(logged, bounds, served, uneven)

    return {"random": judged(0, np.ones(len(rows), bool)), "best": judged(1, ~early)}


def _legal(log: Log, offered: Numbers, options: Numbers) -> Numbers:
    """For each offer, which of the options it holds. One that holds none is taken to hold all."""
    codes, back = np.unique(offered, return_inverse=True)
    legal = np.zeros((len(codes), len(log.action.names)), bool)
    for row, code in zip(legal, codes.tolist(), strict=True):
        row[list(log.offers[code])] = True
    legal = legal[:, options]
    return np.asarray(legal | ~legal.any(axis=1, keepdims=True))[back]


def _uneven(log: Log) -> bool:
    """Weighted by propensity, since options and feedback may both change with time and yet be unrelated."""
    drawn = ~np.isnan(log.propensity)
    fed, action = ~np.isnan(log.reward[drawn]), combined(log.action.codes[drawn])
    excess = (fed - fed.mean()) / log.propensity[drawn]
    sums, squares = np.bincount(action, excess), np.bincount(action, excess**2)
    return bool((sums**2 > special.chdtri(1, _UNEVEN / len(sums)) * squares).any())


def _policy(log: Logged, bounds: Bounds, served: bool, uneven: bool) -> Policy:
    logged = overall_mean(log.units, log.rewards, bounds)
    value = evaluate(log, bounds, supported=not served)
    return Policy(len(log.rewards), logged, value, bounds == SHARE, served, uneven)
