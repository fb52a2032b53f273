"""What the user asked for, read from arguments and a configuration file, and the remedies that they name."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from os import PathLike
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import AliasChoices, Field, field_validator, model_validator

from knowdo.core.errors import InputError, one_line, unknown_name
from knowdo.core.settings import Settings, validated
from knowdo.core.types import Json
from knowdo.data.files import expand_user, read_toml
from knowdo.data.scenario import Scenario
from knowdo.models.registry import DEFAULT_MODEL, KINDS, model_name
from knowdo.probes.base import MAX_SAMPLES
from knowdo.remedies.registry import REMEDIES
from knowdo.remedies.stack import Layer

_MODEL_PREFIX = "model."
_NEXT_KEY = re.compile(r"\s*[,:]\s*(?=[A-Za-z][\w.-]*=)")
_PATH_OPTIONS = ("scenario", "rules", "baseline", "out")
_MAX_SWEEP_VALUES = 32


class GuardedChoice(Settings):
    """The choice that a configuration file's remedies were tested on, and that a guard applies them to."""

    kind: Literal["argument", "tool", "actions"]
    """Whether the choice is a tool's enum argument, which tool is called, or an action named in text."""
    tool: str | None = None
    argument: str | None = None
    actions: list[str] | None = None
    """Unset for a choice among whatever tools a request offers."""

    @model_validator(mode="after")
    def _check_fields(self) -> Self:
        if (self.kind == "argument") != bool(self.tool) or bool(self.tool) != bool(self.argument):
            raise ValueError('tool and argument belong together, and with kind = "argument"')
        if self.kind != "tool" and not self.actions:
            raise ValueError("actions must list the options")
        return self


def guarded_choice(scenario: Scenario) -> GuardedChoice:
    """The choice that a scenario describes."""
    actions = list(scenario.actions)
    if tool := scenario.tool:
        return GuardedChoice(kind="argument", tool=tool.name, argument=tool.argument, actions=actions)
    return GuardedChoice(kind="tool" if scenario.tools else "actions", actions=actions)


class Options(Settings):
    """The options of `audit` and `fix`, which are also the keys of a configuration file."""

    format: Literal[1] = 1
    model: str | None = None
    probes: list[str] = Field(default_factory=list)
    remedies: list[str | dict[str, Any]] = Field(
        default_factory=list, repr=False, validation_alias=AliasChoices("remedies", "with")
    )
    choice: GuardedChoice | None = None
    guard: dict[str, Any] = Field(default_factory=dict)
    """The settings of `serve`. An audit ignores them."""
    scenario: Path | None = None
    rules: Path | None = None
    data: list[Path] = Field(default_factory=list)
    columns: dict[str, str] = Field(default_factory=dict)
    judge: str | None = None
    base_url: str | None = Field(None, repr=False)
    samples: int | None = Field(None, ge=1, le=MAX_SAMPLES)
    seed: int = 0
    preset: str = "quick"
    settings: dict[str, Any] = Field(default_factory=dict)
    sweep: dict[str, list[str]] | None = None
    """One key and its values."""
    until: list[str] = Field(default_factory=list)
    baseline: Path | None = None
    tolerance: float | None = Field(None, gt=0, le=1)
    ray: str | None = Field(None, min_length=1)
    out: Path | None = None
    max_calls: int | None = Field(None, ge=0)
    max_tokens_total: int | None = Field(None, ge=0)

    @property
    def model_named(self) -> str:
        """The name of the model to audit, or of the default model."""
        return model_name(DEFAULT_MODEL if self.model is None else self.model)

    @field_validator("probes", mode="before")
    @classmethod
    def _one_or_many(cls, value: Any) -> Any:
        return [name.strip() for name in value.split(",")] if isinstance(value, str) else value

    @field_validator("remedies", mode="before")
    @classmethod
    def _one_or_many_remedies(cls, value: Any) -> Any:
        return [value] if isinstance(value, str | Mapping) else value

    @field_validator("until", mode="before")
    @classmethod
    def _one_or_many_rules(cls, value: Any) -> Any:
        return [value] if isinstance(value, str) else value

    @field_validator("data", mode="before")
    @classmethod
    def _one_or_many_paths(cls, value: Any) -> Any:
        paths = [value] if isinstance(value, str | PathLike) else value
        if isinstance(paths, list | tuple) and (not paths or "" in paths):
            raise ValueError("names no file")
        return paths

    @field_validator("sweep", mode="before")
    @classmethod
    def _key_and_values(cls, given: Any) -> Any:
        if isinstance(given, str):
            name, _, text = given.partition("=")
            given = {name: text.split(",")}
        key, values = (
            next(iter(given.items())) if isinstance(given, Mapping) and len(given) == 1 else ("", ())
        )
        texts = list(map(_as_text, values)) if isinstance(values, list | tuple | range) else []
        if (
            not str(key).strip()
            or not all(texts)
            or not 2 <= len({*texts}) == len(texts) <= _MAX_SWEEP_VALUES
        ):
            raise ValueError(
                f"must be one key with 2 to {_MAX_SWEEP_VALUES} different values, such as arms=5,10,20"
            )
        return {str(key).strip(): texts}

    @field_validator("settings")
    @classmethod
    def _dotted(cls, settings: dict[str, Any]) -> dict[str, Any]:
        """TOML reads `bandit.arms = 5` as a nested table, so flatten it to its dotted name again."""
        flat = {}
        for name, value in settings.items():
            if isinstance(value, dict) and name.rpartition(".")[2] not in ("extra", "arguments"):
                flat.update({f"{name}.{inner}": item for inner, item in value.items()})
            else:
                flat[name] = value
        return flat


