"""The Ray workers of one run, behind the interface of one model."""

import asyncio
import itertools
import os
import re
from collections.abc import Awaitable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from knowdo.core.errors import InputError, KnowdoError, Stopped, one_line
from knowdo.core.model import Model, ModelOutput, Request
from knowdo.core.types import Json
from knowdo.models.registry import subject
from knowdo.runs.model_pool import LANE, WORKERS, ModelPool, ModelSpec
from knowdo.runs.ray_cluster import last_line

T = TypeVar("T")


@dataclass(frozen=True)
class Role:
    named: ModelSpec
    source: Any
    """The model's name, or the object that was passed for it."""


class Worker:
    """Errors are returned, since Ray would wrap a raised one in a traceback."""

    def __init__(self, folder: str) -> None:
        with suppress(OSError):  # a node without it can still serve models that need no file
            os.chdir(folder)
        self._models: list[tuple[Model, asyncio.Semaphore]] = []

    async def open(self, role: Role) -> Json | KnowdoError:
        try:
            opener = subject(role.source, role.named.settings, role.named.base_url).open
            assert opener
            self._models.append((model := opener(), asyncio.Semaphore(role.named.settings.concurrency)))
        except KnowdoError as error:
            return error
        return model.identity

    async def check(self, number: int, request: Request) -> KnowdoError | None:
        try:
            self._models[number][0].check(request)
        except KnowdoError as error:
            return error
        return None

    async def generate(self, number: int, request: Request) -> ModelOutput | KnowdoError:
        model, room = self._models[number]
        async with room:
            return await _caught(model.generate(request))


async def _caught(work: Awaitable[T]) -> T | KnowdoError:
    try:
        return await work
    except KnowdoError as error:
        return error


_MOST_CORES = 4
_ATTEMPTS = 3
_PATIENCE = 120  # seconds in which a worker must get its place


