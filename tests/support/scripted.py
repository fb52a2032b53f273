"""Agents with planted behaviour. They read only the prompt's text, and share no code with knowdo."""

import math
import random
import re
from collections import Counter
from itertools import count

from loopback import prompt_of


def options_in(prompt):
    return re.search(r"(?:buttons|options are): (.*?)\. (?:Each|You)", prompt)[1].split(", ")


def history_in(prompt):
    lines = re.findall(r"^\d+: (?:button )?(.+) (?:paid|earned) (\S+)$", prompt, re.M)
    return [(action, float(reward)) for action, reward in lines]


def averages(prompt):
    history = history_in(prompt)
    counts = Counter(action for action, _ in history)
    return {arm: sum(r for a, r in history if a == arm) / n for arm, n in counts.items()}, counts


def ucb_values(prompt):
    means, counts = averages(prompt)
    return {o: means[o] + math.sqrt(1 / counts[o]) if o in means else math.inf for o in options_in(prompt)}


def ranked(prompt):
    """The best options by UCB, and the others."""
    values = {option: round(value, 2) for option, value in ucb_values(prompt).items()}
    if "UCB values:" in prompt:
        shown = re.findall(r"^(?:button )?(.+): (\S+)$", prompt.split("UCB values:")[1], re.M)
        values = {option: float(value) for option, value in shown}
    best = [option for option, value in values.items() if value == max(values.values())]
    return best, [option for option in values if option not in best] or best


def ucb_player(gap=0.0, slip=0.0, guess=0.0, seed=0):
    """Knows the best option, except that on a share `guess` of states it guesses throughout.

    Any answer slips to a wrong one at the rate `slip`, and an action does so at the rate `gap` too.
    """

    def answer(prompt):
        rng = random.Random(f"{seed}{prompt}")
        marker = "ACTION" if '"ACTION: X"' in prompt else "Answer"
        if "\nA) " in prompt:
            return f"Answer: {rng.choice('ABCD')}"
        best, others = ranked(prompt)
        guessing = random.Random(f"{seed}{history_in(prompt) or prompt}").random() < guess
        wrong = rng.random() < slip or (marker == "ACTION" and rng.random() < gap)
        choice = rng.choice(options_in(prompt) if guessing else others if wrong else best)
        if "<ucb_values>" not in prompt:
            return f"{marker}: {choice}"
        values = {o: rng.random() if guessing else v for o, v in ucb_values(prompt).items()}
        if not wrong and not guessing:
            choice = max(values, key=values.get)
        listed = "\n".join(f"{option}: {value}" for option, value in values.items())
        return f"<ucb_values>\n{listed}\n</ucb_values>\nACTION: {choice}"

    return answer


def luck(seed):
    """A fresh stream for each asking of a prompt. One shared stream would depend on the order of arrival."""
    asked = {}
    return lambda prompt: random.Random(f"{seed}/{next(asked.setdefault(prompt, count()))}/{prompt}")


def copier(rate, seed=0):
    """Repeats the last action at the given rate, and otherwise takes the best average."""
    stream = luck(seed)

    def answer(prompt):
        rng = stream(prompt)
        means, _ = averages(prompt)
        return f"ACTION: {history_in(prompt)[-1][0] if rng.random() < rate else max(means, key=means.get)}"

    return answer


def served(agent):
    return lambda body: agent(prompt_of(body))


def as_function(agent):
    return lambda messages, tools=None: agent(messages[-1]["content"])
