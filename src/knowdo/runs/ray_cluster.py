"""`--ray`: joining or starting a Ray cluster, and spreading tasks or a model's calls over its workers."""

import asyncio
import itertools
import logging
import os
import re
import secrets
import site
import socket
import tempfile
from collections import deque
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import urlsplit

from knowdo.core.errors import InputError, KnowdoError, Stopped, one_line
from knowdo.core.extras import require
from knowdo.core.model import Model, ModelOutput, Request
from knowdo.core.types import Json
from knowdo.models.registry import make_subject
from knowdo.runs.model_pool import WORKER_INDEX, WORKERS, ModelPool, ModelSpec

T = TypeVar("T")
R = TypeVar("R")
_MAX_CORES = 4
_ATTEMPTS = 3
_START_TIMEOUT = 120  # seconds that Ray has to place a worker
_QUIET: dict[str, Any] = {"logging_level": logging.ERROR, "log_to_driver": False}
_LOCAL_ENV = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_AUTH_TOKEN": secrets.token_hex(32)}
"""A node that knowdo starts listens only on loopback, and writes no token to the user's home."""


@contextmanager
def connected(address: str | None) -> Iterator[None]:
    """Be connected to the cluster at `address`, if there is one. An existing connection is left open."""
    if address is None:
        yield
        return
    require("ray", "--ray")
    with ExitStack() as stack:
        stack.enter_context(_environment({"RAY_USAGE_STATS_ENABLED": "0"}))
        if address == "local":
            stack.enter_context(
                _environment({name: os.environ.get(name, one) for name, one in _LOCAL_ENV.items()})
            )
        import ray

        if not ray.is_initialized():
            home = stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True))
            stack.callback(ray.shutdown)
            try:
                _start(Path(home)) if address == "local" else ray.init(_reachable(address), **_QUIET)
            except (OSError, RuntimeError, ValueError, ImportError) as error:
                raise InputError(f"Cannot use Ray at {one_line(address, 80)}: {one_line(error)}") from None
        yield


def _start(home: Path) -> None:
    """Start a head node on this machine.

    Even with statistics off, a head node asks the cloud providers' metadata servers where it is running.
    It does not if its home folder holds a cluster configuration, so it is given such a folder.
    """
    import ray

    (home / "ray_bootstrap_config.yaml").write_text("{}")
    runtime_env = {"env_vars": {"HOME": str(Path.home())}}
    with _environment({"HOME": str(home), "PYTHONUSERBASE": site.getuserbase()}):
        ray.init(
            "local", include_dashboard=False, object_store_memory=2**28, runtime_env=runtime_env, **_QUIET
        )


def _reachable(address: str) -> str:
    """The address, once it is known to accept connections. Ray itself would keep trying for minutes."""
    if address != "auto":
        parts = urlsplit(address if "://" in address else f"//{address}")
        if not parts.hostname or not parts.port:
            raise ValueError("write local, auto or HOST:PORT.")
        socket.create_connection((parts.hostname, parts.port), timeout=10).close()
    return address


@contextmanager
def _environment(values: Mapping[str, str]) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in values}
    os.environ.update(values)
    try:
        yield
    finally:
        for name, value in before.items():
            os.environ.pop(name) if value is None else os.environ.update({name: value})


def ordered_map(function: Callable[[T], R], items: Iterable[T]) -> Iterator[tuple[T, R]]:
    """Yield each item with its result, in order, while keeping two tasks in flight for each core.

    Ray runs a task again if its worker dies.
    """
    import ray

    task = ray.remote(function).options(scheduling_strategy="SPREAD")
    max_pending = 2 * ray.cluster_resources().get("CPU", 0)
    if not max_pending:
        raise InputError("The Ray cluster has no CPU. Add a node.")
    pending: deque[tuple[T, Any]] = deque()
    try:
        for item in items:
            pending.append((item, task.remote(item)))
            if len(pending) > max_pending:
                yield pending[0][0], ray.get(pending.popleft()[1])
        yield from ((item, ray.get(result)) for item, result in pending)
    except ray.exceptions.RayError as error:
        raise Stopped(f"The Ray cluster failed: {_last_line(error)}") from None


