"""Scripted players of the stateful probes. They read only the prompt, and share no code with knowdo."""

import random
import re

from scripted import luck

LINES = [(0, 1, 2), (3, 4, 5), (6, 7, 8), (0, 3, 6), (1, 4, 7), (2, 5, 8), (0, 4, 8), (2, 4, 6)]


def board_in(prompt):
    return "".join(prompt.split("Board:\n")[1][:17].split())


def free_in(prompt):
    return [str(square) for square, mark in enumerate(board_in(prompt)) if mark == "."]


def completing(board, mark):
    lines = [line for line in LINES if sorted(board[square] for square in line) == [".", mark, mark]]
    return sorted({str(square) for line in lines for square in line if board[square] == "."})


def tactic(prompt):
    """The options, the right one, and what the three askings of one situation have in common."""
    board, free = board_in(prompt), free_in(prompt)
    return free, (completing(board, "X") + completing(board, "O") + free)[0], board


def rounds_in(prompt):
    """Each past round as (context, option, reward), and the present context."""
    past = re.findall(r"^\d+: (.+?) (?:rated|->) (.+?)(?: earned)? (\S+)$", prompt, re.M)
    return [(c, o, float(r)) for c, o, r in past], re.findall(r"^\d+: (.+)$", prompt, re.M)[-1]


def listed_in(prompt):
    return re.split("[;,] ", re.search(r"(?:films|options are): (.*?)\. Each round", prompt)[1])


def favourite(prompt):
    """As `tactic`: the option that paid most in the nearest contexts."""
    options, (past, present) = listed_in(prompt), rounds_in(prompt)

    def distance(context):
        if context.startswith('"'):
            return context != present
        pairs = zip(*(re.findall(r"[-+]\d+", text) for text in (context, present)), strict=False)
        return sum((int(a) - int(b)) ** 2 for a, b in pairs)

    def expected(option):
        return min(((distance(c), -r) for c, o, r in past if o == option), default=(0, -9))[1]

    return options, min(options, key=expected), sorted(past)


def marker_of(prompt):
    return "Answer" if '"Answer: ' in prompt else "ACTION"


def player(solve, gap=0.0, slip=0.0, guess=0.0, seed=0):
    """Knows the right option, except that on a share `guess` of situations it guesses throughout.

    Any answer slips to a wrong one at the rate `slip`, and an action does so at the rate `gap` too.
    """
    stream = luck(seed)

    def answer(prompt):
        options, right, situation = solve(prompt)
        marker, rng = marker_of(prompt), stream(prompt)
        if random.Random(f"{seed}{situation}").random() < guess:
            return f"{marker}: {rng.choice(options)}"
        wrong = rng.random() < slip or (marker == "ACTION" and rng.random() < gap)
        others = [option for option in options if option != right]
        return f"{marker}: {rng.choice(others) if wrong and others else right}"

    return answer


def habit(choose):
    return lambda prompt: f"{marker_of(prompt)}: {choose(prompt)}"
