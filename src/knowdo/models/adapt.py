"""Adapts request bodies to the parameters that a server accepts.

What a server refuses is learned from its error messages, and is never guessed from a model's name.
"""

import re
from typing import Any

from knowdo.core.types import Json
from knowdo.providers.common import LIMITS, obj
from knowdo.providers.errors import Failure

_LIMIT_NAMES = ("max_tokens", "max_completion_tokens")
_EFFORT_NOTE = "The model has no reasoning_effort, so it was dropped: the model's default applied."
_EFFORT_FIELDS = {
    "reasoning_effort": r"reasoning.?effort|support (thinking|reasoning)",
    "reasoning": r"reasoning",
    "output_config": r"output_config|effort",
    "think": r"\bthink(ing)?\b",
}
"""Each API's field for the reasoning effort, and a pattern for how an error names it."""
_THINKING_FIELDS = {**_EFFORT_FIELDS, "chat_template_kwargs": r"chat.?template"}
_DROP_NOTES = {
    "logprobs": "The server refused log-probabilities.",
    "seed": "The server refused seed, so it was dropped: this run is unseeded.",
    "temperature": "The server refused temperature, so it was dropped: the server's default applied.",
    "tool_choice": "The server refused tool_choice, so a call could only be asked for in words.",
    "stream_options": "The server refused stream_options, so token counts may be estimates.",
    **dict.fromkeys(_EFFORT_FIELDS, _EFFORT_NOTE),
    "chat_template_kwargs": "The server refused chat_template_kwargs, so the template's defaults applied.",
}
_RENAME_NOTE = "The server refused {}, so the same cap was sent as {}. Reasoning counts against that cap."
_LOWERED_NOTE = "The model writes at most {:,} tokens, so max_tokens was lowered to that."
_RAISED_NOTE = "The server takes no max_tokens below {:,}, so it was raised to that."

_NO_SUCH_FIELD = re.compile(
    r"extra.(inputs|fields|forbidden)|extraneous key|additional properties|support parameters?\b"
    r"|(unknown|unrecogni[sz]ed|unexpected|unsupported) (name|field|param|key|(request )?argument)",
    re.I,
)
_UNSUPPORTED = re.compile(
    "support|unknown|unrecogni|unexpected|deprecated|removed|instead|only enabled"
    "|not (allowed|permitted|available|enabled|accepted)",
    re.I,
)
_FIXED = re.compile(
    r"only (the default|be (set to )?\d|\d[\d.]* is)|(cannot|can't) be (set|changed|modified)(?! (to|above))"
    r"|must be (set to |exactly |equal to )?1(\.0)?(?![\d.]?\d| or)",
    re.I,
)
_RANGE = re.compile(
    r"too (large|small|big)|at (most|least)|less than|greater than|exceed|between|\brange\b|[<>]="
    r"|(above max|below min)imum",
    re.I,
)
_VALUE = re.compile(r"\bvalues?\b|\blevels?\b|one of|should be|must be|variant", re.I)
_ABOUT_LIMIT = re.compile(r"max(imum)?.?(new.?|output.?|completion.?)?tokens|max_gen_len", re.I)
_COUNT = r"[ :`'\"(]*(\d{1,3}(?:,\d{3})+|\d{1,9})(?!\d)"
_CAP = re.compile(
    r"(?:at most|less (?:than )?or equal to|<=|\d > |limit (?:of|is)|(?:not|cannot) (?:exceed|be \w+ than)"
    r"|(?:no|not) (?:more|greater) than|up to|(?:maximum|max)(?: \w+){0,5} (?:is|of)|maximum(?: allowed)?:"
    r"|[\[(]\s*[01],\s*|between [01] and|from [01] (?:\(inclusive\) )?to|(?P<below>less than|lower than))"
    rf"{_COUNT}(?P<open> \(exclusive\))?",
    re.I,
)
_FLOOR = re.compile(rf"(?:at least|>=|greater than or equal to){_COUNT}", re.I)


