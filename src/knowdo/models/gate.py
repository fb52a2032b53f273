"""The tool gate: a trained classifier of whether a request needs a tool.

The gate is a linear head on features from a sentence encoder. `knowdo.train.gate` fits it, and this module
applies it and reads and writes `gate.json`. The field names of the models below are that file's keys.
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
from pydantic import Field, field_serializer, model_validator
from scipy.special import softmax

from knowdo.core.conversation import ToolSpec
from knowdo.core.errors import InputError
from knowdo.core.items import TaskClass
from knowdo.core.results import Estimate
from knowdo.core.settings import Settings, validated
from knowdo.core.types import Json
from knowdo.data.files import expand_user, read_text
from knowdo.models.embedder import Embedder, load_embedder, normalize
from knowdo.stats.intervals import Floats

FEATURES_VERSION: Final = 1
"""The version of `features`. Raise it with any change, and keep the old features working."""

_KEPT_CHARACTERS = 4000  # at each end of a text; more than the encoder's tokens will cover

FORMAT = 1
FILE = "gate.json"
CLASSES: tuple[TaskClass, ...] = get_args(TaskClass)

_MAX_BYTES = 4_000_000
_TRAIN_ADVICE = "Train one with knowdo train gate --out DIR."

Number = Annotated[float, Field(ge=-1e12, le=1e12)]


class EmbedderId(Settings):
    """Identifies the encoder that a gate was trained with."""

    name: str = Field(min_length=1)
    width: int = Field(ge=1)
    check: tuple[Number, ...] = Field(min_length=1)


class Calibration(Settings):
    """The head's scores are multiplied by `scale`, and `offsets` are added."""

    scale: Number = Field(ge=0)
    offsets: tuple[Number, ...]


class TrainingData(Settings):
    """What a gate was trained on."""

    source: Literal["built-in", "data"]
    digest: str
    seed: int
    rows: dict[TaskClass, int]
    families: int
    penalty: float
    notes: tuple[str, ...] = ()
    seen: str = ""
    """The hashes of the families and questions that it was trained on, separated by spaces."""


def family_hash(family: str) -> str:
    """Return the short hash under which a gate records that it was trained on a family."""
    return hashlib.sha256(family.encode(errors="replace")).hexdigest()[:10]


class Gate(Settings):
    """A trained gate, as it is stored in `gate.json`."""

    embedder: EmbedderId
    features: Literal[1]
    classes: tuple[TaskClass, ...] = Field(min_length=2)
    weights: tuple[tuple[Number, ...], ...]
    """A row for each class."""
    biases: tuple[Number, ...]
    calibration: Calibration
    trained_on: TrainingData
    held_out: dict[str, Estimate]

    @field_serializer("held_out")
    def _stored_estimates(self, metrics: dict[str, Estimate]) -> Json:
        return {
            name: {"value": e.value, "low": e.low, "high": e.high, "n": e.n} for name, e in metrics.items()
        }

    @model_validator(mode="after")
    def _check_shapes(self) -> Self:
        counts = {len(set(self.classes)), len(self.weights), len(self.biases), len(self.calibration.offsets)}
        if counts != {len(self.classes)}:
            raise ValueError("each class must stand once, with its weights, bias and offset")
        if set(map(len, self.weights)) != {sum(feature_sizes(self.embedder.width))}:
            raise ValueError("the weights do not fit the embedder's width")
        return self

    @property
    def digest(self) -> str:
        """A hash of all that decides predictions. It leaves out the encoder's name, which may be a path."""
        deciding = self.model_dump(exclude={"trained_on": True, "held_out": True, "embedder": {"name"}})
        return hashlib.sha256(json.dumps(deciding, sort_keys=True).encode()).hexdigest()

    @property
    def reads_tools(self) -> bool:
        """Whether the tools on offer affect the prediction."""
        return any(row[-1] for row in self.weights)

    def has_seen(self, family: str) -> bool:
        """Whether the gate was trained on this family of tasks."""
        return family_hash(family) in self.trained_on.seen

    def classify(self, question: str, tools: Sequence[ToolSpec]) -> dict[TaskClass, float]:
        """Return the probability of each class. The first call in a process loads the encoder."""
        embedder = load_embedder(self.embedder.name)
        if not embedder.matches(self.embedder.width, self.embedder.check):
            raise InputError(
                f"The embedder {self.embedder.name} is not the one that the gate was trained with. "
                "Restore it, or train the gate again."
            )
        vector = features(embedder, question, tools if self.reads_tools else ())
        scores = np.array(self.weights) @ vector + self.biases
        probabilities = softmax(self.calibration.scale * scores + self.calibration.offsets).tolist()
        return dict.fromkeys(CLASSES, 0.0) | dict(zip(self.classes, probabilities, strict=True))


