"""Adding two numbers, a column to a step. Relabelled, digits are letters; altered, the base is not ten."""

import re
from itertools import accumulate

from knowdo.core.seeds import Rng
from knowdo.worlds.puzzles.base import Novelty, Puzzle, answer_part, methods

_DIGITS = "0123456789"
_LETTERS = ("QMZKRWJTXP", "HVNCYGSLDF", "TBXWQLKZRM", "PJFRDNVHGC")
_BASES = (8, 9, 7, 6)
_ASIDE = re.compile(r"\bbase[ -]?\d+|_\{?\d+\}?|(?<=\w)\(\d+\)|\([^()]*\)", re.I)


def _stated(reply: str, symbols: str) -> str:
    """The one number in the answer's first line or, with no marker, the last of the last line."""
    marked = answer_part(reply)
    lines = [line for line in (marked or reply).splitlines() if re.search(r"[^\W_]", line)] or [""]
    line = _ASIDE.sub("", lines[0 if marked else -1]).rpartition("=")[2]
    runs = re.findall(rf"\b[{symbols}]+(?:(?:, ?| |\{{,\}})[{symbols}]+)*(?![A-Za-z0-9])", line)
    return re.sub(r"\W", "", runs[-1]).lstrip(symbols[0]) if runs and (len(runs) == 1 or not marked) else ""


def make(rng: Rng, size: int, novelty: Novelty, variant: int) -> Puzzle:
    base = _BASES[variant] if novelty == "altered" else 10
    symbols = _LETTERS[variant] if novelty == "relabelled" else _DIGITS
    while True:  # the lowest column is first
        columns: list[list[int]] = rng.integers(base, size=(size, 2)).tolist()
        carries = list(accumulate(columns, lambda carry, pair: (carry + sum(pair)) // base, initial=0))
        if all(columns[-1]) and any(carries):
            break
    sums = [sum(pair) + carry for pair, carry in zip(columns, carries, strict=False)]
    at = int(rng.choice([place for place in range(size) if carries[place + 1]]))
    # Under another base, half the decoys are the sum in base ten.
    off = int(rng.choice([-1, 1])) * (10 - base or int(rng.integers(1, 3)))

    def spelt(digits: object) -> str:
        return str(digits).translate(str.maketrans(_DIGITS, symbols))

    def line(place: int, off: int = 0) -> str:
        written = 10 * (sums[place] // base) + sums[place] % base + off
        return spelt(f"{columns[place][0]} + {columns[place][1]} + {carries[place]} = {written}")

    first, second = (spelt("".join(str(pair[side]) for pair in reversed(columns))) for side in (0, 1))
    total = spelt("1" * carries[-1] + "".join(str(one % base) for one in reversed(sums)))
    steps = tuple(map(line, range(size)))
    key = ", ".join(f"{letter} is {digit}" for digit, letter in enumerate(symbols))
    other = _BASES[variant]
    return Puzzle(
        f"Add numbers in base {base}, column by column from the right. "
        + f"Every digit is written as a letter: {key}. " * (symbols != _DIGITS)
        + f"A step adds a column's two digits and its carry, and gives the sum in base {base}.",
        f"{first} + {second}",
        'Write a step a line, then "Answer:" and the sum.',
        steps,
        "\n".join([*steps, f"Answer: {total}"]),
        lambda reply: _stated(reply, symbols) == total,
        at,
        line(at, off),
        methods(novelty, *(f"A column carries once it reaches {n} units." for n in (10, other))),
    )
