"""Training the tool gate, on generated tasks or a user's labels, and on corrections from guards.

How well a gate's chances fit the labels. The unit is the family.
"""

import json
import os
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import minimize
from scipy.special import log_softmax, softmax
from sklearn.linear_model import LogisticRegression

from knowdo.core.errors import InputError
from knowdo.core.items import Task, TaskClass
from knowdo.core.results import Estimate
from knowdo.core.seeds import derive_seed
from knowdo.data.files import Source
from knowdo.data.items.sheets import as_data, family_of
from knowdo.data.items.tasks import FILLED_IN, read_tasks
from knowdo.envs.tasks import generator
from knowdo.guard.state import store
from knowdo.models import gate as gate_features
from knowdo.models.embedder import DEFAULT_EMBEDDER, load_embedder, resolve_name
from knowdo.models.gate import (
    CLASSES,
    Calibration,
    EmbedderId,
    Gate,
    TrainingData,
    family_hash,
    prepare_folder,
    write_gate,
)
from knowdo.stats.intervals import SIGNED, Floats, balanced, pooled

MOST = 5000

_CORRECTED = (
    "SELECT time, asked, needs_tool, tools, after_call FROM decisions LEFT JOIN toolsets ON toolset = digest "
    "WHERE needs_tool IS NOT NULL ORDER BY n"
)


def trail_at(path: Path) -> Path | None:
    """A trail is named by its file or by its folder."""
    files = (file for file in (path, path / store.FILE) if os.path.isfile(file))  # noqa: PTH113  (never raises)
    return next(filter(store.is_guard_db, files), None)


def corrections(trails: Sequence[Path]) -> tuple[list[Task], tuple[str, ...]]:
    """One task for each question, with notes on what was left out."""
    rows = []
    for path in dict.fromkeys(path.resolve() for path in trails):
        with store.reading(path) as db:
            rows += db.execute(_CORRECTED).fetchall()
    latest: dict[str, Task] = {}
    blank = later = 0
    for _, asked, needs, tools, after_call in sorted(rows, key=lambda row: row[0]):
        if not asked or not asked.strip():
            blank += 1
        elif after_call:
            later += 1
        else:
            latest.pop(family := family_of(asked), None)
            offer = tuple(json.loads(tools or "[]"))
            latest[family] = Task(
                asked, offer, "external" if needs else "internal", None if needs else (), family
            )
    tasks = list(latest.values())[-MOST:]
    left = (
        (blank, "have no text; a guard keeps it only with keep_text=true"),
        (later, "are of a turn after a tool's result, which a gate does not judge"),
        (len(rows) - blank - later - len(latest), "were followed by another of the same question"),
        (len(latest) - len(tasks), f"are older than the latest {MOST:,}"),
    )
    return tasks, tuple(f"Left out {count:,} correction(s) that {why}." for count, why in left if count)


_BINS = 10
_DRAWS = 4000


def figures(tasks: Sequence[Task], chances: Sequence[Mapping[TaskClass, float]]) -> dict[str, Estimate]:
    """Either-route tasks have no wrong choice, and are left out."""
    rows = [(task, chance) for task, chance in zip(tasks, chances, strict=True) if not task.preferred]
    families = [task.family for task, _ in rows]
    needs = [task.task_class != "internal" for task, _ in rows]
    said = [1 - chance["internal"] for _, chance in rows]
    right = [(chance > 0.5) == need for chance, need in zip(said, needs, strict=True)]
    found = {
        "accuracy": _share(families, right),
        "majority": _majority(families, needs),
        "balanced_accuracy": balanced(list(zip(families, needs, right, strict=True))),
        "calibration_error": calibration_error(families, said, needs),
    }
    classes = [task.task_class for task, _ in rows]
    if len(set(classes)) == 3:
        named = [max(chance, key=chance.__getitem__) == task.task_class for task, chance in rows]
        found["three_way_accuracy"] = _share(families, named)
        found["three_way_majority"] = _majority(families, classes)
    return found


