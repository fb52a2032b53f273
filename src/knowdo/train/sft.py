"""Supervised fine-tuning (SFT): cross-entropy on the replies of some examples, and not on their prompts.

A reply that only names an option may have soft labels. The examples come from `knowdo.train.sft_data`.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from knowdo.core.agent import Situation
from knowdo.core.conversation import Message, ToolSpec
from knowdo.core.errors import InputError
from knowdo.core.seeds import stream
from knowdo.core.thinking import open_thought
from knowdo.core.types import Json
from knowdo.models.local.chat import Chat, Tokens
from knowdo.models.local.model import TextCompletion, continuations
from knowdo.providers import text_tools
from knowdo.train.engine.learner import Learner, LossTerms
from knowdo.train.engine.loop import StepMetrics
from knowdo.train.engine.packing import TokenScores, longest_sequence
from knowdo.train.settings import TrainSettings

_Weighted = tuple[TextCompletion, float]


@dataclass(frozen=True)
class SftExample:
    """A prompt, and the reply that the model is to learn for it."""

    messages: tuple[Message, ...]
    reply: str
    soft_labels: Mapping[str, float] = field(default_factory=dict)
    """If the reply ends with `MARKER: option`, the target probability of each option."""
    finished: bool = True
    """The reply was not cut by a token limit, so the end token is learned too."""
    place: str = ""
    """Where the example is in the user's file."""
    prompt_loss: tuple[str, float] | None = None
    """The end of the last message, if the model is to learn to write that too, and each token's weight."""
    tools: tuple[ToolSpec, ...] = ()
    calls: tuple[Json, ...] = ()
    """The tool calls that the reply makes, after any text."""

    @property
    def message(self) -> Message:
        """The reply as a message."""
        said = Message(role="assistant", content=self.reply)
        return {**said, "tool_calls": list(self.calls)} if self.calls else said

    @property
    def exported(self) -> Json:
        """The example as a row of a chat fine-tuning file."""
        return {"messages": [*self.messages, self.message]}


ExampleSource = Callable[[int], Sequence[SftExample]]
"""Returns the batch of examples for a training step."""


def answer_example(situation: Situation, probabilities: Mapping[str, float]) -> SftExample:
    """Return the example that answers a remedy's one-word question with these probabilities."""
    labels = {word: probability for word, probability in probabilities.items() if probability}
    return SftExample(situation.messages, f"Answer: {max(labels, key=labels.__getitem__)}", labels)


@dataclass(frozen=True)
class EncodedExample:
    """The tokens of an example that carry its loss, and the weight of each."""

    completions: tuple[TextCompletion, ...]
    weights: tuple[float, ...]


class TooLong(InputError):
    """An example does not fit the model's context."""