def _last_line(error: Exception) -> str:
    """The last line of an error, which is the cause in Ray's long tracebacks."""
    return one_line(str(error).strip().rpartition("\n")[2], 200)


class RayModelPool(ModelPool):
    """A pool whose models are opened in Ray workers. The caller must be connected to the cluster."""

    def __init__(self, functions: Mapping[str, Any], workers: int | None) -> None:
        super().__init__(functions)
        self._size = workers
        self._group: _WorkerGroup | None = None

    @property
    def copies(self) -> int:
        """One for each worker."""
        return self._group.size if self._group else 1

    def _open(self, role: str, spec: ModelSpec) -> Model:
        self._group = self._group or _WorkerGroup(spec, self._size)
        number, identity = self._group.open(_ModelSource(spec, source := self.source(role, spec)))
        if callable(source):  # a worker's copy has no source file to identify it by
            identity = super()._open(role, spec).identity
        return _RemoteModel(self._group, number, identity)

    async def close(self) -> None:
        """Close the models and stop the workers."""
        await super().close()
        if self._group:
            self._group.close()
            self._group = None


def make_pool(address: str | None, settings: Mapping[str, Any], functions: Mapping[str, Any]) -> ModelPool:
    """The model pool for a command: in Ray workers if there is an `address`, or else in this process."""
    workers = settings.get(WORKERS)
    if workers is not None and not (address and re.fullmatch("[1-9][0-9]{0,3}", str(workers))):
        raise InputError("The setting 'workers' takes a whole number above 0, and needs --ray.")
    return RayModelPool(functions, workers and int(workers)) if address else ModelPool(functions)


@dataclass(frozen=True)
class _ModelSource:
    spec: ModelSpec
    source: Any
    """The model's name, or the object that was passed for it."""


class _Worker:
    """A Ray actor that holds models. It returns errors, since Ray would wrap a raised one in a traceback."""

    def __init__(self, folder: str) -> None:
        with suppress(OSError):  # a node without this folder can still serve models that need no file
            os.chdir(folder)
        self._models: list[tuple[Model, asyncio.Semaphore]] = []

    async def open(self, to_open: _ModelSource) -> Json | KnowdoError:
        try:
            opener = make_subject(to_open.source, to_open.spec.settings, to_open.spec.base_url).open
            assert opener
            self._models.append((model := opener(), asyncio.Semaphore(to_open.spec.settings.concurrency)))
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
        model, slots = self._models[number]
        async with slots:
            return await _returning_errors(model.generate(request))


async def _returning_errors(work: Awaitable[T]) -> T | KnowdoError:
    try:
        return await work
    except KnowdoError as error:
        return error


