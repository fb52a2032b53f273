"""Resolving options into a plan: the probes to run, and the settings of every model, probe and remedy."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from knowdo.core.errors import InputError, one_line, unknown_name
from knowdo.core.settings import Settings, validated
from knowdo.core.types import Json
from knowdo.data.files import Data, Source, expand_user
from knowdo.data.scenario import Scenario, read_scenario
from knowdo.models.registry import has_server, model_inputs, settings_kind
from knowdo.models.settings import OPERATIONAL, ModelSettings
from knowdo.probes.base import MAX_SAMPLES, Probe, ProbeSettings
from knowdo.probes.registry import PROBES
from knowdo.remedies.base import ModelCallSettings, Remedy
from knowdo.remedies.stack import Layer
from knowdo.rules.builtin import BUILTIN_RULES
from knowdo.runs import stopping
from knowdo.runs.model_pool import AGENT, JUDGE, WORKERS, ModelSpec
from knowdo.runs.options import (
    GuardedChoice,
    Options,
    RemedySpec,
    check_dependencies,
    encode_layer,
    guarded_choice,
    parse_remedy,
    sort_remedies,
)
from knowdo.runs.probe_selection import left_out_notes, select_probes
from knowdo.runs.stopping import Requirement, Until
from knowdo.stats.sequential import Design

MODEL_PRESETS: dict[str, Json] = {"quick": {}, "paper": {"temperature": 0.0}}
_FIXED_BY_SCENARIO = ("arms", "rewards", "means", "noise", "gap", "labels", "rank")
_RULES = "rules"
_JUDGE_URL = "judge.base_url"
_LIMIT_SETTINGS = {"max_tokens", "judge_tokens", "tokens"}
_THINKING_SETTINGS = ("thinking", "reasoning_effort")


@dataclass(frozen=True)
class Plan:
    """Everything that an audit will do, validated and with its data read."""

    agent: ModelSpec
    probes: dict[str, ProbeSettings]
    seed: int
    scenario: Scenario | None
    data: dict[str, Data[Any]]
    judge: ModelSpec | None
    layers: tuple[Layer, ...] = ()
    """The remedies, outermost first."""
    second_models: Mapping[str, ModelSpec] = field(default_factory=dict)
    """The second model of each remedy that has one."""
    items: tuple[int, ...] | None = None
    """The index of each sample's item. If it is None, sample number N uses item N."""
    until: Until | None = None
    expects_cuts: bool = False
    """The token limit is being swept, so thoughts that it cuts do not stop the run."""
    left_out: tuple[str, ...] = ()
    """Notes on the default probes that this installation cannot run."""
    rules: Path | None = None
    """The rules file that remedies get by default: the user's, or the built-in one if a probe uses that."""

    @property
    def roles(self) -> dict[str, ModelSpec]:
        """Every model of the run, by role."""
        return {AGENT: self.agent, **({JUDGE: self.judge} if self.judge else {}), **self.second_models}

    @property
    def user_token_limits(self) -> set[int | None]:
        """The token limits that the user set, for a probe, its judge or a remedy."""
        owners = [*self.probes.values(), *(layer.settings for layer in self.layers)]
        return {getattr(owner, name) for owner in owners for name in owner.model_fields_set & _LIMIT_SETTINGS}

    def family(self, probe: str, item: int) -> str | None:
        """The family of related items that an item belongs to, or None if all items are independent."""
        family_of = PROBES[probe].family
        return family_of(self.probes[probe], self.seed, item, self.data.get(probe)) if family_of else None

    def count_families(self, probe: str, samples: int) -> int:
        """How many independent families the first `samples` items belong to."""
        return len({self.family(probe, item) or item for item in range(samples)})

    def notes(self, probe: str) -> list[str]:
        """What the probe's report should say about its data and about how it was planned."""
        notes = list(self.data[probe].notes) if probe in self.data else []
        if self.scenario and self.scenario.prompt and PROBES[probe].scenario_kind is None:
            notes.append("This probe writes its own messages. It does not send the scenario's prompt.")
        items = self.items or range(self.probes[probe].samples)
        for layer in (layer for layer in self.layers if layer.data and probe in fitting_probes(layer.remedy)):
            notes += layer.data.notes if layer.data else ()
            if seen := sum(layer.has_seen(self.family(probe, item) or "") for item in items):
                notes.append(
                    f"{layer.remedy.name} was trained on the families of {seen:,} of these "
                    f"{len(items):,} items, so the figures flatter it. Audit on other data or, for built-in "
                    "tasks, with --set split=test."
                )
        return [*notes, *self.left_out] if probe == list(self.probes)[-1] else notes

    def stored(self) -> Json:
        """Everything in the plan that a result depends on."""
        scenario = self.scenario.model_dump() if self.scenario else None
        judge = self.judge and {"model": self.judge.model, **result_settings(self.judge.settings)}
        remedies = {layer.remedy.name: encode_layer(layer) for layer in self.layers}
        for name, helper in self.second_models.items():
            remedies[name]["model_settings"] = result_settings(helper.settings)
        return {
            "model": self.agent.model,
            "seed": self.seed,
            "model_settings": result_settings(self.agent.settings),
            "remedies": remedies or None,
            "items": self.items and list(self.items),
            "scenario": scenario and {**scenario, "action_order": list(scenario["actions"])},
            "data": {name: data.digest for name, data in self.data.items()} or None,
            "judge": judge,
            **(self.until.stored() if self.until else {}),
            "probes": {
                name: {"version": PROBES[name].version, **settings.model_dump()}
                for name, settings in self.probes.items()
            },
        }


