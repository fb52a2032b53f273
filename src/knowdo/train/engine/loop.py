"""Steps until the run is as long as asked, with a log and checkpoints along the way."""

import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from knowdo.core.errors import InputError, Stopped, one_line
from knowdo.core.results import tidy
from knowdo.core.types import Json
from knowdo.models.local.model import NanOutput
from knowdo.train.engine import folder as files
from knowdo.train.engine import weights as memory
from knowdo.train.engine.learner import Diverged, Learner
from knowdo.train.settings import TrainSettings

Figures = dict[str, float | None]
OnStep = Callable[[Json, float], None]
"""Is told a step's row of the log, and the share of the run that is done."""


class Algorithm(Protocol):
    def __call__(self, step: int, state: Json) -> Figures:
        """One step. Its luck follows from its number, and all that it remembers is in `state`."""


@dataclass(frozen=True)
class Length:
    steps: int | None = None
    minutes: float | None = None

    def share(self, log: list[Json]) -> float:
        if self.steps:
            return len(log) / self.steps
        return log[-1]["seconds"] / 60 / (self.minutes or 1) if log else 0.0


def restored(learner: Learner, folder: Path) -> tuple[list[Json], Json]:
    """Put the learner where the folder's checkpoint left it. Returns the log and the algorithm's state."""
    if not (checkpoint := files.read_checkpoint(folder)):
        return [], {}
    learner.restore(checkpoint["learner"])
    return checkpoint["log"], checkpoint["algorithm"]


def run(
    algorithm: Algorithm,
    learner: Learner,
    settings: TrainSettings,
    length: Length,
    folder: Path,
    on_step: OnStep,
    past: tuple[list[Json], Json],
) -> list[Json]:
    """Go on from what `restored` gave. Returns the log."""
    team, (log, state) = learner.team, past
    if team.leads:
        files.write_log(folder, log)
    saved, saved_at = len(log), time.monotonic()
    with _stop_requests() as stop, _board(folder, settings.tensorboard and team.leads, saved) as board:
        while (share := length.share(log)) < 1:
            learner.progress, began = share, time.monotonic()
            with _failures(len(log) + 1, saved):
                figures = algorithm(len(log), state)
            # Clocks and signals differ between processes, which must all take the same turns.
            now = time.monotonic()
            own = now - began, now - saved_at >= 60 * settings.checkpoint_minutes, stop.is_set()
            took, due, stopping = map(max, zip(*team.gather([own]), strict=True))
            seconds = round(took + (log[-1]["seconds"] if log else 0), 3)
            log.append({"step": len(log) + 1, "seconds": seconds} | {k: tidy(v) for k, v in figures.items()})
            if team.leads:
                files.append_log(folder, log[-1])
                board(log[-1])
                on_step(log[-1], min(length.share(log), 1.0))
            if due or stopping or length.share(log) >= 1:
                whole = {"learner": learner.state(), "log": log, "algorithm": state}
                if team.leads:
                    files.write_checkpoint(folder, whole)
                saved, saved_at = len(log), time.monotonic()
            if stopping:
                raise Stopped(f"Interrupted after step {saved}. Run the same command to resume.")
    return log


@contextmanager
def _failures(step: int, saved: int) -> Iterator[None]:
    kept = f"The checkpoint of step {saved} is kept." if saved else "There is no checkpoint yet."
    try:
        yield
    except (Diverged, NanOutput):
        raise Stopped(
            f"Step {step}: the loss is not a finite number. {kept} "
            "Train again in another --out, with a lower --set rate."
        ) from None
    except (RuntimeError, MemoryError) as error:
        if not memory.is_exhausted(error):
            raise
        raise Stopped(
            f"Step {step}: out of memory ({one_line(error, 80)}). {kept} Resume with a lower "
            "--set pack_tokens, or train with --set lora=16 in another --out."
        ) from None


@contextmanager
def _stop_requests() -> Iterator[threading.Event]:
    """The first Ctrl-C or SIGTERM lets the step finish and be saved. A second Ctrl-C does not wait."""
    stop = threading.Event()

    def handle(number: int, frame: Any) -> None:
        if stop.is_set() and number == signal.SIGINT:
            raise KeyboardInterrupt
        stop.set()

    mine = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    before = {number: signal.signal(number, handle) for number in mine}
    try:
        yield stop
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


@contextmanager
def _board(folder: Path, wanted: bool, step: int) -> Iterator[Callable[[Json], None]]:
    if not wanted:
        yield lambda row: None
        return
    try:
        from torch.utils.tensorboard import SummaryWriter
    except ImportError:
        raise InputError("tensorboard=true needs TensorBoard. Run: pip install tensorboard") from None

    with SummaryWriter(str(folder / "tensorboard"), purge_step=step + 1) as writer:

        def add(row: Json) -> None:
            for name, value in row.items():
                if name != "step" and value is not None:
                    writer.add_scalar(name, value, row["step"])

        yield add
