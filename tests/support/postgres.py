"""A real PostgreSQL server on 127.0.0.1: that of `make install-postgres`, or else Debian's.

Run as a script, it serves an empty database until it is interrupted.
"""

import itertools
import os
import secrets
import shutil
import signal
import socket
import subprocess
import tempfile
import threading
from contextlib import suppress
from functools import cache
from pathlib import Path

ROOT = Path(__file__).parents[2]
MISSING = "needs PostgreSQL: run make install-postgres"
# PostgreSQL refuses to run as root.
_USER = {"user": "nobody", "group": 65534, "extra_groups": []} if os.geteuid() == 0 else {}


@cache
def programs():
    """The folder of the server's programs, or None."""
    for folder in (
        (ROOT / ".servers/postgresql/bin").resolve(),
        *sorted(Path("/usr/lib/postgresql").glob("*/bin")),
    ):
        with suppress(OSError, subprocess.CalledProcessError):
            subprocess.run(
                [folder / "postgres", "--version"], check=True, capture_output=True, cwd="/", **_USER
            )
            return folder
    return None


class Postgres:
    """A new cluster, which asks for a password."""

    def __init__(self):
        self._folder, self._numbers = Path(tempfile.mkdtemp(prefix="postgres-")), itertools.count()
        self.password = secrets.token_hex(8)
        with socket.create_server(("127.0.0.1", 0)) as free:
            self.port = free.getsockname()[1]
        (secret := self._folder / "password").write_text(self.password)
        for path in (self._folder, secret) if _USER else ():
            shutil.chown(path, "nobody")
        options = "--username=knowdo --auth=scram-sha-256 --encoding=UTF8 --no-locale --no-sync"
        self._run("initdb", *options.split(), f"--pwfile={secret}")
        self.start()

    def start(self):
        options = f"-h 127.0.0.1 -p {self.port} -k '' -c shared_buffers=32MB"
        self._run("pg_ctl", "start", "--wait", "--log", self._folder / "log", "-o", options)

    def crash(self):
        """Stop with no checkpoint, so that the next start has to recover."""
        self._run("pg_ctl", "stop", "--mode=immediate")

    def url(self, name, port=None):
        return f"postgresql://knowdo:{self.password}@127.0.0.1:{port or self.port}/{name}"

    def new_database(self):
        """The URL of an empty database."""
        import psycopg

        with psycopg.connect(self.url("postgres"), autocommit=True) as db:
            db.execute(f"CREATE DATABASE {(name := f'guard{next(self._numbers)}')}")
        return self.url(name)

    def _run(self, program, *words):
        command = [programs() / program, "--pgdata", self._folder / "data", *words]
        done = subprocess.run(command, capture_output=True, text=True, cwd=self._folder, **_USER)
        if done.returncode:
            raise RuntimeError(f"{program} failed: {done.stdout}{done.stderr}")

    def __enter__(self):
        return self

    def __exit__(self, *args):
        with suppress(RuntimeError):
            self.crash()
        shutil.rmtree(self._folder)


class Network:
    """A relay to the server's port, which can refuse connections, fall silent or lose a commit's answer."""

    def __init__(self, port):
        self._target, self._listener = port, socket.create_server(("127.0.0.1", 0))
        self.port, self._open = self._listener.getsockname()[1], []
        self._flowing, self._refuses = threading.Event(), False
        self.loses_commit_after = None
        """Bytes in a statement. The next transaction with such a one is committed, and then cut off."""
        self._flowing.set()
        threading.Thread(target=self._accept, daemon=True).start()

    def refuse(self):
        self._refuses = True
        self._cut(*self._open)

    def hang(self):
        self._flowing.clear()

    def mend(self):
        self._refuses = False
        self._flowing.set()

    def close(self):
        self._cut(self._listener, *self._open)
        self._flowing.set()

    def _accept(self):
        with suppress(OSError):
            while client := self._listener.accept()[0]:
                if self._refuses:
                    client.close()
                    continue
                server, seen = socket.create_connection(("127.0.0.1", self._target)), set()
                self._open += [client, server]
                for ends in ((client, server), (server, client)):
                    ends[0].setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    threading.Thread(target=self._relay, args=(*ends, seen), daemon=True).start()

    def _relay(self, source, sink, seen):
        with suppress(OSError):
            while (data := source.recv(65536)) and self._flowing.wait():
                if self.loses_commit_after and self.loses_commit_after in data:
                    self.loses_commit_after = seen.add("statement")
                if seen and data.startswith(b"C") and b"COMMIT" in data:
                    break
                sink.sendall(data)
        self._cut(source, sink)

    def _cut(self, *ends):
        for end in ends:
            with suppress(OSError), end:
                end.shutdown(socket.SHUT_RDWR)


if __name__ == "__main__":
    if not programs():
        raise SystemExit(f"This {MISSING}.")
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with Postgres() as postgres, suppress(KeyboardInterrupt):
        print(f"export KNOWDO_DATABASE_URL={postgres.new_database()}", flush=True)
        signal.pause()