class ParameterAdapter:
    """Rewrites request bodies for one server. A change is learned once and holds for the rest of the run."""

    def __init__(self, limit: str, may_switch: bool) -> None:
        self._renamed, self._may_switch = {"max_tokens": limit}, may_switch
        self._changes: dict[str, str] = {}
        self._floor = 0
        self._logprobs_suspected = False
        self.cap: int | None = None
        """The most tokens that the model writes, once an error has named it."""

    def apply(self, body: Json) -> tuple[Json, tuple[str, ...]]:
        """Return the body to send, and a note for each change that was made to it."""
        notes = [note for name, note in self._changes.items() if name in body]
        dropped = self._changes.keys() & _DROP_NOTES.keys()
        if "logprobs" in dropped:
            dropped.add("top_logprobs")
        sent = {self._renamed.get(k, k): v for k, v in body.items() if k not in dropped}
        for name, limit in _token_limits(sent).items():
            if self.cap and limit > self.cap:
                sent[name] = self.cap
                notes.append(_LOWERED_NOTE.format(self.cap))
            elif limit < self._floor:
                sent[name] = self._floor
                notes.append(_RAISED_NOTE.format(self._floor))
        return sent, tuple(dict.fromkeys(notes))

    def learn(self, sent: Json, failure: Failure) -> bool:
        """Learn from a failed request. Return True if it should be tried again, with any changes applied."""
        if failure.kind not in ("request", "auth") or failure.status == 401:
            return False
        message = f"{failure.param} {failure.message}"
        if self._is_current(sent):  # otherwise another call in flight has learnt it already
            _ = (
                self._learn_token_limit(sent, message)
                or self._rename_token_limit(sent, message)
                or self._drop_parameter(sent, message)
            )
        if not self._is_current(sent):
            return True
        if "logprobs" not in sent:
            return False
        # Only knowdo wants log-probabilities, so they are dropped after two unexplained refusals.
        if self._logprobs_suspected:
            self._changes["logprobs"] = _DROP_NOTES["logprobs"]
        self._logprobs_suspected = True
        return True

    def _is_current(self, sent: Json) -> bool:
        return self.apply(sent)[0] == sent

    def _learn_token_limit(self, sent: Json, message: str) -> bool:
        limit = max(_token_limits(sent).values(), default=0)
        if not (limit and (about := _ABOUT_LIMIT.search(message))) or "budget" in message:
            return False
        for found in _CAP.finditer(message, max(0, about.start() - 60)):
            cap = int(found[2].replace(",", "")) - bool(found["below"] or found["open"])
            if max(self._floor, 1) < cap < limit:
                self.cap = cap
                return True
        floor = int(least[1].replace(",", "")) if (least := _FLOOR.search(message, about.start())) else 0
        if limit < floor <= (self.cap or floor):
            self._floor = floor
            return True
        return False

    def _rename_token_limit(self, sent: Json, message: str) -> bool:
        name = self._renamed.get("max_tokens", "max_tokens")
        other = _LIMIT_NAMES[name == _LIMIT_NAMES[0]]
        if not (
            self._may_switch
            and name in sent
            and name in message
            and (other in message or _says_unsupported(message))
        ):
            return False
        if _RANGE.search(message):
            return False
        self._renamed, self._may_switch = dict.fromkeys(_LIMIT_NAMES, other), False
        self._changes["max_tokens"] = _RENAME_NOTE.format(name, other)
        return True

    def _drop_parameter(self, sent: Json, message: str) -> bool:
        for name, note in _DROP_NOTES.items():
            named = name in sent and re.search(_THINKING_FIELDS.get(name, name), message, re.I)
            if named and _refuses_parameter(name, sent[name], message):
                self._changes[name] = note
                return True
        return False


def new_adapter(kind: str, host: str) -> ParameterAdapter:
    """Return a new adapter, which starts with this host's likeliest name for the token limit."""
    # Ollama silently ignores the newer name, and OpenAI's reasoning models refuse the older one.
    newer = kind == "openai" and host == "api.openai.com"
    return ParameterAdapter("max_completion_tokens" if newer else "max_tokens", kind == "openai")


def _token_limits(body: Json) -> dict[str, int]:
    return {name: body[name] for name in LIMITS if isinstance(body.get(name), int) and body[name] > 0}


def _says_unsupported(message: str) -> bool:
    return bool(_NO_SUCH_FIELD.search(message) or _UNSUPPORTED.search(message))


def _refuses_parameter(name: str, value: Any, message: str) -> bool:
    """Whether the parameter itself is refused. A wrong value is not dropped: the user must correct it."""
    if name == "temperature":
        return bool(_FIXED.search(message)) or (_says_unsupported(message) and not _RANGE.search(message))
    if name not in _THINKING_FIELDS:
        return True
    if name in _EFFORT_FIELDS and re.search(r"\b(tools?|temperature|top_p|summary|max\w*_tokens)\b", message):
        return False  # it is refused only beside another parameter, or is not what was refused
    if _NO_SUCH_FIELD.search(message):
        return True
    effort = obj(value).get("effort", value)
    quoted = isinstance(effort, str) and re.search(rf"(?<![\w-]){re.escape(effort)}(?![\w-])", message)
    return _says_unsupported(message) and not quoted and not _VALUE.search(message)
