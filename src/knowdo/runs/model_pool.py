"""The models of one command. Each is made and opened once, however many runs and roles use it."""

from collections.abc import Awaitable, Mapping
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, TypeVar

from knowdo.core.model import Model
from knowdo.models.python.function import Function
from knowdo.models.registry import Subject, model_name, subject
from knowdo.models.settings import ModelSettings

T = TypeVar("T")
AGENT, JUDGE = "model", "judge"
"""Roles. A remedy's second model has the remedy's name for its role."""
WORKERS = "workers"
"""The one setting of --ray."""
LANE = ContextVar[int]("lane")
"""Which of the units in play a call belongs to. A lane keeps to one copy of a model, and its cache."""


@dataclass(frozen=True)
class ModelSpec:
    model: str
    settings: ModelSettings
    base_url: str | None = field(repr=False)
    free: bool = False
    """A stand-in of our own, whose calls count against no budget."""


class ModelPool:
    def __init__(self, functions: Mapping[str, Function] | None = None) -> None:
        """`functions` are those that were passed as objects, by role."""
        self._functions = {(role, model_name(f)): f for role, f in (functions or {}).items()}
        self._subjects: dict[Any, Subject] = {}
        self._models: dict[Any, Model] = {}

    @property
    def copies(self) -> int:
        """Of each open model, every one of which takes its own `concurrency`."""
        return 1

    def source(self, role: str, named: ModelSpec) -> str | Function:
        return self._functions.get((role, named.model), named.model)

    def subject(self, role: str, named: ModelSpec) -> Subject:
        if (key := self._key(role, named)) not in self._subjects:
            self._subjects[key] = subject(self.source(role, named), named.settings, named.base_url)
        return self._subjects[key]

    def model(self, role: str, named: ModelSpec) -> Model | None:
        """None for a classical policy."""
        if (key := self._key(role, named)) not in self._models and self.subject(role, named).open:
            self._models[key] = self.opened(role, named)
        return self._models.get(key)

    def opened(self, role: str, named: ModelSpec) -> Model:
        opener = self.subject(role, named).open
        assert opener
        return opener()

    async def closing(self, work: Awaitable[T]) -> T:
        """Await the command's work, and then close the models."""
        try:
            return await work
        finally:
            await self.close()

    async def close(self) -> None:
        while self._models:
            await self._models.popitem()[1].close()

    def _key(self, role: str, named: ModelSpec) -> Any:
        function = self._functions.get((role, named.model))
        return named.model, named.settings.model_dump_json(), named.base_url, id(function)
