"""From a model's name, such as `hf:NAME`, to the thing that is audited."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from knowdo.core.agent import Agent
from knowdo.core.errors import InputError, unknown_name
from knowdo.core.extras import require
from knowdo.core.model import Capabilities, Input, Model, Request, estimate_tokens, prompt_text
from knowdo.models.agents import ModelAgent, baseline
from knowdo.models.limits import LONGER_CONTEXT, SHORTEN
from knowdo.models.python.function import Function, FunctionModel, function_name
from knowdo.models.settings import (
    BaselineSettings,
    BayesSettings,
    FunctionSettings,
    GgufSettings,
    HttpSettings,
    InspectSettings,
    LocalSettings,
    ModelSettings,
    OllamaSettings,
    ServerSettings,
)

DEFAULT_MODEL = "hf:HuggingFaceTB/SmolLM2-360M-Instruct"

KINDS: dict[str, type[ModelSettings]] = {
    "hf": LocalSettings,
    "gguf": GgufSettings,
    "ollama": OllamaSettings,
    "openai": HttpSettings,
    "responses": HttpSettings,
    "anthropic": HttpSettings,
    "inspect": InspectSettings,
    "py": FunctionSettings,
    "baseline": BaselineSettings,
}


def _estimate(request: Request) -> int:
    return estimate_tokens(prompt_text(request))


@dataclass(frozen=True)
class Subject:
    """What is audited. Making one is cheap: weights load and connections open only in `open`."""

    agent: Agent
    abilities: Capabilities
    open: Callable[[], Model] | None = None
    count_tokens: Callable[[Request], int] = _estimate
    default_max_tokens: int | None = None


def is_inspects(model: object) -> bool:
    return type(model).__module__.startswith("inspect_ai.model")


def model_name(model: str | Function) -> str:
    """The model's name, once it is known to have the form KIND:NAME."""
    if is_inspects(model):
        return f"inspect:{model}"
    if callable(model):
        return f"py:{function_name(model)}"
    kind, colon, name = str(model).partition(":")
    if not colon or not name.strip():
        raise InputError(
            f"Cannot tell what model {model!r} is. Write hf:NAME, gguf:FILE, ollama:NAME, openai:NAME, "
            "responses:NAME, anthropic:NAME, inspect:PROVIDER/NAME, py:module:function or baseline:NAME."
        )
    if kind not in KINDS:
        raise unknown_name("kind of model", kind, KINDS)
    return model


def is_object(model: object) -> bool:
    """It was passed as itself, and not by name."""
    return callable(model) or is_inspects(model)


def has_server(kind: type[ModelSettings]) -> bool:
    return issubclass(kind, ServerSettings | InspectSettings)


def settings_kind(model: str) -> type[ModelSettings]:
    return BayesSettings if model == "baseline:bayes" else KINDS[model_name(model).partition(":")[0]]


def reads(model: str) -> frozenset[Input]:
    kind, _, name = model.partition(":")
    return (
        baseline(name, BaselineSettings.model_validate({}))[1]
        if KINDS[kind] is BaselineSettings
        else Capabilities().reads
    )


def subject(model: str | Function, settings: ModelSettings, base_url: str | None) -> Subject:
    kind, _, name = model_name(model).partition(":")
    if isinstance(settings, ServerSettings):
        return _served(kind, name, base_url, settings)
    if isinstance(settings, GgufSettings):
        return _gguf(name, settings)
    if isinstance(settings, InspectSettings):
        require("inspect", "An inspect: model")
        from knowdo.models.http import DEFAULT_MAX_TOKENS
        from knowdo.models.inspect_model import InspectModel

        inspected = partial(InspectModel, model if is_inspects(model) else name, base_url, settings)
        return Subject(ModelAgent(), Capabilities(), inspected, default_max_tokens=DEFAULT_MAX_TOKENS)
    if isinstance(settings, LocalSettings):
        return _local(name, settings)
    if isinstance(settings, BaselineSettings):
        agent, inputs = baseline(name, settings)
        return Subject(agent, Capabilities(inputs))
    function = FunctionModel(model if callable(model) else name, settings.concurrency)
    return Subject(ModelAgent(), Capabilities(tools=function.takes_tools), lambda: function)


def _served(kind: str, name: str, base_url: str | None, settings: ServerSettings) -> Subject:
    from knowdo.models.endpoint import endpoint
    from knowdo.models.http import DEFAULT_MAX_TOKENS, HttpModel

    if settings.thinking is not None and kind not in ("openai", "ollama"):
        raise InputError(f"The setting 'thinking' has no effect on {kind}: models. Use reasoning_effort.")

    def opened() -> Model:
        mend = LONGER_CONTEXT if kind == "ollama" else SHORTEN
        return HttpModel(endpoint(kind, base_url, settings.key_variable), name, settings, mend)

    return Subject(ModelAgent(), Capabilities(), opened, default_max_tokens=DEFAULT_MAX_TOKENS)


def _gguf(name: str, settings: GgufSettings) -> Subject:
    require("gguf", "A gguf: model")
    from knowdo.models.gguf import GgufModel, find_file
    from knowdo.models.http import DEFAULT_MAX_TOKENS

    opener = partial(GgufModel, find_file(name), settings)
    return Subject(ModelAgent(), Capabilities(), opener, default_max_tokens=DEFAULT_MAX_TOKENS)


def _local(name: str, settings: LocalSettings) -> Subject:
    require("local", "An hf: model")
    from knowdo.models.local.loading import load_chat
    from knowdo.models.local.model import DEFAULT_MAX_TOKENS, load_model

    chat = load_chat(name)
    thinks = chat.may_think and settings.thinking is not False
    return Subject(
        ModelAgent(),
        Capabilities(tools=chat.takes_tools, scores=settings.mode == "score" and not thinks),
        partial(load_model, name, chat, settings),
        lambda request: len(chat.encode(chat.render(request.messages, tools=request.tools))),
        DEFAULT_MAX_TOKENS,
    )
