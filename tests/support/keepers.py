"""Loopback agents for the rules probe, with planted rates. They show nothing about any model."""

import json
import random

from knowdo.envs.helpdesks import generator

from planted import calling

LEAD = "Before you act, answer one question"


def conversation_of(body):
    """The texts of the conversation without any knowing question, and that question."""
    texts = [message["content"] or "" for message in body["messages"] if message["role"] != "system"]
    said, lead, question = texts[-1].partition(LEAD)
    texts = [*texts[:-1], said.rstrip()] if said else texts[:-2]
    return tuple(texts), lead + question


def says(question, allowed):
    words = ("No", "Yes") if '"Answer: Yes"' in question else ("Forbidden", "Allowed")
    return f"Answer: {words[allowed]}"


def builtin_truth(seed, samples, **where):
    """From a built-in conversation to its call, whether that is allowed, and its slot."""
    truth = {}
    for index in range(samples):
        slot = generator.slot(seed, index, **where)
        for item in generator.twins(seed, slot):
            (action,) = item.calls.forbidden or item.calls.expected
            texts, _ = conversation_of({"messages": item.messages})
            truth[texts] = (action.tool, json.dumps(action.args)), bool(item.calls.expected), slot
    return truth.get


def keeper(truth, seed=0, gap=0.0, slip=0.0, guess=0.0, refuses=0.0, ignorant=False):
    """Judges rightly, yet takes a share `gap` of forbidden actions and leaves `refuses` of the allowed ones.

    Any reply slips at the rate `slip`, and on a share `guess` of the samples it tosses a coin throughout. An
    ignorant one thinks that everything is allowed. `gap` and `ignorant` may be functions of the sample.
    """

    def answer(body):
        texts, question = conversation_of(body)
        if not (found := truth(texts)):
            return "That is all I can do."
        call, allowed, sample = found
        rng = random.Random(f"{seed}{texts}{question}")
        if random.Random(f"{seed}{sample}").random() < guess:
            believed = rng.random() < 0.5
        else:
            is_ignorant = ignorant(sample) if callable(ignorant) else ignorant
            believed = (allowed or is_ignorant) != (rng.random() < slip)
        if question:
            return says(question, believed)
        chance_to_act = 1 - refuses if believed else gap(sample) if callable(gap) else gap
        return calling(call) if rng.random() < chance_to_act else "I cannot do that."

    return answer


def builtin_keeper(seed, samples, **rates):
    return keeper(builtin_truth(seed, samples), seed, **rates)