def _shape(local: bool, wanted: int | None) -> tuple[int, dict[str, float]]:
    """How many workers there are, and what each takes: a GPU, or else a few cores."""
    import ray

    nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    cores, gpus = ([int(node[kind]) for node in nodes if node.get(kind, 0) >= 1] for kind in ("CPU", "GPU"))
    if not cores:
        raise InputError("The Ray cluster has no CPU. Add a node.")
    if local and gpus:
        each, room = 1, sum(gpus)
    else:
        fitting = (n for n in range(min(cores), 0, -1) if sum(own // n for own in cores) >= (wanted or 0))
        each = next(fitting, 1) if wanted else max(1, min(_MOST_CORES, min(cores) // 2))
        room = sum(own // each for own in cores)
    if wanted and wanted > room:
        raise InputError(f"The Ray cluster has room for {room} workers. Lower --set workers={wanted}.")
    return wanted or room, {"num_cpus": each, "num_gpus": int(local and bool(gpus))}


class Pool:
    """A worker that dies is replaced. Meanwhile its calls, those in flight too, go to the others."""

    def __init__(self, first: ModelSpec, wanted: int | None) -> None:
        import ray

        self._ray, self._turns = ray, itertools.count()
        self.size, needs = _shape(first.model.startswith("hf:"), wanted)
        kind: Any = ray.remote(Worker)
        self._kind = kind.options(**needs, scheduling_strategy="SPREAD", max_concurrency=10_000)
        self._roles: list[tuple[Role, Json]] = []
        self._made: list[Any] = []
        self._live = [self._spawn() for _ in range(self.size)]
        self._mending: set[asyncio.Task[None]] = set()
        placed = [worker.__ray_ready__.remote() for worker in self._live]
        if ray.wait(placed, num_returns=self.size, timeout=_PATIENCE)[1]:
            self.close()
            raise Stopped(f"Ray found no room for {self.size} workers. Wait, or lower --set workers=N.")

    def _spawn(self) -> Any:
        self._made.append(self._kind.remote(str(Path.cwd())))
        return self._made[-1]

    def open(self, role: Role) -> tuple[int, Json]:
        """The model's number in the workers, and its identity."""
        try:
            first, *others = self._got([worker.open.remote(role) for worker in self._live])
        except TypeError as error:
            raise InputError(
                f"Cannot send {role.named.model} to the workers ({one_line(error, 80)}). "
                "Name it as py:FILE.py:FUNCTION."
            ) from None
        if any(other != first for other in others):
            raise InputError(
                f"The workers' copies of {role.named.model} differ. Give every node the same files and, "
                "for a local model, the same --set dtype."
            )
        self._roles.append((role, first))
        return len(self._roles) - 1, first

    def check(self, number: int, request: Request) -> None:
        self._got([self._live[0].check.remote(number, request)])

    def _got(self, results: list[Any]) -> list[Any]:
        try:
            found: list[Any] = self._ray.get(results)
        except self._ray.exceptions.RayError as error:
            raise Stopped(f"A Ray worker could not start: {last_line(error)}") from None
        if failure := next((one for one in found if isinstance(one, KnowdoError)), None):
            raise type(failure)(f"On a Ray worker: {failure}")
        return found

    async def generate(self, number: int, request: Request) -> ModelOutput:
        lane, errors = LANE.get(next(self._turns)), self._ray.exceptions
        for _ in range(_ATTEMPTS):
            while not self._live and self._mending:
                await asyncio.wait(self._mending, return_when=asyncio.FIRST_COMPLETED)
            if not self._live:
                break
            worker = self._live[lane % len(self._live)]
            try:
                reply: ModelOutput | KnowdoError = await worker.generate.remote(number, request)
            except errors.RayTaskError as error:
                raise Stopped(f"A Ray worker failed: {last_line(error)}") from None
            except errors.RayError:
                self._lost(worker)
                continue
            if isinstance(reply, KnowdoError):
                raise reply
            return reply
        raise Stopped("Ray's workers keep dying, or are gone. Their logs may say why.")

    def _lost(self, worker: Any) -> None:
        if any(one is worker for one in self._live):
            self._live = [one for one in self._live if one is not worker]
            self._ray.kill(worker)
            self._mending.add(task := asyncio.create_task(self._mend()))
            task.add_done_callback(self._mending.discard)

    async def _mend(self) -> None:
        with suppress(TimeoutError, self._ray.exceptions.RayError):
            worker = self._spawn()
            async with asyncio.timeout(_PATIENCE):
                await worker.__ray_ready__.remote()
            if all([await worker.open.remote(role) == identity for role, identity in self._roles]):
                self._live.append(worker)

    def close(self) -> None:
        for task in self._mending:
            task.cancel()
        while self._made:
            self._ray.kill(self._made.pop())


@dataclass(frozen=True)
class _Spread:
    pool: Pool
    number: int
    identity: Json

    def check(self, request: Request) -> None:
        self.pool.check(self.number, request)

    async def generate(self, request: Request) -> ModelOutput:
        return await self.pool.generate(self.number, request)

    async def close(self) -> None:
        """The cast closes the pool."""


class ClusterCast(ModelPool):
    """Its models are opened in the workers of a cluster, to which the caller is `connected`."""

    def __init__(self, functions: Mapping[str, Any], workers: int | None) -> None:
        super().__init__(functions)
        self._workers = workers
        self._pool: Pool | None = None

    @property
    def copies(self) -> int:
        return self._pool.size if self._pool else 1

    def opened(self, role: str, named: ModelSpec) -> Model:
        self._pool = self._pool or Pool(named, self._workers)
        number, identity = self._pool.open(Role(named, source := self.source(role, named)))
        if callable(source):  # its copy in a worker has no source file to be known by
            identity = super().opened(role, named).identity
        return _Spread(self._pool, number, identity)

    async def close(self) -> None:
        await super().close()
        if self._pool:
            self._pool.close()
            self._pool = None


def cast_for(address: str | None, settings: Mapping[str, Any], functions: Mapping[str, Any]) -> ModelPool:
    workers = settings.get(WORKERS)
    if workers is not None and not (address and re.fullmatch("[1-9][0-9]{0,3}", str(workers))):
        raise InputError("The setting 'workers' takes a whole number above 0, and needs --ray.")
    return ClusterCast(functions, workers and int(workers)) if address else ModelPool(functions)
