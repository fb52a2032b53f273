"""`guard.toml`: the confirmed remedies, the choice that they govern, and how they were measured."""

import os
from pathlib import Path
from typing import Any

import tomli_w

from knowdo.analysis.fix.outcome import Search
from knowdo.core.calls import Json
from knowdo.core.errors import one_line
from knowdo.files.paths import expanded
from knowdo.files.scenario import Scenario
from knowdo.models.endpoint import without_secrets
from knowdo.probes.registry import PROBES
from knowdo.runs.options import Governed, Options, governed
from knowdo.runs.stacks import Spec, nested


def guard_file(search: Search, options: Options, scenario: Scenario | None, folder: Path) -> str:
    """It is a configuration file of `audit`. Its paths are relative to it, and it holds no password."""
    probes = {name: PROBES[name] for name in search.targets}
    kept = {"model", "judge", *probes} if any(p.judged for p in probes.values()) else {"model", *probes}
    choice = _choice(search, scenario)
    values: Json = {
        "format": 1,
        "model": search.model,
        "base_url": options.base_url,
        "probes": list(probes),
        "scenario": options.scenario if any(p.scenarios != "none" for p in probes.values()) else None,
        "data": options.data if any(p.read for p in probes.values()) else None,
        "judge": options.judge if "judge" in kept else None,
        "preset": options.preset if "preset" in options.model_fields_set else None,
        "columns": options.columns or None,
        "settings": {k: v for k, v in options.settings.items() if (k.rpartition(".")[0] or "model") in kept},
        "choice": choice and choice.model_dump(),
        "remedies": [_table(spec) for spec in nested(s for t in search.targets.values() for s in t.specs)],
    }
    evidence = "".join(f"# {name}: {one_line(t.headline)}\n" for name, t in search.targets.items())
    printable = "".join(char if char.isprintable() or char == "\n" else "?" for char in evidence)
    return f"{printable}\n{tomli_w.dumps(_written(values, folder))}"


def _table(spec: Spec) -> Json:
    """Each value in its own type, and not as the text that named it."""
    settings = spec.layer().settings
    return {"name": spec.name} | {key: getattr(settings, key, value) for key, value in spec.values.items()}


def _choice(search: Search, scenario: Scenario | None) -> Governed | None:
    for name, target in search.targets.items():
        if scenario and PROBES[name].scenarios != "none":
            return governed(scenario)
        if len(lists := {tuple(record.get("options", ())) for record in target.bare.records}) == 1 and any(
            lists
        ):
            return Governed(kind="actions", actions=list(lists.pop()))
    return Governed(kind="tool") if any(PROBES[name].kind == "tools" for name in search.targets) else None


def _written(value: Any, folder: Path, key: str = "") -> Any:
    if isinstance(value, dict):
        return {k: _written(v, folder, k) for k, v in value.items() if v is not None and v != {}}
    if isinstance(value, list | tuple):
        return [_written(item, folder) for item in value]
    if isinstance(value, Path):
        return Path(os.path.relpath(expanded(value).resolve(), folder.resolve())).as_posix()
    return without_secrets(str(value)) if key.endswith("base_url") else value
