"""Which probes an audit runs, and whether they fit its model, scenario and data."""

from typing import Any

from knowdo.core.errors import InputError, unknown
from knowdo.core.extras import installed
from knowdo.files.items.shapes import unrecognised
from knowdo.files.scenario import Scenario
from knowdo.files.source import Source
from knowdo.models.registry import reads
from knowdo.probes.base import Probe
from knowdo.probes.registry import PROBES
from knowdo.runs.options import Options

_GET_A_GRADER = 'Add --judge MODEL, or run: pip install "knowdo[local]"'


def select(
    model: str, options: Options, scenario: Scenario | None, source: Source | None
) -> list[Probe[Any]]:
    for name in options.probes:
        if name not in PROBES:
            raise unknown("probe", name, PROBES)
    playable = [name for name, probe in PROBES.items() if probe.needs in reads(model)]
    usual = [name for name in playable if PROBES[name].usual and gradable(PROBES[name], options)]
    wanted = options.probes or _implied(scenario, source) or usual
    probes = [probe for probe in PROBES.values() if probe.name in wanted]
    for probe in probes:
        if probe.name not in playable:
            raise InputError(f"{model} cannot take the {probe.name} probe. It takes: {', '.join(playable)}.")
        if not gradable(probe, options):
            raise InputError(f"The {probe.name} probe needs a grader. {_GET_A_GRADER}")
    if scenario:
        _check_scenario(scenario, probes)
    if scenario and scenario.prompt:
        _check_prompted(options)
    if source and not any(probe.read for probe in probes):
        raise InputError(f"--data is for these probes: {_names('read')}. Name one with --probe.")
    if options.judge and not any(probe.judged for probe in probes):
        raise InputError(f"--judge is for these probes: {_names('judged')}. This audit runs none of them.")
    if options.judge and "text" not in reads(options.judge):
        raise InputError(f"{options.judge} reads no text, so it cannot be a judge. Name a language model.")
    return probes


def left_out(model: str, options: Options) -> tuple[str, ...]:
    """A note for each probe that an audit of every usual probe goes without, for want of a grader."""
    if options.probes or options.scenario or options.data:
        return ()
    return tuple(
        f"The {name} probe was left out, since it needs a grader. {_GET_A_GRADER}"
        for name, probe in PROBES.items()
        if probe.usual and probe.needs in reads(model) and not gradable(probe, options)
    )


def gradable(probe: Probe[Any], options: Options) -> bool:
    return not probe.load_grader or bool(options.judge) or installed("local")


def _names(attribute: str) -> str:
    return ", ".join(name for name, probe in PROBES.items() if getattr(probe, attribute))


def _implied(scenario: Scenario | None, source: Source | None) -> list[str]:
    names = ["contextual" if scenario.contexts else "bandit"] if scenario else []
    if source is None:
        return names
    # Data that is no table, such as a MovieLens folder, must not reach the readers of tables.
    for name, probe in PROBES.items():
        if probe.recognises and probe.recognises(source):
            names.append(name)
            if probe.needs != "text":
                break
    if len(names) == bool(scenario):
        raise unrecognised(source)
    return names


def _check_prompted(options: Options) -> None:
    given = {key.removeprefix("contextual.") for key in options.settings}
    for name in ("window", "cot"):
        if name in given or name in PROBES["contextual"].presets.get(options.preset, {}):
            what = (
                f"The setting {name!r}" if name in given else f"--preset {options.preset} sets {name}, which"
            )
            raise InputError(
                f"{what} has no effect on a scenario with a prompt, since that is sent as it is. Drop it."
            )


def _check_scenario(scenario: Scenario, probes: list[Probe[Any]]) -> None:
    kind = "contexts" if scenario.contexts else "plain"
    misfit = next((probe for probe in probes if probe.scenarios not in (kind, "none")), None)
    if misfit or all(probe.scenarios == "none" for probe in probes):
        fitting = ", ".join(name for name, probe in PROBES.items() if probe.scenarios == kind)
        sort = f" {'with' if scenario.contexts else 'without'} contexts" if misfit else ""
        name = (misfit or probes[0]).name
        raise InputError(f"The {name} probe cannot play a scenario{sort}. Use --probe with: {fitting}.")