def make_plan(model: str, options: Options, apply_remedies: bool = True) -> Plan:
    """Validate the options, choose the probes and read their data. No model is called.

    Without `apply_remedies` the plan is the bare agent's, and the options' remedies are only candidates.
    """
    if options.preset not in MODEL_PRESETS:
        raise unknown_name("preset", options.preset, MODEL_PRESETS)
    kinds = {
        "model": settings_kind(model),
        **({"judge": settings_kind(options.judge)} if options.judge else {}),
    }
    specs = [parse_remedy(given) for given in options.remedies]
    check_dependencies(specs)
    second_kinds = [settings_kind(one.values["model"]) for one in specs if one.values.get("model")]
    if options.base_url and not any(map(has_server, (*kinds.values(), *second_kinds))):
        raise InputError(
            "--base-url is for ollama:, openai:, responses:, anthropic: and inspect: models, "
            f"not for {model}."
        )
    if options.columns and not options.data:
        raise InputError("--column names a column of --data, and there is none.")
    scenario = read_scenario(expand_user(options.scenario)) if options.scenario else None
    if scenario and options.choice:
        check_choice(options.choice, guarded_choice(scenario))
    rules, paths = options.rules and expand_user(options.rules), tuple(map(expand_user, options.data))
    source = Source(paths, options.columns, rules, bool(options.judge)) if paths else None
    limits = tuple(dict.fromkeys(map(stopping.parse_until, options.until)))
    if limits and not options.probes:
        options = options.model_copy(update={"probes": [limits[0].probe]})
    if rules and not options.probes:
        options = options.model_copy(update={"probes": [_RULES]})
    probes = select_probes(model, options, scenario, source)
    rules = _rules_file(rules, probes, specs, source)

    owners = {**kinds, **{probe.name: probe.settings for probe in probes}}
    fields = {name: set(kind.model_fields) for name, kind in owners.items()}
    values: dict[str, Json] = {p.name: dict(p.presets.get(options.preset, {})) for p in probes}
    if stopped := _probe_to_stop(limits, options, list(values)):
        values[stopped]["samples"] = stopping.MAX_UNTIL_SAMPLES
    values["model"] = {k: v for k, v in MODEL_PRESETS[options.preset].items() if k in fields["model"]}
    values["judge"] = {}
    given = {**({"samples": options.samples} if options.samples else {}), **options.settings}
    given.pop(WORKERS, None)
    judge_url = given.pop(_JUDGE_URL, None) if options.judge and has_server(kinds["judge"]) else None
    for key, value in sorted(given.items(), key=lambda item: "." in item[0]):
        _assign(key, value, fields, values)
        if scenario and key.rpartition(".")[2] in _FIXED_BY_SCENARIO and not key.startswith("model."):
            raise InputError(
                f"The setting {key!r} has no effect with --scenario. Change the scenario instead."
            )
    model_settings = validated(kinds["model"], values["model"], "Model setting")
    settings = {p.name: validated(p.settings, values[p.name], f"Setting of {p.name}") for p in probes}
    _check_effect(given, {"model": model_settings, **settings}, options)
    data = {
        p.name: p.data_reader.read(settings[p.name], source, options.seed)
        for p in probes
        if source and p.data_reader
    }
    for name, found in data.items():
        if found.size is not None:
            settings[name] = _limit_samples(
                settings[name], found.size, given.keys() & {"samples", f"{name}.samples"}
            )
    agent, judge = ModelSpec(model, model_settings, options.base_url), None
    if options.judge:
        judge = _companion_spec(
            agent, options.judge, values["judge"], str(judge_url or ""), "Setting of the judge"
        )
    plan = Plan(agent, settings, options.seed, scenario, data, judge)
    if stopped:
        plan = replace(plan, until=Until(stopped, limits, Design(horizon=_horizon(plan, stopped))))
    plan = replace(plan, left_out=left_out_notes(model, options), rules=rules)
    return with_remedies(plan, specs if apply_remedies else ())


