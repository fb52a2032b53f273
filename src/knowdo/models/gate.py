"""A trained classifier of whether a request needs a tool, its features, and its file.

What a gate sees of a request. Raise `VERSION` with any change, and keep the old features working.
"""

import hashlib
import json
import os
from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Annotated, Any, Final, Literal, Self, get_args

import numpy as np
from pydantic import Field, model_validator
from scipy.special import softmax

from knowdo.core.conversation import ToolSpec
from knowdo.core.errors import InputError
from knowdo.core.items import TaskClass
from knowdo.core.results import Estimate
from knowdo.core.settings import Settings, validated
from knowdo.core.types import Json
from knowdo.data.files import expanded, read_text
from knowdo.models.embedder import Embedder, load_embedder, unit
from knowdo.stats.intervals import Floats

VERSION: Final = 1

_END = 4000  # characters kept at each end of a text, more than its tokens will cover


def blocks(width: int) -> tuple[int, int, int]:
    """The sizes of the parts of `features`."""
    return width, width, 1


def features(embedder: Embedder, question: str, tools: Sequence[ToolSpec]) -> Floats:
    """The request's meaning, its loose ends, and its best cosine to a tool, or 0 if there is none."""
    meaning, loose = _read(embedder, _clipped(question))
    fits = (float(meaning @ _read(embedder, _clipped(_described(tool)))[0]) for tool in tools)
    return np.concatenate([meaning, loose, [max(fits, default=0.0)]])


@lru_cache(maxsize=1024)
def _read(embedder: Embedder, text: str) -> tuple[Floats, Floats]:
    states, own = embedder.states(text)
    return unit(states.mean(axis=0)), _loose_ends(states[own])


def _loose_ends(states: Floats) -> Floats:
    """The mean token, each weighted by how far it is from the most similar other token in the message.

    What is both asked about and stated comes twice and fades; what is only asked about stands out.
    """
    if not len(states):
        return np.zeros(states.shape[1])
    directions = unit(states)
    cosines = directions @ directions.T
    np.fill_diagonal(cosines, 0)
    loose: Floats = (1 - cosines.max(axis=1)) ** 2 @ states / len(states)
    return loose


def _described(tool: ToolSpec) -> str:
    function = tool["function"] if isinstance(tool.get("function"), dict) else tool
    return f"{str(function.get('name') or '').replace('_', ' ')}: {function.get('description') or ''}"


def _clipped(text: str) -> str:
    return text if len(text) <= 2 * _END else f"{text[:_END]} {text[-_END:]}"


FORMAT = 1
FILE = "gate.json"
CLASSES: tuple[TaskClass, ...] = get_args(TaskClass)

_MAX_BYTES = 4_000_000
_AGAIN = "Train one with knowdo train gate --out DIR."

Number = Annotated[float, Field(ge=-1e12, le=1e12)]


class EmbedderId(Settings):
    name: str = Field(min_length=1)
    width: int = Field(ge=1)
    check: tuple[Number, ...] = Field(min_length=1)


class Calibration(Settings):
    """The head's scores are multiplied by `scale`, and `offsets` are added."""

    scale: Number = Field(ge=0)
    offsets: tuple[Number, ...]


class Training(Settings):
    source: Literal["built-in", "data"]
    digest: str
    seed: int
    rows: dict[TaskClass, int]
    families: int
    penalty: float
    notes: tuple[str, ...] = ()
    seen: str = ""
    """The marks of its families and questions, between spaces."""


def mark(family: str) -> str:
    return hashlib.sha256(family.encode(errors="replace")).hexdigest()[:10]