def merge_options(given: Mapping[str, Any], config: Path | None) -> Options:
    """Combine arguments with a configuration file.

    An argument that is not None overrides the file. Paths in the file are relative to the file.
    """
    arguments = validated(Options, {k: v for k, v in given.items() if v is not None}, "Option")
    if config is None:
        return arguments
    from_file = validated(
        Options, {k.replace("-", "_"): v for k, v in read_toml(config).items()}, str(config)
    )
    paths: dict[str, Any] = {
        n: config.parent / expand_user(path) for n in _PATH_OPTIONS if (path := getattr(from_file, n))
    }
    paths["data"] = [config.parent / expand_user(path) for path in from_file.data]
    paths["remedies"] = [
        {
            "name": one.name,
            **one.values,
            **{k: config.parent / expand_user(str(one.values[k])) for k in one.paths()},
        }
        for one in map(parse_remedy, from_file.remedies)
    ]
    overrides = {name: getattr(arguments, name) for name in arguments.model_fields_set}
    # A setting that is given for all probes also overrides what the file sets for one probe.
    unscoped = {*arguments.settings, *(["samples"] if arguments.samples else [])}
    kept = {k: v for k, v in from_file.settings.items() if k.rpartition(".")[2] not in unscoped}
    return from_file.model_copy(update={**paths, **overrides, "settings": {**kept, **arguments.settings}})


def _as_text(value: Any) -> str:
    if isinstance(value, list | tuple):
        return "+".join(map(_as_text, value))
    return str(value).lower() if isinstance(value, bool) else str(value).strip()


@dataclass(frozen=True)
class RemedySpec:
    """A remedy and its settings as the user wrote them, not yet validated."""

    name: str
    values: Mapping[str, Any] = field(default_factory=dict, repr=False)

    @property
    def model_values(self) -> Json:
        """The settings of the remedy's second model, which are written as `model.KEY`."""
        return {
            k.removeprefix(_MODEL_PREFIX): v for k, v in self.values.items() if k.startswith(_MODEL_PREFIX)
        }

    @property
    def takes_rules(self) -> bool:
        """Whether the remedy has a setting that names a rules file."""
        return "rules" in REMEDIES[self.name].settings.model_fields

    def with_rules(self, path: Path | None) -> "RemedySpec":
        """The remedy with this rules file, if it takes one and names none of its own."""
        is_needed = path and self.takes_rules
        return RemedySpec(self.name, {"rules": path, **self.values}) if is_needed else self

    def layer(self) -> Layer:
        """Validate the settings and read the files that they name."""
        remedy = REMEDIES[self.name]
        own = {key: value for key, value in self.values.items() if not key.startswith(_MODEL_PREFIX)}
        if self.values and not remedy.settings.model_fields:
            raise InputError(f"{self.name} has no settings. Write --with {self.name}.")
        settings = validated(remedy.settings, own, f"Setting of {self.name}")
        if not own.get("model") and (self.model_values or own.get("base_url")):
            raise InputError(f"{self.name} has settings for a second model, and no model=. Name one.")
        if idle := next((key for key in own if key in settings.idle()), None):
            raise InputError(
                f"{self.name}'s {idle} has no effect without {settings.idle()[idle]}. Set that, or drop it."
            )
        return Layer(remedy, settings, remedy.files.read(settings) if remedy.files else None)

    def paths(self) -> list[str]:
        """The keys whose values name files."""
        fields = REMEDIES[self.name].settings.model_fields
        return [key for key in self.values if key in fields and fields[key].annotation == Path | None]


