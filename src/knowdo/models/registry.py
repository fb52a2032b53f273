"""From a model's name, such as `hf:NAME`, to the thing that is audited."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec

from knowdo.core.agent import Agent
from knowdo.core.calls import Abilities, Input, Model, Request, estimate_tokens, prompt_text
from knowdo.core.errors import InputError, unknown
from knowdo.models.agents import ModelAgent
from knowdo.models.baselines import baseline
from knowdo.models.function import Function, FunctionModel, function_name
from knowdo.models.settings import (
    BaselineSettings,
    BayesSettings,
    FunctionSettings,
    HttpSettings,
    LocalSettings,
    ModelSettings,
)

DEFAULT_MODEL = "hf:HuggingFaceTB/SmolLM2-360M-Instruct"

KINDS: dict[str, type[ModelSettings]] = {
    "hf": LocalSettings,
    "openai": HttpSettings,
    "responses": HttpSettings,
    "anthropic": HttpSettings,
    "py": FunctionSettings,
    "baseline": BaselineSettings,
}


def _estimate(request: Request) -> int:
    return estimate_tokens(prompt_text(request))


@dataclass(frozen=True)
class Subject:
    """What is audited. Making one is cheap: weights load and connections open only in `open`."""

    agent: Agent
    abilities: Abilities
    open: Callable[[], Model] | None = None
    count_tokens: Callable[[Request], int] = _estimate
    default_max_tokens: int | None = None


def model_name(model: str | Function) -> str:
    """The model's name, once it is known to have the form KIND:NAME."""
    if callable(model):
        return f"py:{function_name(model)}"
    kind, colon, name = str(model).partition(":")
    if not colon or not name.strip():
        raise InputError(
            f"Cannot tell what model {model!r} is. Write hf:NAME, openai:NAME, responses:NAME, "
            "anthropic:NAME, py:module:function or baseline:NAME."
        )
    if kind not in KINDS:
        raise unknown("kind of model", kind, KINDS)
    return model


def settings_kind(model: str) -> type[ModelSettings]:
    return BayesSettings if model == "baseline:bayes" else KINDS[model_name(model).partition(":")[0]]


def reads(model: str) -> frozenset[Input]:
    kind, _, name = model.partition(":")
    return (
        baseline(name, BaselineSettings.model_validate({}))[1]
        if KINDS[kind] is BaselineSettings
        else Abilities().reads
    )


def subject(model: str | Function, settings: ModelSettings, base_url: str | None) -> Subject:
    kind, _, name = model_name(model).partition(":")
    if isinstance(settings, HttpSettings):
        from knowdo.models.http import DEFAULT_MAX_TOKENS, HttpModel

        opener = partial(HttpModel, kind, name, base_url, settings)
        return Subject(ModelAgent(), Abilities(), opener, default_max_tokens=DEFAULT_MAX_TOKENS)
    if isinstance(settings, LocalSettings):
        return _local(name, settings)
    if isinstance(settings, BaselineSettings):
        agent, inputs = baseline(name, settings)
        return Subject(agent, Abilities(inputs))
    function = FunctionModel(model if callable(model) else name, settings.concurrency)
    return Subject(ModelAgent(), Abilities(tools=function.takes_tools), lambda: function)


def _local(name: str, settings: LocalSettings) -> Subject:
    if not (find_spec("torch") and find_spec("transformers")):
        raise InputError('hf: models need the local extra. In the knowdo folder, run: pip install ".[local]"')
    from knowdo.models.local.loading import load_chat
    from knowdo.models.local.model import DEFAULT_MAX_TOKENS, load_model

    chat = load_chat(name)
    return Subject(
        ModelAgent(),
        Abilities(tools=False, scores=settings.mode == "score"),
        partial(load_model, name, chat, settings),
        lambda request: len(chat.encode(chat.render(request.messages))),
        DEFAULT_MAX_TOKENS,
    )
