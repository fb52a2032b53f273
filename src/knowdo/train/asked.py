"""What the user asked to have trained, and the checks of its options against each other."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from knowdo.core.calls import Json
from knowdo.core.errors import InputError, unknown
from knowdo.files.paths import expanded
from knowdo.files.scenario import read_scenario
from knowdo.models.registry import model_name
from knowdo.models.settings import LocalSettings
from knowdo.probes.registry import PROBES
from knowdo.train.settings import (
    STUDIES,
    UPDATING,
    TrainSettings,
    unused,
)

_ITEM_WORLDS = {
    "sft": ["premise", "reasoning", *STUDIES],
    "ppo": ["reasoning"],
    "grpo": [],
    "verifier": ["reasoning"],
}


@dataclass(frozen=True)
class Asked:
    algorithm: str
    model: str
    world: str | None = None
    scenario: Path | None = None
    data: Sequence[Path] = ()
    columns: Mapping[str, str] = field(default_factory=dict)
    probes: Sequence[str] = ()
    remedies: Sequence[str] = ()
    seed: int = 0
    preset: str | None = None
    settings: Mapping[str, Any] = field(default_factory=dict)
    export: Path | None = None


def check_use(asked: Asked, settings: TrainSettings, world: str | None) -> None:
    """Nothing that was given may go unused, or be overwritten."""
    idle = unused(settings, world) | (UPDATING if asked.export else set())
    if given := sorted(idle & asked.settings.keys()):
        what = "an export" if asked.export else "this training"
        raise InputError(f"The setting {given[0]!r} has no effect on {what}. Drop it.")
    if asked.probes and (asked.export or not settings.test_samples):
        raise InputError("--probe names an audit, and --export or test_samples=0 makes none. Drop it.")
    if asked.export:
        target = asked.export.resolve()
        for path in map(expanded, filter(None, [*asked.data, asked.scenario])):
            if path.resolve() == target or (path.resolve() == target.parent and target.exists()):
                raise InputError(
                    f"--export would overwrite its own input, {asked.export}. Name another file."
                )


def local_model(model: str) -> str:
    if not model_name(model).startswith("hf:"):
        raise InputError(
            f"Only a model whose weights are here can be trained, as hf:NAME_OR_FOLDER, and not {model}. "
            "For hosted fine-tuning, write a set with knowdo train sft --export."
        )
    name = model.removeprefix("hf:")
    return f"hf:{Path(name)}" if name and Path(name).is_dir() else model  # ./a/ resumes a


def world_of(asked: Asked) -> str | None:
    worlds = [name for name, probe in PROBES.items() if probe.match and asked.algorithm != "verifier"]
    if asked.world == "gym" and asked.algorithm != "ppo":
        raise InputError("No teacher knows your environment. Train on its rewards, with knowdo train ppo.")
    worlds = [name for name in worlds if name != "gym" or asked.algorithm == "ppo"]
    worlds += _ITEM_WORLDS[asked.algorithm]
    if asked.remedies and asked.algorithm != "ppo":
        raise InputError("--with acts in the rollouts of ppo alone. Drop it.")
    if asked.columns and not asked.data:
        raise InputError("--column names a column of --data, and there is none.")
    if asked.world is not None and asked.world not in worlds:
        raise unknown(f"world for {asked.algorithm}", asked.world, worlds)
    if asked.scenario:
        its = "contextual" if read_scenario(expanded(asked.scenario)).contexts else "bandit"
        if asked.world not in (None, its):
            raise InputError(f"This scenario is a {its} world. Leave out --world.")
        if asked.data:
            raise InputError("Give --scenario or --data, and not both.")
        return its
    if asked.world and asked.data and not PROBES[asked.world].read:
        raise InputError(
            f"The {asked.world} world reads no --data. To learn from the file, and audit on that probe, "
            f"write --probe {asked.world}."
        )
    if not asked.world and asked.data and asked.algorithm == "ppo":
        raise InputError("ppo needs a world's rewards. To learn from logged choices, use knowdo train grpo.")
    if not asked.world and not asked.data:
        others = {"ppo": "--scenario FILE", "verifier": "--data FILE"}.get(
            asked.algorithm, "--scenario FILE or --data FILE"
        )
        raise InputError(f"Say what to train on: --world {'|'.join(worlds)}, or {others}.")
    return asked.world


def is_models(key: str) -> bool:
    return key.removeprefix("model.") in LocalSettings.model_fields


def check_keys(values: Json, kind: type[TrainSettings], probes: Sequence[str]) -> None:
    fields = {field for name in probes if name in PROBES for field in PROBES[name].settings.model_fields}
    for key in values:
        name = key.rpartition(".")[2]
        if name == "samples":
            raise InputError("Training has no samples. Set test_samples for the size of its audits.")
        if name in ("lr", "learning_rate"):
            raise InputError(f"Unknown setting {key!r}. The learning rate is called rate.")
        if name not in fields and not is_models(key):
            raise unknown("setting", key, [*kind.model_fields, *LocalSettings.model_fields, *sorted(fields)])
