"""Trains the tool gate, on generated tasks or a user's labels, and on corrections from guards.

The gate is a calibrated logistic regression on the features of `knowdo.models.gate`. Its metrics are
cross-validated, and the unit of both the folds and the intervals is the family of tasks.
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
from knowdo.data import guard_db, guard_postgres
from knowdo.data.files import Source
from knowdo.data.items.digests import as_data, family_of
from knowdo.data.items.tasks import FILLED_IN, read_tasks
from knowdo.envs.tasks import generator
from knowdo.models.embedder import DEFAULT_EMBEDDER, load_embedder, resolve_name
from knowdo.models.gate import (
    CLASSES,
    FEATURES_VERSION,
    Calibration,
    EmbedderId,
    Gate,
    TrainingData,
    family_hash,
    feature_sizes,
    features,
    prepare_folder,
    write_gate,
)
from knowdo.stats.intervals import SIGNED, Floats, balanced_mean, pooled_ratio

_MAX_CORRECTIONS = 5000

_CORRECTIONS_QUERY = (
    "SELECT time, asked, needs_tool, tools, after_call FROM decisions LEFT JOIN toolsets ON toolset = digest "
    "WHERE needs_tool IS NOT NULL ORDER BY n"
)

BUILT_IN_SAMPLES = 1944  # nine minimal sets from each training family
MAX_SAMPLES = 20_000
MIN_FAMILIES = 10  # for each class; enough for every fold within a fold to hold it
_MAX_CORRECTION_WEIGHT = 30.0  # the most tasks that one correction counts as

_IGNORES_TOOLS_NOTE = (
    "The gate ignores the tools on offer, since those that were filled in could give the label away."
)

ProgressWrapper = Callable[[Sequence[Task]], Iterable[Task]]
"""Wraps the slow pass over the tasks, to show progress."""

Ints = NDArray[np.int64]
Mask = NDArray[np.bool_]

FOLDS = 4
_PENALTIES = (3.0, 0.3, 0.03)
_MAX_SCALE = 100.0

_BINS = 10
_SIMULATIONS = 4000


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
    watch: ProgressWrapper = iter,
) -> Gate:
    """Train on every row, and write the gate to `out`. Its metrics are cross-validated."""
    if samples is not None and not 1 <= samples <= MAX_SAMPLES:
        raise InputError(f"--samples is {samples:,}. Give a number from 1 to {MAX_SAMPLES:,}.")
    source, corrected, notes = _split_off_corrections(source)
    labels = (
        _user_labels(source, samples, seed)
        if source
        else _generated_labels(samples or BUILT_IN_SAMPLES, seed)
    )
    labels = _with_corrections(labels, corrected, notes)
    tasks, all_tasks = labels.tasks, [*labels.tasks, *labels.corrected]
    classes = _classes(tasks, "Raise --samples" if samples else "Add rows")
    name = resolve_name(embedder)
    prepare_folder(out)
    encoder = load_embedder(name)
    rows = [features(encoder, t.question, t.tools if labels.with_tools else ()) for t in watch(all_tasks)]
    representative = np.arange(len(all_tasks)) < len(tasks)
    weight = min(max(len(tasks) / max(len(corrected), 1), 1.0), _MAX_CORRECTION_WEIGHT)
    examples = _Dataset(
        np.array(rows),
        np.array([classes.index(task.task_class) for task in all_tasks]),
        np.array([task.family for task in all_tasks]),
        feature_sizes(encoder.width),
        np.where(representative, 1.0, weight),
        representative,
    )
    predicted = [dict(zip(classes, row, strict=True)) for row in _cross_validate(examples, seed).tolist()]
    head = _fit(examples, seed)
    counts = Counter(task.task_class for task in tasks)
    metrics, notes = gate_metrics(tasks, predicted[: len(tasks)]), labels.notes
    if corrected:
        metrics["corrections_accuracy"] = gate_metrics(labels.corrected, predicted[len(tasks) :])["accuracy"]
        needs = 1 - head.probabilities(examples.features[~representative])[:, classes.index("internal")]
        notes += tuple(_correction_notes(corrected, needs, weight))
    gate = Gate(
        embedder=EmbedderId(name=name, width=encoder.width, check=encoder.check),
        features=FEATURES_VERSION,
        classes=classes,
        weights=head.weights.round(6).tolist(),
        biases=head.biases.round(6).tolist(),
        calibration=Calibration(scale=round(head.scale, 6), offsets=head.offsets.round(6).tolist()),
        trained_on=TrainingData(
            source="data" if source else "built-in",
            digest=as_data(all_tasks, ()).digest,
            seed=seed,
            rows={label: counts[label] for label in classes},
            families=len({task.family for task in tasks}),
            penalty=head.penalty,
            notes=notes,
            seen=" ".join(sorted(set(map(family_hash, labels.families)))),
        ),
        held_out=metrics,
    )
    write_gate(gate, out)
    return gate


def _decision_log_at(path: Path) -> Path | None:
    """Return a guard's decision log, given its file or its folder, or None if there is none."""
    if guard_postgres.is_shared_log(path):
        return Path(guard_postgres.LOG_NAME)
    files = (file for file in (path, path / guard_db.FILE) if os.path.isfile(file))  # noqa: PTH113  (never raises)
    return next(filter(guard_db.is_guard_db, files), None)


