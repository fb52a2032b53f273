"""Learning which parameters a server refuses, from its errors and never from a model's name."""

import re

from knowdo.core.calls import Json
from knowdo.wire.failures import Failure

_LIMITS = ("max_tokens", "max_completion_tokens")
_DROPPED = {
    "logprobs": "The server refused log-probabilities.",
    "seed": "The server refused seed, so it was dropped: this run is unseeded.",
    "temperature": "The server refused temperature, so it was dropped: the server's default applied.",
    "tool_choice": "The server refused tool_choice, so a call could only be asked for in words.",
    "stream_options": "The server refused stream_options, so token counts may be estimates.",
}
_SWITCHED = "The server refused {}, so the same cap was sent as {}. Reasoning counts against that cap."
_UNSUPPORTED = re.compile(
    "support|unknown|unrecogni|unexpected|deprecated|removed|instead"
    "|not (allowed|permitted|available|enabled)",
    re.I,
)
_RANGE = re.compile("too (large|small|big)|at (most|least)|less than|greater than|exceed|between", re.I)


class Adapter:
    """Each change is made once and then holds for the rest of the run."""

    def __init__(self, limit: str, may_switch: bool) -> None:
        self._limit, self._may_switch = limit, may_switch
        self._changes: dict[str, str] = {}
        self._suspected = False

    def apply(self, body: Json) -> tuple[Json, tuple[str, ...]]:
        """The body to send, and a note for each change made to it."""
        notes = tuple(note for name, note in self._changes.items() if name in body)
        dropped = self._changes.keys() & _DROPPED.keys()
        if "logprobs" in dropped:
            dropped.add("top_logprobs")
        return {
            self._limit if k == "max_tokens" else k: v for k, v in body.items() if k not in dropped
        }, notes

    def learn(self, sent: Json, failure: Failure) -> bool:
        """Whether the failure blames a parameter that the next attempt will not carry."""
        if failure.kind not in ("request", "auth") or failure.status == 401:
            return False
        said = f"{failure.param} {failure.message}"
        for name in _LIMITS:
            if name in sent and name in said:
                other = _LIMITS[name == _LIMITS[0]]
                if name != self._limit:
                    return True  # another call in flight has switched already
                if (
                    self._may_switch
                    and (other in said or _UNSUPPORTED.search(said))
                    and not _RANGE.search(said)
                ):
                    self._limit, self._may_switch = other, False
                    self._changes["max_tokens"] = _SWITCHED.format(name, other)
                    return True
        for name, note in _DROPPED.items():
            if name in sent and name in said.lower() and _refuses(name, said):
                self._changes[name] = note
                return True
        if "logprobs" not in sent:
            return False
        # They are our own request, so a refusal that gives no reason, twice, is put down to them.
        if self._suspected:
            self._changes["logprobs"] = _DROPPED["logprobs"]
        self._suspected = True
        return True


def first_adapter(kind: str, host: str) -> Adapter:
    # Ollama silently ignores the newer name, and OpenAI's reasoning models refuse the older one.
    newer = kind == "openai" and host == "api.openai.com"
    return Adapter("max_completion_tokens" if newer else "max_tokens", kind == "openai")


def _refuses(name: str, said: str) -> bool:
    """A temperature that is merely out of range is the user's to mend, not ours to drop."""
    return name != "temperature" or bool(_UNSUPPORTED.search(said) and not _RANGE.search(said))