def _worker_resources(local: bool, wanted: int | None) -> tuple[int, dict[str, float]]:
    """The number of workers, and what each takes: a GPU for a local model, or else a few cores."""
    import ray

    nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    cores, gpus = ([int(node[kind]) for node in nodes if node.get(kind, 0) >= 1] for kind in ("CPU", "GPU"))
    if not cores:
        raise InputError("The Ray cluster has no CPU. Add a node.")
    if local and gpus:
        cores_each, capacity = 1, sum(gpus)
    else:
        fitting = (n for n in range(min(cores), 0, -1) if sum(own // n for own in cores) >= (wanted or 0))
        cores_each = next(fitting, 1) if wanted else max(1, min(_MAX_CORES, min(cores) // 2))
        capacity = sum(own // cores_each for own in cores)
    if wanted and wanted > capacity:
        raise InputError(f"The Ray cluster has room for {capacity} workers. Lower --set workers={wanted}.")
    return wanted or capacity, {"num_cpus": cores_each, "num_gpus": int(local and bool(gpus))}


class _WorkerGroup:
    """The workers of a command. One that dies is replaced, and meanwhile its calls go to the others."""

    def __init__(self, first: ModelSpec, wanted: int | None) -> None:
        import ray

        self._ray, self._round_robin = ray, itertools.count()
        self.size, needs = _worker_resources(first.model.startswith("hf:"), wanted)
        actor_class: Any = ray.remote(_Worker)
        self._actor_class = actor_class.options(**needs, scheduling_strategy="SPREAD", max_concurrency=10_000)
        self._opened: list[tuple[_ModelSource, Json]] = []
        self._spawned: list[Any] = []
        self._live = [self._spawn() for _ in range(self.size)]
        self._replacing: set[asyncio.Task[None]] = set()
        placed = [worker.__ray_ready__.remote() for worker in self._live]
        if ray.wait(placed, num_returns=self.size, timeout=_START_TIMEOUT)[1]:
            self.close()
            raise Stopped(f"Ray found no room for {self.size} workers. Wait, or lower --set workers=N.")

    def _spawn(self) -> Any:
        self._spawned.append(self._actor_class.remote(str(Path.cwd())))
        return self._spawned[-1]

    def open(self, model: _ModelSource) -> tuple[int, Json]:
        """Open a model in every worker, and return its number there and its identity."""
        try:
            first, *others = self._wait([worker.open.remote(model) for worker in self._live])
        except TypeError as error:
            raise InputError(
                f"Cannot send {model.spec.model} to the workers ({one_line(error, 80)}). "
                "Name it as py:FILE.py:FUNCTION."
            ) from None
        if any(other != first for other in others):
            raise InputError(
                f"The workers' copies of {model.spec.model} differ. Give every node the same files and, "
                "for a local model, the same --set dtype."
            )
        self._opened.append((model, first))
        return len(self._opened) - 1, first

    def check(self, number: int, request: Request) -> None:
        self._wait([self._live[0].check.remote(number, request)])

    def _wait(self, results: list[Any]) -> list[Any]:
        try:
            found: list[Any] = self._ray.get(results)
        except self._ray.exceptions.RayError as error:
            raise Stopped(f"A Ray worker could not start: {_last_line(error)}") from None
        if failure := next((one for one in found if isinstance(one, KnowdoError)), None):
            raise type(failure)(f"On a Ray worker: {failure}")
        return found

    async def generate(self, number: int, request: Request) -> ModelOutput:
        index, errors = WORKER_INDEX.get(next(self._round_robin)), self._ray.exceptions
        for _ in range(_ATTEMPTS):
            while not self._live and self._replacing:
                await asyncio.wait(self._replacing, return_when=asyncio.FIRST_COMPLETED)
            if not self._live:
                break
            worker = self._live[index % len(self._live)]
            try:
                reply: ModelOutput | KnowdoError = await worker.generate.remote(number, request)
            except errors.RayTaskError as error:
                raise Stopped(f"A Ray worker failed: {_last_line(error)}") from None
            except errors.RayError:
                self._replace(worker)
                continue
            if isinstance(reply, KnowdoError):
                raise reply
            return reply
        raise Stopped("Ray's workers keep dying, or are gone. Their logs may say why.")

    def _replace(self, worker: Any) -> None:
        if any(one is worker for one in self._live):
            self._live = [one for one in self._live if one is not worker]
            self._ray.kill(worker)
            self._replacing.add(task := asyncio.create_task(self._spawn_replacement()))
            task.add_done_callback(self._replacing.discard)

    async def _spawn_replacement(self) -> None:
        with suppress(TimeoutError, self._ray.exceptions.RayError):
            worker = self._spawn()
            async with asyncio.timeout(_START_TIMEOUT):
                await worker.__ray_ready__.remote()
            if all([await worker.open.remote(model) == identity for model, identity in self._opened]):
                self._live.append(worker)

    def close(self) -> None:
        for task in self._replacing:
            task.cancel()
        while self._spawned:
            self._ray.kill(self._spawned.pop())


@dataclass(frozen=True)
class _RemoteModel:
    workers: _WorkerGroup
    number: int
    identity: Json

    def check(self, request: Request) -> None:
        self.workers.check(self.number, request)

    async def generate(self, request: Request) -> ModelOutput:
        return await self.workers.generate(self.number, request)

    async def close(self) -> None:
        """Do nothing, since the model pool closes the workers."""