def read_corrections(logs: Sequence[Path]) -> tuple[list[Task], tuple[str, ...]]:
    """Return the latest correction of each question in these guards' logs, and notes on those left out."""
    rows = []
    for path in {path.resolve(): path for path in logs}.values():
        with guard_postgres.reading(path) as db:
            rows += db.execute(_CORRECTIONS_QUERY).fetchall()
    latest: dict[str, Task] = {}
    blank = after_tool = 0
    for _, question, needs, tools, after_call in sorted(rows, key=lambda row: row[0]):
        if not question or not question.strip():
            blank += 1
        elif after_call:
            after_tool += 1
        else:
            latest.pop(family := family_of(question), None)
            offered = tuple(json.loads(tools or "[]"))
            latest[family] = Task(
                question, offered, "external" if needs else "internal", None if needs else (), family
            )
    tasks = list(latest.values())[-_MAX_CORRECTIONS:]
    left_out = (
        (blank, "have no text; a guard keeps it only with keep_text=true"),
        (after_tool, "are of a turn after a tool's result, which a gate does not judge"),
        (len(rows) - blank - after_tool - len(latest), "were followed by another of the same question"),
        (len(latest) - len(tasks), f"are older than the latest {_MAX_CORRECTIONS:,}"),
    )
    return tasks, tuple(f"Left out {count:,} correction(s) that {why}." for count, why in left_out if count)


def _split_off_corrections(source: Source | None) -> tuple[Source | None, list[Task], tuple[str, ...]]:
    """Return the data without any guards' logs, and the corrections in those logs with their notes."""
    logs = {path: log for path in (source.paths if source else ()) if (log := _decision_log_at(path))}
    if not source or not logs:
        return source, [], ()
    rest = tuple(path for path in source.paths if path not in logs)
    if source.columns and not rest:
        raise InputError("--column names a column of a table, and --data has only a guard's log.")
    corrected, notes = read_corrections(list(logs.values()))
    if not corrected:
        notes = ("The guard's log holds no correction to learn from.", *notes)
        if not rest:
            raise InputError(" ".join((*notes, "Send the guard needs_tool as feedback on a decision.")))
    return replace(source, paths=rest) if rest else None, corrected, notes


def _with_corrections(base: _Labels, corrected: Sequence[Task], notes: tuple[str, ...]) -> _Labels:
    """A correction takes the place of a task with its question, and is held out with that task's family."""
    corrected_families = {task.family for task in corrected}
    family_by_question = {family_of(task.question): task.family for task in base.tasks}
    tasks = [task for task in base.tasks if family_of(task.question) not in corrected_families]
    if replaced := len(base.tasks) - len(tasks):
        notes += (f"Corrections replaced {replaced:,} task(s) with the same question.",)
    if drops_tools := base.with_tools and not all(task.tools for task in corrected):
        notes += ("The gate ignores the tools on offer, since some corrections have none.",)
    regrouped = [replace(task, family=family_by_question.get(task.family, task.family)) for task in corrected]
    return _Labels(
        tasks,
        {*base.families, *corrected_families},
        base.with_tools and not drops_tools,
        base.notes + notes,
        regrouped,
    )


def _correction_notes(corrected: Sequence[Task], probabilities: Floats, weight: float) -> Iterator[str]:
    needs = np.array([task.task_class != "internal" for task in corrected])
    yield (
        f"It also learnt from {len(needs):,} correction(s), each counting as {weight:.3g} task(s), and now "
        f"agrees with {np.count_nonzero((probabilities > 0.5) == needs):,}. The other figures are of the "
        "tasks alone, and none tells how it does on the guard's traffic as a whole."
    )
    if len(set(needs)) == 1:
        yield (
            f"Every correction says that {'a' if needs[0] else 'no'} tool was needed, so the gate may take "
            "all such traffic that way. Send feedback on requests of the other sort too."
        )


