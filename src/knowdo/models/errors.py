"""The errors for a request that a model cannot take, shared by all kinds of model."""

from knowdo.core.errors import InputError

SHORTEN_ADVICE = (
    "In a new run, lower max_tokens or use shorter items. In a probe with episodes, shorten it with "
    "--set horizon=N, window=N or repeats=N."
)
LONGER_CONTEXT_ADVICE = "Raise it with --set context=N, up to what the model was trained for."


class UnsupportedRequest(InputError):
    """A request that the model cannot take. `detail` is the cause alone, without the advice."""

    def __init__(self, message: str, detail: str = "") -> None:
        super().__init__(message)
        self.detail = detail


class ContextOverflow(UnsupportedRequest):
    """A prompt is longer than the model's context window."""


class ToolsRefused(UnsupportedRequest):
    """The model or its server has no function calling."""


def overflow_error(detail: str, advice: str = SHORTEN_ADVICE) -> ContextOverflow:
    """The error for a prompt that does not fit. `advice` says what to do about it."""
    return ContextOverflow(f"A prompt does not fit the model's context window ({detail}). {advice}", detail)


def tools_refused_error(detail: str) -> ToolsRefused:
    """The error for a request with tools, where there is no function calling."""
    return ToolsRefused(
        f"The model does not take tools ({detail}). Turn on the server's function calling, or offer tools "
        "in text with --set protocol=text, in a new --out.",
        detail,
    )
