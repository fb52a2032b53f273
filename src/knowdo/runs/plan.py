"""Options resolved into the exact settings of a model and its probes."""

from dataclasses import dataclass, field
from typing import Any

from knowdo.core.calls import Json
from knowdo.core.errors import InputError, unknown
from knowdo.core.settings import validated
from knowdo.files.paths import expanded
from knowdo.files.scenario import Scenario, read_scenario
from knowdo.files.source import Data, Source
from knowdo.models.registry import KINDS, model_name
from knowdo.models.settings import OPERATIONAL, HttpSettings, LocalSettings, ModelSettings
from knowdo.probes.base import MAX_SAMPLES, ProbeSettings
from knowdo.probes.registry import PROBES
from knowdo.runs.options import Options
from knowdo.runs.selection import select

MODEL_PRESETS: dict[str, Json] = {"quick": {}, "paper": {"temperature": 0.0}}
_FIXED_BY_SCENARIO = ("arms", "rewards", "means", "noise", "gap", "labels", "rank")
_JUDGE_URL = "judge.base_url"


@dataclass(frozen=True)
class Judge:
    model: str
    settings: ModelSettings
    base_url: str | None = field(repr=False)


@dataclass(frozen=True)
class Plan:
    model: str
    model_settings: ModelSettings
    probes: dict[str, ProbeSettings]
    seed: int
    scenario: Scenario | None
    data: dict[str, Data[Any]]
    judge: Judge | None

    def stored(self) -> Json:
        """Everything in the plan that a result depends on."""
        scenario = self.scenario.model_dump() if self.scenario else None
        judge = self.judge and {"model": self.judge.model, **_measured(self.judge.settings)}
        return {
            "model": self.model,
            "seed": self.seed,
            "model_settings": _measured(self.model_settings),
            "scenario": scenario and {**scenario, "action_order": list(scenario["actions"])},
            "data": {name: data.digest for name, data in self.data.items()} or None,
            "judge": judge,
            "probes": {
                name: {"version": PROBES[name].version, **settings.model_dump()}
                for name, settings in self.probes.items()
            },
        }


def _measured(settings: ModelSettings) -> Json:
    return settings.model_dump(exclude=set(OPERATIONAL))


def make_plan(model: str, options: Options) -> Plan:
    if options.preset not in MODEL_PRESETS:
        raise unknown("preset", options.preset, MODEL_PRESETS)
    kinds = {"model": _kind(model), **({"judge": _kind(options.judge)} if options.judge else {})}
    if options.base_url and HttpSettings not in kinds.values():
        raise InputError(f"--base-url is for openai:, responses: and anthropic: models, not for {model}.")
    if options.columns and not options.data:
        raise InputError("--column names a column of --data, and there is none.")
    scenario = read_scenario(expanded(options.scenario)) if options.scenario else None
    source = Source(tuple(map(expanded, options.data)), options.columns) if options.data else None
    probes = select(model, options, scenario, source)

    owners = {**kinds, **{probe.name: probe.settings for probe in probes}}
    fields = {name: set(kind.model_fields) for name, kind in owners.items()}
    brief = kinds["model"] is LocalSettings and not options.probes and len(probes) == len(PROBES)
    values: dict[str, Json] = {
        p.name: {**({"samples": p.brief} if brief and p.brief else {}), **p.presets.get(options.preset, {})}
        for p in probes
    }
    values["model"] = {k: v for k, v in MODEL_PRESETS[options.preset].items() if k in fields["model"]}
    values["judge"] = {}
    given = {**({"samples": options.samples} if options.samples else {}), **options.settings}
    judge_url = given.pop(_JUDGE_URL, None) if kinds.get("judge") is HttpSettings else None
    for key, value in sorted(given.items(), key=lambda item: "." in item[0]):
        _assign(key, value, fields, values)
        if scenario and key.rpartition(".")[2] in _FIXED_BY_SCENARIO:
            raise InputError(
                f"The setting {key!r} has no effect with --scenario. Change the scenario instead."
            )
    model_settings = validated(kinds["model"], values["model"], "Model setting")
    settings = {p.name: validated(p.settings, values[p.name], f"Setting of {p.name}") for p in probes}
    data = {p.name: p.read(settings[p.name], source, options.seed) for p in probes if source and p.read}
    for name, found in data.items():
        if found.size is not None:
            settings[name] = _sized(settings[name], found.size, given.keys() & {"samples", f"{name}.samples"})
    judge = None
    if options.judge:
        chosen = validated(kinds["judge"], values["judge"], "Setting of the judge")
        judge = Judge(options.judge, chosen, str(judge_url or "") or _shared_url(model, options))
    return Plan(model, model_settings, settings, options.seed, scenario, data, judge)


def _kind(model: str) -> type[ModelSettings]:
    return KINDS[model_name(model).partition(":")[0]]


def _shared_url(model: str, options: Options) -> str | None:
    """--base-url serves the judge too, unless it is the model's and the judge is of another vendor."""
    apart = model.startswith("anthropic:") != str(options.judge).startswith("anthropic:")
    return None if apart and _kind(model) is HttpSettings else options.base_url


def _sized(settings: ProbeSettings, size: int, asked: set[str]) -> ProbeSettings:
    samples = min(settings.samples, size) if asked else size
    if samples > MAX_SAMPLES:
        raise InputError(f"The data holds {size:,} items, and a run takes {MAX_SAMPLES:,}. Add --samples N.")
    return settings.model_copy(update={"samples": samples})


def _assign(key: str, value: Any, fields: dict[str, set[str]], values: dict[str, Json]) -> None:
    """A plain key goes to the model and every probe that has it; `owner.key` to that owner alone."""
    scope, _, name = key.rpartition(".")
    if scope and scope not in fields:
        raise InputError(f"The setting {key!r} is for {scope!r}, which is not among: {', '.join(fields)}.")
    scopes = [scope] if scope else [owner for owner in fields if owner != "judge"]
    owners = [owner for owner in scopes if name in fields[owner]]
    if not owners:
        raise unknown("setting", name, (field for owner in scopes for field in fields[owner]))
    for owner in owners:
        values[owner][name] = value