def parse_remedy(given: str | Mapping[str, Any]) -> RemedySpec:
    """Parse a remedy that is written as `name:key=value,key=value`, or as a table with a `name`."""
    if isinstance(given, str):
        name, _, rest = given.partition(":")
        values: dict[str, Any] = {}
        for pair in _NEXT_KEY.split(rest.strip()) if rest.strip() else ():
            key, equals, value = pair.partition("=")
            if not equals:
                raise InputError(
                    f"Cannot read --with {one_line(given, 80)!r}. Write NAME or NAME:KEY=VALUE,KEY=VALUE."
                )
            values[key.strip()] = value.strip()
    elif "name" not in given:
        raise InputError('A remedy\'s table needs a name, as in { name = "explore", budget = 0.3 }.')
    else:
        name, values = str(given["name"]), {k: v for k, v in given.items() if k != "name"}
    if (name := name.strip().replace("_", "-")) not in REMEDIES:
        raise unknown_name("remedy", name, REMEDIES)
    return RemedySpec(name, {key.replace("-", "_"): value for key, value in values.items()})


def sort_remedies(specs: Iterable[RemedySpec]) -> tuple[RemedySpec, ...]:
    """Sort remedies into the registry's order, so that a stack is the same however it is written."""
    found = sorted(specs, key=lambda one: list(REMEDIES).index(one.name))
    names = [one.name for one in found]
    if repeated := next((name for name in names if names.count(name) > 1), None):
        raise InputError(f"{repeated} is given twice. Give all its settings at once, as {repeated}:a=1,b=2.")
    return tuple(found)


def check_dependencies(specs: Sequence[RemedySpec]) -> None:
    """Refuse a stack in which a remedy lacks another that it depends on."""
    remedies = [REMEDIES[one.name] for one in specs]
    for remedy in remedies:
        if remedy.cost.needs_slow_remedy and not any(other.cost.is_slow for other in remedies):
            slow = ", ".join(name for name, other in REMEDIES.items() if other.cost.is_slow)
            raise InputError(f"{remedy.name} needs a slow remedy for hard cases. Add --with one of: {slow}.")


def encode_layer(layer: Layer) -> Json:
    """Everything about a remedy that a result depends on, as a run stores it. Files become digests."""
    values = layer.settings.model_dump(exclude={"base_url"})
    digest = layer.data and layer.data.digest[:12]
    return {"version": layer.remedy.version} | {
        key: digest if isinstance(value, Path) else list(value) if isinstance(value, tuple) else value
        for key, value in values.items()
    }


def stack_title(remedies: Mapping[str, Json] | None) -> str:
    """A short name for a stored stack of remedies, which shows the settings that are not the defaults."""
    return " + ".join(_title(name, values) for name, values in (remedies or {}).items())


def _title(name: str, values: Json) -> str:
    changed = _changed_settings(REMEDIES[name].settings, values) if name in REMEDIES else []
    if kind := KINDS.get(str(values.get("model")).partition(":")[0]):
        changed += [
            _MODEL_PREFIX + pair for pair in _changed_settings(kind, values.get("model_settings", {}))
        ]
    return f"{name}:{','.join(changed)}" if changed else name


def _changed_settings(settings: type[Settings], values: Json) -> list[str]:
    defaults = {
        key: field.get_default(call_default_factory=True) for key, field in settings.model_fields.items()
    }
    return [
        f"{key}={_format_value(value)}" for key, value in values.items() if value != defaults.get(key, value)
    ]


def _format_value(value: Any) -> str:
    if isinstance(value, Sequence) and not isinstance(value, str):
        return "|".join(value)
    return f"{value:g}" if isinstance(value, float) else str(value).lower() if value is False else str(value)
