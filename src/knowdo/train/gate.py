"""Training a gate on the generated tasks or on a user's labels."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from knowdo.core.errors import InputError
from knowdo.core.items import Task, TaskClass
from knowdo.files.items.order import family_of, packed
from knowdo.files.items.tasks import FILLED_IN, read_tasks
from knowdo.files.source import Source
from knowdo.models import gate_features
from knowdo.models.embedder import DEFAULT_EMBEDDER, load_embedder, located
from knowdo.models.gate import CLASSES, Calibration, EmbedderId, Gate, Training, make_room, mark, write_gate
from knowdo.train import head
from knowdo.train.scores import figures
from knowdo.worlds.tasks import generator

BUILT_IN_SAMPLES = 1944  # nine minimal sets from each training family
MAX_SAMPLES = 20_000
MIN_FAMILIES = 10  # for each class; enough for every fold within a fold to hold it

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
    labels = _own(source, samples, seed) if source else _built_in(samples or BUILT_IN_SAMPLES, seed)
    tasks = labels.tasks
    classes = _classes(tasks, "Raise --samples" if samples else "Add rows")
    name = located(embedder)
    make_room(out)
    encoder = load_embedder(name)
    rows = [
        gate_features.features(encoder, t.question, t.tools if labels.with_tools else ())
        for t in watch(tasks)
    ]
    examples = head.Examples(
        np.array(rows),
        np.array([classes.index(task.task_class) for task in tasks]),
        np.array([task.family for task in tasks]),
        gate_features.blocks(encoder.width),
    )
    unseen = [dict(zip(classes, row, strict=True)) for row in head.held_out(examples, seed).tolist()]
    fitted = head.fit(examples, seed)
    counts = Counter(task.task_class for task in tasks)
    gate = Gate(
        embedder=EmbedderId(name=name, width=encoder.width, check=encoder.check),
        features=gate_features.VERSION,
        classes=classes,
        weights=fitted.weights.round(6).tolist(),
        biases=fitted.biases.round(6).tolist(),
        calibration=Calibration(scale=round(fitted.scale, 6), offsets=fitted.offsets.round(6).tolist()),
        trained_on=Training(
            source="data" if source else "built-in",
            digest=packed(list(tasks), ()).digest,
            seed=seed,
            rows={label: counts[label] for label in classes},
            families=len({task.family for task in tasks}),
            penalty=fitted.penalty,
            notes=labels.notes,
            seen=" ".join(sorted(set(map(mark, labels.families)))),
        ),
        held_out=figures(tasks, unseen),
    )
    write_gate(gate, out)
    return gate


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
