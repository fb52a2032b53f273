"""Training a gate on the generated tasks or on a user's labels, and on corrections from guards."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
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
from knowdo.stats.intervals import Floats
from knowdo.train import head
from knowdo.train.corrections import corrections, trail_at
from knowdo.train.scores import figures
from knowdo.worlds.tasks import generator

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
    name = located(embedder)
    make_room(out)
    encoder = load_embedder(name)
    rows = [
        gate_features.features(encoder, t.question, t.tools if labels.with_tools else ())
        for t in watch(every)
    ]
    typical = np.arange(len(every)) < len(tasks)
    weight = min(max(len(tasks) / max(len(corrected), 1), 1.0), MOST_WEIGHT)
    examples = head.Examples(
        np.array(rows),
        np.array([classes.index(task.task_class) for task in every]),
        np.array([task.family for task in every]),
        gate_features.blocks(encoder.width),
        np.where(typical, 1.0, weight),
        typical,
    )
    unseen = [dict(zip(classes, row, strict=True)) for row in head.held_out(examples, seed).tolist()]
    fitted = head.fit(examples, seed)
    counts = Counter(task.task_class for task in tasks)
    held_out, notes = figures(tasks, unseen[: len(tasks)]), labels.notes
    if corrected:
        held_out["corrections_accuracy"] = figures(labels.corrected, unseen[len(tasks) :])["accuracy"]
        needs = 1 - fitted.chances(examples.features[~typical])[:, classes.index("internal")]
        notes += tuple(_learnt(corrected, needs, weight))
    gate = Gate(
        embedder=EmbedderId(name=name, width=encoder.width, check=encoder.check),
        features=gate_features.VERSION,
        classes=classes,
        weights=fitted.weights.round(6).tolist(),
        biases=fitted.biases.round(6).tolist(),
        calibration=Calibration(scale=round(fitted.scale, 6), offsets=fitted.offsets.round(6).tolist()),
        trained_on=Training(
            source="data" if source else "built-in",
            digest=packed(every, ()).digest,
            seed=seed,
            rows={label: counts[label] for label in classes},
            families=len({task.family for task in tasks}),
            penalty=fitted.penalty,
            notes=notes,
            seen=" ".join(sorted(set(map(mark, labels.families)))),
        ),
        held_out=held_out,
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
