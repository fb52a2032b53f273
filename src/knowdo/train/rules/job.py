"""Resolves the options of `knowdo train rules` into a training job or an export."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any

from knowdo.core.errors import InputError, unknown_name
from knowdo.core.extras import require
from knowdo.core.seeds import stream
from knowdo.core.settings import validated
from knowdo.core.types import Json
from knowdo.models.settings import LocalSettings
from knowdo.probes.rules.probe import RulesSettings
from knowdo.runs.options import Options
from knowdo.train.rules.dataset import (
    PROBE,
    AuditedRun,
    RuleDataset,
    make_dataset,
    read_run,
    require_both_kinds,
)
from knowdo.train.rules.examples import Example, ExampleSample, RuleExample
from knowdo.train.rules.export import FORMATS, export_rows
from knowdo.train.settings import (
    UPDATE_ONLY,
    RulesGrpoSettings,
    RulesTrainSettings,
    check_setting_name,
    train_settings,
    unused_settings,
)

if TYPE_CHECKING:
    from knowdo.train.job import TrainingJob

_BUILT_IN_ONLY = ("pairs", "practice", "checks")
_AUDIT_ONLY = ("max_tokens", "rounds", "cot")
"""The settings of the probe that change no example."""


@dataclass(frozen=True)
class RulesOptions:
    """What the user asked for, with one field for each flag of `knowdo train rules`."""

    model: str | None = None
    run: Path | None = None
    data: Sequence[Path] = ()
    rules: Path | None = None
    columns: Mapping[str, str] = field(default_factory=dict)
    seed: int = 0
    settings: Mapping[str, Any] = field(default_factory=dict)


def make_rules_job(options: RulesOptions) -> "TrainingJob":
    """Resolve and check the options. Raise InputError if they cannot work, or if one has no effect."""
    from knowdo.train.engine.folder import taught_before
    from knowdo.train.job import TrainingJob, local_model_name, training_model_settings

    run = read_run(options.run) if options.run else None
    if not (named := options.model or (run and run.plan["model"])):
        raise InputError("Name the model to train, or give --run with an audit of it.")
    model = local_model_name(named)
    settings, dataset, model_values = _resolve(options, run, is_export=False)
    if dataset.tested & taught_before(model.removeprefix("hf:")):
        raise InputError(
            f"{model} has been trained on cases that this run would hold out. Give the data, test_seed, "
            "test_samples and domains of its training, or skip the audits with --set test_samples=0."
        )
    if "temperature" in model_values and settings.objective == "sft":
        raise InputError("The setting 'temperature' has no effect here: the audits decode greedily. Drop it.")
    if run and run.plan["model"].startswith("hf:"):  # thinking changes the prompt
        model_values = {"thinking": run.plan["model_settings"].get("thinking"), **model_values}
    local = training_model_settings({"temperature": float(settings.objective == "grpo"), **model_values})
    if settings.objective == "grpo" and not local.temperature:
        raise InputError("grpo learns from sampled replies, so temperature must be above 0.")
    model_values.pop("temperature", None)
    audit = dataset.audit.model_copy(update={"settings": {**dataset.audit.settings, **model_values}})
    in_text = dataset.settings.protocol == "text"
    samples, notes = dataset.samples, dataset.notes
    if options.data:
        fitting = _those_that_fit(samples, model.removeprefix("hf:"), local, in_text)
        if count := len(samples) - len(fitting):
            samples, notes = fitting, (*notes, f"Samples left out, since they exceed the context: {count:,}.")
            require_both_kinds(samples, notes)
    limits = dataset.settings.model_dump(include={"max_tokens", "rounds"})
    return TrainingJob(
        PROBE,
        model,
        options.seed,
        settings,
        local,
        world=None,
        plan=None,
        audit=audit if settings.test_samples else None,
        items=_batches(samples, settings.batch_size, options.seed),
        test_items=dataset.test_items,
        tools_in_text=in_text,
        attempts={**limits, "rules": dataset.source_digest} if settings.objective == "grpo" else None,
        given=frozenset(options.settings),
        digest=dataset.digest,
        taught=dataset.taught,
        notes=notes,
    )


def rules_export(options: RulesOptions, format_name: str) -> tuple[Iterator[Json], tuple[str, ...]]:
    """Return the rows of an export, and notes on them. Only a local model that is named for TRL is read."""
    if format_name not in FORMATS:
        raise unknown_name("format", format_name, FORMATS)
    run = read_run(options.run) if options.run else None
    _, dataset, _ = _resolve(options, run, is_export=True)
    in_text, notes = dataset.settings.protocol == "text", dataset.notes
    model = options.model or (run.plan["model"] if run else "")
    if not in_text and format_name.startswith("trl") and model.startswith("hf:"):
        require("local", "Reading a chat template", "torch", "transformers")
        from knowdo.models.local.loading import load_chat

        if in_text := not load_chat(model.removeprefix("hf:")).takes_tools:
            notes += (f"The template of {model} has no tools, so they are written as text, as in an audit.",)
    return export_rows(dataset, format_name, in_text), notes


def _resolve(
    options: RulesOptions, run: AuditedRun | None, is_export: bool
) -> tuple[RulesTrainSettings, RuleDataset, Json]:
    """Return the settings of training, the data set, and the values that the user gave the model."""
    own, probe, model = dict[str, Any](), dict[str, Any](), dict[str, Any]()
    kind = RulesGrpoSettings if options.settings.get("objective") == "grpo" else RulesTrainSettings
    for key, value in options.settings.items():
        if key in kind.model_fields:
            own[key] = value
        elif (name := key.removeprefix("model.")) in LocalSettings.model_fields:
            model[name] = value
        elif key in RulesGrpoSettings.model_fields:
            raise InputError(f"The setting {key!r} is for objective=grpo. Set that, or drop it.")
        else:
            check_setting_name(key, value, kind, RulesSettings.model_fields)
            probe[key.removeprefix(f"{PROBE}.")] = value
    settings = train_settings(kind, own, "Setting of rules")
    unused = unused_settings(settings, None)
    idle = {"judge_tokens", *(_AUDIT_ONLY if is_export else ())}
    unused |= {*UPDATE_ONLY, *model, "replay", "ability", "objective"} if is_export else set()
    unused |= {"checks"} if settings.objective == "grpo" else set()
    if options.data and (given := sorted(own.keys() & _BUILT_IN_ONLY)):
        raise InputError(f"The setting {given[0]!r} has no effect with --data. Drop it.")
    if given := sorted((unused & {*own, *model}) | (idle & probe.keys())):
        what = "an export" if is_export else "this training"
        raise InputError(f"The setting {given[0]!r} has no effect on {what}. Drop it.")
    files = {"data": list(options.data)} if options.data else {}
    values = {**files, "rules": options.rules, "columns": options.columns, "seed": options.seed}
    source = validated(Options, {**values, "settings": probe}, "Option")
    return settings, make_dataset(source, run, settings), model


def _those_that_fit(
    samples: Sequence[ExampleSample], name: str, local: LocalSettings, in_text: bool
) -> list[ExampleSample]:
    """A log's conversation cannot be shortened as a row of examples can, so a long one is left out."""
    from knowdo.models.local.loading import context_length, load_chat, load_skeleton
    from knowdo.train.sft import ExampleEncoder, TooLong
    from knowdo.train.sft_data import chat_examples

    room = context_length(load_skeleton(name))
    encoder, fitting = ExampleEncoder(load_chat(name), set(), room - 1, local.thinking, in_text), []
    for sample in samples:
        with suppress(TooLong):
            for example in sample:
                encoder.encode(chat_examples(example.chat)[-1])
            fitting.append(sample)
    if not fitting:
        raise InputError(f"No case fits the model's context of {room:,} tokens. Train another model.")
    return fitting


def _batches(samples: Sequence[ExampleSample], size: int, seed: int) -> list[list[Example]]:
    """Batch the samples that open alike together, since a pass computes what they share only once."""
    counts = Counter(repr(sample[0].chat.messages[:3]) for sample in samples)

    def opening(sample: ExampleSample) -> tuple[str, str]:
        longer = repr(sample[0].chat.messages[:3])
        return repr(sample[0].chat.messages[0]), longer if counts[longer] > 2 * size else ""

    groups: dict[tuple[str, str], list[ExampleSample]] = defaultdict(list)
    for at in stream(seed, "batches").permutation(len(samples)):
        groups[opening(samples[at])].append(samples[at])
    ordered, rest = [], []
    for _, group in sorted(groups.items()):  # whole batches come first, so that no remainder splits them
        ordered += group[len(group) % size :]
        rest += group[: len(group) % size]
    ordered += rest
    return [  # drills go last, so that the cases which share an opening are in one pass
        sorted(chain(*ordered[start : start + size]), key=lambda one: not isinstance(one, RuleExample))
        for start in range(0, len(ordered), size)
    ]
