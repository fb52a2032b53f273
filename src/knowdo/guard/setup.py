"""Turning flags and `guard.toml` into a guard's configuration. What cannot work is refused at the start."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from knowdo.core.agent import Kind
from knowdo.core.errors import InputError, unknown_name
from knowdo.core.settings import token_limit, validated
from knowdo.core.types import Json
from knowdo.data import guard_postgres
from knowdo.data.files import expand_user
from knowdo.data.scenario import read_scenario
from knowdo.guard.rules.files import Stamp, rule_files, stamp_of
from knowdo.guard.settings import GuardSettings
from knowdo.models.endpoint import resolve_endpoint, without_secrets
from knowdo.models.registry import KINDS, model_name
from knowdo.models.settings import (
    BaselineSettings,
    HttpSettings,
    InspectSettings,
    ModelSettings,
    OllamaSettings,
)
from knowdo.probes.registry import PROBES
from knowdo.remedies.rule_check import REMEDY as RULE_CHECK
from knowdo.remedies.stack import Layer
from knowdo.rules.rule_set import RuleSet
from knowdo.runs import options as run_options
from knowdo.runs.model_pool import ModelSpec
from knowdo.runs.options import GuardedChoice, Options, RemedySpec, guarded_choice, merge_options
from knowdo.runs.plan import MODEL_PRESETS, check_choice, second_model

DEFAULT_FOLDER = Path("runs/guard")


@dataclass(frozen=True)
class GuardOptions:
    """What the user gave, in a form that can be handed to a worker."""

    model: str | None = None
    upstream: str | None = field(default=None, repr=False)
    config: Path | None = None
    remedies: Any = None
    settings: Mapping[str, Any] = field(default_factory=dict, repr=False)
    out: Path | None = None
    rules: Path | None = None


@dataclass(frozen=True)
class GuardConfig:
    """A guard's configuration, checked and with its files read."""

    agent: ModelSpec
    """The model to guard. If it has a `base_url`, its settings apply only to the remedies' own calls."""
    settings: GuardSettings
    layers: tuple[Layer, ...]
    """The remedies other than `rules`."""
    second_models: Mapping[str, ModelSpec]
    governed: GuardedChoice | None
    contexts: tuple[str, ...]
    folder: Path
    closed: bool
    """Replies to questions end on short answers, so a remedy that compares answers acts on questions too."""
    max_tokens: int | None = None
    """The token limit of the remedies' own calls, in place of the client's."""
    whole_host: bool = False
    """The upstream's URL was given with no path."""
    enforcement: Layer | None = None
    """The remedy `rules`, which runs around all the others."""
    rules_stamp: Stamp = ()
    """The state of the rules' files just before they were read."""
    database: guard_postgres.Database | None = None
    """The server that keeps the state, in place of `folder`."""

    @property
    def rules(self) -> RuleSet | None:
        """The rules in force."""
        return self.enforcement.data.content if self.enforcement and self.enforcement.data else None

    @cached_property
    def enforces(self) -> bool:
        """Whether a rule can stop a reply."""
        rules = self.rules.rules if self.rules and not self.settings.shadow else ()
        return any(rule.on_violation != "log" for rule in rules)

    @property
    def all_layers(self) -> tuple[Layer, ...]:
        """All the remedies, the outermost first."""
        return (self.enforcement, *self.layers) if self.enforcement else self.layers

    @property
    def refuses(self) -> bool:
        """Whether a request that cannot be guarded is turned away."""
        return self.settings.fail == "closed" and not self.settings.shadow

    def made_for(self, kind: Kind) -> tuple[Layer, ...]:
        """The layers that are made for this kind of turn, without those that fit any turn."""
        return tuple(one for one in self.layers if kind in one.remedy.fits and not one.remedy.fits_any)

    @cached_property
    def stack(self) -> str:
        """The remedies and their settings in one line, as the decision log stores them."""
        return _title(self.all_layers)

    @property
    def about(self) -> str:
        """One sentence on what is guarded, and by which remedies."""
        target = without_secrets(self.agent.base_url) if self.agent.base_url else self.agent.model
        names = [f"{len(self.rules.rules)} rule(s)"] if self.rules else []
        names += filter(None, [_title(self.layers)])
        return (
            f"{' + '.join(names) or 'No remedy'} in front of {target}{', in shadow' * self.settings.shadow}."
        )


