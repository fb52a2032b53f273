"""Asks the user to confirm calls, and tells later which calls the user has confirmed.

A question ends on a reference, under which digests of its calls are stored. So a model or a tool that writes
the same words confirms nothing, and the state holds no text. The user agrees with a plain "yes" or, in any
language, by repeating a number that the question shows.
"""

import hashlib
import json
import re
import unicodedata
from collections.abc import Iterable, Mapping, MutableMapping, Sequence
from typing import Any

from knowdo.core.conversation import SYSTEM_ROLES, Message, ToolCall, message_text
from knowdo.rules.enforcement import rule_texts
from knowdo.rules.rule import RuleCheck, UserMessages

MAX_PENDING = 2000
"""The most questions that await an answer. A user whose question was forgotten is asked again."""
_OPENING = "Please confirm that I should do this:"
_INSTRUCTION = 'Reply "yes", or only the number {number}, to go ahead.'
_REFERENCE = re.compile(r"\(#([0-9a-f]{10})\)")
# The question asks for "yes". An answer with any word but these may hold a condition, and is no agreement.
_YES = re.compile("y|yes|yeah|yep|ok|okay|sure|confirm(ed)?|approved?|agreed?|proceed|ahead")
_FILLER = re.compile("i|go|do|it|that|this|the|and|with|please|thanks?|you")


def confirmation_text(
    checks: Iterable[RuleCheck], calls: Iterable[ToolCall], reference: str, own: UserMessages
) -> str:
    """The question for the user. It shows each call whole, since an answer covers only what was shown."""
    lines = [f"- {_shown(call)}" for call in calls]
    instruction = (own.confirm_instruction or _INSTRUCTION).replace("{number}", _number(reference))
    closing = f"{instruction} (#{reference})"
    return "\n".join([own.confirm_message or _OPENING, *lines, rule_texts(checks), closing])


def _number(reference: str) -> str:
    return str(1000 + int(reference, 16) % 9000)


def reference_in(text: str) -> str:
    """The reference of the last question in a text, or an empty string."""
    return "".join(_REFERENCE.findall(text)[-1:])


def agrees(answer: str, tool: str = "", number: str = "") -> bool:
    """Whether an answer is a plain yes or the number. After "yes", it may repeat words of the tool's name."""
    words = "".join(map(_plain, unicodedata.normalize("NFKC", answer).casefold())).split()
    named = re.findall(r"[a-z]+", re.sub(r"(?=[A-Z])", " ", tool).casefold()) if words[:1] == ["yes"] else []
    rest = [word for word in words if word != number and not _YES.fullmatch(word)]
    return len(rest) < len(words) and all(word in named or _FILLER.fullmatch(word) for word in rest)


def _plain(character: str) -> str:
    """Any script's digits as ASCII, and a space for a direction mark or punctuation that asks nothing."""
    kind = unicodedata.category(character)
    if kind == "Nd":
        return str(int(character))
    is_mark = kind in ("Po", "Pd", "Pi", "Pf", "Cf") and "QUESTION" not in unicodedata.name(character, "")
    return " " if is_mark else character


class Confirmations:
    """The confirmations of one conversation. `state` holds JSON, and may be shared among conversations."""

    def __init__(self, state: MutableMapping[str, Any], messages: Sequence[Message], asked: str = "") -> None:
        """`asked` is the reference of a question just before `messages`, if they lack their start."""
        self._state, self._messages, self._asked = state, messages, asked

    def ask(
        self, checks: Sequence[RuleCheck], calls: Sequence[ToolCall], own: UserMessages, random: bytes
    ) -> str:
        """Note that the user is asked about the calls that these checks stop, and return the question."""
        shown = [call for at, call in enumerate(calls) if any(check.call == at for check in checks)]
        reference = hashlib.sha256(random).hexdigest()[:10]
        self._store(reference, [_digest(reference, call) for call in shown])
        return confirmation_text(checks, shown, reference, own)

    def confirmed(self, calls: Mapping[int, ToolCall]) -> set[int]:
        """The keys of the calls that the user's latest message agrees to, and that were not let through."""
        reference, answer = self._latest_answer()
        left = list(self._pending.get(reference, ())) if reference else []
        is_single, found = len(left) == 1, set()
        for at, call in calls.items():
            digest = _digest(reference, call)
            if digest in left and agrees(answer, call.name * is_single, _number(reference)):
                left.remove(digest)
                found.add(at)
        return found

    def use(self, calls: Iterable[ToolCall]) -> None:
        """Use up the confirmation of calls that are let through. Nothing may be awaited since `confirmed`."""
        reference = self._latest_answer()[0]
        left = list(self._pending[reference])
        for call in calls:
            left.remove(_digest(reference, call))
        self._store(reference, left)

    def void_copies(self, text: str) -> None:
        """Withdraw any question that the model's own text repeats, as it may with other words around it."""
        for reference in _REFERENCE.findall(text):
            self._store(reference, [])

    @property
    def _pending(self) -> Mapping[str, list[str]]:
        pending: Mapping[str, list[str]] = self._state.get("pending", {})
        return pending

    def _store(self, reference: str, digests: list[str]) -> None:
        kept = [(key, value) for key, value in {**self._pending, reference: digests}.items() if value]
        self._state["pending"] = dict(kept[-MAX_PENDING:])

    def _latest_answer(self) -> tuple[str, str]:
        """The reference of the question that the user's latest message answers, if any, and that message."""
        dialogue = [message for message in self._messages if message["role"] not in SYSTEM_ROLES]
        # Text that comes beside tool results may be the user's. It agrees to nothing, and ends an agreement.
        spoken = (
            at
            for at, one in enumerate(dialogue)
            if one["role"] != "assistant" and not one.get("tool_call_id")
        )
        at = max(spoken, default=None)
        if at is None or dialogue[at]["role"] != "user":
            return "", ""
        if at == 0:
            return self._asked, message_text(dialogue[0])
        *earlier, question, answer = dialogue[: at + 1]
        reference = reference_in(message_text(question)) if question["role"] == "assistant" else ""
        is_copy = any(reference in message_text(message) for message in earlier)
        return "" if is_copy else reference, message_text(answer)


def _shown(call: ToolCall) -> str:
    parsed = call.parsed()
    arguments = json.dumps(call.arguments if parsed is None else parsed, ensure_ascii=False, sort_keys=True)
    return "".join(one if one.isprintable() else ascii(one)[1:-1] for one in f"{call.name} {arguments}")


def _digest(reference: str, call: ToolCall) -> str:
    return hashlib.sha256(f"{reference} {_shown(call)}".encode()).hexdigest()[:32]
