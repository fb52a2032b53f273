"""From messages and legal answers to token ids."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

from jinja2 import TemplateError

from knowdo.core.calls import Json
from knowdo.core.errors import InputError, one_line
from knowdo.core.parsing import open_thought

Tokens = tuple[int, ...]
_TAIL = 24  # characters before an answer that can affect how it is split into tokens


class Chat:
    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer
        self.templated = bool(tokenizer.chat_template)
        self._split_tail = lru_cache(maxsize=256)(self._split)

    def render(self, messages: Sequence[Json], thinking: bool = True) -> str:
        """The prompt, up to where the assistant starts to write."""
        if not self.templated:
            return "".join(f"{m['role'].title()}: {m['content']}\n\n" for m in messages) + "Assistant:\n"
        try:
            return self._apply(list(messages), thinking)
        except TemplateError as error:
            if len(messages) < 2 or messages[0]["role"] != "system":
                raise InputError(f"The model's chat template failed: {one_line(error)}.") from None
        # Some templates, such as Gemma's, have no system role.
        system, first, *rest = messages
        return self.render(
            [{**first, "content": f"{system['content']}\n\n{first['content']}"}, *rest], thinking
        )

    def opening(self, messages: Sequence[Json], thinking: bool) -> tuple[str, str]:
        """The prompt, and the tag if it ends by opening a thought, inside which the reply then starts."""
        prompt = self.render(messages, thinking)
        closer = open_thought(prompt.rstrip()[-12:])
        if closer and not thinking:
            return f"{prompt}{closer}\n\n", ""
        return prompt, closer.replace("/", "") if closer else ""

    def _apply(self, messages: list[Json], thinking: bool) -> str:
        text: str = self.tokenizer.apply_chat_template(
            messages, tokenize=False, add_generation_prompt=True, enable_thinking=thinking
        )
        return text

    def encode(self, text: str) -> Tokens:
        # A template writes its own start token; the tokenizer must not add a second.
        return tuple(self.tokenizer.encode(text, add_special_tokens=not self.templated, verbose=False))

    def continuation(self, prompt: str, reply: str) -> Tokens:
        """The tokens of a reply that follows the prompt's own, with which it must not merge."""
        before, whole = self.encode(prompt), self.encode(prompt + reply)
        if whole[: len(before)] == before:
            return whole[len(before) :]
        return tuple(self.tokenizer.encode(reply, add_special_tokens=False, verbose=False))

    def turn_end(self, ends: set[int]) -> Tokens:
        """The one of the model's end tokens with which its template closes a reply."""
        turns = [{"role": role, "content": role * 2} for role in ("user", "assistant", "user")]
        after = self.render(turns).rpartition("assistant" * 2)[2]
        found = [token for token in self.tokenizer.encode(after, add_special_tokens=False) if token in ends]
        return tuple(found[:1] or sorted(ends, key=lambda end: end != self.tokenizer.eos_token_id)[:1])

    def decode(self, tokens: Sequence[int]) -> str:
        return str(self.tokenizer.decode(list(tokens)))

    def with_endings(self, text: str, endings: tuple[str, ...]) -> tuple[Tokens, list[Tokens]]:
        """A shared prefix and one branch per ending, as if each `text + ending` were encoded whole.

        Tokens can merge across the joint, so the endings are encoded behind the last few characters.
        If those do not split as they do in the whole text, every ending is encoded whole.
        """
        stem, branches = self._split_tail(text[-_TAIL:], endings)
        whole = self.encode(text + endings[0])
        joint = (*stem[-2:], *branches[0])
        if whole[-len(joint) :] == joint:
            return whole[: -len(branches[0])], branches
        return self._split(text, endings)

    def _split(self, text: str, endings: tuple[str, ...]) -> tuple[Tokens, list[Tokens]]:
        encoded = [self.encode(text + ending) for ending in endings]
        columns = [*zip(*encoded, strict=False)]
        shared = next((i for i, column in enumerate(columns) if len(set(column)) > 1), len(columns) - 1)
        return encoded[0][:shared], [tokens[shared:] for tokens in encoded]