class Gate(Settings):
    embedder: EmbedderId
    features: Literal[1]
    classes: tuple[TaskClass, ...] = Field(min_length=2)
    weights: tuple[tuple[Number, ...], ...]
    """A row for each class."""
    biases: tuple[Number, ...]
    calibration: Calibration
    trained_on: Training
    held_out: dict[str, Estimate]

    @model_validator(mode="after")
    def _fits_together(self) -> Self:
        counts = {len(set(self.classes)), len(self.weights), len(self.biases), len(self.calibration.offsets)}
        if counts != {len(self.classes)}:
            raise ValueError("each class must stand once, with its weights, bias and offset")
        if set(map(len, self.weights)) != {sum(blocks(self.embedder.width))}:
            raise ValueError("the weights do not fit the embedder's width")
        return self

    @property
    def digest(self) -> str:
        """Of what decides predictions. The embedder counts by its check, since its name may be a path."""
        deciding = self.model_dump(exclude={"trained_on": True, "held_out": True, "embedder": {"name"}})
        return hashlib.sha256(json.dumps(deciding, sort_keys=True).encode()).hexdigest()

    @property
    def reads_tools(self) -> bool:
        return any(row[-1] for row in self.weights)

    def has_seen(self, family: str) -> bool:
        return mark(family) in self.trained_on.seen

    def classify(self, question: str, tools: Sequence[ToolSpec]) -> dict[TaskClass, float]:
        """The chance of each class. The first call in a process loads the embedder."""
        embedder = load_embedder(self.embedder.name)
        if not embedder.matches(self.embedder.width, self.embedder.check):
            raise InputError(
                f"The embedder {self.embedder.name} is not the one that the gate was trained with. "
                "Restore it, or train the gate again."
            )
        seen = features(embedder, question, tools if self.reads_tools else ())
        scores = np.array(self.weights) @ seen + self.biases
        chances = softmax(self.calibration.scale * scores + self.calibration.offsets).tolist()
        return dict.fromkeys(CLASSES, 0.0) | dict(zip(self.classes, chances, strict=True))


def read_gate(path: Path) -> Gate:
    """From a gate's folder or its file."""
    file = expanded(path)
    if os.path.isdir(file):  # noqa: PTH112  (Path.is_dir raises on a name that is too long)
        file /= FILE
    if not os.path.isfile(file):  # noqa: PTH113
        raise InputError(f"There is no gate at {file}. {_AGAIN}")
    document = _document(file)
    for key, known in (("format", FORMAT), ("features", VERSION)):
        if type(version := document.get(key)) is not int or version < 1:
            raise InputError(f"{file} is not a gate: it gives no {key} number. {_AGAIN}")
        if version > known:
            raise InputError(f"{file} has {key} {version}, and this knowdo reads up to {known}. Upgrade it.")
    fields = {key: value for key, value in document.items() if key not in ("format", "digest")}
    try:
        gate = validated(Gate, fields, f"{file} is damaged")
    except InputError as error:
        raise InputError(f"{error} {_AGAIN}") from None
    if document.get("digest") != gate.digest:
        raise InputError(f"{file} is damaged: its numbers do not match its digest. {_AGAIN}")
    return gate


def _document(file: Path) -> Json:
    try:
        document: Any = json.loads(read_text(file, _MAX_BYTES))
    except (ValueError, RecursionError):
        raise InputError(f"{file} is not a gate, or is cut short: it is not whole JSON. {_AGAIN}") from None
    return document if isinstance(document, dict) else {}


def make_room(folder: Path) -> None:
    """Make the folder, and refuse one in which a gate cannot be written or would replace something else."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(
            f"Cannot make the folder {folder}: {error.strerror}. Choose another --out."
        ) from None
    if not os.access(folder, os.W_OK):
        raise InputError(f"Cannot write in {folder}. Choose another --out.")
    if os.path.lexists(file := folder / FILE):
        try:
            if file.is_dir():
                raise InputError
            read_gate(file)
        except InputError:
            raise InputError(
                f"{file} is not a gate that this knowdo can read. Remove it, or choose another --out."
            ) from None


def write_gate(gate: Gate, folder: Path) -> Path:
    """A reader sees the old gate or the new one, never a part."""
    make_room(folder)
    document = {"format": FORMAT, "digest": gate.digest, **gate.model_dump(mode="json")}
    lines = (f"  {json.dumps(key)}: {json.dumps(value)}" for key, value in document.items())
    file, draft = folder / FILE, folder / f".{FILE}.{os.getpid()}"
    try:
        draft.write_text("{\n" + ",\n".join(lines) + "\n}\n", encoding="utf-8")
        draft.replace(file)
    except OSError as error:
        raise InputError(f"Cannot write {file}: {error.strerror}. Choose another --out.") from None
    finally:
        with suppress(OSError):
            draft.unlink()
    return file
