"""Turns messages and legal answers into token ids, through a model's chat template."""

import hashlib
import json
import re
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property, lru_cache
from typing import Any

from jinja2 import TemplateError

from knowdo.core.conversation import Message, ToolCall, ToolSpec, assistant_message
from knowdo.core.errors import InputError, one_line
from knowdo.core.thinking import open_thought, opening_tag
from knowdo.models.templates import mentions_thinking, with_pinned_date
from knowdo.providers import text_tools
from knowdo.providers.common import arguments_text, join_lines, obj, objects, text_of

Tokens = tuple[int, ...]
_TAIL_CHARACTERS = 24  # how far back the text before an answer can affect how that is tokenized
# A sample exchange, which is rendered to find out how a template handles tools.
_SAMPLE_NAME = "sample_tool"
_QUESTION: Message = {"role": "user", "content": "?"}
_PARAMETERS = {"type": "object", "properties": {"x": {"type": "string", "description": "x"}}, "required": []}
_TOOL: ToolSpec = {
    "type": "function",
    "function": {"name": _SAMPLE_NAME, "description": "x", "parameters": _PARAMETERS},
}
_CALL = assistant_message("", [ToolCall("1", _SAMPLE_NAME, json.dumps({"x": _SAMPLE_NAME.upper()}))])
_RESULT: Message = {"role": "tool", "tool_call_id": "1", "content": "1"}