def _generated_labels(samples: int, seed: int) -> _Labels:
    tasks = [task for at in range(samples) if not (task := generator.task(seed, at, "train")).preferred]
    note = f"Left out {samples - len(tasks):,} either-route task(s), which have no wrong choice."
    return _Labels(tasks, {task.family for task in tasks}, notes=(note,))


def _user_labels(source: Source, samples: int | None, seed: int) -> _Labels:
    data = read_tasks(source, seed)
    tasks = data.content[:samples]
    if len(tasks) > MAX_SAMPLES:
        raise InputError(
            f"The data holds {len(tasks):,} rows, and a gate takes {MAX_SAMPLES:,}. Add --samples N."
        )
    filled_in = any(FILLED_IN in note for note in data.notes)
    families = {name for task in tasks for name in (task.family, family_of(task.question))}
    return _Labels(
        _merge_families(tasks), families, not filled_in, (*data.notes, *[_IGNORES_TOOLS_NOTE] * filled_in)
    )


def _merge_families(tasks: Sequence[Task]) -> list[Task]:
    """Merge families that share a question, which would otherwise be both trained and tested on."""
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


def _classes(tasks: Sequence[Task], advice: str) -> tuple[TaskClass, ...]:
    families = Counter(label for label, _ in {(task.task_class, task.family) for task in tasks})
    if "internal" not in families or len(families) == 1:
        some = "No" if "internal" in families else "Every"
        raise InputError(
            f"{some} task needs a tool, and a gate learns from both sorts. {advice} to have both."
        )
    classes = tuple(label for label in CLASSES if label in families)
    rarest = min(classes, key=families.__getitem__)
    if families[rarest] < MIN_FAMILIES:
        sort = {"internal": "need no tool", "external": "need a tool", "hybrid": "are hybrid"}[rarest]
        raise InputError(
            f"Too few tasks {sort}: {families[rarest]} distinct question(s) or families, "
            f"and a gate takes at least {MIN_FAMILIES} of each class. {advice}."
        )
    return classes


@dataclass(frozen=True)
class _Dataset:
    features: Floats
    labels: Ints
    """Numbered from 0, with none skipped."""
    families: NDArray[np.str_]
    blocks: Sequence[int]
    """The sizes of the blocks of features that are scaled together."""
    weights: Floats
    representative: Mask
    """The rows that are a fair sample, unlike corrections. Only these tune and calibrate the head."""

    def subset(self, rows: Mask) -> "_Dataset":
        own = self.features[rows], self.labels[rows], self.families[rows]
        return _Dataset(*own, self.blocks, self.weights[rows], self.representative[rows])


@dataclass(frozen=True)
class _Head:
    weights: Floats
    biases: Floats
    scale: float
    offsets: Floats
    penalty: float

    def probabilities(self, features: Floats) -> Floats:
        return np.asarray(softmax(self.scale * (features @ self.weights.T + self.biases) + self.offsets, 1))


def _fit(examples: _Dataset, seed: int) -> _Head:
    """Fit a head, with the penalty whose out-of-fold predictions are best once they are calibrated."""
    trials = []
    for penalty in _PENALTIES:
        scores = np.zeros((len(examples.labels), examples.labels.max() + 1))
        for held in _folds(examples, seed):
            weights, biases = _regress(examples.subset(~held), penalty)
            scores[held] = examples.features[held] @ weights.T + biases
        trials.append(
            (*_calibrate(scores[examples.representative], examples.labels[examples.representative]), penalty)
        )
    _, scale, offsets, penalty = min(trials, key=lambda trial: trial[0])
    return _Head(*_regress(examples, penalty), scale, offsets, penalty)


def _cross_validate(examples: _Dataset, seed: int) -> Floats:
    """Predict each row with a head that was fitted, tuned and calibrated without its family."""
    probabilities = np.zeros((len(examples.labels), examples.labels.max() + 1))
    for held in _folds(examples, seed):
        probabilities[held] = _fit(examples.subset(~held), seed).probabilities(examples.features[held])
    return probabilities


def _folds(examples: _Dataset, seed: int) -> Iterator[Mask]:
    """Yield stratified folds of whole families, so that every fold has its share of each class."""
    classes: dict[str, set[int]] = defaultdict(set)
    for family, label in zip(examples.families.tolist(), examples.labels.tolist(), strict=True):
        classes[family].add(label)
    fair = set(examples.families[examples.representative].tolist())
    order = sorted(
        classes, key=lambda name: (name not in fair, sorted(classes[name]), derive_seed(seed, "fold", name))
    )
    for fold in range(FOLDS):
        yield np.isin(examples.families, order[fold::FOLDS])


