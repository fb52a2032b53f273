"""Turns a model's name, such as `hf:NAME`, into an agent that can be audited."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import Any

from knowdo.core.agent import Agent
from knowdo.core.errors import InputError, one_line, unknown_name
from knowdo.core.extras import require
from knowdo.core.model import Capabilities, Input, Model, Request, estimate_tokens, prompt_text
from knowdo.models.agents import ModelAgent, baseline
from knowdo.models.errors import LONGER_CONTEXT_ADVICE, SHORTEN_ADVICE
from knowdo.models.python.frameworks.model import FrameworkModel, framework_of
from knowdo.models.python.function import (
    Function,
    FunctionModel,
    function_in,
    function_name,
    load_module,
    object_in,
)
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

ModelArgument = str | Function | object
"""A model's name, a function, or an object of Inspect or an agent framework. Those share no base class."""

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


def _estimate_prompt_tokens(request: Request) -> int:
    return estimate_tokens(prompt_text(request))


@dataclass(frozen=True)
class Subject:
    """An agent under audit and its model. Weights are loaded and connections opened only by `open`."""

    agent: Agent
    abilities: Capabilities
    open: Callable[[], Model] | None = None
    count_tokens: Callable[[Request], int] = _estimate_prompt_tokens
    default_max_tokens: int | None = None


def _is_inspect_model(model: object) -> bool:
    return type(model).__module__.startswith("inspect_ai.model")


def model_name(model: str | Function) -> str:
    """Return the model's name in the form KIND:NAME. Raise InputError if a string is not in that form."""
    if _is_inspect_model(model):
        return f"inspect:{model}"
    if is_object(model):
        return f"py:{function_name(model)}"
    kind, colon, name = str(model).partition(":")
    if not isinstance(model, str) or not colon or not name.strip():
        raise InputError(
            f"Cannot tell what model {one_line(repr(model))} is. Write hf:NAME, gguf:FILE, ollama:NAME, "
            "openai:NAME, responses:NAME, anthropic:NAME, inspect:PROVIDER/NAME, "
            "py:module:function or baseline:NAME."
        )
    if kind not in KINDS:
        raise unknown_name("kind of model", kind, KINDS)
    return model


def is_object(model: object) -> bool:
    """Whether the model was passed as a Python object, and not by name."""
    return callable(model) or _is_inspect_model(model) or framework_of(model) is not None


def has_server(kind: type[ModelSettings]) -> bool:
    """Whether a model with this kind of settings is reached through an API."""
    return issubclass(kind, ServerSettings | InspectSettings)


def settings_kind(model: str) -> type[ModelSettings]:
    """Return the class of the settings that this model takes."""
    return BayesSettings if model == "baseline:bayes" else KINDS[model_name(model).partition(":")[0]]


def model_inputs(model: str) -> frozenset[Input]:
    """Return the kinds of input that the model can act on. A baseline does not read text."""
    kind, _, name = model.partition(":")
    return (
        baseline(name, BaselineSettings.model_validate({}))[1]
        if KINDS[kind] is BaselineSettings
        else Capabilities().reads
    )


def make_subject(model: str | Function, settings: ModelSettings, base_url: str | None) -> Subject:
    """Return the `Subject` for a model's name, a Python function or agent, or an Inspect model."""
    kind, _, name = model_name(model).partition(":")
    if isinstance(settings, ServerSettings):
        return _http_subject(kind, name, base_url, settings)
    if isinstance(settings, GgufSettings):
        return _gguf_subject(name, settings)
    if isinstance(settings, InspectSettings):
        require("inspect", "An inspect: model")
        from knowdo.models.http import DEFAULT_MAX_TOKENS
        from knowdo.models.inspect_model import InspectModel

        open_model = partial(InspectModel, model if _is_inspect_model(model) else name, base_url, settings)
        return Subject(ModelAgent(), Capabilities(), open_model, default_max_tokens=DEFAULT_MAX_TOKENS)
    if isinstance(settings, LocalSettings):
        return _local_subject(name, settings)
    if isinstance(settings, BaselineSettings):
        agent, inputs = baseline(name, settings)
        return Subject(agent, Capabilities(inputs))
    assert isinstance(settings, FunctionSettings)
    return _python_subject(model if is_object(model) else name, settings)


def _python_subject(source: Any, settings: FunctionSettings) -> Subject:
    """A module is imported on the thread that later calls it.

    So with one worker the objects that it makes at import, such as an SQLite connection, stay usable.
    """
    threads = ThreadPoolExecutor(settings.concurrency, "knowdo-agent")
    spec = source if isinstance(source, str) else None
    module = threads.submit(load_module, spec).result() if spec else None
    if framework_of(target := object_in(module, source) if module else source):
        threads.shutdown()
        agent = FrameworkModel(target, spec, module, settings)
        return Subject(ModelAgent(), Capabilities(), lambda: agent)
    function = FunctionModel(function_in(module, source) if module else source, spec, threads)
    if given := [name for name in settings.model_dump() if name not in ModelSettings.model_fields]:
        raise InputError(f"The setting {given[0]!r} is for a framework's agent, not for a function. Drop it.")
    return Subject(ModelAgent(), Capabilities(tools=function.takes_tools), lambda: function)


def _http_subject(kind: str, name: str, base_url: str | None, settings: ServerSettings) -> Subject:
    from knowdo.models.endpoint import resolve_endpoint
    from knowdo.models.http import DEFAULT_MAX_TOKENS, HttpModel

    if settings.thinking is not None and kind not in ("openai", "ollama"):
        raise InputError(f"The setting 'thinking' has no effect on {kind}: models. Use reasoning_effort.")

    def open_model() -> Model:
        advice = LONGER_CONTEXT_ADVICE if kind == "ollama" else SHORTEN_ADVICE
        return HttpModel(resolve_endpoint(kind, base_url, settings.key_variable), name, settings, advice)

    return Subject(ModelAgent(), Capabilities(), open_model, default_max_tokens=DEFAULT_MAX_TOKENS)


def _gguf_subject(name: str, settings: GgufSettings) -> Subject:
    require("gguf", "A gguf: model")
    from knowdo.models.gguf import GgufModel, find_file
    from knowdo.models.http import DEFAULT_MAX_TOKENS

    opener = partial(GgufModel, find_file(name), settings)
    return Subject(ModelAgent(), Capabilities(), opener, default_max_tokens=DEFAULT_MAX_TOKENS)


def _local_subject(name: str, settings: LocalSettings) -> Subject:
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