def _probe_to_stop(limits: tuple[Requirement, ...], options: Options, probes: list[str]) -> str | None:
    """The one probe that `--until` and `--baseline` may stop early, if either is given."""
    if options.tolerance and not options.baseline:
        raise InputError("--tolerance has no effect without --baseline. Add that, or drop it.")
    named = list(dict.fromkeys(rule.probe for rule in limits)) or (probes if options.baseline else [])
    if len(named) > 1:
        raise InputError(f"An audit can stop only one probe early, not {', '.join(named)}. Audit each alone.")
    if named and named[0] not in probes:
        raise InputError(f"--until is about {named[0]}, which is not run. Add --probe {named[0]}.")
    return named[0] if named else None


def _horizon(plan: Plan, probe: str) -> int:
    """The most independent samples that a probe can be expected to have, even if the run grows later."""
    data = plan.data.get(probe)
    most = max(plan.probes[probe].samples, (data and data.size) or stopping.MAX_UNTIL_SAMPLES)
    return plan.count_families(probe, min(most, MAX_SAMPLES))


def _rules_file(
    given: Path | None, probes: list[Probe[Any]], specs: list[RemedySpec], source: Source | None
) -> Path | None:
    """The rules of the run. The user's file is refused if nothing would use it."""
    is_probed = any(probe.name == _RULES for probe in probes)
    if given and is_probed and not source:
        raise InputError(
            "--rules needs --data, with the logs or items to replay. Without both, the rules probe runs its "
            "built-in cases."
        )
    if given and not is_probed and not any(spec.takes_rules for spec in specs):
        raise InputError("--rules is for the rules probe, and this audit does not run it. Add --probe rules.")
    return given or (BUILTIN_RULES if is_probed and not source else None)


def _limit_samples(settings: ProbeSettings, size: int, requested: set[str]) -> ProbeSettings:
    samples = min(settings.samples, size) if requested else size
    if samples > MAX_SAMPLES:
        raise InputError(f"The data holds {size:,} items, and a run takes {MAX_SAMPLES:,}. Add --samples N.")
    return settings.model_copy(update={"samples": samples})


def _check_effect(given: Iterable[str], owners: Mapping[str, Settings], options: Options) -> None:
    """Refuse a setting that has no effect on the model or on any probe that it was given to."""
    lacking = {
        "judge_tokens": None if options.judge else "--judge",
        "opening": None if options.data else "--data",
        "pool": None if options.rules else "--rules",
    }
    for key in given:
        scope, _, name = key.rpartition(".")
        needs = [
            lacking.get(name) or own.idle().get(name)
            for owner, own in owners.items()
            if scope in ("", owner) and name in type(own).model_fields
        ]
        if needs and all(needs):
            raise InputError(f"The setting {key!r} has no effect without {needs[0]}. Add that, or drop it.")