def _regress(examples: _Dataset, penalty: float) -> tuple[Floats, Floats]:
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
    """Return the lowest log loss, and the scale and offsets that reach it.

    Platt's softened targets keep a few separable rows from producing certainty. The scale cannot be negative,
    so uninformative scores fall back to the base rates of the classes.
    """
    count = scores.shape[1]
    smoothing = 1 / (np.bincount(labels)[labels, None] + 2)
    targets = np.where(np.eye(count, dtype=bool)[labels], 1 - smoothing, smoothing / (count - 1))

    def loss(values: Floats) -> tuple[float, Floats]:
        logs = log_softmax(values[0] * scores + values[1:], axis=1)
        slopes = (np.exp(logs) - targets) / len(labels)
        return -(targets * logs).sum() / len(labels), np.append((slopes * scores).sum(), slopes.sum(axis=0))

    bounds = [(0.0, _MAX_SCALE)] + [(None, None)] * count
    best = minimize(loss, np.append(1.0, np.zeros(count)), jac=True, method="L-BFGS-B", bounds=bounds)
    return float(best.fun), float(best.x[0]), best.x[1:]


def gate_metrics(
    tasks: Sequence[Task], probabilities: Sequence[Mapping[TaskClass, float]]
) -> dict[str, Estimate]:
    """Measure how well predicted probabilities fit the labels. Tasks with no wrong choice are left out."""
    rows = [
        (task, predicted) for task, predicted in zip(tasks, probabilities, strict=True) if not task.preferred
    ]
    families = [task.family for task, _ in rows]
    needs = [task.task_class != "internal" for task, _ in rows]
    p_needs = [1 - predicted["internal"] for _, predicted in rows]
    right = [(predicted > 0.5) == need for predicted, need in zip(p_needs, needs, strict=True)]
    metrics = {
        "accuracy": _rate(families, right),
        "majority": _majority_rate(families, needs),
        "balanced_accuracy": balanced_mean(list(zip(families, needs, right, strict=True))),
        "calibration_error": calibration_error(families, p_needs, needs),
    }
    classes = [task.task_class for task, _ in rows]
    if len(set(classes)) == 3:
        class_right = [
            max(predicted, key=predicted.__getitem__) == task.task_class for task, predicted in rows
        ]
        metrics["three_way_accuracy"] = _rate(families, class_right)
        metrics["three_way_majority"] = _majority_rate(families, classes)
    return metrics


def calibration_error(
    families: Sequence[str], probabilities: Sequence[float], truths: Sequence[bool]
) -> Estimate:
    """Return the expected calibration error, over ten bins of equal width.

    Noise in a bin counts as error whichever way it falls, so the estimate is biased upwards. The interval
    therefore reaches down by as much as noise could have added in all the bins together.
    """
    if not families:
        return Estimate()
    errors = np.array(truths) - np.array(probabilities)
    bins = np.minimum((np.array(probabilities) * _BINS).astype(int), _BINS - 1)
    _, units, sizes = np.unique(families, return_inverse=True, return_counts=True)
    sums = np.zeros((len(sizes), _BINS))
    np.add.at(sums, (units, bins), errors)
    gaps = sums.sum(axis=0) / len(errors)
    signed = (np.sign(gaps)[bins] * errors).tolist()
    plain = pooled_ratio(((family, miss, 1.0) for family, miss in zip(families, signed, strict=True)), SIGNED)
    residuals = (sums - np.outer(sizes, gaps)) / len(errors)
    covariance = residuals.T @ residuals * len(sizes) / max(len(sizes) - 1, 1)
    # A bin of a few rows that happen to agree shows no spread, but has at least that of its probabilities.
    min_variance = (
        np.bincount(bins, np.array(probabilities) * (1 - np.array(probabilities)), _BINS) / len(errors) ** 2
    )
    covariance += np.diag(np.maximum(min_variance - covariance.diagonal(), 0))
    noise = np.random.default_rng(0).multivariate_normal(np.zeros(_BINS), covariance, _SIMULATIONS)
    value, noise_bound = float(np.abs(gaps).sum()), float(np.quantile(np.abs(noise).sum(axis=1), 0.975))
    return Estimate(value, max(0.0, min(value - noise_bound, plain.low or 0.0)), plain.high, plain.n)


def _rate(families: Sequence[str], hits: Sequence[bool]) -> Estimate:
    return pooled_ratio((family, float(hit), 1.0) for family, hit in zip(families, hits, strict=True))


def _majority_rate(families: Sequence[str], labels: Sequence[Hashable]) -> Estimate:
    commonest = [label for label, _ in Counter(labels).most_common(1)]
    return _rate(families, [label in commonest for label in labels])
