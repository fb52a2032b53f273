"""Failures that end a command with one line and an exit status."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches


class KnowdoError(Exception):
    """The base of every failure whose message is written for the user."""


class InputError(KnowdoError):
    """Bad usage or input. The message says what is wrong and how to correct it."""


class Stopped(KnowdoError):
    """The run stopped early because of a budget or a provider's failure, and can be resumed."""


def unknown_name(kind: str, name: str, known: Iterable[str]) -> InputError:
    """The error for a name that is not among `known`, with the nearest one as a hint."""
    names = sorted(set(known))
    closest = get_close_matches(name, names, n=1)
    hint = f"Did you mean {closest[0]!r}? " if closest else ""
    return InputError(f"Unknown {kind} {name!r}. {hint}Choose from: {', '.join(names)}.")


@contextmanager
def user_code_errors(who: str, on: str) -> Iterator[None]:
    """Turn a failure in the user's own code into an InputError that says "`who` failed on `on`"."""
    try:
        yield
    except KnowdoError:
        raise
    except (Exception, SystemExit) as error:
        detail = one_line(f"{type(error).__name__}: {error}").rstrip(".")
        raise InputError(f"{who} failed on {on}: {detail}.") from None


def one_line(text: object, limit: int = 300) -> str:
    """Text from elsewhere, with its whitespace collapsed and cut to fit in a one-line message."""
    line = " ".join(str(text).split())
    return line if len(line) <= limit else line[: limit - 3] + "..."
