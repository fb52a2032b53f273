"""The models of one command. Each is opened once, however many runs and roles use it."""

from collections.abc import Awaitable, Mapping
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, TypeVar

from knowdo.core.model import Model
from knowdo.models.python.function import Function
from knowdo.models.registry import Subject, make_subject, model_name
from knowdo.models.settings import ModelSettings

T = TypeVar("T")
AGENT, JUDGE = "model", "judge"
"""The roles that a model can have. The role of a remedy's second model is the remedy's name."""
WORKERS = "workers"
"""The setting that gives the number of Ray workers."""
WORKER_INDEX = ContextVar[int]("worker_index")
"""Which of the runner's concurrent workers makes a call. Each keeps to one copy of a model, and its cache."""


@dataclass(frozen=True)
class ModelSpec:
    """A model's name, settings and server."""

    model: str
    settings: ModelSettings
    base_url: str | None = field(repr=False)
    free: bool = False
    """It is one of knowdo's own controls, whose calls count against no budget."""


class ModelPool:
    """Opens each model on first use, in this process, and keeps it open until the command ends."""

    def __init__(self, functions: Mapping[str, Function] | None = None) -> None:
        """`functions` are the models that were passed as objects rather than by name, by role."""
        self._functions = {(role, model_name(f)): f for role, f in (functions or {}).items()}
        self._subjects: dict[Any, Subject] = {}
        self._models: dict[Any, Model] = {}

    @property
    def copies(self) -> int:
        """How many copies of each model are open. Each copy takes `concurrency` calls at once."""
        return 1

    def add_function(self, role: str, function: Function) -> None:
        """Let the function's name stand for this very object in that role."""
        self._functions[role, model_name(function)] = function

    def source(self, role: str, spec: ModelSpec) -> str | Function:
        """The object that was passed for this model, or else its name."""
        return self._functions.get((role, spec.model), spec.model)

    def subject(self, role: str, spec: ModelSpec) -> Subject:
        """What is known of the model without opening it, such as its capabilities."""
        if (key := self._key(role, spec)) not in self._subjects:
            self._subjects[key] = make_subject(self.source(role, spec), spec.settings, spec.base_url)
        return self._subjects[key]

    def model(self, role: str, spec: ModelSpec) -> Model | None:
        """The open model, or None for a classical policy."""
        if (key := self._key(role, spec)) not in self._models and self.subject(role, spec).open:
            self._models[key] = self._open(role, spec)
        return self._models.get(key)

    def _open(self, role: str, spec: ModelSpec) -> Model:
        opener = self.subject(role, spec).open
        assert opener
        return opener()

    async def closing(self, work: Awaitable[T]) -> T:
        """Await the command's work, and then close the models."""
        try:
            return await work
        finally:
            await self.close()

    async def close(self) -> None:
        """Close every open model."""
        while self._models:
            await self._models.popitem()[1].close()

    def _key(self, role: str, spec: ModelSpec) -> Any:
        function = self._functions.get((role, spec.model))
        return spec.model, spec.settings.model_dump_json(), spec.base_url, id(function)
