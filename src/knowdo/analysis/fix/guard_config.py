"""Writes `guard.toml`: the confirmed remedies, the choice that they govern, and how they were measured."""

import os
import shlex
from pathlib import Path
from typing import Any

import tomli_w

from knowdo.analysis.fix.outcome import FixResult
from knowdo.analysis.fix.rules.conduct import PROBE as RULES
from knowdo.core.errors import one_line
from knowdo.core.settings import Settings
from knowdo.core.types import Json
from knowdo.data.files import expand_user
from knowdo.data.scenario import Scenario
from knowdo.models.endpoint import without_secrets
from knowdo.models.settings import BaselineSettings, InspectSettings, OllamaSettings
from knowdo.probes.registry import PROBES
from knowdo.remedies import rule_check
from knowdo.rules.builtin import BUILTIN_RULES
from knowdo.runs.options import GuardedChoice, Options, RemedySpec, guarded_choice, sort_remedies
from knowdo.runs.plan import Plan

BUILTIN_COPY = "builtin-rules.toml"
"""The name of the copy of the built-in rules that stands beside a file whose remedies need them."""


def guard_file(search: FixResult, options: Options, plan: Plan, folder: Path) -> str:
    """The text of `guard.toml`, which both `serve` and `audit` take as `--config`. It holds no password."""
    probes = {name: PROBES[name] for name in search.targets}
    judged = any(probe.grading.uses_judge for probe in probes.values())
    choice = _choice(search, plan.scenario)
    rules, specs = _place_rules(search, plan, folder)
    values: Json = {
        "format": 1,
        "model": search.model,
        "base_url": options.base_url,
        "probes": list(probes),
        "seed": plan.seed + 2,  # the search used the plan's seed, and the confirmation the next
        "scenario": options.scenario if any(p.scenario_kind for p in probes.values()) else None,
        "rules": rules,
        "data": (options.data or None) if any(p.data_reader for p in probes.values()) else None,
        "judge": options.judge if judged else None,
        "preset": options.preset if "preset" in options.model_fields_set else None,
        "columns": options.columns or None,
        "settings": _settings(options, plan, list(probes), judged),
        "choice": choice and choice.model_dump(),
        "remedies": [_remedy_table(spec) for spec in specs],
    }
    evidence = "".join(f"# {name}: {one_line(t.headline)}\n" for name, t in search.targets.items())
    evidence += "".join(f"# {name}: {why}\n" for name, why in search.left_out.items())
    printable = "".join(char if char.isprintable() or char == "\n" else "?" for char in evidence)
    return f"{printable}\n{tomli_w.dumps(_for_toml(values, folder))}"


def serve_command(plan: Plan, config: Path) -> str:
    """The command that serves a configuration. Some kinds of model can be served only through their API."""
    needs_url = isinstance(plan.agent.settings, OllamaSettings | InspectSettings | BaselineSettings)
    return f"knowdo serve --config {shlex.quote(str(config))}{' --upstream URL' * needs_url}"


def needs_builtin_rules(search: FixResult, plan: Plan) -> bool:
    """Whether the file refers to `BUILTIN_COPY`."""
    specs = (spec for target in search.targets.values() for spec in target.specs)
    return plan.rules == BUILTIN_RULES and any(spec.takes_rules for spec in specs)


def _place_rules(search: FixResult, plan: Plan, folder: Path) -> tuple[Path | None, list[RemedySpec]]:
    """The file's key `rules`, and its remedies.

    A guard enforces the rules under that key, so remedies that were confirmed without the rule check name
    their rules themselves. So does the rule check for built-in cases, whose audit refuses the key.
    """
    specs = sort_remedies(spec for target in search.targets.values() for spec in target.specs)
    is_builtin = plan.rules == BUILTIN_RULES
    path = folder / BUILTIN_COPY if is_builtin else plan.rules
    if not any(target.enforces for target in search.targets.values()):
        return None, [spec.with_rules(path) for spec in specs]
    if is_builtin:  # the others take their rules from the rule check, which `serve --rules` can replace
        return None, [one.with_rules(path) if one.name == rule_check.REMEDY.name else one for one in specs]
    return path, list(specs)


def _settings(options: Options, plan: Plan, probes: list[str], judged: bool) -> Json:
    """The user's settings that apply to the file's model, judge and probes, each with its parsed type."""
    owners: dict[str, Settings] = {
        "model": plan.agent.settings,
        **{name: plan.probes[name] for name in probes},
    }
    kept = {}
    for key, value in options.settings.items():
        scope, _, name = key.rpartition(".")
        typed = {
            repr(v): v
            for owner, settings in owners.items()
            if scope in ("", owner)
            for k, v in settings
            if k == name
        }
        if typed or (scope == "judge" and judged):
            kept[key] = typed.popitem()[1] if len(typed) == 1 else value
    return kept


def _remedy_table(spec: RemedySpec) -> Json:
    """A remedy as a TOML table. Each value has its parsed type, and is not the text that the user gave."""
    settings = spec.layer().settings
    return {"name": spec.name} | {key: getattr(settings, key, value) for key, value in spec.values.items()}


def _choice(search: FixResult, scenario: Scenario | None) -> GuardedChoice | None:
    for name, target in search.targets.items():
        if scenario and PROBES[name].scenario_kind:
            return guarded_choice(scenario)
        lists = {tuple(record.get("options", ())) for record in target.bare.records}
        if len(lists) == 1 and any(lists):
            return GuardedChoice(kind="actions", actions=list(lists.pop()))
    chooses_tools = any(PROBES[name].kind == "tools" and name != RULES for name in search.targets)
    return GuardedChoice(kind="tool") if chooses_tools else None


def _for_toml(value: Any, folder: Path, key: str = "") -> Any:
    """A value as TOML can hold it: nothing unset, paths relative to `folder`, and URLs without secrets."""
    if isinstance(value, dict):
        return {k: _for_toml(v, folder, k) for k, v in value.items() if v is not None and v != {}}
    if isinstance(value, list | tuple):
        return [_for_toml(item, folder) for item in value]
    if isinstance(value, Path):
        return Path(os.path.relpath(expand_user(value).resolve(), folder.resolve())).as_posix()
    return without_secrets(str(value)) if key.endswith("base_url") else value
