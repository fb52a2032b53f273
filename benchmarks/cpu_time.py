"""The CPU time of an audit on one thread, from its first call to its last, so that loading is left out."""

import json
import sqlite3
import tempfile
import time
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass, field
from unittest.mock import patch

import psutil
import torch

import knowdo
from knowdo.core.model import ModelOutput, Request
from knowdo.models.gguf import GgufModel
from knowdo.models.local.model import LocalModel

HF, GGUF = "hf:HuggingFaceTB/SmolLM2-135M-Instruct", "gguf:models/SmolLM2-135M-Instruct-Q8_0.gguf"
torch.set_num_threads(1)


def cpu_seconds() -> float:
    """Of this process and its children, such as llama.cpp's server."""
    return time.process_time() + sum(sum(one.cpu_times()[:2]) for one in psutil.Process().children())


@dataclass
class Timed:
    seconds: float = 0.0
    calls: list[tuple[int, list[dict], dict]] = field(default_factory=list)
    """The sample, the messages and the usage of each."""
    model: object = None


def timed_audit(model: str, edit: Callable[[Request], Request] = lambda one: one, **options) -> Timed:
    """`edit` changes each request on its way to the model."""
    kind = GgufModel if model.startswith("gguf:") else LocalModel
    generate, timed, clock = kind.generate, Timed(), []

    async def noted(self, request: Request) -> ModelOutput:
        clock[:] = clock or [cpu_seconds()]
        timed.model = self
        return await generate(self, edit(request))

    async def close(self, close=kind.close) -> None:
        timed.seconds = cpu_seconds() - clock[0]
        await close(self)

    settings = options.pop("settings", {}) | ({"threads": 1} if kind is GgufModel else {})
    with tempfile.TemporaryDirectory() as out, patch.multiple(kind, generate=noted, close=close):
        knowdo.audit(model, settings=settings, out=out, **options)
        with closing(sqlite3.connect(f"{out}/run.db")) as db:
            for sample, request, reply in db.execute("SELECT unit, request, reply FROM calls ORDER BY rowid"):
                timed.calls.append((sample, json.loads(request)["messages"], json.loads(reply)["usage"]))
    return timed