def calibration_error(families: Sequence[str], chances: Sequence[float], truths: Sequence[bool]) -> Estimate:
    """The mean distance between chance and frequency, over ten bins of equal width.

    Noise in a bin counts as error whichever way it falls, so the figure reads high. The interval
    therefore reaches down by as much as noise could have added in all the bins together.
    """
    if not families:
        return Estimate()
    misses = np.array(truths) - np.array(chances)
    bins = np.minimum((np.array(chances) * _BINS).astype(int), _BINS - 1)
    _, units, sizes = np.unique(families, return_inverse=True, return_counts=True)
    sums = np.zeros((len(sizes), _BINS))
    np.add.at(sums, (units, bins), misses)
    gaps = sums.sum(axis=0) / len(misses)
    signed = (np.sign(gaps)[bins] * misses).tolist()
    plain = pooled(((family, miss, 1.0) for family, miss in zip(families, signed, strict=True)), SIGNED)
    residuals = (sums - np.outer(sizes, gaps)) / len(misses)
    covariance = residuals.T @ residuals * len(sizes) / max(len(sizes) - 1, 1)
    # A bin of a few rows that happen to agree shows no spread, but has at least that of its chances.
    least = np.bincount(bins, np.array(chances) * (1 - np.array(chances)), _BINS) / len(misses) ** 2
    covariance += np.diag(np.maximum(least - covariance.diagonal(), 0))
    noise = np.random.default_rng(0).multivariate_normal(np.zeros(_BINS), covariance, _DRAWS)
    value, reach = float(np.abs(gaps).sum()), float(np.quantile(np.abs(noise).sum(axis=1), 0.975))
    return Estimate(value, max(0.0, min(value - reach, plain.low or 0.0)), plain.high, plain.n)


def _share(families: Sequence[str], marks: Sequence[bool]) -> Estimate:
    return pooled((family, float(mark), 1.0) for family, mark in zip(families, marks, strict=True))


def _majority(families: Sequence[str], labels: Sequence[Hashable]) -> Estimate:
    commonest = [label for label, _ in Counter(labels).most_common(1)]
    return _share(families, [label in commonest for label in labels])


Ints = NDArray[np.int64]
Mask = NDArray[np.bool_]

FOLDS = 4
_PENALTIES = (3.0, 0.3, 0.03)
_MAX_SCALE = 100.0


@dataclass(frozen=True)
class Examples:
    features: Floats
    labels: Ints
    """Numbered from 0, with none skipped."""
    families: NDArray[np.str_]
    blocks: Sequence[int]
    """The sizes of the runs of features that are scaled together."""
    weights: Floats
    typical: Mask
    """The rows that are a fair sample. Only these tune and calibrate the head."""

    def only(self, rows: Mask) -> "Examples":
        own = self.features[rows], self.labels[rows], self.families[rows]
        return Examples(*own, self.blocks, self.weights[rows], self.typical[rows])


@dataclass(frozen=True)
class Head:
    weights: Floats
    biases: Floats
    scale: float
    offsets: Floats
    penalty: float

    def chances(self, features: Floats) -> Floats:
        return np.asarray(softmax(self.scale * (features @ self.weights.T + self.biases) + self.offsets, 1))


def fit(examples: Examples, seed: int) -> Head:
    """With the penalty whose out-of-fold predictions are best once calibrated."""
    trials = []
    for penalty in _PENALTIES:
        scores = np.zeros((len(examples.labels), examples.labels.max() + 1))
        for held in _folds(examples, seed):
            weights, biases = _regress(examples.only(~held), penalty)
            scores[held] = examples.features[held] @ weights.T + biases
        trials.append((*_calibrate(scores[examples.typical], examples.labels[examples.typical]), penalty))
    _, scale, offsets, penalty = min(trials, key=lambda trial: trial[0])
    return Head(*_regress(examples, penalty), scale, offsets, penalty)


def held_out(examples: Examples, seed: int) -> Floats:
    """Each row's chances from a head that was fitted, tuned and calibrated without its family."""
    chances = np.zeros((len(examples.labels), examples.labels.max() + 1))
    for held in _folds(examples, seed):
        chances[held] = fit(examples.only(~held), seed).chances(examples.features[held])
    return chances


def _folds(examples: Examples, seed: int) -> Iterator[Mask]:
    """Families with the same classes are dealt out in turn, so that every fold has its share of each."""
    classes: dict[str, set[int]] = defaultdict(set)
    for family, label in zip(examples.families.tolist(), examples.labels.tolist(), strict=True):
        classes[family].add(label)
    fair = set(examples.families[examples.typical].tolist())
    order = sorted(
        classes, key=lambda name: (name not in fair, sorted(classes[name]), derive_seed(seed, "fold", name))
    )
    for fold in range(FOLDS):
        yield np.isin(examples.families, order[fold::FOLDS])


def _regress(examples: Examples, penalty: float) -> tuple[Floats, Floats]:
    """Weights and biases for the raw features, a row for each class. A constant block gets zeros."""
    centre = examples.features.mean(axis=0)
    variances = np.split(examples.features.var(axis=0), np.cumsum(examples.blocks)[:-1])
    gains = np.repeat(
        [part.sum() ** -0.5 if part.sum() > 1e-12 else 0.0 for part in variances], examples.blocks
    )
    model = LogisticRegression(C=1 / penalty, max_iter=1000)
    model.fit((examples.features - centre) * gains, examples.labels, examples.weights)
    weights = model.coef_ * gains
    biases = model.intercept_ - weights @ centre
    if len(weights) == 1:
        return np.vstack([np.zeros_like(weights), weights]), np.append(0.0, biases)
    return weights, biases


