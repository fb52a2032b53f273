"""From `--with NAME:KEY=VALUE,...` to the layers of a stack, and back."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from knowdo.core.calls import Json
from knowdo.core.errors import InputError, one_line, unknown
from knowdo.core.settings import Settings, validated
from knowdo.models.registry import KINDS
from knowdo.remedies.registry import REMEDIES
from knowdo.remedies.stack import Layer

MODEL_KEY = "model."
_NEXT_KEY = re.compile(r"\s*[,:]\s*(?=[A-Za-z][\w.-]*=)")


@dataclass(frozen=True)
class Spec:
    """A remedy as the user named it."""

    name: str
    values: Mapping[str, Any] = field(default_factory=dict, repr=False)

    @property
    def model_values(self) -> Json:
        return {k.removeprefix(MODEL_KEY): v for k, v in self.values.items() if k.startswith(MODEL_KEY)}

    def layer(self) -> Layer:
        remedy = REMEDIES[self.name]
        own = {key: value for key, value in self.values.items() if not key.startswith(MODEL_KEY)}
        if self.values and not remedy.settings.model_fields:
            raise InputError(f"{self.name} has no settings. Write --with {self.name}.")
        settings = validated(remedy.settings, own, f"Setting of {self.name}")
        if not own.get("model") and (self.model_values or own.get("base_url")):
            raise InputError(f"{self.name} has settings for a second model, and no model=. Name one.")
        if idle := next((key for key in own if key in settings.idle()), None):
            raise InputError(
                f"{self.name}'s {idle} has no effect without {settings.idle()[idle]}. Set that, or drop it."
            )
        return Layer(remedy, settings, remedy.read(settings) if remedy.read else None)

    def paths(self) -> list[str]:
        """The keys whose values name files."""
        fields = REMEDIES[self.name].settings.model_fields
        return [key for key in self.values if key in fields and fields[key].annotation == Path | None]


def spec(given: str | Mapping[str, Any]) -> Spec:
    """`name:key=value,key=value`, or a table with a `name`."""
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
        raise unknown("remedy", name, REMEDIES)
    return Spec(name, {key.replace("-", "_"): value for key, value in values.items()})


def nested(specs: Iterable[Spec]) -> tuple[Spec, ...]:
    """In the registry's order, so that a stack is the same however it is written."""
    found = sorted(specs, key=lambda one: list(REMEDIES).index(one.name))
    names = [one.name for one in found]
    if twice := next((name for name in names if names.count(name) > 1), None):
        raise InputError(f"{twice} is given twice. Give all its settings at once, as {twice}:a=1,b=2.")
    return tuple(found)


def check_whole(specs: Sequence[Spec]) -> None:
    remedies = [REMEDIES[one.name] for one in specs]
    for remedy in remedies:
        if remedy.needs_slow and not any(other.slow for other in remedies):
            slow = ", ".join(name for name, other in REMEDIES.items() if other.slow)
            raise InputError(f"{remedy.name} needs a slow remedy to turn to. Add --with one of: {slow}.")


def stored(layer: Layer) -> Json:
    """Everything about a layer that a result depends on. A file stands as its digest."""
    values = layer.settings.model_dump(exclude={"base_url"})
    digest = layer.data and layer.data.digest[:12]
    return {"version": layer.remedy.version} | {
        key: digest if isinstance(value, Path) else list(value) if isinstance(value, tuple) else value
        for key, value in values.items()
    }


def title(remedies: Mapping[str, Json] | None) -> str:
    """A stored stack in short, with the settings that are not the defaults."""
    return " + ".join(_title(name, values) for name, values in (remedies or {}).items())


def _title(name: str, values: Json) -> str:
    changed = _changed(REMEDIES[name].settings, values) if name in REMEDIES else []
    if kind := KINDS.get(str(values.get("model")).partition(":")[0]):
        changed += [MODEL_KEY + pair for pair in _changed(kind, values.get("model_settings", {}))]
    return f"{name}:{','.join(changed)}" if changed else name


def _changed(settings: type[Settings], values: Json) -> list[str]:
    defaults = {
        key: field.get_default(call_default_factory=True) for key, field in settings.model_fields.items()
    }
    return [f"{key}={_written(value)}" for key, value in values.items() if value != defaults.get(key, value)]


def _written(value: Any) -> str:
    if isinstance(value, Sequence) and not isinstance(value, str):
        return "|".join(value)
    return f"{value:g}" if isinstance(value, float) else str(value).lower() if value is False else str(value)
