"""A distribution over the legal answers, from a Chat Completions reply's top log-probabilities."""

import math
import re

from knowdo.core.calls import Answers, Json
from knowdo.core.parsing import find_answer
from knowdo.core.thoughts import split_reasoning
from knowdo.wire.common import obj, objects, text_of

_DECORATION = " \t\n*_`\"'[(<=:"
_ENOUGH_MASS = 0.5


def answer_probabilities(body: Json, answers: Answers) -> dict[str, float] | None:
    """Read the alternatives at the answer's first token, or None if they do not settle it.

    They do not when a likely token could start two answers (1 and 12), or when the listed tokens
    that start an answer hold less than half of the probability.
    """
    choice = next(iter(objects(body.get("choices"))), {})
    tokens = objects(obj(choice.get("logprobs")).get("content"))
    texts = [text_of(token.get("token")) for token in tokens]
    text = "".join(texts)
    answer = split_reasoning(text)[1]
    start = max(0, text.rfind(answer))  # the tokens of a thought are listed too
    found = find_answer(answer, answers.options, answers.marker)
    named = re.compile(re.escape(found[0]), re.I).search(text, start + found[1]) if found else None
    if not named:
        return None
    end = 0
    for token, piece in zip(tokens, texts, strict=True):
        end += len(piece)
        if end > named.start():
            return _shares(objects(token.get("top_logprobs")), answers.options)
    return None


def _shares(alternatives: list[Json], options: tuple[str, ...]) -> dict[str, float] | None:
    mass = dict.fromkeys(options, 0.0)
    for alternative in alternatives:
        start = text_of(alternative.get("token")).lstrip(_DECORATION).casefold()
        logprob = alternative.get("logprob")
        if not start or not isinstance(logprob, int | float) or not logprob <= 1e-6:
            continue
        starts = [option for option in options if option.casefold().startswith(start)]
        if len(starts) == 1:
            mass[starts[0]] += math.exp(logprob)
        elif starts and math.exp(logprob) > 0.01:
            return None
    total = sum(mass.values())
    if len(alternatives) < 2 or total < _ENOUGH_MASS:
        return None
    return {option: share / total for option, share in mass.items()}
