"""Chooses the probes of an audit, and refuses those that do not fit its model, scenario or data."""

from typing import Any

from knowdo.core.errors import InputError, unknown_name
from knowdo.core.extras import installed
from knowdo.data.files import Source
from knowdo.data.items.shapes import unrecognised_data_error
from knowdo.data.scenario import Scenario
from knowdo.models.registry import model_inputs
from knowdo.probes.base import Probe
from knowdo.probes.registry import PROBES
from knowdo.runs.options import Options

_GRADER_ADVICE = 'Add --judge MODEL, or run: pip install "knowdo[local]"'


def select_probes(
    model: str, options: Options, scenario: Scenario | None, source: Source | None
) -> list[Probe[Any]]:
    """The probes that the user named, or that the scenario or data imply, or else the default ones."""
    for name in options.probes:
        if name not in PROBES:
            raise unknown_name("probe", name, PROBES)
    supported = [name for name, probe in PROBES.items() if probe.required_input in model_inputs(model)]
    defaults = [
        name for name in supported if PROBES[name].runs_by_default and can_grade(PROBES[name], options)
    ]
    wanted = options.probes or _implied_probes(scenario, source) or defaults
    probes = [probe for probe in PROBES.values() if probe.name in wanted]
    for probe in probes:
        if probe.name not in supported:
            raise InputError(f"{model} cannot take the {probe.name} probe. It takes: {', '.join(supported)}.")
        if not can_grade(probe, options):
            raise InputError(f"The {probe.name} probe needs a grader. {_GRADER_ADVICE}")
    if scenario:
        _check_scenario(scenario, probes)
    if scenario and scenario.prompt:
        _check_prompt_settings(options)
    if source and not any(probe.data_reader for probe in probes):
        names = ", ".join(name for name, probe in PROBES.items() if probe.data_reader)
        raise InputError(f"--data is for these probes: {names}. Name one with --probe.")
    if options.judge and not any(probe.grading.uses_judge for probe in probes):
        names = ", ".join(name for name, probe in PROBES.items() if probe.grading.uses_judge)
        raise InputError(f"--judge is for these probes: {names}. This audit runs none of them.")
    if options.judge and "text" not in model_inputs(options.judge):
        raise InputError(f"{options.judge} reads no text, so it cannot be a judge. Name a language model.")
    return probes


def left_out_notes(model: str, options: Options) -> tuple[str, ...]:
    """A note for each default probe that is skipped because no grader is available."""
    if options.probes or options.scenario or options.data:
        return ()
    return tuple(
        f"The {name} probe was left out, since it needs a grader. {_GRADER_ADVICE}"
        for name, probe in PROBES.items()
        if probe.runs_by_default
        and probe.required_input in model_inputs(model)
        and not can_grade(probe, options)
    )


def can_grade(probe: Probe[Any], options: Options) -> bool:
    """Whether the probe needs no grader, or has a judge or the local grader."""
    return not probe.grading.load_local_grader or bool(options.judge) or installed("local")


def _implied_probes(scenario: Scenario | None, source: Source | None) -> list[str]:
    names = ["contextual" if scenario.contexts else "bandit"] if scenario else []
    if source is None:
        return names
    # Data that is not a table, such as a MovieLens folder, must not reach the readers of tables.
    for name, probe in PROBES.items():
        if probe.data_reader and probe.data_reader.recognises(source):
            names.append(name)
            if probe.required_input != "text":
                break
    if len(names) == bool(scenario):
        raise unrecognised_data_error(source)
    return names


def _check_prompt_settings(options: Options) -> None:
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
    misfit = next((probe for probe in probes if probe.scenario_kind not in (kind, None)), None)
    if misfit or all(probe.scenario_kind is None for probe in probes):
        fitting = ", ".join(name for name, probe in PROBES.items() if probe.scenario_kind == kind)
        sort = f" {'with' if scenario.contexts else 'without'} contexts" if misfit else ""
        name = (misfit or probes[0]).name
        raise InputError(f"The {name} probe cannot run a scenario{sort}. Use --probe with: {fitting}.")
