"""The training loop, with its log, checkpoints and handling of Ctrl-C."""

import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from knowdo.core.errors import InputError, Stopped, one_line
from knowdo.core.results import round_noise
from knowdo.core.types import Json
from knowdo.models.local.model import NanOutput
from knowdo.train.engine.folder import append_log, read_checkpoint, write_checkpoint, write_log
from knowdo.train.engine.learner import Diverged, Learner, is_out_of_memory
from knowdo.train.settings import TrainSettings

StepMetrics = dict[str, float | None]
OnStep = Callable[[Json, float], None]
"""Called after each step with its row of the log, and the fraction of the run that is done."""


class Trainer(Protocol):
    """A training algorithm."""

    def train_step(self, step: int, state: Json) -> StepMetrics:
        """Run one step. Its randomness follows from `step`, and all else that it keeps goes in `state`."""


@dataclass(frozen=True)
class TrainingLength:
    """How long to train: this many steps if they are given, and otherwise this many minutes."""

    steps: int | None = None
    minutes: float | None = None

    def progress(self, log: list[Json]) -> float:
        """Return the fraction of the run that the log covers. At 1 or above, the run is complete."""
        if self.steps:
            return len(log) / self.steps
        return log[-1]["seconds"] / 60 / (self.minutes or 1) if log else 0.0


def restore(learner: Learner, folder: Path) -> tuple[list[Json], Json]:
    """Load the folder's checkpoint, if any, into the learner. Return the log and the trainer's state."""
    if not (checkpoint := read_checkpoint(folder)):
        return [], {}
    learner.restore(checkpoint["learner"])
    return checkpoint["log"], checkpoint["algorithm"]


def train_loop(
    trainer: Trainer,
    learner: Learner,
    settings: TrainSettings,
    length: TrainingLength,
    folder: Path,
    on_step: OnStep,
    log: list[Json],
    state: Json,
) -> None:
    """Train until the run is long enough. `log` and `state` come from `restore`, and are updated in place."""
    dist = learner.dist
    if dist.is_main_process:
        write_log(folder, log)
    saved_step, saved_at = len(log), time.monotonic()
    with (
        _stop_requests() as stop,
        _tensorboard(folder, settings.tensorboard and dist.is_main_process, saved_step) as add_to_tensorboard,
    ):
        while (progress := length.progress(log)) < 1:
            learner.progress, started = progress, time.monotonic()
            with _explain_failures(len(log) + 1, saved_step):
                metrics = trainer.train_step(len(log), state)
            # Clocks and signals differ between processes, and all must save and stop at the same step.
            now = time.monotonic()
            local = now - started, now - saved_at >= 60 * settings.checkpoint_minutes, stop.is_set()
            took, due, stopping = map(max, zip(*dist.all_gather([local]), strict=True))
            seconds = round(took + (log[-1]["seconds"] if log else 0), 3)
            log.append(
                {"step": len(log) + 1, "seconds": seconds} | {k: round_noise(v) for k, v in metrics.items()}
            )
            if dist.is_main_process:
                append_log(folder, log[-1])
                add_to_tensorboard(log[-1])
                on_step(log[-1], min(length.progress(log), 1.0))
            if due or stopping or length.progress(log) >= 1:
                checkpoint = {"learner": learner.state(), "log": log, "algorithm": state}
                if dist.is_main_process:
                    write_checkpoint(folder, checkpoint)
                saved_step, saved_at = len(log), time.monotonic()
            if stopping:
                raise Stopped(f"Interrupted after step {saved_step}. Run the same command to resume.")


@contextmanager
def _explain_failures(step: int, saved: int) -> Iterator[None]:
    kept = f"The checkpoint of step {saved} is kept." if saved else "There is no checkpoint yet."
    try:
        yield
    except (Diverged, NanOutput):
        raise Stopped(
            f"Step {step}: the loss is not a finite number. {kept} "
            "Train again in another --out, with a lower --set learning_rate."
        ) from None
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
        raise Stopped(
            f"Step {step}: out of memory ({one_line(error, 80)}). {kept} Resume with a lower "
            "--set pack_tokens, or train with --set lora_rank=16 in another --out."
        ) from None


@contextmanager
def _stop_requests() -> Iterator[threading.Event]:
    """The first Ctrl-C or SIGTERM lets the step finish and be saved. A second Ctrl-C does not wait."""
    stop = threading.Event()

    def handle(number: int, frame: Any) -> None:
        if stop.is_set() and number == signal.SIGINT:
            raise KeyboardInterrupt
        stop.set()

    signals = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    handlers = {number: signal.signal(number, handle) for number in signals}
    try:
        yield stop
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)


@contextmanager
def _tensorboard(folder: Path, wanted: bool, step: int) -> Iterator[Callable[[Json], None]]:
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
