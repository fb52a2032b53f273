"""Makes the status pages in a process of their own. In a thread, that work would hold up every request."""

import asyncio
import os
import pickle
import signal
import subprocess
import sys
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, suppress
from pathlib import Path

from knowdo.core.errors import KnowdoError
from knowdo.guard.exchange import HttpResponse
from knowdo.guard.settings import GuardSettings

PageRenderer = Callable[[Path, str, GuardSettings, Sequence[str]], HttpResponse]
"""Makes a page from a decision log, a sentence on the guard, its settings and the names of its remedies."""
LogOpener = Callable[[], AbstractContextManager[Path]]
_IDLE_SECONDS = 120
MAX_SECONDS = 120
_START = "import sys; sys.path[:] = sys.argv[1:]; from knowdo.guard.status.renderer import main; main()"


class Renderer:
    """Makes one page at a time. Its process starts on demand, and ends when it has been idle for a while."""

    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None
        self._idle: asyncio.TimerHandle | None = None
        self._turn = asyncio.Lock()

    async def render(
        self, page: PageRenderer, log: LogOpener, about: str, settings: GuardSettings, remedies: Sequence[str]
    ) -> HttpResponse:
        """The page. Raises KnowdoError if it cannot be made."""
        request = pickle.dumps((page, log, about, settings, remedies))
        async with self._turn:
            if self._idle:
                self._idle.cancel()
            try:
                answer = await asyncio.wait_for(asyncio.to_thread(self._exchange, request), MAX_SECONDS)
            except TimeoutError:
                if self._process:  # it may be stuck in a call that no signal handler interrupts
                    asyncio.get_running_loop().call_later(5, self._process.kill)
                self.close()
                raise KnowdoError(f"This page took over {MAX_SECONDS} seconds to make. Try again.") from None
            except (EOFError, OSError, pickle.UnpicklingError):
                self.close()
                raise KnowdoError("The process that makes this page has failed. Try again.") from None
            self._idle = asyncio.get_running_loop().call_later(_IDLE_SECONDS, self.close)
        if isinstance(answer, str):
            raise KnowdoError(answer)
        return answer

    def close(self) -> None:
        """End the process. It is asked and not killed, so that it deletes any copy of the log."""
        if process := self._process:
            self._process = None
            process.terminate()
            assert process.stdin
            with suppress(OSError):
                process.stdin.close()

    def _exchange(self, request: bytes) -> HttpResponse | str:
        if not self._process or self._process.poll() is not None:
            command = [sys.executable, "-P", "-c", _START, *sys.path]
            self._process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        requests, answers = self._process.stdin, self._process.stdout
        assert requests and answers
        requests.write(request)
        requests.flush()
        answer: HttpResponse | str = pickle.load(answers)
        return answer


def main() -> None:
    """Answer each request with a page, or with why there is none, until the parent closes the pipe."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    with suppress(EOFError, BrokenPipeError), os.fdopen(os.dup(1), "wb") as answers:
        os.dup2(2, 1)
        while True:
            page, log, *arguments = pickle.load(sys.stdin.buffer)
            try:
                with log() as path:
                    answer = page(path, *arguments)
            except KnowdoError as error:
                answer = str(error)
            except Exception as error:
                answer = f"The page could not be made ({type(error).__name__})."
            pickle.dump(answer, answers)
            answers.flush()
