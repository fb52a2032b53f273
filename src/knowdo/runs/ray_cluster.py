"""Joining a Ray cluster, or starting one on this machine."""

import logging
import os
import secrets
import site
import socket
import tempfile
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import urlsplit

from knowdo.core.errors import InputError, Stopped, one_line
from knowdo.core.extras import require

T = TypeVar("T")
R = TypeVar("R")
_QUIET: dict[str, Any] = {"logging_level": logging.ERROR, "log_to_driver": False}
_OWN = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_AUTH_TOKEN": secrets.token_hex(32)}
"""A node of our own keeps to the loopback address, and writes no token to the user's home."""


@contextmanager
def connected(address: str | None) -> Iterator[None]:
    """A connection that the program already has is used, and left open."""
    if address is None:
        yield
        return
    require("ray", "--ray")
    with ExitStack() as stack:
        stack.enter_context(_environment({"RAY_USAGE_STATS_ENABLED": "0"}))
        if address == "local":
            stack.enter_context(_environment({name: os.environ.get(name, one) for name, one in _OWN.items()}))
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
    """Even with statistics off, a head node asks the clouds' metadata servers where it is running.

    It does not if its home folder holds a cluster's configuration, so it is started in one that does.
    """
    import ray

    (home / "ray_bootstrap_config.yaml").write_text("{}")
    own = {"env_vars": {"HOME": str(Path.home())}}
    with _environment({"HOME": str(home), "PYTHONUSERBASE": site.getuserbase()}):
        ray.init("local", include_dashboard=False, object_store_memory=2**28, runtime_env=own, **_QUIET)


def _reachable(address: str) -> str:
    """Ray itself would go on trying for minutes."""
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


def ordered_map(work: Callable[[T], R], items: Iterable[T]) -> Iterator[tuple[T, R]]:
    """In order, with a few items in flight for each core. Ray runs a task again if its worker dies."""
    import ray

    task, ahead = (
        ray.remote(work).options(scheduling_strategy="SPREAD"),
        2 * ray.cluster_resources().get("CPU", 0),
    )
    if not ahead:
        raise InputError("The Ray cluster has no CPU. Add a node.")
    flying: deque[tuple[T, Any]] = deque()
    try:
        for item in items:
            flying.append((item, task.remote(item)))
            if len(flying) > ahead:
                yield flying[0][0], ray.get(flying.popleft()[1])
        yield from ((item, ray.get(result)) for item, result in flying)
    except ray.exceptions.RayError as error:
        raise Stopped(f"The Ray cluster failed: {last_line(error)}") from None


def last_line(error: Exception) -> str:
    return one_line(str(error).strip().rpartition("\n")[2], 200)