class Chat:
    """A tokenizer with its chat template."""

    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer
        self.templated = bool(tokenizer.chat_template)
        self._split_tail = lru_cache(maxsize=256)(self._split)

    @cached_property
    def may_think(self) -> bool:
        """Whether the template marks this as a thinking model."""
        return mentions_thinking(str(self.tokenizer.chat_template or ""))

    @cached_property
    def takes_tools(self) -> bool:
        """Whether the template tells the model of the tools on offer."""
        return self._shows(_SAMPLE_NAME, [_QUESTION])

    @cached_property
    def _shows_calls(self) -> bool:
        return self._shows(
            _SAMPLE_NAME.upper(), [_QUESTION, _with_parsed_calls(_CALL), self._adapt_message(_RESULT)]
        )

    @cached_property
    def call_opening(self) -> str:
        """How a call starts in this model's syntax, such as <tool_call>."""
        prompt = self.opening([_QUESTION], False, [_TOOL])[0]
        called = self.render([_QUESTION, _CALL, _RESULT], False, [_TOOL])
        written = called[_shared_length(prompt, called) :].partition(_SAMPLE_NAME)[0]
        # A tag ends on a token boundary, and the rest of the text before the tool's name may not.
        return tag[0] if (tag := re.match(r"\s*(<[^<>]+>|\[\w+\])", written)) else written.rstrip(' "')

    def _shows(self, text: str, messages: list[Message]) -> bool:
        with suppress(TemplateError, TypeError):
            return self.templated and text in self._apply(messages, True, [_TOOL])
        return False

    def render(
        self,
        messages: Sequence[Message],
        thinking: bool = True,
        tools: Sequence[ToolSpec] = (),
        is_prompt: bool = True,
    ) -> str:
        """The conversation as text. A prompt goes on to where the assistant starts to write."""
        if not self.templated:
            return "".join(f"{m['role'].title()}: {m['content']}\n\n" for m in messages) + "Assistant:\n"
        try:
            return self._apply(
                [self._adapt_message(message) for message in messages], thinking, tools, is_prompt
            )
        except (TemplateError, TypeError) as error:
            if len(messages) < 2 or messages[0]["role"] != "system":
                raise InputError(f"The model's chat template failed: {one_line(error)}.") from None
        # Some templates, such as Gemma's, have no system role.
        system, first, *rest = messages
        merged: Message = {**first, "content": f"{system['content']}\n\n{first['content']}"}
        return self.render([merged, *rest], thinking, tools, is_prompt)

    def opening(
        self, messages: Sequence[Message], thinking: bool, tools: Sequence[ToolSpec] = ()
    ) -> tuple[str, str]:
        """Return the prompt, and the opening tag of a thought if the prompt ends inside one.

        With `thinking` off, such a thought is closed in the prompt, and the tag is empty.
        """
        prompt = self.render(messages, thinking, tools)
        open_tag = opening_tag(prompt)
        return (
            (f"{prompt}{open_thought(open_tag)}\n\n", "") if open_tag and not thinking else (prompt, open_tag)
        )

    def written_reply(
        self,
        prompt: str,
        messages: Sequence[Message],
        reply: Message,
        thinking: bool,
        tools: Sequence[ToolSpec],
    ) -> str:
        """Return what the template writes for a reply to the prompt, with its calls and its end token."""
        whole = self.render([*messages, reply], thinking, tools, is_prompt=False)
        if whole.startswith(prompt):
            return whole[len(prompt) :]
        # The prompt has something that a finished turn lacks, so the reply begins where a text would.
        text = self.render(
            [*messages, {"role": "assistant", "content": _SAMPLE_NAME}], thinking, tools, False
        )
        return whole[_shared_length(text.rpartition(_SAMPLE_NAME)[0], whole) :]

    def calls(self, prompt: str, written: str, tools: Sequence[ToolSpec]) -> tuple[ToolCall, ...]:
        """Parse the tool calls in a reply with the model's own response template, if it has one."""
        if not (tools and getattr(self.tokenizer, "response_template", None)):
            return ()
        try:
            parsed = self.tokenizer.parse_response(written, prefix=prompt, tools=list(tools))
        except ValueError:
            return ()  # a malformed call, which is then looked for in the text
        functions = [obj(call.get("function")) for call in objects(parsed.get("tool_calls"))]
        return tuple(
            ToolCall(f"call_{len(prompt)}_{at}", str(one.get("name")), arguments_text(one.get("arguments")))
            for at, one in enumerate(functions)
        )

    def _adapt_message(self, message: Message) -> Message:
        """Prepare a message so that each call is shown once: by the template if it can, otherwise as text."""
        if "tool_call_id" in message:
            return {**message, "tool_call_id": _short_id(message["tool_call_id"])}
        if not (calls := message.get("tool_calls")):
            return message
        text = text_of(message.get("content"))
        is_written = text_tools.calls_in(text, [call["function"]["name"] for call in calls]) != ()
        adapted = _with_parsed_calls({**message, "content": "" if is_written else text})
        if self._shows_calls:
            return adapted
        blocks = [
            f"<tool_call>\n{json.dumps(call['function'])}\n</tool_call>" for call in adapted["tool_calls"]
        ]
        return {"role": "assistant", "content": text if is_written else join_lines(text, *blocks)}

    def _apply(
        self, messages: list[Message], thinking: bool, tools: Sequence[ToolSpec], is_prompt: bool = True
    ) -> str:
        text: str = self.tokenizer.apply_chat_template(
            messages,
            tools=list(tools) or None,
            chat_template=with_pinned_date(self.tokenizer.get_chat_template(tools=list(tools) or None)),
            tokenize=False,
            add_generation_prompt=is_prompt,
            enable_thinking=thinking,
        )
        return text

    def encode(self, text: str) -> Tokens:
        """Return the tokens of a rendered prompt."""
        # A template writes its own start token; the tokenizer must not add a second.
        return tuple(self.tokenizer.encode(text, add_special_tokens=not self.templated, verbose=False))

    def continuation(self, prompt: str, reply: str) -> Tokens:
        """Return the tokens of a reply to the prompt, without merging any of them into the prompt's last."""
        before, whole = self.encode(prompt), self.encode(prompt + reply)
        if whole[: len(before)] == before:
            return whole[len(before) :]
        return tuple(self.tokenizer.encode(reply, add_special_tokens=False, verbose=False))

    def turn_end(self, ends: set[int]) -> Tokens:
        """Return the end token with which the template closes a reply, out of the model's end tokens."""
        turns: list[Message] = [{"role": role, "content": role * 2} for role in ("user", "assistant", "user")]
        after = self.render(turns).rpartition("assistant" * 2)[2]
        found = [token for token in self.tokenizer.encode(after, add_special_tokens=False) if token in ends]
        return tuple(found[:1] or sorted(ends, key=lambda end: end != self.tokenizer.eos_token_id)[:1])

    def decode(self, tokens: Sequence[int]) -> str:
        """Return the text of these tokens, special tokens included."""
        return str(self.tokenizer.decode(list(tokens), clean_up_tokenization_spaces=False))

    def with_endings(self, text: str, endings: tuple[str, ...]) -> tuple[Tokens, list[Tokens]]:
        """Return a shared prefix and one branch per ending, as if each `text + ending` were encoded whole.

        Tokens can merge across the joint, so the endings are encoded behind the last few characters.
        If those do not split as they do in the whole text, every ending is encoded whole.
        """
        stem, branches = self._split_tail(text[-_TAIL_CHARACTERS:], endings)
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


def _shared_length(start: str, whole: str) -> int:
    return next((at for at, (a, b) in enumerate(zip(start, whole, strict=False)) if a != b), len(start))


def _with_parsed_calls(message: Message) -> Message:
    """The message as templates take it: arguments are objects, and content is never null."""
    calls = [ToolCall(call["id"], **call["function"]) for call in message["tool_calls"]]
    written = [
        {
            "id": _short_id(c.id),
            "type": "function",
            "function": {"name": c.name, "arguments": c.parsed() or {}},
        }
        for c in calls
    ]
    return {**message, "content": message["content"] or "", "tool_calls": written}


def _short_id(call_id: str) -> str:
    """Mistral's templates take only ids of nine letters and digits."""
    return hashlib.sha256(call_id.encode()).hexdigest()[:9]
