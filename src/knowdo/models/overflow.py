"""The one message for a prompt that does not fit, whichever model found it out."""

from knowdo.core.errors import InputError


def overflow(detail: str) -> InputError:
    return InputError(
        f"A prompt does not fit the model's context window ({detail}). In a new run, shorten it with "
        "--set horizon=N, window=N or repeats=N, or lower max_tokens."
    )
