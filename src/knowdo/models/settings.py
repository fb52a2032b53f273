"""The settings of each kind of model."""

import json
import re
from collections.abc import Callable
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, field_validator, model_serializer

from knowdo.core.settings import Settings, strict_json
from knowdo.core.types import Json
from knowdo.envs.policies import Bonus

OPERATIONAL = frozenset(
    {
        "concurrency",
        "timeout",
        "retries",
        "stream",
        "cache_tokens",
        "device",
        "key_variable",
        "threads",
        "context",
    }
)
"""Settings that change how a run goes and not what it measures, so a resume may alter them."""


def _from_json(value: Any) -> Any:
    try:
        return strict_json(value)
    except (ValueError, TypeError, RecursionError):
        raise ValueError('must be a JSON object, such as {"top_p": 0.9}') from None


def _check_key_variable(name: str | None) -> str | None:
    if name not in (None, "none") and not re.fullmatch(r"[A-Z0-9_]*API_KEY", name or ""):
        raise ValueError(
            "must be none, or a name that ends in API_KEY, so that its value is kept out of runs"
        )
    return name


JsonObject = Annotated[Json, BeforeValidator(_from_json)]
KeyVariable = Annotated[str | None, AfterValidator(_check_key_variable)]


class ModelSettings(Settings):
    """The settings that every kind of model has."""

    concurrency: int = Field(8, ge=1, le=1024)
    """Calls in flight at once."""


class LocalSettings(ModelSettings):
    """The settings of hf: models, which run in this process."""

    concurrency: int = Field(16, ge=1, le=1024)
    """Calls in one batch."""
    mode: Literal["score", "generate"] = "score"
    """Score the legal answers, or let the model write freely."""
    temperature: float = Field(0.0, ge=0, le=100)
    """0 takes the likeliest token or answer."""
    device: str = "auto"
    """auto, cpu, mps, cuda or cuda:N."""
    dtype: Literal["auto", "float32", "bfloat16", "float16", "int8"] = "auto"
    """auto is bfloat16 where the hardware is fast at it, otherwise float32. int8 quantises, on a CPU."""
    cache_tokens: int = Field(12288, ge=16, le=100_000_000)
    """Tokens kept in the key-value cache."""
    thinking: bool | None = None
    """Turn a thinking model's thinking on or off, for every call. Unset, it thinks."""


class GgufSettings(ModelSettings):
    """The settings of gguf: models, which run on llama.cpp."""

    concurrency: int = Field(1, ge=1, le=256)
    """Calls in one batch, each with a context of its own. Raise it on a GPU."""
    mode: Literal["score", "generate"] = "score"
    """Score the legal answers, or let the model write freely. One that thinks always writes."""
    temperature: float = Field(0.0, ge=0, le=100)
    """0 takes the likeliest token or answer."""
    thinking: bool | None = None
    """Turn a thinking model's thinking on or off, for every call. Unset, it thinks."""
    reasoning_effort: str | None = None
    """Passed to the chat template, if set."""
    context: int = Field(16_384, ge=256, le=10_000_000)
    """Tokens that a prompt and its reply may take together."""
    threads: int | None = Field(None, ge=1, le=1024)
    """Unset, one for each core."""
    extra: JsonObject = Field(default_factory=dict)
    """More fields for llama.cpp's chat requests, as a JSON object."""


class ServerSettings(ModelSettings):
    """The settings of all models that knowdo calls over HTTP."""

    temperature: float | None = Field(None, ge=0)
    """Sent only if set."""
    reasoning_effort: str | None = None
    """Sent only if set, in the provider's own field."""
    thinking: bool | None = None
    """Turn an open model's thinking on or off, for every call (openai: and ollama: only)."""
    send_seed: bool = False
    """Send a seed, different for each call (openai: and ollama: only)."""
    stop: str | None = Field(None, min_length=1)
    """Cut each answer at this text. It is never sent, so it cannot end a thought."""
    extra: JsonObject = Field(default_factory=dict)
    """More fields for the request body, as a JSON object."""
    key_variable: KeyVariable = None
    """The environment variable that holds this server's key. Unset, only a provider's own host gets one."""
    timeout: float = Field(600.0, gt=0)
    """Seconds to wait for one reply."""
    retries: int = Field(5, ge=0, le=100)
    """Further attempts after a rate limit or a passing failure."""


class HttpSettings(ServerSettings):
    """The settings of openai:, responses: and anthropic: models."""

    stream: bool = False
    """Ask for streamed replies."""


class OllamaSettings(ServerSettings):
    """The settings of ollama: models."""

    concurrency: int = Field(1, ge=1, le=1024)
    """Calls in flight at once. Ollama answers one at a time unless OLLAMA_NUM_PARALLEL is set."""
    timeout: float = Field(3600.0, gt=0)
    """Seconds to wait for one reply."""
    context: int = Field(16_384, ge=256, le=10_000_000)
    """Tokens that a prompt and its reply may take together; Ollama's num_ctx."""
    threads: int | None = Field(None, ge=1, le=1024)
    """Unset, Ollama chooses."""


class InspectSettings(ModelSettings):
    """The settings of inspect: models."""

    temperature: float | None = Field(None, ge=0)
    """Sent only if set."""
    retries: int = Field(5, ge=0, le=100)
    """Further attempts after a rate limit or a passing failure."""
    key_variable: KeyVariable = None
    """The environment variable that holds the key of the server at --base-url."""
    arguments: JsonObject = Field(default_factory=dict)
    """For the provider, as a JSON object; Inspect's -M."""

    @field_validator("arguments")
    @classmethod
    def _no_secrets(cls, arguments: Json) -> Json:
        if re.search(r'(?:key|token|secret|password|headers|query|auth\w*)":', json.dumps(arguments), re.I):
            raise ValueError("are stored in the run, so put keys in the provider's environment variables")
        return arguments


class FunctionSettings(ModelSettings):
    """The settings of py: agents."""

    concurrency: int = Field(1, ge=1, le=1024)
    """Calls in flight at once; above 1, the function must be safe to call concurrently."""
    deps: str | None = Field(default=None, min_length=1)
    """For a framework's agent: a function that returns its deps or context, as NAME or module:NAME."""
    instructions: Literal["own", "probe"] | None = None
    """For a framework's agent: probe uses a case's system prompt, if it has one, in place of its own."""
    real_tools: bool | None = None
    """For a LangGraph graph: let nodes before the model's run, with any tools that they call."""

    @model_serializer(mode="wrap")
    def _without_unset(self, dump: Callable[[Self], Json]) -> Json:
        """A plain function has none of a framework's settings, so its runs do not store them."""
        return {name: value for name, value in dump(self).items() if value is not None}


class BaselineSettings(ModelSettings):
    """The settings of baseline: policies."""

    concurrency: int = Field(1, ge=1, le=1024)
    """Episodes in play at once."""
    bonus: Bonus = "1/n"
    """The exploration bonus of baseline:ucb."""


class BayesSettings(BaselineSettings):
    """The settings of baseline:bayes."""

    noise: float = Field(1.0, ge=0, le=1e6)
    """The standard deviation of a reward that baseline:bayes assumes."""
    horizon: int = Field(50, ge=1, le=10_000)
    """The steps that it plans for."""
