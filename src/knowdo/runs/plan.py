"""Options resolved into the exact settings of a model and its probes."""

from dataclasses import dataclass
from typing import Any

from knowdo.core.calls import Json
from knowdo.core.errors import InputError, unknown
from knowdo.core.settings import validated
from knowdo.files.paths import expanded
from knowdo.files.scenario import Scenario, read_scenario
from knowdo.models.registry import KINDS
from knowdo.models.settings import OPERATIONAL, HttpSettings, ModelSettings
from knowdo.probes.base import ProbeSettings
from knowdo.probes.registry import PROBES
from knowdo.runs.options import Options

MODEL_PRESETS: dict[str, Json] = {"quick": {}, "paper": {"temperature": 0.0}}
_FIXED_BY_SCENARIO = ("arms", "rewards", "means", "noise", "gap", "labels")


@dataclass(frozen=True)
class Plan:
    model: str
    model_settings: ModelSettings
    probes: dict[str, ProbeSettings]
    seed: int
    scenario: Scenario | None

    def stored(self) -> Json:
        """Everything in the plan that a result depends on."""
        scenario = self.scenario.model_dump() if self.scenario else None
        return {
            "model": self.model,
            "seed": self.seed,
            "model_settings": self.model_settings.model_dump(exclude=set(OPERATIONAL)),
            "scenario": scenario and {**scenario, "action_order": list(scenario["actions"])},
            "probes": {
                name: {"version": PROBES[name].version, **settings.model_dump()}
                for name, settings in self.probes.items()
            },
        }


def make_plan(model: str, options: Options) -> Plan:
    for name in options.probes:
        if name not in PROBES:
            raise unknown("probe", name, PROBES)
    if options.preset not in MODEL_PRESETS:
        raise unknown("preset", options.preset, MODEL_PRESETS)
    kind = KINDS[model.partition(":")[0]]
    if options.base_url and kind is not HttpSettings:
        raise InputError(f"--base-url is for openai:, responses: and anthropic: models, not for {model}.")
    scenario = read_scenario(expanded(options.scenario)) if options.scenario else None
    wanted = options.probes or (["bandit"] if scenario else PROBES)
    probes = [probe for probe in PROBES.values() if probe.name in wanted]

    fields = {"model": set(kind.model_fields), **{p.name: set(p.settings.model_fields) for p in probes}}
    values: dict[str, Json] = {probe.name: dict(probe.presets.get(options.preset, {})) for probe in probes}
    values["model"] = {k: v for k, v in MODEL_PRESETS[options.preset].items() if k in fields["model"]}
    given = {**({"samples": options.samples} if options.samples else {}), **options.settings}
    for key, value in sorted(given.items(), key=lambda item: "." in item[0]):
        _assign(key, value, fields, values)
        if scenario and key.rpartition(".")[2] in _FIXED_BY_SCENARIO:
            raise InputError(
                f"The setting {key!r} has no effect with --scenario. Change the scenario instead."
            )
    return Plan(
        model,
        validated(kind, values["model"], "Model setting"),
        {p.name: validated(p.settings, values[p.name], f"Setting of {p.name}") for p in probes},
        options.seed,
        scenario,
    )


def _assign(key: str, value: Any, fields: dict[str, set[str]], values: dict[str, Json]) -> None:
    """A plain key goes to everything that has it; `probe.key` to that probe alone."""
    scope, _, name = key.rpartition(".")
    if scope and scope not in fields:
        raise InputError(f"The setting {key!r} is for {scope!r}, which is not among: {', '.join(fields)}.")
    scopes = [scope] if scope else list(fields)
    owners = [owner for owner in scopes if name in fields[owner]]
    if not owners:
        raise unknown("setting", name, (field for owner in scopes for field in fields[owner]))
    for owner in owners:
        values[owner][name] = value