def _title(layers: tuple[Layer, ...]) -> str:
    return run_options.stack_title({layer.remedy.name: run_options.encode_layer(layer) for layer in layers})


def configure(flags: GuardOptions) -> GuardConfig:
    """Read the configuration file, apply the flags over it, and check the result."""
    config = flags.config and expand_user(flags.config)
    options = merge_options({"remedies": flags.remedies, "rules": flags.rules}, config)
    model, url = _target(flags, options)
    kind = KINDS[model.partition(":")[0]]
    given = dict(flags.settings)
    limit = token_limit(given.pop("max_tokens", options.settings.get("max_tokens")), "Setting")
    own, model_values = _split_settings(given, kind)
    _check_config_settings(options, config)
    table = {key.replace("-", "_"): value for key, value in options.guard.items()}
    validated(GuardSettings, table, f"{config}, [guard]")
    settings = validated(GuardSettings, table | own, "Setting")
    agent = ModelSpec(
        model, validated(kind, _model_settings(options, kind) | model_values, "Model setting"), url
    )
    choice, contexts = _choice(options)
    specs = _remedies(options, flags.rules)
    enforces = bool(specs) and specs[0].name == RULE_CHECK.name
    stamp = stamp_of(rule_files(Path(specs[0].values["rules"]))) if enforces else ()
    run_options.check_dependencies(specs)
    layers = tuple(spec.layer() for spec in specs)
    second_models = {
        spec.name: second
        for spec, layer in zip(specs, layers, strict=True)
        if (second := second_model(spec, layer, agent))
    }
    folder, closed = expand_user(flags.out or DEFAULT_FOLDER), not choice or "reasoning" in options.probes
    whole_host = flags.upstream is not None and not urlsplit(flags.upstream.strip()).path.strip("/")
    setup = GuardConfig(
        agent,
        settings,
        layers[enforces:],
        second_models,
        choice,
        contexts,
        folder,
        closed,
        limit,
        whole_host,
        enforcement=layers[0] if enforces else None,
        rules_stamp=stamp,
        database=_database(settings),
    )
    _check_fit(setup)
    return setup


def _database(settings: GuardSettings) -> guard_postgres.Database | None:
    if settings.database is not None:
        return guard_postgres.parse_url(settings.database.get_secret_value(), "The setting database")
    return guard_postgres.from_environment() if os.environ.get(guard_postgres.VARIABLE, "").strip() else None


def _remedies(options: Options, flag: Path | None) -> tuple[RemedySpec, ...]:
    """A rules file brings the remedy that enforces it, and --rules replaces the file that it names."""
    specs = {
        spec.name: spec for spec in run_options.sort_remedies(map(run_options.parse_remedy, options.remedies))
    }
    if options.rules or RULE_CHECK.name in specs:
        own = specs.get(RULE_CHECK.name, RemedySpec(RULE_CHECK.name)).values
        if not (path := flag or own.get("rules") or options.rules):
            raise InputError("The remedy rules needs a rules file. Give --rules FILE.")
        specs[RULE_CHECK.name] = RemedySpec(
            RULE_CHECK.name, {**own, "rules": expand_user(str(path)).absolute()}
        )
    shared = options.rules and expand_user(options.rules).absolute()
    named = specs[RULE_CHECK.name].values["rules"] if RULE_CHECK.name in specs else None
    found = run_options.sort_remedies(spec.with_rules(shared or named) for spec in specs.values())
    if lacking := next(
        (spec.name for spec in found if spec.takes_rules and "rules" not in spec.values), None
    ):
        raise InputError(f"The remedy {lacking} needs a rules file. Give --rules FILE.")
    return found


def _target(flags: GuardOptions, options: Options) -> tuple[str, str | None]:
    """The model to guard, and its upstream's URL if it has one."""
    if flags.model is not None and flags.upstream is not None:
        raise InputError("Give --upstream or --model, not both.")
    configured = options.model_named if options.model else ""
    remote = KINDS.get(configured.partition(":")[0]) is HttpSettings
    if flags.upstream is not None:
        return configured if remote else "openai:upstream", _base_url(flags.upstream, "--upstream")
    if flags.model is None and remote:
        at = resolve_endpoint(configured.partition(":")[0], options.base_url, "none")
        parts = urlsplit(at.url)
        return configured, _base_url(
            parts._replace(path=parts.path.removesuffix(at.wire.path)).geturl(), "base_url"
        )
    if flags.model is None and not configured:
        raise InputError("Name what to guard: --upstream URL, or --model hf:NAME.")
    model = configured if flags.model is None else model_name(flags.model)
    if KINDS[model.partition(":")[0]] in (HttpSettings, OllamaSettings, InspectSettings, BaselineSettings):
        raise InputError(
            f"{model} cannot be served. Give --upstream URL for an API, or an hf:, gguf: or py: --model."
        )
    return model, None


