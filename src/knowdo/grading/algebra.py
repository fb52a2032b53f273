"""Evaluating and comparing LaTeX formulas with math-verify, in a process of its own.

math-verify's time limit is a signal, which only a main thread can set and which does not stop a long
multiplication. So this file is also a program that answers one request per line, and exits if one takes too
long.
"""

import atexit
import contextlib
import faulthandler
import json
import logging
import os
import re
import subprocess
import sys
import threading
from functools import lru_cache
from typing import Any

SECONDS = 5
_MOST_BYTES = 4 << 30
_LONGEST = 400
_ENORMOUS = re.compile(r"\d[})]*\^[{(]*(?:\d{6}|\d+\^[{(]*(?:\d\d|\d+\^|[7-9]))|\d{5}[})]*!")


class _Worker:
    """The child process. It is started on first use, and again after a timeout."""

    def __init__(self) -> None:
        self.forget()

    def forget(self) -> None:
        """Drop the process without stopping it, as a forked child must."""
        self._lock = threading.Lock()
        self._process: subprocess.Popen[str] | None = None

    def ask(self, *formulas: str) -> Any:
        """The value of one formula, or whether two are equivalent. None if it took too long."""
        with self._lock:
            try:
                if self._process is None or self._process.poll() is not None:
                    self._start()
                assert self._process and self._process.stdin and self._process.stdout
                with contextlib.suppress(OSError):
                    print(json.dumps([SECONDS, formulas]), file=self._process.stdin, flush=True)
                if line := self._process.stdout.readline():
                    return json.loads(line)
            except BaseException:  # its reply would be taken for that of the next request
                self.stop()
                raise
            self.stop()
            return None

    def _start(self) -> None:
        self.stop()
        self._process = subprocess.Popen(
            [sys.executable, "-P", __file__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            text=True,
            env={**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, sys.path)), "OMP_NUM_THREADS": "1"},
        )
        if not (self._process.stdout and self._process.stdout.readline()):
            from knowdo.core.errors import KnowdoError

            raise KnowdoError("math-verify did not start. Run: pip install 'math-verify[antlr4_13_2]'")

    def stop(self) -> None:
        if process := self._process:
            self._process = None
            with contextlib.suppress(OSError), process:
                process.kill()


_WORKER = _Worker()
atexit.register(_WORKER.stop)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_WORKER.forget)


def _tractable(formula: str) -> bool:
    """False for a tower of powers and the like, which would only run into the time limit."""
    return len(formula) <= _LONGEST and not _ENORMOUS.search(formula)


@lru_cache(maxsize=4096)
def value_of(formula: str) -> float | None:
    """The value of a LaTeX formula, or None if it is not a real number."""
    found: float | None = _WORKER.ask(formula) if _tractable(formula) else None
    return found


@lru_cache(maxsize=4096)
def equivalent(expected: str, given: str) -> bool:
    """Whether two LaTeX formulas are mathematically the same."""
    return expected == given or (_tractable(given) and bool(_WORKER.ask(expected, given)))


def _answer(formulas: list[str]) -> float | bool | None:
    from math_verify import LatexExtractionConfig, parse, verify

    # With its other extraction, a formula that does not parse would be read as some number in it.
    parsed = [parse(f"${one}$", [LatexExtractionConfig()], parsing_timeout=None) for one in formulas]
    if len(parsed) == 2:
        return bool(verify(*parsed, timeout_seconds=None))
    try:
        value = float(parsed[0][0].doit())
    except Exception:  # SymPy raises all sorts for what is no real number
        return None
    return value if abs(value) < float("inf") else None


def _serve() -> None:
    logging.disable()
    replies, sys.stdout = sys.stdout, sys.stderr
    _answer(["1+x", "x+1"])
    with contextlib.suppress(ImportError, ValueError, OSError):
        import resource

        resource.setrlimit(resource.RLIMIT_AS, (_MOST_BYTES, _MOST_BYTES))
    print("ready", file=replies, flush=True)
    for line in sys.stdin:
        seconds, formulas = json.loads(line)
        faulthandler.dump_traceback_later(seconds, exit=True)  # its thread needs no interpreter lock
        reply = _answer(formulas)
        faulthandler.cancel_dump_traceback_later()
        print(json.dumps(reply), file=replies, flush=True)


if __name__ == "__main__":
    _serve()