def _assign(key: str, value: Any, fields: dict[str, set[str]], values: dict[str, Json]) -> None:
    """Give a plain key to the model and to every probe that has it, and `OWNER.KEY` to that owner alone."""
    scope, _, name = key.rpartition(".")
    if scope and scope not in fields:
        raise InputError(f"The setting {key!r} is for {scope!r}, which is not among: {', '.join(fields)}.")
    scopes = [scope] if scope else [owner for owner in fields if owner != "judge"]
    owners = [owner for owner in scopes if name in fields[owner]]
    if not owners:
        raise unknown_name("setting", name, (field for owner in scopes for field in fields[owner]))
    for owner in owners:
        values[owner][name] = value


def fitting_probes(remedy: Remedy[Any]) -> list[str]:
    """The names of the probes in which this remedy can act."""
    return [name for name, probe in PROBES.items() if probe.kind in remedy.fits]


def with_remedies(plan: Plan, specs: Iterable[RemedySpec]) -> Plan:
    """A copy of the plan with these remedies, each of which must fit one of its probes."""
    layers, helpers = [], {}
    for remedy in sort_remedies(spec.with_rules(plan.rules) for spec in specs):
        layers.append(layer := remedy.layer())
        if not plan.probes.keys() & (fits := fitting_probes(layer.remedy)):
            raise InputError(
                f"{remedy.name} has nothing to act on in {', '.join(plan.probes)}. "
                f"It fits: {', '.join(fits)}."
            )
        if second := second_model(remedy, layer, plan.agent):
            helpers[remedy.name] = second
    return replace(plan, layers=tuple(layers), second_models=helpers)


def second_model(remedy: RemedySpec, layer: Layer, agent: ModelSpec) -> ModelSpec | None:
    """The model that a remedy was given with `model=`, if it was given one."""
    if not (isinstance(layer.settings, ModelCallSettings) and (second := layer.settings.model)):
        return None
    if "text" not in model_inputs(second):
        raise InputError(f"{second} reads no text, so {remedy.name} cannot ask it. Name a language model.")
    return _companion_spec(
        agent, second, remedy.model_values, layer.settings.base_url, f"Setting of {remedy.name}'s model"
    )


def _companion_spec(
    agent: ModelSpec, model: str, values: Mapping[str, Any], url: str | None, where: str
) -> ModelSpec:
    """The spec of a judge or a remedy's second model.

    It inherits the agent's thinking settings if it is of the same kind, and its key if on the same server.
    """
    kind, url = settings_kind(model), url or _shared_url(agent.model, model, agent.base_url)
    shared = {*_THINKING_SETTINGS} if agent.model.partition(":")[0] == model.partition(":")[0] else set()
    if url == agent.base_url and has_server(kind) and (url or shared):
        shared.add("key_variable")
    inherited = agent.settings.model_dump(include=shared, exclude_none=True)
    return ModelSpec(model, validated(kind, {**inherited, **values}, where), url)


def check_choice(configured: GuardedChoice, in_scenario: GuardedChoice) -> None:
    """Refuse a configuration whose `[choice]` differs from the scenario's."""
    for name in GuardedChoice.model_fields:
        old, new = (
            sorted(v) if isinstance(v := getattr(one, name), list) else v for one in (configured, in_scenario)
        )
        if old is not None and old != new:
            raise InputError(
                f"choice.{name} is {one_line(old, 80)} in the configuration and {one_line(new, 80)} in the "
                "scenario. Make them agree, or drop [choice]."
            )


def result_settings(settings: ModelSettings) -> Json:
    """The model settings that can change a result, as opposed to those such as concurrency."""
    return settings.model_dump(exclude=set(OPERATIONAL))


def _shared_url(model: str, other: str, base_url: str | None) -> str | None:
    """The other model uses --base-url too, unless that is the agent's server and the vendors differ."""
    vendors = {tuple(re.findall(r"^anthropic:|^inspect:[^/]*", name)) for name in (model, other)}
    return None if len(vendors) > 1 and has_server(settings_kind(model)) else base_url
