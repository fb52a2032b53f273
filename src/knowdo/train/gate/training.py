"""Trains the tool gate: embeds the labelled requests, fits the head, and writes the file."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np

from knowdo.core.errors import InputError
from knowdo.core.items import Task, TaskClass
from knowdo.data.files import Source
from knowdo.data.items.digests import as_data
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
from knowdo.stats.intervals import Floats
from knowdo.train.gate.head import Dataset, cross_validate, fit
from knowdo.train.gate.labels import MAX_SAMPLES, read_labels
from knowdo.train.gate.metrics import gate_metrics

MIN_FAMILIES = 10  # for each class; enough for every fold within a fold to hold it
_MAX_CORRECTION_WEIGHT = 30.0  # the most tasks that one correction counts as

ProgressWrapper = Callable[[Sequence[Task]], Iterable[Task]]
"""Wraps the slow pass over the tasks, to show progress."""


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
    labels = read_labels(source, samples, seed)
    tasks, corrected = labels.tasks, labels.corrected
    all_tasks = [*tasks, *corrected]
    classes = _classes(tasks, "Raise --samples" if samples else "Add rows")
    name = resolve_name(embedder)
    prepare_folder(out)
    encoder = load_embedder(name)
    rows = [features(encoder, t.question, t.tools if labels.with_tools else ()) for t in watch(all_tasks)]
    representative = np.arange(len(all_tasks)) < len(tasks)
    weight = min(max(len(tasks) / max(len(corrected), 1), 1.0), _MAX_CORRECTION_WEIGHT)
    examples = Dataset(
        np.array(rows),
        np.array([classes.index(task.task_class) for task in all_tasks]),
        np.array([task.family for task in all_tasks]),
        feature_sizes(encoder.width),
        np.where(representative, 1.0, weight),
        representative,
    )
    predicted = [dict(zip(classes, row, strict=True)) for row in cross_validate(examples, seed).tolist()]
    head = fit(examples, seed)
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
            source="built-in" if labels.is_built_in else "data",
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