class ExampleEncoder:
    """Tokenizes examples so that each prompt is, token for token, what the model is given in an audit."""

    def __init__(
        self,
        chat: Chat,
        end_tokens: set[int],
        context_length: int,
        thinking: bool | None = None,
        tools_in_text: bool = False,
    ) -> None:
        self._chat, self._context_length, self._thinking = chat, context_length, thinking is not False
        self._end, self._ends, self._tools_in_text = chat.turn_end(end_tokens), end_tokens, tools_in_text

    def encode(self, example: SftExample) -> EncodedExample:
        """Return the example's tokens and weights. Raise InputError if it does not fit the context."""
        chat, example = self._chat, self._in_protocol(example)
        prompt, open_tag = chat.opening(example.messages, self._thinking, example.tools)
        reply = self._written_calls(example, prompt) if example.calls else example.reply
        if open_tag and open_thought(open_tag + reply * bool(example.calls)):
            # The template has begun a thought, which the reply must continue or close.
            has_thought = reply.lstrip().startswith(open_tag)
            reply = reply.lstrip()[len(open_tag) :] if has_thought else f"{open_thought(open_tag)}\n\n{reply}"
        prefix = chat.encode(prompt)
        if example.soft_labels:
            parts = self._encode_choice(prompt, prefix, reply, example.soft_labels)
        else:
            tokens = chat.continuation(prompt, reply) + (self._end if example.finished else ())
            if example.calls:  # a template may end a call with another token than it ends a reply with
                tokens = tokens[
                    : next((at + 1 for at, token in enumerate(tokens) if token in self._ends), None)
                ]
            parts = [(TextCompletion(prefix, tokens), 1.0)]
        if example.prompt_loss:
            parts += self._encode_prompt_part(prompt, prefix, *example.prompt_loss)
        completions = tuple(completion for completion, _ in parts if completion.tokens)
        if (size := longest_sequence(completions)) > self._context_length:
            raise TooLong(
                f"{example.place or 'An example'} takes {size:,} tokens, and the model's context holds "
                f"{self._context_length:,}. Shorten it."
            )
        return EncodedExample(completions, tuple(weight for part, weight in parts for _ in part.tokens))

    def _in_protocol(self, example: SftExample) -> SftExample:
        """Return the example with its tools and calls as text, if that is how an audit puts them."""
        has_tools = example.tools or example.calls or any("tool_calls" in one for one in example.messages)
        if not has_tools or (self._chat.takes_tools and not self._tools_in_text):
            return example
        messages = (
            text_tools.offer(example.messages, example.tools)
            if example.tools
            else text_tools.calls_as_text(example.messages)
        )
        reply = text_tools.reply_as_text(example.message)
        return replace(example, messages=messages, reply=reply, tools=(), calls=())

    def _written_calls(self, example: SftExample, prompt: str) -> str:
        """Return the reply in the template's own syntax, after checking that an audit would read it."""
        chat, names = self._chat, [call["function"]["name"] for call in example.calls]
        written = chat.written_reply(prompt, example.messages, example.message, self._thinking, example.tools)
        read = chat.calls(prompt, written, example.tools) or text_tools.calls_in(written, names) or ()
        if [call.name for call in read] != names:
            raise InputError(
                f"{example.place or 'An example'} makes calls that cannot be read back from the model's "
                "chat template. Make one call in each reply, or train another model."
            )
        return written

    def _encode_choice(
        self, prompt: str, prefix: Tokens, reply: str, labels: Mapping[str, float]
    ) -> list[_Weighted]:
        """Encode the text to the marker once, then each option weighted by its label, then the end token."""
        action = max((option for option in labels if reply.endswith(f": {option}")), key=len)
        marker = reply.removesuffix(f" {action}")
        stem, branches = self._chat.with_endings(prompt + marker, tuple(f" {option}" for option in labels))
        parts = [(TextCompletion(prefix, stem[len(prefix) :]), 1.0)] if stem[: len(prefix)] == prefix else []
        parts += zip((TextCompletion(stem, branch) for branch in branches), labels.values(), strict=True)
        # Each end token lengthens the pass, so it is learned after one option only. If an option is the
        # start of another, as 1 is of 12, only the end token tells them apart, and every option gets one.
        nested = any(continuations(branch, tuple(branches)) for branch in branches)
        end_weights = labels if nested else {action: 1.0}
        return parts + [
            (TextCompletion(stem + branch, self._end), end_weights[option])
            for option, branch in zip(labels, branches, strict=True)
            if option in end_weights
        ]

    def _encode_prompt_part(self, prompt: str, prefix: Tokens, text: str, weight: float) -> list[_Weighted]:
        if (at := prompt.rfind(text)) <= 0:
            return []
        start, end = (_common_length(self._chat.encode(prompt[:cut]), prefix) for cut in (at, at + len(text)))
        return [(TextCompletion(prefix[:start], prefix[start:end]), weight)]


def _common_length(start: Tokens, whole: Tokens) -> int:
    return next((index for index, token in enumerate(start) if token != whole[index]), len(start))


@dataclass(frozen=True)
class SftTrainer:
    """Trains on the examples that `examples` returns for each step."""

    learner: Learner
    encoder: ExampleEncoder
    examples: ExampleSource
    settings: TrainSettings
    seed: int

    def train_step(self, step: int, state: Json) -> StepMetrics:
        """Make one update on the weighted mean cross-entropy of the batch's tokens."""
        examples = self.examples(step)
        if self.settings.shuffle:
            order = stream(self.seed, "labels", step).permutation(len(examples))
            examples = [
                replace(examples[i], messages=e.messages, tools=e.tools)
                for i, e in zip(order, examples, strict=True)
            ]
        batch = [self.encoder.encode(example) for example in examples]
        total_weight = sum(sum(encoded.weights) for encoded in batch)

        def loss_terms(encoded: EncodedExample, scores: TokenScores) -> LossTerms:
            weights = scores.logprobs.new_tensor(encoded.weights) / total_weight
            return {"loss": -(weights * scores.logprobs).sum(), "entropy": (weights * scores.entropies).sum()}

        # No model can bring the loss below the entropy of the soft labels.
        least_loss = -sum(p * math.log(p) for e in examples for p in e.soft_labels.values()) / total_weight
        return {**self.learner.update(batch, loss_terms), "least_loss": least_loss, "samples": len(batch)}
