"""From flags and `guard.toml` to what a guard runs. What cannot work is refused before it starts."""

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
from knowdo.data.files import expanded
from knowdo.data.scenario import read_scenario
from knowdo.guard.settings import GuardSettings
from knowdo.models.endpoint import endpoint, without_secrets
from knowdo.models.registry import KINDS, model_name
from knowdo.models.settings import (
    BaselineSettings,
    HttpSettings,
    InspectSettings,
    ModelSettings,
    OllamaSettings,
)
from knowdo.probes.registry import PROBES
from knowdo.remedies.stack import Layer
from knowdo.runs import options as stacks
from knowdo.runs.model_pool import ModelSpec
from knowdo.runs.options import GuardedChoice, Options, guarded_choice, merged
from knowdo.runs.plan import MODEL_PRESETS, check_choice, second_model

DEFAULT_FOLDER = Path("runs/guard")


@dataclass(frozen=True)
class GuardOptions:
    """What the user gave, in a form that can be handed to a worker."""

    model: str | None = None
    upstream: str | None = field(default=None, repr=False)
    config: Path | None = None
    remedies: Any = None
    settings: Mapping[str, Any] = field(default_factory=dict)
    out: Path | None = None


@dataclass(frozen=True)
class Setup:
    agent: ModelSpec
    """With a `base_url`, the upstream. Its settings are then those of the remedies' own calls."""
    settings: GuardSettings
    layers: tuple[Layer, ...]
    helpers: Mapping[str, ModelSpec]
    governed: GuardedChoice | None
    contexts: tuple[str, ...]
    folder: Path
    closed: bool
    """Replies to questions end on short answers. Otherwise a remedy that compares those is for the choice."""
    max_tokens: int | None = None
    """For the remedies' own calls, in place of the client's."""
    whole_host: bool = False
    """The upstream's URL was given with no path."""

    @property
    def refuses(self) -> bool:
        """Whether a request that cannot be guarded is turned away."""
        return self.settings.fail == "closed" and not self.settings.shadow

    def fitting(self, kind: Kind) -> tuple[Layer, ...]:
        return tuple(layer for layer in self.layers if kind in layer.remedy.fits)

    @cached_property
    def stack(self) -> str:
        return stacks.title({layer.remedy.name: stacks.stored(layer) for layer in self.layers})

    @property
    def about(self) -> str:
        target = without_secrets(self.agent.base_url) if self.agent.base_url else self.agent.model
        return f"{self.stack or 'No remedy'} in front of {target}{', in shadow' * self.settings.shadow}."


def configure(asked: GuardOptions) -> Setup:
    config = asked.config and expanded(asked.config)
    options = merged({"remedies": asked.remedies}, config)
    model, url = _target(asked, options)
    kind = KINDS[model.partition(":")[0]]
    given = dict(asked.settings)
    limit = token_limit(given.pop("max_tokens", options.settings.get("max_tokens")), "Setting")
    own, model_values = _split(given, kind)
    _check_filed(options, config)
    table = {key.replace("-", "_"): value for key, value in options.guard.items()}
    validated(GuardSettings, table, f"{config}, [guard]")
    settings = validated(GuardSettings, table | own, "Setting")
    agent = ModelSpec(model, validated(kind, _measured(options, kind) | model_values, "Model setting"), url)
    choice, contexts = _choice(options)
    specs = stacks.nested(map(stacks.spec, options.remedies))
    stacks.check_whole(specs)
    layers = tuple(spec.layer() for spec in specs)
    helpers = {
        spec.name: second
        for spec, layer in zip(specs, layers, strict=True)
        if (second := second_model(spec, layer, agent))
    }
    folder, closed = expanded(asked.out or DEFAULT_FOLDER), not choice or "reasoning" in options.probes
    whole_host = asked.upstream is not None and not urlsplit(asked.upstream.strip()).path.strip("/")
    setup = Setup(agent, settings, layers, helpers, choice, contexts, folder, closed, limit, whole_host)
    _check_fit(setup)
    return setup


def _target(asked: GuardOptions, options: Options) -> tuple[str, str | None]:
    if asked.model is not None and asked.upstream is not None:
        raise InputError("Give --upstream or --model, not both.")
    filed = options.model_named if options.model else ""
    remote = KINDS.get(filed.partition(":")[0]) is HttpSettings
    if asked.upstream is not None:
        return filed if remote else "openai:upstream", _base(asked.upstream, "--upstream")
    if asked.model is None and remote:
        at = endpoint(filed.partition(":")[0], options.base_url, "none")
        parts = urlsplit(at.url)
        return filed, _base(parts._replace(path=parts.path.removesuffix(at.wire.path)).geturl(), "base_url")
    if asked.model is None and not filed:
        raise InputError("Name what to guard: --upstream URL, or --model hf:NAME.")
    model = filed if asked.model is None else model_name(asked.model)
    if KINDS[model.partition(":")[0]] in (HttpSettings, OllamaSettings, InspectSettings, BaselineSettings):
        raise InputError(
            f"{model} cannot be served. Give --upstream URL for an API, or an hf:, gguf: or py: --model."
        )
    return model, None


def _base(url: str, name: str) -> str:
    """What stands in place of the guard's own /v1."""
    try:
        parts = urlsplit(endpoint("openai", url or " ", "none").url)
    except InputError:
        raise InputError(f"{name} is not a URL. Write it like http://localhost:8000/v1.") from None
    path = parts.path.removesuffix("/chat/completions").removesuffix("/responses").removesuffix("/messages")
    return parts._replace(path=path or "/v1").geturl()


def _split(given: Mapping[str, Any], kind: type[ModelSettings]) -> tuple[Json, Json]:
    """The guard's settings, and the model's."""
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


def _check_filed(options: Options, config: Path | None) -> None:
    """A `shadow` or `keep_text` in the wrong table must not pass unnoticed."""
    kinds = (*KINDS.values(), *(probe.settings for probe in PROBES.values()))
    known = {"base_url", "workers", *(name for kind in kinds for name in kind.model_fields)}
    for key in options.settings:
        if (name := key.rpartition(".")[2].replace("-", "_")) in GuardSettings.model_fields:
            raise InputError(f"{config}: move {name} from [settings] to a [guard] table.")
        if name not in known:
            raise InputError(f"{config}: [settings] has an unknown key {key!r}.")


def _measured(options: Options, kind: type[ModelSettings]) -> Json:
    """The model's settings in the file, if it is the same kind of model. The probes' are left."""
    if options.model and KINDS[options.model_named.partition(":")[0]] is not kind:
        return {}
    given = {**MODEL_PRESETS.get(options.preset, {}), **options.settings}
    named = {key.removeprefix("model."): given[key] for key in sorted(given, key=lambda key: "." in key)}
    return {name: value for name, value in named.items() if name in kind.model_fields}


def _choice(options: Options) -> tuple[GuardedChoice | None, tuple[str, ...]]:
    """A scenario is needed only for its contexts, or where the file does not spell the choice out."""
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


def _check_fit(setup: Setup) -> None:
    choice, choosing = setup.governed, setup.fitting("rewarded")
    if not choice and (idle := [layer for layer in choosing if "problem" not in layer.remedy.fits]):
        raise InputError(
            f"{idle[0].remedy.name} acts on a choice, and none is named. Give --config a file with a "
            "[choice] table, such as the guard.toml that knowdo fix writes."
        )
    if choosing and choice and not choice.actions and (gates := setup.fitting("tools")):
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
        if layer.remedy.check and choice and choice.actions:
            layer.remedy.check(layer.settings, tuple(choice.actions))
