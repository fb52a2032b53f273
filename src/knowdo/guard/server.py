"""Listening on a port with one worker or several."""

import os
import signal
import socket
from collections.abc import Mapping
from typing import Any

import uvicorn
from uvicorn.supervisors import Multiprocess

from knowdo.core.errors import InputError
from knowdo.guard.proxy import Draw, Worker, client_key
from knowdo.guard.setup import GuardOptions, configure
from knowdo.guard.state.store import prepare

_LOGGING: dict[str, Any] = {
    "version": 1,
    "disable_existing_loggers": False,
    "formatters": {"plain": {"format": "knowdo: %(message)s"}},
    "handlers": {"stderr": {"class": "logging.StreamHandler", "formatter": "plain"}},
    "loggers": {"knowdo.guard": {"handlers": ["stderr"], "level": "INFO", "propagate": False}},
}


def serve(asked: GuardOptions, host: str, port: int, workers: int, pages: Mapping[str, Draw]) -> bool:
    """Until SIGTERM or Ctrl-C. False if a worker could not start; it has then said why."""
    setup, key = configure(asked), client_key(host)
    with _listening(host, port) as listener:
        path = prepare(setup.folder)
        url = f"http://{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}"
        ready = f"{setup.about}\nTrail: {path}\nStatus: {url}/status\nBase URL: {url}/v1"
        worker = Worker(asked, key, pages, ready, os.getpid() if workers > 1 else None)
        config = uvicorn.Config(
            worker,
            factory=True,
            interface="asgi3",
            lifespan="on",
            ws="none",
            workers=workers,
            log_config=_LOGGING,
            log_level="critical",
            access_log=False,
            proxy_headers=False,
            server_header=False,
            date_header=False,
            timeout_keep_alive=75,
            timeout_graceful_shutdown=setup.settings.drain,
            timeout_worker_healthcheck=120,
        )
        return _several(config, listener) if workers > 1 else _alone(config, listener)


def _alone(config: uvicorn.Config, listener: socket.socket) -> bool:
    server = uvicorn.Server(config)
    for number in (signal.SIGINT, signal.SIGTERM):  # uvicorn raises it again once it has drained
        signal.signal(number, server.handle_exit)
    try:
        server.run([listener])
    except SystemExit:
        return False
    return True


def _several(config: uvicorn.Config, listener: socket.socket) -> bool:
    supervisor = Multiprocess(config, [listener])
    supervisor.run()
    return all(process.exitcode != uvicorn.config.STARTUP_FAILURE for process in supervisor.processes)


def _listening(host: str, port: int) -> socket.socket:
    try:
        listener = socket.create_server(
            (host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET
        )
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # asyncio does not, on a given socket
        return listener
    except (OSError, UnicodeError, TypeError) as error:
        cause = str(getattr(error, "strerror", None) or error).partition(" (while")[0]
        raise InputError(
            f"Cannot listen on {host}:{port}: {cause}. Choose another --port or --host."
        ) from None