def _calibrate(scores: Floats, labels: Ints) -> tuple[float, float, Floats]:
    """The least log loss, with its scale and offsets.

    Platt's softened targets keep a few rows that part cleanly from giving certainty. The scale cannot
    be negative, so scores that tell nothing leave the classes' shares.
    """
    count = scores.shape[1]
    doubt = 1 / (np.bincount(labels)[labels, None] + 2)
    targets = np.where(np.eye(count, dtype=bool)[labels], 1 - doubt, doubt / (count - 1))

    def loss(values: Floats) -> tuple[float, Floats]:
        logs = log_softmax(values[0] * scores + values[1:], axis=1)
        slopes = (np.exp(logs) - targets) / len(labels)
        return -(targets * logs).sum() / len(labels), np.append((slopes * scores).sum(), slopes.sum(axis=0))

    bounds = [(0.0, _MAX_SCALE)] + [(None, None)] * count
    best = minimize(loss, np.append(1.0, np.zeros(count)), jac=True, method="L-BFGS-B", bounds=bounds)
    return float(best.fun), float(best.x[0]), best.x[1:]


BUILT_IN_SAMPLES = 1944  # nine minimal sets from each training family
MAX_SAMPLES = 20_000
MIN_FAMILIES = 10  # for each class; enough for every fold within a fold to hold it
MOST_WEIGHT = 30.0  # tasks that one correction counts for

_BLIND = "The gate ignores the tools on offer, since those that were filled in could give the label away."

Watch = Callable[[Sequence[Task]], Iterable[Task]]
"""Wraps the slow pass over the tasks, to show progress."""


@dataclass(frozen=True)
class _Labels:
    tasks: Sequence[Task]
    families: Iterable[str]
    """Every name under which an audit might meet these tasks."""
    with_tools: bool = False
    notes: tuple[str, ...] = ()
    corrected: Sequence[Task] = ()


def train_gate(
    out: Path,
    source: Source | None = None,
    embedder: str = DEFAULT_EMBEDDER,
    samples: int | None = None,
    seed: int = 0,
    watch: Watch = iter,
) -> Gate:
    """Train on every row and write the gate. Its figures come from gates that each miss some families."""
    if samples is not None and not 1 <= samples <= MAX_SAMPLES:
        raise InputError(f"--samples is {samples:,}. Give a number from 1 to {MAX_SAMPLES:,}.")
    source, corrected, notes = _without_trails(source)
    labels = _own(source, samples, seed) if source else _built_in(samples or BUILT_IN_SAMPLES, seed)
    labels = _with_corrections(labels, corrected, notes)
    tasks, every = labels.tasks, [*labels.tasks, *labels.corrected]
    classes = _classes(tasks, "Raise --samples" if samples else "Add rows")
    name = resolve_name(embedder)
    prepare_folder(out)
    encoder = load_embedder(name)
    rows = [
        gate_features.features(encoder, t.question, t.tools if labels.with_tools else ())
        for t in watch(every)
    ]
    typical = np.arange(len(every)) < len(tasks)
    weight = min(max(len(tasks) / max(len(corrected), 1), 1.0), MOST_WEIGHT)
    examples = Examples(
        np.array(rows),
        np.array([classes.index(task.task_class) for task in every]),
        np.array([task.family for task in every]),
        gate_features.feature_sizes(encoder.width),
        np.where(typical, 1.0, weight),
        typical,
    )
    unseen = [dict(zip(classes, row, strict=True)) for row in held_out(examples, seed).tolist()]
    fitted = fit(examples, seed)
    counts = Counter(task.task_class for task in tasks)
    tested, notes = figures(tasks, unseen[: len(tasks)]), labels.notes
    if corrected:
        tested["corrections_accuracy"] = figures(labels.corrected, unseen[len(tasks) :])["accuracy"]
        needs = 1 - fitted.chances(examples.features[~typical])[:, classes.index("internal")]
        notes += tuple(_learnt(corrected, needs, weight))
    gate = Gate(
        embedder=EmbedderId(name=name, width=encoder.width, check=encoder.check),
        features=gate_features.FEATURES_VERSION,
        classes=classes,
        weights=fitted.weights.round(6).tolist(),
        biases=fitted.biases.round(6).tolist(),
        calibration=Calibration(scale=round(fitted.scale, 6), offsets=fitted.offsets.round(6).tolist()),
        trained_on=TrainingData(
            source="data" if source else "built-in",
            digest=as_data(every, ()).digest,
            seed=seed,
            rows={label: counts[label] for label in classes},
            families=len({task.family for task in tasks}),
            penalty=fitted.penalty,
            notes=notes,
            seen=" ".join(sorted(set(map(family_hash, labels.families)))),
        ),
        held_out=tested,
    )
    write_gate(gate, out)
    return gate


