"""`knowdo list`: the probes, the remedies, the kinds of model, and their settings."""

from typing import Literal, get_args, get_origin

from rich.console import Console
from rich.table import Table
from rich.text import Text

from knowdo.core.errors import one_line
from knowdo.core.settings import Settings
from knowdo.core.types import Json
from knowdo.guard.settings import GuardSettings
from knowdo.models.registry import KINDS
from knowdo.probes.registry import PROBES
from knowdo.remedies.registry import REMEDIES
from knowdo.runs.plan import MODEL_PRESETS, fitting_probes
from knowdo.train.influence.store import InfluenceSettings
from knowdo.train.settings import SETTINGS


def catalogue() -> Json:
    """Everything that `knowdo list --json` prints."""
    return {
        "probes": {
            name: {
                "question": probe.question,
                "settings": _describe_fields(probe.settings),
                "presets": probe.presets,
            }
            for name, probe in PROBES.items()
        },
        "remedies": {
            name: {
                "about": remedy.about,
                "buffers": remedy.guard.buffers,
                "trainable": remedy.trainable,
                "probes": fitting_probes(remedy),
                "settings": _describe_fields(remedy.settings),
            }
            for name, remedy in REMEDIES.items()
        },
        "models": {kind: {"settings": _describe_fields(settings)} for kind, settings in KINDS.items()},
        "serve": {"settings": _describe_fields(GuardSettings)},
        "train": {name: {"settings": _describe_fields(settings)} for name, settings in SETTINGS.items()},
        "influence": {"settings": _describe_fields(InfluenceSettings)},
        "presets": list(MODEL_PRESETS),
    }


def _describe_fields(settings: type[Settings]) -> Json:
    return {
        name: {
            "default": field.get_default(call_default_factory=True),
            "choices": _choices(field.annotation),
            "about": field.description,
        }
        for name, field in settings.model_fields.items()
    }


def _choices(kind: object) -> list[str] | None:
    kind = get_args(kind)[0] if get_origin(kind) is tuple else kind
    return list(get_args(kind)) if get_origin(kind) is Literal else None


def _format_value(value: object) -> str:
    if isinstance(value, tuple):
        return ",".join(map(str, value))
    return "" if value in (None, {}) else str(value).lower()


def show(console: Console) -> None:
    """Print the same as tables."""
    for name, probe in PROBES.items():
        _print_section(console, Text.assemble((name, "bold"), f"  {probe.question}"), probe.settings)
        for preset, values in probe.presets.items():
            console.print(
                Text(f" --preset {preset}: {' '.join(f'{k}={_format_value(v)}' for k, v in values.items())}")
            )
        console.print()
    for name, remedy in REMEDIES.items():
        about = f"  {remedy.about} For {', '.join(fitting_probes(remedy))}."
        _print_section(console, Text.assemble((f"--with {name}", "bold"), about), remedy.settings)
        console.print()
    for settings in dict.fromkeys(KINDS.values()):
        kinds = " ".join(f"{kind}:" for kind, its_settings in KINDS.items() if its_settings is settings)
        _print_section(console, Text.assemble((kinds, "bold"), "  models"), settings)
        console.print()
    _print_section(console, Text.assemble(("serve", "bold"), "  the guard"), GuardSettings)
    console.print()
    for name, kind in SETTINGS.items():
        _print_section(console, Text.assemble((f"train {name}", "bold")), kind)
        console.print()
    _print_section(console, Text.assemble(("influence", "bold")), InfluenceSettings)
    console.print()
    console.print("Change a setting with --set KEY=VALUE, or for one probe with --set PROBE.KEY=VALUE.")
    console.print("Change a remedy's with --with NAME:KEY=VALUE,KEY=VALUE.")


def _print_section(console: Console, title: Text, settings: type[Settings]) -> None:
    table = Table(box=None, show_header=False)
    table.add_column(no_wrap=True)
    for name, field in _describe_fields(settings).items():
        choices = f" ({' | '.join(field['choices'])})" if field["choices"] else ""
        table.add_row(
            Text(f"{name}={one_line(_format_value(field['default']), 16)}"),
            Text(field["about"] + choices, "dim"),
        )
    console.print(title, *([table] if table.rows else []))