def feature_sizes(width: int) -> tuple[int, int, int]:
    """Return the sizes of the three parts of a feature vector, for an encoder of this width."""
    return width, width, 1


def features(embedder: Embedder, question: str, tools: Sequence[ToolSpec]) -> Floats:
    """Return the feature vector of a request.

    It has three parts: the question's embedding, the embedding of its unmatched tokens, and its highest
    cosine similarity to a tool's description, which is 0 if there are no tools.
    """
    embedding, unmatched = _embed(embedder, _truncate(question))
    similarities = (float(embedding @ _embed(embedder, _truncate(_tool_text(tool)))[0]) for tool in tools)
    return np.concatenate([embedding, unmatched, [max(similarities, default=0.0)]])


@lru_cache(maxsize=1024)
def _embed(embedder: Embedder, text: str) -> tuple[Floats, Floats]:
    states, is_text = embedder.states(text)
    return normalize(states.mean(axis=0)), _unmatched_tokens(states[is_text])


def _unmatched_tokens(states: Floats) -> Floats:
    """The mean of the token vectors, each weighted by its distance from the most similar other token.

    Something that is both stated and asked about occurs twice, and gets little weight. Something that is only
    asked about stands out.
    """
    if not len(states):
        return np.zeros(states.shape[1])
    directions = normalize(states)
    cosines = directions @ directions.T
    np.fill_diagonal(cosines, 0)
    mean: Floats = (1 - cosines.max(axis=1)) ** 2 @ states / len(states)
    return mean


def _tool_text(tool: ToolSpec) -> str:
    function = tool["function"] if isinstance(tool.get("function"), dict) else tool
    return f"{str(function.get('name') or '').replace('_', ' ')}: {function.get('description') or ''}"


def _truncate(text: str) -> str:
    return (
        text if len(text) <= 2 * _KEPT_CHARACTERS else f"{text[:_KEPT_CHARACTERS]} {text[-_KEPT_CHARACTERS:]}"
    )


def read_gate(path: Path) -> Gate:
    """Read and check a gate, given its folder or its file."""
    file = expand_user(path)
    if os.path.isdir(file):  # noqa: PTH112  (Path.is_dir raises on a name that is too long)
        file /= FILE
    if not os.path.isfile(file):  # noqa: PTH113
        raise InputError(f"There is no gate at {file}. {_TRAIN_ADVICE}")
    document = _read_json(file)
    for key, known in (("format", FORMAT), ("features", FEATURES_VERSION)):
        if type(version := document.get(key)) is not int or version < 1:
            raise InputError(f"{file} is not a gate: it gives no {key} number. {_TRAIN_ADVICE}")
        if version > known:
            raise InputError(f"{file} has {key} {version}, and this knowdo reads up to {known}. Upgrade it.")
    fields = {key: value for key, value in document.items() if key not in ("format", "digest")}
    try:
        gate = validated(Gate, fields, f"{file} is damaged")
    except InputError as error:
        raise InputError(f"{error} {_TRAIN_ADVICE}") from None
    if document.get("digest") != gate.digest:
        raise InputError(f"{file} is damaged: its numbers do not match its digest. {_TRAIN_ADVICE}")
    return gate


def _read_json(file: Path) -> Json:
    try:
        document: Any = json.loads(read_text(file, _MAX_BYTES))
    except (ValueError, RecursionError):
        raise InputError(
            f"{file} is not a gate, or is cut short: it is not whole JSON. {_TRAIN_ADVICE}"
        ) from None
    return document if isinstance(document, dict) else {}


def prepare_folder(folder: Path) -> None:
    """Create the folder. Raise InputError if a gate cannot be written there or would replace another file."""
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
    """Write the gate atomically, and return the path of its file."""
    prepare_folder(folder)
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
