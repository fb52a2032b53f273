"""The one message for a prompt that does not fit, whichever model found it out."""

from knowdo.core.errors import InputError


class Overflow(InputError):
    def __init__(self, message: str, detail: str) -> None:
        super().__init__(message)
        self.detail = detail


def overflow(detail: str) -> Overflow:
    return Overflow(
        f"A prompt does not fit the model's context window ({detail}). In a new run, shorten it with "
        "--set horizon=N, window=N or repeats=N, or lower max_tokens.",
        detail,
    )