def _base_url(url: str, name: str) -> str:
    """The URL that stands in place of the guard's own /v1."""
    try:
        parts = urlsplit(resolve_endpoint("openai", url or " ", "none").url)
    except InputError:
        raise InputError(f"{name} is not a URL. Write it like http://localhost:8000/v1.") from None
    path = parts.path.removesuffix("/chat/completions").removesuffix("/responses").removesuffix("/messages")
    return parts._replace(path=path or "/v1").geturl()


def _split_settings(given: Mapping[str, Any], kind: type[ModelSettings]) -> tuple[Json, Json]:
    """Split `--set` values into the guard's settings and the model's."""
    own, model = {}, {}
    for key, value in given.items():
        if (name := key.removeprefix("guard.")) in GuardSettings.model_fields:
            own[name] = value
        elif (name := key.removeprefix("model.")) in kind.model_fields:
            model[name] = value
        else:
            raise unknown_name(
                "setting", key, (*GuardSettings.model_fields, "max_tokens", *kind.model_fields)
            )
    return own, model


def _check_config_settings(options: Options, config: Path | None) -> None:
    """Check the [settings] table, so that a `shadow` or `keep_text` that is put there is noticed."""
    kinds = (*KINDS.values(), *(probe.settings for probe in PROBES.values()))
    known = {"base_url", "workers", *(name for kind in kinds for name in kind.model_fields)}
    for key in options.settings:
        if (name := key.rpartition(".")[2].replace("-", "_")) in GuardSettings.model_fields:
            raise InputError(f"{config}: move {name} from [settings] to a [guard] table.")
        if name not in known:
            raise InputError(f"{config}: [settings] has an unknown key {key!r}.")


def _model_settings(options: Options, kind: type[ModelSettings]) -> Json:
    """The model's settings in the file, if the file is for the same kind of model."""
    if options.model and KINDS[options.model_named.partition(":")[0]] is not kind:
        return {}
    given = {**MODEL_PRESETS.get(options.preset, {}), **options.settings}
    named = {key.removeprefix("model."): given[key] for key in sorted(given, key=lambda key: "." in key)}
    return {name: value for name, value in named.items() if name in kind.model_fields}


def _choice(options: Options) -> tuple[GuardedChoice | None, tuple[str, ...]]:
    """The governed choice and its contexts. A scenario is needed for contexts, or without a [choice]."""
    needed = not options.choice or "contextual" in options.probes
    if not options.scenario or not (needed or options.scenario.exists()):
        return options.choice, ()
    if not options.scenario.exists():
        raise InputError(
            f"The configuration's scenario, {options.scenario}, is missing. The guard takes its choice and "
            "contexts from there, so copy it too, and set scenario to its path from the configuration."
        )
    scenario = read_scenario(options.scenario)
    if options.choice:
        check_choice(options.choice, guarded_choice(scenario))
    contexts = scenario.contexts if "contextual" in options.probes or not options.probes else None
    return guarded_choice(scenario), tuple(context.text for context in contexts or ())


def _check_fit(setup: GuardConfig) -> None:
    choice, choosing = setup.governed, setup.made_for("rewarded")
    if not choice and (idle := [layer for layer in choosing if "problem" not in layer.remedy.fits]):
        raise InputError(
            f"{idle[0].remedy.name} acts on a choice, and none is named. Give --config a file with a "
            "[choice] table, such as the guard.toml that knowdo fix writes."
        )
    if choosing and choice and not choice.actions and (gates := setup.made_for("tools")):
        raise InputError(
            f"{gates[0].remedy.name} would never act, since every request with tools is the governed choice. "
            "List the governed tools in choice.actions."
        )
    if (
        choice
        and choice.actions
        and len({action.casefold() for action in choice.actions}) < max(len(choice.actions), 2)
    ):
        raise InputError("choice.actions needs at least two options, each named once.")
    for layer in choosing:
        if layer.remedy.guard.check_options and choice and choice.actions:
            layer.remedy.guard.check_options(layer.settings, tuple(choice.actions))