def _without_trails(source: Source | None) -> tuple[Source | None, list[Task], tuple[str, ...]]:
    """The rest of the data, and the trails' corrections with their notes."""
    trails = {path: trail for path in (source.paths if source else ()) if (trail := trail_at(path))}
    if not source or not trails:
        return source, [], ()
    rest = tuple(path for path in source.paths if path not in trails)
    if source.columns and not rest:
        raise InputError("--column names a column of a table, and --data has only a guard's trail.")
    corrected, notes = corrections(list(trails.values()))
    if not corrected:
        notes = ("The trail holds no correction to learn from.", *notes)
        if not rest:
            raise InputError(" ".join((*notes, "Send the guard needs_tool as feedback on a decision.")))
    return replace(source, paths=rest) if rest else None, corrected, notes


def _with_corrections(base: _Labels, corrected: Sequence[Task], notes: tuple[str, ...]) -> _Labels:
    """A correction takes the place of a task with its question, and is held out with that task's family."""
    asked = {task.family for task in corrected}
    kin = {family_of(task.question): task.family for task in base.tasks}
    tasks = [task for task in base.tasks if family_of(task.question) not in asked]
    if replaced := len(base.tasks) - len(tasks):
        notes += (f"Corrections replaced {replaced:,} task(s) with the same question.",)
    if blind := base.with_tools and not all(task.tools for task in corrected):
        notes += ("The gate ignores the tools on offer, since some corrections have none.",)
    own = [replace(task, family=kin.get(task.family, task.family)) for task in corrected]
    return _Labels(tasks, {*base.families, *asked}, base.with_tools and not blind, base.notes + notes, own)


def _learnt(corrected: Sequence[Task], chances: Floats, weight: float) -> Iterator[str]:
    needs = np.array([task.task_class != "internal" for task in corrected])
    yield (
        f"It also learnt from {len(needs):,} correction(s), each counting as {weight:.3g} task(s), and now "
        f"agrees with {np.count_nonzero((chances > 0.5) == needs):,}. The other figures are of the tasks "
        "alone, and none tells how it does on the guard's traffic as a whole."
    )
    if len(set(needs)) == 1:
        yield (
            f"Every correction says that {'a' if needs[0] else 'no'} tool was needed, so the gate may take "
            "all such traffic that way. Send feedback on requests of the other sort too."
        )


def _built_in(samples: int, seed: int) -> _Labels:
    tasks = [task for at in range(samples) if not (task := generator.task(seed, at, "train")).preferred]
    note = f"Left out {samples - len(tasks):,} either-route task(s), which have no wrong choice."
    return _Labels(tasks, {task.family for task in tasks}, notes=(note,))


def _own(source: Source, samples: int | None, seed: int) -> _Labels:
    data = read_tasks(source, seed)
    tasks = data.content[:samples]
    if len(tasks) > MAX_SAMPLES:
        raise InputError(
            f"The data holds {len(tasks):,} rows, and a gate takes {MAX_SAMPLES:,}. Add --samples N."
        )
    filled_in = any(FILLED_IN in note for note in data.notes)
    families = {name for task in tasks for name in (task.family, family_of(task.question))}
    return _Labels(_twins_together(tasks), families, not filled_in, (*data.notes, *[_BLIND] * filled_in))


def _twins_together(tasks: Sequence[Task]) -> list[Task]:
    """Families that share a question become one, or it would be both trained and tested on."""
    joined: dict[str, str] = {}
    first: dict[str, str] = {}

    def root(family: str) -> str:
        while family in joined:
            family = joined[family]
        return family

    for task in tasks:
        earlier, own = root(first.setdefault(family_of(task.question), task.family)), root(task.family)
        if own != earlier:
            joined[own] = earlier
    return [replace(task, family=root(task.family)) for task in tasks]


def _classes(tasks: Sequence[Task], mend: str) -> tuple[TaskClass, ...]:
    families = Counter(label for label, _ in {(task.task_class, task.family) for task in tasks})
    if "internal" not in families or len(families) == 1:
        some = "No" if "internal" in families else "Every"
        raise InputError(f"{some} task needs a tool, and a gate learns from both sorts. {mend} to have both.")
    classes = tuple(label for label in CLASSES if label in families)
    rarest = min(classes, key=families.__getitem__)
    if families[rarest] < MIN_FAMILIES:
        sort = {"internal": "need no tool", "external": "need a tool", "hybrid": "are hybrid"}[rarest]
        raise InputError(
            f"Too few tasks {sort}: {families[rarest]} distinct question(s) or families, "
            f"and a gate takes at least {MIN_FAMILIES} of each class. {mend}."
        )
    return classes
